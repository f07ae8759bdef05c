//! The range of a QR sweep, and the sweep with the fewest instructions.

use cubecl::prelude::*;

use super::{
    block::Block,
    bulge::{Triple, reflect_columns, reflect_rows},
    layout::*,
    z_row::ZRow,
};

/// One sweep, for all the matrices in lockstep.
#[derive(CubeType)]
pub struct Sweep<F: Float, N: Size> {
    /// The first row of each matrix's active block, where its bulge is introduced.
    pub top: Vector<u32, N>,
    pub shifts: Block<F, N>,
    /// The steps are `first..last`.
    pub first: usize,
    pub last: usize,
    /// The rows and columns to update are `begin..end`.
    pub begin: usize,
    pub end: usize,
}

/// Chases the bulge in memory, with two barriers per step.
#[cube]
pub fn sweep_in_place<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, sweep: &Sweep<F, N>,
    first_column: &Triple<F, N>, #[comptime] group: SchurGroupLayout,
) {
    let has_z_row = comptime![group.computes_form && group.memory == MemorySpace::Shared];
    let row_group = comptime![SchurGroupLayout { computes_form: has_z_row, ..group }];
    let mut z_row = ZRow::<F, N>::from_column(&*z, view, sweep.first, row_group);
    sync_group(group);
    for k in sweep.first..sweep.last {
        let is_first_step = sweep.top.equal(&splat_index::<N>(k));
        let reflector = reflect_rows::<F, N>(h, view, k, sweep.end, is_first_step, first_column, group);
        z_row.apply_step(z, view, k, &reflector, row_group);
        if comptime![group.computes_form && !has_z_row] {
            let start = view.get_z_index(0usize, k, group);
            reflector.apply_to_lines(z, start, view.pitch, 1usize, view.n, 0usize, group);
        }
        sync_group(group);
        reflect_columns::<F, N>(h, view, k, sweep.begin, sweep.end, &reflector, group);
        sync_group(group);
    }
    z_row.store_tail(z, view, sweep.last, row_group);
}
