use dspk_core::{Buffer, Real, Result};
use dspk_kernels::dense::matrix_function::{
    INVERSE_SQUARE_ROOT, KEEP_NULLS, LOGARITHM, POWER, RECIPROCAL, REJECT_NULLS, SQUARE_ROOT, ZERO_NULLS,
};

use super::{
    results::Matrices,
    spectral::{SpectralFunction, SpectralPlan},
    uncertainty::Uncertainty,
};

/// f(A) = V f(Λ) Vᵀ, for a positive semidefinite A.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatrixFunction {
    /// The semidefinite square root.
    SquareRoot,
    /// A^-½. A singular matrix fails; whiten it instead to have its null space zeroed.
    InverseSquareRoot,
    /// The natural logarithm. A singular matrix fails.
    Logarithm,
    /// A to a real power. A singular matrix fails if that is negative.
    Power(f64),
    /// The inverse on the directions that have signal, and zero on the rest.
    PseudoInverse,
}

/// Applies `function` to an (n, n) or (batch, n, n) buffer, and fails if any matrix does.
pub fn matrix_function<F: Real>(
    matrices: &Buffer<F>, function: MatrixFunction, uncertainty: Uncertainty,
) -> Result<Matrices<F>> {
    matrix_function_each(matrices, function, uncertainty)?.into_checked()
}

/// As [`matrix_function`], but a failed matrix is not an error: check [`Matrices::statuses`].
pub fn matrix_function_each<F: Real>(
    matrices: &Buffer<F>, function: MatrixFunction, uncertainty: Uncertainty,
) -> Result<Matrices<F>> {
    let (code, null_policy, exponent) = match function {
        MatrixFunction::SquareRoot => (SQUARE_ROOT, ZERO_NULLS, 0.0),
        MatrixFunction::InverseSquareRoot => (INVERSE_SQUARE_ROOT, REJECT_NULLS, 0.0),
        MatrixFunction::Logarithm => (LOGARITHM, REJECT_NULLS, 0.0),
        MatrixFunction::PseudoInverse => (RECIPROCAL, ZERO_NULLS, 0.0),
        MatrixFunction::Power(0.0) => (POWER, KEEP_NULLS, 0.0),
        MatrixFunction::Power(power) if power < 0.0 => (POWER, REJECT_NULLS, power),
        MatrixFunction::Power(power) => (POWER, ZERO_NULLS, power),
    };
    let function = SpectralFunction { code, null_policy, epsilon: 0.0, exponent, uncertainty };
    SpectralPlan::new(matrices.device(), matrices.shape(), None, function)?.compute_function(matrices)
}
