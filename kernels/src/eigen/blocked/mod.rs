//! Large matrices: block Jacobi on a factor in global memory. The host loops over sweeps until all have converged.

pub mod results;
pub mod sorting;
pub mod sweep;
