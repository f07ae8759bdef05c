use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Covariance, Delays, Neighbourhood, Preset};
use crate::{
    invalid::InvalidSamples,
    signal::{Butterworth, Centre},
};

/// Every choice that a fit made. Channel indices are in the probe's order, and all indices start at 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The preset that supplied the defaults.
    pub preset: Preset,
    /// The channel count of W and of the output.
    pub channels: usize,
    /// The number of channels that are whitened. The output of the others is zero.
    pub live_channels: usize,
    /// Excluded by the probe or the caller.
    pub excluded_channels: Vec<usize>,
    /// Excluded for having only two values.
    pub digital_channels: Vec<usize>,
    /// Excluded for being constant, or having far less noise than the others of their kind.
    pub dead_channels: Vec<usize>,
    /// Each channel's typical standard deviation after filtering, where the channels were screened.
    pub noise: Vec<f64>,
    /// Whether sampling delays were corrected.
    pub delays: Delays,
    /// The zero-phase filter.
    pub filter: Option<Butterworth>,
    /// The mains frequency whose harmonics are removed, in Hz.
    #[serde(default)]
    pub line_frequency: Option<f64>,
    /// The statistic that is subtracted as a common reference.
    pub reference: Option<Centre>,
    /// The shanks that it was subtracted from.
    pub referenced_shanks: Vec<u32>,
    /// The sample ranges that the fit read.
    pub stretches: Vec<Range<u64>>,
    /// The windows in which a live channel was flat.
    pub flat_windows: Vec<Range<u64>>,
    /// The windows with an artefact.
    pub artefact_windows: Vec<Range<u64>>,
    /// The windows without signal, in a recording whose level is far higher elsewhere.
    #[serde(default)]
    pub silent_windows: Vec<Range<u64>>,
    /// The windows that the covariance excludes: silence, artefacts, and the windows adjacent to artefacts.
    pub left_out: Vec<Range<u64>>,
    /// The invalid samples among the `stretches`, which are excluded too.
    #[serde(default)]
    pub invalid_samples: InvalidSamples,
    /// The number of samples that were valid on all channels and not excluded.
    pub fitted_samples: u64,
    /// `SpikeFree` or `Total`. It is `Total` too where spikes left too few samples everywhere.
    #[serde(default = "get_total_covariance")]
    pub covariance: Covariance,
    /// For a spike-free covariance, each channel's threshold in noise levels. It is above 5, or `None`, where that left
    /// too few samples, and `None` on a channel that is not live.
    #[serde(default)]
    pub spike_thresholds: Vec<Option<f32>>,
    /// For a spike-free covariance, the minimum number of samples that any channel's row of W was fitted on.
    #[serde(default)]
    pub spike_free_samples: Option<u64>,
    /// The channels that each was whitened against.
    pub neighbourhood: Neighbourhood,
    /// Added to each eigenvalue.
    pub epsilon: f64,
    /// A direction with less variance than this is treated as quantisation noise.
    pub noise_floor: f64,
    /// The number of directions with signal among the live channels.
    pub rank: usize,
    /// In local whitening, the channels whose neighbourhood has a direction without signal.
    pub deficient_channels: Vec<usize>,
}

/// Format version 1 always used the total covariance.
fn get_total_covariance() -> Covariance {
    Covariance::Total
}
