use dspk_core::{Buffer, Result, Status};
use dspk_kernels::dense::report::SWEEPS_SHIFT;

use super::schedule::Tier;
use crate::batch::{check_reports, decode_status};

/// Eigenvalues and eigenvectors on the device, and each matrix's status. The results of an invalid matrix are NaN.
#[derive(Debug)]
pub struct Eigen<F> {
    /// Shape (batch, n), or (n) for a single matrix.
    pub values: Buffer<F>,
    /// In columns: shape (batch, n, n), or (n, n). `None` with [`ValuesOnly`](super::Compute::ValuesOnly).
    pub vectors: Option<Buffer<F>>,
    pub(super) reports: Vec<u32>,
    pub(super) tier: Tier,
}

impl<F> Eigen<F> {
    /// The status of each matrix.
    pub fn statuses(&self) -> Vec<Status> {
        self.reports.iter().copied().map(decode_status).collect()
    }

    /// The Jacobi sweep count of each matrix.
    pub fn sweeps(&self) -> Vec<u32> {
        self.reports.iter().map(|report| report >> SWEEPS_SHIFT).collect()
    }

    /// The schedule that ran.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// Returns [`Error::Matrix`](crate::Error::Matrix) for the first matrix that failed, if any did.
    pub fn check(&self) -> Result<()> {
        check_reports(&self.reports)
    }
}

/// The eigenvalues and eigenvectors of one matrix, on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct HostEigen<F> {
    /// The n eigenvalues.
    pub values: Vec<F>,
    /// Row-major n × n, with the vectors in columns. Empty with [`ValuesOnly`](super::Compute::ValuesOnly).
    pub vectors: Vec<F>,
}

/// The device buffers of every schedule.
pub(crate) struct EigenBuffers<F> {
    /// Empty unless the batch is ragged. Kernels use it for loop bounds, so no caller may get a clone.
    pub sizes: Buffer<u32>,
    pub values: Buffer<F>,
    /// Empty unless eigenvectors are computed.
    pub vectors: Buffer<F>,
    pub reports: Buffer<u32>,
}
