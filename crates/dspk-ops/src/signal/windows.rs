//! Statistics of each channel in each short window of a block.

use std::ops::Range;

use dspk_core::{Buffer, LaunchGeometry, Result};
use dspk_kernels::signal::windows::*;

use super::block::get_cpu_vector_width;
use crate::launch::launch;

/// The minimum number of samples for a usable variance estimate.
pub(crate) const MIN_WINDOW_LEN: usize = 16;

/// The number of samples in 20 ms.
pub(crate) fn get_window_len(sample_rate: f64) -> usize {
    ((0.02 * sample_rate).round() as usize).max(MIN_WINDOW_LEN)
}

/// The statistics of one channel in one window, with a field for each output row of [`reduce_windows`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowStats {
    pub min_value: f32,
    pub max_value: f32,
    pub has_third_level: bool,
    pub change_count: f32,
    pub change_sum: f32,
    pub min_change: f32,
    pub valid_count: f32,
    pub mean: f32,
    pub variance: f32,
    pub max_deviation: f32,
}

pub(crate) struct Window {
    pub samples: Range<u64>,
    pub channels: Vec<WindowStats>,
}

impl Window {
    pub fn get_len(&self) -> usize {
        (self.samples.end - self.samples.start) as usize
    }

    /// A recording's last window may be too short for statistics.
    pub fn has_min_length(&self) -> bool {
        self.get_len() >= MIN_WINDOW_LEN
    }

    pub fn is_flat(&self, channel: usize) -> bool {
        self.has_min_length() && self.channels[channel].change_count == 0.0
    }

    /// The fraction of `channel`'s samples that equal the previous one.
    pub fn get_repeat_fraction(&self, channel: usize) -> f64 {
        1.0 - f64::from(self.channels[channel].change_count) / (self.get_len() - 1) as f64
    }
}

/// The lower `fraction`-quantile of `values`, or 0 if they are empty.
pub(crate) fn compute_quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    match values.len() {
        0 => 0.0,
        count => *values.select_nth_unstable_by((fraction * (count - 1) as f64) as usize, f64::total_cmp).1,
    }
}

/// A block before and after filtering.
pub(crate) struct BlockPair {
    pub raw: Buffer<f32>,
    pub filtered: Buffer<f32>,
    /// The row of `raw` that corresponds to row 0 of `filtered`.
    pub raw_offset: usize,
    /// Whether a zero in `filtered` is an invalid sample.
    pub has_invalid: bool,
}

/// The statistics of each channel in each window of `window_len` rows.
pub(crate) fn compute_window_stats(blocks: &BlockPair, window_len: usize) -> Result<Vec<Vec<WindowStats>>> {
    let &BlockPair { ref raw, ref filtered, raw_offset, has_invalid } = blocks;
    let (device, row_count, channel_count) = (raw.device(), filtered.shape()[0], filtered.shape()[1]);
    assert!(raw_offset + row_count <= raw.shape()[0] && raw.shape()[1] == channel_count);
    let (window_count, width) = (row_count.div_ceil(window_len), get_cpu_vector_width(device, channel_count));
    let output = Buffer::<f32>::empty(device, &[window_count, WINDOW_ROWS, channel_count])?;
    let (pitch, has_invalid) = (channel_count / width, has_invalid.into());
    let args = WindowArgsLaunch { raw_offset, row_count, pitch, window_len, has_invalid };
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), window_count * pitch);
    // In bounds: both blocks contain the rows, and the output has an entry for every window.
    launch!(
        device,
        geometry,
        reduce_windows(width, raw.as_arg(), filtered.as_arg(), output.as_arg(), args, geometry.mapping)
    );
    let parse_window = |rows: &[f32]| {
        let parse_channel = |channel: usize| {
            let get_entry = |row: usize| rows[row * channel_count + channel];
            WindowStats {
                min_value: get_entry(MIN_VALUE),
                max_value: get_entry(MAX_VALUE),
                has_third_level: get_entry(HAS_THIRD_LEVEL) != 0.0,
                change_count: get_entry(CHANGE_COUNT),
                change_sum: get_entry(CHANGE_SUM),
                min_change: get_entry(MIN_CHANGE),
                valid_count: get_entry(VALID_COUNT),
                mean: get_entry(MEAN),
                variance: get_entry(VARIANCE),
                max_deviation: get_entry(MAX_DEVIATION),
            }
        };
        (0..channel_count).map(parse_channel).collect()
    };
    Ok(output.into_host()?.chunks(WINDOW_ROWS * channel_count).map(parse_window).collect())
}
