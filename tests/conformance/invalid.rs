//! Flat runs, saturation and offset steps, against the same recording without them.

use std::ops::Range;

use dspk_ops::{
    Device, Probe, Samples, WhitenOptions, Whitener,
    events::{Source, noise_levels},
    invalid::InvalidSamples,
    signal::Sample,
    whiten::{Filtering, Output, Referencing},
};
use dspk_tests::{error_metrics::*, events::compute_noise_level, matrices::*, signals::*};
use faer::{Mat, Scale};
use rand::RngExt;

use crate::{
    Suite, add_tests,
    whiten::{SAMPLE_RATE, apply_high_pass, create_probe, fit_and_whiten, round_to_i16},
};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        random_gaps_are_listed_exactly_at_any_block_size,
        gaps_do_not_ring_in_any_sample_type,
        recovery_from_saturation_is_invalid_until_settled,
        offset_steps_are_removed_and_sharp_spikes_are_kept,
        reference_and_matrix_exclude_invalid_channels,
        channels_that_are_never_valid_together_are_both_fitted,
        noise_level_excludes_invalid_samples,
        low_noise_recordings_have_no_invalid_samples,
        unfiltered_output_is_centred_and_zero_where_invalid,
        causal_whitener_bridges_blanking_and_saturation,
        version_1_whitener_masks_invalid_samples,
        large_block_with_one_short_gap_is_masked,
    );
}

/// Integer counts, with an offset of up to 900 on each channel.
fn generate_counts(sample_count: usize, channel_count: usize, seed: u64) -> Mat<f64> {
    let signal = generate_noise(sample_count, channel_count, seed);
    Mat::from_fn(sample_count, channel_count, |i, j| signal[(i, j)].round() + (j * 389 % 600 + 300) as f64)
}

fn fit_default<S: Sample>(device: &Device, samples: &[S], channel_count: usize) -> Whitener {
    fit_and_whiten(device, samples, &create_probe(channel_count), &WhitenOptions::default()).unwrap().whitener
}

fn stream_output<S: Sample>(
    device: &Device, whitener: &Whitener, samples: &[S], block_len: usize,
) -> (Mat<f64>, InvalidSamples) {
    let (channel_count, mut bytes) = (whitener.probe().channels.len(), Vec::new());
    let recording = Samples::new(samples, whitener.layout().channels, SAMPLE_RATE).unwrap();
    let on_device = whitener.on(device).unwrap().with_block_samples(block_len);
    let mut sink = |chunk: &[u8]| std::io::Write::write_all(&mut bytes, chunk);
    let summary = on_device.stream_with_summary(&recording, Output::Float32, &mut sink, &mut |_, _| ()).unwrap();
    (to_matrix(&bytemuck::pod_collect_to_vec::<u8, f32>(&bytes), channel_count), summary.invalid_samples)
}

/// 1 for each listed sample, else 0.
fn expand_periods(listed: &InvalidSamples, sample_count: usize) -> Mat<f64> {
    let mut mask = Mat::zeros(sample_count, listed.counts.len());
    for period in &listed.periods {
        for channels in &period.channels {
            mask.get_mut(period.start as usize..period.end as usize, channels.clone()).fill(1.0);
        }
    }
    mask
}

fn compute_rms(signal: &Mat<f64>, rows: Range<usize>, channel: usize) -> f64 {
    signal.get(rows.clone(), channel).norm_l2() / (rows.len() as f64).sqrt()
}

fn random_gaps_are_listed_exactly_at_any_block_size(device: &Device) {
    // The last stored column is a sync word that the probe does not use.
    let (sample_count, channel_count, mut rng) = (9000, 37, create_rng(1));
    let mut clean = generate_counts(sample_count, channel_count + 1, 1);
    clean.col_mut(channel_count).fill(64.0);
    let stored = round_to_i16(&clean);
    let recording = Samples::new(&stored, channel_count + 1, SAMPLE_RATE).unwrap();
    let whitener = Whitener::fit(device, &recording, &create_probe(channel_count), &WhitenOptions::default()).unwrap();
    assert_eq!(stream_output(device, &whitener, &stored, 2000).1.periods, []);
    for trial in 0..6 {
        let (mut corrupted, mut expected) = (clean.clone(), Mat::zeros(sample_count, channel_count));
        // A single gap must be detected at any position, and several gaps must be detected independently.
        for gap in 0..if trial < 4 { 1 } else { 12 } {
            let len = rng.random_range(14..if trial < 4 { 20 } else { 300 });
            let start = [0, sample_count - len].get(trial).copied().unwrap_or(gap * 700 + rng.random_range(40..360));
            let first_channel = rng.random_range(0..channel_count);
            let channels = first_channel..rng.random_range(first_channel..channel_count) + 1;
            corrupted.get_mut(start..start + len, channels.clone()).fill([0.0, 32_767.0, -511.0][gap % 3]);
            expected.get_mut(start..start + len, channels).fill(1.0);
        }
        let (unchunked, listed) = stream_output(device, &whitener, &round_to_i16(&corrupted), sample_count);
        assert!(expand_periods(&listed, sample_count) == expected, "trial {trial}: {:?}", listed.periods);
        assert_eq!(listed.counts.iter().sum::<u64>() as f64, expected.sum());
        assert!(Mat::from_fn(sample_count, channel_count, |i, j| f64::from(unchunked[(i, j)] == 0.0)) == expected);
        let (chunked, chunked_listed) = stream_output(device, &whitener, &round_to_i16(&corrupted), 1111);
        assert_eq!(chunked_listed, listed);
        assert!(compute_relative_error(&chunked, &unchunked) < 1e-4);
    }
}

fn gaps_do_not_ring_in_any_sample_type(device: &Device) {
    let clean = generate_counts(12_000, 6, 2);
    let mut corrupted = clean.clone();
    (500..11_500).step_by(900).for_each(|start| corrupted.get_mut(start..start + 45, ..).fill(0.0));
    fn compute_output<S: Sample>(device: &Device, signal: &Mat<f64>, convert: fn(f64) -> S) -> Mat<f64> {
        let samples: Vec<_> = flatten_matrices::<f64>(std::slice::from_ref(signal)).into_iter().map(convert).collect();
        stream_output(device, &fit_default(device, &samples, 6), &samples, 5000).0
    }
    let expected = compute_output(device, &clean, |value| value as i16);
    let outputs = [
        compute_output(device, &corrupted, |value| value as i16),
        compute_output(device, &corrupted, |value| if value == 0.0 { 0 } else { value as u16 + 32_000 }),
        compute_output(device, &corrupted, |value| if value == 0.0 { 0 } else { value as i32 - 1_500_000_000 }),
        compute_output(device, &corrupted, |value| (0.195 * value) as f32),
        compute_output(device, &corrupted, |value| if value == 0.0 { 0.0 } else { 1e-3 * value + 7e6 }),
    ];
    for actual in &outputs {
        let error =
            Mat::from_fn(
                12_000,
                6,
                |i, j| if corrupted[(i, j)] == 0.0 { 0.0 } else { actual[(i, j)] - expected[(i, j)] },
            );
        // Unbridged, an edge of 300 counts or more would ring with over 10 standard deviations.
        assert!(
            compute_max_abs(&error) < 1.5 && error.norm_l2() < 0.1 * expected.norm_l2(),
            "{}",
            compute_max_abs(&error)
        );
        assert!(compute_relative_error(actual, &outputs[0]) < 1e-2);
    }
}

fn recovery_from_saturation_is_invalid_until_settled(device: &Device) {
    let clean = generate_counts(9000, 5, 3);
    let get_artefact = |row: usize| match row as f64 - 4000.0 {
        lag if lag < 0.0 => 9e4 * (lag / 2.0).exp(),
        lag => 9e4 * (-lag / 25.0).exp(),
    };
    let corrupted = round_to_i16(&(&clean + Mat::from_fn(9000, 5, |i, j| if j < 3 { get_artefact(i) } else { 0.0 })));
    let (output, listed) = stream_output(device, &fit_default(device, &round_to_i16(&clean), 5), &corrupted, 9000);
    assert!(compute_max_abs(&output) < 6.5, "{}", compute_max_abs(&output));
    assert!(listed.counts[..3].iter().all(|count| (100..200).contains(count)) && listed.counts[3..] == [0, 0]);
}

fn offset_steps_are_removed_and_sharp_spikes_are_kept(device: &Device) {
    let clean = generate_counts(12_000, 12, 4);
    let whitener = fit_default(device, &round_to_i16(&clean), 12);
    // All channels step at row 3000, some by less than their step threshold. Channel 7 steps again at row 6000.
    let get_step =
        |i: usize, j: usize| f64::from(i >= 3000) * (j as f64 * 230.0 - 600.0) + f64::from(i >= 6000 && j == 7) * 900.0;
    // The spike starts as abruptly as a step, but decays.
    let get_spike =
        |i: usize, j: usize| f64::from(j == 2 && i >= 9000) * -900.0 * (-(i.saturating_sub(9000) as f64) / 9.0).exp();
    let corrupted = round_to_i16(&Mat::from_fn(12_000, 12, |i, j| clean[(i, j)] + get_step(i, j) + get_spike(i, j)));
    let (output, listed) = stream_output(device, &whitener, &corrupted, 2500);
    let periods: Vec<_> =
        listed.periods.iter().map(|period| (period.start, period.end, period.channels.clone())).collect();
    assert_eq!(periods, [(3000, 3001, vec![0..12; 1]), (6000, 6001, vec![7..8; 1])]);
    assert!(output.get(..8500, ..).norm_max() < 5.5 && output[(9000, 2)] < -20.0);
}

fn reference_and_matrix_exclude_invalid_channels(device: &Device) {
    // Common noise of ten times the independent noise, which a neighbour's zero would leave uncancelled.
    let (independent, common) =
        (generate_noise(12_000, 40, 5), generate_gaussian(12_000, 2, &mut create_rng(6)) * Scale(200.0));
    let clean = Mat::from_fn(12_000, 40, |i, j| {
        (independent[(i, j)] + common[(i, 0)] + common[(i, 1)] * (j as f64 / 6.0).sin()).round()
    });
    let mut corrupted = clean.clone();
    corrupted.get_mut(6000.., 17..19).fill(5.0);
    corrupted.get_mut(6000.., 30).fill(-32_768.0);
    let is_valid = |channel: &usize| ![17, 18, 30].contains(channel);
    let samples = round_to_i16(&corrupted);
    let whitener = fit_default(device, &samples, 40);
    assert_eq!(whitener.report().live_channels, 40);
    let output = stream_output(device, &whitener, &samples, 5000).0;
    for channel in 0..40 {
        let (before, after) = (compute_rms(&output, 0..6000, channel), compute_rms(&output, 6000..12_000, channel));
        assert!(
            if is_valid(&channel) { (0.85..1.25).contains(&(after / before)) } else { after == 0.0 },
            "{channel}: {after}"
        );
    }

    let valid: Vec<_> = (0..40).filter(is_valid).collect();
    let filtered = apply_high_pass(&clean);
    for reference in [Referencing::Median, Referencing::Mean] {
        let fitted =
            fit_and_whiten(device, &samples, &create_probe(40), &WhitenOptions { reference, ..Default::default() })
                .unwrap();
        let recording = Samples::new(&samples, 40, SAMPLE_RATE).unwrap();
        let conditioned =
            to_matrix(&fitted.whitener.on(device).unwrap().read_excerpt(&recording, 7000..8000).unwrap()[0], 40);
        let selected = Mat::from_fn(1000, valid.len(), |i, j| filtered[(7000 + i, valid[j])]);
        let demeaned =
            Mat::from_fn(1000, valid.len(), |i, j| selected[(i, j)] - selected.row(i).sum() / valid.len() as f64);
        let expected = if reference == Referencing::Mean { demeaned } else { subtract_median(&selected) };
        assert!(
            compute_relative_error(&Mat::from_fn(1000, valid.len(), |i, j| conditioned[(i, valid[j])]), &expected)
                < 1e-4
        );
    }
}

fn channels_that_are_never_valid_together_are_both_fitted(device: &Device) {
    let mut signal = generate_counts(24_000, 10, 7);
    signal.get_mut(..15_000, 3).fill(0.0);
    signal.get_mut(12_000.., 6).fill(0.0);
    let outcome = fit_and_whiten(device, &round_to_i16(&signal), &create_probe(10), &WhitenOptions::default()).unwrap();
    assert_eq!(outcome.whitener.report().live_channels, 10);
    for (rows, invalid_channel) in [(0..12_000, 3), (15_000..24_000, 6)] {
        for channel in 0..10 {
            let rms = compute_rms(&outcome.output, rows.clone(), channel);
            assert!(
                if channel == invalid_channel { rms == 0.0 } else { (0.7..1.3).contains(&rms) },
                "{channel}: {rms}"
            );
        }
    }
}

fn noise_level_excludes_invalid_samples(device: &Device) {
    let mut signal = generate_counts(9000, 8, 8);
    let whitener = fit_default(device, &round_to_i16(&signal), 8);
    signal.get_mut(1000..7501, 2).fill(0.0);
    signal.get_mut(3000..5000, ..).fill(0.0);
    signal.col_mut(5).fill(77.0);
    let samples = round_to_i16(&signal);
    let (recording, on_device) = (&Samples::new(&samples, 8, SAMPLE_RATE).unwrap(), whitener.on(device).unwrap());
    let pipeline = on_device.pipeline();
    let actual = noise_levels(Source::Stretches { pipeline, recording, stretches: &[0..9000; 1] }).unwrap();
    let output = to_matrix(&pipeline.read(recording, 0..9000).unwrap().to_vec().unwrap(), 8);
    for (channel, &level) in actual.iter().enumerate() {
        let valid: Vec<_> = output.col(channel).iter().copied().filter(|&value| value != 0.0).collect();
        let expected = if channel == 5 { 0.0 } else { compute_noise_level(&valid) };
        assert!((f64::from(level) - expected).abs() < 5e-3, "channel {channel}: {level}, expected {expected}");
    }
}

fn low_noise_recordings_have_no_invalid_samples(device: &Device) {
    // Noise of 0.3 to 4 counts repeats its values often, also when it is scaled to steps of 12.
    for (scale, step) in [(0.015, 1.0), (0.05, 1.0), (0.2, 1.0), (0.1, 12.0)] {
        let signal = generate_noise(60_000, 8, 9);
        let samples = round_to_i16(&Mat::from_fn(60_000, 8, |i, j| step * (scale * signal[(i, j)]).round()));
        let report = fit_default(device, &samples, 8).report().clone();
        assert_eq!((report.live_channels, report.rank, report.invalid_samples.periods), (8, 8, Vec::new()), "{scale}");
    }
}

fn unfiltered_output_is_centred_and_zero_where_invalid(device: &Device) {
    let mut signal = generate_counts(8000, 5, 10);
    signal.get_mut(2000..2600, ..).fill(0.0);
    signal[(5000, 1)] = 32_767.0;
    let options = WhitenOptions { filter: Filtering::None, ..Default::default() };
    let outcome = fit_and_whiten(device, &round_to_i16(&signal), &Probe::from_channel_count(5), &options).unwrap();
    let rows: Vec<_> = (0..8000).filter(|&row| !(2000..2600).contains(&row) && row != 5000).collect();
    let valid = Mat::from_fn(rows.len(), 5, |i, j| outcome.output[(rows[i], j)]);
    assert!(compute_identity_error(&(valid.transpose() * &valid * Scale(1.0 / rows.len() as f64))) < 1e-4);
    assert!(outcome.output.get(2000..2600, ..).norm_max() == 0.0 && outcome.output[(5000, 1)] == 0.0);
    assert!(compute_max_abs(&outcome.output) < 5.5);

    let unmasked = fit_and_whiten(
        device,
        &round_to_i16(&signal),
        &Probe::from_channel_count(5),
        &WhitenOptions { keeps_invalid: true, ..options },
    );
    assert!(unmasked.unwrap().output[(5000, 1)] > 100.0);
}

fn causal_whitener_bridges_blanking_and_saturation(device: &Device) {
    let clean = generate_counts(4000, 35, 11) + Mat::<f64>::full(4000, 35, 300.0);
    let whitener = fit_default(device, &round_to_i16(&clean), 35);
    let mut corrupted = clean.clone();
    corrupted.get_mut(1000..1100, ..).fill(0.0);
    corrupted.get_mut(2500..2507, 4..9).fill(32_767.0);
    let samples = round_to_i16(&corrupted);
    let run_causal = |block_len: usize| {
        let (mut causal, mut output) = (whitener.causal(device, block_len).unwrap(), vec![0.0f32; samples.len()]);
        causal.process(&samples, &mut output).unwrap();
        to_matrix(&output, 35)
    };
    let output = run_causal(45);
    assert!(output == run_causal(4000));
    assert!(output.get(1000..1100, ..).norm_max() == 0.0 && output.get(2500..2507, 4..9).norm_max() == 0.0);
    assert!(compute_max_abs(&output) < 7.0, "{}", compute_max_abs(&output));
}

fn version_1_whitener_masks_invalid_samples(device: &Device) {
    let mut signal = generate_counts(6000, 6, 12);
    let whitener = fit_default(device, &round_to_i16(&signal), 6);
    let mut stored: serde_json::Value = serde_json::from_str(&whitener.to_json()).unwrap();
    stored["version"] = 1.into();
    let version_1_keys = ["preset", "layout", "probe", "live", "delays", "filter", "reference"];
    stored["conditioning"].as_object_mut().unwrap().retain(|key, _| version_1_keys.contains(&key.as_str()));
    let migrated = Whitener::from_json(&stored.to_string()).unwrap();
    let [actual, expected] =
        [&migrated, &whitener].map(|whitener| stream_output(device, whitener, &round_to_i16(&signal), 6000).0);
    assert!(actual == expected);
    signal.get_mut(3000..3060, ..).fill(0.0);
    let (output, listed) = stream_output(device, &migrated, &round_to_i16(&signal), 6000);
    assert!(listed.counts == [60; 6] && compute_max_abs(&output) < 5.5);
}

/// A GPU scans a wide block in longer chunks, and reads the flags of a large one between its stages.
fn large_block_with_one_short_gap_is_masked(device: &Device) {
    let mut signal = generate_counts(25_000, 131, 13);
    let whitener = fit_default(device, &round_to_i16(&signal)[..131 * 3000], 131);
    let on_device = whitener.on(device).unwrap();
    let count_zeros = |signal: &Mat<f64>| {
        let output = on_device.apply(&device.upload(&round_to_i16(signal), &[25_000, 131]).unwrap()).unwrap();
        output.to_vec().unwrap().iter().filter(|&&value| value == 0.0).count()
    };
    assert_eq!(count_zeros(&signal), 0);
    // The run crosses the end of a chunk.
    signal.get_mut(12_596..12_610, 130).fill((130 * 389 % 600 + 300) as f64 + 70.0);
    assert_eq!(count_zeros(&signal), 14);
}
