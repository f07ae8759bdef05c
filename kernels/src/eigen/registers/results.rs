//! Sorts and writes a group's eigenpairs. A unit's `columns` are its rows of the orthogonal top and bottom columns.

use cubecl::prelude::*;

use super::load::GroupTask;
use crate::{
    components::{
        indexing::{Single, wrap_scalar},
        reduction::{reduce_max_plane, reduce_sum_plane},
        status,
    },
    dense::{
        cholesky::{Shift, compute_working_scale, count_preceding_scalar},
        report::set_nan_on_error,
    },
    eigen::{
        eigenpair::{compute_eigenpair, compute_inverse_norm, compute_sign_key},
        parallel_jacobi::{JacobiGroupLayout, UnitIndices},
        params::EigenParams,
        rotation::ColumnNorm,
    },
};

/// Normalises both `columns`, replaces the norm and the deferred scale of each with its eigenvalue and its sign, and
/// stores its sort key and tie-breaker. Returns the maximum of their statuses.
#[cube]
pub(super) fn normalise_columns<F: Float>(
    columns: &mut Array<F>, keys: &mut [F], ties: &mut [u32], permutation: &[u32], diagonal: &[F],
    shift: &Shift<F, Single>, max_abs: Vector<u32, Single>, task: &GroupTask, unit: &UnitIndices, params: &EigenParams,
    #[comptime] layout: JacobiGroupLayout,
) -> u32 {
    let mut column_status = status::OK.runtime();
    for local_column in 0..task.column_count {
        let start = local_column * comptime![layout.get_entry_count()];
        let column = local_column * layout.pair_count + unit.pair;
        let norm = ColumnNorm::<F, Single> {
            squared: wrap_scalar(columns[start + layout.row_count]),
            deferred_scale: wrap_scalar(columns[start + layout.row_count + 1]),
        };
        let inverse_norm = compute_inverse_norm::<F, Single>(norm.squared).extract(0usize);
        let scale = compute_working_scale::<F, Single>(max_abs);
        let mut max_component = F::new(0.0f32);
        let mut mean_diagonal = F::new(0.0f32);
        for row in 0..task.local_len / 2 {
            let component = columns[start + row] * inverse_norm;
            let entry = scale.apply(wrap_scalar(diagonal[task.offset + row * layout.lane_count + unit.lane]));
            columns[start + row] = component;
            max_component = max(max_component, component.abs());
            mean_diagonal = fma(entry.extract(0usize) * component, component, mean_diagonal);
        }
        let max_component = wrap_scalar::<F>(reduce_max_plane::<F>(max_component, layout.lane_count));
        let mut sign_key = 0u32;
        for row in 0..task.local_len / 2 {
            let input_row = wrap_scalar(permutation[task.offset + row * layout.lane_count + unit.lane]);
            let key = compute_sign_key::<F, Single>(wrap_scalar(columns[start + row]), max_component, input_row);
            sign_key = max(sign_key, key.extract(0usize));
        }
        let mean_diagonal = wrap_scalar::<F>(reduce_sum_plane::<F>(mean_diagonal, layout.lane_count));
        let sign_key = wrap_scalar::<u32>(reduce_max_plane::<u32>(sign_key, layout.lane_count));
        let index = wrap_scalar::<u32>(column as u32);
        let eigenpair = compute_eigenpair::<F, Single>(&norm, mean_diagonal, sign_key, index, shift, max_abs, params);
        columns[start + layout.row_count] = eigenpair.value.extract(0usize);
        columns[start + layout.row_count + 1] = eigenpair.sign.extract(0usize);
        column_status = max(column_status, eigenpair.status.extract(0usize));
        if unit.is_member && unit.lane == 0 {
            keys[task.offset + column] = eigenpair.key.extract(0usize);
            ties[task.offset + column] = eigenpair.tie.extract(0usize);
        }
    }
    column_status
}

/// Writes the eigenvalue and the eigenvector of both normalised `columns` at their ranks.
#[cube]
pub(super) fn write_columns<F: Float>(
    values: &mut [F], vectors: &mut [F], columns: &Array<F>, keys: &[F], ties: &[u32], permutation: &[u32],
    error_status: u32, task: &GroupTask, unit: &UnitIndices, params: &EigenParams,
    #[comptime] layout: JacobiGroupLayout,
) {
    let n = params.cholesky.n;
    for local_column in 0..task.column_count {
        let start = local_column * comptime![layout.get_entry_count()];
        let index = task.offset + (local_column * layout.pair_count + unit.pair);
        let (key, tie) = (keys[index], ties[index]);
        let mut rank = 0u32;
        for other in 0..comptime![2 * layout.pair_count] {
            rank += count_preceding_scalar::<F>(keys[task.offset + other], ties[task.offset + other], key, tie);
        }
        if rank < n {
            if unit.lane == 0 {
                let value = set_nan_on_error::<F>(columns[start + layout.row_count], error_status);
                values[(task.matrix * n + rank) as usize] = value;
            }
            let sign = set_nan_on_error::<F>(columns[start + layout.row_count + 1], error_status);
            for row in 0..select(params.has_vectors != 0, task.local_len / 2, 0usize) {
                let input_row = permutation[task.offset + row * layout.lane_count + unit.lane];
                if input_row < n {
                    vectors[((task.matrix * n + input_row) * n + rank) as usize] = columns[start + row] * sign;
                }
            }
        }
    }
}
