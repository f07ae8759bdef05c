//! Channel statistics, peak detection and waveforms, on blocks of shape (samples, channels).

pub mod components;
pub mod moments;
pub mod noise;
pub mod peaks;
pub mod radix_select;
pub mod traversal;
pub mod waveforms;
