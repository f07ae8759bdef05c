//! The mask of a block's invalid samples. Each unit computes one word, and the kernels run in file order.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::criteria::{LOWER_LIMIT, MIN_FLAT_LEN, STEP_ISOLATION, STEP_THRESHOLD, UPPER_LIMIT};
use crate::components::{
    indexing::get_item_index,
    mask::{BlockShape, MASK_ROWS, is_masked},
};

/// A step exceeds this multiple of the mean absolute difference among `STEP_RADIUS` rows on each side, so that noise
/// above the level of the criteria is not classified as steps.
const STEP_CONTRAST: f32 = 8.0;
const STEP_RADIUS: usize = 16;

/// At least half of a step persists over the `STEP_RADIUS` rows at this distance on both sides, unlike a spike.
const STEP_PERSISTENCE: usize = 80;

/// Next to an invalid sample, a channel is slewing or recovering if it changes within `SETTLING_LAG` rows by more than
/// the first fraction of its step threshold. It has settled once it changes by less than the second.
const UNSETTLED_FRACTION: f32 = 0.6;
const SETTLED_FRACTION: f32 = 0.2;
const SETTLING_LAG: usize = 16;
const MAX_SETTLING_LEN: usize = 256;

/// The rows on each side that a sample's validity depends on, besides the length of a flat run.
pub const CLASSIFICATION_HALO: usize = MAX_SETTLING_LEN + SETTLING_LAG;

/// A decoded block and its criteria table.
#[derive(CubeLaunch, CubeType)]
pub struct ClassifierInput {
    pub block: Box<[f32]>,
    pub criteria: Box<[f32]>,
    pub shape: BlockShape,
}

/// Marks flat runs and saturated samples, and clears `step_counts`, which has an entry for each row.
#[cube(launch, launch_unchecked)]
pub fn mark_flat_runs(
    input: &ClassifierInput, flat_mask: &mut [u32], step_counts: &mut [u32], #[comptime] mapping: WorkMapping,
) {
    let pitch = input.shape.channel_count;
    let channel = get_item_index(mapping) % pitch;
    let first = get_item_index(mapping) / pitch * MASK_ROWS;
    if first < input.shape.row_count {
        let end = min(first + MASK_ROWS, input.shape.row_count);
        let is_enabled = input.criteria[MIN_FLAT_LEN * pitch + channel] < f32::MAX;
        let min_len = usize::cast_from(select(is_enabled, input.criteria[MIN_FLAT_LEN * pitch + channel], 0.0f32));
        let lower_limit = input.criteria[LOWER_LIMIT * pitch + channel];
        let upper_limit = input.criteria[UPPER_LIMIT * pitch + channel];
        let mut start = first;
        while start > 0
            && first - start < min_len
            && input.block[(max(start, 1usize) - 1) * pitch + channel] == input.block[first * pitch + channel]
        {
            start -= 1;
        }
        let mut word = 0u32;
        let mut row = first;
        while row < end {
            let value = input.block[row * pitch + channel];
            let mut run_end = row + 1;
            while run_end < input.shape.row_count
                && (run_end < end || run_end - start < min_len)
                && input.block[min(run_end, input.shape.row_count - 1) * pitch + channel] == value
            {
                run_end += 1;
            }
            if (is_enabled && run_end - start >= min_len) || value <= lower_limit || value >= upper_limit {
                word |= (u32::MAX >> (MASK_ROWS - (min(run_end, end) - row)) as u32) << (row - first) as u32;
            }
            start = run_end;
            row = run_end;
        }
        flat_mask[get_item_index(mapping)] = word;
        if channel == 0 {
            for cleared in first..end {
                step_counts[cleared] = 0u32;
            }
        }
    }
}

/// The sample of `channel` at `row` − `lag`, with the row clamped to the block.
#[cube]
fn load_clamped(input: &ClassifierInput, row: usize, lag: usize, channel: usize) -> f32 {
    input.block[min(max(row, lag) - lag, input.shape.row_count - 1) * input.shape.channel_count + channel]
}

/// Whether the `jump` from `row` − 1 to `row` is an isolated, persistent change of the channel's offset.
#[cube]
fn is_step(input: &ClassifierInput, row: usize, channel: usize, jump: f32) -> bool {
    let mut adjacent_change = 0.0f32;
    let mut change_sum = 0.0f32;
    let mut shift_sum = 0.0f32;
    for lag in 0..STEP_RADIUS {
        let before = load_clamped(input, row, lag + 1, channel) - load_clamped(input, row, lag + 2, channel);
        let after =
            load_clamped(input, row + lag + 1, 0usize, channel) - load_clamped(input, row + lag, 0usize, channel);
        change_sum += before.abs() + after.abs();
        adjacent_change = select(lag == 0, change_sum, adjacent_change);
        shift_sum += load_clamped(input, row + STEP_PERSISTENCE + lag, 0usize, channel)
            - load_clamped(input, row, STEP_PERSISTENCE + lag, channel);
    }
    jump.abs() > STEP_ISOLATION * adjacent_change
        && jump.abs() > comptime![STEP_CONTRAST / (2 * STEP_RADIUS) as f32] * change_sum
        && shift_sum / jump > comptime![0.5 * STEP_RADIUS as f32]
}

/// Adds to `flat_mask` the sample after each step, and counts the steps of each row. The result goes to both
/// `seed_mask` and `mask`.
#[cube(launch, launch_unchecked)]
pub fn mark_steps(
    input: &ClassifierInput, flat_mask: &[u32], seed_mask: &mut [u32], mask: &mut [u32],
    step_counts: &mut [Atomic<u32>], #[comptime] mapping: WorkMapping,
) {
    let pitch = input.shape.channel_count;
    let channel = get_item_index(mapping) % pitch;
    let first = get_item_index(mapping) / pitch * MASK_ROWS;
    if first < input.shape.row_count {
        let threshold = input.criteria[STEP_THRESHOLD * pitch + channel];
        let mut word = flat_mask[get_item_index(mapping)];
        // A step needs a difference on each side.
        for row in max(first, 2usize)..min(first + MASK_ROWS, input.shape.row_count - 1) {
            let jump = input.block[row * pitch + channel] - input.block[(row - 1) * pitch + channel];
            if jump.abs() > threshold {
                if !is_masked(flat_mask, row, channel, pitch) && !is_masked(flat_mask, row - 1, channel, pitch) {
                    if is_step(input, row, channel, jump) {
                        word |= 1u32 << (row - first) as u32;
                        step_counts[row].fetch_add(1u32);
                    }
                }
            }
        }
        seed_mask[get_item_index(mapping)] = word;
        mask[get_item_index(mapping)] = word;
    }
}

/// Marks the unsettled samples that follow or precede the invalid sample at `edge`.
#[cube]
fn mark_unsettled(
    input: &ClassifierInput, mask: &mut [Atomic<u32>], edge: usize, channel: usize, threshold: f32, is_forward: bool,
) {
    let max_distance = min(select(is_forward, input.shape.row_count - 1 - edge, edge), MAX_SETTLING_LEN);
    let mut distance = 1usize;
    while distance <= max_distance {
        let row = select(is_forward, edge + distance, edge - distance);
        let lagged = load_clamped(input, row + select(is_forward, 2 * SETTLING_LAG, 0usize), SETTLING_LAG, channel);
        let limit = threshold * select(distance == 1, UNSETTLED_FRACTION, SETTLED_FRACTION);
        if (lagged - input.block[row * input.shape.channel_count + channel]).abs() > limit {
            mask[row / MASK_ROWS * input.shape.channel_count + channel].fetch_or(1u32 << (row % MASK_ROWS) as u32);
            distance += 1;
        } else {
            distance = max_distance + 1;
        }
    }
}

/// Extends `mask` from the samples in `seed_mask` until their channels have settled. A row with at least
/// `min_boundary_steps` steps is a boundary between concatenated recordings, and is invalid on all channels.
#[cube(launch, launch_unchecked)]
pub fn extend_mask(
    input: &ClassifierInput, seed_mask: &[u32], step_counts: &[u32], mask: &mut [Atomic<u32>], min_boundary_steps: u32,
    #[comptime] mapping: WorkMapping,
) {
    let pitch = input.shape.channel_count;
    let channel = get_item_index(mapping) % pitch;
    let first = get_item_index(mapping) / pitch * MASK_ROWS;
    if first < input.shape.row_count {
        let mut word = seed_mask[get_item_index(mapping)];
        for row in first..min(first + MASK_ROWS, input.shape.row_count) {
            word |= u32::cast_from(step_counts[row] >= min_boundary_steps) << (row - first) as u32;
        }
        if word != 0 {
            mask[get_item_index(mapping)].fetch_or(word);
            let threshold = input.criteria[STEP_THRESHOLD * pitch + channel];
            for direction in 0..2u32 {
                let mut edges = word & (select(direction == 0, word >> 1, word << 1) ^ u32::MAX);
                while edges != 0 {
                    let edge = first + edges.trailing_zeros() as usize;
                    edges &= edges - 1;
                    // The adjacent row may be in another word.
                    let adjacent =
                        select(direction == 0, min(edge + 1, input.shape.row_count - 1), max(edge, 1usize) - 1);
                    if !is_masked(seed_mask, adjacent, channel, pitch) && step_counts[adjacent] < min_boundary_steps {
                        mark_unsettled(input, mask, edge, channel, threshold, direction == 0);
                    }
                }
            }
        }
    }
}

/// Rows by which [`dilate_mask()`] widens each gap. A high-pass at 300 Hz leaves 1% of a transient by then.
pub const DILATION_RADIUS: usize = 4 * MASK_ROWS;

/// Marks the rows within `DILATION_RADIUS` of a marked one, and those outside `valid_start..valid_end`.
#[cube(launch, launch_unchecked)]
pub fn dilate_mask(
    mask: &[u32], dilated: &mut [u32], shape: &BlockShape, valid_start: usize, valid_end: usize,
    #[comptime] mapping: WorkMapping,
) {
    let pitch = shape.channel_count;
    let index = get_item_index(mapping) / pitch;
    let word_count = shape.row_count.div_ceil(MASK_ROWS);
    if index < word_count {
        let radius = comptime![DILATION_RADIUS / MASK_ROWS];
        let mut word = 0u32;
        for other in max(index, radius) - radius..min(index + radius + 1, word_count) {
            let other_word = mask[other * pitch + get_item_index(mapping) % pitch];
            if other_word != 0 {
                // A word at distance `radius` covers only part of this one, and a nearer word covers all of it.
                let from_earlier = u32::MAX >> other_word.leading_zeros();
                let from_later = u32::MAX << other_word.trailing_zeros();
                let from_other = select(other == index + radius, from_later, u32::MAX);
                word |= select(other + radius == index, from_earlier, from_other);
            }
        }
        let mut output_word = 0u32;
        for row in index * MASK_ROWS..min((index + 1) * MASK_ROWS, shape.row_count) {
            let bit = 1u32 << (row % MASK_ROWS) as u32;
            output_word |= select(row < valid_start || row >= valid_end, bit, word & bit);
        }
        dilated[get_item_index(mapping)] = output_word;
    }
}
