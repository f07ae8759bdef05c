//! The inverse of a triangular Cholesky factor in the workspace, by forward substitution.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    cholesky::{CholeskyParams, Chunk, MAX_ABS, STAT_WORD_COUNT, compute_working_scale, get_factor_status},
    report::{RANK_SHIFT, set_nan_on_error},
};
use crate::components::{
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
    reduction::{reduce_max_plane, reduce_sum_plane},
    status,
};

/// Writes L⁻¹, one column per item, and each matrix's report. A matrix is singular if a pivot is at most
/// `relative_floor` times its diagonal entry, plus `noise_floor[0]`.
#[cube(launch, launch_unchecked)]
pub fn invert_factor<F: Float>(
    factor: &[F], diagonal: &[F], matrix_stats: &[u32], progress: &[u32], noise_floor: &[F], scratch: &mut [F],
    inverses: &mut [F], reports: &mut [u32], relative_floor: f32, chunk: &Chunk, params: &CholeskyParams,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, lane) = (params.n as usize, get_lane_index(mapping.lane_count));
    let (matrix, column) = (get_item_index(mapping) / n, get_item_index(mapping) % n);
    if matrix < chunk.matrix_count {
        let offset = matrix * chunk.column_count * chunk.pitch;
        let scale = compute_working_scale::<F, Single>(wrap_scalar(matrix_stats[matrix * STAT_WORD_COUNT + MAX_ABS]));
        let mut is_deficient = 0u32;
        for k in range_stepped(lane, n, mapping.lane_count) {
            let floor = fma(F::cast_from(relative_floor), diagonal[matrix * n + k], noise_floor[0]);
            let root = factor[offset + k * chunk.pitch + k];
            is_deficient |= u32::cast_from(root * root <= scale.apply(wrap_scalar(floor)).extract(0usize));
        }
        is_deficient = reduce_max_plane::<u32>(is_deficient, mapping.lane_count);
        let mut error_status = get_factor_status(matrix_stats, progress, matrix, params);
        if error_status == status::NOT_SEMIDEFINITE || (error_status == status::OK && is_deficient != 0) {
            error_status = status::SINGULAR;
        }

        // Solves L x = `root_scale` e. Each lane reads and writes only its own rows of `scratch`.
        let x = offset + column * chunk.pitch;
        let root_scale = scale.compute_sqrt().extract(0usize);
        for row in range_stepped(lane, n, mapping.lane_count) {
            scratch[x + row] = select(row == column, root_scale, F::new(0.0f32));
        }
        for k in column..n {
            let mut x_k = F::new(0.0f32);
            if k % mapping.lane_count == lane {
                x_k = scratch[x + k] / factor[offset + k * chunk.pitch + k];
                scratch[x + k] = x_k;
            }
            x_k = reduce_sum_plane::<F>(x_k, mapping.lane_count);
            for row in range_stepped(k - k % mapping.lane_count + lane, n, mapping.lane_count) {
                if row > k {
                    scratch[x + row] = fma(-x_k, factor[offset + k * chunk.pitch + row], scratch[x + row]);
                }
            }
        }
        let batch_index = chunk.offset as usize + matrix;
        for row in range_stepped(lane, n, mapping.lane_count) {
            inverses[(batch_index * n + row) * n + column] = set_nan_on_error::<F>(scratch[x + row], error_status);
        }
        if column == 0 && lane == 0 {
            reports[batch_index] = error_status | select(error_status == status::OK, params.n << RANK_SHIFT, 0u32);
        }
    }
}
