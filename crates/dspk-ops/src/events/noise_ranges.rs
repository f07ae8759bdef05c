//! Selecting the sample ranges of a recording on which its noise is measured.

use std::ops::Range;

use dspk_core::{Device, Result};

use crate::{
    Probe, Recording,
    pipeline::{Pipeline, select_evenly},
    ranges::join_ranges,
    signal::windows::{MIN_WINDOW_LEN, Window},
};

/// A window's length is rounded down and capped, unlike that of `get_window_len`. The noise levels depend on it.
const WINDOW_SECONDS: f64 = 0.02;
const MAX_WINDOW_LEN: usize = 2048;

const WINDOWS_PER_RANGE: u64 = 5;

/// Ranges to examine in each attempt: first the target count, and then more while most of them are gaps.
const RANGE_COUNTS: [u64; 3] = [40, 320, 2560];

/// About 4 s of a recording, in short, evenly spaced ranges of stored samples. The selection is deterministic.
///
/// Gaps, in which most channels are flat, are excluded, because they would lower every threshold.
pub fn noise_stretches(device: &Device, recording: &dyn Recording, probe: &Probe) -> Result<Vec<Range<u64>>> {
    let layout = recording.layout();
    crate::check_probe(probe, layout.channels)?;
    let columns: Vec<_> = probe.channels.iter().map(|channel| (!channel.excluded).then_some(channel.column)).collect();
    select_noise_ranges(&Pipeline::new(device, &layout, &columns)?, recording)
}

/// [`noise_stretches`] for the channels of `raw`, a pipeline without stages.
pub(super) fn select_noise_ranges(raw: &Pipeline, recording: &dyn Recording) -> Result<Vec<Range<u64>>> {
    let layout = recording.layout();
    let window_len = ((WINDOW_SECONDS * layout.sample_rate) as usize).clamp(MIN_WINDOW_LEN, MAX_WINDOW_LEN);
    let (range_len, target_count) = (WINDOWS_PER_RANGE * window_len as u64, WINDOWS_PER_RANGE * RANGE_COUNTS[0]);
    let total_count = layout.samples.div_ceil(range_len);
    let get_range = |index: u64| index * range_len..layout.samples.min((index + 1) * range_len);
    let mut windows = Vec::new();
    for range_count in RANGE_COUNTS {
        let ranges: Vec<_> = select_evenly(range_count, total_count).map(get_range).collect();
        windows = find_active_windows(raw, recording, &ranges, window_len)?;
        if range_count >= total_count || 2 * windows.len() as u64 >= target_count {
            break;
        }
    }
    Ok(join_ranges(select_evenly(target_count, windows.len() as u64).map(|index| windows[index as usize].clone())))
}

/// The windows of `ranges` whose count of non-constant channels is at least half the maximum.
fn find_active_windows(
    raw: &Pipeline, recording: &dyn Recording, ranges: &[Range<u64>], window_len: usize,
) -> Result<Vec<Range<u64>>> {
    let count_varying = |Window { samples, channels }: Window| {
        (samples, channels.iter().filter(|stats| stats.min_value < stats.max_value).count())
    };
    let mut windows = Vec::new();
    // Batches bound the memory of the per-channel statistics.
    for batch in ranges.chunks(RANGE_COUNTS[0] as usize) {
        windows.extend(
            raw.measure_windows(recording, batch, window_len, &mut |_, _| ())?.0.into_iter().map(count_varying),
        );
    }
    let max_count = windows.iter().map(|&(_, count)| count).max().unwrap_or(0);
    windows.retain(|&(_, count)| max_count > 0 && 2 * count >= max_count);
    Ok(windows.into_iter().map(|(samples, _)| samples).collect())
}
