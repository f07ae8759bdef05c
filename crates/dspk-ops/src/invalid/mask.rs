//! One bit for each sample of a block, on the device.

use std::ops::Range;

use dspk_core::{Buffer, LaunchGeometry, Result};
use dspk_kernels::{
    components::mask::{BlockShapeLaunch, MASK_ROWS},
    invalid::{
        bridge::{accumulate_shifts, bridge_gaps, sum_edge_shifts},
        classify::{DILATION_RADIUS, dilate_mask},
        output::zero_invalid,
    },
};

use crate::{launch::launch, signal::to_shape_arg};

/// Consecutive marked samples of one channel.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ChannelRun {
    pub channel: usize,
    pub samples: Range<u64>,
}

#[derive(Clone)]
pub(crate) struct Mask {
    words: Buffer<u32>,
    first_sample: u64,
    row_count: usize,
}

impl Mask {
    /// `words` has shape (⌈`row_count` / `MASK_ROWS`⌉, channels), for `row_count` samples from `first_sample` on.
    pub fn new(words: Buffer<u32>, first_sample: u64, row_count: usize) -> Self {
        assert_eq!(words.shape()[0], row_count.div_ceil(MASK_ROWS));
        Self { words, first_sample, row_count }
    }

    pub fn get_channel_count(&self) -> usize {
        self.words.shape()[1]
    }

    /// The words, and their row that corresponds to row 0 of a `block` that starts at `first_sample`.
    pub fn align_with(&self, block: &Buffer<f32>, first_sample: u64) -> (&Buffer<u32>, usize) {
        let offset = (first_sample - self.first_sample) as usize;
        assert!(offset + block.shape()[0] <= self.row_count);
        (&self.words, offset)
    }

    /// The marked runs within `samples` on the first `channel_count` channels. Each channel's are in order.
    pub fn list_runs(&self, samples: &Range<u64>, channel_count: usize) -> Result<Vec<ChannelRun>> {
        let words = self.words.clone().into_host()?;
        let (mut runs, mut last_indices) = (Vec::<ChannelRun>::new(), vec![usize::MAX; channel_count]);
        for (first, row) in (self.first_sample..).step_by(MASK_ROWS).zip(words.chunks(self.get_channel_count())) {
            for (channel, mut word) in row[..channel_count].iter().map(|&word| u64::from(word)).enumerate() {
                while word != 0 {
                    let start = word.trailing_zeros();
                    let end = start + (word >> start).trailing_ones();
                    word &= u64::MAX << end;
                    let run = samples.start.max(first + u64::from(start))..samples.end.min(first + u64::from(end));
                    match runs.get_mut(last_indices[channel]) {
                        _ if run.is_empty() => (),
                        Some(last) if last.samples.end == run.start => last.samples.end = run.end,
                        _ => {
                            last_indices[channel] = runs.len();
                            runs.push(ChannelRun { channel, samples: run });
                        }
                    }
                }
            }
        }
        Ok(runs)
    }

    /// Zeroes the marked samples of a `block` that starts at `first_sample`, in place.
    pub fn zero_samples(&self, block: &Buffer<f32>, first_sample: u64) {
        let (device, (words, offset)) = (block.device(), self.align_with(block, first_sample));
        let shape = to_shape_arg(block);
        assert_eq!(shape.channel_count, self.get_channel_count());
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), words.len());
        // In bounds: the mask covers the block's rows and has its channels.
        launch!(device, geometry, zero_invalid(block.as_arg(), words.as_arg(), shape, offset, geometry.mapping));
    }

    /// Also marks `DILATION_RADIUS` samples on both sides of each gap, and at each end of a signal of `sample_count`.
    pub fn dilate(&self, sample_count: u64) -> Result<Self> {
        let device = self.words.device();
        let words = Buffer::empty(device, self.words.shape())?;
        let [start, end] = [DILATION_RADIUS as u64, sample_count.saturating_sub(DILATION_RADIUS as u64)]
            .map(|sample| sample.saturating_sub(self.first_sample).min(self.row_count as u64) as usize);
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), words.len());
        let shape = BlockShapeLaunch { row_count: self.row_count, channel_count: self.get_channel_count() };
        // In bounds: both masks have the same shape.
        launch!(
            device,
            geometry,
            dilate_mask(self.words.as_arg(), words.as_arg(), shape, start, end, geometry.mapping)
        );
        Ok(Self { words, ..*self })
    }

    /// A copy of the mask's `block` that is continuous across the marked samples, up to a constant per channel.
    pub fn bridge_gaps(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let (device, words, channel_count) = (block.device(), &self.words, self.get_channel_count());
        assert_eq!(block.shape(), [self.row_count, channel_count]);
        device.check_loop_iterations(words.shape()[0] + 1)?;
        let shifts = Buffer::<f32>::empty(device, words.shape())?;
        let sums = Buffer::<f32>::empty(device, words.shape())?;
        let output = Buffer::empty(device, block.shape())?;
        let by_word = LaunchGeometry::with_unit_per_item(device.capabilities(), words.len());
        let by_channel = LaunchGeometry::with_unit_per_item(device.capabilities(), channel_count);
        let (shape, mapping) = (|| to_shape_arg(block), by_word.mapping);
        // In bounds: the shifts and their prefix sums have the mask's shape, and the output has the block's.
        launch!(device, by_word, sum_edge_shifts(block.as_arg(), words.as_arg(), shifts.as_arg(), shape(), mapping));
        launch!(device, by_channel, accumulate_shifts(shifts.as_arg(), sums.as_arg(), shape(), mapping));
        launch!(
            device,
            by_word,
            bridge_gaps(block.as_arg(), words.as_arg(), sums.as_arg(), output.as_arg(), shape(), mapping)
        );
        device.throttle_launches()?;
        Ok(output)
    }
}
