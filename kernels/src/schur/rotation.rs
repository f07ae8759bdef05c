//! Givens rotations, and the standard form of a 2 × 2 block.

use cubecl::prelude::*;

use super::{
    block::Block,
    scaling::{PowerOfTwoScale, apply_sign, get_safe_min, is_nonzero},
};
use crate::components::float_bits::{get_magnitude, prevent_reassociation, splat_constant};

#[derive(CubeType)]
pub struct Rotation<F: Float, N: Size> {
    cosine: Vector<F, N>,
    sine: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Rotation<F, N> {
    /// The rotation that maps (`x`, `y`) to the first axis. It is the identity if `y` is zero.
    pub fn from_vector(x: Vector<F, N>, y: Vector<F, N>) -> Rotation<F, N> {
        let one = splat_constant::<F, N>(1.0f32);
        let scale = PowerOfTwoScale::<F, N>::from_pair(x, y);
        let (x_scaled, y_scaled) = (x * scale.down, y * scale.down);
        let inverse = one / fma(x_scaled, x_scaled, y_scaled * y_scaled).sqrt();
        let (cosine, sine) = (x_scaled * inverse, y_scaled * inverse);
        // Renormalise, because square roots and quotients are inexact on some devices.
        let correction = fma(-sine, sine, fma(-cosine, cosine, one)) * splat_constant::<F, N>(0.5f32);
        let is_rotation = is_nonzero::<F, N>(y_scaled);
        Rotation::<F, N> {
            cosine: select_many(is_rotation, fma(cosine, correction, cosine), one),
            sine: select_many(is_rotation, fma(sine, correction, sine), splat_constant::<F, N>(0.0f32)),
        }
    }

    /// Rotates the entries at `first` and `first + stride`.
    pub fn apply(&self, entries: &mut [Vector<F, N>], first: usize, stride: usize) {
        let (x, y) = (entries[first], entries[first + stride]);
        entries[first] = fma(self.cosine, x, self.sine * y);
        entries[first + stride] = fma(self.cosine, y, -self.sine * x);
    }
}

/// A block in standard form (LAPACK's xLANV2), and its rotation. Either c = 0, or a = d and b c < 0.
#[derive(CubeType)]
pub struct StandardBlock<F: Float, N: Size> {
    pub block: Block<F, N>,
    pub rotation: Rotation<F, N>,
}

#[cube]
impl<F: Float, N: Size> StandardBlock<F, N> {
    /// Standardises the block that starts at index `corner`.
    pub fn from_block(h: &[Vector<F, N>], corner: usize, pitch: usize) -> StandardBlock<F, N> {
        let (zero, half) = (splat_constant::<F, N>(0.0f32), splat_constant::<F, N>(0.5f32));
        let threshold = get_safe_min::<F, N>() * get_safe_min::<F, N>();
        let (above, below) = (h[corner + 1], h[corner + pitch]);
        let mut a = h[corner];
        let mut d = h[corner + pitch + 1];
        let max_abs = get_magnitude::<F, N>(max((a - d).abs(), max(above.abs(), below.abs())));
        let scale = PowerOfTwoScale::<F, N>::from_magnitude(max_abs);
        let mut half_gap = (a - d) * scale.down * half;
        let (upper, lower) = (above * scale.down, below * scale.down);

        // A block with a negative discriminant gets equal diagonal entries.
        let may_be_complex = fma(half_gap, half_gap, upper * lower).less_than(&zero);
        let sum = upper + lower;
        let double_angle = Rotation::<F, N>::from_vector(sum.abs(), apply_sign::<F, N>(-(half_gap + half_gap), sum));
        let first = Rotation::<F, N>::from_vector(
            splat_constant::<F, N>(1.0f32) + double_angle.cosine,
            select_many(may_be_complex, double_angle.sine, zero),
        );
        let (cosine_squared, sine_squared) = (first.cosine * first.cosine, first.sine * first.sine);
        let cross = (half_gap + half_gap) * first.cosine * first.sine;
        let b = fma(upper, cosine_squared, -fma(lower, sine_squared, cross));
        let c = fma(lower, cosine_squared, -fma(upper, sine_squared, cross));
        let mean = (a + d) * half;
        a = select_many(may_be_complex, mean, a);
        d = select_many(may_be_complex, mean, d);
        half_gap = select_many(may_be_complex, zero, half_gap);

        // Any other block is made triangular, as is one whose eigenvalues are real after that rotation.
        let discriminant = fma(half_gap, half_gap, b * c);
        let is_complex = discriminant.less_than(&(-threshold));
        let is_split = discriminant.greater_equal(&(-threshold)).vec_and(c.abs().greater_than(&threshold));
        let top_offset = half_gap + apply_sign::<F, N>(max(discriminant, zero).sqrt(), half_gap);
        let second = Rotation::<F, N>::from_vector(top_offset, select_many(is_split, c, zero));
        let bottom_offset =
            select_many(discriminant.greater_than(&threshold), b * c / top_offset, top_offset - half_gap - half_gap);
        let block = Block::<F, N> {
            a: select_many(is_split, fma(top_offset, scale.up, d), a),
            b: select_many(is_nonzero::<F, N>(below), (b - select_many(is_split, c, zero)) * scale.up, above),
            c: select_many(is_complex, c * scale.up, zero),
            d: select_many(is_split, fma(-bottom_offset, scale.up, d), d),
        };
        let rotation = Rotation::<F, N> {
            cosine: fma(first.cosine, second.cosine, -first.sine * second.sine),
            sine: fma(first.sine, second.cosine, first.cosine * second.sine),
        };
        StandardBlock::<F, N> { block, rotation }
    }
}

/// The positive imaginary part of the eigenvalues of a standard block with these `b` and `c`.
#[cube]
pub fn compute_imaginary_part<F: Float, N: Size>(b: Vector<F, N>, c: Vector<F, N>) -> Vector<F, N> {
    let scale = PowerOfTwoScale::<F, N>::from_pair(b, c);
    (prevent_reassociation::<F, N>(b * scale.down) * prevent_reassociation::<F, N>(c * scale.down)).abs().sqrt()
        * scale.up
}
