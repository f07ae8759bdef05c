//! Detection with thresholds that track the noise level.

use dspk_ops::{
    Device, Recording, Samples, WhitenOptions, Whitener,
    events::{Detection, PeakDetector, PeakOptions, detect_peaks},
    pipeline::Pipeline,
    signal::{Band, Butterworth, Filter},
};
use dspk_tests::signals::*;
use faer::{Mat, Scale};

use super::SAMPLE_RATE;
use crate::{
    Suite, add_tests,
    whiten::{create_probe, round_to_i16},
};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        stationary_noise_has_constant_thresholds,
        thresholds_track_steps_and_ramps_at_any_block_size,
        high_pass_pipeline_masks_blanked_samples,
        noise_under_one_count_gives_no_false_peaks,
    );
}

const SAMPLE_COUNT: usize = 150_000;

/// Noise with an RMS of about 20 on 6 channels, with a spike of `amplitude` on channel 1 at each of the returned times.
fn generate_signal(seed: u64, amplitude: f64) -> (Mat<f64>, Vec<usize>) {
    let times: Vec<_> = (700..SAMPLE_COUNT - 100).step_by(1530).collect();
    let mut signal = generate_noise(SAMPLE_COUNT, 6, seed);
    add_spikes(&mut signal, &times, 1, amplitude, 0.7);
    (signal, times)
}

fn create_whitening(device: &Device, recording: &dyn Recording) -> Pipeline {
    Whitener::fit(device, recording, &create_probe(6), &WhitenOptions::default())
        .unwrap()
        .on(device)
        .unwrap()
        .pipeline()
        .clone()
}

fn run_detection(pipeline: &Pipeline, recording: &dyn Recording) -> Detection {
    detect_peaks(pipeline, recording, &create_probe(6), &PeakOptions::default(), &mut |_, _| ()).unwrap()
}

#[track_caller]
fn assert_detected(detection: &Detection, times: &[usize], min_recall: f64) {
    let is_near = |sample: &u64, time: &usize| sample.abs_diff(*time as u64) < 30;
    let samples = &detection.peaks.samples;
    let hit_count = times.iter().filter(|time| samples.iter().any(|sample| is_near(sample, time))).count();
    let false_count = samples.iter().filter(|sample| !times.iter().any(|time| is_near(sample, time))).count();
    assert!(
        hit_count as f64 >= min_recall * times.len() as f64 && false_count <= 3,
        "{hit_count} hits, {false_count} false"
    );
}

fn stationary_noise_has_constant_thresholds(device: &Device) {
    let samples = round_to_i16(&generate_signal(1, 150.0).0);
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    let pipeline = create_whitening(device, &recording).with_block_samples(6000);
    let detection = run_detection(&pipeline, &recording);
    assert!(detection.noise_changes.iter().all(|change| change.sample_count == 0));
    let fixed =
        PeakDetector::new(device, &create_probe(6), SAMPLE_RATE, &detection.noise_levels, &PeakOptions::default())
            .unwrap();
    assert_eq!(detection.peaks, fixed.stream(&pipeline, &recording, &mut |_, _| ()).unwrap());
}

fn thresholds_track_steps_and_ramps_at_any_block_size(device: &Device) {
    let (signal, times) = generate_signal(2, 260.0);
    let gains: [fn(usize, usize) -> f64; 3] = [
        |row, _| [1.0, 3.0, 1.0, 0.4][row / 40_000],
        |row, _| 0.6 + row as f64 / 60_000.0,
        |row, channel| if channel == 4 && (50_000..62_000).contains(&row) { 5.0 } else { 1.0 },
    ];
    for get_gain in gains {
        let samples = round_to_i16(&Mat::from_fn(SAMPLE_COUNT, 6, |i, j| get_gain(i, j) * signal[(i, j)]));
        let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
        let pipeline = create_whitening(device, &recording);
        let detection = run_detection(&pipeline, &recording);
        assert_detected(&detection, &times, 0.88);
        assert!(detection.noise_changes[4].max_ratio > 1.5);
        let output = pipeline.read(&recording, 0..SAMPLE_COUNT as u64).unwrap().to_vec().unwrap();
        let peaks = &detection.peaks;
        for ((&sample, &channel), amplitude) in peaks.samples.iter().zip(&peaks.channels).zip(&peaks.amplitudes) {
            assert!((output[6 * sample as usize + channel as usize] - amplitude).abs() < 1e-3);
        }
        assert_eq!(run_detection(&pipeline.with_block_samples(2500), &recording).peaks.samples, peaks.samples);
    }
}

fn high_pass_pipeline_masks_blanked_samples(device: &Device) {
    let (signal, times) = generate_signal(3, 220.0);
    // Most of the time is blanked, and no spike is.
    let is_blanked = |row: usize| (row + 1530 - 700 + 200) % 1530 >= 500;
    let samples =
        round_to_i16(&Mat::from_fn(SAMPLE_COUNT, 6, |i, j| if is_blanked(i) { 0.0 } else { signal[(i, j)] + 700.0 }));
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    let filter = Filter::new(device, &Butterworth { order: 3, band: Band::HighPass(300.0) }, SAMPLE_RATE).unwrap();
    let raw = Pipeline::new(device, &recording.layout(), &Vec::from_iter((0..6).map(Some))).unwrap();
    let detection = run_detection(&raw.then(filter).unwrap(), &recording);
    assert_detected(&detection, &times, 0.97);
    assert_eq!(detection.invalid_samples.counts, [(0..SAMPLE_COUNT).filter(|&row| is_blanked(row)).count() as u64; 6]);
}

fn noise_under_one_count_gives_no_false_peaks(device: &Device) {
    for (noise_level, step) in [(0.16, 1), (0.2, 1), (0.35, 1), (0.17, 12)] {
        let (signal, times) = generate_signal(4, 20.0 * 7.0 / noise_level);
        let samples: Vec<_> =
            round_to_i16(&(signal * Scale(noise_level / 20.0))).iter().map(|count| step * count).collect();
        let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
        assert_detected(&run_detection(&create_whitening(device, &recording), &recording), &times, 0.97);
    }
}
