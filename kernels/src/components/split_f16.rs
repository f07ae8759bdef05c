//! f32 products on tensor cores, which multiply f16.
//!
//! Each factor is scaled into f16's range by a power of two, and split into its first 11 bits and
//! the next 11. Three f16 products then replace one f32 product. Tensor cores truncate their sums, so only 32
//! terms are added there at a time.
//!
//! A plane is 8 groups of 4 units. Unit `member` supplies the same eight terms in every group, as two halves of four.

use cubecl::prelude::*;
use half::f16;

/// The units of a plane.
pub const PLANE_SIZE: usize = 32;

/// Terms that are summed at a time.
pub const MMA_DEPTH: usize = 32;

/// Indices of the left operand that a plane takes at a time, four from each group. It takes 8 of the right.
pub const MMA_WIDTH: usize = 32;

/// The largest factors are scaled to this power of two, or up to twice it.
pub const TARGET_EXPONENT: u32 = 14;

/// Factors with a lower biased exponent are scaled as if they had this one, so that the scale is finite.
pub const MIN_EXPONENT: u32 = 28;

pub type Quad = Vector<f32, Const<4>>;

/// One part of each of eight factors, as pairs of f16.
pub type F16Fragment = Vector<u32, Const<4>>;

type Pair = Vector<f16, Const<2>>;

/// The scale for factors whose largest biased exponent is `exponent`.
#[cube]
pub fn get_f16_scale(exponent: u32) -> f32 {
    f32::reinterpret((254 + TARGET_EXPONENT - max(exponent, MIN_EXPONENT)) << 23)
}

/// The reciprocal of [`get_f16_scale()`].
#[cube]
pub fn get_f16_inverse_scale(exponent: u32) -> f32 {
    f32::reinterpret((max(exponent, MIN_EXPONENT) - TARGET_EXPONENT) << 23)
}

/// The leading and the trailing parts of eight scaled factors. The trailing ones are multiplied by `residual_scale`.
#[cube]
pub fn split_to_f16(first_four: Quad, last_four: Quad, #[comptime] residual_scale: u32) -> (F16Fragment, F16Fragment) {
    let mut leading = Vector::<u32, Const<4>>::new(0u32);
    let mut trailing = Vector::<u32, Const<4>>::new(0u32);
    #[unroll]
    for index in 0..4usize {
        let terms = if comptime![index < 2] { first_four } else { last_four };
        let mut pair = Vector::<f32, Const<2>>::new(terms.extract(comptime![index % 2 * 2]));
        pair.insert(1usize, terms.extract(comptime![index % 2 * 2 + 1]));
        let rounded = Vector::<f16, Const<2>>::cast_from(pair);
        let residual = (pair - Vector::<f32, Const<2>>::cast_from(rounded))
            * Vector::new(comptime![residual_scale as f32].runtime());
        leading.insert(index, u32::reinterpret(rounded));
        trailing.insert(index, u32::reinterpret(Vector::<f16, Const<2>>::cast_from(residual)));
    }
    (leading, trailing)
}

/// The pairs at these `indices` among the eight of `first` and `second`.
#[cube]
pub fn select_pairs(first: F16Fragment, second: F16Fragment, #[comptime] indices: [usize; 4]) -> F16Fragment {
    let mut parts = first;
    #[unroll]
    for index in 0..4usize {
        let source = if comptime![indices[index] < 4] { first } else { second };
        parts.insert(index, source.extract(comptime![indices[index] % 4]));
    }
    parts
}

/// Sums of [`MMA_DEPTH`] products. `leading` and `trailing` are of this group's index of the right operand,
/// split with this `residual_scale`. `left` is of its four of the left operand, split with a scale of 1, in the order (pairs
/// of indices, halves, parts). The two indices alternate within each of its entries. Entry e of the
/// result is for those four, and the right index of group `2 * member + e`.
#[cube]
pub fn multiply_fragments(
    left: &Array<F16Fragment>, leading: F16Fragment, trailing: F16Fragment, #[comptime] residual_scale: u32,
) -> Array<Quad> {
    let mut sums = make_zero_quads(2usize);
    #[unroll]
    for pair in 0..2usize {
        let mut tile = Array::<Vector<f32, Const<2>>>::new(2usize);
        tile[0] = Vector::new(0.0f32);
        tile[1] = Vector::new(0.0f32);
        // The small products come first, before the sum is large enough to truncate them.
        #[unroll]
        for half in 0..2usize {
            accumulate_half(&mut tile, left[4 * pair + 2 * half + 1], leading, half, 1u32);
            accumulate_half(&mut tile, left[4 * pair + 2 * half], trailing, half, residual_scale);
        }
        #[unroll]
        for half in 0..2usize {
            accumulate_half(&mut tile, left[4 * pair + 2 * half], leading, half, 1u32);
        }
        #[unroll]
        for i in 0..4usize {
            let mut sum = sums[i % 2];
            sum.insert(comptime![2 * pair + i / 2], tile[i / 2].extract(comptime![i % 2]));
            sums[i % 2] = sum;
        }
    }
    sums
}

/// Adds one `half` of the terms, for two indices of the left operand. It is divided by `residual_scale`.
#[cube]
fn accumulate_half(
    sums: &mut Array<Vector<f32, Const<2>>>, left: F16Fragment, right: F16Fragment, #[comptime] half: usize,
    #[comptime] residual_scale: u32,
) {
    let mma = cmma::MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
    let mut a = Array::<Pair>::new(4usize);
    let mut b = Array::<Pair>::new(2usize);
    #[unroll]
    for i in 0..4usize {
        a[i] = Vector::<f16, Const<2>>::reinterpret(left.extract(i));
        if comptime![residual_scale > 1] {
            a[i] *= Vector::new(f16::new(comptime![1.0 / residual_scale as f32]));
        }
        b[i % 2] = Vector::<f16, Const<2>>::reinterpret(right.extract(comptime![2 * half + i % 2]));
    }
    mma.execute_inplace(&a, &b, sums);
}

#[cube]
pub fn make_zero_quads(#[comptime] count: usize) -> Array<Quad> {
    let mut quads = Array::<Quad>::new(count);
    #[unroll]
    for quad in 0..count {
        quads[quad] = Vector::new(0.0f32);
    }
    quads
}

/// This plane's index in its cube. The broadcast marks it as uniform, which removes a divergence check from every
/// later shuffle.
#[cube]
pub fn get_plane_index() -> usize {
    plane_broadcast(UNIT_POS / PLANE_SIZE as u32, 0u32) as usize
}
