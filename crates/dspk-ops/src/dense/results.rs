use dspk_core::{Buffer, Result, Status};
use dspk_kernels::dense::report::RANK_SHIFT;

use crate::batch::{check_reports, decode_status};

/// One result for each matrix of a batch, on the device. The result of a failed matrix is NaN.
#[derive(Debug)]
pub struct Matrices<F> {
    /// The results, with the input's batch axis if it had one.
    pub matrices: Buffer<F>,
    pub(super) reports: Vec<u32>,
    pub(super) algorithm: Algorithm,
}

/// The algorithm that computed a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// The eigendecomposition.
    Jacobi,
    /// Newton–Schulz iteration, with a residual check.
    NewtonSchulz,
    /// One row for each neighbourhood, from its tridiagonal form in f64.
    Tridiagonal,
    /// The inverse of the Cholesky factor.
    Cholesky,
}

impl<F> Matrices<F> {
    /// The status of each matrix.
    pub fn statuses(&self) -> Vec<Status> {
        self.reports.iter().copied().map(decode_status).collect()
    }

    /// The number of directions with signal in each input.
    pub fn ranks(&self) -> Vec<usize> {
        self.reports.iter().map(|report| (report >> RANK_SHIFT) as usize).collect()
    }

    /// The algorithm that ran.
    pub fn get_algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// Returns [`Error::Matrix`](crate::Error::Matrix) for the first matrix that failed, if any did.
    pub fn check(&self) -> Result<()> {
        check_reports(&self.reports)
    }

    pub(super) fn into_checked(self) -> Result<Self> {
        self.check().map(|()| self)
    }
}
