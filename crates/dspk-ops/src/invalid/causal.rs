//! Causal detection of invalid samples, block by block.

use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::{
    components::mask::MASK_ROWS,
    invalid::causal::{CAUSAL_STATE_ROWS, track_invalid},
};

use super::{ChannelCriteria, Detector};
use crate::{
    launch::launch,
    signal::{SampleDecoder, to_shape_arg},
};

pub(crate) struct CausalDetector {
    criteria: Buffer<f32>,
    state: Buffer<f32>,
    words: Buffer<u32>,
}

impl CausalDetector {
    /// The arguments are those of [`Detector::new`], for blocks of up to `max_row_count` rows.
    pub fn new(
        device: &Device, decoder: &SampleDecoder, criteria: &[ChannelCriteria], max_row_count: usize,
    ) -> Result<Self> {
        let channel_count = decoder.column_list.len();
        Ok(Self {
            criteria: Detector::new(device, decoder, criteria)?.channel_criteria,
            state: device.upload_vector(&vec![0.0; CAUSAL_STATE_ROWS * channel_count])?,
            words: Buffer::empty(device, &[max_row_count.div_ceil(MASK_ROWS), channel_count])?,
        })
    }

    /// The mask words of the next block, which the next call overwrites. If `is_bridged`, it bridges gaps in place.
    pub fn track_block(&mut self, block: &Buffer<f32>, is_bridged: bool) -> Result<Buffer<u32>> {
        let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
        let words = self.words.slice_leading_rows(row_count.div_ceil(MASK_ROWS))?;
        assert_eq!(channel_count, words.shape()[1]);
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), channel_count);
        let (criteria, state, shape) = (self.criteria.as_arg(), self.state.as_arg(), to_shape_arg(block));
        // In bounds: the criteria, the state and the mask have the block's channels, and the mask has its rows.
        launch!(
            device,
            geometry,
            track_invalid(block.as_arg(), criteria, state, words.as_arg(), shape, is_bridged.into(), geometry.mapping)
        );
        Ok(words)
    }
}
