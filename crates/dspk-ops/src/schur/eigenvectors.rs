use dspk_core::{Buffer, LaunchGeometry, Real, Result};
use dspk_kernels::schur::eigenvectors::{normalise_columns, solve_eigenvectors};

use super::{
    plan::{SchurOptions, SchurPlan},
    results::{Eigenvalues, Schur},
    schedule::Output,
};
use crate::{dense::gemm::Gemm, launch::launch};

/// Eigenvalues and right eigenvectors on the device. Those of a matrix that failed are NaN.
#[derive(Debug)]
pub struct Eigenpairs<F> {
    /// The eigenvalues, and the status of each matrix. The first of a complex pair has the positive imaginary part.
    pub eigenvalues: Eigenvalues<F>,
    /// Shape (batch, n, n, 2) or (n, n, 2), normalised as by [`Schur::eigenvectors`].
    pub eigenvectors: Buffer<F>,
}

/// The eigenvalues and right eigenvectors of an (n, n) or (batch, n, n) buffer. It fails if any matrix does.
///
/// Each matrix is balanced first, so its rows and columns may be in very different units.
pub fn eigenpairs<F: Real>(matrices: &Buffer<F>, options: &SchurOptions) -> Result<Eigenpairs<F>> {
    let pairs = eigenpairs_each(matrices, options)?;
    pairs.eigenvalues.check()?;
    Ok(pairs)
}

/// As [`eigenpairs`], but failures of single matrices are reported only in [`Eigenvalues::statuses`].
pub fn eigenpairs_each<F: Real>(matrices: &Buffer<F>, options: &SchurOptions) -> Result<Eigenpairs<F>> {
    let plan = SchurPlan::with_output(matrices.device(), matrices.shape(), options, Output::BalancedForm)?;
    let form = plan.run_once(matrices)?;
    Ok(Eigenpairs { eigenvectors: form.eigenvectors()?, eigenvalues: form.into_eigenvalues() })
}

impl<F: Real> Schur<F> {
    /// The right eigenvectors of the decomposed matrices, of shape (batch, n, n, 2) or (n, n, 2).
    ///
    /// Column j belongs to eigenvalue j. It has length 1, and its largest component is real and
    /// positive. A defective matrix gives columns that are nearly parallel.
    ///
    /// These are the eigenvectors of Z T Zᵀ. For those of a matrix that needs balancing, use [`eigenpairs`].
    pub fn eigenvectors(&self) -> Result<Buffer<F>> {
        let (batch_size, n) = self.check_dimensions()?;
        let device = self.t.device();
        let vectors = Buffer::empty(device, &[self.t.shape(), &[2]].concat())?;
        if vectors.is_empty() {
            return Ok(vectors);
        }
        device.check_loop_iterations(3 * n * (n + 16) / 2)?;
        let t_vectors = Buffer::<F>::empty(device, &[batch_size, n, 2 * n])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), batch_size * n);
        let mapping = geometry.mapping;
        // In bounds: `t` and `t_vectors` have `batch_size` matrices of order n, which bounds the blocks read from T.
        let (t, x) = (self.t.as_arg(), t_vectors.as_arg());
        launch!(device, geometry, solve_eigenvectors(t, x, batch_size, n, mapping, F::elem_type()));
        Gemm::from_matrices(&self.z, &t_vectors).launch(&vectors)?;
        // In bounds: `vectors` has `batch_size` complex matrices of order n.
        launch!(device, geometry, normalise_columns(vectors.as_arg(), batch_size, n, mapping, F::elem_type()));
        vectors.check()?;
        Ok(vectors)
    }
}
