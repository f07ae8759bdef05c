//! Kernels on row-major blocks of f32 samples, of shape (rows, channels). A `pitch` is the number of vectors per row.

pub mod channel_matrix;
pub mod convert;
pub mod delay;
pub mod filter;
pub mod filter_cpu;
pub mod filter_gpu;
pub mod gather;
pub mod line_noise;
pub mod local;
pub mod overlap_save;
pub mod polyphase;
pub mod reference;
pub mod windows;
