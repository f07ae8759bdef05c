//! Blocked right-looking Cholesky factorisation in global memory. `schur` is the trailing Schur complement.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    input::{CholeskyParams, get_size},
    unblocked::factor_in_place,
    workspace::{ATTEMPT, Chunk, PROGRESS_WORD_COUNT, SPIN_TIMED_OUT, get_counter_offset},
};
use crate::components::{
    float_bits::splat_constant,
    grid_sync::{acquire_task_index, signal_counters, wait_for_counters},
    indexing::{Single, get_item_index, wrap_scalar},
};

/// Columns per panel: a multiple of every vector width used here.
pub const PANEL_WIDTH: usize = 8;

/// Reads the `PANEL_WIDTH` × `PANEL_WIDTH` block whose first vector is at `start`, in column-major order.
#[cube]
fn read_block<F: Float, N: Size>(schur: &[Vector<F, N>], start: usize, pitch: usize) -> Array<Vector<F, Single>> {
    let width = N::value().comptime();
    let mut block = Array::<Vector<F, Single>>::new(PANEL_WIDTH * PANEL_WIDTH);
    #[unroll]
    for column in 0..PANEL_WIDTH {
        #[unroll]
        for row in 0..PANEL_WIDTH {
            let vector = schur[start + column * pitch + comptime![row / width]];
            block[column * PANEL_WIDTH + row] = wrap_scalar(vector.extract(comptime![row % width]));
        }
    }
    block
}

/// The triangular solve that converts `rows` of the panel to rows of the factor. `pivot_block` is the factored diagonal
/// block with its diagonal inverted. Entry `k` of a row is at `offset + k * stride`.
#[cube]
fn solve_rows<F: Float, N: Size>(
    rows: &mut Array<Vector<F, N>>, pivot_block: &Array<Vector<F, Single>>, offset: usize, #[comptime] stride: usize,
) {
    #[unroll]
    for k in 0..PANEL_WIDTH {
        let mut entry = rows[offset + k * stride];
        #[unroll]
        for j in 0..k {
            let weight = Vector::<F, N>::cast_from(-pivot_block[j * PANEL_WIDTH + k]);
            entry = fma(weight, rows[offset + j * stride], entry);
        }
        rows[offset + k * stride] = entry * Vector::<F, N>::cast_from(pivot_block[k * PANEL_WIDTH + k]);
    }
}

/// The update of the `target` panel by `panel`, in one of `strip_count` interleaved subsets of its rows.
#[derive(CubeType)]
struct PanelUpdate {
    matrix: usize,
    panel: usize,
    target: usize,
    strip: usize,
    strip_count: usize,
}

/// One cube per update. With `has_grid_sync` one launch covers all panels, and otherwise only `first_panel`.
#[cube(launch, launch_unchecked)]
pub fn eliminate_panel_gpu<F: Float, N: Size>(
    sizes: &[u32], progress: &mut [Atomic<u32>], counters: &mut [Atomic<u32>], schur: &mut [Vector<F, N>],
    factor: &mut [Vector<F, N>], attempt: u32, first_panel: usize, chunk: &Chunk, params: &CholeskyParams,
    #[comptime] has_grid_sync: bool, #[define(F)] _float: ElemType,
) {
    let panel_count = (params.n as usize).div_ceil(PANEL_WIDTH);
    let mut task = if comptime![has_grid_sync] { acquire_task_index(counters) } else { CUBE_POS };
    let mut panel = first_panel;
    if comptime![has_grid_sync] {
        while panel + 1 < panel_count && task >= (panel_count - panel) * chunk.matrix_count {
            task -= (panel_count - panel) * chunk.matrix_count;
            panel += 1;
        }
    }
    let target = panel + task / chunk.matrix_count;
    let (matrix, strip) = (task % chunk.matrix_count, UNIT_POS as usize);
    let update = PanelUpdate { matrix, panel, target, strip, strip_count: CUBE_DIM as usize };
    if target < panel_count {
        let counter = get_counter_offset(update.matrix, chunk) + target;
        if comptime![has_grid_sync] {
            if !wait_for_counters(&*counters, counter - target + panel, counter, panel as u32) {
                progress[update.matrix * PROGRESS_WORD_COUNT + ATTEMPT].store(SPIN_TIMED_OUT);
            }
        }
        apply_panel_update::<F, N>(sizes, progress, schur, factor, attempt, &update, chunk, params, true);
        if comptime![has_grid_sync] {
            signal_counters(counters, counter, counter, panel as u32 + 1);
        }
    }
}

/// One core per update by `panel`.
#[cube(launch, launch_unchecked)]
pub fn eliminate_panel_cpu<F: Float, N: Size>(
    sizes: &[u32], progress: &mut [Atomic<u32>], schur: &mut [Vector<F, N>], factor: &mut [Vector<F, N>], attempt: u32,
    panel: usize, chunk: &Chunk, params: &CholeskyParams, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let target_count = (params.n as usize).div_ceil(PANEL_WIDTH) - panel;
    let (matrix, target) = (get_item_index(mapping) / target_count, panel + get_item_index(mapping) % target_count);
    let update = PanelUpdate { matrix, panel, target, strip: 0usize, strip_count: 1usize };
    if update.matrix < chunk.matrix_count {
        apply_panel_update::<F, N>(sizes, progress, schur, factor, attempt, &update, chunk, params, false);
    }
}

/// Writes the factor's panel if it is the target, and otherwise subtracts its outer product from the target. Each unit
/// factors the diagonal block redundantly, which is faster than a barrier. A GPU needs `unroll` to use registers.
#[cube]
fn apply_panel_update<F: Float, N: Size>(
    sizes: &[u32], progress: &mut [Atomic<u32>], schur: &mut [Vector<F, N>], factor: &mut [Vector<F, N>], attempt: u32,
    update: &PanelUpdate, chunk: &Chunk, params: &CholeskyParams, #[comptime] unroll: bool,
) {
    let width = N::value().comptime();
    let vector_count = comptime![PANEL_WIDTH / width];
    let panel_count = (params.n as usize).div_ceil(PANEL_WIDTH);
    let (matrix, panel, target) = (update.matrix, update.panel, update.target);
    let first_row = target * vector_count + update.strip;
    if first_row < panel_count * vector_count && progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT].load() == attempt {
        let pitch = chunk.pitch / N::value();
        let source = (matrix * chunk.column_count + panel * PANEL_WIDTH) * pitch;
        let mut pivot_block = read_block::<F, N>(&*schur, source + panel * vector_count, pitch);
        if factor_in_place::<F, Single>(pivot_block.as_mut_slice(), PANEL_WIDTH, PANEL_WIDTH, unroll).extract(0usize) {
            progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT].fetch_max(attempt + 1);
        }
        let mut roots = Array::<F>::new(PANEL_WIDTH);
        #[unroll]
        for k in 0..PANEL_WIDTH {
            roots[k] = pivot_block[k * PANEL_WIDTH + k].extract(0usize);
            pivot_block[k * PANEL_WIDTH + k] = splat_constant::<F, Single>(1.0f32) / pivot_block[k * PANEL_WIDTH + k];
        }
        let mut weights = read_block::<F, N>(&*schur, source + target * vector_count, pitch);
        #[unroll(unroll)]
        for row in 0..PANEL_WIDTH {
            solve_rows::<F, Single>(&mut weights, &pivot_block, row, PANEL_WIDTH);
        }

        let size = get_size(sizes, chunk.offset + matrix as u32, params);
        let destination = (matrix * chunk.column_count + target * PANEL_WIDTH) * pitch;
        let mut rows = Array::<Vector<F, N>>::new(PANEL_WIDTH);
        for row in range_stepped(first_row, panel_count * vector_count, update.strip_count) {
            #[unroll]
            for k in 0..PANEL_WIDTH {
                rows[k] = schur[source + k * pitch + row];
            }
            solve_rows::<F, N>(&mut rows, &pivot_block, 0usize, 1usize);
            if target == panel {
                #[unroll]
                for k in 0..PANEL_WIDTH {
                    let column = panel * PANEL_WIDTH + k;
                    factor[source + k * pitch + row] = mask_factor_entries(rows[k], row, column, roots[k], size);
                }
            } else {
                #[unroll(unroll)]
                for column in 0..PANEL_WIDTH {
                    let mut entry = schur[destination + column * pitch + row];
                    #[unroll]
                    for k in 0..PANEL_WIDTH {
                        entry = fma(Vector::<F, N>::cast_from(-weights[k * PANEL_WIDTH + column]), rows[k], entry);
                    }
                    schur[destination + column * pitch + row] = entry;
                }
            }
        }
    }
}

/// Vector `row` of a factor's `column`: zero above the diagonal and in padding, and `root` on the diagonal.
#[cube]
fn mask_factor_entries<F: Float, N: Size>(
    entries: Vector<F, N>, row: usize, column: usize, root: F, size: usize,
) -> Vector<F, N> {
    let mut rows = Vector::<u32, N>::new((row * N::value()) as u32);
    #[unroll]
    for lane in 0..N::value() {
        rows.insert(lane, rows.extract(lane) + lane as u32);
    }
    let diagonal = Vector::new(column as u32);
    let is_in_factor = rows.greater_equal(&diagonal).vec_and(rows.less_than(&Vector::new(size as u32)));
    let values = select_many(rows.equal(&diagonal), Vector::new(root), entries);
    select_many(is_in_factor, values, splat_constant::<F, N>(0.0f32))
}
