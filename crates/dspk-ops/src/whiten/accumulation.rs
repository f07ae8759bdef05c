//! The moments of a planned fit.

use std::ops::Range;

use dspk_core::{Device, Result};

use super::{FitPlan, Progress, selection::MarkedBlock};
use crate::{
    CovarianceAccumulator, Recording,
    covariance::groups::{ExcludedRows, compute_group_moments},
    pipeline::{check_layout, check_match},
};

/// With channel groups, the dense covariance covers at most this many live channels. Its cost is quadratic in the
/// channel count, and only reports use it.
pub(super) const MAX_OVERVIEW_CHANNEL_COUNT: usize = 512;

impl FitPlan {
    /// The moments of the valid conditioned samples in `stretches`, without the windows that screening excluded.
    ///
    /// The accumulator's mean and covariance include spikes. Where W comes from groups of channels, it also contains
    /// each group's moments, and the former then cover at most the first 512 live channels.
    pub fn accumulate(
        &self, device: &Device, recording: &dyn Recording, stretches: &[Range<u64>], progress: Progress,
    ) -> Result<CovarianceAccumulator> {
        let (expected, actual) = (self.conditioning.layout, recording.layout());
        check_layout(&expected, &actual)?;
        check_match(actual.samples == expected.samples, "the recording's length", expected.samples, actual.samples)?;
        self.validate()?;
        self.check_fit_ranges(stretches)?;
        let pipeline = self.build_pipeline(device)?;
        let live_count = self.conditioning.live.len();
        let accumulate_block = |samples: &Range<u64>| {
            let mut excluded = ExcludedRows::new(samples);
            self.report.left_out.iter().for_each(|range| excluded.insert(range));
            if excluded.count_included() == 0 {
                return Ok(CovarianceAccumulator::new());
            }
            self.compute_moments(&self.selection.read_block(&pipeline, recording, samples, live_count)?, excluded)
        };
        let mut moments = CovarianceAccumulator::new();
        pipeline.for_each_block(recording, stretches, progress, accumulate_block, |block| moments.merge(&block))?;

        // Zeros shrink a channel's variance by its valid fraction.
        let mut scales = vec![1.0; live_count];
        for &(channel, valid_fraction) in &self.selection.intermittent_channels {
            scales[channel] = valid_fraction.sqrt().recip();
        }
        moments.transform_channels(&scales, &self.conditioning.offsets);
        Ok(moments)
    }

    fn compute_moments(&self, marked: &MarkedBlock, mut excluded: ExcludedRows) -> Result<CovarianceAccumulator> {
        let MarkedBlock { block, invalid_runs, spike_runs } = marked;
        let (live_count, has_groups) = (self.conditioning.live.len(), !self.selection.groups.is_empty());
        let overview_count = if has_groups { live_count.min(MAX_OVERVIEW_CHANNEL_COUNT) } else { live_count };
        let group_rows = self.selection.exclude_runs(&excluded, invalid_runs.iter().chain(spike_runs), live_count);
        let groups = self.selection.groups.iter().map(|group| &group.members[..]);
        let group_moments = compute_group_moments(block, &groups.zip(&group_rows).collect::<Vec<_>>())?;

        invalid_runs.iter().filter(|run| run.channel < overview_count).for_each(|run| excluded.insert(&run.samples));
        let included_count = excluded.count_included() as usize;
        let overview = if included_count == 0 {
            CovarianceAccumulator::new()
        } else if overview_count < live_count {
            compute_group_moments(block, &[(&Vec::from_iter(0..overview_count), &excluded)])?.remove(0)
        } else {
            let weights = (included_count < block.shape()[0]).then(|| excluded.to_weights());
            CovarianceAccumulator::from_block(block, weights.as_deref(), live_count)?
        };
        Ok(overview.with_groups(self.selection.groups.iter().map(|group| group.members.clone()).zip(group_moments)))
    }
}
