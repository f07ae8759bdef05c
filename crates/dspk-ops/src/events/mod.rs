//! From filtered samples to spikes: noise levels, peaks, their waveforms and principal components.
//!
//! Each operation takes a block of shape (samples, channels) on the device, or streams a recording
//! of any length through a [`Pipeline`](crate::pipeline::Pipeline).

mod checks;
mod components;
mod detection;
mod groups;
mod moments;
mod neighbours;
mod noise_ranges;
mod peak_lists;
mod peaks;
mod quantiles;
mod radix_select;
mod source;
mod tracking;
mod traversal;
mod waveforms;

pub use components::Components;
pub use detection::{Detection, detect_peaks};
pub use moments::{Levels, levels};
pub use noise_ranges::noise_stretches;
pub use peak_lists::{BlockPeaks, Peaks};
pub use peaks::{Exclusion, PeakDetector, PeakOptions, Sign};
pub use quantiles::{noise_levels, quantiles};
pub use source::Source;
pub use tracking::NoiseChange;
pub use waveforms::{NO_CHANNEL, WaveformCutter, WaveformOptions, Waveforms};
