//! Recordings that other tools whiten incorrectly. Each must give a correct result with the default options.

use dspk_ops::{
    Device, Probe, WhitenOptions,
    signal::Sample,
    whiten::{Filtering, Referencing},
};
use dspk_tests::{error_metrics::*, signals::*};
use faer::{Mat, Scale};

use crate::{
    Suite, add_tests, assert_error_contains,
    whiten::{WhiteningResult, apply_high_pass, create_probe, fit_and_whiten, round_to_i16},
};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        output_is_independent_of_input_unit,
        full_scale_input_and_offsets_preserve_accuracy,
        null_direction_of_average_reference_is_not_amplified,
        bridged_channels_are_not_amplified,
        fewer_samples_than_channels_give_reduced_rank,
        dead_and_digital_channels_are_treated_as_excluded,
        dead_channel_threshold_is_per_kind,
        coincident_channels_get_distinct_filters,
        shanks_are_whitened_independently,
        each_sample_is_accumulated_once,
        one_hertz_high_pass_is_stable,
        tetrode_spikes_are_preserved_and_not_classified_as_artefacts,
        artefacts_and_gaps_do_not_bias_matrix,
        wrong_sample_type_returns_error_with_hint,
    );
}

fn whiten_with_defaults<S: Sample>(device: &Device, samples: &[S], probe: &Probe) -> WhiteningResult {
    fit_and_whiten(device, samples, probe, &WhitenOptions::default()).unwrap()
}

fn generate_counts(sample_count: usize, channel_count: usize, seed: u64) -> Mat<f64> {
    to_matrix(&round_to_i16(&generate_noise(sample_count, channel_count, seed)), channel_count)
}

fn output_is_independent_of_input_unit(device: &Device) {
    let signal = generate_counts(3000, 40, 1);
    let expected = whiten_with_defaults(device, &round_to_i16(&signal), &create_probe(40));
    for unit in [1.95e-7, 1e-14, 1e6] {
        let scaled =
            whiten_with_defaults(device, &flatten_matrices::<f32>(&[&signal * Scale(unit)]), &create_probe(40));
        assert!(compute_relative_error(&scaled.output, &expected.output) < 1e-5);
        assert!(compute_relative_error(&(scaled.matrix * Scale(unit)), &expected.matrix) < 1e-5);
    }
}

fn full_scale_input_and_offsets_preserve_accuracy(device: &Device) {
    let signal = generate_counts(3000, 40, 2);
    let expected = whiten_with_defaults(device, &round_to_i16(&signal), &create_probe(40));
    let max_gain = (32_767.0 / compute_max_abs(&signal)).floor();
    let add_offset = |level: f64| &signal + Mat::from_fn(3000, 40, |_, j| if j % 2 == 0 { level } else { -level });
    for changed in [add_offset(2000.0), add_offset(32_500.0), &signal * Scale(max_gain)] {
        assert!(
            compute_relative_error(
                &whiten_with_defaults(device, &round_to_i16(&changed), &create_probe(40)).output,
                &expected.output
            ) < 1e-5
        );
    }
}

/// The output has unit variance in `rank` directions, and none in the others.
#[track_caller]
fn assert_rank(actual: &WhiteningResult, rank: usize) {
    assert_eq!(actual.whitener.report().rank, rank);
    let spectrum = compute_eigenvalues(&compute_covariance(&actual.output));
    assert!(spectrum[..rank].iter().all(|value| (value - 1.0).abs() < 1e-2), "{spectrum:?}");
    assert!(spectrum[rank..].iter().all(|value| value.abs() < 1e-3), "{spectrum:?}");
}

fn null_direction_of_average_reference_is_not_amplified(device: &Device) {
    let signal = generate_noise(6000, 16, 3);
    let referenced = Mat::from_fn(6000, 16, |i, j| signal[(i, j)] - signal.row(i).sum() / 16.0);
    let unplaced = Probe::from_channel_count(16);
    assert_rank(&whiten_with_defaults(device, &round_to_i16(&referenced), &unplaced), 15);
    assert_rank(&whiten_with_defaults(device, &flatten_matrices::<f32>(&[referenced]), &create_probe(16)), 15);
    let mean_options = WhitenOptions { reference: Referencing::Mean, ..Default::default() };
    assert_rank(&fit_and_whiten(device, &round_to_i16(&signal), &unplaced, &mean_options).unwrap(), 15);
}

fn bridged_channels_are_not_amplified(device: &Device) {
    let signal = generate_counts(4000, 64, 4);
    let samples = round_to_i16(&Mat::from_fn(4000, 64, |i, j| signal[(i, if j == 11 { 10 } else { j })]));
    assert_rank(&whiten_with_defaults(device, &samples, &Probe::from_channel_count(64)), 63);
    let local = whiten_with_defaults(device, &samples, &create_probe(64));
    let report = local.whitener.report();
    assert!(report.rank == 63 && report.deficient_channels.contains(&10) && !report.deficient_channels.contains(&63));
    assert!(compute_max_abs(&local.matrix) < 0.5 && compute_max_abs(&local.output) < 7.0);
}

fn fewer_samples_than_channels_give_reduced_rank(device: &Device) {
    let actual =
        whiten_with_defaults(device, &round_to_i16(&generate_counts(24, 40, 5)), &Probe::from_channel_count(40));
    assert!((20..24).contains(&actual.whitener.report().rank));
    assert_rank(&actual, actual.whitener.report().rank);
}

fn dead_and_digital_channels_are_treated_as_excluded(device: &Device) {
    let (signal, flagged) = (generate_counts(5000, 44, 6), [3, 9, 20, 43]);
    let corrupted = Mat::from_fn(5000, 44, |i, j| match j {
        3 => -120.0,
        9 => signal[(i, j)] / 40.0,
        20 => 1e4 * signal[(i, j)].signum(),
        43 => (i / 1700 % 2 * 64) as f64,
        _ => signal[(i, j)],
    });
    let actual = whiten_with_defaults(device, &round_to_i16(&corrupted), &create_probe(44));
    let report = actual.whitener.report();
    assert_eq!(
        (&report.dead_channels[..], &report.digital_channels[..], report.rank),
        (&[3, 9][..], &[20, 43][..], 40)
    );
    let mut excluding_probe = create_probe(44);
    flagged.iter().for_each(|&channel| excluding_probe.channels[channel].excluded = true);
    assert!(actual.output == whiten_with_defaults(device, &round_to_i16(&signal), &excluding_probe).output);
    assert!(flagged.iter().all(|&j| actual.output.col(j).norm_max() == 0.0 && actual.matrix.col(j).norm_max() == 0.0));
}

fn dead_channel_threshold_is_per_kind(device: &Device) {
    let signal = generate_noise(4000, 12, 7);
    let samples =
        flatten_matrices::<f32>(&[Mat::from_fn(4000, 12, |i, j| signal[(i, j)] * if j < 8 { 1e-6 } else { 1e-11 })]);
    let mut probe = Probe::from_channel_count(12);
    probe.channels[8..].iter_mut().for_each(|channel| channel.kind = 1);
    assert_rank(&whiten_with_defaults(device, &samples, &probe), 12);
}

fn coincident_channels_get_distinct_filters(device: &Device) {
    let signal = generate_counts(4000, 8, 8);
    let actual = whiten_with_defaults(device, &round_to_i16(&signal), &Probe::from_positions(&[[0.0; 2]; 8]));
    let expected =
        compute_spectral_function(&compute_covariance(&apply_high_pass(&signal)), |value| value.sqrt().recip());
    assert!(compute_relative_error(&actual.matrix, &expected) < 1e-5);
}

fn shanks_are_whitened_independently(device: &Device) {
    let (signal, other) = (generate_counts(3000, 70, 9), generate_counts(3000, 70, 10));
    let get_shank = |channel: usize| if channel < 66 { channel % 2 } else { 2 };
    let changed = Mat::from_fn(3000, 70, |i, j| if get_shank(j) == 0 { signal[(i, j)] } else { other[(i, j)] });
    for mut probe in [create_probe(70), Probe::from_channel_count(70)] {
        probe.channels.iter_mut().for_each(|channel| channel.shank = get_shank(channel.column) as u32);
        let [first, second] =
            [&signal, &changed].map(|signal| whiten_with_defaults(device, &round_to_i16(signal), &probe));
        assert_eq!(first.whitener.report().referenced_shanks, [0, 1]);
        assert_eq!(
            compute_max_abs(&Mat::from_fn(70, 70, |i, j| if get_shank(i) == get_shank(j) {
                0.0
            } else {
                first.matrix[(i, j)]
            })),
            0.0
        );
        assert!(
            (0..70)
                .filter(|&j| get_shank(j) == 0)
                .all(|j| (first.output.col(j) - second.output.col(j)).norm_max() < 1e-4)
        );
    }
}

fn each_sample_is_accumulated_once(device: &Device) {
    for sample_count in [16, 599, 601, 1201, 1800] {
        let signal = generate_counts(sample_count, 3, 11);
        let options = WhitenOptions { block_samples: Some(600), ..Default::default() };
        let actual = fit_and_whiten(device, &round_to_i16(&signal), &create_probe(3), &options).unwrap();
        assert_eq!(
            (actual.whitener.report().fitted_samples, actual.output.nrows()),
            (sample_count as u64, sample_count)
        );
        assert!(compute_identity_error(&compute_covariance(&actual.output)) < 1e-5);
    }
}

fn one_hertz_high_pass_is_stable(device: &Device) {
    let signal = generate_counts(200_000, 2, 12) + Mat::<f64>::full(200_000, 2, 2000.0);
    let options = WhitenOptions { filter: Filtering::HighPass(1.0), block_samples: Some(60_000), ..Default::default() };
    let actual = fit_and_whiten(device, &round_to_i16(&signal), &create_probe(2), &options).unwrap();
    let filter = PolesAndZeros::from_design(&actual.whitener.report().filter.unwrap(), 30_000.0);
    let expected = map_channels(&signal, |channel| filter.filter_zero_phase(channel)) * actual.matrix.transpose();
    assert!(compute_relative_error(&actual.output, &expected) < 1e-3);
    assert!(compute_identity_error(&compute_covariance(&actual.output)) < 1e-3);
}

fn tetrode_spikes_are_preserved_and_not_classified_as_artefacts(device: &Device) {
    let mut signal =
        dspk_tests::matrices::generate_gaussian(60_000, 4, &mut dspk_tests::matrices::create_rng(13)) * Scale(10.0);
    for (peak, amplitude) in [(10_000, 100.0), (30_000, 100.0), (50_000, 400.0)] {
        for (t, j) in (peak - 15..peak + 15).flat_map(|t: usize| (0..4).map(move |j| (t, j))) {
            signal[(t, j)] -= amplitude * (1.0 - j as f64 / 20.0) * (-(t.abs_diff(peak) as f64 / 4.0).powi(2)).exp();
        }
    }
    let actual = whiten_with_defaults(device, &round_to_i16(&signal), &create_probe(4));
    let report = actual.whitener.report();
    assert_eq!((report.reference, report.fitted_samples), (None, 60_000));
    assert!(actual.output[(10_000, 0)] < -6.0 && actual.output[(30_000, 0)] < -6.0);
}

fn artefacts_and_gaps_do_not_bias_matrix(device: &Device) {
    let clean = generate_counts(90_000, 32, 14) + Mat::<f64>::full(90_000, 32, 500.0);
    let expected = whiten_with_defaults(device, &round_to_i16(&clean), &create_probe(32)).matrix;
    let faults = [
        (20_390..20_420, 5..6, 32_767.0),
        (40_000..40_030, 0..32, -32_768.0),
        (50_100..56_000, 0..32, 0.0),
        (70_000..73_000, 9..10, 500.0),
    ];
    for (samples, channels, level) in faults {
        let mut corrupted = clean.clone();
        corrupted.get_mut(samples.clone(), channels).fill(level);
        let actual = whiten_with_defaults(device, &round_to_i16(&corrupted), &create_probe(32));
        assert!(compute_relative_error(&actual.matrix, &expected) < 5e-3, "{samples:?}");
        let report = actual.whitener.report();
        assert_eq!(report.fitted_samples, 90_000 - report.invalid_samples.counts.iter().max().unwrap());
        assert!(90_000 - report.fitted_samples < samples.len() as u64 + 50, "{:?}", report.invalid_samples);
    }
    // A smooth pulse is valid, and is excluded as an artefact.
    let get_pulse = |row: usize| 20_000.0 * (-((row as f64 - 33_300.0) / 6.0).powi(2)).exp();
    let actual = whiten_with_defaults(
        device,
        &round_to_i16(&(&clean + Mat::from_fn(90_000, 32, |i, j| get_pulse(i) * (j % 3) as f64 / 2.0))),
        &create_probe(32),
    );
    assert!(compute_relative_error(&actual.matrix, &expected) < 5e-3);
    assert_eq!(actual.whitener.report().left_out, [32_400..34_200; 1]);
}

fn wrong_sample_type_returns_error_with_hint(device: &Device) {
    let mut samples = flatten_matrices::<f32>(&[generate_noise(3000, 6, 15)]);
    samples[6 * 2500 + 4] = f32::INFINITY;
    let blockwise_options = WhitenOptions { block_samples: Some(600), ..Default::default() };
    assert_error_contains(
        fit_and_whiten(device, &samples, &create_probe(6), &blockwise_options),
        "sample 2500 of channel 4",
    );
    for offset in [0.0, 1000.0] {
        let counts = round_to_i16(&(generate_noise(3000, 6, 15) + Mat::<f64>::full(3000, 6, offset)));
        let reinterpreted = bytemuck::pod_collect_to_vec::<i16, f32>(&counts);
        assert_error_contains(
            fit_and_whiten(device, &reinterpreted, &create_probe(6), &WhitenOptions::default()),
            "is the sample type right?",
        );
    }
}
