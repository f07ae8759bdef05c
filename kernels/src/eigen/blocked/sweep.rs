//! The rounds of a block Jacobi sweep. A sweep has one round per block of columns, and each round rotates disjoint
//! pairs of blocks. A sorted sweep opens with a few more rounds among neighbouring blocks.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::{
    components::{
        grid_sync::{acquire_task_index, signal_counters, wait_for_counters},
        indexing::{Single, assume_in_bounds, get_item_index, wrap_scalar},
    },
    dense::cholesky::{
        ATTEMPT, CholeskyParams, Chunk, LARGE_ROTATION_SWEEPS, NOT_ORTHOGONAL_SWEEPS, PROGRESS_WORD_COUNT,
        SPIN_TIMED_OUT, get_counter_offset,
    },
    eigen::{
        parallel_jacobi::{JacobiGroupLayout, UnitIndices, get_unit_indices, run_sweep},
        params::EigenParams,
        rotation::{LARGE_ROTATION, NOT_ORTHOGONAL, get_threshold},
        tiled_jacobi::{ColumnLayout, TILE_WIDTH, TileRanges, sweep_tiles},
    },
};

/// The rounds of all sweeps, which are numbered consecutively as steps.
#[derive(CubeLaunch, CubeType)]
pub struct SweepSchedule {
    /// An even number.
    pub block_count: usize,
    /// The rounds that open a sorted sweep: none, or one plus two for each distance between blocks. The maximum
    /// distance is 1, or 3 if `block_count` is a multiple of 4.
    pub opening_len: usize,
    /// The sweeps before the first sorted one.
    pub unsorted_sweep_count: usize,
}

/// The sweep of a step and its `index` within that sweep, which starts at `opening_len` in an unsorted sweep.
#[derive(CubeType)]
struct Round {
    sweep: u32,
    index: usize,
    block_count: usize,
    opening_len: usize,
}

#[cube]
fn get_round(step: usize, schedule: &SweepSchedule) -> Round {
    let (block_count, opening_len) = (schedule.block_count, schedule.opening_len);
    let padded_step = step + min(step / block_count + 1, schedule.unsorted_sweep_count) * opening_len;
    let sweep_len = opening_len + block_count;
    Round { sweep: (padded_step / sweep_len) as u32, index: padded_step % sweep_len, block_count, opening_len }
}

/// Two blocks, with `left` < `right`.
#[derive(CubeType)]
struct BlockPair {
    left: usize,
    right: usize,
    /// Whether columns are rotated within each block, instead of between the two.
    is_diagonal: bool,
}

/// After the opening, two blocks are paired in the round that equals the sum of their indices modulo `block_count`.
/// That is equivalent to the row-cyclic ordering, which needs fewer sweeps than round-robin.
#[cube]
fn get_block_pair(pair_index: usize, round: &Round) -> BlockPair {
    let mut is_diagonal = round.index == 0;
    let distance = max(round.index.div_ceil(2), 1usize);
    let stride = 2 - distance % 2;
    let offset = select(round.index % 2 == 0 && !is_diagonal, stride, 0usize);
    let mut first = pair_index + pair_index / stride * stride + offset;
    let mut second = (first + distance) % round.block_count;
    if round.index >= round.opening_len {
        let sum = round.index - round.opening_len;
        is_diagonal = sum % 2 == 0 && pair_index == 0;
        first = (sum / 2 + round.block_count - pair_index) % round.block_count;
        second = (sum.div_ceil(2) + select(is_diagonal, round.block_count / 2, pair_index)) % round.block_count;
    }
    BlockPair { left: min(second, first), right: max(second, first), is_diagonal }
}

/// Whether `matrix` was factored and had not converged before `sweep`. The flags of `sweep` itself do not affect it.
#[cube]
pub(super) fn is_active(
    progress: &[Atomic<u32>], matrix: usize, sweep: u32, chunk: &Chunk, params: &CholeskyParams,
) -> bool {
    let start = min(matrix, chunk.matrix_count - 1) * PROGRESS_WORD_COUNT;
    matrix < chunk.matrix_count
        && progress[start + ATTEMPT].load() <= params.last_attempt
        && progress[start + NOT_ORTHOGONAL_SWEEPS].load() >= sweep
        && progress[start + LARGE_ROTATION_SWEEPS].load() >= sweep
}

/// Opening rounds do not count for convergence, because the sweep rotates their pairs again.
#[cube]
fn record_flags(progress: &mut [Atomic<u32>], matrix: usize, convergence_flags: u32, round: &Round) {
    if round.index >= round.opening_len {
        if convergence_flags & NOT_ORTHOGONAL != 0 {
            progress[matrix * PROGRESS_WORD_COUNT + NOT_ORTHOGONAL_SWEEPS].store(round.sweep + 1);
        }
        if convergence_flags & LARGE_ROTATION != 0 {
            progress[matrix * PROGRESS_WORD_COUNT + LARGE_ROTATION_SWEEPS].store(round.sweep + 1);
        }
    }
}

#[cube]
fn load_threshold<F: Float>(progress: &[Atomic<u32>], matrix: usize, params: &EigenParams) -> Vector<F, Single> {
    let attempt = wrap_scalar(progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT].load());
    get_threshold::<F, Single>(wrap_scalar(true), attempt, params)
}

/// A cube rotates two blocks of `layout.pair_count` columns in its registers.
///
/// With `has_grid_sync`, one launch runs the steps `first_step..end_step`. Otherwise it runs the next step, which it
/// reads from `counters`: a launch takes less host time if its arguments equal those of the previous one.
#[cube(launch, launch_unchecked)]
pub fn rotate_block_pairs_gpu<F: Float, N: Size>(
    progress: &mut [Atomic<u32>], counters: &mut [Atomic<u32>], factor: &mut [Vector<F, N>], scales: &mut [F],
    first_step: usize, end_step: usize, schedule: &SweepSchedule, chunk: &Chunk, params: &EigenParams,
    #[comptime] layout: JacobiGroupLayout, #[comptime] has_grid_sync: bool, #[define(F)] _float: ElemType,
) {
    let pair_count = schedule.block_count / 2;
    let task = if comptime![has_grid_sync] { acquire_task_index(counters) } else { CUBE_POS };
    let (pair_index, matrix) = (task % pair_count, task / pair_count % chunk.matrix_count);
    let task_step = first_step + task / pair_count / chunk.matrix_count;
    let counter = get_counter_offset(matrix, chunk) + chunk.column_count / 2;
    let step = if comptime![has_grid_sync] { task_step } else { counters[counter + pair_index].load() as usize };
    let round = get_round(step, schedule);
    let mut has_work =
        u32::cast_from(task_step < end_step && is_active(&*progress, matrix, round.sweep, chunk, &params.cholesky));
    if comptime![has_grid_sync] {
        has_work = plane_broadcast(has_work, 0u32);
    }
    if has_work != 0 {
        let unit = get_unit_indices(layout);
        let blocks = get_block_pair(pair_index, &round);
        if comptime![has_grid_sync] {
            if !wait_for_counters(&*counters, counter + blocks.left, counter + blocks.right, step as u32) {
                progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT].store(SPIN_TIMED_OUT);
            }
        }
        // A block that is all padding needs no rotations.
        if blocks.is_diagonal || blocks.right * layout.pair_count < params.cholesky.n as usize {
            let left = matrix * chunk.column_count + blocks.left * layout.pair_count + unit.pair;
            let right = matrix * chunk.column_count + blocks.right * layout.pair_count + unit.pair;
            // For diagonal blocks, each half of the group takes one block.
            let half = comptime![layout.pair_count / 2];
            let top_column = select(blocks.is_diagonal && unit.pair >= half, right - half, left);
            let bottom_column = select(blocks.is_diagonal, top_column + half, right);
            let len = select(blocks.is_diagonal, half, layout.pair_count);
            let mut top = load_column::<F, N>(&*factor, &*scales, top_column, &unit, layout);
            let mut bottom = load_column::<F, N>(&*factor, &*scales, bottom_column, &unit, layout);
            let threshold = load_threshold::<F>(&*progress, matrix, params).extract(0usize);
            let flags =
                run_sweep::<F>(&mut top, &mut bottom, len, blocks.is_diagonal, threshold, &unit, params, layout);
            store_column::<F, N>(factor, scales, &top, top_column, &unit, layout);
            store_column::<F, N>(factor, scales, &bottom, bottom_column, &unit, layout);
            if unit.lane == 0 {
                record_flags(progress, matrix, flags, &round);
            }
        }
        if comptime![has_grid_sync] {
            signal_counters(counters, counter + blocks.left, counter + blocks.right, step as u32 + 1);
        } else {
            signal_counters(counters, counter + pair_index, counter + pair_index, step as u32 + 1);
        }
    }
}

/// Units partition a column by vectors, because a rotation does not depend on the order of the rows.
#[cube]
fn load_column<F: Float, N: Size>(
    factor: &[Vector<F, N>], scales: &[F], column: usize, unit: &UnitIndices, #[comptime] layout: JacobiGroupLayout,
) -> Array<F> {
    let width = N::value().comptime();
    let mut entries = Array::<F>::new(comptime![layout.get_entry_count()]);
    let start = assume_in_bounds(column * comptime![layout.get_column_len() / width] + unit.lane);
    #[unroll(layout.is_unrolled())]
    for index in 0..comptime![layout.row_count / width] {
        let vector = factor[start + index * layout.lane_count];
        #[unroll]
        for row in 0..width {
            entries[index * width + row] = vector.extract(row);
        }
    }
    entries[layout.row_count] = F::new(0.0f32);
    entries[layout.row_count + 1] = scales[column];
    entries
}

#[cube]
fn store_column<F: Float, N: Size>(
    factor: &mut [Vector<F, N>], scales: &mut [F], entries: &Array<F>, column: usize, unit: &UnitIndices,
    #[comptime] layout: JacobiGroupLayout,
) {
    let width = N::value().comptime();
    let start = assume_in_bounds(column * comptime![layout.get_column_len() / width] + unit.lane);
    #[unroll(layout.is_unrolled())]
    for index in 0..comptime![layout.row_count / width] {
        let mut vector = Vector::<F, N>::new(F::new(0.0f32));
        #[unroll]
        for row in 0..width {
            vector.insert(row, entries[index * width + row]);
        }
        factor[start + index * layout.lane_count] = vector;
    }
    if unit.lane == 0 {
        scales[column] = entries[layout.row_count + 1];
    }
}

/// A core rotates two blocks of tiles, with rows in its vector lanes.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn rotate_block_pairs_cpu<F: Float, N: Size>(
    progress: &mut [Atomic<u32>], factor: &mut [Vector<F, N>], norms: &mut [Vector<F, Single>],
    scales: &mut [Vector<F, Single>], step: usize, schedule: &SweepSchedule, chunk: &Chunk, params: &EigenParams,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let round = get_round(step, schedule);
    let pair_count = round.block_count / 2;
    let matrix = get_item_index(mapping) / pair_count;
    if is_active(&*progress, matrix, round.sweep, chunk, &params.cholesky) {
        let blocks = get_block_pair(get_item_index(mapping) % pair_count, &round);
        let (n, pitch) = (params.cholesky.n as usize, chunk.pitch / N::value());
        let layout = ColumnLayout { offset: matrix * chunk.column_count, column_count: n, pitch, vector_count: pitch };
        let tile_count = n.div_ceil(TILE_WIDTH);
        let threshold = load_threshold::<F>(&*progress, matrix, params);
        for pass in 0..select(blocks.is_diagonal, 2usize, 1usize) {
            let left = select(pass == 0, blocks.left, blocks.right);
            let right = select(blocks.is_diagonal, left, blocks.right);
            let tiles = TileRanges {
                left_start: left * tile_count / round.block_count,
                left_end: (left + 1) * tile_count / round.block_count,
                right_start: right * tile_count / round.block_count,
                right_end: (right + 1) * tile_count / round.block_count,
            };
            let flags = sweep_tiles::<F, N, Single>(factor, norms, scales, &tiles, &layout, threshold, params);
            record_flags(progress, matrix, flags.extract(0usize), &round);
        }
    }
}
