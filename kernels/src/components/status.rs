//! [`Status`] as kernels write it.

use dspk_core::Status;

pub const OK: u32 = Status::Ok as u32;
pub const NOT_FINITE: u32 = Status::NotFinite as u32;
pub const NOT_SYMMETRIC: u32 = Status::NotSymmetric as u32;
pub const NOT_SEMIDEFINITE: u32 = Status::NotSemidefinite as u32;
pub const NOT_CONVERGED: u32 = Status::NotConverged as u32;
pub const OVERFLOW: u32 = Status::Overflow as u32;
pub const SINGULAR: u32 = Status::Singular as u32;
pub const INSEPARABLE: u32 = Status::Inseparable as u32;

/// The bits of a report that contain its status.
pub const MASK: u32 = 0xff;
