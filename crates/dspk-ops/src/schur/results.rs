use dspk_core::{
    Buffer, Error, Real, Result, Status,
    checks::{check_length, check_limit, check_shape},
};
use dspk_kernels::schur::{Float, finish::SchurOutputsLaunch};

use super::schedule::{Schedule, SweepMethod, Tier};
use crate::batch::{check_reports, decode_status, get_batch_dimensions};

/// The maximum number of rows of a matrix.
pub const MAX_MATRIX_ORDER: usize = 4096;

/// Schur forms on the device, and the status of each matrix. The results of a matrix that failed are NaN.
#[derive(Debug)]
pub struct Schur<F> {
    /// Quasi-triangular, in the shape of the input.
    pub t: Buffer<F>,
    /// Orthogonal, in the shape of the input.
    pub z: Buffer<F>,
    /// Shape (batch, n, 2) or (n, 2), in the order of T's diagonal. The first of a complex pair has the
    /// positive imaginary part.
    pub eigenvalues: Buffer<F>,
    pub(super) reports: Vec<u32>,
    pub(super) schedule: Schedule,
}

impl<F: Real> Schur<F> {
    /// The status of each matrix.
    pub fn statuses(&self) -> Vec<Status> {
        self.reports.iter().copied().map(decode_status).collect()
    }

    /// An error naming the first matrix that failed, if any did.
    pub fn check(&self) -> Result<()> {
        check_reports(&self.reports)
    }

    /// The schedule that ran.
    pub fn tier(&self) -> Tier {
        self.schedule.get_tier()
    }

    #[doc(hidden)]
    pub fn get_sweep_method(&self) -> SweepMethod {
        self.schedule.get_sweep_method()
    }

    /// The batch size and matrix order. A caller can replace the public buffers, so their consistency is checked.
    pub(super) fn check_dimensions(&self) -> Result<(usize, usize)> {
        let Self { t, z, eigenvalues, .. } = self;
        let (batch_size, n) = get_batch_dimensions(t.shape())?;
        t.device().check_same_device(z).and(t.device().check_same_device(eigenvalues))?;
        check_limit("the order of t", n, MAX_MATRIX_ORDER)?;
        check_length("matrices in t", self.reports.len(), batch_size)?;
        check_shape("z", t.shape(), z.shape())?;
        check_length("elements in eigenvalues", 2 * batch_size * n, eigenvalues.len())?;
        if t.shares_memory_with(z) || t.shares_memory_with(eigenvalues) || z.shares_memory_with(eigenvalues) {
            return Err(Error::new_invalid_parameter("t, z and eigenvalues", "aliases", "separate allocations"));
        }
        Ok((batch_size, n))
    }

    pub(super) fn as_outputs<E: Float>(&self, reports: &Buffer<u32>) -> SchurOutputsLaunch<E> {
        let [t, z, eigenvalues] = [&self.t, &self.z, &self.eigenvalues].map(Buffer::as_arg);
        SchurOutputsLaunch { t, z, eigenvalues, reports: reports.as_arg() }
    }

    pub(super) fn into_eigenvalues(self) -> Eigenvalues<F> {
        Eigenvalues { statuses: self.statuses(), values: self.eigenvalues }
    }
}

/// Eigenvalues on the device, and the status of each matrix.
#[derive(Debug)]
pub struct Eigenvalues<F> {
    /// Shape (batch, n, 2) or (n, 2). Those of a matrix that failed are NaN.
    pub values: Buffer<F>,
    statuses: Vec<Status>,
}

impl<F> Eigenvalues<F> {
    /// The status of each matrix.
    pub fn statuses(&self) -> &[Status] {
        &self.statuses
    }

    /// An error naming the first matrix that failed, if any did.
    pub fn check(&self) -> Result<()> {
        check_reports(&self.statuses.iter().map(|&status| status as u32).collect::<Vec<_>>())
    }
}
