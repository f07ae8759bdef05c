//! The operations of `signal` as stages.

use std::{ops::Range, sync::Arc};

use dspk_core::Result;

use super::{BlockRequest, CustomStage, OffsetResponse, Operator, SignalBlock, custom::CustomOperator, get_rows};
use crate::signal::{
    ChannelMatrix, Convolution, DelayCorrection, Filter, Fir, LocalReference, RawBlock, Reference, Resampler,
    SampleDecoder, line_noise::LineNoiseRemoval,
};

/// One stage of a [`Pipeline`](super::Pipeline): an operation of [`signal`](crate::signal), or a [`CustomStage`].
#[derive(Clone)]
pub struct Stage(StageKind);

#[derive(Clone)]
enum StageKind {
    BuiltIn(Arc<dyn Operator>),
    Custom(Arc<dyn CustomStage>),
}

impl Stage {
    pub(crate) fn from_operator(operator: impl Operator + 'static) -> Self {
        Self(StageKind::BuiltIn(Arc::new(operator)))
    }

    pub(super) fn into_operator(self, input_channel_count: usize) -> Result<Arc<dyn Operator>> {
        match self.0 {
            StageKind::BuiltIn(operator) => Ok(operator),
            StageKind::Custom(stage) => Ok(Arc::new(CustomOperator::new(stage, input_channel_count)?)),
        }
    }
}

impl<T: CustomStage> From<T> for Stage {
    fn from(stage: T) -> Self {
        Self(StageKind::Custom(Arc::new(stage)))
    }
}

macro_rules! impl_stage_from {
    ($($operation:ty $(=> $field:tt)?),*) => {$(
        impl From<$operation> for Stage {
            fn from(operation: $operation) -> Self {
                Self::from_operator(operation$(.$field)?)
            }
        }
    )*};
}
impl_stage_from!(Filter, Fir => 0, Resampler => 0, Reference, LocalReference, ChannelMatrix, DelayCorrection);

impl Operator for Filter {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let values = self.apply_within(&input.values, get_rows(&request.output_range, input.first_sample))?;
        Ok(SignalBlock::new(values, request.output_range.start))
    }

    fn process_raw(&self, decoder: &SampleDecoder, raw: &RawBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let values = self.apply_to_raw(decoder, raw, get_rows(&request.output_range, raw.first_sample))?;
        Ok(SignalBlock::new(values, request.output_range.start))
    }

    fn get_margin(&self) -> usize {
        self.margin()
    }

    fn get_design_rate(&self) -> Option<f64> {
        Some(self.sample_rate())
    }

    fn get_offset_response(&self) -> OffsetResponse {
        if self.removes_offset() { OffsetResponse::Removes } else { OffsetResponse::Other }
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        let gain = self.compute_noise_gain().sqrt() as f32;
        Some(levels.into_iter().map(|level| gain * level).collect())
    }
}

impl Operator for Convolution {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let values = self.apply_within(&input.values, input.first_sample, &request.output_range)?;
        Ok(SignalBlock::new(values, request.output_range.start))
    }

    fn get_margin(&self) -> usize {
        self.layout.window_len / 2
    }

    fn get_input_range(&self, request: &BlockRequest) -> Range<u64> {
        self.get_input_range(&request.output_range)
    }

    fn get_rate_factors(&self) -> (usize, usize) {
        (self.layout.up, self.layout.down)
    }

    fn get_design_rate(&self) -> Option<f64> {
        self.designed_rate
    }
}

impl Operator for LineNoiseRemoval {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let segments = self.list_segments(&request.output_range, request.input_len);
        self.apply_in_place(&input.values, segments.map(|segment| get_rows(&segment, input.first_sample)))?;
        Ok(input)
    }

    /// This makes a block a few segments long, so that the partial segments at its ends add little work.
    fn get_margin(&self) -> usize {
        self.get_segment_len() / 4
    }

    fn get_input_range(&self, request: &BlockRequest) -> Range<u64> {
        let segments = self.list_segments(&request.output_range, request.input_len);
        segments.reduce(|first, last| first.start..last.end).unwrap_or(request.output_range.clone())
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        Some(levels)
    }
}

/// Implements [`Operator`] for operations with an output row for each input row, from their margin, their offset
/// response, and whether they approximately preserve the noise level.
macro_rules! impl_row_wise_operator {
    ($($operation:ty: ($margin:expr, $response:ident, $preserves_noise:expr)),*) => {$(
        impl Operator for $operation {
            fn process_block(&self, input: SignalBlock, _: &BlockRequest) -> Result<SignalBlock> {
                Ok(SignalBlock::new(self.apply(&input.values)?, input.first_sample))
            }

            fn get_margin(&self) -> usize {
                $margin
            }

            fn get_offset_response(&self) -> OffsetResponse {
                OffsetResponse::$response
            }

            fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
                $preserves_noise.then_some(levels)
            }
        }
    )*};
}
impl_row_wise_operator!(
    Reference: (0, Other, true),
    LocalReference: (0, Other, true),
    ChannelMatrix: (0, Other, false),
    DelayCorrection: (DelayCorrection::MARGIN, Passes, true)
);
