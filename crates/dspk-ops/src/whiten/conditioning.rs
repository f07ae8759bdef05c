//! The processing that precedes both the covariance estimate and the multiplication by W.

use dspk_core::{Device, Result, checks::check_range};
use serde::{Deserialize, Serialize};

use super::{
    Delays, Preset,
    checks::{check_stored_data, check_sufficient_data},
    kilosort,
    line_noise::LineNoise,
    stages::{MaskedMatrix, MaskedReference, SparseRows},
};
use crate::{
    Channel, Layout, Probe, check_probe,
    invalid::ChannelCriteria,
    pipeline::{Pipeline, Stage},
    signal::{
        Butterworth, Centre, DelayCorrection, Filter, Reference, line_noise::LineNoiseRemoval, windows::get_window_len,
    },
    tuning::pipeline::MIN_WHITENING_BLOCK_LEN,
};

/// The serialisable description of the conditioning stages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Conditioning {
    pub preset: Preset,
    pub layout: Layout,
    pub probe: Probe,
    /// The probe's indices of the channels that are whitened, in ascending order.
    pub live: Vec<usize>,
    pub delays: Delays,
    pub filter: Option<Butterworth>,
    /// With the group of each live channel.
    pub reference: Option<(Centre, Vec<Option<usize>>)>,
    /// Subtracted from the stored samples first. This list and the next two have an entry for each live channel, or
    /// are empty if their stage is disabled.
    #[serde(default)]
    pub offsets: Vec<f64>,
    #[serde(default)]
    pub invalid_criteria: Vec<ChannelCriteria>,
    /// The factors that convert the samples to a common unit for the reference.
    #[serde(default)]
    pub reference_gains: Vec<f32>,
    #[serde(default)]
    pub line_noise: Option<LineNoise>,
}

impl Conditioning {
    pub fn list_live_channels(&self) -> Vec<Channel> {
        self.live.iter().map(|&index| self.probe.channels[index]).collect()
    }

    /// The width of a block on the device: the live channels, padded with zeros to a multiple of the vector width.
    pub fn get_pitch(&self) -> usize {
        self.live.len().next_multiple_of(self.live.len().next_power_of_two().min(16))
    }

    /// Deserialised values are untrusted.
    pub fn validate(&self) -> Result<()> {
        check_probe(&self.probe, self.layout.channels)?;
        let (sample_rate, live_count) = (self.layout.sample_rate, self.live.len());
        check_range("the sample rate in Hz", sample_rate, 1e-3, 1e7)?;
        check_sufficient_data(live_count > 0, "no channel is left: all are excluded, constant or digital")?;
        let list_lens = [self.offsets.len(), self.invalid_criteria.len(), self.reference_gains.len()];
        let is_consistent = self.live.is_sorted_by(|a, b| a < b)
            && self.live.iter().all(|&index| index < self.probe.channels.len())
            && self.reference.as_ref().is_none_or(|(_, groups)| groups.len() == live_count)
            && list_lens.iter().all(|len| [0, live_count].contains(len));
        check_stored_data(is_consistent, "whitener or plan", "the list of live channels does not match the probe")?;
        let is_in_range = self.offsets.iter().all(|offset| offset.abs() <= f64::from(f32::MAX))
            && self.reference_gains.iter().all(|gain| gain.is_normal())
            && self.invalid_criteria.iter().all(ChannelCriteria::is_in_range)
            && self.line_noise.as_ref().is_none_or(|line_noise| line_noise.is_in_range(live_count, sample_rate));
        let reason = "an offset, a gain, a criterion for invalid samples or the line noise is out of range";
        check_stored_data(is_in_range, "whitener or plan", reason)
    }

    /// The stored column of each channel of a block.
    pub fn list_columns(&self) -> Vec<Option<usize>> {
        self.pad_to_pitch(self.list_live_channels().iter().map(|channel| Some(channel.column)))
    }

    fn pad_to_pitch<T: Default>(&self, values: impl Iterator<Item = T>) -> Vec<T> {
        values.chain(std::iter::repeat_with(T::default)).take(self.get_pitch()).collect()
    }

    pub fn create_filter(&self, device: &Device) -> Result<Option<Filter>> {
        self.filter.map(|design| Filter::new(device, &design, self.layout.sample_rate)).transpose()
    }

    pub fn create_reference(&self, device: &Device) -> Result<Option<Reference>> {
        let Some((centre, groups)) = &self.reference else { return Ok(None) };
        let reference = Reference::new(device, *centre, &self.pad_to_pitch(groups.iter().copied()))?;
        if self.reference_gains.is_empty() {
            return Ok(Some(reference));
        }
        let mut gains = self.reference_gains.clone();
        gains.resize(self.get_pitch(), 1.0);
        reference.with_gains(&gains).map(Some)
    }

    /// The stages on a device. Its blocks are [`get_pitch`](Self::get_pitch) wide.
    pub fn build_pipeline(&self, device: &Device) -> Result<Pipeline> {
        self.validate()?;
        let sample_rate = self.layout.sample_rate;
        let mut pipeline = Pipeline::new(device, &self.layout, &self.list_columns())?
            .with_block_alignment(get_window_len(sample_rate))
            .with_min_block_len(MIN_WHITENING_BLOCK_LEN)
            .with_offsets(&self.offsets)?;
        if self.delays == Delays::Correct {
            let delays = self.pad_to_pitch(self.list_live_channels().iter().map(|channel| channel.delay));
            pipeline = pipeline.then(DelayCorrection::new(device, &delays)?)?;
        }
        let (filter, reference) = (self.create_filter(device)?, self.create_reference(device)?);
        if self.preset == Preset::Kilosort4 {
            let create_identity = || Reference::new(device, Centre::Mean, &vec![None; self.get_pitch()]);
            return kilosort::append_stages(pipeline, reference.map_or_else(create_identity, Ok)?, filter);
        }
        pipeline = filter.into_iter().try_fold(pipeline, Pipeline::then)?;
        if !self.invalid_criteria.is_empty() {
            pipeline = pipeline.with_masking(&self.invalid_criteria, &self.live, self.probe.channels.len())?;
        }
        if let Some(LineNoise { frequency, channels }) = &self.line_noise {
            let removal = LineNoiseRemoval::new(device, *frequency, sample_rate, channels, self.get_pitch())?;
            pipeline = pipeline.with_dilated_mask().with_block_alignment(removal.get_segment_len());
            pipeline = pipeline.then(Stage::from_operator(removal))?;
        }
        reference.map(MaskedReference).map(Stage::from_operator).into_iter().try_fold(pipeline, Pipeline::then)
    }

    /// The matrix with these `rows`, from a conditioned block to the probe's channels.
    pub fn upload_matrix(&self, device: &Device, rows: SparseRows) -> Result<MaskedMatrix> {
        MaskedMatrix::new(device, rows, &self.live, self.probe.channels.len(), self.get_pitch())
    }

    /// Maps the output of a `conditioned` pipeline to the probe's channels, with zeros for those that are not live.
    pub fn expand_to_probe(&self, conditioned: Pipeline) -> Result<Pipeline> {
        let channel_count = self.probe.channels.len();
        if self.live.len() == channel_count && self.get_pitch() == channel_count {
            return Ok(conditioned);
        }
        let identity = (0..self.live.len()).map(|index| vec![(index, 1.0)]).collect();
        let matrix = self.upload_matrix(conditioned.device(), identity)?;
        conditioned.then(Stage::from_operator(matrix))
    }
}
