use dspk_ops::{Device, Error, Probe, events::*};
use dspk_tests::events::find_peaks;
use faer::Mat;

use super::{SAMPLE_RATE, create_two_shank_probe, generate_quantised_noise, upload_block};
use crate::{Suite, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        peaks_match_exhaustive_search,
        peak_count_is_unlimited,
        invalid_samples_and_arguments_return_errors
    );
}

/// Returns the peak count.
fn assert_matches_reference(
    device: &Device, signal: &Mat<f64>, probe: &Probe, noise: &[f32], options: &PeakOptions,
) -> usize {
    let actual = PeakDetector::new(device, probe, SAMPLE_RATE, noise, options)
        .unwrap()
        .detect(&upload_block(device, signal))
        .unwrap();
    let indices: Vec<_> = actual.samples.iter().copied().zip(actual.channels.iter().copied()).collect();
    assert!(indices == find_peaks(signal, probe, SAMPLE_RATE, noise, options), "{options:?} on {:?}", signal.shape());
    let values = indices.iter().map(|&(sample, channel)| signal[(sample as usize, channel as usize)] as f32);
    assert_eq!(actual.amplitudes, values.collect::<Vec<_>>());
    actual.len()
}

fn peaks_match_exhaustive_search(device: &Device) {
    let exclusions = [
        (Exclusion::ByChannel, 0.04),
        (Exclusion::ByChannel, 2.5),
        (Exclusion::Radius(50.0), 1.0),
        (Exclusion::Radius(40.0), 0.0),
        (Exclusion::Radius(0.0), 2.5),
    ];
    for (sample_count, channel_count, step) in
        [(1, 7, 1e-9), (64, 48, 8.0), (1001, 7, 8.0), (700, 48, 1e-9), (70, 135, 8.0)]
    {
        let (signal, probe) =
            (generate_quantised_noise(sample_count, channel_count, step), create_two_shank_probe(channel_count));
        // Thresholds of 32 and 64 are exact multiples of the step 8, and tie across channels.
        let noise: Vec<_> = (0..channel_count).map(|channel| [8.0, 8.0, 8.0, 16.0, 0.0][channel % 5]).collect();
        for (exclusion, exclusion_ms) in exclusions {
            for sign in [Sign::Negative, Sign::Positive, Sign::Both] {
                let options = PeakOptions { threshold: 4.0, sign, exclusion, exclusion_ms };
                let count = assert_matches_reference(device, &signal, &probe, &noise, &options);
                assert!(count > 0 || sample_count == 1);
            }
        }
    }
}

fn peak_count_is_unlimited(device: &Device) {
    let (sample_count, channel_count) = (2001, 48);
    let signal = Mat::from_fn(sample_count, channel_count, |i, j| [9.0, -9.0][(i + j) % 2]);
    let options = PeakOptions { sign: Sign::Both, exclusion: Exclusion::ByChannel, exclusion_ms: 0.04, threshold: 5.0 };
    let probe = Probe::from_channel_count(channel_count);
    assert_eq!(assert_matches_reference(device, &signal, &probe, &[1.0; 48], &options), sample_count * channel_count);
    assert_eq!(assert_matches_reference(device, &signal, &probe, &[2.0; 48], &options), 0);
}

fn invalid_samples_and_arguments_return_errors(device: &Device) {
    let (probe, noise, valid_options) = (create_two_shank_probe(7), [20.0; 7], PeakOptions::default());
    let detector = PeakDetector::new(device, &probe, SAMPLE_RATE, &noise, &valid_options).unwrap();
    for non_finite in [f64::NAN, f64::INFINITY] {
        let mut signal = generate_quantised_noise(100, 7, 1.0);
        signal[(99, 5)] = non_finite;
        assert!(matches!(
            detector.detect(&upload_block(device, &signal)),
            Err(Error::Sample { channel: 5, sample: 99 })
        ));
    }
    assert_error_contains(
        detector.detect(&upload_block(device, &generate_quantised_noise(9, 8, 1.0))),
        "7 channels in the block, got 8",
    );
    assert!(detector.detect(&upload_block(device, &Mat::zeros(0, 7))).unwrap().is_empty());
    let assert_rejected = |probe: &Probe, noise: &[f32], options: PeakOptions, message: &str| {
        assert_error_contains(PeakDetector::new(device, probe, SAMPLE_RATE, noise, &options), message);
    };
    assert_rejected(&probe, &noise, PeakOptions { threshold: -5.0, ..valid_options }, "threshold must be positive");
    assert_rejected(&probe, &noise, PeakOptions { exclusion_ms: f64::NAN, ..valid_options }, "exclusion time");
    assert_rejected(&probe, &noise, PeakOptions { exclusion: Exclusion::Radius(-1.0), ..valid_options }, "radius");
    assert_rejected(
        &probe,
        &noise,
        PeakOptions { exclusion: Exclusion::ByChannel, exclusion_ms: 0.0, ..valid_options },
        "one sample",
    );
    let result = PeakDetector::new(device, &Probe::from_channel_count(7), SAMPLE_RATE, &noise, &valid_options);
    assert!(matches!(result, Err(Error::MissingPositions { .. })));
    assert_rejected(&probe, &noise[1..], valid_options, "7 noise levels, one per channel, got 6");
    assert_rejected(&probe, &[f32::NAN; 7], valid_options, "noise level of channel 0");
}
