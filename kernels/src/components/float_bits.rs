//! Integer arithmetic on the bits of floats, which is exact, fast, and unaffected by a driver's fast-math mode.

use cubecl::prelude::*;

use super::indexing::{Single, wrap_scalar};

/// The layout of the high 32 bits of a float.
#[derive(Clone, Copy, Debug)]
pub struct FloatFormat {
    /// Fraction bits among them.
    pub fraction: u32,
    /// The biased exponent of 1.0.
    pub bias: u32,
    /// Significant bits in the full significand.
    pub digits: u32,
}

impl FloatFormat {
    /// The high word of infinity, which is also the mask of the exponent.
    pub fn infinity(self) -> u32 {
        (2 * self.bias + 1) << self.fraction
    }
}

#[cube]
pub fn get_float_format<F: Float>() -> comptime_type!(FloatFormat) {
    let size = F::size().comptime();
    comptime![match size {
        4 => FloatFormat { fraction: 23, bias: 127, digits: 24 },
        _ => FloatFormat { fraction: 20, bias: 1023, digits: 53 },
    }]
}

/// The high 32 bits of |x|. They have the order of |x|, with infinity and NaN last.
#[cube]
pub fn get_magnitude<F: Float, N: Size>(x: Vector<F, N>) -> Vector<u32, N> {
    get_high_word(x) & Vector::new(0x7fff_ffffu32)
}

/// The high 32 bits of `x`.
#[cube]
pub fn get_high_word<F: Float, N: Size>(x: Vector<F, N>) -> Vector<u32, N> {
    let format = get_float_format::<F>();
    if comptime![format.digits < 32] {
        Vector::<u32, N>::reinterpret(x)
    } else {
        Vector::<u32, N>::cast_from(Vector::<u64, N>::reinterpret(x) >> Vector::new(32u64))
    }
}

/// The float with these high 32 bits and zeros below.
#[cube]
pub fn from_high_word<F: Float, N: Size>(word: Vector<u32, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    if comptime![format.digits < 32] {
        Vector::<F, N>::reinterpret(word)
    } else {
        Vector::<F, N>::reinterpret(Vector::<u64, N>::cast_from(word) << Vector::new(32u64))
    }
}

/// The power of two whose biased exponent is `biased`.
#[cube]
pub fn make_power_of_two<F: Float, N: Size>(biased: Vector<u32, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    from_high_word::<F, N>(biased << Vector::new(format.fraction))
}

/// The power of two that brings a number of this `magnitude` near 1.
#[cube]
pub fn compute_normaliser<F: Float, N: Size>(magnitude: Vector<u32, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    let infinity = Vector::new(comptime![format.infinity()]);
    let max_finite = Vector::new(comptime![(2 * format.bias) << format.fraction]);
    from_high_word::<F, N>(max_finite - (magnitude & infinity))
}

/// √x to within 4%, for a positive normal x.
#[cube]
pub fn estimate_sqrt<F: Float, N: Size>(x: Vector<F, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    let offset = comptime![(format.bias << (format.fraction - 1)) - (1 << format.fraction) / 28];
    from_high_word::<F, N>((get_high_word(x) >> Vector::new(1u32)) + Vector::new(offset))
}

/// 1 / x for a positive normal x, by Newton's method. A division would branch for its special cases.
#[cube]
pub fn compute_reciprocal<F: Float, N: Size>(x: Vector<F, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    let within_five_percent = comptime![((2 * format.bias) << format.fraction) - (1 << format.fraction) / 10];
    let mut estimate = from_high_word::<F, N>(Vector::new(within_five_percent) - get_high_word(x));
    let mut error = fma(-x, estimate, splat_constant::<F, N>(1.0f32));
    #[unroll]
    for _ in 0..comptime![if format.digits < 32 { 3u32 } else { 4u32 }] {
        estimate = fma(estimate, error, estimate);
        error *= error;
    }
    estimate
}

/// Whether a number of this `magnitude` is finite.
#[cube]
pub fn is_finite<F: Float, N: Size>(magnitude: Vector<u32, N>) -> Vector<bool, N> {
    let format = get_float_format::<F>();
    magnitude.less_than(&Vector::new(comptime![format.infinity()]))
}

/// NaN where `condition` is set and `x` elsewhere. WGSL has no NaN constant.
#[cube]
pub fn set_nan_where<F: Float, N: Size>(condition: Vector<bool, N>, x: Vector<F, N>) -> Vector<F, N> {
    select_many(condition, from_high_word::<F, N>(get_high_word(x) | Vector::new(0x7fff_ffffu32)), x)
}

/// Returns `x`, as an optimisation barrier: some drivers reassociate arithmetic, but not across a comparison.
#[cube]
pub fn prevent_reassociation<F: Float, N: Size>(x: Vector<F, N>) -> Vector<F, N> {
    let format = get_float_format::<F>();
    max(x, -from_high_word::<F, N>(Vector::new(comptime![format.infinity() - 1])))
}

/// A constant in every lane.
#[cube]
pub fn splat_constant<F: Float, N: Size>(#[comptime] value: f32) -> Vector<F, N> {
    Vector::new(F::new(value))
}

/// [`is_finite()`] of a scalar.
#[cube]
pub fn is_finite_scalar<F: Float>(x: F) -> bool {
    is_finite::<F, Single>(get_magnitude::<F, Single>(wrap_scalar::<F>(x))).extract(0usize)
}

/// [`prevent_reassociation()`] of a scalar.
#[cube]
pub fn round_scalar<F: Float>(x: F) -> F {
    prevent_reassociation::<F, Single>(wrap_scalar::<F>(x)).extract(0usize)
}

/// The sign bit of an f32.
pub const SIGN_BIT: u32 = 0x8000_0000;

/// Integers that have the same order as `values`.
#[cube]
pub fn to_sort_keys<N: Size>(values: Vector<f32, N>) -> Vector<u32, N> {
    let bits = Vector::<u32, N>::reinterpret(values);
    select_many(bits.less_than(&Vector::new(SIGN_BIT)), bits | Vector::new(SIGN_BIT), bits ^ Vector::new(u32::MAX))
}

/// The inverse of [`to_sort_keys()`].
#[cube]
pub fn from_sort_key(key: u32) -> f32 {
    f32::reinterpret(select(key >= SIGN_BIT, key ^ SIGN_BIT, key ^ u32::MAX))
}
