//! Orders and factors the matrix of each lane.

use cubecl::prelude::*;

use crate::{
    components::{
        float_bits::{get_magnitude, splat_constant},
        indexing::{gather_lanes, is_any_set},
        status,
    },
    dense::cholesky::{
        CholeskyParams, Shift, add_square, compute_pivot_key, compute_working_scale, count_preceding, factor_in_place,
        get_entry_index, get_excess_skew, get_first_attempt, get_input_status, read_entry,
    },
};

/// The status and the last attempt of each lane's factorisation, and two magnitudes of its input.
#[derive(CubeType)]
pub(super) struct FactorInfo<N: Size> {
    pub status: Vector<u32, N>,
    pub attempt: Vector<u32, N>,
    pub max_abs: Vector<u32, N>,
    pub sum_squares: Vector<u32, N>,
}

/// Fills `permutation` with the input index of each row, by descending diagonal.
#[cube]
pub(super) fn sort_rows<F: Float, N: Size>(
    input: &[F], matrix: Vector<u32, N>, size: Vector<u32, N>, permutation: &mut [Vector<u32, N>], n: u32,
    #[comptime] max_order: usize,
) {
    let mut keys = Array::<Vector<F, N>>::new(max_order);
    for row in 0..n as usize {
        let i = Vector::new(row as u32);
        keys[row] = compute_pivot_key(gather_lanes(input, get_entry_index(matrix, i, i, n)), i.less_than(&size));
    }
    for row in 0..n as usize {
        let i = Vector::new(row as u32);
        let mut rank = Vector::<u32, N>::new(0u32);
        for other in 0..n as usize {
            rank += count_preceding(keys[other], Vector::new(other as u32), keys[row], i);
        }
        for index in 0..n as usize {
            permutation[index] = select_many(rank.equal(&Vector::new(index as u32)), i, permutation[index]);
        }
    }
}

/// Writes the factor to `data` and the scaled diagonal to `diagonal`.
#[cube]
pub(super) fn factor_in_lanes<F: Float, N: Size>(
    input: &[F], matrix: Vector<u32, N>, size: Vector<u32, N>, permutation: &[Vector<u32, N>],
    data: &mut [Vector<F, N>], diagonal: &mut [Vector<F, N>], params: &CholeskyParams, #[comptime] max_order: usize,
) -> FactorInfo<N> {
    let n = params.n as usize;
    let pitch = comptime![max_order + 1];
    let zero = splat_constant::<F, N>(0.0f32);

    // The upper triangle stores the input, from which each attempt restarts.
    let mut max_abs = Vector::<u32, N>::new(0u32);
    let mut skew = Vector::<u32, N>::new(0u32);
    for column in 0..n {
        let (is_used, j) = (Vector::new(column as u32).less_than(&size), permutation[column]);
        diagonal[column] = gather_lanes(input, get_entry_index(matrix, j, j, params.n));
        for row in 0..column + 1 {
            let entry = read_entry(input, matrix, permutation[row], j, is_used, params);
            data[column * pitch + row] = entry.mean;
            max_abs = max(max_abs, entry.max_abs);
            skew = max(skew, get_excess_skew::<F, N>(entry.skew, diagonal[row], diagonal[column], params));
        }
    }
    let mut error_status = get_input_status::<F, N>(max_abs, skew, params);

    let scale = compute_working_scale::<F, N>(max_abs);
    let mut total = zero;
    let mut has_negative = Vector::<bool, N>::new(false);
    for column in 0..n {
        for row in 0..column + 1 {
            let scaled = scale.apply(data[column * pitch + row]);
            data[column * pitch + row] = scaled;
            total = add_square(total, scaled);
        }
        diagonal[column] = data[column * pitch + column];
        has_negative = has_negative.or(diagonal[column].less_than(&zero));
    }

    let sum_squares = get_magnitude(total);
    let mut attempt = get_first_attempt(has_negative, params);
    loop {
        let is_exhausted = attempt.greater_than(&Vector::new(params.last_attempt));
        let is_indefinite = is_exhausted.vec_and(error_status.equal(&Vector::new(status::OK)));
        error_status = select_many(is_indefinite, Vector::new(status::NOT_SEMIDEFINITE), error_status);
        let shift = Shift::<F, N>::from_attempt(attempt, sum_squares, params);
        for column in 0..n {
            let is_used = Vector::new(column as u32).less_than(&size);
            let pivot = diagonal[column] + shift.evaluate(diagonal[column]);
            data[column * pitch + column] = select_many(is_used, pivot, splat_constant::<F, N>(1.0f32));
            for row in column + 1..n {
                data[column * pitch + row] = data[row * pitch + column];
            }
        }
        let has_failed = factor_in_place::<F, N>(data, n, pitch, false);
        let needs_retry = has_failed.vec_and(error_status.equal(&Vector::new(status::OK)));
        if !is_any_set(needs_retry) {
            break;
        }
        attempt = select_many(needs_retry, attempt + Vector::new(1u32), attempt);
    }

    for column in 0..n {
        let is_used = Vector::new(column as u32).less_than(&size).vec_and(error_status.equal(&Vector::new(status::OK)));
        for row in 0..max_order {
            let is_in_factor = is_used.vec_and(Vector::new(row >= column && row < n));
            data[column * pitch + row] = select_many(is_in_factor, data[column * pitch + row], zero);
        }
    }
    FactorInfo::<N> { status: error_status, attempt, max_abs, sum_squares }
}
