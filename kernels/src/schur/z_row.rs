//! The part of a unit's row of Z that is in registers during a sweep.

use cubecl::prelude::*;

use super::{
    bulge::{Reflector, Triple},
    layout::*,
};
use crate::components::indexing::assume_in_bounds;

/// The three entries that the next step reflects, and one prefetched: a load may take as long as a step.
#[derive(CubeType)]
pub struct ZRow<F: Float, N: Size> {
    entries: Array<Vector<F, N>>,
}

#[cube]
fn get_entry_index(view: &MatrixView, column: usize, #[comptime] group: SchurGroupLayout) -> usize {
    assume_in_bounds(view.get_z_index(min(view.unit, view.n), column, group))
}

#[cube]
impl<F: Float, N: Size> ZRow<F, N> {
    /// For a sweep whose first step is `k`.
    pub fn from_column(
        z: &[Vector<F, N>], view: &MatrixView, k: usize, #[comptime] group: SchurGroupLayout,
    ) -> ZRow<F, N> {
        let mut entries = Array::<Vector<F, N>>::new(4usize);
        #[unroll]
        for index in 0..comptime![4 * usize::from(group.computes_form)] {
            entries[index] = z[get_entry_index(view, k + index, group)];
        }
        ZRow::<F, N> { entries }
    }

    pub fn apply_step(
        &mut self, z: &mut [Vector<F, N>], view: &MatrixView, k: usize, reflector: &Reflector<F, N>,
        #[comptime] group: SchurGroupLayout,
    ) {
        if comptime![group.computes_form] {
            let reflected = reflector.apply(&Triple::<F, N>::read(self.entries.as_slice(), 0usize, 1usize));
            let entry_index = get_entry_index(view, k, group);
            if comptime![group.has_private_z] || view.unit < view.n {
                z[entry_index] = reflected.a;
            }
            self.entries[0] = reflected.b;
            self.entries[1] = reflected.c;
            self.entries[2] = self.entries[3];
            self.entries[3] = z[entry_index + 4 * view.get_z_stride(group)];
        }
    }

    /// Stores the remaining entries after a sweep whose last step was `k` − 1.
    pub fn store_tail(&self, z: &mut [Vector<F, N>], view: &MatrixView, k: usize, #[comptime] group: SchurGroupLayout) {
        if comptime![group.computes_form] {
            if view.unit < view.n {
                z[get_entry_index(view, k, group)] = self.entries[0];
                z[get_entry_index(view, k + 1, group)] = self.entries[1];
            }
        }
    }
}
