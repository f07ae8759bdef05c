//! Bit masks over blocks of samples.
//!
//! A mask has shape (words, channels), with one word for each [`MASK_ROWS`] rows. Bits past the last row are 0.

use cubecl::prelude::*;

/// Rows per mask word.
pub const MASK_ROWS: usize = 32;

/// The shape of a block and of its mask.
#[derive(CubeLaunch, CubeType)]
pub struct BlockShape {
    pub row_count: usize,
    pub channel_count: usize,
}

#[cube]
pub fn is_masked(mask: &[u32], row: usize, channel: usize, channel_count: usize) -> bool {
    (mask[row / MASK_ROWS * channel_count + channel] >> (row % MASK_ROWS) as u32) & 1 != 0
}
