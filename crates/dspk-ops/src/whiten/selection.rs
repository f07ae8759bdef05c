//! The samples of a block that each covariance is estimated from.

use std::ops::Range;

use dspk_core::{Buffer, Result};
use serde::{Deserialize, Serialize};

use super::{checks::check_stored_data, groups::ChannelGroup};
use crate::{
    Recording,
    covariance::groups::ExcludedRows,
    invalid::{ChannelRun, Mask},
    pipeline::{Pipeline, get_rows},
    signal::{
        crop_rows,
        noise::{NOISE_WINDOW_LEN, find_crossings},
    },
};

/// In noise levels. A group with too few spike-free samples uses the next threshold, and after the last all samples.
const SPIKE_THRESHOLDS: [f32; 3] = [5.0, 10.0, 20.0];

/// Samples this close to a crossing belong to its spike.
const SPIKE_RADIUS_SECONDS: f64 = 1e-3;

/// A group has enough spike-free samples if they satisfy either pair: a minimum fraction of its valid samples, and a
/// minimum count per channel.
const SUFFICIENT_SAMPLES: [(f64, f64); 2] = [(0.02, 200.0), (1.0 / 3.0, 20.0)];

/// The samples that are included, apart from the windows that screening excluded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Selection {
    /// Empty if one covariance covers all channels.
    pub groups: Vec<ChannelGroup>,
    /// For each live channel, in noise levels, or `None` to keep its spikes. Empty if all spikes are included.
    pub spike_thresholds: Vec<Option<f32>>,
    /// Channels that are invalid so often that their invalid samples count as zeros, with their valid fractions.
    pub intermittent_channels: Vec<(usize, f64)>,
}

/// A conditioned block, and the samples on each live channel that are excluded.
pub(super) struct MarkedBlock {
    pub block: Buffer<f32>,
    pub invalid_runs: Vec<ChannelRun>,
    pub spike_runs: Vec<ChannelRun>,
}

impl Selection {
    /// Deserialised values are untrusted.
    pub fn validate(&self, live_count: usize) -> Result<()> {
        let are_groups_valid = self.groups.iter().all(|ChannelGroup { members, centres }| {
            members.is_sorted_by(|a, b| a < b)
                && members.last().is_some_and(|&last| last < live_count)
                && centres.iter().all(|centre| members.binary_search(centre).is_ok())
        });
        let is_valid = are_groups_valid
            && self.intermittent_channels.iter().all(|&(channel, fraction)| channel < live_count && fraction > 0.0);
        check_stored_data(is_valid, "plan", format_args!("its groups do not match its {live_count} live channels"))
    }

    /// Reads `samples` of the `pipeline`, whose first `live_count` channels are live.
    pub fn read_block(
        &self, pipeline: &Pipeline, recording: &dyn Recording, samples: &Range<u64>, live_count: usize,
    ) -> Result<MarkedBlock> {
        let has_thresholds = self.spike_thresholds.iter().any(Option::is_some);
        let radius = (SPIKE_RADIUS_SECONDS * pipeline.sample_rate()).round() as u64;
        let crossing_range = samples.start.saturating_sub(radius)..samples.end + radius;
        // Noise windows are aligned to the start of the recording, so that no threshold depends on the block.
        let window_len = NOISE_WINDOW_LEN as u64;
        let noise_range = (crossing_range.start / window_len).saturating_sub(1) * window_len
            ..recording.layout().samples.min((crossing_range.end.div_ceil(window_len) + 1) * window_len);
        let read_range = if has_thresholds { noise_range } else { samples.clone() };
        let (block, mask) = pipeline.read_masked(recording, read_range.clone())?;

        let mut invalid_runs = pipeline.list_invalid_runs(mask.as_ref(), samples)?;
        invalid_runs.retain(|run| self.intermittent_channels.iter().all(|&(channel, _)| channel != run.channel));
        let mut spike_runs = Vec::new();
        if has_thresholds {
            let get_threshold =
                |channel: usize| self.spike_thresholds.get(channel).copied().flatten().unwrap_or(f32::MAX);
            let thresholds: Vec<_> = (0..pipeline.channels()).map(get_threshold).collect();
            let words = find_crossings(&block, &pipeline.device().upload_vector(&thresholds)?)?;
            spike_runs = Mask::new(words, read_range.start, block.shape()[0]).list_runs(&crossing_range, live_count)?;
            for run in &mut spike_runs {
                run.samples = run.samples.start.saturating_sub(radius)..run.samples.end + radius;
            }
        }
        Ok(MarkedBlock { block: crop_rows(&block, get_rows(samples, read_range.start))?, invalid_runs, spike_runs })
    }

    /// For each group, the rows in `shared` and those of `runs` on any of its members.
    pub fn exclude_runs<'a>(
        &self, shared: &ExcludedRows, runs: impl Iterator<Item = &'a ChannelRun>, live_count: usize,
    ) -> Vec<ExcludedRows> {
        let mut channel_groups = vec![Vec::new(); live_count];
        for (index, group) in self.groups.iter().enumerate() {
            group.members.iter().for_each(|&member| channel_groups[member].push(index));
        }
        let mut excluded = vec![shared.clone(); self.groups.len()];
        for run in runs {
            channel_groups[run.channel].iter().for_each(|&index| excluded[index].insert(&run.samples));
        }
        excluded
    }

    /// Sets the lowest thresholds that leave each group enough of a fit's `sample_count`, as estimated on `excerpts`.
    pub fn select_thresholds(
        &mut self, pipeline: &Pipeline, recording: &dyn Recording, excerpts: &[Range<u64>], sample_count: u64,
        live_count: usize,
    ) -> Result<()> {
        self.spike_thresholds = vec![Some(SPIKE_THRESHOLDS[0]); live_count];
        for level_index in 0..SPIKE_THRESHOLDS.len() {
            // Each group's valid samples, and those of them that are spike-free.
            let mut counts = vec![[0.0; 2]; self.groups.len()];
            let count_block = |samples: &Range<u64>| {
                let MarkedBlock { invalid_runs, spike_runs, .. } =
                    self.read_block(pipeline, recording, samples, live_count)?;
                let no_rows = ExcludedRows::new(samples);
                Ok([&[][..], &spike_runs]
                    .map(|runs| self.exclude_runs(&no_rows, invalid_runs.iter().chain(runs), live_count)))
            };
            pipeline.for_each_block(recording, excerpts, &mut |_, _| (), count_block, |[invalid, combined]| {
                for (counts, excluded) in counts.iter_mut().zip(invalid.iter().zip(&combined)) {
                    counts[0] += excluded.0.count_included() as f64;
                    counts[1] += excluded.1.count_included() as f64;
                }
                Ok(())
            })?;
            let mut is_converged = true;
            for (group, [valid_count, clean_count]) in self.groups.iter().zip(counts) {
                let per_channel = clean_count / valid_count * sample_count as f64 / group.members.len() as f64;
                let is_sufficient =
                    |&(fraction, count): &(f64, f64)| clean_count >= fraction * valid_count && per_channel >= count;
                if clean_count < valid_count && !SUFFICIENT_SAMPLES.iter().any(is_sufficient) {
                    is_converged = false;
                    let next_threshold = SPIKE_THRESHOLDS.get(level_index + 1).copied();
                    group.members.iter().for_each(|&member| self.spike_thresholds[member] = next_threshold);
                }
            }
            if is_converged {
                break;
            }
        }
        Ok(())
    }
}
