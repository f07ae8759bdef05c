//! The symmetric eigenproblem A = V Λ Vᵀ, for one matrix or a batch.
//!
//! A is factored as G Gᵀ, after a shift if it is not positive definite, and one-sided Jacobi
//! rotations make the columns of G orthogonal. For positive definite A = D B D, with D diagonal,
//! every eigenvalue then has a small *relative* error whenever B is well conditioned.
//!
//! In each eigenvector, the first component within 0.1% of the largest in magnitude is positive.

mod blocked;
mod options;
mod plan;
mod results;
mod schedule;
mod settings;

use dspk_core::{Buffer, Device, Error, Real, Result};
pub use options::{Compute, EigenOptions, Order, Triangle};
pub use plan::EigenPlan;
pub(crate) use results::EigenBuffers;
pub use results::{Eigen, HostEigen};
pub(crate) use schedule::BlockSchedule;
pub use schedule::Tier;

pub use crate::batch::MAX_MATRIX_ORDER;

/// Decomposes one (n, n) matrix.
pub fn symmetric_eigen<F: Real>(matrix: &Buffer<F>, options: &EigenOptions) -> Result<Eigen<F>> {
    match matrix.shape() {
        [_, _] => symmetric_eigen_batched(matrix, options),
        shape => Err(Error::new_shape_mismatch("one matrix", "(n, n)", shape)),
    }
}

/// Decomposes a (batch, n, n) buffer, and fails if any matrix does.
pub fn symmetric_eigen_batched<F: Real>(matrices: &Buffer<F>, options: &EigenOptions) -> Result<Eigen<F>> {
    let eigen = symmetric_eigen_each(matrices, options)?;
    eigen.check()?;
    Ok(eigen)
}

/// Decomposes a (batch, n, n) buffer. A failed matrix is not an error: check [`Eigen::statuses`].
pub fn symmetric_eigen_each<F: Real>(matrices: &Buffer<F>, options: &EigenOptions) -> Result<Eigen<F>> {
    let mut plan = EigenPlan::new(matrices.device(), matrices.shape(), options)?;
    plan.run(matrices)?;
    Ok(plan.into_result())
}

/// Decomposes matrices of different sizes, and fails if any does.
///
/// Matrix `i` is the leading `sizes[i]` × `sizes[i]` block of its n × n storage. Its results are also in the leading
/// block, and the rest is zero.
pub fn symmetric_eigen_ragged<F: Real>(
    matrices: &Buffer<F>, sizes: &[usize], options: &EigenOptions,
) -> Result<Eigen<F>> {
    let mut plan = EigenPlan::new(matrices.device(), matrices.shape(), options)?.with_sizes(sizes)?;
    plan.run(matrices)?.check()?;
    Ok(plan.into_result())
}

/// Uploads and decomposes one row-major n × n matrix, and downloads the result.
pub fn symmetric_eigen_host<F: Real>(
    device: &Device, matrix: &[F], n: usize, options: &EigenOptions,
) -> Result<HostEigen<F>> {
    let eigen = symmetric_eigen(&device.upload(matrix, &[n, n])?, options)?;
    let vectors = eigen.vectors.map(|vectors| vectors.to_vec()).transpose()?;
    Ok(HostEigen { values: eigen.values.to_vec()?, vectors: vectors.unwrap_or_default() })
}
