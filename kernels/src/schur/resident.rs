//! The entire decomposition in one launch, for a CPU and for matrices that fit in shared memory.

use cubecl::prelude::*;

use super::{
    finish::{SchurOutputs, finish_matrix},
    hessenberg::{apply_all_reflectors, clear_tails},
    iteration::{IterationState, run_sweeps},
    layout::*,
    prepare::prepare_matrix,
};
use crate::components::indexing::{claim_item, get_lane_index};

/// Entries from one group's matrix to the next in shared memory, which put the groups of a plane in different banks.
pub fn get_shared_stride(max_order: usize, group: SchurGroupLayout) -> usize {
    let row_count = max_order + PREFETCH_COLUMNS * usize::from(group.computes_form && !group.has_private_z);
    let offset = group.unit_count % group.plane_size;
    (get_dense_len(row_count, get_odd_pitch(max_order)) - offset).next_multiple_of(group.plane_size) + offset
}

#[cube]
fn decompose_one<F: Float, N: Size>(
    input: &[F], outputs: &mut SchurOutputs<F>, h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>],
    integer_workspace: &mut [Vector<u32, N>], offset: usize, view: &MatrixView, matrix: Vector<u32, N>,
    max_sweeps: u32, #[comptime] group: SchurGroupLayout,
) {
    let max_abs = prepare_matrix::<F, N>(input, matrix, h, schur_vectors, integer_workspace, offset, view, group);
    apply_all_reflectors::<F, N>(h, schur_vectors, view, group);
    clear_tails::<F, N>(h, view, group);
    let mut state = IterationState::<N> { bottom: splat_index::<N>(view.n - 1), stall_count: Vector::new(0u32) };
    run_sweeps::<F, N>(h, schur_vectors, view, &mut state, max_sweeps, group);
    finish_matrix::<F, N>(h, schur_vectors, view, matrix, max_abs, state.bottom, outputs, group);
}

/// Each core decomposes one vector of matrices at a time, in its partition of the workspace.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn decompose_cpu<F: Float, N: Size>(
    input: &[F], outputs: &mut SchurOutputs<F>, h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>],
    integers: &mut [Vector<u32, N>], queue: &mut [Atomic<u32>], batch: &BatchLayout, max_sweeps: u32,
    #[comptime] group: SchurGroupLayout, #[define(F)] _float: ElemType,
) {
    let core = UNIT_POS as usize;
    let view = MatrixView::new_dense(core * batch.view_stride + PADDING, batch.pitch, batch.n, 0usize.runtime());
    let item_count = batch.batch_size.div_ceil(N::value());
    let mut item = claim_item(queue, item_count);
    while item < item_count {
        // Surplus lanes repeat the last matrix, and write the same result.
        let mut matrix = Vector::<u32, N>::new(0u32);
        #[unroll]
        for lane in 0..N::value() {
            matrix.insert(lane, min(item * N::value() + lane, batch.batch_size - 1) as u32);
        }
        let offset = core * INTEGERS_PER_ROW * batch.n;
        decompose_one::<F, N>(input, outputs, h, schur_vectors, integers, offset, &view, matrix, max_sweeps, group);
        item = claim_item(queue, item_count);
    }
}

/// Each group decomposes a matrix of up to `max_order` rows in shared memory. Vectors have one lane, and the strides
/// in `batch` are unused.
#[cube(launch, launch_unchecked)]
pub fn decompose_gpu<F: Float, N: Size>(
    input: &[F], outputs: &mut SchurOutputs<F>, batch: &BatchLayout, max_sweeps: u32, #[comptime] max_order: usize,
    #[comptime] group: SchurGroupLayout, #[define(F)] _float: ElemType,
) {
    let stride = comptime![get_shared_stride(max_order, group)];
    let integer_count = comptime![INTEGERS_PER_ROW * max_order];
    let mut h = Shared::<[Vector<F, N>]>::new_slice(comptime![group.group_count * stride]);
    let mut integers = Shared::<[Vector<u32, N>]>::new_slice(comptime![group.group_count * integer_count]);
    let (group_index, unit) = (UNIT_POS as usize / group.unit_count, get_lane_index(group.unit_count));
    let pitch = comptime![get_odd_pitch(max_order)];
    let view = MatrixView::new_dense(group_index * stride + PADDING, pitch.runtime(), batch.n, unit);
    // Surplus groups repeat the last matrix, and write the same result.
    let matrix = splat_index::<N>(min(CUBE_POS * group.group_count + group_index, batch.batch_size - 1));
    let offset = group_index * integer_count;
    if comptime![group.has_private_z || !group.computes_form] {
        let mut z_row = Array::<Vector<F, N>>::new(comptime![max_order + 1 + PREFETCH_COLUMNS]);
        let z = z_row.as_mut_slice();
        decompose_one::<F, N>(input, outputs, &mut h, z, &mut integers, offset, &view, matrix, max_sweeps, group);
    } else {
        let mut z = Shared::<[Vector<F, N>]>::new_slice(comptime![group.group_count * stride]);
        decompose_one::<F, N>(input, outputs, &mut h, &mut z, &mut integers, offset, &view, matrix, max_sweeps, group);
    }
}
