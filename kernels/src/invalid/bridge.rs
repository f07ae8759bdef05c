//! Makes each channel continuous across its gaps of invalid samples, so that a high-pass filter does not ring.
//!
//! A gap is filled with the level before it, and all later samples are shifted by that level minus the level after it.
//! The result is the valid samples plus a prefix sum with a term at each gap edge. The filter removes the constant
//! that depends on the start of the block.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::get_item_index,
    mask::{BlockShape, MASK_ROWS, is_masked},
};

/// The level next to a gap is the mean of at most this many valid samples.
const MAX_LEVEL_LEN: usize = 8;

/// The bits of the word at `index` whose validity differs from the previous row's.
#[cube]
fn find_edges(mask: &[u32], index: usize, shape: &BlockShape) -> u32 {
    let word = mask[index];
    let mut carry = word & 1;
    if index >= shape.channel_count {
        carry = mask[index - shape.channel_count] >> 31;
    }
    let row_count = min(shape.row_count - index / shape.channel_count * MASK_ROWS, MASK_ROWS);
    (word ^ ((word << 1) | carry)) & (u32::MAX >> (MASK_ROWS - row_count) as u32)
}

/// The term of the edge at `row`: the level before a gap that starts there, or minus the level after one that ends.
#[cube]
fn compute_edge_shift(block: &[f32], mask: &[u32], row: usize, channel: usize, shape: &BlockShape) -> f32 {
    let is_start = is_masked(mask, row, channel, shape.channel_count);
    let max_count = min(select(is_start, row, shape.row_count - row), MAX_LEVEL_LEN);
    let mut sum = 0.0f32;
    let mut count = 0usize;
    for distance in 0..max_count {
        let other = select(is_start, row - 1 - distance, row + distance);
        if count == distance && !is_masked(mask, other, channel, shape.channel_count) {
            sum += block[other * shape.channel_count + channel];
            count += 1;
        }
    }
    select(is_start, sum, -sum) / f32::cast_from(count)
}

/// Sets `shifts`, which has the shape of the mask, to the sum of each word's terms.
#[cube(launch, launch_unchecked)]
pub fn sum_edge_shifts(
    block: &[f32], mask: &[u32], shifts: &mut [f32], shape: &BlockShape, #[comptime] mapping: WorkMapping,
) {
    let index = get_item_index(mapping);
    let first = index / shape.channel_count * MASK_ROWS;
    if first < shape.row_count {
        let mut edges = find_edges(mask, index, shape);
        let mut sum = 0.0f32;
        while edges != 0 {
            let row = first + edges.trailing_zeros() as usize;
            edges &= edges - 1;
            sum += compute_edge_shift(block, mask, row, index % shape.channel_count, shape);
        }
        shifts[index] = sum;
    }
}

/// The exclusive prefix sum of each channel's `shifts`.
#[cube(launch, launch_unchecked)]
pub fn accumulate_shifts(
    shifts: &[f32], prefix_sums: &mut [f32], shape: &BlockShape, #[comptime] mapping: WorkMapping,
) {
    let channel = get_item_index(mapping);
    if channel < shape.channel_count {
        let mut sum = 0.0f32;
        for word_row in 0..shape.row_count.div_ceil(MASK_ROWS) {
            prefix_sums[word_row * shape.channel_count + channel] = sum;
            sum += shifts[word_row * shape.channel_count + channel];
        }
    }
}

#[cube(launch, launch_unchecked)]
pub fn bridge_gaps(
    block: &[f32], mask: &[u32], prefix_sums: &[f32], output: &mut [f32], shape: &BlockShape,
    #[comptime] mapping: WorkMapping,
) {
    let index = get_item_index(mapping);
    let channel = index % shape.channel_count;
    let first = index / shape.channel_count * MASK_ROWS;
    if first < shape.row_count {
        let word = mask[index];
        let edges = find_edges(mask, index, shape);
        let mut shift = prefix_sums[index];
        for row in first..min(first + MASK_ROWS, shape.row_count) {
            let bit = 1u32 << (row - first) as u32;
            if edges & bit != 0 {
                shift += compute_edge_shift(block, mask, row, channel, shape);
            }
            let value = block[row * shape.channel_count + channel];
            output[row * shape.channel_count + channel] = shift + select(word & bit != 0, 0.0f32, value);
        }
    }
}
