//! The list of a recording's invalid samples.

use std::{collections::BTreeMap, mem, ops::Range};

use serde::{Deserialize, Serialize};

use super::ChannelRun;
use crate::ranges::{append_range, join_ranges};

/// The maximum length of the list, which bounds its memory.
const MAX_PERIOD_COUNT: usize = 100_000;

/// Samples `start..end`, which are invalid on `channels`, and valid on those just before and after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InvalidPeriod {
    /// The first sample.
    pub start: u64,
    /// The sample after the last.
    pub end: u64,
    /// Half-open ranges, in ascending order.
    pub channels: Vec<Range<usize>>,
}

/// The invalid samples among those that were read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InvalidSamples {
    /// The count for each channel. It is empty if detection was disabled.
    pub counts: Vec<u64>,
    /// In order of their start. At most 100,000 are listed.
    pub periods: Vec<InvalidPeriod>,
    /// Whether there were more periods than that. The counts are complete even then.
    pub is_truncated: bool,
}

impl InvalidSamples {
    /// Clears the entries of the `removed` channels, whose output is always zero.
    pub(crate) fn remove_channels(&mut self, removed: &[usize]) {
        if removed.iter().all(|&channel| self.counts.get(channel).is_none_or(|&count| count == 0)) {
            return;
        }
        removed.iter().for_each(|&channel| self.counts[channel] = 0);
        for period in &mut self.periods {
            let channels = period.channels.iter().cloned().flatten().filter(|&channel| self.counts[channel] > 0);
            period.channels = join_ranges(channels.map(|channel| channel..channel + 1));
        }
        self.periods.retain(|period| !period.channels.is_empty());
    }
}

/// Merges the runs of consecutive blocks into an [`InvalidSamples`].
pub(crate) struct InvalidCollector {
    /// The channel of the report for each channel of the runs.
    report_channels: Vec<usize>,
    /// Each channel's latest run, which the next block may extend.
    open_runs: Vec<Range<u64>>,
    periods: BTreeMap<(u64, u64), Vec<Range<usize>>>,
    result: InvalidSamples,
}

impl InvalidCollector {
    /// All of `report_channels` are below `channel_count`.
    pub fn new(report_channels: Vec<usize>, channel_count: usize) -> Self {
        let result = InvalidSamples { counts: vec![0; channel_count], ..InvalidSamples::default() };
        Self { open_runs: vec![0..0; report_channels.len()], report_channels, periods: BTreeMap::new(), result }
    }

    pub fn add_runs(&mut self, runs: Vec<ChannelRun>) {
        for ChannelRun { channel, samples } in runs {
            if self.open_runs[channel].end == samples.start {
                self.open_runs[channel].end = samples.end;
            } else {
                self.close_run(channel);
                self.open_runs[channel] = samples;
            }
        }
    }

    fn close_run(&mut self, channel: usize) {
        let (Range { start, end }, channel) = (mem::take(&mut self.open_runs[channel]), self.report_channels[channel]);
        self.result.counts[channel] += end - start;
        if start == end {
            return;
        }
        if self.periods.len() < MAX_PERIOD_COUNT || self.periods.contains_key(&(start, end)) {
            append_range(self.periods.entry((start, end)).or_default(), channel..channel + 1);
        } else {
            self.result.is_truncated = true;
        }
    }

    pub fn finish(mut self) -> InvalidSamples {
        (0..self.open_runs.len()).for_each(|channel| self.close_run(channel));
        for ((start, end), mut unordered) in self.periods {
            unordered.sort_unstable_by_key(|range| range.start);
            self.result.periods.push(InvalidPeriod { start, end, channels: join_ranges(unordered) });
        }
        self.result
    }
}
