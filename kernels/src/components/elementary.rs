//! Logarithms and powers from their series. Vulkan has none in f64, and CUDA's need its toolkit.

use cubecl::prelude::*;

use crate::components::{
    float_bits::{get_float_format, get_magnitude, make_power_of_two},
    indexing::{Single, wrap_scalar},
};

/// ln 2, from parts that an f32 constant can represent.
#[cube]
fn get_ln_two<F: Float>() -> F {
    F::new(core::f32::consts::LN_2) + (F::new(-1.904_654_2e-9f32) + F::new(-8.783_184e-17f32))
}

#[cube]
fn compute_exp2<F: Float>(exponent: i32) -> F {
    let format = get_float_format::<F>();
    let biased = clamp(exponent + comptime![format.bias as i32], 0i32, comptime![2 * format.bias as i32 + 1]);
    make_power_of_two::<F, Single>(wrap_scalar::<u32>(biased as u32)).extract(0usize)
}

/// `x` 2^`exponent`, in two steps because the power may overflow although the result does not.
#[cube]
fn scale_by_exp2<F: Float>(x: F, exponent: i32) -> F {
    x * compute_exp2::<F>(exponent / 2) * compute_exp2::<F>(exponent - exponent / 2)
}

/// The integer e that brings a positive `x` 2⁻ᵉ within a factor of √2 of 1.
#[cube]
fn get_nearest_exponent<F: Float>(x: F) -> i32 {
    let format = get_float_format::<F>();
    let exponent_shift = select(x < F::new(1.0f32), 64i32, -1i32);
    let word = get_magnitude::<F, Single>(wrap_scalar::<F>(
        scale_by_exp2::<F>(x, exponent_shift) * F::new(core::f32::consts::SQRT_2),
    ));
    (word.extract(0usize) >> format.fraction) as i32 - comptime![format.bias as i32] - exponent_shift
}

/// ln m = 2 artanh((m − 1) / (m + 1)), for m within a factor of √2 of 1.
#[cube]
fn compute_log_near_one<F: Float>(m: F) -> F {
    let z = (m - F::new(1.0f32)) / (m + F::new(1.0f32));
    let mut series = F::new(0.0f32);
    for term in 0..12u32 {
        series = fma(series, z * z, F::new(2.0f32) / F::cast_from(23 - 2 * term));
    }
    series * z
}

/// ln `x`, for positive `x`.
#[cube]
pub fn compute_log<F: Float>(x: F) -> F {
    let exponent = get_nearest_exponent::<F>(x);
    fma(F::cast_from(exponent), get_ln_two::<F>(), compute_log_near_one::<F>(scale_by_exp2::<F>(x, -exponent)))
}

/// `x` to the power `p`, for positive `x`.
#[cube]
pub fn compute_power<F: Float>(x: F, p: F) -> F {
    let exponent = get_nearest_exponent::<F>(x);
    let e = F::cast_from(exponent);
    let remainder = p * compute_log_near_one::<F>(scale_by_exp2::<F>(x, -exponent));
    let integer_part = clamp(fma(p, e, remainder / get_ln_two::<F>()), F::new(-4096.0f32), F::new(4096.0f32));
    let integer_part = (integer_part + F::new(0.5f32)).floor();
    let y = clamp(fma(fma(p, e, -integer_part), get_ln_two::<F>(), remainder), F::new(-0.5f32), F::new(0.5f32));
    let mut series = F::new(1.0f32);
    for term in 0..15u32 {
        series = fma(series, y / F::cast_from(15 - term), F::new(1.0f32));
    }
    scale_by_exp2::<F>(series, i32::cast_from(integer_part))
}
