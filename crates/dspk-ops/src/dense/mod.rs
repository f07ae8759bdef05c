//! Functions of positive semidefinite matrices, and whitening matrices, in batches.
//!
//! A direction counts as having no signal when errors in the matrix's entries could account for
//! its variance. That is decided on the correlation matrix, so no channel's unit affects it.
//!
//! A slightly negative eigenvalue has no signal either, and does not change the other
//! directions. If it exceeds the [`Uncertainty`] and a positive eigenvalue is under twice its size, the
//! rank is ambiguous. Both are then null if f32 rounding explains them. Otherwise whitening and the
//! pseudo-inverse fail with [`NotSemidefinite`](crate::Status::NotSemidefinite).

pub(crate) mod gemm;
mod local_zca;
mod matrix_functions;
mod newton_schulz;
mod options;
mod results;
mod spectral;
mod triangular;
mod tridiagonal;
mod uncertainty;
mod whitening;

pub use local_zca::LocalZca;
pub(crate) use local_zca::check_neighbours;
pub use matrix_functions::{MatrixFunction, matrix_function, matrix_function_each};
pub use options::{Method, NullSpace, WhiteningOptions};
pub use results::{Algorithm, Matrices};
pub use uncertainty::Uncertainty;
pub use whitening::{whitening_matrices, whitening_matrices_each};
