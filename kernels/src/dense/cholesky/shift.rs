//! Detects a breakdown of the factorisation, and selects the diagonal shift of each attempt.

use cubecl::prelude::*;

use super::input::{CholeskyParams, HEADROOM};
use crate::components::float_bits::{
    from_high_word, get_float_format, get_magnitude, make_power_of_two, splat_constant,
};

/// Each relative shift is 2 to this power times the previous one.
pub const SHIFT_GROWTH_LOG2: u32 = 3;

/// The smallest accepted pivot. Below it, products of entries would underflow.
#[cube]
fn get_min_pivot<F: Float, N: Size>() -> Vector<F, N> {
    let format = get_float_format::<F>();
    make_power_of_two::<F, N>(Vector::new(comptime![(format.digits + 1) | 1]))
}

/// Whether `pivot` is too small, NaN or infinite, which ends the attempt.
#[cube]
pub fn is_breakdown<F: Float, N: Size>(pivot: Vector<F, N>) -> Vector<bool, N> {
    let format = get_float_format::<F>();
    let is_non_finite = get_magnitude(pivot).greater_equal(&Vector::new(comptime![format.infinity()]));
    is_non_finite.or(pivot.less_than(&get_min_pivot::<F, N>()))
}

/// The first attempt that can succeed: no relative shift makes a negative diagonal entry positive.
#[cube]
pub fn get_first_attempt<N: Size>(has_negative_diagonal: Vector<bool, N>, params: &CholeskyParams) -> Vector<u32, N> {
    select_many(has_negative_diagonal, Vector::new(params.relative_attempt_count + 1), Vector::new(0u32))
}

/// The multiple of the diagonal that a relative `attempt` adds.
#[cube]
pub fn compute_relative_shift<F: Float, N: Size>(attempt: Vector<u32, N>, first_shift: f32) -> Vector<F, N> {
    let format = get_float_format::<F>();
    let start = Vector::new(comptime![format.bias - SHIFT_GROWTH_LOG2]);
    let growth = make_power_of_two::<F, N>(attempt * Vector::new(SHIFT_GROWTH_LOG2) + start);
    let is_shifted = attempt.greater_than(&Vector::new(0u32));
    select_many(is_shifted, growth * Vector::cast_from(first_shift), splat_constant::<F, N>(0.0f32))
}

/// An attempt adds `relative` aᵢᵢ + `absolute` to each diagonal entry aᵢᵢ.
#[derive(CubeType)]
pub struct Shift<F: Float, N: Size> {
    relative: Vector<F, N>,
    absolute: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Shift<F, N> {
    /// Attempt 0 adds nothing. Relative attempts cover the rounding errors of a singular matrix and preserve its
    /// grading. Absolute attempts search geometrically for a shift just over the most negative eigenvalue.
    /// `sum_squares` is the magnitude of the sum of squares of one triangle.
    pub fn from_attempt(attempt: Vector<u32, N>, sum_squares: Vector<u32, N>, params: &CholeskyParams) -> Shift<F, N> {
        let format = get_float_format::<F>();
        let zero = splat_constant::<F, N>(0.0f32);
        let last_relative = Vector::new(params.relative_attempt_count);
        let is_absolute = attempt.greater_than(&last_relative);
        let is_shifted = attempt.greater_than(&Vector::new(0u32));

        let growth_log2 = (max(attempt, last_relative) - last_relative) << Vector::new(1u32);
        let working_scale = make_power_of_two::<F, N>(Vector::new(comptime![2 * format.bias - HEADROOM]));
        // Just over the Frobenius norm, which bounds the eigenvalues.
        let max_shift = from_high_word::<F, N>(sum_squares).sqrt() * splat_constant::<F, N>(1.45f32) * working_scale;
        // A random symmetric matrix needs 2 / √n of `max_shift`, so the first absolute attempt is slightly larger.
        let base = splat_constant::<F, N>(0.5625f32) / Vector::<F, N>::cast_from(params.n).sqrt();
        let fraction = base * make_power_of_two::<F, N>(growth_log2 + Vector::new(format.bias));
        let absolute = max_shift * min(fraction, splat_constant::<F, N>(1.0f32));
        let floor = get_min_pivot::<F, N>() * splat_constant::<F, N>(4.0f32);
        Shift::<F, N> {
            relative: select_many(is_absolute, zero, compute_relative_shift::<F, N>(attempt, params.first_shift)),
            absolute: select_many(is_absolute, absolute, select_many(is_shifted, floor, zero)),
        }
    }

    /// The shift of this `diagonal` entry.
    pub fn evaluate(&self, diagonal: Vector<F, N>) -> Vector<F, N> {
        fma(self.relative, diagonal, self.absolute)
    }
}
