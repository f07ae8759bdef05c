//! The definition and construction of a pipeline.

use std::{fmt::Display, sync::Arc};

use dspk_core::{
    Buffer, Device, Error, Result,
    checks::{check_limit, check_parameter},
};

use super::{BlockRequest, MAX_CHANNELS, OffsetResponse, Operator, SignalBlock, Stage, memory::MemoryRequirements};
use crate::{
    Layout,
    invalid::{ChannelCriteria, Detector},
    signal::{SampleDecoder, check_sample_rate, compute_resampled_length},
};

/// Decodes stored samples and passes them through its stages. Clones share the stages.
#[derive(Clone)]
pub struct Pipeline {
    pub(super) device: Device,
    pub(super) layout: Layout,
    pub(super) decoder: SampleDecoder,
    pub(super) stages: Vec<Arc<dyn Operator>>,
    pub(super) channel_count: usize,
    pub(super) sample_rate: f64,
    pub(super) memory: MemoryRequirements,
    /// At most one of `segmentation` and `masking` is set.
    pub(super) segmentation: Option<Segmentation>,
    pub(super) masking: Option<Masking>,
}

/// The first `stage_count` stages are evaluated separately for each segment of their output.
#[derive(Clone, Copy)]
pub(super) struct Segmentation {
    pub stage_count: usize,
    pub segment_len: usize,
}

/// The detection of invalid input samples.
#[derive(Clone)]
pub(super) struct Masking {
    pub detector: Detector,
    pub criteria: Arc<[ChannelCriteria]>,
    /// For each channel that has criteria, its index in a report.
    pub report_channels: Arc<[usize]>,
    pub report_channel_count: usize,
    /// Rows to load on each side, beyond the input range of the stages.
    pub extra_margin: u64,
    /// Whether the samples beside each gap and at the ends of the recording are invalid too.
    pub is_dilated: bool,
}

impl Pipeline {
    /// A pipeline with no stages, for recordings that are stored as `layout` and of any length.
    /// Its channel i is stored column `columns[i]`, or zero for `None`.
    pub fn new(device: &Device, layout: &Layout, columns: &[Option<usize>]) -> Result<Self> {
        check_sample_rate(layout.sample_rate)?;
        check_has_channels(columns.len())?;
        check_limit("the channel count", layout.channels.max(columns.len()), MAX_CHANNELS)?;
        let decoder = SampleDecoder::new(device, layout.sample_type, layout.channels, columns)?;
        Ok(Self::from_decoder(device, layout, decoder))
    }

    fn from_decoder(device: &Device, layout: &Layout, decoder: SampleDecoder) -> Self {
        let channel_count = decoder.column_list.len();
        Self {
            device: device.clone(),
            layout: *layout,
            decoder,
            stages: Vec::new(),
            channel_count,
            sample_rate: layout.sample_rate,
            memory: MemoryRequirements::new(channel_count.max(layout.channels)),
            segmentation: None,
            masking: None,
        }
    }

    /// Appends a stage, which must match this pipeline's device, channel count and sample rate.
    pub fn then(mut self, stage: impl Into<Stage>) -> Result<Self> {
        let stage = stage.into().into_operator(self.channel_count)?;
        if let Some(design_rate) = stage.get_design_rate() {
            check_same_rate("the filter's sample rate", self.sample_rate, design_rate)?;
        }
        // An empty block validates the device and the channel count without a launch.
        let empty_block = SignalBlock::new(Buffer::empty(&self.device, &[0, self.channel_count])?, 0);
        let output = stage.process_block(empty_block, &BlockRequest::default()).map_err(|error| match error {
            Error::ShapeMismatch { expected, .. } => {
                Error::new_mismatch("the stage's input shape", expected, format!("(samples, {})", self.channel_count))
            }
            other => other,
        });
        self.channel_count = output?.values.shape()[1];
        check_has_channels(self.channel_count)?;
        let (up, down) = stage.get_rate_factors();
        self.sample_rate = self.sample_rate * up as f64 / down as f64;
        self.memory.add_stage(stage.get_margin(), up as f64 / down as f64, self.channel_count)?;
        self.stages.push(stage);
        Ok(self)
    }

    /// Processes blocks of about `sample_count` output samples. It changes the result only by rounding.
    pub fn with_block_samples(mut self, sample_count: usize) -> Self {
        self.memory.requested_block_len = Some(sample_count);
        self
    }

    /// Makes the block length a multiple of `alignment`.
    pub(crate) fn with_block_alignment(mut self, alignment: usize) -> Self {
        self.memory.block_alignment = alignment;
        self
    }

    /// Sets a minimum block length for wide probes, on which the margins would otherwise dominate the work.
    pub(crate) fn with_min_block_len(mut self, block_len: usize) -> Self {
        self.memory.min_block_len = block_len;
        self
    }

    /// Evaluates the stages so far separately for each `segment_len` samples of their output, margins included. So a
    /// stage may depend on the segment of its [`BlockRequest::final_range`].
    pub(crate) fn with_segments(self, segment_len: usize) -> Self {
        Self { segmentation: Some(Segmentation { stage_count: self.stages.len(), segment_len }), ..self }
    }

    /// Subtracts `offsets` from the first channels before they are rounded to f32.
    pub(crate) fn with_offsets(self, offsets: &[f64]) -> Result<Self> {
        Ok(Self { decoder: self.decoder.with_offsets(offsets)?, ..self })
    }

    /// The pipeline that only decodes the same channels.
    pub(crate) fn to_decoding_pipeline(&self) -> Self {
        Self::from_decoder(&self.device, &self.layout, self.decoder.clone())
    }

    /// The device that the stages run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The channel count of the output.
    pub fn channels(&self) -> usize {
        self.channel_count
    }

    /// The sample rate of the output, in Hz.
    pub fn sample_rate(&self) -> f64 {
        self.sample_rate
    }

    /// The sample count of the output for a recording of `input_len` samples.
    pub fn length(&self, input_len: u64) -> u64 {
        self.compute_len_after(self.stages.len(), input_len)
    }

    pub(super) fn compute_len_after(&self, stage_count: usize, input_len: u64) -> u64 {
        let factors = self.stages[..stage_count].iter().map(|stage| stage.get_rate_factors());
        factors.fold(input_len, |len, (up, down)| compute_resampled_length(len, up, down))
    }

    /// The offset that is subtracted from each channel, or an empty list.
    pub(crate) fn download_offsets(&self) -> Result<Vec<f64>> {
        self.decoder.download_offsets()
    }

    /// The index of the stage that removes each channel's offset before anything can depend on it.
    pub(super) fn find_offset_removal(&self) -> Option<usize> {
        let mut responses = self.stages.iter().map(|stage| stage.get_offset_response()).enumerate();
        let (index, response) = responses.find(|&(_, response)| response != OffsetResponse::Passes)?;
        (response == OffsetResponse::Removes).then_some(index)
    }

    /// Whether a constant on a stored channel has no effect on the output.
    pub(crate) fn removes_offsets(&self) -> bool {
        self.find_offset_removal().is_some()
    }

    pub(super) fn is_on_cpu(&self) -> bool {
        self.device.capabilities().cpu_core_count.is_some()
    }
}

fn check_has_channels(channel_count: usize) -> Result<()> {
    check_parameter(channel_count > 0, "a pipeline's output", channel_count, "at least one channel wide")
}

/// Fails with [`Error::Mismatch`] unless `matches`.
pub(crate) fn check_match(
    matches: bool, name: impl Display, expected: impl Display, actual: impl Display,
) -> Result<()> {
    if matches { Ok(()) } else { Err(Error::new_mismatch(name, expected, actual)) }
}

/// The tolerance is far above the difference between two calibrations of one probe.
fn check_same_rate(name: &str, expected: f64, actual: f64) -> Result<()> {
    check_match(
        (actual / expected - 1.0).abs() < 1e-3,
        name,
        format_args!("{expected} Hz"),
        format_args!("{actual} Hz"),
    )
}

/// Fails unless a recording's `actual` layout is the `expected` one, apart from its length.
pub(crate) fn check_layout(expected: &Layout, actual: &Layout) -> Result<()> {
    let Layout { sample_type, channels, sample_rate, .. } = *expected;
    let stored_channels = format_args!("{channels} stored channels");
    check_match(actual.channels == channels, "the recording's channel count", stored_channels, actual.channels)?;
    check_match(sample_type.accepts(actual.sample_type), "the sample type", sample_type, actual.sample_type)?;
    check_same_rate("the recording's sample rate", sample_rate, actual.sample_rate)
}
