//! Shapes and reports of batches of square matrices.

use dspk_core::{Error, Result, Status};
use dspk_kernels::components::status;

/// The maximum n of a symmetric n × n matrix.
pub const MAX_MATRIX_ORDER: usize = 8192;

/// The matrix count and the order n of an (n, n) or (batch, n, n) buffer.
pub(crate) fn get_batch_dimensions(shape: &[usize]) -> Result<(usize, usize)> {
    match *shape {
        [row_count, n] if row_count == n => Ok((1, n)),
        [matrix_count, row_count, n] if row_count == n => Ok((matrix_count, n)),
        _ => Err(Error::new_shape_mismatch("square matrices", "(n, n) or (batch, n, n)", shape)),
    }
}

/// The status in the `report` word that a kernel wrote for a matrix.
pub(crate) fn decode_status(report: u32) -> Status {
    Status::from_code(report & status::MASK)
}

/// Fails with [`Error::Matrix`] for the first report that is not [`Status::Ok`].
pub(crate) fn check_reports(reports: &[u32]) -> Result<()> {
    let mut failures = reports.iter().enumerate().filter(|(_, report)| *report & status::MASK != status::OK);
    failures.next().map_or(Ok(()), |(index, &report)| {
        Err(Error::Matrix { index, status: decode_status(report), failed: 1 + failures.count() })
    })
}
