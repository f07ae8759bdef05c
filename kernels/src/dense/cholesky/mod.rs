//! The Cholesky factorisation A + S = G Gᵀ, for the eigensolver and for Cholesky whitening.
//!
//! A is validated, permuted by descending diagonal and scaled by a power of two. The diagonal shift S is zero in
//! attempt 0, and grows with each attempt until the factorisation does not break down.

mod blocked;
mod input;
mod load;
mod shift;
mod unblocked;
mod workspace;

pub use self::{blocked::*, input::*, load::*, shift::*, unblocked::*, workspace::*};
