//! The kernels for matrices that stay in global memory. Vectors have one lane.
//!
//! All but [`apply_reflector()`] use one cube per matrix. Between launches, a matrix's state is in `records`.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    finish::{SchurOutputs, finish_matrix},
    hessenberg::{apply_all_reflectors, clear_tails, reflect_line},
    iteration::{IterationState, run_sweeps},
    layout::*,
    prepare::prepare_matrix,
    window::run_windowed_sweeps,
};
use crate::components::indexing::{get_item_index, get_lane_index};

/// Words in a matrix's record.
pub const RECORD_LEN: usize = 3;
/// The word that is 0 once the matrix has converged.
pub const BOTTOM: usize = 0;
const STALL_COUNT: usize = 1;
const MAX_ABS: usize = 2;

#[derive(CubeType, CubeLaunch)]
pub struct ReflectorPass {
    /// The column that defines the Hessenberg reflector.
    pub k: usize,
    /// 1 to apply it to H from the left, and to the rows of Z. 0 to apply it to H from the right.
    pub is_left: u32,
    /// The first work item that is a row of Z. It starts a plane.
    pub first_z_item: usize,
}

#[cube]
fn get_view(batch: &BatchLayout, matrix: usize) -> MatrixView {
    MatrixView::new_dense(matrix * batch.view_stride + PADDING, batch.pitch, batch.n, UNIT_POS as usize)
}

/// Prepares each matrix, and applies all its Hessenberg reflectors if `reduces` is 1.
#[cube(launch, launch_unchecked)]
pub fn prepare_batch<F: Float, N: Size>(
    input: &[F], h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], integer_workspace: &mut [Vector<u32, N>],
    records: &mut [u32], batch: &BatchLayout, reduces: u32, #[comptime] group: SchurGroupLayout,
    #[define(F)] _float: ElemType,
) {
    if CUBE_POS < batch.batch_size {
        let view = get_view(batch, CUBE_POS);
        let (matrix, offset) = (splat_index::<N>(CUBE_POS), CUBE_POS * INTEGERS_PER_ROW * batch.n);
        let max_abs = prepare_matrix::<F, N>(input, matrix, h, schur_vectors, integer_workspace, offset, &view, group);
        if reduces != 0 {
            apply_all_reflectors::<F, N>(h, schur_vectors, &view, group);
        }
        init_record(records, &view, max_abs.extract(0usize));
    }
}

#[cube]
fn init_record(records: &mut [u32], view: &MatrixView, max_abs: u32) {
    if view.unit == 0 {
        records[CUBE_POS * RECORD_LEN + BOTTOM] = (view.n - 1) as u32;
        records[CUBE_POS * RECORD_LEN + STALL_COUNT] = 0u32;
        records[CUBE_POS * RECORD_LEN + MAX_ABS] = max_abs;
    }
}

/// Prepares and reduces each matrix in shared memory. The group has a unit for each of `max_order` rows.
#[cube(launch, launch_unchecked)]
pub fn reduce_batch_shared<F: Float, N: Size>(
    input: &[F], h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], records: &mut [u32], batch: &BatchLayout,
    #[comptime] max_order: usize, #[comptime] group: SchurGroupLayout, #[define(F)] _float: ElemType,
) {
    if CUBE_POS < batch.batch_size {
        let view = get_view(batch, CUBE_POS);
        let shared = comptime![SchurGroupLayout { memory: MemorySpace::Shared, has_private_z: true, ..group }];
        let pitch = comptime![get_odd_pitch(max_order)];
        let staged = MatrixView::new_dense(PADDING.runtime(), pitch.runtime(), view.n, view.unit);
        let mut tile = Shared::<[Vector<F, N>]>::new_slice(comptime![get_dense_len(max_order, pitch)]);
        let mut integers = Shared::<[Vector<u32, N>]>::new_slice(comptime![INTEGERS_PER_ROW * max_order]);
        let mut z_row = Array::<Vector<F, N>>::new(comptime![max_order + 1]);
        let matrix = splat_index::<N>(CUBE_POS);
        let z = z_row.as_mut_slice();
        let max_abs = prepare_matrix::<F, N>(input, matrix, &mut tile, z, &mut integers, 0usize, &staged, shared);
        apply_all_reflectors::<F, N>(&mut tile, z_row.as_mut_slice(), &staged, shared);
        clear_tails::<F, N>(&mut tile, &staged, shared);
        store_staged::<F, N>(h, schur_vectors, &view, &tile, z_row.as_slice(), &staged, group);
        init_record(records, &view, max_abs.extract(0usize));
    }
}

/// Copies H and its border from `tile`, and each unit's `z_row`, to global memory.
#[cube]
fn store_staged<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], view: &MatrixView, tile: &[Vector<F, N>],
    z_row: &[Vector<F, N>], staged: &MatrixView, #[comptime] group: SchurGroupLayout,
) {
    for row in 0..view.n + 1 {
        let first_column = if comptime![staged.is_packed] { row } else { min(row, 1usize) };
        for column in range_stepped(first_column + view.unit, view.n + 2, group.unit_count) {
            h[view.get_index(row, column) - 1] = tile[staged.get_index(row, column) - 1];
        }
        if comptime![group.computes_form] {
            if view.unit < view.n {
                schur_vectors[view.get_z_index(view.unit, row, group)] = z_row[row];
            }
        }
    }
}

/// Applies one Hessenberg reflector from one side. A work item is one row or column.
#[cube(launch, launch_unchecked)]
pub fn apply_reflector<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], batch: &BatchLayout, pass: &ReflectorPass,
    #[comptime] mapping: WorkMapping, #[comptime] group: SchurGroupLayout, #[define(F)] _float: ElemType,
) {
    let (k, lane) = (pass.k, get_lane_index(mapping.lane_count));
    let is_z = get_item_index(mapping) >= pass.first_z_item;
    let is_column = pass.is_left != 0 && !is_z;
    let index = get_item_index(mapping) - select(is_z, pass.first_z_item, 0usize);
    let line_count = select(is_column, batch.n - k - 1, batch.n);
    let (matrix, line) = (index / line_count, index % line_count);
    let view = get_view(batch, min(matrix, batch.batch_size - 1));
    let len = select(matrix < batch.batch_size, view.n - k - 1, 0usize);
    if !is_z {
        let start = select(is_column, view.get_index(k + 1, k + 1 + line), view.get_index(line, k + 1));
        let stride = select(is_column, view.pitch, 1usize);
        reflect_line::<F, N>(h, schur_vectors, &view, k, start, stride, len, lane, mapping.lane_count, false);
    } else if comptime![group.computes_form] {
        if pass.is_left != 0 {
            let start = view.get_z_index(line, k + 1, group);
            reflect_line::<F, N>(h, schur_vectors, &view, k, start, view.pitch, len, lane, mapping.lane_count, true);
        }
    }
}

/// Runs up to `max_sweeps` sweeps from the state in the matrix's record, and updates the record.
#[cube]
fn resume_iteration<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], records: &mut [u32], view: &MatrixView,
    max_sweeps: u32, #[comptime] group: SchurGroupLayout,
) {
    let record = CUBE_POS * RECORD_LEN;
    let (bottom, stall_count) = (records[record + BOTTOM], records[record + STALL_COUNT]);
    let mut state = IterationState::<N> { bottom: Vector::new(bottom), stall_count: Vector::new(stall_count) };
    if comptime![group.memory == MemorySpace::Global] {
        run_windowed_sweeps::<F, N>(h, schur_vectors, view, &mut state, max_sweeps, group);
    } else {
        run_sweeps::<F, N>(h, schur_vectors, view, &mut state, max_sweeps, group);
    }
    if view.unit == 0 {
        records[record + BOTTOM] = state.bottom.extract(0usize);
        records[record + STALL_COUNT] = state.stall_count.extract(0usize);
    }
}

/// [`resume_iteration`] with H packed in shared memory. The group has a unit for each of `max_order` rows.
#[cube]
fn resume_packed<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], records: &mut [u32], view: &MatrixView,
    max_sweeps: u32, #[comptime] max_order: usize, #[comptime] group: SchurGroupLayout,
) {
    let packed = MatrixView::new_packed(view.n, view.unit, max_order);
    let mut tile = Shared::<[Vector<F, N>]>::new_slice(comptime![get_packed_len(max_order)]);
    let mut z_row = Array::<Vector<F, N>>::new(comptime![max_order + 1 + PREFETCH_COLUMNS]);
    for row in 0..view.n + 1 {
        for column in range_stepped(row + view.unit, view.n + 2, group.unit_count) {
            tile[packed.get_index(row, column) - 1] = h[view.get_index(row, column) - 1];
        }
        if comptime![group.computes_form] {
            z_row[row] = schur_vectors[view.get_z_index(min(view.unit, view.n - 1), row, group)];
        }
    }
    sync_cube();
    let shared =
        comptime![SchurGroupLayout { memory: MemorySpace::Shared, has_private_z: true, uses_registers: true, ..group }];
    resume_iteration::<F, N>(&mut tile, z_row.as_mut_slice(), records, &packed, max_sweeps, shared);
    store_staged::<F, N>(h, schur_vectors, view, &tile, z_row.as_slice(), &packed, group);
}

/// Runs up to `max_sweeps` more sweeps on each unconverged matrix: packed for `packed_order` rows, or in the group's
/// window if that is 0. If `has_tails` is 1, the entries below the subdiagonal are cleared first.
#[cube(launch, launch_unchecked)]
pub fn iterate_batch<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], records: &mut [u32], batch: &BatchLayout,
    has_tails: u32, max_sweeps: u32, #[comptime] packed_order: usize, #[comptime] group: SchurGroupLayout,
    #[define(F)] _float: ElemType,
) {
    if CUBE_POS < batch.batch_size {
        let view = get_view(batch, CUBE_POS);
        if has_tails != 0 {
            clear_tails::<F, N>(h, &view, group);
        }
        if comptime![packed_order == 0] {
            resume_iteration::<F, N>(h, schur_vectors, records, &view, max_sweeps, group);
        } else {
            resume_packed::<F, N>(h, schur_vectors, records, &view, max_sweeps, packed_order, group);
        }
    }
}

#[cube(launch, launch_unchecked)]
pub fn finish_batch<F: Float, N: Size>(
    h: &mut [Vector<F, N>], schur_vectors: &mut [Vector<F, N>], records: &[u32], outputs: &mut SchurOutputs<F>,
    batch: &BatchLayout, #[comptime] group: SchurGroupLayout, #[define(F)] _float: ElemType,
) {
    if CUBE_POS < batch.batch_size {
        let view = get_view(batch, CUBE_POS);
        let max_abs = Vector::<u32, N>::new(records[CUBE_POS * RECORD_LEN + MAX_ABS]);
        let bottom = Vector::<u32, N>::new(records[CUBE_POS * RECORD_LEN + BOTTOM]);
        finish_matrix::<F, N>(h, schur_vectors, &view, splat_index::<N>(CUBE_POS), max_abs, bottom, outputs, group);
    }
}
