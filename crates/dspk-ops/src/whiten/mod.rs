//! From a raw recording to whitened samples.
//!
//! [`Whitener::fit`] screens the channels, filters, references, estimates the covariance and solves for W. [`FitPlan`]
//! exposes the same steps separately. Fitting and applying read the recording in blocks, so memory use is independent
//! of its length.

mod accumulation;
mod apply;
mod causal;
mod checks;
mod conditioning;
mod fit;
mod fit_ranges;
mod groups;
mod kilosort;
mod line_noise;
mod neighbours;
mod options;
mod plan;
mod planning;
mod precision;
mod report;
mod screening;
mod selection;
mod silence;
mod solve;
mod stages;
mod whitener;
mod window_stats;

pub use apply::DeviceWhitener;
pub use causal::CausalWhitener;
pub use options::{Covariance, Delays, Filtering, Neighbourhood, Preset, Referencing, WhitenOptions};
pub use plan::FitPlan;
pub use report::Report;
pub use whitener::Whitener;

pub use crate::pipeline::{Output, Progress, StreamSummary};
