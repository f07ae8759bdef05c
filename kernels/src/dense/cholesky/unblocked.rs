//! Unblocked left-looking Cholesky factorisation, by one unit in its own memory.

use cubecl::prelude::*;

use super::shift::is_breakdown;
use crate::components::float_bits::splat_constant;

/// Overwrites the lower triangle of `n` columns, `pitch` apart, with its factor. Returns which lanes broke down.
#[cube]
pub fn factor_in_place<F: Float, N: Size>(
    matrix: &mut [Vector<F, N>], n: usize, #[comptime] pitch: usize, #[comptime] unroll: bool,
) -> Vector<bool, N> {
    let one = splat_constant::<F, N>(1.0f32);
    let mut has_failed = Vector::<bool, N>::new(false);
    #[unroll(unroll)]
    for column in 0..n {
        let start = column * pitch;
        #[unroll(unroll)]
        for k in 0..column {
            let weight = -matrix[k * pitch + column];
            #[unroll(unroll)]
            for row in column..n {
                matrix[start + row] = fma(weight, matrix[k * pitch + row], matrix[start + row]);
            }
        }
        let pivot = matrix[start + column];
        has_failed = has_failed.or(is_breakdown(pivot));
        let root = select_many(has_failed, one, pivot).sqrt();
        let reciprocal = select_many(has_failed, splat_constant::<F, N>(0.0f32), one / root);
        #[unroll(unroll)]
        for row in column..n {
            matrix[start + row] *= reciprocal;
        }
        matrix[start + column] = root;
    }
    has_failed
}
