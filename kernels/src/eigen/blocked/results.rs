//! Computes the eigenpairs from the orthogonal columns, and writes them in sorted order.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::{
    components::{
        compensated_sum::add_compensated,
        float_bits::{get_magnitude, is_finite, set_nan_where, splat_constant},
        indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
        reduction::{reduce_max_plane, reduce_sum_plane},
        status,
    },
    dense::{
        cholesky::{
            ATTEMPT, Chunk, LARGE_ROTATION_SWEEPS, MAX_ABS, NOT_ORTHOGONAL_SWEEPS, PROGRESS_WORD_COUNT,
            STAT_WORD_COUNT, SUM_SQUARES, Shift, compute_working_scale, count_preceding_scalar, get_factor_status,
        },
        report::set_nan_on_error,
    },
    eigen::{
        eigenpair::{compute_eigenpair, compute_inverse_norm, compute_sign_key, pack_report},
        params::EigenParams,
        rotation::ColumnNorm,
    },
};

/// Floats per column in `eigenpairs`: its eigenvalue, its sort key, and the signed factor that normalises it.
pub const EIGENPAIR_LEN: usize = 3;

/// Fills `eigenpairs`, and overwrites the first two `column_stats` of each column with its tie-breaker and its status.
#[cube(launch, launch_unchecked)]
pub fn compute_eigenpairs<F: Float>(
    factor: &[F], deferred_scales: &[F], permutation: &[u32], diagonal: &[F], matrix_stats: &[u32], progress: &[u32],
    eigenpairs: &mut [F], column_stats: &mut [u32], chunk: &Chunk, params: &EigenParams,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index, lane) = (params.cholesky.n as usize, get_item_index(mapping), get_lane_index(mapping.lane_count));
    let matrix = index / chunk.column_count;
    if matrix < chunk.matrix_count {
        // The workspace of a matrix that was not factored has stale data.
        let is_factored = get_factor_status(matrix_stats, progress, matrix, &params.cholesky) == status::OK;
        let row_count = select(is_factored, n, 0usize);
        let start = index * chunk.pitch;
        let mut total = splat_constant::<F, Single>(0.0f32);
        let mut partial = splat_constant::<F, Single>(0.0f32);
        let mut max_entry = F::new(0.0f32);
        for row in range_stepped(lane, row_count, mapping.lane_count) {
            // Compensated, because one core may sum thousands of terms.
            let entry = wrap_scalar::<F>(factor[start + row]);
            partial = fma(entry, entry, partial);
            add_compensated::<F, Single>(&mut total, &mut partial);
            max_entry = max(max_entry, entry.extract(0usize).abs());
        }
        // `add_compensated` propagates NaN only in `partial`.
        let total = set_nan_where::<F, Single>(!is_finite::<F, Single>(get_magnitude::<F, Single>(partial)), total);
        let squared = wrap_scalar::<F>(reduce_sum_plane::<F>(total.extract(0usize), mapping.lane_count));
        let inverse_norm = compute_inverse_norm::<F, Single>(squared);
        let max_component = wrap_scalar::<F>(reduce_max_plane::<F>(max_entry, mapping.lane_count)) * inverse_norm;

        let max_abs = wrap_scalar(matrix_stats[matrix * STAT_WORD_COUNT + MAX_ABS]);
        let scale = compute_working_scale::<F, Single>(max_abs);
        let mut mean_diagonal = wrap_scalar::<F>(F::new(0.0f32));
        let mut sign_key = wrap_scalar::<u32>(0u32);
        for row in range_stepped(lane, row_count, mapping.lane_count) {
            let component = wrap_scalar::<F>(factor[start + row]) * inverse_norm;
            let entry = scale.apply(wrap_scalar(diagonal[matrix * n + row]));
            mean_diagonal = fma(entry * component, component, mean_diagonal);
            let input_row = wrap_scalar(permutation[matrix * n + row]);
            sign_key = max(sign_key, compute_sign_key::<F, Single>(component, max_component, input_row));
        }
        let attempt = wrap_scalar(progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT]);
        let sum_squares = wrap_scalar(matrix_stats[matrix * STAT_WORD_COUNT + SUM_SQUARES]);
        let deferred_scale = wrap_scalar::<F>(select(is_factored, deferred_scales[index], F::new(0.0f32)));
        let eigenpair = compute_eigenpair::<F, Single>(
            &ColumnNorm::<F, Single> { squared, deferred_scale },
            wrap_scalar(reduce_sum_plane::<F>(mean_diagonal.extract(0usize), mapping.lane_count)),
            wrap_scalar(reduce_max_plane::<u32>(sign_key.extract(0usize), mapping.lane_count)),
            wrap_scalar((index % chunk.column_count) as u32),
            &Shift::<F, Single>::from_attempt(attempt, sum_squares, &params.cholesky),
            max_abs,
            params,
        );
        if lane == 0 {
            eigenpairs[index * EIGENPAIR_LEN] = eigenpair.value.extract(0usize);
            eigenpairs[index * EIGENPAIR_LEN + 1] = eigenpair.key.extract(0usize);
            eigenpairs[index * EIGENPAIR_LEN + 2] = (eigenpair.sign * inverse_norm).extract(0usize);
            column_stats[index * STAT_WORD_COUNT] = eigenpair.tie.extract(0usize);
            column_stats[index * STAT_WORD_COUNT + 1] = eigenpair.status.extract(0usize);
        }
    }
}

/// Writes each column's eigenvalue and eigenvector at its rank, and each matrix's report.
#[cube(launch, launch_unchecked)]
pub fn write_sorted<F: Float>(
    factor: &[F], permutation: &[u32], matrix_stats: &[u32], progress: &[u32], eigenpairs: &[F], column_stats: &[u32],
    values: &mut [F], vectors: &mut [F], reports: &mut [u32], chunk: &Chunk, params: &EigenParams,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index, lane) = (params.cholesky.n, get_item_index(mapping), get_lane_index(mapping.lane_count));
    let matrix = index / chunk.column_count;
    if matrix < chunk.matrix_count {
        let (batch_index, offset) = (chunk.offset + matrix as u32, matrix * chunk.column_count);
        let (key, tie) = (eigenpairs[index * EIGENPAIR_LEN + 1], column_stats[index * STAT_WORD_COUNT]);
        let mut rank = 0u32;
        let mut column_status = status::OK.runtime();
        for other in range_stepped(offset + lane, offset + chunk.column_count, mapping.lane_count) {
            let other_key = eigenpairs[other * EIGENPAIR_LEN + 1];
            rank += count_preceding_scalar::<F>(other_key, column_stats[other * STAT_WORD_COUNT], key, tie);
            column_status = max::<u32>(column_status, column_stats[other * STAT_WORD_COUNT + 1]);
        }
        rank = reduce_sum_plane::<u32>(rank, mapping.lane_count);
        let column_status = wrap_scalar::<u32>(reduce_max_plane::<u32>(column_status, mapping.lane_count));

        let factor_status = get_factor_status(matrix_stats, progress, matrix, &params.cholesky);
        if rank < n {
            if params.has_vectors != 0 {
                let multiplier = set_nan_on_error::<F>(eigenpairs[index * EIGENPAIR_LEN + 2], factor_status);
                for row in range_stepped(lane, n as usize, mapping.lane_count) {
                    let output_index = (batch_index * n + permutation[matrix * n as usize + row]) * n + rank;
                    vectors[output_index as usize] = factor[index * chunk.pitch + row] * multiplier;
                }
            }
            if lane == 0 {
                let value = set_nan_on_error::<F>(eigenpairs[index * EIGENPAIR_LEN], factor_status);
                values[(batch_index * n + rank) as usize] = value;
            }
        }
        if index == offset && lane == 0 {
            let start = matrix * PROGRESS_WORD_COUNT;
            let flagged_count = min(progress[start + NOT_ORTHOGONAL_SWEEPS], progress[start + LARGE_ROTATION_SWEEPS]);
            let sweep_count = select(factor_status == status::OK, min(flagged_count + 1, params.max_sweeps), 0u32);
            let is_active = wrap_scalar(flagged_count >= params.max_sweeps);
            let (attempt, sweep_count) = (wrap_scalar(progress[start + ATTEMPT]), wrap_scalar(sweep_count));
            let report =
                pack_report::<Single>(wrap_scalar(factor_status), is_active, column_status, attempt, sweep_count);
            reports[batch_index as usize] = report.extract(0usize);
        }
    }
}
