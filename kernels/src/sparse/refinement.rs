//! Iterative refinement around PCG.
//!
//! Each refinement step solves for a correction, with the residual scaled to about √s for a matrix of scale s.
//! The dot products of PCG are then near 1, independently of the problem's units.

use cubecl::prelude::*;

use super::partition::{Partition, ReductionGroup, VectorLayout};
use crate::components::{
    compensated_sum::CompensatedSum,
    float_bits::{compute_normaliser, get_float_format},
    indexing::{Single, wrap_scalar},
};

/// Floats per system in `norms`: for [`RESIDUAL`] and then [`ABS_SUM`], a power of two and the squared norm of the
/// vector times that power.
pub const NORMS_LEN: usize = 4;

/// The quantity of the partial results of b − A x.
pub const RESIDUAL: usize = 0;
/// The quantity of the partial results of |b| + |A| |x|.
pub const ABS_SUM: usize = 1;

/// The power of two that scales the system's maximum of `quantity` to about 1.
#[cube]
fn compute_scale<F: Float>(
    partition: &Partition, maxima: &[u32], quantity: usize, #[comptime] group: ReductionGroup,
) -> F {
    let format = get_float_format::<F>();
    let max_abs =
        min(partition.reduce_max(maxima, quantity, group), comptime![(2 * format.bias - 1) << format.fraction]);
    compute_normaliser::<F, Single>(wrap_scalar::<u32>(max_abs)).extract(0usize)
}

/// Normalises `residual` and `abs_sums`, and writes their scales to `norms` and their partial sums of squares to
/// `squares`. It stores the normalised `residual` divided by `matrix_scales`, which are about 1 / √s.
#[cube(launch, launch_unchecked)]
pub fn scale_residual<F: Float>(
    residual: &mut [F], abs_sums: &[F], maxima: &[u32], matrix_scales: &[F], squares: &mut [F], norms: &mut [F],
    layout: &VectorLayout, #[comptime] group: ReductionGroup, #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let residual_scale = compute_scale::<F>(&partition, maxima, RESIDUAL, group);
        let abs_sum_scale = compute_scale::<F>(&partition, maxima, ABS_SUM, group);
        let root = F::new(1.0f32) / matrix_scales[partition.matrix];
        let mut residual_squares = CompensatedSum::<F>::new(F::new(0.0f32));
        let mut abs_sum_squares = CompensatedSum::<F>::new(F::new(0.0f32));
        for index in range_stepped(partition.get_first_element(), partition.get_end_element(), group.unit_count) {
            let r_i = residual[index] * residual_scale;
            let s_i = abs_sums[index] * abs_sum_scale;
            residual_squares.add_product(r_i, r_i);
            abs_sum_squares.add_product(s_i, s_i);
            residual[index] = r_i * root;
        }
        partition.write_partial_sum::<F>(squares, RESIDUAL, residual_squares.get_total(), group);
        partition.write_partial_sum::<F>(squares, ABS_SUM, abs_sum_squares.get_total(), group);
        if partition.is_leader {
            norms[partition.system * NORMS_LEN] = residual_scale;
            norms[partition.system * NORMS_LEN + 2] = abs_sum_scale;
        }
    }
}

/// Reduces the partial sums in `squares` to the squared norms in `norms`.
#[cube(launch, launch_unchecked)]
pub fn reduce_norms<F: Float>(
    squares: &[F], norms: &mut [F], layout: &VectorLayout, #[comptime] group: ReductionGroup,
    #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let residual_norm_squared = partition.reduce_sum::<F>(squares, RESIDUAL, group);
        let abs_sum_norm_squared = partition.reduce_sum::<F>(squares, ABS_SUM, group);
        if partition.is_leader {
            norms[partition.system * NORMS_LEN + 1] = residual_norm_squared;
            norms[partition.system * NORMS_LEN + 3] = abs_sum_norm_squared;
        }
    }
}

/// `x` += weight × `correction`, for each system. A correction with a weight of 0 is not read.
#[cube(launch, launch_unchecked)]
pub fn add_correction<F: Float>(
    x: &mut [F], correction: &[F], weights: &[F], layout: &VectorLayout, #[comptime] group: ReductionGroup,
    #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let weight = weights[partition.system];
        if weight != F::new(0.0f32) {
            for index in range_stepped(partition.get_first_element(), partition.get_end_element(), group.unit_count) {
                x[index] = fma(weight, correction[index], x[index]);
            }
        }
    }
}
