//! The one-sided Jacobi rotation and its convergence test.
//!
//! Rotations omit their cosine: x ← x − t y and y ← y + t x, which halves the work and rounds once per entry. A
//! column's squared norm is therefore 1 + `deferred_scale` times the true one. Storing that without the 1 retains the
//! tiny angles of late sweeps, so that eigenvalues do not drift.

use cubecl::prelude::*;

use super::params::EigenParams;
use crate::components::float_bits::{
    compute_normaliser, compute_reciprocal, estimate_sqrt, from_high_word, get_high_word, prevent_reassociation,
    splat_constant,
};

/// The squared norm of a column as stored, and the scaling that has not been applied to it.
#[derive(CubeType)]
pub struct ColumnNorm<F: Float, N: Size> {
    pub squared: Vector<F, N>,
    pub deferred_scale: Vector<F, N>,
}

/// x ← x + `x_multiplier` y and y ← y + `y_multiplier` x, and the resulting norms.
#[derive(CubeType)]
pub struct Rotation<F: Float, N: Size> {
    pub x_multiplier: Vector<F, N>,
    pub y_multiplier: Vector<F, N>,
    pub x: ColumnNorm<F, N>,
    pub y: ColumnNorm<F, N>,
    /// A combination of [`NOT_ORTHOGONAL`] and [`LARGE_ROTATION`].
    pub convergence_flags: Vector<u32, N>,
}

/// The pair failed the convergence test |x·y| ≤ tolerance |x| |y|.
pub const NOT_ORTHOGONAL: u32 = 1;

/// The rotation can undo earlier ones. A sweep without such a rotation converges quadratically.
pub const LARGE_ROTATION: u32 = 2;

/// Whether the union of a sweep's `convergence_flags` requires another sweep.
#[cube]
pub fn needs_another_sweep<N: Size>(convergence_flags: Vector<u32, N>) -> Vector<bool, N> {
    convergence_flags.equal(&Vector::new(NOT_ORTHOGONAL | LARGE_ROTATION))
}

/// The cosine above which columns are not orthogonal. Unless `is_active`, it is so large that nothing is rotated.
#[cube]
pub fn get_threshold<F: Float, N: Size>(
    is_active: Vector<bool, N>, attempt: Vector<u32, N>, params: &EigenParams,
) -> Vector<F, N> {
    let is_shifted = attempt.greater_than(&Vector::new(params.cholesky.relative_attempt_count));
    let unshifted = Vector::<F, N>::cast_from(params.tolerance);
    let tolerance = select_many(is_shifted, Vector::cast_from(params.shifted_tolerance), unshifted);
    select_many(is_active, tolerance, splat_constant::<F, N>(1e30f32))
}

/// The rotation that orthogonalises two columns with inner product `dot`.
///
/// It is required from half of `threshold`, so that the cosines of an eigenvalue cluster do not stagnate at the test.
/// Below that it is applied only if its angle is small, which improves accuracy at no cost.
#[cube]
pub fn compute_rotation<F: Float, N: Size>(
    x: &ColumnNorm<F, N>, y: &ColumnNorm<F, N>, dot: Vector<F, N>, threshold: Vector<F, N>, params: &EigenParams,
) -> Rotation<F, N> {
    let one = splat_constant::<F, N>(1.0f32);
    let zero = splat_constant::<F, N>(0.0f32);
    let x_word = get_high_word(x.squared);
    let y_word = get_high_word(y.squared);
    // The mean of the bits is |x| |y| to within 7%, and cannot overflow or underflow.
    let norm_product = from_high_word::<F, N>((x_word + y_word) >> Vector::new(1u32));
    let limit = threshold * norm_product;
    let is_not_orthogonal = dot.abs().greater_than(&limit);
    let is_required = (dot + dot).abs().greater_than(&limit);
    // Relative to the smaller norm, so that the tiny components of graded eigenvectors are accurate.
    let min_norm = min(x.squared, y.squared) * splat_constant::<F, N>(0.001953125f32);
    let is_significant = dot.abs().greater_than(&(threshold * min_norm));

    let normaliser = compute_normaliser::<F, N>(max(x_word, y_word));
    let x_weight = one + x.deferred_scale;
    let y_weight = one + y.deferred_scale;
    let gap = fma(y.squared * normaliser, x_weight, -(x.squared * normaliser * y_weight));
    let twice_dot = (dot + dot) * normaliser;
    let weights = x_weight * y_weight;
    let coupling = twice_dot * weights * twice_dot;
    // One step of the continued fraction for the tangent. Its error vanishes with the angle, and the rotation is
    // orthogonal for any angle.
    let estimate = gap.abs() + estimate_sqrt::<F, N>(fma(gap, gap, coupling));
    let denominator = fma(gap.abs() + gap.abs(), estimate, coupling);
    let ratio =
        select_many(gap.less_than(&zero), -twice_dot, twice_dot) * estimate * compute_reciprocal::<F, N>(denominator);
    let small = Vector::<F, N>::cast_from(params.small_rotation);
    let is_small_angle = (ratio * ratio * weights).less_equal(&(small * small));
    let ratio = select_many(is_required.or(is_significant.vec_and(is_small_angle)), ratio, zero);

    let negated_multiplier = ratio * x_weight;
    let y_multiplier = ratio * y_weight;
    let tangent_squared = negated_multiplier * y_multiplier;
    let is_small = is_small_angle.vec_and(dot.abs().less_equal(&(small * norm_product)));
    let no_flags = Vector::new(0u32);
    Rotation::<F, N> {
        x_multiplier: -negated_multiplier,
        y_multiplier,
        x: update_norm(fma(-negated_multiplier, dot, x.squared), x.deferred_scale, x_weight, tangent_squared),
        y: update_norm(fma(y_multiplier, dot, y.squared), y.deferred_scale, y_weight, tangent_squared),
        convergence_flags: select_many(is_not_orthogonal, Vector::new(NOT_ORTHOGONAL), no_flags)
            | select_many(is_required.vec_and(!is_small), Vector::new(LARGE_ROTATION), no_flags),
    }
}

#[cube]
fn update_norm<F: Float, N: Size>(
    squared: Vector<F, N>, deferred_scale: Vector<F, N>, weight: Vector<F, N>, tangent_squared: Vector<F, N>,
) -> ColumnNorm<F, N> {
    ColumnNorm::<F, N> {
        // Cancellation can make the updated norm negative. Every sweep recomputes it.
        squared: fma(squared, tangent_squared, squared).abs(),
        deferred_scale: fma(weight, tangent_squared, deferred_scale),
    }
}

/// The factor that applies a column's deferred scale, and the deferred scale that its rounding leaves.
#[derive(CubeType)]
pub struct Rescaling<F: Float, N: Size> {
    pub factor: Vector<F, N>,
    pub deferred_scale: Vector<F, N>,
}

/// A small `deferred_scale` stays deferred, because a factor so near 1 would round every entry in the same direction.
#[cube]
pub fn compute_rescale_factor<F: Float, N: Size>(deferred_scale: Vector<F, N>) -> Rescaling<F, N> {
    let one = splat_constant::<F, N>(1.0f32);
    let is_large = deferred_scale.greater_than(&splat_constant::<F, N>(0.004f32));
    let factor = select_many(is_large, one / (one + deferred_scale).sqrt(), one);
    let square = prevent_reassociation::<F, N>(factor * factor);
    Rescaling::<F, N> {
        factor,
        deferred_scale: fma(square, deferred_scale, square - one) + fma(factor, factor, -square),
    }
}
