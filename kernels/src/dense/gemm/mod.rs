//! The batched matrix product outᵢⱼ = α Σₖ wₖ leftₖᵢ rightₖⱼ + β δᵢⱼ. A term is one value of k.
//!
//! Strides let either operand be transposed. A covariance uses split-K to occupy the device, and the caller reduces
//! the splits. In f32, every term under 6e-8 of a sum that contains an outlier is lost, so a covariance uses blocked
//! summation: it adds terms in short chains, chains in runs, and runs in splits.

pub mod cpu;
pub mod gpu;
pub mod mma;
pub mod tile;
