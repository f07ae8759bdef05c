//! Selects the algorithm for a whitening matrix.

use dspk_core::{Buffer, Real, Result, checks::check_parameter};

use super::{
    newton_schulz::try_compute_zca,
    options::{Method, WhiteningOptions},
    results::Matrices,
    spectral::SpectralPlan,
    triangular::compute_inverse_factors,
};

/// The matrix W that makes y = W x white, for each covariance of an (n, n) or (batch, n, n) buffer.
/// Fails if any matrix does.
pub fn whitening_matrices<F: Real>(covariances: &Buffer<F>, options: &WhiteningOptions) -> Result<Matrices<F>> {
    whitening_matrices_each(covariances, options)?.into_checked()
}

/// As [`whitening_matrices`], but a failed matrix is not an error: check [`Matrices::statuses`].
pub fn whitening_matrices_each<F: Real>(covariances: &Buffer<F>, options: &WhiteningOptions) -> Result<Matrices<F>> {
    let make_plan =
        || SpectralPlan::new(covariances.device(), covariances.shape(), None, options.to_spectral_function());
    match options.method {
        Method::Zca => match try_compute_zca(covariances, options)? {
            Some(whitening) => Ok(whitening),
            None => make_plan()?.compute_function(covariances),
        },
        Method::Pca { rank } => make_plan()?.compute_leading_rows(covariances, rank),
        Method::Cholesky => {
            let expected = "0 for Cholesky whitening (use shrinkage instead)";
            check_parameter(options.epsilon == 0.0, "epsilon", options.epsilon, expected)?;
            compute_inverse_factors(covariances, options.uncertainty)
        }
    }
}
