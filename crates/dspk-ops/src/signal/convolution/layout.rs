//! The mapping from groups of outputs to windows of input rows.

use dspk_core::Buffer;
use dspk_kernels::signal::polyphase::BlockViewLaunch;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupLayout {
    pub up: usize,
    pub down: usize,
    /// Input rows per group.
    pub window_len: usize,
    /// Outputs per group.
    pub group_len: usize,
    /// The period of the weights, in groups.
    pub phase_count: usize,
    /// The taps after the central one, including any zero padding.
    pub tail_len: usize,
}

impl GroupLayout {
    /// The first input row of `group`, which may be negative.
    pub fn get_window_start(&self, group: u64) -> i128 {
        -(self.tail_len as i128 - i128::from(group) * (self.group_len * self.down) as i128).div_euclid(self.up as i128)
    }
}

/// The arguments of one launch of either schedule.
pub(super) struct ConvolutionArgs<'a> {
    pub input: &'a Buffer<f32>,
    pub output: &'a Buffer<f32>,
    pub view: BlockViewLaunch,
    /// Channels per vector.
    pub width: usize,
    pub group_count: usize,
    pub first_phase: usize,
}
