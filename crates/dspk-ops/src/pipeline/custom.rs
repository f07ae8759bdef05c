//! Stages that the caller implements.

use std::{ops::Range, sync::Arc};

use dspk_core::{
    Buffer, Result,
    checks::{check_range, check_shape},
};

use super::{BlockRequest, MAX_CHANNELS, Operator, SignalBlock};

/// A stage of your own, usually a `#[cube]` kernel. Add it with [`Pipeline::then`](super::Pipeline::then).
///
/// It keeps the sample rate. If each output sample depends only on its index and on the input within the halo, the
/// result is independent of the block size. The pipeline calls [`get_halo`](Self::get_halo) and
/// [`get_output_channel_count`](Self::get_output_channel_count) once, when the stage is added.
pub trait CustomStage: Send + Sync + 'static {
    /// The number of input samples on each side that an output sample depends on.
    fn get_halo(&self) -> usize {
        0
    }

    /// From 1 to [`MAX_CHANNELS`]. Return an error to reject the `input_channel_count`.
    fn get_output_channel_count(&self, input_channel_count: usize) -> Result<usize> {
        Ok(input_channel_count)
    }

    /// Computes the samples in `position.output_range`, of shape (samples, output channels), on the device of `input`.
    ///
    /// `input` has the samples in `position.input_range`, and must not be modified. Launch on its device's client,
    /// without waiting. Calls come from several threads, in any order, and may repeat a range. After a whitener,
    /// [invalid samples](crate::invalid) are zero in `input`, and noise levels exclude them only if they stay zero.
    fn apply(&self, input: &Buffer<f32>, position: &BlockPosition) -> Result<Buffer<f32>>;
}

/// The position of a block in the signal, in samples at the stage's rate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockPosition {
    /// `output_range` extended by the halo on each side, and clipped to the signal.
    pub input_range: Range<u64>,
    /// The samples to compute. It is never empty.
    pub output_range: Range<u64>,
    /// The length of the signal.
    pub sample_count: u64,
}

/// A [`CustomStage`] with its properties fixed, so that each block that it returns can be validated.
pub(super) struct CustomOperator {
    stage: Arc<dyn CustomStage>,
    halo: usize,
    output_channel_count: usize,
}

impl CustomOperator {
    pub fn new(stage: Arc<dyn CustomStage>, input_channel_count: usize) -> Result<Self> {
        let output_channel_count = stage.get_output_channel_count(input_channel_count)?;
        check_range("a custom stage's output channel count", output_channel_count, 1, MAX_CHANNELS)?;
        Ok(Self { halo: stage.get_halo(), stage, output_channel_count })
    }
}

impl Operator for CustomOperator {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let (device, output_range) = (input.values.device(), request.output_range.clone());
        let shape = [(output_range.end - output_range.start) as usize, self.output_channel_count];
        if output_range.is_empty() {
            return Ok(SignalBlock::new(Buffer::empty(device, &shape)?, output_range.start));
        }
        let Range { start, end } = self.get_input_range(request);
        let input_range = start..end.min(request.input_len);
        let position = BlockPosition { input_range, output_range, sample_count: request.input_len };
        let output = self.stage.apply(&input.crop_to(&position.input_range)?, &position)?;
        device.check_same_device(&output)?;
        check_shape("a custom stage's output", &shape, output.shape())?;
        // Later stages launch with the capabilities of their input's `Device`, which must be the pipeline's.
        Ok(SignalBlock::new(Buffer::from_handle(device, output.handle().clone(), &shape)?, position.output_range.start))
    }

    fn get_margin(&self) -> usize {
        self.halo
    }
}
