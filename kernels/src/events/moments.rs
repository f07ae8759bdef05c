//! Each channel's sum and sum of squares, in runs that are short enough to accumulate in f32.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::traversal::{RUN_LEN, Traversal, get_partition, load_or_zero};
use crate::components::{
    indexing::{get_item_index, get_lane_index},
    reduction::reduce_sum_plane,
};

/// Fills `partials`, of shape (runs, 2, channels).
#[cube(launch, launch_unchecked)]
pub fn sum_powers<N: Size>(
    block: &[Vector<f32, N>], partials: &mut [Vector<f32, N>], row_count: usize, pitch: usize,
    #[comptime] traversal: Traversal,
) {
    let (run, first_vector, end_vector) = get_partition(pitch, traversal);
    if run * RUN_LEN < row_count {
        for offset in range_stepped(0usize, RUN_LEN, traversal.row_unroll) {
            for vector in first_vector..end_vector {
                let mut sum = Vector::<f32, N>::new(0.0f32);
                let mut squares = Vector::<f32, N>::new(0.0f32);
                if offset > 0 {
                    sum = partials[2 * run * pitch + vector];
                    squares = partials[(2 * run + 1) * pitch + vector];
                }
                #[unroll]
                for step in 0..traversal.row_unroll {
                    let value = load_or_zero::<N>(block, run * RUN_LEN + offset + step, vector, pitch, row_count);
                    sum += value;
                    squares = fma(value, value, squares);
                }
                partials[2 * run * pitch + vector] = sum;
                partials[(2 * run + 1) * pitch + vector] = squares;
            }
        }
    }
}

/// Sums each `RUN_LEN` × `mapping.lane_count` rows of `partials` into one row of `totals`.
#[cube(launch, launch_unchecked)]
pub fn reduce_runs(
    partials: &[f32], totals: &mut [f32], row_count: usize, column_count: usize, #[comptime] mapping: WorkMapping,
) {
    let column = get_item_index(mapping) % column_count;
    let first_row = get_item_index(mapping) / column_count * RUN_LEN * mapping.lane_count;
    if first_row < row_count {
        let mut sum = 0.0f32;
        #[unroll]
        for step in 0..RUN_LEN {
            let row = first_row + step * mapping.lane_count + get_lane_index(mapping.lane_count);
            sum += select(row < row_count, partials[min(row, row_count - 1) * column_count + column], 0.0f32);
        }
        let total = reduce_sum_plane::<f32>(sum, mapping.lane_count);
        if get_lane_index(mapping.lane_count) == 0 {
            totals[get_item_index(mapping)] = total;
        }
    }
}
