//! Sorts and writes the eigenpairs of each lane.

use cubecl::prelude::*;

use super::cholesky::FactorInfo;
use crate::{
    components::{
        float_bits::{set_nan_where, splat_constant},
        indexing::scatter_lanes,
        status,
    },
    dense::cholesky::{Shift, count_preceding, get_entry_index},
    eigen::{
        eigenpair::{compute_eigenpair, compute_inverse_norm, compute_sign_key},
        params::EigenParams,
        rotation::ColumnNorm,
        tiled_jacobi::{ColumnLayout, compute_dot},
    },
};

/// Writes NaN for a matrix whose factorisation failed. Returns the maximum of the columns' statuses.
#[cube]
pub(super) fn write_results<F: Float, N: Size>(
    values: &mut [F], vectors: &mut [F], matrix: Vector<u32, N>, data: &mut [Vector<F, N>],
    deferred_scales: &[Vector<F, N>], permutation: &[Vector<u32, N>], diagonal: &[Vector<F, N>], layout: &ColumnLayout,
    info: &FactorInfo<N>, params: &EigenParams, #[comptime] max_order: usize,
) -> Vector<u32, N> {
    let n = layout.column_count;
    let shift = Shift::<F, N>::from_attempt(info.attempt, info.sum_squares, &params.cholesky);
    let mut keys = Array::<Vector<F, N>>::new(max_order);
    let mut ties = Array::<Vector<u32, N>>::new(max_order);
    let mut eigenvalues = Array::<Vector<F, N>>::new(max_order);
    let mut signs = Array::<Vector<F, N>>::new(max_order);
    let mut column_status = Vector::<u32, N>::new(status::OK);
    for column in 0..n {
        let start = column * layout.pitch;
        let squared = compute_dot::<F, N, N>(&*data, column, column, layout);
        let inverse_norm = compute_inverse_norm(squared);
        let mut max_component = splat_constant::<F, N>(0.0f32);
        let mut mean_diagonal = splat_constant::<F, N>(0.0f32);
        for row in 0..n {
            let component = data[start + row] * inverse_norm;
            data[start + row] = component;
            max_component = max(max_component, component.abs());
            mean_diagonal = fma(diagonal[row] * component, component, mean_diagonal);
        }
        let mut sign_key = Vector::<u32, N>::new(0u32);
        for row in 0..n {
            sign_key = max(sign_key, compute_sign_key(data[start + row], max_component, permutation[row]));
        }
        let norm = ColumnNorm::<F, N> { squared, deferred_scale: deferred_scales[column] };
        let index = Vector::new(column as u32);
        let eigenpair = compute_eigenpair(&norm, mean_diagonal, sign_key, index, &shift, info.max_abs, params);
        keys[column] = eigenpair.key;
        ties[column] = eigenpair.tie;
        eigenvalues[column] = eigenpair.value;
        signs[column] = eigenpair.sign;
        column_status = max(column_status, eigenpair.status);
    }

    let has_failed = info.status.not_equal(&Vector::new(status::OK));
    for column in 0..n {
        let mut rank = Vector::<u32, N>::new(0u32);
        for other in 0..n {
            rank += count_preceding(keys[other], ties[other], keys[column], ties[column]);
        }
        let value = set_nan_where::<F, N>(has_failed, eigenvalues[column]);
        scatter_lanes(values, matrix * Vector::new(params.cholesky.n) + rank, value);
        if params.has_vectors != 0 {
            for row in 0..n {
                let component = set_nan_where::<F, N>(has_failed, data[column * layout.pitch + row] * signs[column]);
                scatter_lanes(vectors, get_entry_index(matrix, permutation[row], rank, params.cholesky.n), component);
            }
        }
    }
    column_status
}
