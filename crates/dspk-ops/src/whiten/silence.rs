//! Finds the windows in which nothing was connected. They must not set the noise level, even if they are the majority.

use super::window_stats::is_usable;
use crate::{
    pipeline::select_evenly,
    signal::windows::{Window, compute_quantile},
};

/// The median variance of this many channels represents a window.
const SAMPLED_CHANNEL_COUNT: u64 = 32;

/// The loud level is this quantile of the minimum level in each run of this many consecutive windows.
const SUSTAINED_WINDOW_COUNT: usize = 25;
const LOUD_QUANTILE: f64 = 0.95;

/// A quiet window has less than this fraction of the loud level's variance.
const QUIET_VARIANCE_RATIO: f64 = 1.0 / 25.0;

/// A spike deviates by this many standard deviations of its window, which Gaussian noise does in 2e-5 of them.
const SPIKE_DEVIATION: f32 = 5.5;
const MIN_SPIKE_FRACTION: f64 = 1e-3;

/// Noise below this many steps of the resolution is attributed to the ADC.
const MAX_ADC_NOISE_STEPS: f32 = 3.0;

/// For each of `windows`, whether it is silent on the `channels`.
///
/// Quiet windows beside sustained loud ones are either silence beside signal, or signal beside interference. They are
/// silence if they have no spikes, and the loud ones have spikes or are the majority, or their noise is the ADC's.
pub(super) fn find_silent_windows(windows: &[&Window], channels: &[usize]) -> Vec<bool> {
    let sampled_channels: Vec<_> =
        select_evenly(SAMPLED_CHANNEL_COUNT, channels.len() as u64).map(|index| channels[index as usize]).collect();
    let get_usable_variance = |window: &Window, channel: usize| {
        is_usable(window, channel).then(|| f64::from(window.channels[channel].variance))
    };
    let compute_median = |&channel: &usize| {
        compute_quantile(windows.iter().filter_map(|window| get_usable_variance(window, channel)).collect(), 0.5)
    };
    let median_variances: Vec<_> = sampled_channels.iter().map(compute_median).collect();
    let compute_level = |window: &&Window| {
        let medians = sampled_channels.iter().zip(&median_variances);
        let ratios = medians.filter_map(|(&channel, median)| Some(get_usable_variance(window, channel)? / median));
        compute_quantile(ratios.filter(|ratio| ratio.is_finite()).collect(), 0.5)
    };
    let levels: Vec<_> = windows.iter().map(compute_level).collect();
    let sustained = levels.windows(SUSTAINED_WINDOW_COUNT).map(|run| run.iter().copied().fold(f64::INFINITY, f64::min));
    let loud_level = compute_quantile(sustained.collect(), LOUD_QUANTILE);
    let is_quiet: Vec<_> = levels.iter().map(|&level| level < QUIET_VARIANCE_RATIO * loud_level).collect();
    let quiet_count = is_quiet.iter().filter(|&&is_quiet| is_quiet).count();
    if quiet_count == 0 {
        return is_quiet;
    }

    // The fractions of the quiet or of the loud windows' channels that have a spike, and that have ADC noise.
    let measure_fractions = |selects_quiet: bool| {
        let (mut count, mut spike_count, mut adc_count) = (0.0, 0.0, 0.0);
        // The filter rings from a loud window into the quiet one beside it.
        for (window, _) in windows[1..].iter().zip(is_quiet.windows(3)).filter(|&(_, run)| run == [selects_quiet; 3]) {
            let usable_channels = channels.iter().filter(|&&channel| is_usable(window, channel));
            for stats in usable_channels.map(|&channel| window.channels[channel]) {
                let deviation = stats.variance.sqrt();
                count += 1.0;
                spike_count += f64::from(stats.max_deviation > SPIKE_DEVIATION * deviation.max(stats.min_change));
                adc_count += f64::from(deviation < MAX_ADC_NOISE_STEPS * stats.min_change);
            }
        }
        (spike_count / count, adc_count / count)
    };
    let ((quiet_spike_fraction, adc_fraction), (loud_spike_fraction, _)) =
        (measure_fractions(true), measure_fractions(false));
    let is_silence = quiet_spike_fraction < MIN_SPIKE_FRACTION
        && (loud_spike_fraction >= MIN_SPIKE_FRACTION || 2 * quiet_count < windows.len() || adc_fraction > 0.5);
    if is_silence { is_quiet } else { vec![false; windows.len()] }
}
