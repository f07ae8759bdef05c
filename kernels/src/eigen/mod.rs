//! The symmetric eigenproblem, by Cholesky factorisation and one-sided Jacobi.
//!
//! 1. Permute and scale A, and factor A + S = G Gᵀ with a diagonal shift S ([`cholesky`](crate::dense::cholesky)).
//! 2. Rotate pairs of columns of G until all are orthogonal ([`rotation`]), on a GPU with [`parallel_jacobi`] and on
//!    a CPU with [`tiled_jacobi`].
//! 3. The columns' squared norms minus the shift are the eigenvalues, and their directions are the eigenvectors.
//!
//! | Schedule | Storage of a matrix | Launches |
//! |---|---|---|
//! | [`registers`] | the registers of a group of GPU units | one |
//! | [`lanes`] | one lane of a CPU core's vectors | one |
//! | [`blocked`] | global memory | one per panel and per round of block pairs |

pub mod blocked;
mod eigenpair;
pub mod lanes;
pub mod parallel_jacobi;
pub mod params;
pub mod registers;
pub mod rotation;
pub mod tiled_jacobi;
