//! Chains of stages that turn a stored recording of any length into samples on the device.
//!
//! Each stage maps a range of its output to the input range that it depends on. A [`Pipeline`] propagates a range
//! backward through its stages, loads that input, and runs the stages forward. So any range can be read on its own,
//! and the block size affects only rounding. A [`CustomStage`] adds a kernel of your own.

mod blocks;
mod chain;
mod custom;
mod evaluation;
mod masking;
mod memory;
mod operator;
mod ranges;
mod stage;
mod stream;
mod windows;

pub use blocks::Progress;
pub use chain::Pipeline;
pub(crate) use chain::{check_layout, check_match};
pub use custom::{BlockPosition, CustomStage};
pub use memory::MAX_CHANNELS;
pub(crate) use operator::{BlockRequest, OffsetResponse, Operator, SignalBlock};
pub(crate) use ranges::{check_block_count, count_samples, get_rows, select_evenly, select_excerpts, split_range};
pub use stage::Stage;
pub use stream::{Output, StreamSummary};
