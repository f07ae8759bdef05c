use dspk_ops::{
    CovarianceAccumulator, Device, Error, Probe, Recording, Samples, WhitenOptions, Whitener,
    signal::{Band, Butterworth, Sample},
    whiten::{Covariance, Delays, Filtering, FitPlan, Neighbourhood, Output, Preset, Referencing},
};
use dspk_tests::{error_metrics::*, signals::*};
use faer::Mat;

use crate::{Suite, add_tests, assert_error_contains};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        total_covariance_fit_matches_oracle,
        block_size_affects_only_rounding,
        radius_and_explicit_lists_match_oracle,
        local_fit_reports_rank_of_all_channels,
        long_recording_is_sampled_uniformly,
        merged_partial_fits_match_complete_fit,
        saved_whitener_round_trips_and_validates_its_input,
        causal_whitening_is_independent_of_block_size,
        kilosort_preset_centres_each_batch_before_reference,
        invalid_options_return_specific_errors,
    );
}

pub const SAMPLE_RATE: f64 = 30_000.0;
const HIGH_PASS: Butterworth = Butterworth { order: 3, band: Band::HighPass(300.0) };

/// A whitener, its matrix, and its output on the samples that it was fitted to.
pub struct WhiteningResult {
    pub whitener: Whitener,
    pub matrix: Mat<f64>,
    pub output: Mat<f64>,
}

pub fn fit_and_whiten<S: Sample>(
    device: &Device, samples: &[S], probe: &Probe, options: &WhitenOptions,
) -> dspk_ops::Result<WhiteningResult> {
    let channel_count = probe.channels.len();
    let recording = Samples::new(samples, channel_count, SAMPLE_RATE)?;
    let whitener = Whitener::fit(device, &recording, probe, options)?;
    let output = to_matrix(&whitener.apply(device, &recording)?, channel_count);
    Ok(WhiteningResult { matrix: to_matrix(&whitener.matrix(), channel_count), output, whitener })
}

pub fn round_to_i16(signal: &Mat<f64>) -> Vec<i16> {
    flatten_matrices::<f64>(std::slice::from_ref(signal)).into_iter().map(|value| value.round() as i16).collect()
}

pub fn create_probe(channel_count: usize) -> Probe {
    Probe::from_positions(&generate_two_column_positions(channel_count))
}

pub fn apply_high_pass(signal: &Mat<f64>) -> Mat<f64> {
    let filter = PolesAndZeros::from_design(&HIGH_PASS, SAMPLE_RATE);
    map_channels(signal, |channel| filter.filter_zero_phase(channel))
}

fn total_covariance_fit_matches_oracle(device: &Device) {
    let samples = round_to_i16(&generate_noise(7001, 45, 1));
    let conditioned = subtract_median(&apply_high_pass(&to_matrix(&samples, 45)));
    let global_lists = vec![(0..45).collect(); 45];
    for (probe, lists) in [
        (create_probe(45), find_nearest_channels(&generate_two_column_positions(45), 32)),
        (Probe::from_channel_count(45), global_lists),
    ] {
        let options = WhitenOptions { covariance: Covariance::Total, ..Default::default() };
        let actual = fit_and_whiten(device, &samples, &probe, &options).unwrap();
        let expected = compute_local_zca(&compute_covariance(&conditioned), &lists);
        assert!(compute_relative_error(&actual.matrix, &expected) < 2e-5);
        assert!(compute_relative_error(&actual.output, &(&conditioned * expected.transpose())) < 2e-5);
        let report = actual.whitener.report();
        assert_eq!((report.rank, report.fitted_samples, &report.referenced_shanks[..]), (45, 7001, &[0][..]));
        let resident = actual.whitener.on(device).unwrap().apply(&device.upload(&samples, &[7001, 45]).unwrap());
        assert!(compute_relative_error(&download_matrices(&resident.unwrap())[0], &actual.output) < 1e-6);
    }
}

fn block_size_affects_only_rounding(device: &Device) {
    let mut signal = generate_noise(9100, 33, 2);
    signal.get_mut(4190..4210, 7).fill(30_000.0);
    let (samples, mut probe) = (round_to_i16(&signal), create_probe(33));
    probe.channels.iter_mut().for_each(|channel| channel.delay = (channel.column % 13) as f64 / 13.0);
    let recording = Samples::new(&samples, 33, SAMPLE_RATE).unwrap();
    for filter in [Filtering::Auto, Filtering::None] {
        let options = WhitenOptions { filter, delays: Delays::Correct, ..Default::default() };
        let expected = fit_and_whiten(device, &samples, &probe, &options).unwrap();
        for block_len in [1, 2500] {
            let blockwise = fit_and_whiten(
                device,
                &samples,
                &probe,
                &WhitenOptions { block_samples: Some(block_len), ..options.clone() },
            )
            .unwrap();
            assert_eq!(blockwise.whitener.report().left_out, expected.whitener.report().left_out);
            assert!(compute_relative_error(&blockwise.matrix, &expected.matrix) < 1e-5);
            let (mut bytes, mut progress_calls) = (Vec::new(), Vec::new());
            let mut sink = |chunk: &[u8]| std::io::Write::write_all(&mut bytes, chunk);
            let device_whitener = expected.whitener.on(device).unwrap().with_block_samples(block_len);
            device_whitener
                .stream(&recording, Output::Float32, &mut sink, &mut |completed_count, total_count| {
                    progress_calls.push((completed_count, total_count))
                })
                .unwrap();
            assert!(
                compute_relative_error(
                    &to_matrix(&bytemuck::pod_collect_to_vec::<u8, f32>(&bytes), 33),
                    &expected.output
                ) < 1e-5
            );
            assert!(
                progress_calls.len() > 3 && progress_calls.is_sorted() && progress_calls.ends_with(&[(9100, 9100)])
            );
        }
    }
}

fn local_fit_reports_rank_of_all_channels(device: &Device) {
    let (n, source) = (150, generate_noise(2000, 150, 9));
    // Two bridged pairs, and gains that differ tenfold. The mean reference removes a third direction.
    let get_source_channel = |channel: usize| if [70, 149].contains(&channel) { channel - 67 } else { channel };
    let signal = Mat::from_fn(2000, n, |t, channel| {
        source[(t, get_source_channel(channel))] * (1 + get_source_channel(channel) % 10) as f64
    });
    let options = WhitenOptions { reference: Referencing::Mean, ..WhitenOptions::default() };
    assert_eq!(
        fit_and_whiten(device, &flatten_matrices::<f32>(&[signal]), &create_probe(n), &options)
            .unwrap()
            .whitener
            .report()
            .rank,
        n - 3
    );
}

fn radius_and_explicit_lists_match_oracle(device: &Device) {
    let (samples, positions) = (round_to_i16(&generate_noise(3000, 20, 3)), generate_two_column_positions(20));
    let find_within_radius = |centre: &[f64; 2]| {
        (0..20).filter(|&j| (positions[j][0] - centre[0]).hypot(positions[j][1] - centre[1]) <= 40.0).collect()
    };
    let lists: Vec<Vec<usize>> = positions.iter().map(find_within_radius).collect();
    let expected = compute_local_zca(&compute_covariance(&apply_high_pass(&to_matrix(&samples, 20))), &lists);
    for neighbourhood in [Neighbourhood::Radius(40.0), Neighbourhood::Lists(lists)] {
        let actual =
            fit_and_whiten(device, &samples, &create_probe(20), &WhitenOptions { neighbourhood, ..Default::default() })
                .unwrap();
        assert!(compute_relative_error(&actual.matrix, &expected) < 2e-5);
    }
}

fn long_recording_is_sampled_uniformly(device: &Device) {
    // Ten minutes at 1 kHz, with twice the amplitude in the second half.
    let signal = generate_noise(600_000, 2, 4);
    let samples = round_to_i16(&Mat::from_fn(600_000, 2, |i, j| signal[(i, j)] * (1 + i / 300_000) as f64));
    let recording = Samples::new(&samples, 2, 1000.0).unwrap();
    let options = WhitenOptions { filter: Filtering::None, ..Default::default() };
    let whitener = Whitener::fit(device, &recording, &Probe::from_channel_count(2), &options).unwrap();
    let report = whitener.report();
    assert_eq!((report.fitted_samples, report.stretches[0].start, report.stretches[29].end), (60_000, 0, 600_000));
    assert!(
        compute_identity_error(&compute_covariance(&to_matrix(&whitener.apply(device, &recording).unwrap(), 2))) < 0.03
    );
}

fn merged_partial_fits_match_complete_fit(device: &Device) {
    let samples = round_to_i16(&generate_noise(8000, 10, 5));
    let (recording, options) = (Samples::new(&samples, 10, SAMPLE_RATE).unwrap(), WhitenOptions::default());
    let plan = FitPlan::new(device, &recording, &create_probe(10), &options, &mut |_, _| ()).unwrap();
    let deserialised: FitPlan = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();
    let mut merged = CovarianceAccumulator::new();
    for range in [3333..8000, 0..3333] {
        merged.merge(&deserialised.accumulate(device, &recording, &[range], &mut |_, _| ()).unwrap()).unwrap();
    }
    let expected = fit_and_whiten(device, &samples, &create_probe(10), &options).unwrap();
    assert!(
        compute_relative_error(&to_matrix(&plan.finish(device, &merged).unwrap().matrix(), 10), &expected.matrix)
            < 1e-5
    );
    // A deserialised plan recomputes its neighbour lists, which do not affect equality.
    let unfinished = deserialised.clone();
    assert_eq!(deserialised.finish(device, &merged).unwrap().matrix(), plan.finish(device, &merged).unwrap().matrix());
    assert_eq!(deserialised, unfinished);
    assert_error_contains(plan.finish(device, &CovarianceAccumulator::new()), "at least two samples");
}

fn saved_whitener_round_trips_and_validates_its_input(device: &Device) {
    let samples = round_to_i16(&generate_noise(2000, 8, 6));
    let fitted = fit_and_whiten(device, &samples, &create_probe(8), &WhitenOptions::default()).unwrap();
    let json = fitted.whitener.to_json();
    let loaded = Whitener::from_json(&json).unwrap();
    let recording = Samples::new(&samples, 8, SAMPLE_RATE).unwrap();
    assert!(to_matrix(&loaded.apply(device, &recording).unwrap(), 8) == fitted.output);
    assert_eq!(
        loaded.matrix(),
        fit_and_whiten(device, &samples, &create_probe(8), &WhitenOptions::default()).unwrap().whitener.matrix()
    );

    assert_error_contains(
        loaded.apply(device, &Samples::new(&samples, 4, SAMPLE_RATE).unwrap()),
        "expected 8 stored channels, got 4",
    );
    assert_error_contains(loaded.apply(device, &Samples::new(&samples, 8, 25e3).unwrap()), "expected 30000 Hz");
    assert_error_contains(
        loaded.apply(device, &Samples::new(&[0f32; 8], 8, SAMPLE_RATE).unwrap()),
        "expected int16, got float32",
    );
    let mut moved_probe = create_probe(8);
    moved_probe.channels[5].position = Some([0.0, 900.0, 0.0]);
    assert_error_contains(loaded.check_recording(&recording.layout(), &moved_probe), "position of channel 5");
    assert_error_contains(Whitener::from_json(&json.replace("\"version\":2", "\"version\":7")), "format version 7");
    assert_error_contains(Whitener::from_json(&json.replace("\"rows\":[[[0,", "\"rows\":[[[8,")), "does not fit");
    let truncated = Whitener::from_json(&json[..json.len() / 2]);
    assert!(matches!(truncated, Err(Error::InvalidStoredData { name: "saved whitener", .. })));
}

fn causal_whitening_is_independent_of_block_size(device: &Device) {
    let samples = round_to_i16(&generate_noise(1500, 35, 7));
    let fitted = fit_and_whiten(device, &samples, &create_probe(35), &WhitenOptions::default()).unwrap();
    let whiten_blocks = |boundaries: &[usize]| {
        let (mut causal, mut output) = (fitted.whitener.causal(device, 400).unwrap(), vec![0.0; samples.len()]);
        assert_error_contains(causal.process(&samples[..34], &mut output[..34]), "rows of 35");
        for range in boundaries.windows(2) {
            causal.process(&samples[35 * range[0]..35 * range[1]], &mut output[35 * range[0]..35 * range[1]]).unwrap();
        }
        output
    };
    let actual = whiten_blocks(&[0, 1500]);
    assert_eq!(whiten_blocks(&[0, 1, 31, 31, 64, 1000, 1500]), actual);
    let filter = PolesAndZeros::from_design(&HIGH_PASS, SAMPLE_RATE);
    let expected = subtract_median(&map_channels(&to_matrix(&samples, 35), |channel| filter.filter_causal(channel)))
        * fitted.matrix.transpose();
    assert!(compute_relative_error(&to_matrix(&actual, 35), &expected) < 2e-5);
}

fn kilosort_preset_centres_each_batch_before_reference(device: &Device) {
    let signal = generate_noise(70_000, 5, 8);
    let samples = round_to_i16(&Mat::from_fn(70_000, 5, |i, j| signal[(i, j)] + 500.0 * j as f64));
    let options = WhitenOptions { preset: Preset::Kilosort4, ..Default::default() };
    let actual = fit_and_whiten(device, &samples, &create_probe(5), &options).unwrap();
    let centred = map_channels(&to_matrix(&samples, 5), |channel| {
        let mean = (61.0 * channel[0] + channel[..60_061].iter().sum::<f64>()) / 60_122.0;
        channel.iter().map(|value| value - mean).collect()
    });
    let first_batch = apply_high_pass(&subtract_median(&centred)).get(..60_000, ..).to_owned();
    assert!(
        compute_relative_error(
            &actual.matrix,
            &compute_local_zca(
                &compute_covariance(&first_batch),
                &find_nearest_channels(&generate_two_column_positions(5), 32)
            )
        ) < 1e-4
    );
    assert!(
        compute_relative_error(&actual.output.get(..60_000, ..).to_owned(), &(first_batch * actual.matrix.transpose()))
            < 1e-4
    );
    assert_error_contains(actual.whitener.causal(device, 30), "not causal");
}

fn invalid_options_return_specific_errors(device: &Device) {
    let samples = round_to_i16(&generate_noise(100, 4, 9));
    let assert_rejected = |probe: &Probe, rate: f64, options: WhitenOptions, message: &str| {
        assert_error_contains(
            Whitener::fit(device, &Samples::new(&samples, 4, rate).unwrap(), probe, &options),
            message,
        );
    };
    let default = WhitenOptions::default;
    assert_rejected(&create_probe(4), 2500.0, default(), "choose a high-pass cut-off");
    assert_rejected(&create_probe(5), SAMPLE_RATE, default(), "the recording has 4 channels");
    assert_rejected(&create_probe(4), f64::NAN, default(), "sample rate");
    assert_rejected(
        &create_probe(4),
        SAMPLE_RATE,
        WhitenOptions { neighbourhood: Neighbourhood::Lists(vec![vec![9]; 4]), ..default() },
        "neighbour of channel 0 is 9",
    );
    assert_rejected(
        &create_probe(4),
        SAMPLE_RATE,
        WhitenOptions { filter: Filtering::HighPass(1e-5), ..default() },
        "cut-off is too low",
    );
    assert_rejected(
        &create_probe(4),
        SAMPLE_RATE,
        WhitenOptions { stretches: Some(vec![50..101; 1]), ..default() },
        "within a recording of 100 samples",
    );
    assert_rejected(
        &create_probe(4),
        SAMPLE_RATE,
        WhitenOptions { epsilon: Some(-1.0), reference: Referencing::Mean, ..default() },
        "epsilon",
    );
    let local_options = WhitenOptions { neighbourhood: Neighbourhood::Nearest(2), ..default() };
    let result = fit_and_whiten(device, &samples, &Probe::from_channel_count(4), &local_options);
    assert!(matches!(result, Err(Error::MissingPositions { operation: "local whitening" })));
    assert_error_contains(fit_and_whiten(device, &[7i16; 400], &create_probe(4), &default()), "no channel is left");
    assert_error_contains(fit_and_whiten(device, &samples[..40], &create_probe(4), &default()), "at least 16");
}
