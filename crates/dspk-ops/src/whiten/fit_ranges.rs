//! The sample ranges that a covariance is estimated from.

use std::ops::Range;

use dspk_core::Result;

use super::{Preset, kilosort};
use crate::{Layout, signal::windows::get_window_len};

pub(super) fn select_fit_ranges(layout: &Layout, preset: Preset) -> Result<Vec<Range<u64>>> {
    let (window_len, half_second_len) = (get_window_len(layout.sample_rate) as u64, (layout.sample_rate / 2.0).ceil());
    match preset {
        Preset::Standard => Ok(select_uniform_ranges(layout.samples, 30, 100 * window_len, window_len)),
        Preset::SpikeInterface => Ok(select_uniform_ranges(layout.samples, 20, half_second_len as u64, 1)),
        Preset::Kilosort4 => kilosort::select_batches(layout.samples),
    }
}

/// `range_count` evenly spaced ranges that start at multiples of `alignment`, or all samples if they nearly cover them.
fn select_uniform_ranges(sample_count: u64, range_count: u64, range_len: u64, alignment: u64) -> Vec<Range<u64>> {
    if sample_count <= range_count * (range_len + alignment) {
        return vec![0..sample_count; 1];
    }
    let get_start = |index: u64| index * (sample_count - range_len) / (range_count - 1) / alignment * alignment;
    (0..range_count).map(get_start).map(|start| start..start + range_len).collect()
}

/// The parts of `ranges` outside the `excluded` ones, which are in ascending order within each of `ranges`.
pub(super) fn subtract_ranges(ranges: &[Range<u64>], excluded: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut remaining = Vec::new();
    for range in ranges {
        let mut start = range.start;
        for gap in excluded.iter().filter(|gap| gap.start < range.end && range.start < gap.end) {
            remaining.push(start..gap.start);
            start = start.max(gap.end);
        }
        remaining.push(start..range.end);
    }
    remaining.retain(|range| !range.is_empty());
    remaining
}
