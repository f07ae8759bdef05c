//! Functions of a semidefinite matrix, from its eigenpairs.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    cholesky::{CholeskyParams, compute_relative_shift, get_size},
    report::{ATTEMPT_SHIFT, RANK_SHIFT, set_nan_on_error},
};
use crate::components::{
    elementary::{compute_log, compute_power},
    float_bits::{get_float_format, is_finite_scalar},
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
    reduction::{reduce_max_plane, reduce_sum_plane},
    status,
};

/// Values of [`SpectralFunctionParams::function`].
pub const SQUARE_ROOT: u32 = 0;
pub const INVERSE_SQUARE_ROOT: u32 = 1;
pub const RECIPROCAL: u32 = 2;
pub const LOGARITHM: u32 = 3;
pub const POWER: u32 = 4;

/// Values of [`SpectralFunctionParams::null_policy`], which applies to directions without signal.
pub const ZERO_NULLS: u32 = 0;
pub const KEEP_NULLS: u32 = 1;
pub const REJECT_NULLS: u32 = 2;

/// Indices in `parameters`, which has the matrix's float type.
pub const EPSILON: usize = 0;
pub const NOISE_FLOOR: usize = 1;
pub const EXPONENT: usize = 2;

/// Set in a report of the first pass if the matrix must be solved again with its uniform shift.
pub const NEEDS_UNIFORM_SHIFT: u32 = 1 << 30;

/// Rows that are loaded together, which overlaps their latencies and reduces the iteration count.
const LOAD_UNROLL: usize = 4;

/// The last factorisation attempt whose shift only covers the solver's own rounding errors.
const LAST_ROUNDING_ATTEMPT: u32 = 2;

/// A uniform shift is used if its rounding error is this many times smaller than the relative shift of every row.
const UNIFORM_SHIFT_MARGIN: f32 = 64.0;

/// A positive eigenvalue up to this multiple of a negative one cannot be distinguished from an error.
const AMBIGUOUS_RATIO: f32 = 2.0;

/// Where rounding errors give eigenvalues of both signs, positive ones are up to this multiple of the negative ones.
const ROUNDING_CLUSTER_RATIO: f32 = 8.0;

#[derive(CubeLaunch, CubeType)]
pub struct SpectralFunctionParams {
    pub function: u32,
    pub null_policy: u32,
    /// The eigenvalue of the correlation matrix that errors in the entries could account for.
    pub relative_floor: f32,
    /// The floor for an f64 matrix whose entries were rounded to f32, if that is larger.
    pub widened_floor: f32,
    /// The largest negative eigenvalue of the correlation matrix that is attributed to rounding.
    pub max_rounding_error: f32,
    /// Non-zero if a null direction that is mistaken for signal would be amplified instead of zeroed.
    pub inverts_signal: u32,
    /// The number of leading directions that the result uses.
    pub component_count: u32,
    /// Non-zero if `values` are those of the input plus `uniform_shifts` times I.
    pub is_shifted: u32,
}

/// Σ aᵢᵢ vᵢ² over the first `size` rows, for eigenvector `k` of `matrix`.
#[cube]
fn compute_weighted_diagonal<F: Float>(
    input: &[F], vectors: &[F], matrix: usize, k: usize, size: usize, n: usize,
) -> F {
    let mut variance = F::new(0.0f32);
    for first in range_stepped(0usize, size, LOAD_UNROLL) {
        #[unroll]
        for offset in 0..LOAD_UNROLL {
            let i = min(first + offset, size - 1);
            let component = select(first + offset < size, vectors[(matrix * n + i) * n + k], F::new(0.0f32));
            variance = fma(input[(matrix * n + i) * n + i] * component, component, variance);
        }
    }
    variance
}

/// Whether the first `size` rows of an f64 `matrix` were converted from f32. It samples 2 entries per row: none may
/// have over 24 significant bits, and a third must have over 21, which excludes exact values such as integers.
#[cube]
fn is_widened_f32<F: Float>(input: &[F], matrix: usize, size: usize, n: usize, #[comptime] lane_count: usize) -> bool {
    let format = get_float_format::<F>();
    let mut extra_bits = 0u32;
    let mut long_count = 0u32;
    if comptime![format.digits > 32] {
        for index in range_stepped(get_lane_index(lane_count), 2 * size, lane_count) {
            let entry = wrap_scalar::<F>(input[(matrix * n + index / 2) * n + index.div_ceil(2) % size]);
            let low_word = Vector::<u32, Single>::cast_from(Vector::<u64, Single>::reinterpret(entry)).extract(0usize);
            extra_bits |= low_word & 0x1fff_ffffu32;
            long_count += u32::cast_from(low_word != 0);
        }
        extra_bits = reduce_max_plane::<u32>(extra_bits, lane_count);
        long_count = reduce_sum_plane::<u32>(long_count, lane_count);
    }
    extra_bits == 0 && 3 * long_count as usize > 2 * size
}

/// The δ for which A + δI dominates A + `shift` diag(A), over the first `size` rows of `matrix`. It is 0 if the
/// diagonal is so graded that δ, whose relative error is `rounding`, would erase the smallest rows.
#[cube]
fn compute_uniform_shift<F: Float>(
    input: &[F], matrix: usize, size: usize, n: usize, shift: F, rounding: F, #[comptime] lane_count: usize,
) -> F {
    let mut max_diagonal = F::new(0.0f32);
    for i in range_stepped(get_lane_index(lane_count), size, lane_count) {
        max_diagonal = max(max_diagonal, input[(matrix * n + i) * n + i]);
    }
    max_diagonal = reduce_max_plane::<F>(max_diagonal, lane_count);
    let min_allowed = F::new(UNIFORM_SHIFT_MARGIN) * rounding * max_diagonal;
    let mut is_graded = 0u32;
    for i in range_stepped(get_lane_index(lane_count), size, lane_count) {
        let entry = input[(matrix * n + i) * n + i];
        is_graded |= u32::cast_from(entry > F::new(0.0f32) && entry < min_allowed);
    }
    select(reduce_max_plane::<u32>(is_graded, lane_count) == 0, shift * max_diagonal, F::new(0.0f32))
}

/// Writes f(|λ| + ε) for each eigenvalue to `weights`, and each matrix's report.
///
/// Direction v has no signal if λ ≤ `relative_floor` Σ aᵢᵢ vᵢ² + `NOISE_FLOOR`. The first term makes
/// this a test of the correlation matrix, so that no channel's unit affects it.
///
/// The solver factors an indefinite A as A + s diag(A), whose eigenvectors differ from those of A by order s.
/// Where s exceeds the floor, the first pass writes a δ to `uniform_shifts`: A + δI has the eigenvectors of A.
#[cube(launch, launch_unchecked)]
pub fn apply_spectral_function<F: Float>(
    input: &[F], sizes: &[u32], values: &[F], vectors: &[F], eigen_reports: &[u32], parameters: &[F],
    uniform_shifts: &mut [F], weights: &mut [F], reports: &mut [u32], params: &SpectralFunctionParams,
    cholesky: &CholeskyParams, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, matrix, lane) = (cholesky.n as usize, get_item_index(mapping), get_lane_index(mapping.lane_count));
    if matrix < cholesky.matrix_count as usize {
        let zero = F::new(0.0f32);
        let size = get_size(sizes, matrix as u32, cholesky);
        let eigen_status = eigen_reports[matrix] & status::MASK;
        let attempt = (eigen_reports[matrix] >> ATTEMPT_SHIFT) & status::MASK;
        let shift = compute_relative_shift::<F, Single>(wrap_scalar(attempt), cholesky.first_shift).extract(0usize);
        let rounding = compute_relative_shift::<F, Single>(Vector::new(LAST_ROUNDING_ATTEMPT), cholesky.first_shift)
            .extract(0usize);
        let mut relative_floor = max(F::cast_from(params.relative_floor), min(shift, rounding));
        if is_widened_f32::<F>(input, matrix, size, n, mapping.lane_count) {
            relative_floor = max(relative_floor, F::cast_from(params.widened_floor));
        }
        let mut applied_shift = F::new(0.0f32);
        if params.is_shifted != 0 {
            applied_shift = uniform_shifts[matrix];
        }
        let shift_error = rounding * applied_shift;
        let absolute_floor = parameters[NOISE_FLOOR] + shift_error;

        // The magnitude of the most negative eigenvalue relative to its weighted diagonal, which is stored in
        // `weights`.
        let mut negativity = F::new(0.0f32);
        for k in range_stepped(lane, n, mapping.lane_count) {
            let variance = compute_weighted_diagonal::<F>(input, vectors, matrix, k, size, n);
            let deficit = applied_shift - values[matrix * n + k] - shift_error;
            if k < size && deficit > zero && variance > zero {
                negativity = max(negativity, deficit / variance);
            }
            weights[matrix * n + k] = variance;
        }
        negativity = reduce_max_plane::<F>(negativity, mapping.lane_count);

        let exceeds_floor = max(negativity, shift) > relative_floor;
        let ambiguous_limit = max(F::new(AMBIGUOUS_RATIO) * negativity, shift);
        let checked_count = select(exceeds_floor, min(size, params.component_count as usize), 0usize);
        let mut is_ambiguous = 0u32;
        for k in range_stepped(lane, checked_count, mapping.lane_count) {
            let excess = values[matrix * n + k] - applied_shift - absolute_floor;
            let variance = weights[matrix * n + k];
            is_ambiguous |= u32::cast_from(excess > relative_floor * variance && excess <= ambiguous_limit * variance);
        }
        is_ambiguous = reduce_max_plane::<u32>(is_ambiguous, mapping.lane_count);

        let may_shift = params.is_shifted == 0 && eigen_status == status::OK && shift > relative_floor;
        let shifted_size = select(may_shift, size, 0usize);
        let uniform_shift =
            compute_uniform_shift::<F>(input, matrix, shifted_size, n, shift, rounding, mapping.lane_count);

        let mut error_status = status::OK.runtime();
        if is_ambiguous != 0 {
            if negativity <= F::cast_from(params.max_rounding_error) {
                relative_floor = max(F::new(ROUNDING_CLUSTER_RATIO) * negativity, shift);
            } else if params.inverts_signal != 0 {
                error_status = status::NOT_SEMIDEFINITE;
            }
        }

        let mut rank = 0u32;
        for k in range_stepped(lane, n, mapping.lane_count) {
            let value = values[matrix * n + k] - applied_shift;
            let has_signal = k < size && value > fma(relative_floor, weights[matrix * n + k], absolute_floor);
            rank += u32::cast_from(has_signal);
            let mut weight = F::new(0.0f32);
            if has_signal || (k < size && params.null_policy == KEEP_NULLS) {
                weight =
                    evaluate_function::<F>(value.abs() + parameters[EPSILON], parameters[EXPONENT], params.function);
            }
            if !is_finite_scalar::<F>(weight) {
                error_status = status::OVERFLOW;
            }
            weights[matrix * n + k] = weight;
        }
        rank = reduce_sum_plane::<u32>(rank, mapping.lane_count);
        error_status = reduce_max_plane::<u32>(error_status, mapping.lane_count);
        if params.null_policy == REJECT_NULLS && (rank as usize) < size {
            error_status = status::SINGULAR;
        }
        let final_status = select(eigen_status == status::OK, error_status, eigen_status);
        for k in range_stepped(lane, n, mapping.lane_count) {
            weights[matrix * n + k] = set_nan_on_error::<F>(weights[matrix * n + k], final_status);
        }
        if lane == 0 {
            let retry_flag = u32::cast_from(uniform_shift > zero) * NEEDS_UNIFORM_SHIFT;
            reports[matrix] = final_status | (rank << RANK_SHIFT) | retry_flag;
            if params.is_shifted == 0 {
                uniform_shifts[matrix] = uniform_shift;
            }
        }
    }
}

/// Writes A + δI for each n × n matrix A and its δ in `uniform_shifts`.
#[cube(launch, launch_unchecked)]
pub fn add_uniform_shifts<F: Float>(
    input: &[F], uniform_shifts: &[F], output: &mut [F], matrix_count: usize, n: usize,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let index = get_item_index(mapping);
    let matrix = index / n / n;
    if matrix < matrix_count {
        output[index] = select(index / n % n == index % n, input[index] + uniform_shifts[matrix], input[index]);
    }
}

#[cube]
fn evaluate_function<F: Float>(x: F, exponent: F, function: u32) -> F {
    let mut result = x.sqrt();
    if function == INVERSE_SQUARE_ROOT {
        result = F::new(1.0f32) / result;
    } else if function == RECIPROCAL {
        result = F::new(1.0f32) / x;
    } else if function == LOGARITHM {
        result = compute_log::<F>(x);
    } else if function == POWER {
        result = compute_power::<F>(x, exponent);
    }
    result
}

/// Writes the first `component_count` weighted eigenvectors of each matrix as rows.
#[cube(launch, launch_unchecked)]
pub fn write_weighted_rows<F: Float>(
    vectors: &[F], weights: &[F], rows: &mut [F], component_count: usize, cholesky: &CholeskyParams,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index) = (cholesky.n as usize, get_item_index(mapping));
    let (matrix, k) = (index / n / component_count, index / n % component_count);
    if matrix < cholesky.matrix_count as usize {
        rows[index] = weights[matrix * n + k] * vectors[(matrix * n + index % n) * n + k];
    }
}
