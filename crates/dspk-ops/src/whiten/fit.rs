//! From a plan and its moments to a whitener.

use dspk_core::{Device, Result, checks::check_length};

use super::{
    Covariance, FitPlan, WhitenOptions, Whitener, checks::check_sufficient_data, groups::ChannelGroup,
    solve::solve_whitening_matrix,
};
use crate::{CovarianceAccumulator, Probe, Recording};

impl Whitener {
    /// Fits `probe`'s channels of `recording`.
    pub fn fit(device: &Device, recording: &dyn Recording, probe: &Probe, options: &WhitenOptions) -> Result<Self> {
        let plan = FitPlan::new(device, recording, probe, options, &mut |_, _| ())?;
        plan.finish(device, &plan.accumulate(device, recording, plan.stretches(), &mut |_, _| ())?)
    }
}

impl FitPlan {
    /// Solves for W.
    pub fn finish(&self, device: &Device, moments: &CovarianceAccumulator) -> Result<Whitener> {
        self.validate()?;
        moments.check_sizes()?;
        let (live_count, mut report) = (self.conditioning.live.len(), self.report.clone());
        let (planned_groups, group_moments) = (&self.selection.groups, moments.get_groups());
        let has_groups = !group_moments.is_empty()
            && group_moments.iter().map(|(members, _)| members).eq(planned_groups.iter().map(|group| &group.members))
            && group_moments.iter().all(|(_, moments)| moments.samples() > 1);
        let all_channels = ChannelGroup::from_members(Vec::from_iter(0..live_count));
        let groups: Vec<_> = if has_groups {
            planned_groups.iter().zip(group_moments.iter().map(|(_, moments)| moments)).collect()
        } else {
            let reason = "a fit needs at least two samples that are valid on all live channels";
            check_sufficient_data(moments.samples() > 1, reason)?;
            check_length("channels in the accumulator, as in the plan", live_count, moments.channels())?;
            (report.covariance, report.spike_thresholds) = (Covariance::Total, Vec::new());
            vec![(&all_channels, moments)]
        };
        let min_sample_count = groups.iter().map(|(_, moments)| moments.samples()).min();
        report.fitted_samples = moments.samples();
        report.spike_free_samples = min_sample_count.filter(|_| report.covariance == Covariance::SpikeFree);
        let is_complete = moments.channels() == live_count && Some(moments.samples()) >= min_sample_count;
        let rows = solve_whitening_matrix(device, self, &groups, is_complete.then_some(moments), &mut report)?;

        let mut conditioning = self.conditioning.clone();
        for (group, moments) in groups.iter().filter(|_| !self.conditioning.offsets.is_empty()) {
            let means = group.members.iter().zip(moments.mean());
            let centre_means = means.filter(|(member, _)| group.centres.binary_search(member).is_ok());
            centre_means.for_each(|(&member, &mean)| conditioning.offsets[member] = mean);
        }
        Ok(Whitener::new(conditioning, rows, report))
    }
}
