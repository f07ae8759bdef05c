//! The moments of groups of channels, each over a subset of a block's rows.

use std::ops::Range;

use dspk_core::{Buffer, LaunchGeometry, Result};
use dspk_kernels::{
    components::mask::{BlockShapeLaunch, MASK_ROWS},
    signal::{convert::NO_COLUMN, gather::gather_groups},
};

use super::{accumulator::CovarianceAccumulator, reduction::reduce_windows};
use crate::{launch::launch, signal::get_row_vector_width, tuning::dense::MAX_GATHERED_LEN};

/// A bit mask of the rows of a block that are excluded from one covariance.
#[derive(Clone)]
pub(crate) struct ExcludedRows {
    words: Vec<u32>,
    samples: Range<u64>,
}

impl ExcludedRows {
    /// An empty mask for the block that covers `samples`.
    pub fn new(samples: &Range<u64>) -> Self {
        Self { words: vec![0; ((samples.end - samples.start) as usize).div_ceil(MASK_ROWS)], samples: samples.clone() }
    }

    /// Excludes those of `samples` that are in the block.
    pub fn insert(&mut self, samples: &Range<u64>) {
        let Range { start: first, end: limit } = self.samples;
        let [mut row, end] = [samples.start, samples.end].map(|sample| (sample.clamp(first, limit) - first) as usize);
        while row < end {
            let len = (MASK_ROWS - row % MASK_ROWS).min(end - row);
            self.words[row / MASK_ROWS] |= u32::MAX >> (MASK_ROWS - len) << (row % MASK_ROWS);
            row += len;
        }
    }

    pub fn count_included(&self) -> u64 {
        self.samples.end - self.samples.start - self.words.iter().map(|word| u64::from(word.count_ones())).sum::<u64>()
    }

    /// 1 for each included row, and 0 for the rest.
    pub fn to_weights(&self) -> Vec<u32> {
        let row_count = (self.samples.end - self.samples.start) as usize;
        (0..row_count).map(|row| !self.words[row / MASK_ROWS] >> (row % MASK_ROWS) & 1).collect()
    }
}

/// The moments of each group's channels over its included rows. The samples must have a mean near zero.
pub(crate) fn compute_group_moments(
    block: &Buffer<f32>, groups: &[(&[usize], &ExcludedRows)],
) -> Result<Vec<CovarianceAccumulator>> {
    let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
    let max_len = groups.iter().map(|(members, _)| members.len()).max().unwrap_or(1);
    let group_len = max_len.next_multiple_of(max_len.next_power_of_two().min(16));
    // Groups overlap, so their copies together may be many times the size of the block.
    let batch_count = (groups.len() * group_len * row_count).div_ceil(MAX_GATHERED_LEN).max(1);
    let width =
        if device.capabilities().cpu_core_count.is_some() { get_row_vector_width(device, group_len) } else { 1 };
    let mut accumulators = Vec::with_capacity(groups.len());
    for batch in groups.chunks(groups.len().div_ceil(batch_count).max(1)) {
        let mut members = vec![NO_COLUMN; batch.len() * group_len];
        for (padded, (list, _)) in members.chunks_mut(group_len).zip(batch) {
            padded.iter_mut().zip(*list).for_each(|(entry, &member)| *entry = member as u32);
        }
        let get_words = |word_index: usize| batch.iter().map(move |(_, excluded)| excluded.words[word_index]);
        let excluded_mask: Vec<_> = (0..row_count.div_ceil(MASK_ROWS)).flat_map(get_words).collect();
        let (members, excluded_mask) = (device.upload_vector(&members)?, device.upload_vector(&excluded_mask)?);
        let gathered = Buffer::<f32>::empty(device, &[batch.len(), row_count, group_len])?;
        device.check_loop_iterations(batch.len() * (group_len + 1))?;
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), row_count);
        let [input, output] = [block, &gathered].map(Buffer::as_arg);
        let [members, mask] = [&members, &excluded_mask].map(Buffer::as_arg);
        let shape = BlockShapeLaunch { row_count, channel_count };
        // In bounds: the kernel clamps each member to a channel, and `mask` has a word per group and `MASK_ROWS` rows.
        launch!(
            device,
            geometry,
            gather_groups(width, input, members, mask, output, shape, batch.len(), group_len, geometry.mapping)
        );
        let channel_counts: Vec<_> = batch.iter().map(|(members, _)| members.len()).collect();
        for ((_, excluded), padded) in batch.iter().zip(reduce_windows(&gathered, None, &channel_counts)?) {
            accumulators.push(padded.remove_zero_rows(excluded.count_included()));
        }
    }
    Ok(accumulators)
}
