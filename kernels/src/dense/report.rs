//! Per-matrix reports: one word each, with a status in the low bits.

use cubecl::prelude::*;

use crate::components::{
    float_bits::set_nan_where,
    indexing::{Single, wrap_scalar},
    status,
};

/// Bit offsets of the factorisation attempt and the sweep count in an eigensolver's report.
pub const ATTEMPT_SHIFT: u32 = 8;
pub const SWEEPS_SHIFT: u32 = 16;

/// The bit offset of the rank in the report of a matrix function or a whitening matrix.
pub const RANK_SHIFT: u32 = 8;

/// `x`, or NaN unless `error_status` is OK, so that the output of a failed matrix cannot be mistaken for a result.
#[cube]
pub fn set_nan_on_error<F: Float>(x: F, error_status: u32) -> F {
    set_nan_where::<F, Single>(wrap_scalar::<bool>(error_status != status::OK), wrap_scalar::<F>(x)).extract(0usize)
}
