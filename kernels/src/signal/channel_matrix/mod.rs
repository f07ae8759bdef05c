//! y = W x for every sample, with W sparse or dense, in a block-sparse format.
//!
//! W is split into tiles of output channels. Each tile lists the runs of consecutive inputs that any of its outputs
//! uses, with a dense block of weights for each. Adjacent channels share most inputs, so the blocks have few zeros and
//! no per-lane gather is needed.

pub mod mma;
pub mod tiled;
