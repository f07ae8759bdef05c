//! The block length of a pipeline, from the memory that its stages need.

use dspk_core::{Result, checks::check_limit};

use crate::tuning::pipeline::{
    BLOCK_TO_MARGIN_RATIO, CPU_BLOCK_VALUE_COUNT, GPU_BLOCK_VALUE_COUNT, MAX_EXTENDED_BLOCK_VALUE_COUNT,
};

/// The maximum number of stored or selected channels of a pipeline.
pub const MAX_CHANNELS: usize = 1 << 16;

const MAX_MARGIN_VALUE_COUNT: usize = 1 << 27;

/// All lengths are in samples of the pipeline's output.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MemoryRequirements {
    margin: f64,
    /// The maximum over the stages.
    values_per_sample: f64,
    pub requested_block_len: Option<usize>,
    /// Applies without a `requested_block_len`, up to [`MAX_EXTENDED_BLOCK_VALUE_COUNT`].
    pub min_block_len: usize,
    /// The block length is a multiple of this.
    pub block_alignment: usize,
}

impl MemoryRequirements {
    pub fn new(channel_count: usize) -> Self {
        Self { values_per_sample: channel_count as f64, block_alignment: 1, ..Self::default() }
    }

    /// Accounts for a stage that multiplies the sample rate by `rate_ratio`.
    pub fn add_stage(&mut self, margin: usize, rate_ratio: f64, channel_count: usize) -> Result<()> {
        self.margin = (self.margin + margin as f64) * rate_ratio;
        self.values_per_sample = (self.values_per_sample / rate_ratio).max(channel_count as f64);
        let name = "a cut-off is too low or a halo too long for this channel count: the margin length";
        check_limit(name, self.get_margin(), self.to_sample_count(MAX_MARGIN_VALUE_COUNT))
    }

    /// Whether the margins alone exceed the size of a GPU block.
    pub fn has_long_margins(&self) -> bool {
        self.get_margin() > self.to_sample_count(GPU_BLOCK_VALUE_COUNT / 2)
    }

    pub fn select_block_len(&self, is_cpu: bool) -> usize {
        let min_len = self.min_block_len.min(self.to_sample_count(MAX_EXTENDED_BLOCK_VALUE_COUNT));
        let max_len = self.to_sample_count(GPU_BLOCK_VALUE_COUNT).max(self.get_margin() / 2).max(min_len);
        let target_len = self.to_sample_count(if is_cpu { CPU_BLOCK_VALUE_COUNT } else { GPU_BLOCK_VALUE_COUNT });
        let default_len = target_len.max(BLOCK_TO_MARGIN_RATIO * self.get_margin()).max(min_len);
        self.requested_block_len.unwrap_or(default_len).min(max_len).max(1).next_multiple_of(self.block_alignment)
    }

    fn get_margin(&self) -> usize {
        self.margin.ceil() as usize
    }

    fn to_sample_count(self, value_count: usize) -> usize {
        (value_count as f64 / self.values_per_sample) as usize
    }
}
