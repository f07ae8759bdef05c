//! Sparse symmetric matrices: CSR layout, IC(0), triangular solves (TRSV), products (SpMV) and PCG.
//!
//! A matrix and its factor are each stored as a diagonal and two strict triangles in CSR, so that both
//! triangular solves read along rows. The matrices of a batch have one pattern and consecutive values.

pub mod arrays;
pub mod csr;
pub mod fused_pcg;
pub mod fused_reduction;
pub mod ic0;
pub mod level_schedule;
pub mod long_rows;
pub mod partition;
pub mod pcg;
pub mod refinement;
pub mod row_exchange;
pub mod sliced_ell;
pub mod spmv;
mod sync_free;
pub mod trsv;

// Each kernel has its own element types, so host code that builds an argument for several kernels is generic.
pub use cubecl::prelude::{CubePrimitive, Float};

/// The null index: padding in a schedule, or an empty field of a report.
pub const NONE: u32 = u32::MAX;
