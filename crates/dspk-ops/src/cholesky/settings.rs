//! The symmetry tolerances and the sequence of diagonal shifts.

use dspk_core::{Real, Result, checks::check_limit};
use dspk_kernels::dense::cholesky::{BOTH_TRIANGLES, CholeskyParamsLaunch, SHIFT_GROWTH_LOG2};

use crate::batch::{MAX_MATRIX_ORDER, get_batch_dimensions};

/// Each multiplies the shift by 4, and the first is within a factor of √n of a shift that cannot fail.
const ABSOLUTE_ATTEMPT_COUNT: u32 = 4;

/// A correlation matrix with an eigenvalue below minus this is not semidefinite.
const MAX_ROUNDING_SHIFT: f64 = 2e-3;

/// The default error of an entry aᵢⱼ, in units of ε √(aᵢᵢ aⱼⱼ).
pub(crate) const ENTRY_ERROR_EPSILONS: f64 = 16.0;

/// The caller's assumption about the spectrum, which selects the shifts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spectrum {
    Any,
    /// Negative eigenvalues can only be errors in the entries.
    Semidefinite,
    /// The factor is the result, so the matrix is neither shifted nor permuted.
    Definite,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CholeskySettings {
    pub matrix_count: usize,
    pub n: usize,
    pub is_ragged: bool,
    /// The kernels' code for the triangles that are read.
    pub triangle: u32,
    spectrum: Spectrum,
    /// √n ε.
    pub rounding_error: f64,
    /// The error of aᵢⱼ relative to √(aᵢᵢ aⱼⱼ).
    entry_error: f64,
}

impl CholeskySettings {
    /// An `entry_error` above the default widens the symmetry tolerance. It must be less than 1.
    pub fn new<F: Real>(shape: &[usize], spectrum: Spectrum, entry_error: Option<f64>) -> Result<Self> {
        let ((matrix_count, n), epsilon) = (get_batch_dimensions(shape)?, F::epsilon().into());
        check_limit("matrix order", n, MAX_MATRIX_ORDER)?;
        let rounding_error = (n.max(2) as f64).sqrt() * epsilon;
        let entry_error = (ENTRY_ERROR_EPSILONS * epsilon).max(entry_error.unwrap_or(0.0));
        Ok(Self { matrix_count, n, is_ragged: false, triangle: BOTH_TRIANGLES, spectrum, rounding_error, entry_error })
    }

    pub fn to_params(self) -> CholeskyParamsLaunch {
        let first_shift = 2.0 * self.rounding_error as f32;
        let count_attempts = |shift: f64| 1 + (shift / f64::from(first_shift)).log2() as u32 / SHIFT_GROWTH_LOG2;
        let relative_attempt_count = match self.spectrum {
            // Up to 4 n ε, which keeps the residual within its bound.
            Spectrum::Any => count_attempts(4.0 * self.rounding_error * (self.n as f64).sqrt()),
            Spectrum::Semidefinite => count_attempts(MAX_ROUNDING_SHIFT),
            Spectrum::Definite => 0,
        };
        let absolute_attempt_count = if self.spectrum == Spectrum::Any { ABSOLUTE_ATTEMPT_COUNT } else { 0 };
        CholeskyParamsLaunch {
            matrix_count: self.matrix_count as u32,
            n: self.n as u32,
            is_ragged: self.is_ragged.into(),
            triangle: self.triangle,
            is_pivoted: (self.spectrum != Spectrum::Definite).into(),
            relative_attempt_count,
            last_attempt: relative_attempt_count + absolute_attempt_count,
            first_shift,
            max_asymmetry: 32.0 * self.rounding_error as f32,
            // A product such as W C W multiplies rounding errors by κ(C), so half of the digits may differ.
            max_scaled_asymmetry: self.entry_error.sqrt() as f32,
        }
    }
}
