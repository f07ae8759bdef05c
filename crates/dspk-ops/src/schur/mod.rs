//! The real Schur form A = Z T Zᵀ of one square matrix or a batch.
//!
//! Z is orthogonal. T is upper triangular except for a 2 × 2 diagonal block for each complex pair of eigenvalues.
//! Such a block is [a b; c a] with b c < 0, and its eigenvalues are a ± i √(−b c).
//!
//! Complex results have a last axis of 2: the real part, then the imaginary part.

mod eigenvectors;
mod global;
mod plan;
mod reorder;
mod results;
mod schedule;

pub use eigenvectors::{Eigenpairs, eigenpairs, eigenpairs_each};
pub use num_complex::Complex64;
pub use plan::{SchurOptions, SchurPlan, eigenvalues, eigenvalues_each, schur, schur_each};
pub use reorder::Region;
pub use results::{Eigenvalues, MAX_MATRIX_ORDER, Schur};
pub use schedule::{SweepMethod, Tier};
