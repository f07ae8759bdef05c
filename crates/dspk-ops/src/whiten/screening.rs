//! Finds the channels and the windows that would bias a fit.

use std::{collections::HashMap, ops::Range};

use dspk_core::Result;
use rayon::prelude::*;

use super::{
    checks::check_supported,
    silence::find_silent_windows,
    window_stats::{find_extremes, is_usable},
};
use crate::{
    Channel,
    ranges::join_ranges,
    signal::windows::{Window, compute_quantile},
};

/// A channel with less than this fraction of its kind's median noise is dead.
const DEAD_NOISE_RATIO: f64 = 1.0 / 20.0;

/// So is a channel that has signal in less than this fraction of the windows.
const MIN_USABLE_FRACTION: f64 = 0.1;

/// So is one that is flat in most windows and repeats this fraction of its samples in the others, as a trigger does.
const TRIGGER_REPEAT_FRACTION: f64 = 0.9;

/// A window in which a channel has this many times its median variance has an artefact. A spike
/// would need an amplitude of about 100 standard deviations.
const ARTEFACT_VARIANCE_RATIO: f64 = 144.0;

/// So does a window in which three quarters of the channels have this many times the variance of
/// their upper-quartile window, on a probe too large for one spike to span so many.
const COMMON_VARIANCE_RATIO: f64 = 16.0;
const MIN_COMMON_CHANNEL_COUNT: usize = 16;

/// The square of a smaller signal underflows in f32.
const MIN_RANGE: f64 = 1e-16;

/// Indices are those of the channels that were screened.
#[derive(Default)]
pub(super) struct ScreeningResult {
    pub digital: Vec<usize>,
    pub dead: Vec<usize>,
    pub live: Vec<usize>,
    /// Each channel's typical standard deviation after filtering.
    pub noise: Vec<f64>,
    /// Each channel's mean after filtering, over the windows that are not excluded.
    pub means: Vec<f64>,
    /// Live channels whose flat windows would leave too few complete ones, each with its fraction of usable windows.
    pub intermittent: Vec<(usize, f64)>,
    pub flat: Vec<Range<u64>>,
    pub silent: Vec<Range<u64>>,
    pub artefacts: Vec<Range<u64>>,
    /// The silent windows, and those with or beside an artefact, into which the filter rings.
    pub excluded: Vec<Range<u64>>,
}

/// With `excludes_flat`, a window with a flat live channel is excluded entirely.
pub(super) fn screen_windows(windows: &[Window], channels: &[Channel], excludes_flat: bool) -> Result<ScreeningResult> {
    let mut result = ScreeningResult::default();
    let analogue = result.find_analogue_channels(windows, channels)?;

    // A gap, in which most channels are flat, carries no information on any channel's noise.
    let has_signal = |window: &Window| {
        window.has_min_length()
            && 2 * analogue.iter().filter(|&&channel| is_usable(window, channel)).count() >= analogue.len()
    };
    let recorded_indices: Vec<_> =
        (0..windows.len()).into_par_iter().filter(|&index| has_signal(&windows[index])).collect();
    let recorded: Vec<_> = recorded_indices.iter().map(|&index| &windows[index]).collect();
    let (mut is_silent, flags) = (vec![false; windows.len()], find_silent_windows(&recorded, &analogue));
    recorded_indices.iter().zip(flags).for_each(|(&index, flag)| is_silent[index] = flag);
    let active: Vec<_> =
        recorded_indices.iter().filter(|&&index| !is_silent[index]).map(|&index| &windows[index]).collect();

    let (medians, quartiles): (Vec<_>, Vec<_>) =
        (0..channels.len()).into_par_iter().map(|channel| estimate_variances(&active, channel)).unzip();
    result.noise = medians.iter().map(|variance| variance.sqrt()).collect();
    result.find_live_channels(&analogue, channels);
    if !excludes_flat {
        result.find_intermittent_channels(&active);
    }
    let is_excluded = result.classify_windows(windows, &medians, &quartiles, &is_silent, excludes_flat);
    let compute_mean = |channel: usize| {
        let included = windows.iter().zip(&is_excluded).filter(|&(_, &is_excluded)| !is_excluded);
        let all_stats = included.map(|(window, _)| window.channels[channel]);
        let (sum, count) = all_stats.fold((0.0, 0.0), |(sum, count), stats| {
            (sum + f64::from(stats.valid_count) * f64::from(stats.mean), count + f64::from(stats.valid_count))
        });
        sum / f64::max(count, 1.0)
    };
    result.means = (0..channels.len()).into_par_iter().map(compute_mean).collect();
    Ok(result)
}

/// The median and the upper quartile of `channel`'s variance in `windows`, or zeros if it has no sustained signal.
fn estimate_variances(windows: &[&Window], channel: usize) -> (f64, f64) {
    let usable: Vec<_> = windows.iter().filter(|window| is_usable(window, channel)).collect();
    let is_trigger = 2 * usable.len() < windows.len()
        && compute_quantile(usable.iter().map(|window| window.get_repeat_fraction(channel)).collect(), 0.5)
            > TRIGGER_REPEAT_FRACTION;
    if is_trigger || (usable.len() as f64) < MIN_USABLE_FRACTION * windows.len() as f64 {
        return (0.0, 0.0);
    }
    let variances: Vec<_> = usable.iter().map(|window| window.channels[channel].variance.into()).collect();
    (compute_quantile(variances.clone(), 0.5), compute_quantile(variances, 0.75))
}

impl ScreeningResult {
    /// Lists the constant and the digital channels, and returns the others.
    fn find_analogue_channels(&mut self, windows: &[Window], channels: &[Channel]) -> Result<Vec<usize>> {
        let measure_channel = |channel: usize| {
            let mut all_stats = windows.iter().map(|window| &window.channels[channel]);
            let [min, max] = find_extremes(windows, channel);
            let is_extreme = |level: f32| level == min || level == max;
            let is_finite = all_stats.clone().all(|stats| stats.variance.is_finite());
            let is_two_valued = all_stats
                .all(|stats| !stats.has_third_level && is_extreme(stats.min_value) && is_extreme(stats.max_value));
            (is_finite, is_two_valued, f64::from(max) - f64::from(min))
        };
        let measurements: Vec<_> = (0..channels.len()).into_par_iter().map(measure_channel).collect();
        let (mut analogue, mut ranges) = (Vec::new(), Vec::new());
        for (channel, (is_finite, is_two_valued, range)) in measurements.into_iter().enumerate() {
            let reason = "it has values too large to square in float32: is the sample type right?";
            check_supported(is_finite, format_args!("whitening channel {}", channels[channel].column), reason)?;
            if range == 0.0 {
                self.dead.push(channel);
            } else if is_two_valued {
                self.digital.push(channel);
            } else {
                analogue.push(channel);
                ranges.push(range);
            }
        }
        let range = compute_quantile(ranges, 0.5);
        let reason = format_args!("they vary by {range:.1e}, too little to square: is the sample type right?");
        check_supported(analogue.is_empty() || range > MIN_RANGE, "whitening these samples", reason)?;
        Ok(analogue)
    }

    fn find_live_channels(&mut self, analogue: &[usize], channels: &[Channel]) {
        let has_gains = channels.iter().all(|channel| channel.microvolts_per_count.is_some());
        let get_noise = |channel: usize| {
            self.noise[channel] * channels[channel].microvolts_per_count.filter(|_| has_gains).map_or(1.0, f64::abs)
        };
        let mut kinds = HashMap::<_, Vec<_>>::new();
        for &channel in analogue.iter().filter(|&&channel| self.noise[channel] > 0.0) {
            kinds.entry(channels[channel].kind).or_default().push(get_noise(channel));
        }
        let median_noise: HashMap<_, _> =
            kinds.into_iter().map(|(kind, noise)| (kind, compute_quantile(noise, 0.5))).collect();
        let is_live = |&&channel: &&usize| {
            let median = median_noise.get(&channels[channel].kind);
            median.is_some_and(|median| get_noise(channel) >= DEAD_NOISE_RATIO * median)
        };
        let (live, dead): (_, Vec<_>) = analogue.iter().partition(is_live);
        self.live = live;
        self.dead.extend(dead);
        self.dead.sort_unstable();
    }

    fn find_intermittent_channels(&mut self, windows: &[&Window]) {
        let list_unusable = |&channel: &usize| {
            (channel, (0..windows.len()).filter(|&index| !is_usable(windows[index], channel)).collect::<Vec<_>>())
        };
        let mut unusable: Vec<_> = self.live.par_iter().map(list_unusable).collect();
        unusable.sort_by_key(|(_, indices)| indices.len());
        // The fraction of the windows that are usable on each channel and all before it.
        let (mut is_complete, mut complete_count) = (vec![true; windows.len()], windows.len());
        let mut complete_fractions = Vec::new();
        for (_, indices) in &unusable {
            complete_count -= indices.iter().filter(|&&index| std::mem::take(&mut is_complete[index])).count();
            complete_fractions.push(complete_count as f64 / windows.len() as f64);
        }
        if complete_fractions.last().is_some_and(|&fraction| fraction < MIN_USABLE_FRACTION) {
            // The other channels then leave nearly all windows, so each of these retains about its usable fraction.
            let first = complete_fractions.partition_point(|&fraction| fraction >= 1.0 - MIN_USABLE_FRACTION);
            let get_fraction =
                |(channel, indices): (usize, Vec<_>)| (channel, 1.0 - indices.len() as f64 / windows.len() as f64);
            self.intermittent = unusable.drain(first..).map(get_fraction).collect();
        }
    }

    /// Lists the windows of each class, and returns which are excluded.
    fn classify_windows(
        &mut self, windows: &[Window], medians: &[f64], quartiles: &[f64], is_silent: &[bool], excludes_flat: bool,
    ) -> Vec<bool> {
        let live = &self.live;
        let count_above = |window: &Window, factor: f64, levels: &[f64]| {
            let is_above = |&&channel: &&usize| f64::from(window.channels[channel].variance) > factor * levels[channel];
            live.iter().filter(is_above).count()
        };
        let has_artefact = |window: &Window| {
            count_above(window, ARTEFACT_VARIANCE_RATIO, medians) > 0
                || (live.len() >= MIN_COMMON_CHANNEL_COUNT
                    && 4 * count_above(window, COMMON_VARIANCE_RATIO, quartiles) >= 3 * live.len())
        };
        let get_flags = |window: &Window| (live.iter().any(|&channel| window.is_flat(channel)), has_artefact(window));
        let (is_flat, is_artefact): (Vec<_>, Vec<_>) = windows.par_iter().map(get_flags).unzip();
        let is_corrupt = |index: usize| is_artefact[index] || (excludes_flat && is_flat[index]);
        let are_adjacent = |a: usize, b: usize| windows[a].samples.end == windows[b].samples.start;
        let is_near_corrupt = |index: usize| {
            is_corrupt(index)
                || (index > 0 && are_adjacent(index - 1, index) && is_corrupt(index - 1))
                || (index + 1 < windows.len() && are_adjacent(index, index + 1) && is_corrupt(index + 1))
        };
        // Where artefacts are frequent, only the windows adjacent to them remain.
        let excludes_adjacent =
            4 * (0..windows.len()).filter(|&index| !is_near_corrupt(index)).count() >= windows.len();
        let is_rejected = |index: usize| if excludes_adjacent { is_near_corrupt(index) } else { is_corrupt(index) };
        let is_excluded: Vec<_> = (0..windows.len()).map(|index| is_silent[index] || is_rejected(index)).collect();
        let list_ranges = |flags: &[bool]| {
            join_ranges(windows.iter().zip(flags).filter(|&(_, &flag)| flag).map(|(window, _)| window.samples.clone()))
        };
        (self.flat, self.artefacts) = (list_ranges(&is_flat), list_ranges(&is_artefact));
        (self.silent, self.excluded) = (list_ranges(is_silent), list_ranges(&is_excluded));
        is_excluded
    }
}
