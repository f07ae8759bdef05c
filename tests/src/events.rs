//! Quantiles by sorting, and peaks by exhaustive comparison. Signals are matrices of samples × channels.

use dspk_ops::{
    Probe,
    events::{Exclusion, PeakOptions, Sign},
};
use faer::Mat;

/// NumPy's default quantile.
pub fn compute_quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = fraction * (sorted.len() - 1) as f64;
    let (lower, upper) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    lower + (upper - lower) * position.fract()
}

/// The median absolute deviation as NumPy computes it in f32, in standard deviations of a Gaussian.
pub fn compute_noise_level(values: &[f64]) -> f64 {
    let median = compute_quantile(values, 0.5) as f32;
    let deviations: Vec<_> = values.iter().map(|&value| f64::from((value as f32 - median).abs())).collect();
    compute_quantile(&deviations, 0.5) / 0.674_489_750_196_081_7
}

/// Whether two channels of a planar probe are neighbours.
pub fn are_neighbours(probe: &Probe, a: usize, b: usize, radius: f64) -> bool {
    let (a, b) = (probe.channels[a], probe.channels[b]);
    let (from, to) = (a.position.unwrap(), b.position.unwrap());
    !a.excluded && !b.excluded && a.shank == b.shank && (from[0] - to[0]).hypot(from[1] - to[1]) <= radius
}

/// A sample, or 0 beyond the ends.
pub fn get_padded_sample(signal: &Mat<f64>, sample: i64, channel: usize) -> f64 {
    if (0..signal.nrows() as i64).contains(&sample) { signal[(sample as usize, channel)] } else { 0.0 }
}

/// The sample and channel of each peak.
pub fn find_peaks(
    signal: &Mat<f64>, probe: &Probe, sample_rate: f64, noise: &[f32], options: &PeakOptions,
) -> Vec<(u64, u32)> {
    let exclusion_len = (options.exclusion_ms * sample_rate / 1000.0) as i64;
    let get_threshold = |channel: usize| f64::from(noise[channel]) * options.threshold;
    let get_ratio =
        |&(sample, channel): &(i64, usize)| get_padded_sample(signal, sample, channel).abs() / get_threshold(channel);
    let is_extreme = |&(sample, channel): &(i64, usize), radius: i64| {
        let value = get_padded_sample(signal, sample, channel);
        let get_excess =
            |offset: i64| value.abs() - value.signum() * get_padded_sample(signal, sample + offset, channel);
        let has_requested_sign = options.sign == Sign::Both || (options.sign == Sign::Positive) == (value > 0.0);
        has_requested_sign && (1..=radius).all(|offset| get_excess(-offset) > 0.0 && get_excess(offset) >= 0.0)
    };
    let live_samples = (0..signal.nrows() as i64)
        .flat_map(|sample| (0..signal.ncols()).map(move |channel| (sample, channel)))
        .filter(|&(_, channel)| noise[channel] > 0.0 && !probe.channels[channel].excluded);
    let peaks: Vec<_> = match options.exclusion {
        Exclusion::ByChannel => {
            live_samples.filter(|position| get_ratio(position) > 1.0 && is_extreme(position, exclusion_len)).collect()
        }
        Exclusion::Radius(radius) => {
            let candidates: Vec<_> =
                live_samples.filter(|position| get_ratio(position) >= 1.0 && is_extreme(position, 1)).collect();
            let suppresses = |other: &(i64, usize), candidate: &(i64, usize)| {
                (other.0 - candidate.0).abs() <= exclusion_len
                    && are_neighbours(probe, other.1, candidate.1, radius)
                    && (get_ratio(other), -other.0) > (get_ratio(candidate), -candidate.0)
            };
            candidates
                .iter()
                .copied()
                .filter(|candidate| !candidates.iter().any(|other| suppresses(other, candidate)))
                .collect()
        }
    };
    peaks.into_iter().map(|(sample, channel)| (sample as u64, channel as u32)).collect()
}
