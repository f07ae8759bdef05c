//! W is estimated from the noise alone, regardless of spikes, silence and interference.

use std::f64::consts::TAU;

use dspk_ops::{
    CovarianceAccumulator, Device, Probe, Recording, Samples, WhitenOptions,
    events::{Source, noise_levels},
    pipeline::Pipeline,
    signal::{Band, Butterworth, Filter, Sample},
    whiten::{Covariance, Filtering, FitPlan, Neighbourhood, Preset},
};
use dspk_tests::{error_metrics::*, matrices::*, signals::*};
use faer::{Mat, Scale};

use crate::{
    Suite, add_tests, assert_error_contains,
    whiten::{SAMPLE_RATE, WhiteningResult, apply_high_pass, create_probe, fit_and_whiten, round_to_i16},
};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        spike_free_matrix_matches_masked_oracle,
        spike_mask_is_local_on_a_dense_probe,
        dense_spikes_raise_threshold_then_select_total_covariance,
        spike_free_fit_is_independent_of_partition,
        wide_probe_is_fitted_by_groups,
        silence_and_interference_are_excluded,
        line_noise_is_removed_at_drifting_frequencies,
        tones_and_regular_spikes_are_not_line_noise,
        reference_is_computed_in_microvolts,
        large_offsets_lose_no_precision,
        presets_zero_a_constant_channel,
    );
}

fn fit_counts(device: &Device, signal: &Mat<f64>, options: &WhitenOptions) -> WhiteningResult {
    fit_and_whiten(device, &round_to_i16(signal), &create_probe(signal.ncols()), options).unwrap()
}

fn create_total_options() -> WhitenOptions {
    WhitenOptions { covariance: Covariance::Total, ..Default::default() }
}

/// Irregular times, about `interval` apart.
fn generate_times(sample_count: usize, interval: usize, phase: usize) -> Vec<usize> {
    (100 + phase..sample_count - 200).step_by(interval).map(|time| time + time * 7919 % 97).collect()
}

fn spike_free_matrix_matches_masked_oracle(device: &Device) {
    let (mut signal, times) = (generate_noise(40_000, 12, 1), generate_times(40_000, 400, 0));
    add_spikes(&mut signal, &times, 5, 500.0, 2.0);
    let filtered = apply_high_pass(&to_matrix(&round_to_i16(&signal), 12));
    let rows: Vec<_> =
        (0..40_000usize).filter(|&row| times.iter().all(|&time| !(time - 38..time + 50).contains(&row))).collect();
    let lists = find_nearest_channels(&generate_two_column_positions(12), 32);
    let expected =
        compute_local_zca(&compute_covariance(&Mat::from_fn(rows.len(), 12, |i, j| filtered[(rows[i], j)])), &lists);
    let spike_free = fit_counts(device, &signal, &WhitenOptions::default());
    assert!(
        compute_relative_error(&spike_free.matrix, &expected) < 1e-2,
        "{}",
        compute_relative_error(&spike_free.matrix, &expected)
    );
    let report = spike_free.whitener.report();
    assert_eq!((report.covariance, &report.spike_thresholds[..]), (Covariance::SpikeFree, &[Some(5.0); 12][..]));
    assert!(report.spike_free_samples.unwrap().abs_diff(rows.len() as u64) < 2000 && report.fitted_samples == 40_000);

    let total = fit_counts(device, &signal, &create_total_options());
    assert!(compute_relative_error(&total.matrix, &compute_local_zca(&compute_covariance(&filtered), &lists)) < 2e-5);
    assert!(spike_free.output[(times[9], 5)] < 2.0 * total.output[(times[9], 5)] && total.output[(times[9], 5)] < 0.0);
    for options in [
        WhitenOptions { filter: Filtering::None, ..Default::default() },
        WhitenOptions { preset: Preset::Kilosort4, ..Default::default() },
    ] {
        assert_eq!(fit_counts(device, &signal, &options).whitener.report().covariance, Covariance::Total);
    }
}

fn spike_mask_is_local_on_a_dense_probe(device: &Device) {
    // Some unit is always firing, and each neighbourhood is spike-free for much of the time.
    let clean = generate_noise(24_000, 200, 2);
    let mut signal = clean.clone();
    (0..10)
        .for_each(|unit| add_spikes(&mut signal, &generate_times(24_000, 600, 60 * unit), 10 + 20 * unit, 450.0, 1.5));
    let expected = fit_counts(device, &clean, &create_total_options()).matrix;
    let actual = fit_counts(device, &signal, &WhitenOptions::default());
    assert_eq!(actual.whitener.report().spike_thresholds, [Some(5.0); 200]);
    let total = fit_counts(device, &signal, &create_total_options()).matrix;
    for centre in (10..200).step_by(20) {
        let footprint = Mat::from_fn(200, 1, |channel, _| (-(channel.abs_diff(centre) as f64) / 1.5).exp());
        let [spike_free_gain, total_gain] =
            [&actual.matrix, &total].map(|w| (w * &footprint).norm_l2() / (&expected * &footprint).norm_l2());
        assert!((0.9..1.1).contains(&spike_free_gain) && total_gain < 0.7, "{spike_free_gain}, {total_gain}");
    }
}

fn dense_spikes_raise_threshold_then_select_total_covariance(device: &Device) {
    for (amplitude, expected_threshold) in [(14.0, Some(20.0)), (60.0, None)] {
        let mut signal = generate_gaussian(30_000, 24, &mut create_rng(3)) * Scale(10.0);
        // Together the units leave no gap of 2 ms.
        for unit in 0..24 {
            add_spikes(
                &mut signal,
                &Vec::from_iter((100 + 31 * unit..29_900).step_by(31 * 24)),
                unit,
                10.0 * amplitude,
                0.1,
            );
        }
        let outcome = fit_counts(device, &signal, &WhitenOptions::default());
        let report = outcome.whitener.report();
        assert_eq!(report.spike_thresholds.first().copied().flatten(), expected_threshold);
        assert_eq!(report.covariance == Covariance::Total, expected_threshold.is_none());
        assert!(
            compute_relative_error(&outcome.matrix, &fit_counts(device, &signal, &create_total_options()).matrix)
                < 1e-4
        );
    }
}

fn spike_free_fit_is_independent_of_partition(device: &Device) {
    let mut signal = generate_noise(20_000, 70, 4);
    add_spikes(&mut signal, &generate_times(20_000, 500, 0), 9, 400.0, 2.0);
    add_spikes(&mut signal, &generate_times(20_000, 700, 50), 60, 400.0, 2.0);
    signal.get_mut(7000..7400, 33).fill(0.0);
    let samples = round_to_i16(&signal);
    let recording = Samples::new(&samples, 70, SAMPLE_RATE).unwrap();
    let options = WhitenOptions { block_samples: Some(1700), ..Default::default() };
    let plan = FitPlan::new(device, &recording, &create_probe(70), &options, &mut |_, _| ()).unwrap();
    let mut merged = CovarianceAccumulator::new();
    for range in [7133..20_000, 0..7133] {
        let moments = plan.accumulate(device, &recording, &[range], &mut |_, _| ()).unwrap();
        merged.merge(&serde_json::from_str(&serde_json::to_string(&moments).unwrap()).unwrap()).unwrap();
    }
    let (actual, expected) =
        (plan.finish(device, &merged).unwrap(), fit_counts(device, &signal, &WhitenOptions::default()));
    assert_eq!(actual.report().spike_free_samples, expected.whitener.report().spike_free_samples);
    assert!(compute_relative_error(&to_matrix(&actual.matrix(), 70), &expected.matrix) < 1e-5);
}

fn wide_probe_is_fitted_by_groups(device: &Device) {
    // The channels are in a permuted order along the probe, and one pair of neighbours is bridged.
    let (n, source) = (600, generate_noise(2500, 600, 5));
    let positions: Vec<_> = (0..n).map(|channel| generate_two_column_positions(n)[channel * 7 % n]).collect();
    let signal = Mat::from_fn(2500, n, |i, j| source[(i, j * 7 % n)].round());
    let options = WhitenOptions { neighbourhood: Neighbourhood::Nearest(12), ..create_total_options() };
    let outcome = fit_and_whiten(device, &round_to_i16(&signal), &Probe::from_positions(&positions), &options).unwrap();
    let expected = compute_local_zca(
        &compute_covariance(&subtract_median(&apply_high_pass(&signal))),
        &find_nearest_channels(&positions, 12),
    );
    assert!(compute_relative_error(&outcome.matrix, &expected) < 2e-5);
    assert_eq!(outcome.whitener.report().rank, n);
    let bridged = Mat::from_fn(2500, n, |i, j| source[(i, Some(j * 7 % n).filter(|&site| site != 301).unwrap_or(300))]);
    let outcome =
        fit_and_whiten(device, &round_to_i16(&bridged), &Probe::from_positions(&positions), &options).unwrap();
    assert_eq!(outcome.whitener.report().rank, n - 1);
}

fn silence_and_interference_are_excluded(device: &Device) {
    let mut active = generate_noise(120_000, 6, 6) * Scale(2.0);
    add_spikes(&mut active, &generate_times(120_000, 2100, 0), 2, 500.0, 1.0);
    let other = generate_gaussian(120_000, 6, &mut create_rng(7));
    for (other_level, other_end) in [(1.0, 90_000), (4.0, 36_000), (900.0, 30_000)] {
        let signal =
            Mat::from_fn(120_000, 6, |i, j| if i < other_end { other_level * other[(i, j)] } else { active[(i, j)] });
        let outcome = fit_counts(device, &signal, &WhitenOptions::default());
        let rms = outcome.output.get(91_000.., 5).norm_l2() / 29_000f64.sqrt();
        assert!((rms - 1.0).abs() < 0.05, "level {other_level}: {rms}");
        assert_eq!(outcome.whitener.report().silent_windows.is_empty(), other_level > 100.0);
    }
}

/// Pulses that repeat at `frequency`, which drifts by 0.004 Hz each second, with another shape on each channel.
fn generate_line_noise(sample_count: usize, channel_count: usize, frequency: f64) -> Mat<f64> {
    Mat::from_fn(sample_count, channel_count, |i, j| {
        let seconds = i as f64 / SAMPLE_RATE;
        let phase = TAU * (frequency + 0.002 * seconds) * seconds;
        (1..45).map(|order| 25.0 * (order as f64 * (phase + j as f64) + (j * j) as f64).cos()).sum()
    })
}

fn line_noise_is_removed_at_drifting_frequencies(device: &Device) {
    let (mut clean, times) = (generate_noise(50_000, 5, 8), generate_times(50_000, 4100, 300));
    add_spikes(&mut clean, &times, 2, 900.0, 1.0);
    let expected = fit_counts(device, &clean, &WhitenOptions::default());
    assert_eq!(expected.whitener.report().line_frequency, None);
    for (frequency, nominal) in [(60.03, 60.0), (49.92, 50.0)] {
        let mut signal = &clean + generate_line_noise(50_000, 5, frequency);
        signal.get_mut(20_000..21_000, 4).fill(0.0);
        let actual = fit_counts(device, &signal, &WhitenOptions::default());
        assert_eq!(actual.whitener.report().line_frequency, Some(nominal));
        assert_eq!(actual.output.get(19_872..21_128, 4).norm_max(), 0.0);
        // A spike in the template would appear as an echo one period later.
        let is_compared =
            |i: usize, j: usize| actual.output[(i, j)] != 0.0 && times.iter().all(|time| time.abs_diff(i) > 45);
        let error = Mat::from_fn(50_000, 5, |i, j| {
            if is_compared(i, j) { actual.output[(i, j)] - expected.output[(i, j)] } else { 0.0 }
        });
        assert!(
            error.norm_l2() < 0.3 * 250_000f64.sqrt() && compute_max_abs(&error) < 3.5,
            "{}",
            compute_max_abs(&error)
        );
        let samples = round_to_i16(&signal);
        let recording = Samples::new(&samples, 5, SAMPLE_RATE).unwrap();
        let device_whitener = actual.whitener.on(device).unwrap();
        let invalid_samples = device_whitener.pipeline().find_invalid_samples(&recording, &mut |_, _| ()).unwrap();
        assert_eq!(invalid_samples.counts[..4], [256; 4]);
        let excerpt = device_whitener.read_excerpt(&recording, 29_000..46_000).unwrap();
        assert!(
            compute_relative_error(&to_matrix(&excerpt[1], 5), &actual.output.get(29_000..46_000, ..).to_owned())
                < 1e-3
        );
        assert_error_contains(actual.whitener.causal(device, 30), "line noise");
        let unfiltered = fit_counts(device, &signal, &WhitenOptions { keeps_line_noise: true, ..Default::default() });
        assert_eq!(unfiltered.whitener.report().line_frequency, None);
    }
}

fn tones_and_regular_spikes_are_not_line_noise(device: &Device) {
    let mut signal =
        generate_noise(30_000, 4, 9) + Mat::from_fn(30_000, 4, |i, j| 40.0 * j as f64 * (TAU * i as f64 / 30.0).sin());
    add_spikes(&mut signal, &Vec::from_iter((100..29_000).step_by(3000)), 0, 900.0, 0.3);
    assert_eq!(fit_counts(device, &signal, &WhitenOptions::default()).whitener.report().line_frequency, None);
}

fn reference_is_computed_in_microvolts(device: &Device) {
    let gains: Vec<_> = (0..33).map(|channel| [2.34, 0.78, 4.68][channel % 3]).collect();
    let (private, shared) = (generate_noise(3000, 33, 10), generate_gaussian(3000, 1, &mut create_rng(11)));
    let counts = Mat::from_fn(3000, 33, |i, j| ((3.0 * private[(i, j)] + 300.0 * shared[(i, 0)]) / gains[j]).round());
    let mut with_gains = create_probe(33);
    with_gains.channels.iter_mut().zip(&gains).for_each(|(channel, &gain)| channel.microvolts_per_count = Some(gain));
    let outcome = fit_and_whiten(device, &round_to_i16(&counts), &with_gains, &WhitenOptions::default()).unwrap();
    let referenced = subtract_median(&apply_high_pass(&Mat::from_fn(3000, 33, |i, j| counts[(i, j)] * gains[j])));
    let expected = Mat::from_fn(3000, 33, |i, j| referenced[(i, j)] / gains[j]) * outcome.matrix.transpose();
    assert!(compute_relative_error(&outcome.output, &expected) < 2e-5);
}

fn large_offsets_lose_no_precision(device: &Device) {
    fn check_type<S: Sample>(device: &Device, signal: &Mat<f64>, convert: impl Fn(f64, usize) -> S) {
        let samples: Vec<_> =
            (0..signal.nrows() * 6).map(|index| convert(signal[(index / 6, index % 6)], index % 6)).collect();
        let recording = &Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
        for filter in [Filtering::Auto, Filtering::None] {
            let options = WhitenOptions { filter, block_samples: Some(1500), ..Default::default() };
            let (actual, expected) = (
                fit_and_whiten(device, &samples, &create_probe(6), &options).unwrap(),
                fit_counts(device, signal, &options),
            );
            assert!(compute_relative_error(&actual.output, &expected.output) < 1e-4, "{filter:?}");
            let [mut actual_causal, mut expected_causal] = [0; 2].map(|_| vec![0.0; 600]);
            actual.whitener.causal(device, 64).unwrap().process(&samples[..600], &mut actual_causal).unwrap();
            expected
                .whitener
                .causal(device, 64)
                .unwrap()
                .process(&round_to_i16(signal)[..600], &mut expected_causal)
                .unwrap();
            assert!(compute_relative_error(&to_matrix(&actual_causal, 6), &to_matrix(&expected_causal, 6)) < 1e-4);
        }
        let raw = Pipeline::new(device, &recording.layout(), &Vec::from_iter((0..6).map(Some))).unwrap();
        let levels = noise_levels(Source::Stretches { pipeline: &raw, recording, stretches: &[0..4000; 1] }).unwrap();
        let expected_level = dspk_tests::events::compute_noise_level(&Vec::from_iter(signal.col(3).iter().copied()));
        assert!((f64::from(levels[3]) - expected_level).abs() < 1e-3);
        let filter = Filter::new(device, &Butterworth { order: 3, band: Band::HighPass(300.0) }, SAMPLE_RATE).unwrap();
        let filtered = raw.then(filter).unwrap().read(recording, 0..4000).unwrap().to_vec().unwrap();
        assert!(compute_relative_error(&to_matrix(&filtered, 6), &apply_high_pass(signal)) < 1e-5);
    }
    let signal = to_matrix(&round_to_i16(&generate_noise(4000, 6, 12)), 6);
    check_type(device, &signal, |value, channel| value as i32 + [2_000_000_000, -77_777_777, 5][channel % 3]);
    check_type(device, &signal, |value, channel| value + [-3e11, 123_456_789.125, 0.0][channel % 3]);
}

fn presets_zero_a_constant_channel(device: &Device) {
    let mut signal = generate_noise(6000, 9, 13);
    signal.col_mut(4).fill(-17.0);
    for preset in [Preset::Kilosort4, Preset::SpikeInterface] {
        let outcome = fit_counts(device, &signal, &WhitenOptions { preset, ..Default::default() });
        assert_eq!((&outcome.whitener.report().dead_channels[..], outcome.output.col(4).norm_max()), (&[4][..], 0.0));
        assert!((outcome.output.col(5).norm_l2() / 6000f64.sqrt() - 1.0).abs() < 0.05);
    }
}
