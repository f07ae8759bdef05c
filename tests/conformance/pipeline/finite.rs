//! FIR filters and resampling.

use std::f64::consts::TAU;

use dspk_ops::{Device, Error, signal::*};
use dspk_tests::{
    error_metrics::*,
    matrices::{create_rng, generate_gaussian},
    signals::*,
};
use faer::{Mat, c64};

use crate::{
    Suite, add_tests, assert_error_contains,
    signal::{SAMPLE_RATE, download_block, generate_counts, upload_block},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        direct_convolution_matches_reference,
        windowed_sinc_has_expected_frequency_response,
        dc_offset_does_not_reduce_accuracy,
        resampler_matches_reference,
        invalid_taps_and_factors_return_errors,
    );
    add_tests!(suite, if supports_fft; overlap_save_matches_reference, fft_rounding_error_does_not_cross_channels);
}

fn supports_fft(device: &Device) -> bool {
    let capabilities = device.capabilities();
    capabilities.cpu_core_count.is_some() || capabilities.shared_bytes >= 32 << 10 && capabilities.max_unit_count >= 256
}

/// Each case has a tap count, a sample count and a channel count.
fn assert_convolution_matches(device: &Device, uses_fft: bool, cases: [(usize, usize, usize); 5]) {
    let rng = &mut create_rng(3);
    for (tap_count, sample_count, channel_count) in cases {
        let taps = generate_gaussian(tap_count, 1, rng).col_as_slice(0).to_vec();
        let (signal, fir) = (generate_counts(sample_count, channel_count, 0.0), Fir::from_taps(device, &taps).unwrap());
        assert_eq!(fir.uses_fft(), uses_fft);
        let expected = map_channels(&signal, |channel| convolve_signal(channel, &taps, 1, 1));
        let error = compute_relative_error(&download_block(fir.apply(&upload_block(device, &signal))), &expected);
        assert!(error < 1e-5, "{tap_count} taps on {sample_count} × {channel_count}: {error:e}");
    }
}

fn direct_convolution_matches_reference(device: &Device) {
    assert_convolution_matches(device, false, [(1, 5, 3), (2, 1, 3), (8, 33, 3), (101, 40, 16), (64, 700, 144)]);
}

fn overlap_save_matches_reference(device: &Device) {
    let cases = [(129, 1, 3), (513, 900, 35), (200, 16_000, 16), (2730, 6000, 3), (6200, 9000, 1)];
    assert_convolution_matches(device, true, cases);
}

fn windowed_sinc_has_expected_frequency_response(_: &Device) {
    let bands = [
        (Band::LowPass(3000.0), 0.0, 5000.0),
        (Band::HighPass(3000.0), 15_000.0, 1000.0),
        (Band::BandPass(3000.0, 9000.0), 6000.0, 11_000.0),
        (Band::BandStop(3000.0, 9000.0), 0.0, 6000.0),
    ];
    for (window, max_stop_gain) in
        [(Window::Hamming, 3e-3), (Window::Hann, 1e-3), (Window::Blackman, 2e-4), (Window::Kaiser(9.0), 5e-5)]
    {
        for (band, pass_frequency, stop_frequency) in bands {
            let taps = WindowedSinc { taps: 101, band, window }.compute_taps(SAMPLE_RATE).unwrap();
            let compute_term =
                |(lag, tap): (usize, &f64), frequency: f64| tap * c64::cis(TAU * frequency * lag as f64 / SAMPLE_RATE);
            let compute_gain =
                |frequency: f64| taps.iter().enumerate().map(|tap| compute_term(tap, frequency)).sum::<c64>().norm();
            assert!(
                (compute_gain(pass_frequency) - 1.0).abs() < 1e-12 && (compute_gain(3000.0) - 0.5).abs() < 5e-3,
                "{window:?}, {band:?}"
            );
            assert!(
                compute_gain(stop_frequency) < max_stop_gain,
                "{window:?}, {band:?}: {:e}",
                compute_gain(stop_frequency)
            );
        }
    }
}

fn dc_offset_does_not_reduce_accuracy(device: &Device) {
    // An FFT's rounding error scales with the maximum step in its two segments, and each end of the signal is a step.
    for (taps, offset, edge_len, tolerance) in
        [(101, 1e6, 60, 1e-5), (301, 1e6, 7600, 1e-5), (301, 32_768.0, 200, 1e-4)]
    {
        let design = WindowedSinc { taps, band: Band::HighPass(1500.0), window: Window::Blackman };
        let (signal, taps) = (generate_counts(24_000, 3, offset), design.compute_taps(SAMPLE_RATE).unwrap());
        let actual =
            download_block(Fir::new(device, &design, SAMPLE_RATE).unwrap().apply(&upload_block(device, &signal)));
        let expected = map_channels(&signal, |channel| convolve_signal(channel, &taps, 1, 1));
        let crop_edges = |signal: &Mat<f64>| signal.get(edge_len..24_000 - edge_len, ..).to_owned();
        let error = compute_relative_error(&crop_edges(&actual), &crop_edges(&expected));
        assert!(error < tolerance, "{} taps: {error:e}", taps.len());
    }
}

fn fft_rounding_error_does_not_cross_channels(device: &Device) {
    let (baseline, fir) = (generate_counts(500, 3, 0.0), Fir::from_taps(device, &[0.01; 300]).unwrap());
    assert!(fir.uses_fft());
    let amplified = Mat::from_fn(500, 3, |i, j| baseline[(i, j)] * if j == 1 { 1e12 } else { 1.0 });
    let [baseline, amplified] =
        [baseline, amplified].map(|signal| download_block(fir.apply(&upload_block(device, &signal))));
    assert_eq!((baseline.col(0), baseline.col(2)), (amplified.col(0), amplified.col(2)));
}

fn resampler_matches_reference(device: &Device) {
    let cases = [
        (1, 12, 5001),
        (2, 24, 1),
        (3, 1, 50),
        (2, 3, 1000),
        (160, 147, 700),
        (48, 5, 99),
        (9999, 10_000, 300),
        (1, 1000, 2500),
    ];
    for (up, down, sample_count) in cases {
        let (resampler, signal) = (Resampler::new(device, up, down).unwrap(), generate_counts(sample_count, 3, 100.0));
        let (actual, expected) = (
            download_block(resampler.apply(&upload_block(device, &signal))),
            map_channels(&signal, |channel| resample_signal(channel, up, down)),
        );
        assert_eq!(
            (actual.nrows(), resampler.length(sample_count as u64)),
            (expected.nrows(), expected.nrows() as u64)
        );
        assert!(compute_relative_error(&actual, &expected) < 1e-5, "{up}/{down}");
    }
    let signal = generate_counts(40, 3, 0.0);
    assert_eq!(download_block(Resampler::new(device, 7, 7).unwrap().apply(&upload_block(device, &signal))), signal);
    assert_eq!(
        Resampler::new(device, 3, 2).unwrap().apply(&upload_block(device, &Mat::zeros(0, 3))).unwrap().shape(),
        [0, 3]
    );

    let generate_sine = |rate: f64, sample_count| {
        Mat::from_fn(sample_count, 3, |i, j| (TAU * 100.0 * i as f64 / rate + j as f64).sin())
    };
    let decimated = download_block(
        Resampler::new(device, 2500, 30_000).unwrap().apply(&upload_block(device, &generate_sine(SAMPLE_RATE, 3000))),
    );
    assert!(compute_max_abs(&(decimated - generate_sine(2500.0, 250)).get(10..240, ..).to_owned()) < 2e-3);
}

fn invalid_taps_and_factors_return_errors(device: &Device) {
    let create_fir = |taps, band, window| Fir::new(device, &WindowedSinc { taps, band, window }, SAMPLE_RATE);
    assert_error_contains(create_fir(11, Band::LowPass(15_000.0), Window::Hann), "Nyquist");
    assert_error_contains(create_fir(10, Band::HighPass(300.0), Window::Hann), "number of taps must be odd");
    assert_error_contains(create_fir(2, Band::LowPass(300.0), Window::Hann), "enough for a non-zero gain, got 2");
    assert_error_contains(create_fir(usize::MAX, Band::LowPass(300.0), Window::Hann), "taps must be from 1 to 262144");
    assert_error_contains(create_fir(11, Band::LowPass(300.0), Window::Kaiser(f64::NAN)), "beta");
    assert_error_contains(Fir::from_taps(device, &[]), "got 0");
    assert_error_contains(Fir::from_taps(device, &[1.0, f64::NAN]), "NaN");
    assert_error_contains(Resampler::new(device, 0, 3), "non-zero, got 0/3");
    assert_error_contains(Resampler::new(device, 3, 0), "non-zero, got 3/0");
    assert_error_contains(Resampler::new(device, 2, 20_002), "1/10001");
    assert!(matches!(
        Resampler::new(device, 10_001, 1),
        Err(Error::LimitExceeded { actual: 10_001, limit: 10_000, .. })
    ));
    assert!(matches!(Fir::from_taps(device, &[1e39]), Err(Error::Overflow { float_type: "float32", .. })));
    assert_error_contains(
        Resampler::new(device, 1, 2).unwrap().apply(&device.upload(&[0.0; 4], &[4]).unwrap()),
        "shape",
    );
}
