//! The interface between a pipeline and its stages.

use std::ops::Range;

use dspk_core::{Buffer, Result};

use super::ranges::get_rows;
use crate::{
    invalid::Mask,
    signal::{RawBlock, SampleDecoder, crop_rows},
};

/// Consecutive samples of a signal, of shape (samples, channels).
#[derive(Clone)]
pub(crate) struct SignalBlock {
    pub values: Buffer<f32>,
    pub first_sample: u64,
}

impl SignalBlock {
    pub fn new(values: Buffer<f32>, first_sample: u64) -> Self {
        Self { values, first_sample }
    }

    pub fn from_raw(decoder: &SampleDecoder, raw: &RawBlock) -> Result<Self> {
        Ok(Self::new(decoder.decode_block(raw)?, raw.first_sample))
    }

    pub fn crop_to(&self, samples: &Range<u64>) -> Result<Buffer<f32>> {
        crop_rows(&self.values, get_rows(samples, self.first_sample))
    }
}

#[derive(Clone, Default)]
pub(crate) struct BlockRequest {
    pub output_range: Range<u64>,
    /// The length of the stage's input signal.
    pub input_len: u64,
    /// The `output_range` of the last stage of this evaluation. For a segmented stage it is within one segment.
    pub final_range: Range<u64>,
    /// The invalid samples of the pipeline's input, if it may have any.
    pub mask: Option<Mask>,
}

/// The effect on a stage's output of a constant that is added to one input channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OffsetResponse {
    Removes,
    /// The same constant is added to the output.
    Passes,
    Other,
}

pub(crate) trait Operator: Send + Sync {
    /// At least the requested output, from an `input` that covers [`get_input_range`](Self::get_input_range).
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock>;

    /// The same for the first stage, which may fuse the decoding of 16-bit samples.
    fn process_raw(&self, decoder: &SampleDecoder, raw: &RawBlock, request: &BlockRequest) -> Result<SignalBlock> {
        self.process_block(SignalBlock::from_raw(decoder, raw)?, request)
    }

    /// The number of input samples on each side that an output sample depends on.
    fn get_margin(&self) -> usize {
        0
    }

    /// The range may extend past the end of the input.
    fn get_input_range(&self, request: &BlockRequest) -> Range<u64> {
        let margin = self.get_margin() as u64;
        request.output_range.start.saturating_sub(margin)..request.output_range.end.saturating_add(margin)
    }

    /// The upsampling and the downsampling factor.
    fn get_rate_factors(&self) -> (usize, usize) {
        (1, 1)
    }

    /// The input sample rate that the stage requires, in Hz.
    fn get_design_rate(&self) -> Option<f64> {
        None
    }

    fn get_offset_response(&self) -> OffsetResponse {
        OffsetResponse::Other
    }

    /// The standard deviation of each output for independent white inputs with these `levels`, where it is known.
    fn propagate_noise(&self, _levels: Vec<f32>) -> Option<Vec<f32>> {
        None
    }
}
