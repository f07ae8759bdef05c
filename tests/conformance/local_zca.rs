use dspk_ops::{
    Capabilities, Device, Error, Real, Status, WhiteningOptions,
    dense::{Algorithm, LocalZca, Matrices, Uncertainty},
};
use dspk_tests::{
    error_metrics::*,
    matrices::*,
    signals::{compute_local_zca, find_nearest_channels, generate_two_column_positions},
};
use faer::{Mat, Scale};

use crate::{Suite, add_float_tests, add_tests, assert_error_contains, dense::get_tolerance};

pub(crate) fn register(suite: &mut Suite) {
    add_float_tests!(suite, local_rows_match_their_neighbourhoods, local_batch_matches_each_covariance);
    add_tests!(suite, local_zca_without_f64_uses_jacobi, local_zca_of_singular_or_invalid_input_falls_back_to_jacobi);
    add_tests!(suite, if |device| device.capabilities().has_float64; tridiagonal_local_zca_is_accurate_to_f32_rounding);
}

fn local_rows_match_their_neighbourhoods<F: Real>(device: &Device) {
    let n = 90;
    let covariance = round_matrix::<F>(&generate_wishart(n, 3 * n, &mut create_rng(4)));
    let buffer = device.upload(&flatten_matrices::<F>(std::slice::from_ref(&covariance)), &[n, n]).unwrap();
    for k in [1, 32, 70] {
        let mut lists = find_nearest_channels(&generate_two_column_positions(n), k);
        // Ragged, and with the centre not always first.
        lists.iter_mut().enumerate().step_by(3).for_each(|(centre, list)| {
            list.truncate(1 + centre % k);
            list.reverse();
        });
        let mut plan = LocalZca::<F>::new(device, &lists, &WhiteningOptions::default()).unwrap();
        assert_error_contains(plan.fit(&device.upload(&vec![F::nan(); n * n], &[n, n]).unwrap()), "NaN");
        let result = plan.fit(&buffer).unwrap();
        let is_tridiagonal = size_of::<F>() == 4 && device.capabilities().has_float64 && k <= 64;
        assert_eq!(result.get_algorithm(), if is_tridiagonal { Algorithm::Tridiagonal } else { Algorithm::Jacobi });
        assert_eq!(result.ranks(), lists.iter().map(Vec::len).collect::<Vec<_>>());
        assert!(
            compute_relative_error(&download_matrices(&result.matrices)[0], &compute_local_zca(&covariance, &lists))
                <= get_tolerance::<F>(k.max(4))
        );
    }
}

const LOCAL_CHANNEL_COUNT: usize = 45;

fn list_local_neighbours() -> Vec<Vec<usize>> {
    find_nearest_channels(&generate_two_column_positions(LOCAL_CHANNEL_COUNT), 21)
}

fn fit_local_zca(device: &Device, covariance: &Mat<f64>, options: WhiteningOptions) -> dspk_ops::Result<Matrices<f32>> {
    let buffer = device.upload(&flatten_matrices(std::slice::from_ref(covariance)), &[LOCAL_CHANNEL_COUNT; 2])?;
    LocalZca::new(device, &list_local_neighbours(), &options)?.fit(&buffer)
}

/// The covariance of a common mode of variance 1, plus independent noise.
fn make_common_mode_covariance(noise_variance: f64) -> Mat<f64> {
    Mat::from_fn(LOCAL_CHANNEL_COUNT, LOCAL_CHANNEL_COUNT, |i, j| if i == j { 1.0 + noise_variance } else { 1.0 })
}

fn assert_local_zca_is_accurate(device: &Device, expected_algorithm: Algorithm, tolerance: f64) {
    let (n, rng) = (LOCAL_CHANNEL_COUNT, &mut create_rng(8));
    let definite = generate_wishart(n, 2 * n, rng);
    let cases = [
        (apply_grading(&definite, 1.0, rng), 0.0),
        (make_common_mode_covariance(1e-3), 0.0),
        (Mat::identity(n, n), 0.5),
        (&definite * Scale(1e-30), 0.0),
    ];
    for (covariance, epsilon) in cases {
        let covariance = round_matrix::<f32>(&covariance);
        let result = fit_local_zca(device, &covariance, WhiteningOptions { epsilon, ..Default::default() }).unwrap();
        assert_eq!(result.get_algorithm(), expected_algorithm);
        let regularised = covariance + Mat::<f64>::identity(n, n) * Scale(epsilon);
        let expected = compute_local_zca(&regularised, &list_local_neighbours());
        let error = compute_relative_error(&download_matrices(&result.matrices)[0], &expected);
        assert!(error <= tolerance, "{error:e}");
    }
}

fn tridiagonal_local_zca_is_accurate_to_f32_rounding(device: &Device) {
    assert_local_zca_is_accurate(device, Algorithm::Tridiagonal, f32::EPSILON.into());
}

fn local_zca_without_f64_uses_jacobi(device: &Device) {
    let f32_only = device.restrict_capabilities(Capabilities { has_float64: false, ..*device.capabilities() });
    assert_local_zca_is_accurate(&f32_only, Algorithm::Jacobi, 1e-3);
}

fn local_zca_of_singular_or_invalid_input_falls_back_to_jacobi(device: &Device) {
    let (n, rng) = (LOCAL_CHANNEL_COUNT, &mut create_rng(8));
    let definite = generate_wishart(n, 2 * n, rng);
    let uncertainty = Uncertainty { noise_floor: 0.2, ..Default::default() };
    let with_floor = WhiteningOptions { uncertainty, ..Default::default() };
    let singular_cases = [
        (generate_wishart(n, 10, rng), Default::default(), 10),
        (make_common_mode_covariance(0.1), with_floor, 1),
        (Mat::zeros(n, n), with_floor, 0),
    ];
    for (covariance, options, rank) in singular_cases {
        let result = fit_local_zca(device, &covariance, options).unwrap();
        assert_eq!((result.ranks(), result.get_algorithm()), (vec![rank; n], Algorithm::Jacobi));
    }
    let perturb =
        |increment| Mat::from_fn(n, n, |i, j| definite[(i, j)] + if (i, j) == (3, 4) { increment } else { 0.0 });
    let invalid_cases = [
        (perturb(0.01), Status::NotSymmetric),
        (perturb(f64::INFINITY), Status::NotFinite),
        (-&definite, Status::NotSemidefinite),
    ];
    for (covariance, expected) in invalid_cases {
        let result = fit_local_zca(device, &covariance, Default::default());
        assert!(matches!(result, Err(Error::Matrix { index: 0, status, failed: 1 }) if status == expected));
    }
}

fn local_batch_matches_each_covariance<F: Real>(device: &Device) {
    let (n, rng) = (19, &mut create_rng(11));
    let mut lists = find_nearest_channels(&generate_two_column_positions(n), 7);
    lists[4].truncate(3);
    let sizes: Vec<_> = lists.iter().map(Vec::len).collect();
    let mut covariances =
        [1.0, 50.0, 0.01].map(|scale| round_matrix::<F>(&(generate_wishart(n, 3 * n, rng) * Scale(scale))));
    let expected = covariances.each_ref().map(|covariance| compute_local_zca(covariance, &lists));
    let mut plan = LocalZca::<F>::new(device, &lists, &WhiteningOptions::default()).unwrap();
    for matrix_count in [3, 1, 2] {
        let result = plan.fit(&upload_matrices::<F>(device, &covariances[..matrix_count])).unwrap();
        assert_eq!((result.matrices.shape(), result.ranks()), (&[matrix_count, n, n][..], sizes.repeat(matrix_count)));
        for (actual, expected) in download_matrices(&result.matrices).iter().zip(&expected) {
            assert!(compute_relative_error(actual, expected) <= get_tolerance::<F>(7));
        }
    }
    assert_eq!(plan.fit(&device.upload(&[], &[0, n, n]).unwrap()).unwrap().matrices.shape(), [0, n, n]);

    covariances[1] = Mat::ones(n, n);
    let result = plan.fit(&upload_matrices::<F>(device, &covariances)).unwrap();
    assert_eq!(result.ranks(), [&sizes[..], &vec![1; n], &sizes].concat());
    assert!(compute_relative_error(&download_matrices(&result.matrices)[2], &expected[2]) <= get_tolerance::<F>(7));
    covariances[2][(5, 5)] = f64::NAN;
    let result = plan.fit(&upload_matrices::<F>(device, &covariances));
    assert!(matches!(result, Err(Error::Matrix { index: 2, status: Status::NotFinite, failed: 1 })));
}
