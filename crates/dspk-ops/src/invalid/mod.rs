//! Invalid samples: those without signal, per channel and time.
//!
//! A sample is invalid in a run of equal values that is too long for its channel's noise, at the limit of a 16-bit
//! type, at a step of the channel's offset, and next to any of these until the channel has settled. The filter bridges
//! invalid samples, the reference, the fit and the noise level exclude them, and they are zero in the output.

mod causal;
mod criteria;
mod detector;
mod mask;
mod report;

pub(crate) use causal::CausalDetector;
pub(crate) use criteria::ChannelCriteria;
pub(crate) use detector::Detector;
pub(crate) use mask::{ChannelRun, Mask};
pub(crate) use report::InvalidCollector;
pub use report::{InvalidPeriod, InvalidSamples};
