//! The real Schur form A = Z T Zᵀ, by Francis's double-shift QR iteration.
//!
//! Every schedule runs the same steps, written once for a group of units of any size (see [`layout`]):
//!
//! 1. Permute to isolate eigenvalues, balance unless Z must be orthogonal, and scale (`prepare`).
//! 2. Reduce to Hessenberg form H by Householder reflectors (`hessenberg`).
//! 3. Chase bulges down the active block until no unreduced block is larger than 2 × 2 (`iteration`).
//! 4. Put the 2 × 2 blocks in standard form, and undo the scaling (`finish`).
//!
//! | Schedule | The matrix is in | Launches |
//! |---|---|---|
//! | [`resident`] | one lane of a CPU core's vectors, or a cube's shared memory | one |
//! | [`global`] | global memory, with H or a window of it in shared memory | a few, and two per column of a large matrix |

mod balance;
mod block;
mod bulge;
pub mod eigenvectors;
pub mod finish;
pub mod global;
mod hessenberg;
mod iteration;
pub mod layout;
pub mod multishift;
mod prepare;
mod register_sweep;
pub mod reorder;
pub mod resident;
mod rotation;
mod scaling;
mod shifts;
mod swap;
mod sweep;
mod window;
mod z_row;

/// The bound on the element type of a generic launch struct, for host code.
pub use cubecl::prelude::Float;
