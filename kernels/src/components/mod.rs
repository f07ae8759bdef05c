//! Device code that several kernels share.

pub mod compensated_sum;
pub mod elementary;
pub mod float_bits;
pub mod grid_sync;
pub mod indexing;
pub mod mask;
pub mod reduction;
pub mod scale;
pub mod split_f16;
pub mod status;
