//! Tracking each channel's noise level over time.

use std::{collections::VecDeque, ops::Range};

use rayon::prelude::*;
use serde::Serialize;

use crate::{signal::noise::NOISE_WINDOW_LEN, tuning::events::MIN_TRACKED_CHANNELS_PER_THREAD};

/// A level is the median of a span of this many windows on each side of its centre.
const SPAN_RADIUS: usize = 6;

/// The windows on each side that the level of a window depends on.
pub(super) const TRACKING_RADIUS: usize = 2 * SPAN_RADIUS;

/// A span needs this many valid windows. Its level then has a standard error of about 3%.
const MIN_VALID_WINDOW_COUNT: usize = SPAN_RADIUS + 1;

/// Ratios to the baseline in this range count as 1, so stationary noise has constant thresholds.
const STEADY_RATIOS: Range<f32> = 0.8..1.12;

/// The minimum ratio. It keeps rounding errors in a silent range from becoming peaks.
const MIN_RATIO: f32 = 1.0 / 16.0;

/// How far one channel's noise level deviated from its baseline, the level of the entire recording.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NoiseChange {
    /// Samples whose threshold differed from the baseline's.
    pub sample_count: u64,
    /// The minimum ratio to the baseline.
    pub min_ratio: f32,
    /// The maximum ratio.
    pub max_ratio: f32,
}

/// Receives the levels of consecutive windows, and retains those that later windows depend on.
pub(super) struct NoiseTracker {
    baselines: Vec<f32>,
    /// The minimum level of each channel.
    floors: Vec<f32>,
    /// Each window's levels, from window `first_window` on.
    levels: VecDeque<Vec<f32>>,
    first_window: usize,
    pub changes: Vec<NoiseChange>,
}

impl NoiseTracker {
    pub fn new(baselines: &[f32], rounding_levels: &[f32]) -> Self {
        Self {
            baselines: baselines.to_vec(),
            floors: baselines
                .iter()
                .zip(rounding_levels)
                .map(|(baseline, level)| level.max(MIN_RATIO * baseline))
                .collect(),
            levels: VecDeque::new(),
            first_window: 0,
            changes: vec![NoiseChange { sample_count: 0, min_ratio: 1.0, max_ratio: 1.0 }; baselines.len()],
        }
    }

    /// Adds the next windows, as rows of channels.
    pub fn push_windows(&mut self, levels: &[f32]) {
        self.levels.extend(levels.chunks(self.baselines.len()).map(<[f32]>::to_vec));
    }

    pub fn count_windows(&self) -> usize {
        self.first_window + self.levels.len()
    }

    /// For the windows that overlap `read_range`, each channel's baseline divided by its level there, or `None` if all
    /// are 1. The changes within `samples` are recorded. Later calls must not start earlier.
    pub fn compute_scales(&mut self, read_range: &Range<u64>, samples: &Range<u64>) -> Option<Vec<f32>> {
        let window_len = NOISE_WINDOW_LEN as u64;
        let windows = (read_range.start / window_len) as usize..read_range.end.div_ceil(window_len) as usize;
        let unused_count = windows.start.saturating_sub(TRACKING_RADIUS + self.first_window);
        self.levels.drain(..unused_count);
        self.first_window += unused_count;

        let channel_count = self.baselines.len();
        let compute_channel = |channel: usize| self.compute_ratios(channel, &windows);
        let channels = (0..channel_count).into_par_iter().with_min_len(MIN_TRACKED_CHANNELS_PER_THREAD);
        let ratios: Vec<_> = channels.map(compute_channel).collect();
        let mut scales = None;
        for (channel, ratios) in ratios.into_iter().enumerate() {
            for (window, ratio) in windows.clone().zip(ratios).filter(|&(_, ratio)| ratio != 1.0) {
                let scales = scales.get_or_insert_with(|| vec![1.0; windows.len() * channel_count]);
                scales[(window - windows.start) * channel_count + channel] = ratio.recip();
                let (start, change) = (window as u64 * window_len, &mut self.changes[channel]);
                change.sample_count += samples.end.min(start + window_len).saturating_sub(samples.start.max(start));
                (change.min_ratio, change.max_ratio) = (change.min_ratio.min(ratio), change.max_ratio.max(ratio));
            }
        }
        scales
    }

    /// The level of each of `windows` is the maximum of the spans before, around and after it, so a threshold rises
    /// before the noise does, and one window with an artefact or a burst of spikes has no effect.
    fn compute_ratios(&self, channel: usize, windows: &Range<usize>) -> Vec<f32> {
        let baseline = self.baselines[channel];
        let trace: Vec<_> = self.levels.iter().map(|levels| levels[channel].max(0.0) / baseline).collect();
        let compute_span = |centre: usize| {
            let [start, end] = [centre.saturating_sub(SPAN_RADIUS), centre + SPAN_RADIUS + 1]
                .map(|window| window.saturating_sub(self.first_window).min(trace.len()));
            let (mut valid, mut count) = ([0.0; 2 * SPAN_RADIUS + 1], 0);
            for &ratio in trace[start..end].iter().filter(|ratio| ratio.is_normal()) {
                (valid[count], count) = (ratio, count + 1);
            }
            let valid = &mut valid[..count];
            let count_below = |limit: f32| valid.iter().filter(|&&ratio| ratio < limit).count();
            match count {
                _ if count < MIN_VALID_WINDOW_COUNT => None,
                _ if count_below(STEADY_RATIOS.start) <= count / 2 && count_below(STEADY_RATIOS.end) > count / 2 => {
                    Some(1.0)
                }
                _ => Some(*valid.select_nth_unstable_by(count / 2, f32::total_cmp).1),
            }
        };
        let first_centre = windows.start.saturating_sub(SPAN_RADIUS);
        let spans: Vec<_> = (first_centre..windows.end + SPAN_RADIUS).map(compute_span).collect();
        let compute_ratio = |window: usize| {
            let centres = [window.saturating_sub(SPAN_RADIUS), window, window + SPAN_RADIUS];
            let max_ratio = centres.into_iter().filter_map(|centre| spans[centre - first_centre]).reduce(f32::max);
            max_ratio.map_or(1.0, |ratio| ratio.max(self.floors[channel] / baseline))
        };
        windows.clone().map(compute_ratio).collect()
    }
}
