//! Sparse symmetric positive definite systems: incomplete Cholesky with no fill (IC(0)), triangular solves,
//! matrix–vector products and preconditioned conjugate gradients (PCG).
//!
//! [`solve`] and [`ic0()`] are single calls. Each of their steps can be reused:
//!
//! 1. A [`SymmetricMatrix`] is validated and converted to canonical CSR on the host.
//! 2. An [`Analysis`] sorts the rows of its pattern by level.
//! 3. A [`DeviceMatrix`] stores the values of one matrix or a batch on that pattern.
//! 4. Its [`Factor`] solves triangular systems, and preconditions [`conjugate_gradients`].
//!
//! Vectors have shape (n), or (…, n) for several. In a batch, each matrix takes an equal number of consecutive
//! vectors. Rows in messages are counted from 0, in the caller's numbering.

mod analysis;
mod arrays;
mod convergence;
mod csr;
mod device_matrix;
mod device_pattern;
mod flags;
mod fused_pcg;
mod host_vectors;
mod ic0;
mod level_schedule;
mod levels;
mod long_rows;
mod matrix;
mod ordering;
mod partition;
mod pattern_stats;
mod pcg;
mod refinement;
mod sliced_ell;
mod solver;
mod spmv;
mod trsv;

pub use analysis::Analysis;
pub use convergence::{CgOptions, Outcome, SolveReport};
pub use device_matrix::DeviceMatrix;
pub use ic0::{Breakdown, Factor, FactorReport, Ic0Options, ic0};
pub use level_schedule::Schedule;
pub use matrix::{Index, MAX_ROWS, SymmetricMatrix};
pub use ordering::Ordering;
pub use solver::{Solution, Solver, SolverOptions, conjugate_gradients, solve};

pub use crate::eigen::Triangle;
