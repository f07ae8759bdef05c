//! Causal detection of invalid samples, for closed-loop use.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::criteria::{LOWER_LIMIT, MIN_FLAT_LEN, STEP_THRESHOLD, UPPER_LIMIT};
use crate::components::{
    indexing::get_item_index,
    mask::{BlockShape, MASK_ROWS},
};

/// Rows of the state, which has a column for each channel and starts as zeros.
pub const CAUSAL_STATE_ROWS: usize = 4;
const PREVIOUS: usize = 0;
/// The length of the current run of equal samples. It is negative while they are invalid, and 0 before the first.
const RUN_LEN: usize = 1;
/// The last valid sample.
const LEVEL: usize = 2;
/// The offset that is added to the valid samples.
const SHIFT: usize = 3;

/// Marks saturated samples, runs once they are long enough to be flat, and runs of zeros that start with a step.
/// If `is_bridged`, they are replaced in place by the last valid level, and later samples are shifted to match it.
#[cube(launch, launch_unchecked)]
pub fn track_invalid(
    block: &mut [f32], criteria: &[f32], state: &mut [f32], mask: &mut [u32], shape: &BlockShape, is_bridged: u32,
    #[comptime] mapping: WorkMapping,
) {
    let channel = get_item_index(mapping);
    let pitch = shape.channel_count;
    if channel < pitch {
        let min_flat_len = criteria[MIN_FLAT_LEN * pitch + channel];
        let step_threshold = criteria[STEP_THRESHOLD * pitch + channel];
        let lower_limit = criteria[LOWER_LIMIT * pitch + channel];
        let upper_limit = criteria[UPPER_LIMIT * pitch + channel];
        let mut previous = state[PREVIOUS * pitch + channel];
        let mut run_len = state[RUN_LEN * pitch + channel];
        let mut level = state[LEVEL * pitch + channel];
        let mut shift = state[SHIFT * pitch + channel];
        let mut word = 0u32;
        for row in 0..shape.row_count {
            let value = block[row * pitch + channel];
            let was_invalid = run_len < 0.0f32;
            let is_repeat = value == previous;
            let is_blanked = value == 0.0f32 && previous.abs() > step_threshold;
            run_len = select(is_repeat, run_len.abs() + 1.0f32, 1.0f32);
            let is_invalid = (was_invalid && is_repeat)
                || is_blanked
                || run_len >= min_flat_len
                || value <= lower_limit
                || value >= upper_limit;
            if is_invalid {
                run_len = -run_len;
            } else {
                shift += select(was_invalid, level - value, 0.0f32);
                level = value;
            }
            previous = value;
            if is_bridged != 0 {
                block[row * pitch + channel] = level + shift;
            }
            word = select(row % MASK_ROWS == 0, 0u32, word) | (u32::cast_from(is_invalid) << (row % MASK_ROWS) as u32);
            mask[row / MASK_ROWS * pitch + channel] = word;
        }
        state[PREVIOUS * pitch + channel] = previous;
        state[RUN_LEN * pitch + channel] = run_len;
        state[LEVEL * pitch + channel] = level;
        state[SHIFT * pitch + channel] = shift;
    }
}
