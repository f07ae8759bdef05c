//! Sorts a factor's columns by descending norm, between sweeps.
//!
//! In late sweeps only columns of similar norm have large rotations. Sorting puts them in neighbouring blocks, where
//! a few opening rounds orthogonalise them before the sweep.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::sweep::is_active;
use crate::{
    components::{
        float_bits::get_magnitude,
        indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
        reduction::reduce_sum_plane,
    },
    dense::cholesky::{CholeskyParams, Chunk, compute_pivot_key_scalar, count_preceding_scalar},
};

/// Copies each column to `scratch`, and writes its sort key and its deferred scale to `keys`.
#[cube(launch, launch_unchecked)]
pub fn copy_columns_to_scratch<F: Float, N: Size>(
    progress: &mut [Atomic<u32>], factor: &[Vector<F, N>], scales: &[F], scratch: &mut [Vector<F, N>], keys: &mut [F],
    sweep: u32, chunk: &Chunk, params: &CholeskyParams, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let (index, lane) = (get_item_index(mapping), get_lane_index(mapping.lane_count));
    if is_active(&*progress, index / chunk.column_count, sweep, chunk, params) {
        let pitch = chunk.pitch / N::value();
        let mut squares = Vector::<F, N>::new(F::new(0.0f32));
        for row in range_stepped(index * pitch + lane, (index + 1) * pitch, mapping.lane_count) {
            let entries = factor[row];
            scratch[row] = entries;
            squares = fma(entries, entries, squares);
        }
        let norm = reduce_sum_plane::<F>(squares.vector_sum(), mapping.lane_count) / (F::new(1.0f32) + scales[index]);
        if lane == 0 {
            // Padding sorts last, even after a column that is not finite.
            let is_used = get_magnitude::<F, Single>(wrap_scalar::<F>(norm)).extract(0usize) != 0;
            keys[2 * index] = compute_pivot_key_scalar::<F>(norm, is_used);
            keys[2 * index + 1] = scales[index];
        }
    }
}

/// Copies each column and its deferred scale back, to the rank of its key.
#[cube(launch, launch_unchecked)]
pub fn permute_columns<F: Float, N: Size>(
    progress: &mut [Atomic<u32>], factor: &mut [Vector<F, N>], scales: &mut [F], scratch: &[Vector<F, N>], keys: &[F],
    sweep: u32, chunk: &Chunk, params: &CholeskyParams, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let (index, lane) = (get_item_index(mapping), get_lane_index(mapping.lane_count));
    if is_active(&*progress, index / chunk.column_count, sweep, chunk, params) {
        let (offset, key) = (index - index % chunk.column_count, keys[2 * index]);
        let mut rank = 0u32;
        for other in range_stepped(offset + lane, offset + chunk.column_count, mapping.lane_count) {
            rank += count_preceding_scalar::<F>(keys[2 * other], other as u32, key, index as u32);
        }
        let target = offset + reduce_sum_plane::<u32>(rank, mapping.lane_count) as usize;
        let pitch = chunk.pitch / N::value();
        for row in range_stepped(lane, pitch, mapping.lane_count) {
            factor[target * pitch + row] = scratch[index * pitch + row];
        }
        if lane == 0 {
            scales[target] = keys[2 * index + 1];
        }
    }
}
