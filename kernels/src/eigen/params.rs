//! The runtime parameters of the eigensolver kernels.

use cubecl::prelude::*;

use crate::dense::cholesky::CholeskyParams;

/// Values of [`EigenParams::sort_order`].
pub const DESCENDING: u32 = 0;
pub const ASCENDING: u32 = 1;
pub const BY_MAGNITUDE: u32 = 2;

#[derive(CubeLaunch, CubeType)]
pub struct EigenParams {
    pub cholesky: CholeskyParams,
    pub sort_order: u32,
    /// Non-zero if eigenvectors are written.
    pub has_vectors: u32,
    pub max_sweeps: u32,
    /// The largest cosine that counts as orthogonal.
    pub tolerance: f32,
    /// `tolerance` for a matrix that was shifted by a multiple of I, which reduces every cosine.
    pub shifted_tolerance: f32,
    /// A sweep whose cosines and angles are all below this leaves all cosines below `tolerance`.
    pub small_rotation: f32,
}
