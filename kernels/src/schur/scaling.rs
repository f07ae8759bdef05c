//! Scaling by powers of two, so that products neither overflow nor underflow.

use cubecl::prelude::*;

use crate::components::{
    float_bits::{
        FloatFormat, compute_normaliser, from_high_word, get_float_format, get_magnitude, make_power_of_two,
        splat_constant,
    },
    scale::Scale,
};

/// A matrix is scaled so that its largest entry has this exponent, at which sums of squares are safe.
fn get_working_exponent(format: FloatFormat) -> u32 {
    format.bias * 2 / 7
}

/// The scale that brings an entry of magnitude `max_abs` to the working exponent.
#[cube]
pub fn compute_working_scale<F: Float, N: Size>(max_abs: Vector<u32, N>) -> Scale<F, N> {
    let format = get_float_format::<F>();
    Scale::<F, N>::from_headroom(max_abs, comptime![format.bias - get_working_exponent(format)])
}

/// The reciprocal of `compute_working_scale(max_abs)`.
#[cube]
pub fn compute_original_scale<F: Float, N: Size>(max_abs: Vector<u32, N>) -> Scale<F, N> {
    let format = get_float_format::<F>();
    Scale::<F, N>::invert_headroom(max_abs, comptime![format.bias - get_working_exponent(format)])
}

#[cube]
pub fn get_epsilon<F: Float, N: Size>() -> Vector<F, N> {
    let format = get_float_format::<F>();
    make_power_of_two::<F, N>(Vector::new(comptime![format.bias + 1 - format.digits]))
}

/// The rounding error of the largest entry of a scaled matrix.
#[cube]
pub fn get_working_roundoff<F: Float, N: Size>() -> Vector<F, N> {
    let format = get_float_format::<F>();
    make_power_of_two::<F, N>(Vector::new(comptime![format.bias + get_working_exponent(format) + 1 - format.digits]))
}

/// The threshold below which a scaled entry counts as zero. Its square is still far from underflow.
#[cube]
pub fn get_safe_min<F: Float, N: Size>() -> Vector<F, N> {
    let format = get_float_format::<F>();
    make_power_of_two::<F, N>(Vector::new(comptime![format.bias - format.bias * 2 / 5]))
}

#[cube]
pub fn is_nonzero<F: Float, N: Size>(x: Vector<F, N>) -> Vector<bool, N> {
    get_magnitude::<F, N>(x).not_equal(&Vector::new(0u32))
}

/// `x`, negated where `sign` is negative.
#[cube]
pub fn apply_sign<F: Float, N: Size>(x: Vector<F, N>, sign: Vector<F, N>) -> Vector<F, N> {
    select_many(sign.less_than(&splat_constant::<F, N>(0.0f32)), -x, x)
}

/// `down` is the power of two that scales a few numbers to near 1, and `up` is its reciprocal.
#[derive(CubeType)]
pub struct PowerOfTwoScale<F: Float, N: Size> {
    pub down: Vector<F, N>,
    pub up: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> PowerOfTwoScale<F, N> {
    /// For numbers whose maximum magnitude is `max_abs`, which may have any value.
    pub fn from_magnitude(max_abs: Vector<u32, N>) -> PowerOfTwoScale<F, N> {
        let format = get_float_format::<F>();
        let min_magnitude = Vector::new(comptime![1u32 << format.fraction]);
        let max_magnitude = Vector::new(comptime![(2 * format.bias - 1) << format.fraction]);
        PowerOfTwoScale::<F, N>::from_moderate_magnitude(min(max(max_abs, min_magnitude), max_magnitude))
    }

    /// For a `max_abs` that is normal and not within a factor of 2 of overflow.
    pub fn from_moderate_magnitude(max_abs: Vector<u32, N>) -> PowerOfTwoScale<F, N> {
        let format = get_float_format::<F>();
        let exponent = max_abs & Vector::new(comptime![format.infinity()]);
        PowerOfTwoScale::<F, N> { down: compute_normaliser::<F, N>(max_abs), up: from_high_word::<F, N>(exponent) }
    }

    pub fn from_pair(x: Vector<F, N>, y: Vector<F, N>) -> PowerOfTwoScale<F, N> {
        PowerOfTwoScale::<F, N>::from_magnitude(max(get_magnitude::<F, N>(x), get_magnitude::<F, N>(y)))
    }
}
