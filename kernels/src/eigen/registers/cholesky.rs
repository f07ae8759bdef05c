//! Cholesky factorisation in a group's registers.

use cubecl::prelude::*;

use super::load::GroupTask;
use crate::{
    components::{
        indexing::{Single, wrap_scalar},
        scale::Scale,
    },
    dense::cholesky::{Shift, is_breakdown},
    eigen::parallel_jacobi::{JacobiGroupLayout, UnitIndices, is_set_in_any_group},
};

/// Right-looking Cholesky on the leading `size` columns. Returns whether it broke down.
#[cube]
pub(super) fn factor_in_registers<F: Float>(
    top: &mut Array<F>, bottom: &mut Array<F>, diagonal: &[F], size: usize, scale: &Scale<F, Single>,
    shift: &Shift<F, Single>, task: &GroupTask, unit: &UnitIndices, #[comptime] layout: JacobiGroupLayout,
) -> bool {
    // Each lane's rows are contiguous so that loads are vectorised. The padding avoids bank conflicts.
    let stride = comptime![layout.row_count.next_multiple_of(4) | 4];
    let buffer_len = comptime![layout.group_count * layout.lane_count * stride];
    // The pivot column is double-buffered, so each step needs one barrier.
    let mut shared = Shared::<[F]>::new_aligned_slice(comptime![2 * buffer_len], 16usize);
    let bottom_index = unit.pair + layout.pair_count;
    let mut top_pivot = F::new(1.0f32);
    let mut bottom_pivot = F::new(1.0f32);
    let mut has_failed = false;
    let mut step = 0usize;
    sync_cube();
    while has_next_step(step, step < size && !has_failed, layout) {
        let start = step % 2 * buffer_len + unit.group * layout.lane_count * stride;
        let lane_offset = start + unit.lane * stride;
        if unit.is_member && step == unit.pair {
            store_pivot_column::<F>(&*top, &mut shared, lane_offset, layout);
        }
        if unit.is_member && step == bottom_index {
            store_pivot_column::<F>(&*bottom, &mut shared, lane_offset, layout);
        }
        sync_cube();

        let increment = shift.evaluate(scale.apply(wrap_scalar(diagonal[task.offset + step]))).extract(0usize);
        let shifted = shared[start + step % layout.lane_count * stride + step / layout.lane_count] + increment;
        has_failed = has_failed || (step < size && is_breakdown::<F, Single>(wrap_scalar(shifted)).extract(0usize));
        let pivot = select(step < size && !has_failed, shifted, F::new(1.0f32));
        let factor = F::new(-1.0f32) / pivot;
        let top_entry = shared[start + unit.pair % layout.lane_count * stride + unit.pair / layout.lane_count];
        let bottom_entry = shared[start + bottom_index % layout.lane_count * stride + bottom_index / layout.lane_count];
        let top_multiplier = select(unit.pair > step, top_entry * factor, F::new(0.0f32));
        let bottom_multiplier = select(bottom_index > step, bottom_entry * factor, F::new(0.0f32));
        top_pivot = select(step == unit.pair, pivot, top_pivot);
        bottom_pivot = select(step == bottom_index, pivot, bottom_pivot);
        #[unroll]
        for local_row in 0..layout.row_count {
            let entry = shared[lane_offset + local_row];
            top[local_row] = fma(top_multiplier, entry, top[local_row]);
            bottom[local_row] = fma(bottom_multiplier, entry, bottom[local_row]);
        }
        step += 1;
    }
    finish_factor_column(top, unit.pair, top_pivot, size, unit, layout);
    finish_factor_column(bottom, bottom_index, bottom_pivot, size, unit, layout);
    has_failed
}

/// Packed groups run all steps, because a vote among them would cost more than it saves.
#[cube]
fn has_next_step(step: usize, is_incomplete: bool, #[comptime] layout: JacobiGroupLayout) -> bool {
    if comptime![layout.is_packed()] {
        step < 2 * layout.pair_count
    } else {
        is_set_in_any_group(is_incomplete, layout)
    }
}

/// The entries above the pivot column's diagonal are stale, and affect only stale entries.
#[cube]
fn store_pivot_column<F: Float>(
    column: &Array<F>, shared: &mut [F], start: usize, #[comptime] layout: JacobiGroupLayout,
) {
    #[unroll]
    for local_row in 0..layout.row_count {
        shared[start + local_row] = column[local_row];
    }
}

#[cube]
fn finish_factor_column<F: Float>(
    column: &mut Array<F>, index: usize, pivot: F, size: usize, unit: &UnitIndices,
    #[comptime] layout: JacobiGroupLayout,
) {
    let root = pivot.sqrt();
    let reciprocal = F::new(1.0f32) / root;
    #[unroll]
    for local_row in 0..layout.row_count {
        let row = local_row * layout.lane_count + unit.lane;
        let entry = select(row == index, root, column[local_row] * reciprocal);
        column[local_row] = select(row >= index && index < size, entry, F::new(0.0f32));
    }
    column[layout.row_count] = F::new(0.0f32);
    column[layout.row_count + 1] = F::new(0.0f32);
}
