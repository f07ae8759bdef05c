//! The stopping criteria of the solver.

use dspk_core::{Error, Real, Result};

/// A backward error below this many ε is explained by the rounding of x.
const MAX_ROUNDING_ERROR: f64 = 8.0;

/// The stopping criteria of conjugate gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CgOptions {
    /// The target ‖b − A x‖ / ‖b‖. By default it is 1e-8 in f64 and 1e-5 in f32.
    pub tolerance: Option<f64>,
    /// A system that needs more iterations is an error.
    pub max_iterations: usize,
}

impl Default for CgOptions {
    fn default() -> Self {
        Self { tolerance: None, max_iterations: 20_000 }
    }
}

impl CgOptions {
    /// The tolerance that applies to `F`.
    pub fn get_tolerance<F: Real>(&self) -> f64 {
        self.tolerance.unwrap_or(if size_of::<F>() == 4 { 1e-5 } else { 1e-8 })
    }
}

/// Why the iteration on one system ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The true residual is within the tolerance.
    Converged,
    /// The true residual is above the tolerance, but the backward error is below 8 ε: x is limited by its float type.
    Stalled,
}

/// The result of the iteration on one system.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SolveReport {
    /// Whether the tolerance was met.
    pub outcome: Outcome,
    /// The total iteration count.
    pub iterations: usize,
    /// ‖b − A x‖ / ‖b‖, computed from x in twice the working precision.
    pub residual: f64,
    /// ‖b − A x‖ / ‖|b| + |A| |x|‖.
    pub backward_error: f64,
    /// The α with which the preconditioner was computed.
    pub relative_shift: f64,
}

/// The norm `value` / `scale`, which may be outside the range of a float.
#[derive(Clone, Copy, Debug)]
pub(super) struct ScaledNorm {
    pub scale: f64,
    pub value: f64,
}

impl ScaledNorm {
    fn divide_by(self, other: Self) -> f64 {
        if self.value == 0.0 { 0.0 } else { self.value / other.value * (other.scale / self.scale) }
    }
}

/// The norms of b − A x and of |b| + |A| |x|.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResidualNorms {
    pub residual: ScaledNorm,
    pub abs_sum: ScaledNorm,
}

impl ResidualNorms {
    pub fn is_finite(&self) -> bool {
        (self.residual.value + self.abs_sum.value).is_finite()
    }
}

impl SolveReport {
    /// Records the true residual `norms` of `system`. Returns the factor by which the next refinement step must reduce
    /// the residual, or `None` to stop.
    pub(super) fn check_convergence<F: Real>(
        &mut self, system: usize, rhs_norm: ScaledNorm, norms: ResidualNorms, options: &CgOptions,
    ) -> Result<Option<f64>> {
        let (tolerance, epsilon) = (options.get_tolerance::<F>(), F::epsilon().into());
        let previous_residual = std::mem::replace(&mut self.residual, norms.residual.divide_by(rhs_norm));
        self.backward_error = norms.residual.divide_by(norms.abs_sum);
        if self.residual <= tolerance {
            return Ok(None);
        }
        let is_first_step = self.iterations == 0;
        if self.iterations < options.max_iterations && (is_first_step || self.residual <= previous_residual / 2.0) {
            // Later steps target half the tolerance, so that a failure to halve the residual indicates stagnation.
            let reduction = tolerance / self.residual / if is_first_step { 1.0 } else { 2.0 };
            return Ok(Some(reduction.min(0.25).max(epsilon)));
        }
        // A singular matrix gives a very large x, whose backward error is small although its residual is not.
        if self.backward_error <= MAX_ROUNDING_ERROR * epsilon && self.residual < 0.5 {
            self.outcome = Outcome::Stalled;
            return Ok(None);
        }
        Err(self.to_error(system))
    }

    pub(super) fn to_error(self, system: usize) -> Error {
        Error::NotConverged { system, iterations: self.iterations, residual: self.residual }
    }
}
