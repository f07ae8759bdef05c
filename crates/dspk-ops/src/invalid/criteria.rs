//! Per-channel criteria for invalid samples, estimated from the noise.

use serde::{Deserialize, Serialize};

use crate::signal::{
    SampleType,
    windows::{Window, compute_quantile},
};

/// The probability, per sample, that noise alone starts a flat run.
const FALSE_RUN_PROBABILITY: f64 = 1e-12;
const MIN_FLAT_LEN: u32 = 12;
const MAX_FLAT_LEN: u32 = 600;

/// A channel with a higher fraction of repeated samples is nearly constant, so its flat-run criterion is disabled.
const MAX_REPEAT_FRACTION: f64 = 0.98;

/// In mean absolute differences between consecutive samples. It equals 8 standard deviations of Gaussian noise.
const STEP_THRESHOLD: f64 = 10.0;

/// The step threshold's minimum, in standard deviations of the samples. A smaller step in smooth noise causes no peak.
const MIN_STEP_DEVIATIONS: f64 = 6.0;

/// The criteria are estimated from at most this many windows.
const MAX_WINDOW_COUNT: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChannelCriteria {
    /// A run of this many equal samples is invalid.
    pub min_flat_len: Option<u32>,
    /// A smaller difference between consecutive samples is never a step.
    pub step_threshold: Option<f32>,
    /// The minimum non-zero difference between samples: one count, or the step of a scaled converter.
    pub resolution: f32,
    /// Whether the signal is centred in the range of uint16, so that 0 is saturation and not a count.
    pub saturates_at_zero: bool,
}

impl ChannelCriteria {
    /// From the statistics of `channel` in those of `windows` in which it varies.
    pub fn from_windows(windows: &[Window], channel: usize) -> Self {
        let varying = windows.iter().filter(|window| window.has_min_length() && !window.is_flat(channel));
        let sampled: Vec<_> = varying.step_by(windows.len().div_ceil(MAX_WINDOW_COUNT).max(1)).collect();
        let get_stats = |window: &Window| window.channels[channel];
        // Upper quartiles make the criteria conservative if the noise is not stationary.
        let estimate = |get_value: &dyn Fn(&Window) -> f64| {
            compute_quantile(sampled.iter().map(|window| get_value(window)).collect(), 0.75)
        };
        let repeat_fraction = estimate(&|window| window.get_repeat_fraction(channel));
        let mean_change = estimate(&|window| (get_stats(window).change_sum / get_stats(window).change_count).into());
        let variance = compute_quantile(sampled.iter().map(|window| get_stats(window).variance.into()).collect(), 0.25);
        let step_threshold = (STEP_THRESHOLD * mean_change).max(MIN_STEP_DEVIATIONS * variance.sqrt()) as f32;
        let resolution = sampled.iter().map(|window| get_stats(window).min_change).reduce(f32::min);
        let Some(resolution) = resolution.filter(|_| step_threshold.is_finite()) else {
            return Self::default();
        };
        Self {
            min_flat_len: (repeat_fraction <= MAX_REPEAT_FRACTION).then(|| compute_min_flat_len(repeat_fraction)),
            step_threshold: Some(step_threshold),
            resolution,
            saturates_at_zero: estimate(&|window| get_stats(window).min_value.into()) >= f64::from(u16::MAX / 4),
        }
    }

    /// From the standard deviation after filtering alone, so with wider margins.
    pub fn from_noise_level(noise_level: f64, sample_type: SampleType) -> Self {
        let resolution = if sample_type.is_float() { 0.0 } else { 1.0 };
        let repeat_fraction = (resolution / noise_level).min(MAX_REPEAT_FRACTION);
        Self {
            min_flat_len: Some(compute_min_flat_len(repeat_fraction).max(4 * MIN_FLAT_LEN)),
            step_threshold: Some((1.5 * STEP_THRESHOLD * noise_level.max(resolution)) as f32),
            resolution: resolution as f32,
            saturates_at_zero: false,
        }
    }

    /// Validates deserialised criteria.
    pub fn is_in_range(&self) -> bool {
        self.min_flat_len.is_none_or(|len| (2..=MAX_FLAT_LEN).contains(&len))
            && self.step_threshold.is_none_or(|threshold| threshold >= 0.0)
            && (0.0..=f32::MAX).contains(&self.resolution)
    }

    /// A sample at or beyond these is saturated.
    pub fn get_limits(&self, sample_type: SampleType) -> [f32; 2] {
        match sample_type {
            // Some converters clip symmetrically.
            SampleType::Int16 => [-i16::MAX, i16::MAX].map(f32::from),
            SampleType::Uint16 => [if self.saturates_at_zero { 0.0 } else { f32::MIN }, u16::MAX.into()],
            _ => [f32::MIN, f32::MAX],
        }
    }
}

fn compute_min_flat_len(repeat_fraction: f64) -> u32 {
    // A repeat is more probable after another one: at the mode of the noise, or at the extremum of a slow wave.
    let continuation_probability = 1.0 - (1.0 - repeat_fraction).powi(2);
    ((FALSE_RUN_PROBABILITY.ln() / continuation_probability.ln()).ceil() as u32).clamp(MIN_FLAT_LEN, MAX_FLAT_LEN)
}
