//! The layout of the global-memory workspace, in which the blocked eigensolver continues from the factor.

use cubecl::prelude::*;

use super::input::CholeskyParams;
use crate::components::status;

/// Words per matrix in `matrix_stats`, and their offsets. `column_stats` has as many per column.
pub const STAT_WORD_COUNT: usize = 3;
pub const INPUT_STATUS: usize = 0;
pub const MAX_ABS: usize = 1;
pub const SUM_SQUARES: usize = 2;

/// Words per matrix in `progress`, and their offsets.
pub const PROGRESS_WORD_COUNT: usize = 3;
/// The first factorisation attempt that is not known to fail.
pub const ATTEMPT: usize = 0;
/// The number of Jacobi sweeps that set each convergence flag. A matrix has converged once a sweep lacks either.
pub const NOT_ORTHOGONAL_SWEEPS: usize = 1;
pub const LARGE_ROTATION_SWEEPS: usize = 2;

/// Values of [`ATTEMPT`] for a matrix whose input is invalid, and for one on which a spin-wait timed out.
pub const INVALID_INPUT: u32 = 255;
pub const SPIN_TIMED_OUT: u32 = 254;

/// The matrices of a batch that are in the workspace, and the layout of their factors.
#[derive(CubeLaunch, CubeType)]
pub struct Chunk {
    /// The batch index of the first matrix.
    pub offset: u32,
    pub matrix_count: usize,
    /// Columns per factor, including padding.
    pub column_count: usize,
    /// Rows per column, including padding.
    pub pitch: usize,
}

/// The index in `counters` of the first panel of `matrix`. Jacobi's blocks start `column_count / 2` later.
#[cube]
pub fn get_counter_offset(matrix: usize, chunk: &Chunk) -> usize {
    1 + matrix * chunk.column_count
}

/// The status of `matrix` after its last factorisation attempt.
#[cube]
pub fn get_factor_status(matrix_stats: &[u32], progress: &[u32], matrix: usize, params: &CholeskyParams) -> u32 {
    let input_status = matrix_stats[matrix * STAT_WORD_COUNT + INPUT_STATUS];
    let attempt = progress[matrix * PROGRESS_WORD_COUNT + ATTEMPT];
    let failure = select(attempt == SPIN_TIMED_OUT, status::NOT_CONVERGED, status::NOT_SEMIDEFINITE);
    select(input_status == status::OK && attempt > params.last_attempt, failure, input_status)
}
