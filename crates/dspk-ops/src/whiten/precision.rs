//! Selects the precision in which W is solved for.

use dspk_core::{Device, Result};

use super::{checks::check_supported, conditioning::Conditioning, groups::GroupMoments};
use crate::{
    cholesky::settings::ENTRY_ERROR_EPSILONS,
    covariance::collinearity::{COLLINEAR_FRACTION, Residual, compute_residuals},
    dense::Uncertainty,
    signal::SampleType,
};

/// A residual under this fraction of the median of its window is a null direction, as of two bridged channels.
const MIN_NOISE_RATIO: f64 = 1e-2;

/// f32 resolves a channel whose independent fraction is this many times the rank floor.
const F32_MARGIN: f64 = 8.0;

/// The relative error with which to solve in f64, or `None` if f32 resolves the noise of every channel.
///
/// The accumulator reduces collinear blocks in f64. The error of any other block is that of f32, on a variance of at
/// most the independent variance divided by [`COLLINEAR_FRACTION`].
pub(super) fn select_f64_relative_error(
    device: &Device, conditioning: &Conditioning, groups: &[GroupMoments],
) -> Result<Option<f64>> {
    let (live, mut min_fraction) = (conditioning.list_live_channels(), 1.0);
    // Other sample types are exact, or have their offset removed before they are rounded to f32.
    let is_rounded_with_mean = conditioning.layout.sample_type == SampleType::Float32;
    for (group, moments) in groups {
        let kinds: Vec<_> = group.members.iter().map(|&member| live[member].kind).collect();
        let means: Vec<_> = moments.mean().iter().map(|&mean| if is_rounded_with_mean { mean } else { 0.0 }).collect();
        let windows = compute_residuals(moments.covariance(), &means);
        min_fraction = windows.map(|window| find_min_noise_fraction(&window, &kinds)).fold(min_fraction, f64::min);
    }
    if min_fraction >= COLLINEAR_FRACTION {
        return Ok(None);
    }
    if device.capabilities().has_float64 {
        return Ok(Some(ENTRY_ERROR_EPSILONS * f64::from(f32::EPSILON) * min_fraction / COLLINEAR_FRACTION));
    }
    let max_len = groups.iter().map(|(group, _)| group.members.len()).max().unwrap_or(1);
    let f32_floor = f64::from(Uncertainty::default().compute_relative_floor::<f32>(max_len)?);
    let reason = format_args!(
        "the rank cannot be determined in float32, and {device} has no float64: only {min_fraction:.1e} of a channel's \
         variance is independent of the other channels. Subtract a common reference, or use the cuda or cpu runtime"
    );
    check_supported(min_fraction > F32_MARGIN * f32_floor, "whitening this recording", reason).map(|()| None)
}

/// The minimum `fraction` among the residuals of a window that are as large as noise of their channel's kind.
fn find_min_noise_fraction(window: &[Residual], kinds: &[u32]) -> f64 {
    let list_signals = || window.iter().filter(|residual| residual.is_signal);
    let is_noise = |residual: &&Residual| {
        let same_kind = list_signals().filter(|other| kinds[other.channel] == kinds[residual.channel]);
        let mut variances: Vec<_> = same_kind.map(|other| other.variance).collect();
        variances.sort_by(f64::total_cmp);
        residual.variance >= MIN_NOISE_RATIO * variances[(variances.len() - 1) / 2]
    };
    let collinear = list_signals().filter(|residual| residual.fraction < COLLINEAR_FRACTION);
    collinear.filter(is_noise).map(|residual| residual.fraction).fold(1.0, f64::min)
}
