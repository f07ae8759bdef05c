//! Dense linear algebra on batches of matrices.

pub mod cholesky;
pub mod covariance;
pub mod gemm;
pub mod local_zca;
pub mod matrix_function;
pub mod newton_schulz;
pub mod report;
pub mod shrinkage;
pub mod triangular;
pub mod tridiagonal;
