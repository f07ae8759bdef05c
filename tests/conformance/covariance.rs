use approx::assert_relative_eq;
use dspk_ops::{
    Capabilities, CovarianceAccumulator, Device, Error, Real, Status,
    covariance::{covariance, ledoit_wolf, oracle_shrinkage},
};
use dspk_tests::{
    error_metrics::*,
    signals::{
        generate_noise, {self},
    },
};
use faer::{Mat, Scale};

use crate::{Suite, add_float_tests, add_tests, assert_error_contains, capabilities::supports_long_loops};

pub(crate) fn register(suite: &mut Suite) {
    add_float_tests!(
        suite,
        batches_of_any_shape_match_reference,
        shrinkage_matches_its_formulas,
        ledoit_wolf_centres_integer_values,
        shrinkage_is_zero_with_one_channel,
        non_finite_samples_return_an_error
    );
    // Software Vulkan would take several minutes.
    add_tests!(suite, if supports_long_loops; an_hour_of_samples_with_large_offset_is_accurate);
    add_tests!(
        suite,
        accuracy_is_independent_of_channel_scale,
        terms_after_outlier_are_not_lost,
        accumulators_merge_after_serialisation,
        invalid_block_leaves_accumulator_unchanged
    );
    add_tests!(
        suite,
        if |device| device.capabilities().has_tensor_cores;
        terms_after_outlier_are_not_lost_with_single_run_splits,
        terms_after_outlier_are_not_lost_without_tensor_cores
    );
}

/// The largest error relative to √(cᵢᵢ cⱼⱼ).
fn compute_scaled_error(actual: &Mat<f64>, expected: &Mat<f64>) -> f64 {
    let n = expected.nrows();
    compute_max_abs(&Mat::from_fn(n, n, |i, j| {
        (actual[(i, j)] - expected[(i, j)]) / (expected[(i, i)] * expected[(j, j)]).sqrt()
    }))
}

fn add_offset<F: Real>(signal: &Mat<f64>, level: f64) -> Mat<f64> {
    round_matrix::<F>(&Mat::from_fn(signal.nrows(), signal.ncols(), |i, j| {
        signal[(i, j)] + level * (1.0 + j as f64 / 100.0)
    }))
}

fn add_block(accumulator: &mut CovarianceAccumulator, device: &Device, block: &Mat<f64>) -> dspk_ops::Result<()> {
    accumulator
        .add(&device.upload(&flatten_matrices::<f32>(std::slice::from_ref(block)), &[block.nrows(), block.ncols()])?)
}

fn batches_of_any_shape_match_reference<F: Real>(device: &Device) {
    for (window_count, sample_count, channel_count) in
        [(1, 2, 1), (5, 17, 3), (3, 1300, 37), (1, 9000, 144), (2, 333, 68), (300, 40, 67)]
    {
        let windows: Vec<_> = (0..window_count)
            .map(|seed| add_offset::<F>(&generate_noise(sample_count, channel_count, seed), 2e4))
            .collect();
        for (window, actual) in
            windows.iter().zip(download_matrices(&covariance(&upload_matrices::<F>(device, &windows)).unwrap()))
        {
            let error = compute_scaled_error(&actual, &signals::compute_covariance(window));
            assert!(error <= 16.0 * F::epsilon().into().max(3e-16), "{sample_count} × {channel_count}: {error:e}");
            assert!(actual == actual.transpose());
        }
    }
}

fn accuracy_is_independent_of_channel_scale(device: &Device) {
    let (sample_count, channel_count) = (9000, 132);
    let mut signal = generate_noise(sample_count, channel_count, 5);
    // Channels with an outlier: in the first row, in the last row, and among zeros.
    signal.col_mut(2).fill(0.0);
    (signal[(0, 0)], signal[(sample_count - 1, 1)], signal[(777, 2)]) = (3e5, -1e9, 1.0);
    let graded = Mat::from_fn(sample_count, channel_count, |i, j| signal[(i, j)] * 3f64.powi(j as i32 % 7 * 9 - 27));
    let graded = round_matrix::<f32>(&graded);
    let actual =
        download_matrices(&covariance(&upload_matrices::<f32>(device, std::slice::from_ref(&graded))).unwrap())
            .remove(0);
    let error = compute_scaled_error(&actual, &signals::compute_covariance(&graded));
    assert!(error < 2e-6, "{error:e}");
}

/// Each channel has a different background amplitude, so that for each partial sum length some channel's sum is just
/// under the rounding error of the outlier's square.
fn assert_outlier_loses_no_terms(device: &Device, capabilities: Capabilities) {
    let device = &device.restrict_capabilities(capabilities);
    for (window_count, sample_count, channel_count) in [(1, 40_000, 36), (24, 4096, 132), (2, 4096, 131)] {
        let noise = generate_noise(sample_count, channel_count, 3);
        let signal = round_matrix::<f32>(&Mat::from_fn(sample_count, channel_count, |i, j| {
            let background = 2f64.powf(-11.0 - 7.0 * j as f64 / channel_count as f64);
            let amplitude = if i < 2 { 0.71 } else { background * if j % 2 == 0 { 1.0 } else { noise[(i / 2, j)] } };
            if i % 2 == 0 { amplitude } else { -amplitude }
        }));
        let expected = signals::compute_covariance(&signal);
        let buffer = upload_matrices::<f32>(device, &vec![signal; window_count]);
        let error =
            compute_scaled_error(&download_matrices(&covariance(&buffer).unwrap())[window_count - 1], &expected);
        assert!(error < 2e-6, "{:?}: {error:e}", buffer.shape());
    }
}

fn terms_after_outlier_are_not_lost(device: &Device) {
    // With one multiprocessor, tensor cores use the longest splits.
    assert_outlier_loses_no_terms(device, Capabilities { multiprocessor_count: 1, ..*device.capabilities() });
}

fn terms_after_outlier_are_not_lost_with_single_run_splits(device: &Device) {
    let capabilities = Capabilities { multiprocessor_count: 1, shared_bytes: 96 << 10, ..*device.capabilities() };
    assert_outlier_loses_no_terms(device, capabilities);
}

fn terms_after_outlier_are_not_lost_without_tensor_cores(device: &Device) {
    assert_outlier_loses_no_terms(device, Capabilities { has_tensor_cores: false, ..*device.capabilities() });
}

/// Ledoit and Wolf's intensity from its definition, without the limit of 1.
fn compute_ledoit_wolf_intensity(window: &Mat<f64>) -> f64 {
    let ((sample_count, n), c) = (window.shape(), signals::compute_covariance(window));
    let target = Mat::<f64>::identity(n, n) * Scale(c.diagonal().column_vector().sum() / n as f64);
    let mean = Mat::<f64>::full(1, sample_count, 1.0 / sample_count as f64) * window;
    let compute_deviation = |t: usize| {
        let x = window.row(t) - mean.row(0);
        (x.transpose() * &x - &c).squared_norm_l2()
    };
    (0..sample_count).map(compute_deviation).sum::<f64>() / sample_count.pow(2) as f64 / (&c - target).squared_norm_l2()
}

fn ledoit_wolf_centres_integer_values<F: Real>(device: &Device) {
    let noise = generate_noise(700, 11, 6);
    // Binary values, and counts on an offset at which f32 has no fraction bits.
    for (divisor, level) in [(f64::INFINITY, 0.0), (15.0, 0.0), (15.0, 1e7)] {
        let window =
            Mat::from_fn(700, 11, |i, j| level + (noise[(i, j)] / divisor).round() + f64::from(noise[(i, j)] > 2.0));
        let actual = ledoit_wolf(&upload_matrices::<F>(device, std::slice::from_ref(&window)))
            .unwrap()
            .intensities
            .to_vec()
            .unwrap();
        assert_relative_eq!(actual[0].into(), compute_ledoit_wolf_intensity(&window), max_relative = 1e-4);
    }
}

fn shrinkage_is_zero_with_one_channel<F: Real>(device: &Device) {
    let buffer = upload_matrices::<F>(device, &[generate_noise(77, 1, 1), generate_noise(77, 1, 2)]);
    let expected = covariance(&buffer).unwrap();
    for shrunk in [ledoit_wolf(&buffer).unwrap(), oracle_shrinkage(&expected, 77).unwrap()] {
        assert_eq!(shrunk.intensities.to_vec().unwrap(), [F::zero(); 2]);
        assert_eq!(shrunk.covariances.to_vec().unwrap(), expected.to_vec().unwrap());
    }
}

fn non_finite_samples_return_an_error<F: Real>(device: &Device) {
    // 70 channels use tensor cores, and row 0 is the reference row of the sums.
    for (channel_count, row) in [(5, 0), (5, 130), (70, 0), (70, 199)] {
        for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, F::max_value().into() / 1e3] {
            let mut windows = [1, 2, 3].map(|seed| generate_noise(200, channel_count, seed));
            windows[1][(row, channel_count - 2)] = value;
            let (buffer, message) = (upload_matrices::<F>(device, &windows), format!("channel {}", channel_count - 2));
            assert_error_contains(covariance(&buffer), &format!("{message} of window 1 (or its square) contains NaN"));
            assert_error_contains(ledoit_wolf(&buffer), &format!("{message} of window 1 (or its square) contains NaN"));
            let block = upload_matrices::<F>(device, &windows[1..2]).reshape(&[200, channel_count]).unwrap();
            assert_error_contains(
                CovarianceAccumulator::new().add(&block),
                &format!("{message} (or its square) contains NaN"),
            );
        }
    }
    for (index, value) in [((0, 2), f64::NAN), ((1, 1), f64::INFINITY), ((2, 0), f64::INFINITY)] {
        let mut covariances = [Mat::identity(3, 3), Mat::identity(3, 3)];
        covariances[1][index] = value;
        let result = oracle_shrinkage(&upload_matrices::<F>(device, &covariances), 50);
        assert!(matches!(result, Err(Error::Matrix { index: 1, status: Status::NotFinite, .. })));
    }
}

fn shrinkage_matches_its_formulas<F: Real>(device: &Device) {
    let (sample_count, n) = (30, 12);
    let windows =
        [1.0, 1e-12, 0.0].map(|scale| round_matrix::<F>(&(generate_noise(sample_count, n, 1) * Scale(scale))));
    let buffer = upload_matrices::<F>(device, &windows);
    let c = signals::compute_covariance(&windows[0]);
    let target = Mat::<f64>::identity(n, n) * Scale(c.diagonal().column_vector().sum() / n as f64);
    let distance = (&c - &target).squared_norm_l2();
    let ledoit_wolf_intensity = compute_ledoit_wolf_intensity(&windows[0]);
    let oracle_intensity =
        (c.squared_norm_l2() + n as f64 * target.squared_norm_l2()) / (sample_count + 1) as f64 / distance;

    let oracle = oracle_shrinkage(&covariance(&buffer).unwrap(), sample_count as u32);
    for (shrunk, expected) in
        [(ledoit_wolf(&buffer).unwrap(), ledoit_wolf_intensity), (oracle.unwrap(), oracle_intensity)]
    {
        let intensities: Vec<f64> = shrunk.intensities.to_vec().unwrap().into_iter().map(Into::into).collect();
        let tolerance = 100.0 * F::epsilon().into();
        assert!(expected < 1.0);
        assert_relative_eq!(&intensities[..], &[expected, expected, 0.0][..], max_relative = tolerance);
        let results = download_matrices(&shrunk.covariances);
        assert!(
            compute_relative_error(&results[0], &(&c * Scale(1.0 - expected) + &target * Scale(expected))) < tolerance
        );
        assert_eq!(compute_max_abs(&results[2]), 0.0);
    }
}

fn an_hour_of_samples_with_large_offset_is_accurate(device: &Device) {
    let (row_count, channel_count) = (1_080_000, 2);
    let halves = [1, 2].map(|seed| {
        // One integer channel with few distinct values, and one channel with many.
        let noise = generate_noise(row_count, channel_count, seed);
        let counts = Mat::from_fn(row_count, channel_count, |i, j| {
            if j == 0 { (noise[(i, j)] / 12.0 + 0.3).round() } else { noise[(i, j)] }
        });
        add_offset::<f32>(&counts, 3e4 + seed as f64)
    });
    let blocks = halves.each_ref().map(|half| {
        upload_matrices::<f32>(device, std::slice::from_ref(half)).reshape(&[row_count, channel_count]).unwrap()
    });
    let mut accumulator = CovarianceAccumulator::new();
    (0..100).for_each(|index| accumulator.add(&blocks[index % 2]).unwrap());
    assert_eq!(accumulator.samples(), 3600 * 30_000);
    let both = Mat::from_fn(2 * row_count, channel_count, |i, j| halves[i / row_count][(i % row_count, j)]);
    assert!(
        compute_scaled_error(&to_matrix(accumulator.covariance(), channel_count), &signals::compute_covariance(&both))
            < 2e-6
    );
}

fn accumulators_merge_after_serialisation(device: &Device) {
    let drifting = generate_noise(3000, 9, 3) + Mat::from_fn(3000, 9, |i, j| (i * j) as f64 / 10.0);
    let signal = round_matrix::<f32>(&drifting);
    let mut parts = [CovarianceAccumulator::new(), CovarianceAccumulator::new()];
    for (index, rows) in [0..1, 1..1, 1..700, 700..701, 701..3000].into_iter().enumerate() {
        add_block(&mut parts[index % 2], device, &signal.get(rows, ..).to_owned()).unwrap();
    }
    let json = serde_json::to_string(&parts[1]).unwrap();
    parts[0].merge(&serde_json::from_str(&json).unwrap()).unwrap();
    assert_eq!(parts[0].samples(), 3000);
    assert!(compute_scaled_error(&to_matrix(parts[0].covariance(), 9), &signals::compute_covariance(&signal)) < 2e-6);
    assert_relative_eq!(parts[0].mean()[8], signal.col(8).sum() / 3000.0, max_relative = 1e-6);
    let newer = serde_json::from_str::<CovarianceAccumulator>(&json.replace("\"version\":2", "\"version\":3"));
    assert!(newer.unwrap_err().to_string().contains("format version 3"));
}

fn invalid_block_leaves_accumulator_unchanged(device: &Device) {
    let mut accumulator = CovarianceAccumulator::new();
    let mut block = generate_noise(100, 4, 4);
    add_block(&mut accumulator, device, &block).unwrap();
    let before = accumulator.clone();
    assert_error_contains(
        add_block(&mut accumulator, device, &generate_noise(100, 5, 4)),
        "expected 4 channels, got 5 channels",
    );
    block[(50, 2)] = f64::NAN;
    let result = add_block(&mut accumulator, device, &block);
    assert!(matches!(result, Err(Error::NonFinite { name }) if name.starts_with("channel 2")));
    assert_eq!(accumulator, before);
}
