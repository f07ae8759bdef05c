//! From the moments of groups of live channels to their whitening matrix.

use dspk_core::{Device, Real, Result};

use super::{
    FitPlan, Neighbourhood, Preset, Report, checks::check_sufficient_data, conditioning::Conditioning,
    groups::GroupMoments, precision::select_f64_relative_error, stages::SparseRows,
};
use crate::{
    CovarianceAccumulator,
    dense::{LocalZca, NullSpace, Uncertainty, WhiteningOptions, whitening_matrices},
    signal::windows::compute_quantile,
    tuning::pipeline::LOCAL_ZCA_BATCH_ORDER,
};

/// The variance of rounding to integers.
const QUANTISATION_VARIANCE: f64 = 1.0 / 12.0;

/// Noise with less than this multiple of the rounding's variance, about one count, has real directions as weak as that.
const MIN_RESOLVED_VARIANCE: f64 = 12.0;

/// Under this multiple, the noise rarely changes a sample, and a channel's variance understates its errors.
const MIN_DITHERED_VARIANCE: f64 = 3.0;

/// Normalises covariances, so that the result is independent of the data's unit and stays within the range of f32.
struct Scaling {
    unit: f64,
    /// Both sorters' presets use uncentred second moments.
    keeps_mean: bool,
}

impl Scaling {
    fn get_entry(&self, moments: &CovarianceAccumulator, row: usize, column: usize) -> f64 {
        let mean = if self.keeps_mean { moments.mean()[row] * moments.mean()[column] } else { 0.0 };
        (moments.covariance()[row * moments.channels() + column] + mean) / self.unit / self.unit
    }

    /// The covariance among the channels of `moments` at `indices`.
    fn extract_matrix<F: Real>(&self, moments: &CovarianceAccumulator, indices: &[usize]) -> Vec<F> {
        let extract_row =
            |&row: &usize| indices.iter().map(move |&column| F::from_f64(self.get_entry(moments, row, column)));
        indices.iter().flat_map(extract_row).collect()
    }
}

/// W among the live channels. `overview` has the moments of all of them. Writes the rank and thresholds to `report`.
pub(super) fn solve_whitening_matrix(
    device: &Device, plan: &FitPlan, groups: &[GroupMoments], overview: Option<&CovarianceAccumulator>,
    report: &mut Report,
) -> Result<SparseRows> {
    let is_standard = plan.conditioning.preset == Preset::Standard;
    let mut scaling = Scaling { unit: 1.0, keeps_mean: !is_standard };
    let list_variances = |&(_, moments): &GroupMoments| {
        (0..moments.channels()).map(|channel| scaling.get_entry(moments, channel, channel)).collect::<Vec<_>>()
    };
    let variances: Vec<_> = groups.iter().flat_map(list_variances).collect();
    let max_variance = variances.iter().copied().fold(0.0, f64::max);
    check_sufficient_data(max_variance > 0.0, "no signal is left after the filter and the reference")?;
    scaling.unit = 2f64.powi((max_variance.log2() / 2.0).ceil() as i32);

    if is_standard {
        set_rounding_thresholds(&plan.conditioning, compute_quantile(variances, 0.5), report)?;
    }
    let relative_error = select_f64_relative_error(device, &plan.conditioning, groups)?;
    let options = WhiteningOptions {
        epsilon: report.epsilon / scaling.unit.powi(2),
        null_space: if is_standard { NullSpace::Zero } else { NullSpace::Amplify },
        uncertainty: Uncertainty { relative_error, noise_floor: report.noise_floor / scaling.unit.powi(2) },
        ..WhiteningOptions::default()
    };
    let compute = if relative_error.is_some() { compute_rows::<f64> } else { compute_rows::<f32> };
    compute(device, plan, groups, overview, &scaling, &options, report)
}

/// Sets the noise floor or raises ε in `report`, from the median channel's `variance`.
fn set_rounding_thresholds(conditioning: &Conditioning, variance: f64, report: &mut Report) -> Result<()> {
    let sections = conditioning.filter.map(|design| design.to_sections(conditioning.layout.sample_rate)).transpose()?;
    let rounding_variance =
        QUANTISATION_VARIANCE * sections.as_ref().map_or(1.0, |sections| sections.compute_noise_gain());
    if !conditioning.layout.sample_type.is_float() && variance >= MIN_RESOLVED_VARIANCE * rounding_variance {
        // With this factor a direction is retained only if it has at least as much signal as rounding.
        report.noise_floor = 2.0 * rounding_variance;
    }
    let resolutions = conditioning.invalid_criteria.iter().map(|criteria| criteria.resolution.into()).collect();
    let step_variance = rounding_variance * compute_quantile(resolutions, 0.5).powi(2);
    if sections.is_some() && variance < MIN_DITHERED_VARIANCE * step_variance {
        report.epsilon = report.epsilon.max(step_variance);
    }
    Ok(())
}

/// The rows of W, computed in `F`. Writes the rank and the deficient channels to `report`.
fn compute_rows<F: Real>(
    device: &Device, plan: &FitPlan, groups: &[GroupMoments], overview: Option<&CovarianceAccumulator>,
    scaling: &Scaling, options: &WhiteningOptions, report: &mut Report,
) -> Result<SparseRows> {
    let (live, lists) = (plan.conditioning.list_live_channels(), plan.get_neighbour_lists());
    let max_len = groups.iter().map(|(group, _)| group.members.len()).max().unwrap_or(1);
    let batch_len = if lists.is_some() { LOCAL_ZCA_BATCH_ORDER / max_len } else { groups.len() };
    let mut rows = vec![Vec::new(); live.len()];
    for batch in groups.chunks(batch_len.max(1)) {
        let members: Vec<_> = batch.iter().flat_map(|(group, _)| group.members.iter().copied()).collect();
        let order = members.len();
        let crosses_shanks = |row: usize, column: usize| {
            report.neighbourhood == Neighbourhood::Shank && live[members[row]].shank != live[members[column]].shank
        };
        // The centres' indices in the batch, and their neighbours'. Any other member is its own only neighbour.
        let (mut centres, mut batch_lists) = (Vec::new(), vec![Vec::new(); order]);
        let (mut matrix, mut offset) = (vec![F::zero(); order * order], 0);
        for (group, moments) in batch {
            let len = group.members.len();
            for (row, column) in (0..len * len).map(|index| (index / len, index % len)) {
                if !crosses_shanks(offset + row, offset + column) {
                    matrix[(offset + row) * order + offset + column] =
                        F::from_f64(scaling.get_entry(moments, row, column));
                }
            }
            let find_index = |channel: &usize| group.members.binary_search(channel).ok().map(|index| offset + index);
            for (&centre, index) in group.centres.iter().filter_map(|centre| Some((centre, find_index(centre)?))) {
                centres.push(index);
                batch_lists[index] = lists.iter().flat_map(|lists| &lists[centre]).filter_map(find_index).collect();
            }
            offset += len;
        }
        let covariance = device.upload(&matrix, &[order, order])?;
        let weights = if lists.is_none() {
            let global = whitening_matrices(&covariance, options)?;
            report.rank = global.ranks()[0];
            global.matrices
        } else {
            let local = LocalZca::new(device, &batch_lists, options)?.fit(&covariance)?;
            let ranks = local.ranks();
            let is_deficient = |&&index: &&usize| {
                ranks[index] < batch_lists[index].len() + usize::from(!batch_lists[index].contains(&index))
            };
            let deficient = centres.iter().filter(is_deficient).map(|&index| plan.conditioning.live[members[index]]);
            report.deficient_channels.extend(deficient);
            local.matrices
        };
        let weights = weights.into_host()?;
        let mut offset = 0;
        for (group, _) in batch {
            let end = offset + group.members.len();
            for &index in centres.iter().filter(|index| (offset..end).contains(index)) {
                let row = group.members.iter().zip(&weights[index * order..][offset..end]);
                let unscaled = row.map(|(&member, &weight)| (member, (weight.into() / scaling.unit) as f32));
                rows[members[index]] = unscaled.filter(|&(_, weight)| weight != 0.0).collect();
            }
            offset = end;
        }
    }
    if lists.is_some() {
        report.deficient_channels.sort_unstable();
        let compute_rank = |moments: &CovarianceAccumulator, indices: &[usize]| {
            options.uncertainty.compute_rank(&scaling.extract_matrix::<F>(moments, indices), indices.len())
        };
        report.rank = match overview {
            Some(moments) => compute_rank(moments, &Vec::from_iter(0..live.len()))?,
            None => sum_group_ranks(groups, live.len(), compute_rank)?,
        };
    }
    check_sufficient_data(report.rank > 0, "no signal is left above the rounding of the samples").map(|()| rows)
}

/// The directions that each group's centres add to those of its members that are centres of earlier groups.
fn sum_group_ranks(
    groups: &[GroupMoments], live_count: usize,
    compute_rank: impl Fn(&CovarianceAccumulator, &[usize]) -> Result<usize>,
) -> Result<usize> {
    let (mut is_counted, mut rank) = (vec![false; live_count], 0);
    for (group, moments) in groups {
        let compute_counted_rank = |is_counted: &[bool]| {
            let indices = (0..group.members.len()).filter(|&index| is_counted[group.members[index]]);
            compute_rank(moments, &Vec::from_iter(indices))
        };
        let earlier_rank = compute_counted_rank(&is_counted)?;
        group.centres.iter().for_each(|&centre| is_counted[centre] = true);
        rank += compute_counted_rank(&is_counted)?.saturating_sub(earlier_rank);
    }
    Ok(rank)
}
