//! Validates and orders each matrix of a chunk, and copies it into the workspace.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    input::{
        CholeskyParams, add_square, compute_pivot_key_scalar, compute_working_scale, count_preceding_scalar,
        get_excess_skew, get_input_status, get_size, read_diagonal, read_entry_scalar,
    },
    shift::{Shift, get_first_attempt},
    workspace::{
        ATTEMPT, Chunk, INPUT_STATUS, INVALID_INPUT, LARGE_ROTATION_SWEEPS, MAX_ABS, NOT_ORTHOGONAL_SWEEPS,
        PROGRESS_WORD_COUNT, STAT_WORD_COUNT, SUM_SQUARES,
    },
};
use crate::components::{
    float_bits::{from_high_word, get_float_format, get_magnitude},
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
    reduction::{reduce_max_plane, reduce_sum_plane},
    status,
};

/// In `column_stats`, the skew replaces the status.
const SKEW: usize = INPUT_STATUS;

/// Writes each column's index and diagonal entry at its rank, and three magnitudes: its largest entry, its skew, and
/// the sum of squares from the diagonal down, relative to that entry.
#[cube(launch, launch_unchecked)]
pub fn compute_column_stats<F: Float>(
    input: &[F], sizes: &[u32], permutation: &mut [u32], diagonal: &mut [F], column_stats: &mut [u32], chunk: &Chunk,
    params: &CholeskyParams, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index, lane) = (params.n as usize, get_item_index(mapping), get_lane_index(mapping.lane_count));
    if index < chunk.matrix_count * n {
        let (matrix, column) = (chunk.offset + (index / n) as u32, index % n);
        let size = get_size(sizes, matrix, params);
        let a_jj = select(column < size, read_diagonal::<F>(input, matrix, column, params.n), F::new(0.0f32));
        let key = compute_pivot_key_scalar::<F>(a_jj, column < size);
        let mut rank = 0u32;
        let mut max_abs = 0u32;
        let mut skew = 0u32;
        for row in range_stepped(lane, n, mapping.lane_count) {
            let a_ii = read_diagonal::<F>(input, matrix, row, params.n);
            let other_key = compute_pivot_key_scalar::<F>(a_ii, row < size);
            rank += count_preceding_scalar::<F>(other_key, row as u32, key, column as u32);
            let is_used = row < size && column < size;
            let entry = read_entry_scalar::<F>(input, matrix, row as u32, column as u32, is_used, params);
            max_abs = max(max_abs, entry.max_abs.extract(0usize));
            let excess = get_excess_skew::<F, Single>(entry.skew, wrap_scalar(a_ii), wrap_scalar(a_jj), params);
            skew = max(skew, excess.extract(0usize));
        }
        rank = select(params.is_pivoted != 0, reduce_sum_plane::<u32>(rank, mapping.lane_count), column as u32);
        max_abs = reduce_max_plane::<u32>(max_abs, mapping.lane_count);
        skew = reduce_max_plane::<u32>(skew, mapping.lane_count);

        let scale = compute_working_scale::<F, Single>(wrap_scalar(max_abs));
        let mut partial = wrap_scalar::<F>(F::new(0.0f32));
        for row in range_stepped(lane, size, mapping.lane_count) {
            let entry = read_entry_scalar::<F>(input, matrix, row as u32, column as u32, column <= row, params);
            partial = add_square::<F, Single>(partial, scale.apply(entry.mean));
        }
        let total = wrap_scalar::<F>(reduce_sum_plane::<F>(partial.extract(0usize), mapping.lane_count));
        if lane == 0 {
            permutation[index - column + rank as usize] = column as u32;
            diagonal[index - column + rank as usize] = a_jj;
            column_stats[index * STAT_WORD_COUNT + MAX_ABS] = max_abs;
            column_stats[index * STAT_WORD_COUNT + SKEW] = skew;
            column_stats[index * STAT_WORD_COUNT + SUM_SQUARES] = get_magnitude::<F, Single>(total).extract(0usize);
        }
    }
}

/// Reduces each matrix's `column_stats` to its `matrix_stats`, and initialises its `progress`.
#[cube(launch, launch_unchecked)]
pub fn reduce_column_stats<F: Float>(
    diagonal: &[F], column_stats: &[u32], matrix_stats: &mut [u32], progress: &mut [u32], chunk: &Chunk,
    params: &CholeskyParams, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let format = get_float_format::<F>();
    let (n, matrix, lane) = (params.n as usize, get_item_index(mapping), get_lane_index(mapping.lane_count));
    if matrix < chunk.matrix_count {
        let mut max_abs = 0u32;
        let mut skew = 0u32;
        let mut has_negative = 0u32;
        for column in range_stepped(matrix * n + lane, matrix * n + n, mapping.lane_count) {
            max_abs = max(max_abs, column_stats[column * STAT_WORD_COUNT + MAX_ABS]);
            skew = max(skew, column_stats[column * STAT_WORD_COUNT + SKEW]);
            has_negative |= u32::cast_from(diagonal[column] < F::new(0.0f32));
        }
        max_abs = reduce_max_plane::<u32>(max_abs, mapping.lane_count);
        skew = reduce_max_plane::<u32>(skew, mapping.lane_count);
        has_negative = reduce_max_plane::<u32>(has_negative, mapping.lane_count);

        let mut partial = F::new(0.0f32);
        for column in range_stepped(matrix * n + lane, matrix * n + n, mapping.lane_count) {
            let exponent = column_stats[column * STAT_WORD_COUNT + MAX_ABS] >> format.fraction;
            let decrement = min(2 * ((max_abs >> format.fraction) - exponent), format.bias) << format.fraction;
            let rescaled = max(column_stats[column * STAT_WORD_COUNT + SUM_SQUARES], decrement) - decrement;
            partial += from_high_word::<F, Single>(wrap_scalar::<u32>(rescaled)).extract(0usize);
        }
        let total = wrap_scalar::<F>(reduce_sum_plane::<F>(partial, mapping.lane_count));

        if lane == 0 {
            let code = get_input_status::<F, Single>(wrap_scalar(max_abs), wrap_scalar(skew), params).extract(0usize);
            let attempt = get_first_attempt(wrap_scalar(has_negative != 0), params).extract(0usize);
            matrix_stats[matrix * STAT_WORD_COUNT + INPUT_STATUS] = code;
            matrix_stats[matrix * STAT_WORD_COUNT + MAX_ABS] = max_abs;
            matrix_stats[matrix * STAT_WORD_COUNT + SUM_SQUARES] = get_magnitude::<F, Single>(total).extract(0usize);
            progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT] = select(code == status::OK, attempt, INVALID_INPUT);
            progress[matrix * PROGRESS_WORD_COUNT + NOT_ORTHOGONAL_SWEEPS] = 0;
            progress[matrix * PROGRESS_WORD_COUNT + LARGE_ROTATION_SWEEPS] = 0;
        }
    }
}

/// Zeroes `counters`. For each matrix that is due for `attempt`, it copies the permuted, scaled and shifted lower
/// triangle into `schur`, padded with the identity, and zeroes `factor` and `deferred_scales`.
#[cube(launch, launch_unchecked)]
pub fn load_shifted<F: Float>(
    input: &[F], sizes: &[u32], permutation: &[u32], matrix_stats: &[u32], progress: &[u32], schur: &mut [F],
    factor: &mut [F], deferred_scales: &mut [F], counters: &mut [u32], attempt: u32, chunk: &Chunk,
    params: &CholeskyParams, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index, lane) = (params.n as usize, get_item_index(mapping), get_lane_index(mapping.lane_count));
    let (matrix, column) = (index / chunk.column_count, index % chunk.column_count);
    if matrix < chunk.matrix_count {
        if lane == 0 {
            counters[1 + index] = 0;
        }
        if index == 0 && lane == 0 {
            counters[0] = 0;
        }
        if progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT] == attempt {
            let batch_index = chunk.offset + matrix as u32;
            let size = get_size(sizes, batch_index, params);
            let max_abs = wrap_scalar::<u32>(matrix_stats[matrix * STAT_WORD_COUNT + MAX_ABS]);
            let scale = compute_working_scale::<F, Single>(max_abs);
            let sum_squares = wrap_scalar(matrix_stats[matrix * STAT_WORD_COUNT + SUM_SQUARES]);
            let shift = Shift::<F, Single>::from_attempt(wrap_scalar(attempt), sum_squares, params);
            let j = permutation[matrix * n + min(column, n - 1)];
            for row in range_stepped(lane, chunk.pitch, mapping.lane_count) {
                let mut value = F::cast_from(row == column);
                if row >= column && row < size {
                    let i = permutation[matrix * n + row];
                    let scaled = scale.apply(read_entry_scalar::<F>(input, batch_index, i, j, true, params).mean);
                    value = select(row == column, scaled + shift.evaluate(scaled), scaled).extract(0usize);
                }
                schur[index * chunk.pitch + row] = value;
                factor[index * chunk.pitch + row] = F::new(0.0f32);
            }
            if lane == 0 {
                deferred_scales[index] = F::new(0.0f32);
            }
        }
    }
}
