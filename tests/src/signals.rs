//! Signal generators, and reference implementations of the filters, references and whitening.
//!
//! Signals are matrices of samples × channels.

use std::f64::consts::PI;

use dspk_ops::signal::{Band, Butterworth};
use faer::{Mat, Scale, c64};

use crate::{
    error_metrics::compute_spectral_function,
    matrices::{create_rng, generate_gaussian},
};

/// Noise of about 25 counts, correlated between neighbouring channels.
pub fn generate_noise(sample_count: usize, channel_count: usize, seed: u64) -> Mat<f64> {
    let mixing = Mat::from_fn(channel_count, channel_count, |i, j| {
        15.0 * 0.5f64.powi(i.abs_diff(j) as i32) * (1.0 + (j % 3) as f64 / 4.0)
    });
    generate_gaussian(sample_count, channel_count, &mut create_rng(seed)) * mixing
}

/// Two columns of channels, with 20 µm between rows.
pub fn generate_two_column_positions(channel_count: usize) -> Vec<[f64; 2]> {
    (0..channel_count).map(|channel| [(channel % 2 * 32) as f64, (channel / 2 * 20) as f64]).collect()
}

/// The `count` nearest channels to each channel. Ties go to the lower index.
pub fn find_nearest_channels(positions: &[[f64; 2]], count: usize) -> Vec<Vec<usize>> {
    let find_nearest = |centre: &[f64; 2]| {
        let compute_distance = |i: usize| (positions[i][0] - centre[0]).powi(2) + (positions[i][1] - centre[1]).powi(2);
        let mut others: Vec<_> = (0..positions.len()).collect();
        others.sort_by(|&a, &b| compute_distance(a).total_cmp(&compute_distance(b)));
        others.truncate(count);
        others
    };
    positions.iter().map(find_nearest).collect()
}

/// A digital Butterworth filter as a cascade of (1 − zero z⁻¹) / (1 − pole z⁻¹), and a gain.
pub struct PolesAndZeros {
    stages: Vec<(c64, c64)>,
    gain: f64,
}

impl PolesAndZeros {
    /// By the bilinear transform of the analogue prototype.
    pub fn from_design(design: &Butterworth, rate: f64) -> Self {
        let (one, order) = (c64::new(1.0, 0.0), design.order);
        let prewarp = |cutoff: f64| (PI * cutoff / rate).tan();
        let prototype = (0..order).map(|k| c64::cis(PI * (2 * k + order + 1) as f64 / (2 * order) as f64));
        let (analogue, unit_gain_angle): (Vec<(c64, c64)>, f64) = match design.band {
            Band::HighPass(cutoff) => (prototype.map(|pole| (one, prewarp(cutoff) / pole)).collect(), PI),
            Band::LowPass(cutoff) => (prototype.map(|pole| (-one, prewarp(cutoff) * pole)).collect(), 0.0),
            Band::BandPass(lower, upper) | Band::BandStop(lower, upper) => {
                let (width, square) = (prewarp(upper) - prewarp(lower), prewarp(upper) * prewarp(lower));
                let (centre, is_band_pass) = (2.0 * square.sqrt().atan(), matches!(design.band, Band::BandPass(..)));
                let zeros = if is_band_pass { [one, -one] } else { [c64::cis(centre), c64::cis(-centre)] };
                let split_pole = |pole: c64| {
                    let root = (pole * pole * width * width - 4.0 * square).sqrt();
                    [(zeros[0], (pole * width + root) / 2.0), (zeros[1], (pole * width - root) / 2.0)]
                };
                (prototype.flat_map(split_pole).collect(), if is_band_pass { centre } else { 0.0 })
            }
        };
        let stages: Vec<_> = analogue.into_iter().map(|(zero, pole)| (zero, (one + pole) / (one - pole))).collect();
        let delay = c64::cis(-unit_gain_angle);
        let response: c64 = stages.iter().map(|(zero, pole)| (one - zero * delay) / (one - pole * delay)).product();
        Self { stages, gain: 1.0 / response.norm() }
    }

    /// Forward, from the steady state of the first sample.
    pub fn filter_causal(&self, signal: &[f64]) -> Vec<f64> {
        let mut values: Vec<_> = signal.iter().map(|&x| c64::new(x, 0.0)).collect();
        for &(zero, pole) in &self.stages {
            let mut input = values[0];
            let mut output = input * (1.0 - zero) / (1.0 - pole);
            for value in &mut values {
                output = *value - zero * input + pole * output;
                input = std::mem::replace(value, output);
            }
        }
        values.iter().map(|value| value.re * self.gain).collect()
    }

    /// Forward and backward, over an odd reflection of both ends.
    pub fn filter_zero_phase(&self, signal: &[f64]) -> Vec<f64> {
        filter_forward_backward(signal, self.stages.len(), |values| self.filter_causal(values))
    }
}

/// Applies `filter_causal`, of this `order`, forward and backward over an odd reflection of both ends.
pub fn filter_forward_backward(signal: &[f64], order: usize, filter_causal: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    let (last, padding) = (signal.len() - 1, (3 * (order + 1)).min(signal.len() - 1));
    let before = (1..=padding).rev().map(|i| 2.0 * signal[0] - signal[i]);
    let after = (1..=padding).map(|i| 2.0 * signal[last] - signal[last - i]);
    let mut forward = filter_causal(&before.chain(signal.iter().copied()).chain(after).collect::<Vec<_>>());
    forward.reverse();
    filter_causal(&forward).into_iter().rev().skip(padding).take(signal.len()).collect()
}

/// The difference equations of `biquads`, from the steady state of the first sample.
pub fn filter_direct_form(biquads: &[[f64; 6]], signal: &[f64]) -> Vec<f64> {
    biquads.iter().fold(signal.to_vec(), |input, &[b0, b1, b2, a0, a1, a2]| {
        let (mut x, mut y) = ([input[0]; 2], [input[0] * (b0 + b1 + b2) / (a0 + a1 + a2); 2]);
        let filter_sample = |&value: &f64| {
            let output = (b0 * value + b1 * x[0] + b2 * x[1] - a1 * y[0] - a2 * y[1]) / a0;
            (x, y) = ([value, x[0]], [output, y[0]]);
            output
        };
        input.iter().map(filter_sample).collect()
    })
}

/// Upsamples by `up` with zeros, convolves, and decimates by `down` from the central tap on.
pub fn convolve_signal(signal: &[f64], taps: &[f64], up: usize, down: usize) -> Vec<f64> {
    let mut full = vec![0.0; signal.len() * up + taps.len()];
    for (sample, value) in signal.iter().enumerate() {
        full[sample * up..].iter_mut().zip(taps).for_each(|(sum, tap)| *sum += value * tap);
    }
    full[(taps.len() - 1) / 2..][..signal.len() * up].iter().copied().step_by(down).collect()
}

/// Resamples with a Kaiser window of β = 5 over ten zero crossings of the sinc on each side.
pub fn resample_signal(signal: &[f64], up: usize, down: usize) -> Vec<f64> {
    let divisor = (1..=up).rfind(|&factor| up.is_multiple_of(factor) && down.is_multiple_of(factor)).unwrap();
    let (up, down) = (up / divisor, down / divisor);
    let compute_bessel = |x: f64| (0..16).map(|k| (x * (PI * (f64::from(k) + 0.5) / 16.0).cos()).exp()).sum::<f64>();
    let compute_tap = |index: usize| {
        let lag = index as f64 / up.max(down) as f64 - 10.0;
        compute_bessel(5.0 * (1.0 - lag * lag / 100.0).sqrt()) * if lag == 0.0 { PI } else { (PI * lag).sin() / lag }
    };
    let taps: Vec<_> = (0..=20 * up.max(down)).map(compute_tap).collect();
    let scale = up as f64 / taps.iter().sum::<f64>();
    convolve_signal(signal, &taps, up, down).iter().map(|value| value * scale).collect()
}

/// Applies `transform` to each channel.
pub fn map_channels(signal: &Mat<f64>, transform: impl Fn(&[f64]) -> Vec<f64>) -> Mat<f64> {
    let channels: Vec<_> = (0..signal.ncols()).map(|channel| transform(signal.col_as_slice(channel))).collect();
    Mat::from_fn(channels.first().map_or(0, Vec::len), signal.ncols(), |i, j| channels[j][i])
}

/// The middle value, or the mean of the middle two.
pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A mean or a median.
pub type CentreFn = fn(Vec<f64>) -> f64;

/// Subtracts from each sample the centre of its channel's neighbours, if it has any.
pub fn subtract_neighbours(signal: &Mat<f64>, neighbours: &[Vec<usize>], compute_centre: CentreFn) -> Mat<f64> {
    Mat::from_fn(signal.nrows(), signal.ncols(), |i, j| match &neighbours[j][..] {
        [] => signal[(i, j)],
        list => signal[(i, j)] - compute_centre(list.iter().map(|&other| signal[(i, other)]).collect()),
    })
}

/// Subtracts from each sample the median across channels.
pub fn subtract_median(signal: &Mat<f64>) -> Mat<f64> {
    let medians: Vec<_> = signal.row_iter().map(|row| compute_median(row.iter().copied().collect())).collect();
    Mat::from_fn(signal.nrows(), signal.ncols(), |i, j| signal[(i, j)] - medians[i])
}

/// Centred, and divided by the number of samples.
pub fn compute_covariance(signal: &Mat<f64>) -> Mat<f64> {
    let centred = map_channels(signal, |values| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values.iter().map(|value| value - mean).collect()
    });
    centred.transpose() * &centred * Scale(1.0 / signal.nrows() as f64)
}

/// Each channel's row from the inverse square root of its neighbourhood's covariance.
pub fn compute_local_zca(covariance: &Mat<f64>, neighbours: &[Vec<usize>]) -> Mat<f64> {
    let mut matrix = Mat::zeros(neighbours.len(), neighbours.len());
    for (centre, list) in neighbours.iter().enumerate() {
        let block = Mat::from_fn(list.len(), list.len(), |i, j| covariance[(list[i], list[j])]);
        let root = compute_spectral_function(&block, |value| value.sqrt().recip());
        let local_index = list.iter().position(|&channel| channel == centre).unwrap();
        list.iter().enumerate().for_each(|(j, &channel)| matrix[(centre, channel)] = root[(local_index, j)]);
    }
    matrix
}

/// Adds a biphasic spike with a trough of `amplitude` at each of `times`. It falls by 1/e every `decay` channels from
/// `centre`.
pub fn add_spikes(signal: &mut Mat<f64>, times: &[usize], centre: usize, amplitude: f64, decay: f64) {
    let compute_gaussian = |lag: f64, mean: f64, width: f64| (-((lag - mean) / width).powi(2)).exp();
    let channel_count = signal.ncols();
    for (&time, channel) in times.iter().flat_map(|time| (0..channel_count).map(move |channel| (time, channel))) {
        let scale = amplitude * (-(channel.abs_diff(centre) as f64) / decay).exp();
        for row in time - 20..time + 45 {
            let lag = row as f64 - time as f64;
            signal[(row, channel)] +=
                scale * (0.4 * compute_gaussian(lag, 14.0, 8.0) - compute_gaussian(lag, 0.0, 4.0));
        }
    }
}
