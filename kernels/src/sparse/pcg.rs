//! The scalar and vector updates of preconditioned conjugate gradients (PCG), for a batch of systems.
//!
//! An unfused iteration is q = A p, [`update_residual()`], y = L⁻¹ r, [`sum_squares()`], z = L⁻ᵀ y and
//! [`update_search_direction()`]. ρ = rᵀ z is computed as yᵀ y, which cannot be negative.

use cubecl::prelude::*;

use super::partition::{Partition, ReductionGroup, VectorLayout};
use crate::components::{compensated_sum::CompensatedSum, float_bits::is_finite_scalar};

/// Floats per system in `states`. No launch reads a field in one cube and writes it in another.
pub const STATE_LEN: usize = 9;
/// [`RUNNING`], [`CONVERGED`], [`INDEFINITE`] or [`OVERFLOWED`].
pub const STATUS: usize = 0;
pub const ITERATION_COUNT: usize = 1;
/// The squared norm of the residual times [`MATRIX_SCALE`], and the value at which the iteration stops.
pub const NORM_SQUARED: usize = 2;
pub const TARGET_NORM_SQUARED: usize = 3;
pub const MATRIX_SCALE: usize = 4;
/// The step length α. It is 0 for a system that is not running, and −1 if pᵀ A p ≤ 0.
pub const ALPHA: usize = 5;
/// β, in the fused iteration. It is 0 for a system that is not running.
pub(super) const BETA: usize = 6;
/// ρ. The unfused iteration double-buffers it, at `RHO + rho_index`.
pub(super) const RHO: usize = 7;

pub const RUNNING: f32 = 0.0;
pub const CONVERGED: f32 = 1.0;
/// pᵀ A p ≤ 0.
pub const INDEFINITE: f32 = 2.0;
pub const OVERFLOWED: f32 = 3.0;

/// The next [`ALPHA`], for `curvature` = pᵀ A p.
#[cube]
pub(super) fn compute_step_length<F: Float>(rho: F, curvature: F, is_running: bool) -> F {
    select(is_running, select(curvature <= F::new(0.0f32), F::new(-1.0f32), rho / curvature), F::new(0.0f32))
}

/// Counts an iteration in the state at `state_offset`, and updates its status from the residual's `norm_squared`.
#[cube]
pub(super) fn record_iteration<F: Float>(states: &mut [F], state_offset: usize, norm_squared: F) {
    let alpha = states[state_offset + ALPHA];
    if states[state_offset + STATUS] == F::new(RUNNING) {
        states[state_offset + ITERATION_COUNT] += F::new(1.0f32);
        states[state_offset + NORM_SQUARED] = norm_squared;
        if !(is_finite_scalar::<F>(alpha) && is_finite_scalar::<F>(norm_squared)) || alpha == F::new(0.0f32) {
            states[state_offset + STATUS] = F::new(OVERFLOWED);
        } else if alpha < F::new(0.0f32) {
            states[state_offset + STATUS] = F::new(INDEFINITE);
        } else if norm_squared <= states[state_offset + TARGET_NORM_SQUARED] {
            states[state_offset + STATUS] = F::new(CONVERGED);
        }
    }
}

/// α = ρ / pᵀ q and r −= α q, for q = `product`. The partial sums of the squares of r go to `squares`.
#[cube(launch, launch_unchecked)]
pub fn update_residual<F: Float>(
    residual: &mut [F], product: &[F], curvatures: &[F], squares: &mut [F], states: &mut [F], rho_index: usize,
    layout: &VectorLayout, #[comptime] group: ReductionGroup, #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let state_offset = partition.system * STATE_LEN;
        let curvature = partition.reduce_sum::<F>(curvatures, 0usize, group);
        let rho = states[state_offset + RHO + rho_index];
        let alpha = compute_step_length::<F>(rho, curvature, states[state_offset + STATUS] == F::new(RUNNING));
        let matrix_scale = states[state_offset + MATRIX_SCALE];
        if partition.is_leader {
            states[state_offset + ALPHA] = alpha;
        }
        let mut sum = CompensatedSum::<F>::new(F::new(0.0f32));
        if alpha > F::new(0.0f32) {
            for index in range_stepped(partition.get_first_element(), partition.get_end_element(), group.unit_count) {
                let r_i = fma(-alpha, product[index], residual[index]);
                residual[index] = r_i;
                sum.add_product(r_i * matrix_scale, r_i * matrix_scale);
            }
        }
        partition.write_partial_sum::<F>(squares, 0usize, sum.get_total(), group);
    }
}

/// Writes the partial sums of the squares of `vector` to `squares`.
#[cube(launch, launch_unchecked)]
pub fn sum_squares<F: Float>(
    vector: &[F], squares: &mut [F], layout: &VectorLayout, #[comptime] group: ReductionGroup,
    #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let mut sum = CompensatedSum::<F>::new(F::new(0.0f32));
        for index in range_stepped(partition.get_first_element(), partition.get_end_element(), group.unit_count) {
            sum.add_product(vector[index], vector[index]);
        }
        partition.write_partial_sum::<F>(squares, 0usize, sum.get_total(), group);
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct DirectionInputs<F: Float> {
    /// z = L⁻ᵀ L⁻¹ r.
    pub preconditioned: Box<[F]>,
    /// The partial sums of the new ρ, and of the squares of r.
    pub rhos: Box<[F]>,
    pub squares: Box<[F]>,
    /// The index of the previous ρ in each state.
    pub rho_index: usize,
    /// 1 to start the iteration with p = z and a correction of 0.
    pub is_initial: u32,
}

/// `correction` += α p and p = z + β p, for p = `direction` and β = ρ / the previous ρ.
#[cube(launch, launch_unchecked)]
pub fn update_search_direction<F: Float>(
    inputs: &DirectionInputs<F>, correction: &mut [F], direction: &mut [F], states: &mut [F], layout: &VectorLayout,
    #[comptime] group: ReductionGroup, #[define(F)] _float: ElemType,
) {
    let partition = Partition::from_position(layout, group);
    if partition.is_valid {
        let rho = partition.reduce_sum::<F>(&inputs.rhos, 0usize, group);
        let state_offset = partition.system * STATE_LEN;
        let alpha = states[state_offset + ALPHA];
        let first_element = partition.get_first_element();
        if inputs.is_initial != 0 {
            for index in range_stepped(first_element, partition.get_end_element(), group.unit_count) {
                correction[index] = F::new(0.0f32);
                direction[index] = inputs.preconditioned[index];
            }
        } else if alpha > F::new(0.0f32) {
            let beta = rho / states[state_offset + RHO + inputs.rho_index];
            for index in range_stepped(first_element, partition.get_end_element(), group.unit_count) {
                let p_i = direction[index];
                correction[index] = fma(alpha, p_i, correction[index]);
                direction[index] = fma(beta, p_i, inputs.preconditioned[index]);
            }
        }
        if partition.begin == 0 && inputs.is_initial == 0 {
            let norm_squared = partition.reduce_sum::<F>(&inputs.squares, 0usize, group);
            if partition.is_leader {
                record_iteration::<F>(states, state_offset, norm_squared);
            }
        }
        if partition.is_leader {
            states[state_offset + RHO + 1 - inputs.rho_index] = rho;
        }
    }
}
