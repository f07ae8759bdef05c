//! Reads, validates, orders and scales a symmetric matrix. A `u32` magnitude is a result of `get_magnitude`.

use cubecl::prelude::*;

use crate::components::{
    float_bits::{from_high_word, get_float_format, get_magnitude, is_finite, make_power_of_two, splat_constant},
    indexing::{Single, gather_lanes, wrap_scalar},
    scale::Scale,
    status,
};

/// Values of [`CholeskyParams::triangle`].
pub const BOTH_TRIANGLES: u32 = 0;
pub const LOWER_TRIANGLE: u32 = 1;
pub const UPPER_TRIANGLE: u32 = 2;

/// Powers of two between the largest scaled entry and overflow, for sums, shifts and Jacobi's deferred scales.
/// The rest of the exponent range is below that entry, for graded matrices.
pub(super) const HEADROOM: u32 = 47;

/// Options are runtime values, so that changing one compiles no kernel. Flags are non-zero if set.
#[derive(CubeLaunch, CubeType)]
pub struct CholeskyParams {
    pub matrix_count: u32,
    /// The order of each stored matrix.
    pub n: u32,
    /// Whether each matrix uses only a leading block, whose order is in `sizes`.
    pub is_ragged: u32,
    pub triangle: u32,
    /// Whether rows are ordered by descending diagonal. Only the blocked factorisation supports 0.
    pub is_pivoted: u32,
    /// Attempts 1 to this add a multiple of the diagonal. Later ones add a multiple of I.
    pub relative_attempt_count: u32,
    /// A matrix that breaks down in this attempt is not semidefinite.
    pub last_attempt: u32,
    /// The multiple of the diagonal that attempt 1 adds.
    pub first_shift: f32,
    /// The limit of |aᵢⱼ − aⱼᵢ|, relative to the largest entry.
    pub max_asymmetry: f32,
    /// |aᵢⱼ − aⱼᵢ| up to this times √|aᵢᵢ aⱼⱼ| is also accepted. It is at most 1.
    pub max_scaled_asymmetry: f32,
}

/// The order of the leading block of `matrix` that is in use.
#[cube]
pub fn get_sizes<N: Size>(sizes: &[u32], matrix: Vector<u32, N>, params: &CholeskyParams) -> Vector<u32, N> {
    let mut size = Vector::new(params.n);
    if params.is_ragged != 0 {
        size = gather_lanes(sizes, matrix);
    }
    size
}

/// [`get_sizes()`] of one matrix.
#[cube]
pub fn get_size(sizes: &[u32], matrix: u32, params: &CholeskyParams) -> usize {
    get_sizes::<Single>(sizes, wrap_scalar(matrix), params).extract(0usize) as usize
}

/// The buffer index of entry (`row`, `column`) of `matrix`, in a batch of n × n matrices.
#[cube]
pub fn get_entry_index<N: Size>(
    matrix: Vector<u32, N>, row: Vector<u32, N>, column: Vector<u32, N>, n: u32,
) -> Vector<u32, N> {
    (matrix * Vector::new(n) + row) * Vector::new(n) + column
}

#[cube]
pub fn read_diagonal<F: Float>(input: &[F], matrix: u32, row: usize, n: u32) -> F {
    input[((matrix * n + row as u32) * n + row as u32) as usize]
}

/// The entries aᵢⱼ and aⱼᵢ.
#[derive(CubeType)]
pub struct SymmetricEntry<F: Float, N: Size> {
    pub mean: Vector<F, N>,
    /// The magnitude of the larger.
    pub max_abs: Vector<u32, N>,
    /// The magnitude of their difference.
    pub skew: Vector<u32, N>,
}

/// Reads entry (`i`, `j`), or zero where `is_used` is not set.
#[cube]
pub fn read_entry<F: Float, N: Size>(
    input: &[F], matrix: Vector<u32, N>, i: Vector<u32, N>, j: Vector<u32, N>, is_used: Vector<bool, N>,
    params: &CholeskyParams,
) -> SymmetricEntry<F, N> {
    let lower = get_entry_index(matrix, max(i, j), min(i, j), params.n);
    let upper = get_entry_index(matrix, min(i, j), max(i, j), params.n);
    let first = select(params.triangle == UPPER_TRIANGLE, upper, lower);
    let second = select(params.triangle == LOWER_TRIANGLE, lower, upper);
    let start = Vector::new(0u32);
    let zero = splat_constant::<F, N>(0.0f32);
    let a = select_many(is_used, gather_lanes(input, select_many(is_used, first, start)), zero);
    let b = select_many(is_used, gather_lanes(input, select_many(is_used, second, start)), zero);
    let difference = b - a;
    SymmetricEntry::<F, N> {
        mean: fma(difference, splat_constant::<F, N>(0.5f32), a),
        max_abs: max(get_magnitude(a), get_magnitude(b)),
        skew: get_magnitude(difference),
    }
}

/// [`read_entry()`] of one matrix.
#[cube]
pub fn read_entry_scalar<F: Float>(
    input: &[F], matrix: u32, i: u32, j: u32, is_used: bool, params: &CholeskyParams,
) -> SymmetricEntry<F, Single> {
    read_entry::<F, Single>(input, wrap_scalar(matrix), wrap_scalar(i), wrap_scalar(j), wrap_scalar(is_used), params)
}

/// `skew`, or 0 if it is at most `params.max_scaled_asymmetry` √|`a_ii` `a_jj`|. A magnitude approximates a
/// logarithm, so the test uses sums, which cannot overflow or underflow.
#[cube]
pub fn get_excess_skew<F: Float, N: Size>(
    skew: Vector<u32, N>, a_ii: Vector<F, N>, a_jj: Vector<F, N>, params: &CholeskyParams,
) -> Vector<u32, N> {
    let format = get_float_format::<F>();
    let tolerance = get_magnitude::<F, N>(Vector::<F, N>::new(F::cast_from(params.max_scaled_asymmetry)));
    let margin = Vector::<u32, N>::new(comptime![format.bias << format.fraction]) - tolerance;
    let geometric_mean = (get_magnitude::<F, N>(a_ii) + get_magnitude::<F, N>(a_jj)) >> Vector::new(1u32);
    select_many((skew + margin).greater_than(&geometric_mean), skew, Vector::new(0u32))
}

/// The sort key of a row: larger diagonal entries first, unused rows last. It is never NaN, so ranks are a permutation.
#[cube]
pub fn compute_pivot_key<F: Float, N: Size>(diagonal: Vector<F, N>, is_used: Vector<bool, N>) -> Vector<F, N> {
    let key = select_many(is_finite::<F, N>(get_magnitude(diagonal)), diagonal.abs(), splat_constant::<F, N>(0.0f32));
    select_many(is_used, key, splat_constant::<F, N>(-1.0f32))
}

/// [`compute_pivot_key()`] of one matrix.
#[cube]
pub fn compute_pivot_key_scalar<F: Float>(diagonal: F, is_used: bool) -> F {
    compute_pivot_key::<F, Single>(wrap_scalar(diagonal), wrap_scalar(is_used)).extract(0usize)
}

/// 1 if the other element sorts first, by descending key and then ascending tie-breaker. The sum over all is a rank.
#[cube]
pub fn count_preceding<F: Float, N: Size>(
    other_key: Vector<F, N>, other_tie: Vector<u32, N>, key: Vector<F, N>, tie: Vector<u32, N>,
) -> Vector<u32, N> {
    let has_lower_tie = other_key.equal(&key).vec_and(other_tie.less_than(&tie));
    select_many(other_key.greater_than(&key).or(has_lower_tie), Vector::new(1u32), Vector::new(0u32))
}

/// [`count_preceding()`] for one matrix.
#[cube]
pub fn count_preceding_scalar<F: Float>(other_key: F, other_tie: u32, key: F, tie: u32) -> u32 {
    count_preceding::<F, Single>(wrap_scalar(other_key), wrap_scalar(other_tie), wrap_scalar(key), wrap_scalar(tie))
        .extract(0usize)
}

/// The status of a matrix whose entries have these maximum magnitudes.
#[cube]
pub fn get_input_status<F: Float, N: Size>(
    max_abs: Vector<u32, N>, skew: Vector<u32, N>, params: &CholeskyParams,
) -> Vector<u32, N> {
    let scale = compute_working_scale::<F, N>(max_abs);
    let limit = scale.apply(from_high_word::<F, N>(max_abs)) * Vector::cast_from(params.max_asymmetry);
    let is_skewed = get_magnitude(scale.apply(from_high_word::<F, N>(skew))).greater_than(&get_magnitude(limit));
    let symmetry = select_many(is_skewed, Vector::new(status::NOT_SYMMETRIC), Vector::new(status::OK));
    select_many(is_finite::<F, N>(max_abs), symmetry, Vector::new(status::NOT_FINITE))
}

/// The scale that brings an entry of magnitude `max_abs` to the working exponent.
#[cube]
pub fn compute_working_scale<F: Float, N: Size>(max_abs: Vector<u32, N>) -> Scale<F, N> {
    Scale::<F, N>::from_headroom(max_abs, HEADROOM)
}

/// The reciprocal of [`compute_working_scale()`].
#[cube]
pub fn compute_inverse_scale<F: Float, N: Size>(max_abs: Vector<u32, N>) -> Scale<F, N> {
    Scale::<F, N>::invert_headroom(max_abs, HEADROOM)
}

/// Adds the square of a `scaled` entry, in units of the working exponent, to `sum_squares`.
#[cube]
pub fn add_square<F: Float, N: Size>(sum_squares: Vector<F, N>, scaled: Vector<F, N>) -> Vector<F, N> {
    let relative = scaled * make_power_of_two::<F, N>(Vector::new(HEADROOM));
    fma(relative, relative, sum_squares)
}
