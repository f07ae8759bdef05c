//! Copies of a subset of the rows and channels of a block.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::convert::NO_COLUMN;
use crate::components::{
    indexing::{gather_lanes, get_item_index, get_lane_index},
    mask::{BlockShape, is_masked},
};

/// Copies the rows of `shape` from row `input_row` on to row `output_row` on.
#[cube(launch, launch_unchecked)]
pub fn copy_rows(
    input: &[f32], output: &mut [f32], shape: &BlockShape, input_row: usize, output_row: usize,
    #[comptime] mapping: WorkMapping,
) {
    let (row, pitch) = (get_item_index(mapping), shape.channel_count);
    if row < shape.row_count {
        for channel in range_stepped(get_lane_index(mapping.lane_count), pitch, mapping.lane_count) {
            output[(output_row + row) * pitch + channel] = input[(input_row + row) * pitch + channel];
        }
    }
}

/// Fills `output`, of shape (`group_count`, rows, `group_len`), with the channels that `members` lists for each
/// group. A row that is set in the group's column of `excluded_mask` is zero, and so is a member `NO_COLUMN`.
#[cube(launch, launch_unchecked)]
pub fn gather_groups<N: Size>(
    block: &[f32], members: &[Vector<u32, N>], excluded_mask: &[u32], output: &mut [Vector<f32, N>],
    shape: &BlockShape, group_count: usize, group_len: usize, #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < shape.row_count {
        let pitch = group_len / N::value();
        let row_start = Vector::<u32, N>::new((row * shape.channel_count) as u32);
        let last_channel = Vector::<u32, N>::new((shape.channel_count - 1) as u32);
        for group in 0..group_count {
            let is_included = !is_masked(excluded_mask, row, group, group_count);
            let start = (group * shape.row_count + row) * pitch;
            for vector in range_stepped(get_lane_index(mapping.lane_count), pitch, mapping.lane_count) {
                let mut values = Vector::<f32, N>::new(0.0f32);
                if is_included {
                    let channels = members[group * pitch + vector];
                    let gathered = gather_lanes::<f32, N>(block, row_start + min(channels, last_channel));
                    values = select_many(channels.equal(&Vector::new(NO_COLUMN)), values, gathered);
                }
                output[start + vector] = values;
            }
        }
    }
}
