use std::ops::Range;

use dspk_core::{Error, Result, checks::check_non_negative};
use serde::{Deserialize, Serialize};

use super::checks::check_supported;
use crate::signal::{Band, Butterworth};

/// Below this rate a recording is LFP or EEG, which a filter for spikes would erase.
pub(super) const MIN_SPIKE_SAMPLE_RATE: f64 = 10_000.0;

/// A high-pass with at least this cut-off, in Hz, isolates the spike band.
const MIN_SPIKE_BAND_CUTOFF: f64 = 100.0;

/// The defaults of every option that is `Auto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// dspk's defaults, which exclude bad channels, gaps, artefacts and null directions.
    #[default]
    Standard,
    /// Kilosort 4's preprocessing.
    Kilosort4,
    /// SpikeInterface's `bandpass_filter`, `common_reference` and `whiten`, with their defaults.
    SpikeInterface,
}

/// The zero-phase filter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Filtering {
    /// The preset's: an order-3 high-pass at 300 Hz, or SpikeInterface's order-5 300–6000 Hz.
    /// Below 10 kHz this is an error.
    #[default]
    Auto,
    /// The preset's, with its lower cut-off moved to this many Hz.
    HighPass(f64),
    /// An explicit design.
    Butterworth(Butterworth),
    /// No filter.
    None,
}

/// The common reference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Referencing {
    /// The median of each shank that has at least 32 live channels. The sorters' presets take the
    /// median of all channels.
    #[default]
    Auto,
    /// The median of each shank, however small.
    Median,
    /// The mean of each shank, however small.
    Mean,
    /// No reference.
    None,
}

/// The channels that each one is whitened against.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Neighbourhood {
    /// The 32 nearest, or the entire shank where there is no geometry. For SpikeInterface, all channels.
    #[default]
    Auto,
    /// This many of the nearest on its shank, itself included. Ties go to the lower index.
    Nearest(usize),
    /// Those on its shank within this many µm.
    Radius(f64),
    /// A list for each channel of the probe. Channels that are not live are dropped from it.
    Lists(Vec<Vec<usize>>),
    /// All channels on its shank.
    Shank,
    /// All channels.
    Global,
}

/// Whether to correct each channel's sampling [`delay`](crate::Channel::delay).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Delays {
    /// No correction, as in both sorters by default.
    #[default]
    Keep,
    /// Interpolate onto a common clock.
    Correct,
}

/// The samples that the covariance is estimated from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Covariance {
    /// `SpikeFree` where the standard preset high-passes at 100 Hz or more, at a rate of at least 10 kHz. Else `Total`.
    #[default]
    Auto,
    /// Samples over 1 ms from a spike on any nearby channel. With spikes included, W would shrink large, fast units.
    SpikeFree,
    /// Spikes included.
    Total,
}

/// Options of [`Whitener::fit`](super::Whitener::fit).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WhitenOptions {
    /// The defaults of every option that is `Auto`.
    pub preset: Preset,
    /// The zero-phase filter.
    pub filter: Filtering,
    /// The common reference.
    pub reference: Referencing,
    /// The channels that each one is whitened against.
    pub neighbourhood: Neighbourhood,
    /// Added to each eigenvalue, in the recording's unit squared. `None` selects the preset's.
    pub epsilon: Option<f64>,
    /// Whether to correct the channels' sampling delays.
    pub delays: Delays,
    /// Whether the covariance excludes spikes.
    pub covariance: Covariance,
    /// Treats flat runs, saturation and offset steps as signal, as the presets do. Set it for rows that are not a time
    /// series.
    pub keeps_invalid: bool,
    /// Disables the removal of line noise, as the presets do.
    pub keeps_line_noise: bool,
    /// The sample ranges to estimate the covariance from. `None` selects the preset's.
    pub stretches: Option<Vec<Range<u64>>>,
    /// The approximate block length. It changes the result only by rounding.
    pub block_samples: Option<usize>,
}

impl WhitenOptions {
    pub(super) fn resolve_filter(&self, sample_rate: f64) -> Result<Option<Butterworth>> {
        let create_design = |cutoff: f64| match self.preset {
            Preset::SpikeInterface => Butterworth { order: 5, band: Band::BandPass(cutoff, 6000.0) },
            _ => Butterworth { order: 3, band: Band::HighPass(cutoff) },
        };
        let operation = format_args!("the default 300 Hz high-pass at a sample rate of {sample_rate} Hz");
        let reason = "it would erase the signal: choose a high-pass cut-off, or none";
        check_supported(self.filter != Filtering::Auto || sample_rate >= MIN_SPIKE_SAMPLE_RATE, operation, reason)?;
        Ok(match self.filter {
            Filtering::Auto => Some(create_design(300.0)),
            Filtering::HighPass(cutoff) => Some(create_design(cutoff)),
            Filtering::Butterworth(design) => Some(design),
            Filtering::None => None,
        })
    }

    /// Whether this is the standard preset, and its `filter` isolates the spike band.
    pub(super) fn is_spike_band(&self, filter: Option<Butterworth>, sample_rate: f64) -> bool {
        let passes_spikes = matches!(
            filter.map(|filter| filter.band),
            Some(Band::HighPass(cutoff) | Band::BandPass(cutoff, _)) if cutoff >= MIN_SPIKE_BAND_CUTOFF
        );
        self.preset == Preset::Standard && sample_rate >= MIN_SPIKE_SAMPLE_RATE && passes_spikes
    }

    pub(super) fn resolve_neighbourhood(&self, has_geometry: bool) -> Result<Neighbourhood> {
        let resolved = match (&self.neighbourhood, self.preset) {
            (Neighbourhood::Auto, Preset::SpikeInterface) => Neighbourhood::Global,
            (Neighbourhood::Auto, Preset::Standard) if !has_geometry => Neighbourhood::Shank,
            (Neighbourhood::Auto, _) => Neighbourhood::Nearest(32),
            (requested, _) => requested.clone(),
        };
        match resolved {
            Neighbourhood::Nearest(_) | Neighbourhood::Radius(_) if !has_geometry => {
                Err(Error::MissingPositions { operation: "local whitening" })
            }
            Neighbourhood::Nearest(0) => Err(Error::new_invalid_parameter("the neighbour count", 0, "at least 1")),
            Neighbourhood::Radius(radius) => check_non_negative("the radius", radius).map(|()| resolved),
            _ => Ok(resolved),
        }
    }
}
