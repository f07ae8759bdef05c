//! Whitening under interference that is far larger than the channels' independent noise.

use dspk_ops::{
    Capabilities, Device, Probe, WhitenOptions,
    whiten::{Filtering, Neighbourhood, Referencing},
};
use dspk_tests::{
    error_metrics::*,
    matrices::{create_rng, generate_gaussian},
    signals::*,
};
use faer::{Mat, Scale};

use crate::{
    Suite, add_tests, assert_error_contains,
    whiten::{WhiteningResult, create_probe, fit_and_whiten, round_to_i16},
};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        if |device| device.capabilities().has_float64;
        global_whitening_keeps_full_rank,
        local_whitening_keeps_full_rank,
        null_directions_are_zeroed,
        filtered_counts_keep_full_rank,
    );
    add_tests!(suite, unresolved_rank_returns_an_error_without_f64);
}

const SAMPLE_COUNT: usize = 5000;

/// Unit noise plus Gaussian sources, whose amplitude on each channel is a row of `gains`.
fn generate_signal(gains: &Mat<f64>) -> Mat<f64> {
    let rng = &mut create_rng(31);
    round_matrix::<f32>(
        &(generate_gaussian(SAMPLE_COUNT, gains.ncols(), rng)
            + generate_gaussian(SAMPLE_COUNT, gains.nrows(), rng) * gains),
    )
}

fn fit_signal(
    device: &Device, signal: &Mat<f64>, probe: &Probe, neighbourhood: Neighbourhood,
) -> dspk_ops::Result<WhiteningResult> {
    let options =
        WhitenOptions { filter: Filtering::None, reference: Referencing::None, neighbourhood, ..Default::default() };
    fit_and_whiten(device, &flatten_matrices::<f32>(std::slice::from_ref(signal)), probe, &options)
}

/// Asserts that a global fit of `signal` reports `rank`, and gives unit variance in that many directions only.
#[track_caller]
fn assert_white_at_rank(device: &Device, signal: &Mat<f64>, rank: usize) {
    let outcome =
        fit_signal(device, signal, &Probe::from_channel_count(signal.ncols()), Neighbourhood::Global).unwrap();
    assert_eq!(outcome.whitener.report().rank, rank);
    let spectrum = compute_eigenvalues(&compute_covariance(&outcome.output));
    let is_expected = |(index, value): (usize, &f64)| (value - f64::from(index < rank)).abs() < 1e-2;
    assert!(spectrum.iter().enumerate().all(is_expected), "{spectrum:?}");
}

fn global_whitening_keeps_full_rank(device: &Device) {
    let all_gains = [
        Mat::full(1, 2, 700.0),
        Mat::full(1, 21, 40.0),
        Mat::from_fn(1, 21, |_, j| 5000.0 + 100.0 * j as f64),
        generate_gaussian(5, 40, &mut create_rng(32)) * Scale(400.0),
        // Interference on one tetrode only.
        Mat::from_fn(1, 40, |_, j| if j / 4 == 8 { 2000.0 } else { 0.0 }),
    ];
    for gains in all_gains {
        assert_white_at_rank(device, &generate_signal(&gains), gains.ncols());
    }
}

fn local_whitening_keeps_full_rank(device: &Device) {
    let signal = generate_signal(&Mat::full(1, 70, 1500.0));
    let outcome = fit_signal(device, &signal, &create_probe(70), Neighbourhood::Nearest(12)).unwrap();
    let report = outcome.whitener.report();
    assert_eq!((report.rank, report.deficient_channels.len()), (70, 0));
    let neighbours = find_nearest_channels(&generate_two_column_positions(70), 12);
    let expected = compute_local_zca(&compute_covariance(&signal), &neighbours);
    assert!(compute_relative_error(&outcome.matrix, &expected) < 1e-5);
}

fn filtered_counts_keep_full_rank(device: &Device) {
    let counts = round_to_i16(&(generate_signal(&Mat::full(1, 21, 900.0)) * Scale(5.0)));
    let outcome = fit_and_whiten(device, &counts, &create_probe(21), &WhitenOptions::default()).unwrap();
    assert_eq!(outcome.whitener.report().rank, 21);
    assert!(compute_identity_error(&compute_covariance(&outcome.output)) < 0.05);
}

fn null_directions_are_zeroed(device: &Device) {
    for amplitude in [0.0, 800.0] {
        let signal = generate_signal(&Mat::from_fn(1, 21, |_, j| amplitude * (1.0 + j as f64 / 10.0)));
        let error = generate_gaussian(SAMPLE_COUNT, 1, &mut create_rng(33)) * Scale(1e-3);
        let bridged =
            Mat::from_fn(SAMPLE_COUNT, 21, |i, j| if j == 6 { signal[(i, 5)] + error[(i, 0)] } else { signal[(i, j)] });
        assert_white_at_rank(device, &bridged, 20);
        let referenced = Mat::from_fn(SAMPLE_COUNT, 21, |i, j| signal[(i, j)] - signal.row(i).sum() / 21.0);
        assert_white_at_rank(device, &referenced, 20);
    }
    let rng = &mut create_rng(34);
    assert_white_at_rank(device, &(generate_gaussian(SAMPLE_COUNT, 4, rng) * generate_gaussian(4, 21, rng)), 4);
}

fn unresolved_rank_returns_an_error_without_f64(device: &Device) {
    let device = device.restrict_capabilities(Capabilities { has_float64: false, ..*device.capabilities() });
    assert_white_at_rank(&device, &generate_signal(&Mat::full(1, 21, 15.0)), 21);
    let signal = generate_signal(&Mat::full(1, 21, 700.0));
    assert_error_contains(
        fit_signal(&device, &signal, &Probe::from_channel_count(21), Neighbourhood::Global),
        "rank cannot be determined",
    );
}
