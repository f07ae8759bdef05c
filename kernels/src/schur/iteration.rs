//! The QR iteration: deflation, the active block, and the loop over sweeps.

use cubecl::prelude::*;

use super::{
    layout::*,
    register_sweep::sweep_in_registers,
    scaling::{get_epsilon, get_safe_min, get_working_roundoff, is_nonzero},
    shifts::{compute_first_column, compute_shifts},
    sweep::{Sweep, sweep_in_place},
};
use crate::components::float_bits::splat_constant;

/// After this many, a subdiagonal entry need only be negligible relative to the largest entry of the matrix.
const MAX_SWEEPS_WITHOUT_DEFLATION: u32 = 15;

#[derive(CubeType)]
pub struct IterationState<N: Size> {
    /// The last row of the active block, which is the last unreduced block larger than 2 × 2, or 0 once converged.
    pub bottom: Vector<u32, N>,
    /// Sweeps since `bottom` changed.
    pub stall_count: Vector<u32, N>,
}

/// Runs up to `max_sweeps` single-bulge sweeps on a matrix in private or shared memory.
#[cube]
pub fn run_sweeps<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, state: &mut IterationState<N>, max_sweeps: u32,
    #[comptime] group: SchurGroupLayout,
) {
    let mut last = reduce_max_lockstep::<N>(state.bottom, group);
    let mut sweep_count = 0u32;
    loop {
        last = deflate_matrix::<F, N>(h, view, state, last, group);
        if last == 0 || sweep_count >= max_sweeps {
            break;
        }
        let sweep = plan_sweep::<F, N>(&*h, view, &*state, last, group);
        let column =
            compute_first_column::<F, N>(&*h, view, min(sweep.top, splat_index::<N>(view.n - 3)), &sweep.shifts);
        if comptime![group.uses_registers] {
            sweep_in_registers::<F, N>(h, z, view, &sweep, &column, group);
        } else {
            sweep_in_place::<F, N>(h, z, view, &sweep, &column, group);
        }
        sweep_count += 1;
        state.stall_count += Vector::new(1u32);
    }
}

/// Zeroes the negligible subdiagonal entries up to row `last`, by the criterion of Ahues and Tisseur, and updates
/// `state`. Returns the new `last`: the maximum `bottom` of the matrices in lockstep.
#[cube]
pub fn deflate_matrix<F: Float, N: Size>(
    h: &mut [Vector<F, N>], view: &MatrixView, state: &mut IterationState<N>, last: usize,
    #[comptime] group: SchurGroupLayout,
) -> usize {
    let is_stalled = state.stall_count.greater_equal(&Vector::new(MAX_SWEEPS_WITHOUT_DEFLATION));
    let threshold = select_many(is_stalled, get_working_roundoff::<F, N>(), get_safe_min::<F, N>());
    for k in range_stepped(1 + view.unit, last + 1, group.unit_count) {
        let (above, diagonal) = (view.get_index(k - 1, k), view.get_index(k, k));
        let (a, b, c, d) = (h[above - 1], h[above], h[diagonal - 1], h[diagonal]);
        let is_small = c.abs().less_equal(&(get_epsilon::<F, N>() * (a.abs() + d.abs())));
        let is_product_small = (b * c).abs().less_equal(&(get_epsilon::<F, N>() * (d * (a - d)).abs()));
        let is_negligible = is_small.vec_and(is_product_small).or(c.abs().less_equal(&threshold));
        let is_active = splat_index::<N>(k).less_equal(&state.bottom);
        h[diagonal - 1] = select_many(is_negligible.vec_and(is_active), splat_constant::<F, N>(0.0f32), c);
    }
    sync_group(group);
    let mut candidate = Vector::<u32, N>::new(0u32);
    for k in range_stepped(2 + view.unit, last + 1, group.unit_count) {
        let (lower, upper) = (h[view.get_index(k, k - 1)], h[view.get_index(k - 1, k - 2)]);
        let is_unreduced = is_nonzero::<F, N>(lower).vec_and(is_nonzero::<F, N>(upper));
        candidate = select_many(is_unreduced, splat_index::<N>(k), candidate);
    }
    let bottom = reduce_max_matrix::<N>(candidate, group);
    state.stall_count = select_many(bottom.equal(&state.bottom), state.stall_count, Vector::new(0u32));
    state.bottom = bottom;
    reduce_max_lockstep::<N>(bottom, group)
}

/// Finds the top of each active block, and computes its shifts.
#[cube]
pub fn plan_sweep<F: Float, N: Size>(
    h: &[Vector<F, N>], view: &MatrixView, state: &IterationState<N>, last: usize, #[comptime] group: SchurGroupLayout,
) -> Sweep<F, N> {
    let mut split = Vector::<u32, N>::new(0u32);
    for k in range_stepped(1 + view.unit, last, group.unit_count) {
        let is_below = splat_index::<N>(k).greater_equal(&state.bottom);
        split = select_many(is_nonzero::<F, N>(h[view.get_index(k, k - 1)]).or(is_below), split, splat_index::<N>(k));
    }
    split = reduce_max_matrix::<N>(split, group);
    let shifts = compute_shifts::<F, N>(h, view, split, max(state.bottom, Vector::new(2u32)), state.stall_count);
    let top = select_many(state.bottom.equal(&Vector::new(0u32)), splat_index::<N>(view.n), split);
    let first = view.n - reduce_max_lockstep::<N>(splat_index::<N>(view.n) - top, group);
    let mut begin = first;
    let mut end = last + 1;
    if comptime![group.computes_form] {
        begin = 0usize;
        end = view.n;
    }
    Sweep::<F, N> { top, shifts, first, last, begin, end }
}
