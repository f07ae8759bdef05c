//! The shifts for a chain of bulges: the eigenvalues of a trailing submatrix of the active block.

use cubecl::prelude::*;

use super::{
    block::Block,
    iteration::{IterationState, run_sweeps},
    layout::*,
    scaling::is_nonzero,
    shifts::EXCEPTIONAL_PERIOD,
    sweep::Sweep,
};
use crate::components::float_bits::splat_constant;

/// Rows between consecutive bulges. At this distance their steps access disjoint entries.
pub const BULGE_SPACING: usize = 4;

/// The sweep limit for computing the shifts, per bulge. About half as many are typical.
pub const SWEEPS_PER_BULGE: usize = 8;

/// Writes a 2 × 2 block to `shifts` for each bulge of the sweep, and returns their count.
///
/// One unit computes the shifts, so a chain is faster only in a large active block. A stalled iteration uses the single
/// pair of `sweep`, which may be exceptional.
#[cube]
pub fn select_shifts<F: Float, N: Size>(
    h: &[Vector<F, N>], tile: &mut [Vector<F, N>], shifts: &mut [Vector<F, N>], view: &MatrixView, sweep: &Sweep<F, N>,
    stall_count: u32, #[comptime] group: SchurGroupLayout,
) -> usize {
    let mut bulge_count = 1usize.runtime();
    #[unroll]
    for count in 2..comptime![group.window.bulge_count + 1] {
        let is_profitable = sweep.last - sweep.first >= count * count * group.window.rows_per_squared_bulge;
        bulge_count += usize::cast_from(is_profitable && stall_count + 1 < EXCEPTIONAL_PERIOD);
    }
    if bulge_count > 1 {
        let order = 2 * bulge_count;
        let pitch = comptime![2 * group.window.bulge_count + 1];
        let tile_view = MatrixView::new_dense(PADDING.runtime(), pitch.runtime(), order, 0usize.runtime());
        let corner = sweep.last + 1 - order;
        for index in range_stepped(view.unit, tile_view.get_index(order + 1, 0usize), group.unit_count) {
            let (row, column) = ((max(index, PADDING) - PADDING) / pitch, (max(index, PADDING) - PADDING) % pitch);
            let entry = h[view.get_index(corner + row, corner + min(column, order))];
            tile[index] =
                select(index >= PADDING && row < order && column < order, entry, splat_constant::<F, N>(0.0f32));
        }
        sync_cube();
        if view.unit == 0 {
            let serial = comptime![group.to_subgroup(MemorySpace::Private, 1)];
            let mut state = IterationState::<N> { bottom: splat_index::<N>(order - 1), stall_count: Vector::new(0u32) };
            // Without `computes_form`, nothing is written through the argument for Z.
            run_sweeps::<F, N>(tile, shifts, &tile_view, &mut state, (bulge_count * SWEEPS_PER_BULGE) as u32, serial);
            pair_shifts::<F, N>(&*tile, shifts, &tile_view);
        }
    } else if view.unit == 0 {
        sweep.shifts.write(shifts, 0usize, 2usize);
    }
    sync_cube();
    bulge_count
}

/// Writes the 2 × 2 blocks of a quasi-triangular matrix to `shifts`, and its real eigenvalues in pairs.
#[cube]
fn pair_shifts<F: Float, N: Size>(h: &[Vector<F, N>], shifts: &mut [Vector<F, N>], view: &MatrixView) {
    let zero = splat_constant::<F, N>(0.0f32);
    let mut unpaired = splat_constant::<F, N>(0.0f32);
    let mut pair_count = 0usize;
    let mut row_count = view.n;
    while row_count > 0 {
        let last = view.get_index(row_count - 1, row_count - 1);
        if row_count > 1 && is_nonzero::<F, N>(h[last - 1]).extract(0usize) {
            let block = Block::<F, N>::read(h, last - view.pitch - 1, view.pitch);
            block.write(shifts, SHIFT_LEN * pair_count, 2usize);
            pair_count += 1;
            row_count -= 2;
        } else {
            if row_count % 2 == 1 {
                let real_pair = Block::<F, N> { a: unpaired, b: zero, c: zero, d: h[last] };
                real_pair.write(shifts, SHIFT_LEN * pair_count, 2usize);
                pair_count += 1;
            }
            unpaired = h[last];
            row_count -= 1;
        }
    }
}
