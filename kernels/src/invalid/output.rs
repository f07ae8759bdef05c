//! Zeroing and imputation of invalid samples in an output block, whose row 0 is row `mask_offset` of the mask.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::get_item_index,
    mask::{BlockShape, MASK_ROWS, is_masked},
};

/// Zeroes the marked samples, with a unit for each word of the mask.
#[cube(launch, launch_unchecked)]
pub fn zero_invalid(
    block: &mut [f32], mask: &[u32], shape: &BlockShape, mask_offset: usize, #[comptime] mapping: WorkMapping,
) {
    let channel = get_item_index(mapping) % shape.channel_count;
    let first = get_item_index(mapping) / shape.channel_count * MASK_ROWS;
    if first < mask_offset + shape.row_count {
        let mut word = mask[get_item_index(mapping)];
        while word != 0 {
            let row = first + word.trailing_zeros() as usize;
            word &= word - 1;
            if row >= mask_offset && row < mask_offset + shape.row_count {
                block[(row - mask_offset) * shape.channel_count + channel] = 0.0f32;
            }
        }
    }
}

/// Words before the channels in each list of [`list_invalid_channels()`].
pub const LIST_HEADER_LEN: usize = 2;
const CHANNEL_COUNT: usize = 0;
/// The rows that are invalid on every channel.
const BLANK_ROWS: usize = 1;

#[derive(CubeLaunch, CubeType)]
pub struct ImputationArgs {
    pub row_count: usize,
    pub output_count: usize,
    /// Columns of W. They are the first channels of the mask.
    pub input_count: usize,
    pub mask_pitch: usize,
    pub mask_offset: usize,
}

/// Lists the inputs that have an invalid sample in each row of mask words. `lists` has a row of `LIST_HEADER_LEN` +
/// `input_count` entries for each.
#[cube(launch, launch_unchecked)]
pub fn list_invalid_channels(mask: &[u32], lists: &mut [u32], args: &ImputationArgs, #[comptime] mapping: WorkMapping) {
    let word_row = get_item_index(mapping);
    if word_row * MASK_ROWS < args.mask_offset + args.row_count {
        let start = word_row * (LIST_HEADER_LEN + args.input_count);
        let mut count = 0usize;
        let mut blank_rows = u32::MAX.runtime();
        for input in 0..args.input_count {
            let word = mask[word_row * args.mask_pitch + input];
            blank_rows &= word;
            if word != 0 {
                lists[start + LIST_HEADER_LEN + count] = input as u32;
                count += 1;
            }
        }
        lists[start + CHANNEL_COUNT] = count as u32;
        lists[start + BLANK_ROWS] = blank_rows;
    }
}

/// One Gauss–Seidel sweep that minimises ‖y‖ = ‖W x‖ over the invalid inputs of each row, which is their conditional
/// expectation. As zeros, they would not cancel the noise that is correlated with their neighbours'.
///
/// The columns of W are in CSC form, with unit norm. The last sweep also zeroes each invalid input's entry in
/// `output_indices`.
#[cube(launch, launch_unchecked)]
pub fn impute_invalid(
    whitened: &mut [f32], mask: &[u32], lists: &[u32], column_offsets: &[u32], row_indices: &[u32], weights: &[f32],
    output_indices: &[u32], args: &ImputationArgs, is_last_sweep: u32, #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < args.row_count {
        let start = row * args.output_count;
        let mask_row = row + args.mask_offset;
        let list = mask_row / MASK_ROWS * (LIST_HEADER_LEN + args.input_count);
        // Without a valid input the row is zero already.
        if (lists[list + BLANK_ROWS] >> (mask_row % MASK_ROWS) as u32) & 1 == 0 {
            let first_listed = list + LIST_HEADER_LEN;
            let end_listed = first_listed + lists[list + CHANNEL_COUNT] as usize;
            for listed in first_listed..end_listed {
                let input = lists[listed] as usize;
                if is_masked(mask, mask_row, input, args.mask_pitch) {
                    let first = column_offsets[input] as usize;
                    let end = column_offsets[input + 1] as usize;
                    let mut projection = 0.0f32;
                    for entry in first..end {
                        projection = fma(weights[entry], whitened[start + row_indices[entry] as usize], projection);
                    }
                    for entry in first..end {
                        whitened[start + row_indices[entry] as usize] -= projection * weights[entry];
                    }
                }
            }
            for listed in first_listed..select(is_last_sweep != 0, end_listed, first_listed) {
                let input = lists[listed] as usize;
                if is_masked(mask, mask_row, input, args.mask_pitch) {
                    whitened[start + output_indices[input] as usize] = 0.0f32;
                }
            }
        }
    }
}
