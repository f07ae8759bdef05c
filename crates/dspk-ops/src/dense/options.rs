use dspk_kernels::dense::matrix_function::{INVERSE_SQUARE_ROOT, KEEP_NULLS, ZERO_NULLS};

use super::{spectral::SpectralFunction, uncertainty::Uncertainty};

/// Selects one of the matrices W with W C Wᵀ = I.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    /// V Λ^-½ Vᵀ, which changes the channels least.
    #[default]
    Zca,
    /// Λ^-½ Vᵀ: one row for each principal component, largest first.
    Pca {
        /// The number of components, or `None` for all.
        rank: Option<usize>,
    },
    /// L⁻¹ for C = L Lᵀ, which is lower triangular. A singular matrix fails.
    Cholesky,
}

/// The treatment of a direction with no signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NullSpace {
    /// Its output is zero.
    #[default]
    Zero,
    /// It is scaled by (|λ| + ε)^-½ like any other, as most spike sorters do.
    Amplify,
}

/// Options of [`whitening_matrices`](super::whitening_matrices).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WhiteningOptions {
    /// The kind of whitening matrix.
    pub method: Method,
    /// Added to each eigenvalue, in the covariance's unit.
    pub epsilon: f64,
    /// The treatment of a direction with no signal.
    pub null_space: NullSpace,
    /// The threshold for a direction to have signal.
    pub uncertainty: Uncertainty,
}

impl WhiteningOptions {
    pub(super) fn to_spectral_function(self) -> SpectralFunction {
        let Self { epsilon, null_space, uncertainty, .. } = self;
        let null_policy = if null_space == NullSpace::Zero { ZERO_NULLS } else { KEEP_NULLS };
        SpectralFunction { code: INVERSE_SQUARE_ROOT, null_policy, epsilon, exponent: 0.0, uncertainty }
    }
}
