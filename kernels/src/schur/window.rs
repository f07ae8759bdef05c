//! Multishift sweeps over a matrix in global memory. Vectors have one lane.
//!
//! A chain of bulges is chased through a diagonal window in shared memory, and its reflectors are stored. Then each
//! unit applies all of them to one line (a row or column) outside the window.

use cubecl::prelude::*;

use super::{
    block::Block,
    bulge::{Reflector, Triple, reflect_columns, reflect_rows},
    iteration::{IterationState, deflate_matrix, plan_sweep},
    layout::*,
    multishift::{BULGE_SPACING, select_shifts},
    shifts::compute_first_column,
    sweep::Sweep,
};
use crate::components::float_bits::splat_constant;

/// The chain's pass through one window. In round r, bulge j takes step r − j × [`BULGE_SPACING`] of the window, if that
/// is in `0..step_count`.
#[derive(CubeType)]
struct WindowPass {
    /// The window's first row, and its row count.
    corner: usize,
    order: usize,
    step_count: usize,
    bulge_count: usize,
    /// Whether the bulges are introduced in this window.
    is_first: bool,
    /// The rounds are `start_round..end_round`.
    start_round: usize,
    end_round: usize,
}

/// Runs sweeps until at least `max_sweeps` bulges have been chased, or the matrix has converged.
#[cube]
pub fn run_windowed_sweeps<F: Float, N: Size>(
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
        let stall_count = state.stall_count.extract(0usize);
        sweep_count += sweep_in_windows::<F, N>(h, z, view, &sweep, stall_count, group) as u32;
        state.stall_count += Vector::new(1u32);
    }
}

/// Returns the number of bulges that it chased.
#[cube]
fn sweep_in_windows<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, sweep: &Sweep<F, N>, stall_count: u32,
    #[comptime] group: SchurGroupLayout,
) -> usize {
    let window = comptime![group.window];
    let max_steps = comptime![window.get_max_steps()];
    let mut tile = Shared::<[Vector<F, N>]>::new_slice(comptime![window.height * window.get_pitch()]);
    let mut reflectors =
        Shared::<[Vector<F, N>]>::new_aligned_slice(comptime![window.bulge_count * max_steps * REFLECTOR_LEN], 16usize);
    let mut shifts = Shared::<[Vector<F, N>]>::new_slice(comptime![window.bulge_count * SHIFT_LEN]);
    let bulge_count = select_shifts::<F, N>(&*h, &mut tile, &mut shifts, view, sweep, stall_count, group);
    let lag = (bulge_count - 1) * BULGE_SPACING;
    let mut corner = sweep.first;
    while corner < sweep.last {
        let step_count = min(sweep.last - corner, max_steps);
        let pass = WindowPass {
            corner,
            order: min(view.n - corner, comptime![window.width - 1]),
            step_count,
            bulge_count,
            is_first: corner == sweep.first,
            start_round: select(corner == sweep.first, 0usize, lag),
            end_round: step_count + select(corner + step_count == sweep.last, lag, 0usize),
        };
        load_window::<F, N>(&*h, &mut tile, view, corner, pass.order, corner, window.width, group);
        for index in range_stepped(view.unit, bulge_count * max_steps * REFLECTOR_LEN, group.unit_count) {
            reflectors[index] = splat_constant::<F, N>(0.0f32);
        }
        sync_cube();
        chase_bulges::<F, N>(&mut tile, &mut reflectors, &shifts, &pass, group);
        store_window::<F, N>(h, &tile, view, corner, pass.order, corner, window.width, group);
        update_outside::<F, N>(h, z, &mut tile, &reflectors, view, sweep, &pass, group);
        sync_group(group);
        corner += pass.end_round - lag;
    }
    bulge_count
}

/// Runs the rounds of a pass, with `width` units per bulge.
#[cube]
fn chase_bulges<F: Float, N: Size>(
    tile: &mut [Vector<F, N>], reflectors: &mut [Vector<F, N>], shifts: &[Vector<F, N>], pass: &WindowPass,
    #[comptime] group: SchurGroupLayout,
) {
    let window = comptime![group.window];
    let inner = comptime![group.to_subgroup(MemorySpace::Shared, window.width)];
    let (bulge, unit) = (UNIT_POS as usize / window.width, UNIT_POS as usize % window.width);
    let pitch = comptime![window.get_pitch()];
    let view = MatrixView::new_dense(1usize.runtime(), pitch.runtime(), pass.order, unit);
    let mut first_column = Array::<Vector<F, N>>::new(3usize);
    let introduction_end = select(pass.is_first, pass.bulge_count * BULGE_SPACING, 0usize);
    for round in pass.start_round..pass.end_round {
        if round < introduction_end && round % BULGE_SPACING == 0 {
            let bulge_shifts = Block::<F, N>::read(shifts, round / BULGE_SPACING * SHIFT_LEN, 2usize);
            let column = compute_first_column::<F, N>(&*tile, &view, splat_index::<N>(0usize), &bulge_shifts);
            column.write(first_column.as_mut_slice(), 0usize, 1usize);
            sync_cube();
        }
        let k = max(round, bulge * BULGE_SPACING) - bulge * BULGE_SPACING;
        let is_moving = bulge < pass.bulge_count && round >= bulge * BULGE_SPACING && k < pass.step_count;
        let entry = bulge * comptime![window.get_max_steps()] + k;
        if is_moving {
            let is_first_step = Vector::<bool, N>::new(k == 0 && pass.is_first);
            let column = Triple::<F, N>::read(first_column.as_slice(), 0usize, 1usize);
            let reflector = reflect_rows::<F, N>(tile, &view, k, pass.order, is_first_step, &column, inner);
            if unit == 0 {
                reflectors[entry * REFLECTOR_LEN] = reflector.second;
                reflectors[entry * REFLECTOR_LEN + 1] = reflector.third;
                reflectors[entry * REFLECTOR_LEN + 2] = reflector.tau;
                reflectors[entry * REFLECTOR_LEN + 3] = reflector.beta;
            }
        }
        sync_cube();
        if is_moving {
            let reflector = load_reflector::<F, N>(&*reflectors, entry);
            reflect_columns::<F, N>(tile, &view, k, 0usize, pass.order, &reflector, inner);
        }
        sync_cube();
    }
}

#[cube]
fn load_reflector<F: Float, N: Size>(values: &[Vector<F, N>], entry: usize) -> Reflector<F, N> {
    let i = entry * REFLECTOR_LEN;
    Reflector::<F, N> { second: values[i], third: values[i + 1], tau: values[i + 2], beta: values[i + 3] }
}

/// Applies `reflectors` to the rows above the window, the columns to its right, and Z.
///
/// The rows are staged in `tile`, because units that each read along a row would not coalesce.
#[cube]
fn update_outside<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], tile: &mut [Vector<F, N>], reflectors: &[Vector<F, N>],
    view: &MatrixView, sweep: &Sweep<F, N>, pass: &WindowPass, #[comptime] group: SchurGroupLayout,
) {
    let window = comptime![group.window];
    let corner = pass.corner;
    let right = min(corner + pass.order, sweep.end);
    let column_count = sweep.end - right;
    let line_count = corner - sweep.begin + column_count + view.n * comptime![usize::from(group.computes_form)];
    let len = pass.step_count + 2;
    let mut next_row = sweep.begin;
    let mut done_count = 0usize;
    while done_count < line_count {
        let row_count = min(corner - next_row, window.height);
        if row_count > 0 {
            load_window::<F, N>(&*h, tile, view, next_row, row_count, corner, window.height, group);
        }
        sync_cube();
        // The units without a staged row process the next columns, or rows of Z.
        let other_done_count = done_count - (next_row - sweep.begin);
        let other_count = min(line_count - done_count - (corner - next_row), group.unit_count - row_count);
        let other = other_done_count + max(view.unit, row_count) - row_count;
        if view.unit < row_count + other_count {
            let mut line = Array::<Vector<F, N>>::new(comptime![window.get_max_steps() + 2]);
            let tile_index = view.unit * comptime![window.get_pitch()] + 1;
            let h_index = view.get_index(corner, right + other);
            let z_index = view.get_z_index(max(other, column_count) - column_count, corner, group);
            if view.unit < row_count {
                load_line::<F, N>(&*tile, &mut line, tile_index, 1usize, len, window);
            } else if other < column_count {
                load_line::<F, N>(&*h, &mut line, h_index, view.pitch, len, window);
            } else if comptime![group.computes_form] {
                load_line::<F, N>(&*z, &mut line, z_index, view.pitch, len, window);
            }
            apply_reflectors::<F, N>(&mut line, reflectors, pass, window);
            if view.unit < row_count {
                store_line::<F, N>(tile, &line, tile_index, 1usize, len, window);
            } else if other < column_count {
                store_line::<F, N>(h, &line, h_index, view.pitch, len, window);
            } else if comptime![group.computes_form] {
                store_line::<F, N>(z, &line, z_index, view.pitch, len, window);
            }
        }
        if row_count > 0 {
            sync_cube();
            store_window::<F, N>(h, &*tile, view, next_row, row_count, corner, window.height, group);
        }
        next_row += row_count;
        done_count += row_count + other_count;
    }
}

#[cube]
fn load_line<F: Float, N: Size>(
    source: &[Vector<F, N>], line: &mut Array<Vector<F, N>>, start: usize, stride: usize, len: usize,
    #[comptime] window: WindowLayout,
) {
    #[unroll]
    for index in 0..comptime![window.get_max_steps() + 2] {
        line[index] = source[start + min(len - 1, index) * stride];
    }
}

#[cube]
fn store_line<F: Float, N: Size>(
    target: &mut [Vector<F, N>], line: &Array<Vector<F, N>>, start: usize, stride: usize, len: usize,
    #[comptime] window: WindowLayout,
) {
    #[unroll]
    for index in 0..comptime![window.get_max_steps() + 2] {
        if len > index {
            target[start + index * stride] = line[index];
        }
    }
}

/// Applies `reflectors` to a line in registers. Steps outside the pass are stored as the identity, and entire runs of
/// them are skipped.
#[cube]
fn apply_reflectors<F: Float, N: Size>(
    line: &mut Array<Vector<F, N>>, reflectors: &[Vector<F, N>], pass: &WindowPass, #[comptime] window: WindowLayout,
) {
    let max_steps = comptime![window.get_max_steps()];
    let run = comptime![(1..=12usize).filter(|run| max_steps % run == 0).max().unwrap_or(1)];
    for bulge in 0..pass.bulge_count {
        #[unroll]
        for part in 0..comptime![max_steps / run] {
            let round = bulge * BULGE_SPACING + part * run;
            if round + run > pass.start_round && round < pass.end_round && pass.step_count > part * run {
                #[unroll]
                for offset in 0..run {
                    let k = part * run + offset;
                    let reflector = load_reflector::<F, N>(reflectors, bulge * max_steps + k);
                    let reflected = reflector.apply(&Triple::<F, N> { a: line[k], b: line[k + 1], c: line[k + 2] });
                    line[k] = reflected.a;
                    line[k + 1] = reflected.b;
                    line[k + 2] = reflected.c;
                }
            }
        }
    }
}

/// Copies `row_count` rows from row `first`, in the columns of the window at `corner`, to the first `height` rows of
/// `tile`. Entries outside the matrix are zero.
#[cube]
fn load_window<F: Float, N: Size>(
    h: &[Vector<F, N>], tile: &mut [Vector<F, N>], view: &MatrixView, first: usize, row_count: usize, corner: usize,
    #[comptime] height: usize, #[comptime] group: SchurGroupLayout,
) {
    let window = comptime![group.window];
    let rows_per_load = comptime![group.unit_count / window.width];
    let (row, column) = (view.unit / window.width, view.unit % window.width);
    let mut values = Array::<Vector<F, N>>::new(comptime![height / rows_per_load]);
    #[unroll]
    for i in 0..comptime![height / rows_per_load] {
        values[i] =
            h[view.get_index(first + min(row + i * rows_per_load, row_count - 1), min(corner + column, view.n)) - 1];
    }
    #[unroll]
    for i in 0..comptime![height / rows_per_load] {
        let is_inside = row + i * rows_per_load < row_count && corner + column <= view.n;
        let index = (row + i * rows_per_load) * comptime![window.get_pitch()] + column;
        tile[index] = select(is_inside, values[i], splat_constant::<F, N>(0.0f32));
    }
}

/// The inverse of [`load_window`]. Each unit stores the entries that it loaded, so the pair needs no barrier.
#[cube]
fn store_window<F: Float, N: Size>(
    h: &mut [Vector<F, N>], tile: &[Vector<F, N>], view: &MatrixView, first: usize, row_count: usize, corner: usize,
    #[comptime] height: usize, #[comptime] group: SchurGroupLayout,
) {
    let window = comptime![group.window];
    let rows_per_load = comptime![group.unit_count / window.width];
    let column = view.unit % window.width;
    #[unroll]
    for i in 0..comptime![height / rows_per_load] {
        let row = view.unit / window.width + i * rows_per_load;
        let entry = tile[row * comptime![window.get_pitch()] + column];
        if row < row_count && corner + column <= view.n {
            h[view.get_index(first + row, corner + column) - 1] = entry;
        }
    }
}
