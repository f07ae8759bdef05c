use std::path::PathBuf;

use dspk_ops::{
    Device, Error, Real, Status, WhiteningOptions,
    dense::{
        Algorithm, LocalZca, MatrixFunction, Method, NullSpace, Uncertainty, matrix_function, matrix_function_each,
        whitening_matrices_each,
    },
    whitening_matrices,
};
use dspk_tests::{error_metrics::*, matrices::*};
use faer::{Mat, Scale, Side};

use crate::{Suite, add_float_tests, add_tests, assert_error_contains, capabilities::is_gpu, eigen::list_tier_cases};

pub(crate) fn register(suite: &mut Suite) {
    add_float_tests!(
        suite,
        matrix_functions_match_faer,
        singular_and_indefinite_matrices_have_distinct_statuses,
        every_method_whitens,
        ill_conditioned_covariances_are_whitened_or_fall_back_to_jacobi,
        negative_eigenvalue_leaves_other_directions_unchanged,
        ambiguous_rank_returns_an_error,
    );
    add_float_tests!(suite, if is_gpu; single_large_covariance_uses_newton_schulz_on_gpu);
    add_float_tests!(suite, if |device| !is_gpu(device); single_large_covariance_uses_jacobi_on_cpu);
    add_tests!(
        suite,
        rank_is_independent_of_channel_units,
        epsilon_and_noise_floor_change_eigenvalue_weights,
        empty_batches_are_whitened,
        invalid_arguments_return_specific_errors
    );
    add_tests!(
        suite,
        if |device| device.capabilities().has_float64;
        f32_rounding_in_f64_input_is_null
    );
    suite.add_with_data("dense::meg_covariance_is_whitened", meg_covariance_is_whitened);
}

pub fn get_tolerance<F: Real>(n: usize) -> f64 {
    10.0 * n as f64 * F::epsilon().into()
}

fn apply_whitening(w: &Mat<f64>, covariance: &Mat<f64>) -> Mat<f64> {
    w * covariance * w.transpose()
}

type ScalarFunction = fn(f64) -> f64;

fn matrix_functions_match_faer<F: Real>(device: &Device) {
    let functions: [(_, ScalarFunction); 7] = [
        (MatrixFunction::SquareRoot, f64::sqrt),
        (MatrixFunction::InverseSquareRoot, |x| x.sqrt().recip()),
        (MatrixFunction::Logarithm, f64::ln),
        (MatrixFunction::Power(0.3), |x| x.powf(0.3)),
        (MatrixFunction::Power(-2.0), |x| x.powi(-2)),
        (MatrixFunction::Power(0.0), |_| 1.0),
        (MatrixFunction::PseudoInverse, f64::recip),
    ];
    for (n, _) in list_tier_cases(device) {
        let rng = &mut create_rng(1);
        let matrices =
            [1.0, 1e-11, 3e9].map(|scale| round_matrix::<F>(&(generate_wishart(n, 4 * n, rng) * Scale(scale))));
        let buffer = upload_matrices::<F>(device, &matrices);
        for (function, scalar) in functions {
            let result = matrix_function(&buffer, function, Uncertainty::default()).unwrap();
            assert_eq!((result.ranks(), result.get_algorithm()), (vec![n; 3], Algorithm::Jacobi));
            for (a, actual) in matrices.iter().zip(download_matrices(&result.matrices)) {
                let error = compute_relative_error(&actual, &compute_spectral_function(a, scalar));
                assert!(error <= get_tolerance::<F>(n), "{function:?}, n = {n}: {error:e}");
            }
        }
    }
}

fn singular_and_indefinite_matrices_have_distinct_statuses<F: Real>(device: &Device) {
    for (n, _) in list_tier_cases(device) {
        let rng = &mut create_rng(2);
        let rank = n / 3;
        let definite = generate_wishart(n, 4 * n, rng);
        let slightly_negative =
            generate_with_spectrum(&(0..n).map(|i| if i == 0 { -0.05 } else { 1.0 }).collect::<Vec<_>>(), rng);
        let matrices = [
            generate_wishart(n, rank, rng),
            Mat::zeros(n, n),
            slightly_negative,
            -&definite,
            Mat::full(n, n, f64::NAN),
            definite,
        ];
        let buffer = upload_matrices::<F>(device, &matrices);
        let run = |function| matrix_function_each(&buffer, function, Uncertainty::default()).unwrap();
        let other_statuses = [Status::NotSemidefinite, Status::NotSemidefinite, Status::NotFinite, Status::Ok];

        let logarithm = run(MatrixFunction::Logarithm);
        assert_eq!(logarithm.statuses(), [&[Status::Singular; 2][..], &other_statuses].concat());
        assert_error_contains(logarithm.check(), "matrix 0 is singular (5 matrices failed");
        assert!(download_matrices(&logarithm.matrices)[..5].iter().all(|result| result[(0, 0)].is_nan()));

        let inverse = run(MatrixFunction::PseudoInverse);
        assert_eq!(inverse.statuses(), [&[Status::Ok; 2][..], &other_statuses].concat());
        assert_eq!(inverse.ranks()[..2], [rank, 0]);
        let results = download_matrices(&inverse.matrices);
        let expected = compute_spectral_function(&matrices[0], |x| if x > 1e-6 { 1.0 / x } else { 0.0 });
        assert!(compute_relative_error(&results[0], &expected) <= get_tolerance::<F>(n));
        assert_eq!(compute_max_abs(&results[1]), 0.0);
        assert!(compute_identity_error(&(&results[5] * &matrices[5])) <= get_tolerance::<F>(n));

        let cholesky = WhiteningOptions { method: Method::Cholesky, ..Default::default() };
        let statuses = whitening_matrices_each(&buffer, &cholesky).unwrap().statuses();
        assert_eq!(statuses, [&[Status::Singular; 4][..], &other_statuses[2..]].concat());
    }
}

fn every_method_whitens<F: Real>(device: &Device) {
    for (n, _) in list_tier_cases(device) {
        let rng = &mut create_rng(3);
        let matrices =
            [0.0, 8.0].map(|decades| round_matrix::<F>(&apply_grading(&generate_wishart(n, 4 * n, rng), decades, rng)));
        let buffer = upload_matrices::<F>(device, &matrices);
        let run = |method| {
            let result = whitening_matrices(&buffer, &WhiteningOptions { method, ..Default::default() }).unwrap();
            assert_eq!(
                result.get_algorithm(),
                if method == Method::Cholesky { Algorithm::Cholesky } else { Algorithm::Jacobi }
            );
            download_matrices(&result.matrices)
        };
        let [zca, pca, leading, cholesky] =
            [Method::Zca, Method::Pca { rank: None }, Method::Pca { rank: Some(3) }, Method::Cholesky].map(run);
        for (index, covariance) in matrices.iter().enumerate() {
            for (name, w) in [("ZCA", &zca), ("PCA", &pca), ("leading", &leading), ("Cholesky", &cholesky)] {
                let error = compute_identity_error(&apply_whitening(&w[index], covariance));
                assert!(error <= get_tolerance::<F>(n), "{name}, matrix {index}, n = {n}: {error:e}");
            }
            assert!(leading[index] == pca[index].get(..3, ..));
            assert!(compute_relative_error(&zca[index].transpose().to_owned(), &zca[index]) <= get_tolerance::<F>(n));
        }
        let variances: Vec<_> = pca[0].row_iter().map(|row| row.norm_l2().powi(-2)).collect();
        approx::assert_relative_eq!(
            &variances[..],
            &compute_eigenvalues(&matrices[0])[..],
            max_relative = get_tolerance::<F>(n)
        );
        assert!(
            compute_identity_error(&(&cholesky[0] * matrices[0].llt(Side::Lower).unwrap().L()))
                <= get_tolerance::<F>(n)
        );
    }
}

/// An order at which a GPU tries Newton–Schulz iteration.
const LARGE_ORDER: usize = 101;

/// Asserts that W C Wᵀ is a projector of this `rank`, and returns the algorithm that ran.
fn assert_zca_whitens<F: Real>(device: &Device, covariance: &Mat<f64>, rank: usize, condition: f64) -> Algorithm {
    let covariance = round_matrix::<F>(covariance);
    let buffer = upload_matrices::<F>(device, std::slice::from_ref(&covariance));
    let result = whitening_matrices(&buffer, &WhiteningOptions::default()).unwrap();
    assert_eq!(result.ranks(), [rank]);
    let white = apply_whitening(&download_matrices(&result.matrices)[0], &covariance);
    assert!(compute_max_abs(&(&white * &white - &white)) <= 5.0 * condition * F::epsilon().into());
    approx::assert_relative_eq!(white.diagonal().column_vector().sum(), rank as f64, max_relative = 1e-4);
    result.get_algorithm()
}

fn single_large_covariance_uses_newton_schulz_on_gpu<F: Real>(device: &Device) {
    let covariance = generate_wishart(LARGE_ORDER, 2 * LARGE_ORDER, &mut create_rng(5));
    assert_eq!(assert_zca_whitens::<F>(device, &covariance, LARGE_ORDER, 30.0), Algorithm::NewtonSchulz);
}

fn single_large_covariance_uses_jacobi_on_cpu<F: Real>(device: &Device) {
    let covariance = generate_wishart(LARGE_ORDER, 2 * LARGE_ORDER, &mut create_rng(5));
    assert_eq!(assert_zca_whitens::<F>(device, &covariance, LARGE_ORDER, 30.0), Algorithm::Jacobi);
}

fn ill_conditioned_covariances_are_whitened_or_fall_back_to_jacobi<F: Real>(device: &Device) {
    let (n, rng) = (LARGE_ORDER, &mut create_rng(5));
    let mut asymmetric = generate_wishart(n, 2 * n, rng);
    asymmetric[(3, 70)] += 0.01;
    let result = whitening_matrices(&upload_matrices::<F>(device, &[asymmetric]), &WhiteningOptions::default());
    assert!(matches!(result, Err(Error::Matrix { status: Status::NotSymmetric, .. })));

    // At this condition number the residual check decides, so either algorithm may give the result.
    let spectrum: Vec<_> = (0..n).map(|i| 900.0 * 3e3f64.powf(-(i as f64) / (n - 1) as f64)).collect();
    assert_zca_whitens::<F>(device, &generate_with_spectrum(&spectrum, rng), n, 3e3);
    assert_eq!(assert_zca_whitens::<F>(device, &generate_wishart(n, n / 2, rng), n / 2, 30.0), Algorithm::Jacobi);
    let graded = apply_grading(&generate_wishart(n, 2 * n, rng), 8.0, rng);
    assert_eq!(assert_zca_whitens::<F>(device, &graded, n, 30.0), Algorithm::Jacobi);
}

fn rank_is_independent_of_channel_units(device: &Device) {
    // Average-referenced channels in volts, and independent ones in teslas.
    let (n, rng) = (24, &mut create_rng(6));
    let x = generate_gaussian(n, 500, rng);
    let compute_mean = |t: usize| (0..n / 2).map(|i| x[(i, t)]).sum::<f64>() / (n / 2) as f64;
    let x =
        Mat::from_fn(n, 500, |i, t| if i < n / 2 { 1e-5 * (x[(i, t)] - compute_mean(t)) } else { 1e-9 * x[(i, t)] });
    let covariance = symmetrise_matrix(&(&x * x.transpose()));
    let result = whitening_matrices(
        &upload_matrices::<f32>(device, std::slice::from_ref(&covariance)),
        &WhiteningOptions::default(),
    )
    .unwrap();
    assert_eq!(result.ranks(), [n - 1]);
    let white = apply_whitening(&download_matrices(&result.matrices)[0], &covariance);
    assert!(compute_identity_error(&white.get(n / 2.., n / 2..).to_owned()) < 1e-3);
    approx::assert_relative_eq!(white.diagonal().column_vector().sum(), (n - 1) as f64, max_relative = 1e-3);
}

fn epsilon_and_noise_floor_change_eigenvalue_weights(device: &Device) {
    for n in [6, 100] {
        let covariance = generate_with_spectrum(
            &(0..n).map(|i| if i == 0 { 0.05 } else { 1.0 + i as f64 / 8.0 }).collect::<Vec<_>>(),
            &mut create_rng(7),
        );
        let buffer = upload_matrices::<f32>(device, std::slice::from_ref(&covariance));
        let uncertainty = Uncertainty { noise_floor: 0.1, ..Default::default() };
        let cases: [(_, _, ScalarFunction); 3] = [
            (WhiteningOptions { epsilon: 0.01, ..Default::default() }, n, |x| (x + 0.01).sqrt().recip()),
            (WhiteningOptions { uncertainty, ..Default::default() }, n - 1, |x| {
                if x > 0.1 { x.sqrt().recip() } else { 0.0 }
            }),
            (WhiteningOptions { uncertainty, null_space: NullSpace::Amplify, ..Default::default() }, n - 1, |x| {
                x.sqrt().recip()
            }),
        ];
        for (options, rank, scalar) in cases {
            let result = whitening_matrices(&buffer, &options).unwrap();
            assert_eq!(result.ranks(), [rank]);
            assert!(
                compute_relative_error(
                    &download_matrices(&result.matrices)[0],
                    &compute_spectral_function(&covariance, scalar)
                ) < 1e-4
            );
        }
    }
}

fn invalid_arguments_return_specific_errors(device: &Device) {
    let buffer = upload_matrices::<f32>(device, &[Mat::identity(3, 3)]);
    let whiten =
        |method, epsilon| whitening_matrices(&buffer, &WhiteningOptions { method, epsilon, ..Default::default() });
    assert!(matches!(whiten(Method::Zca, -1.0), Err(Error::InvalidParameter { name, .. }) if name == "epsilon"));
    assert_error_contains(whiten(Method::Pca { rank: Some(4) }, 0.0), "rank must be from 1 to 3, got 4");
    assert_error_contains(whiten(Method::Pca { rank: Some(0) }, 0.0), "rank must be from 1 to 3, got 0");
    assert_error_contains(whiten(Method::Cholesky, 1.0), "epsilon must be 0 for Cholesky");
    let huge = upload_matrices::<f32>(device, &[Mat::full(1, 1, 1e30)]);
    let result = matrix_function(&huge, MatrixFunction::Power(2.0), Default::default());
    assert!(matches!(result, Err(Error::Matrix { status: Status::Overflow, .. })));
    let make_plan = |first_list| LocalZca::<f32>::new(device, &[first_list, vec![1]], &Default::default());
    assert!(matches!(make_plan(vec![0, 2]), Err(Error::IndexOutOfRange { index: 2, len: 2, .. })));
    assert!(matches!(make_plan(vec![1, 1]), Err(Error::DuplicateIndex { index: 1, .. })));
    let mut plan = make_plan(vec![0, 1]).unwrap();
    assert!(matches!(plan.fit(&buffer), Err(Error::LengthMismatch { expected: 2, actual: 3, .. })));
    let output = plan.fit(&upload_matrices(device, &[Mat::identity(2, 2)])).unwrap().matrices;
    assert!(matches!(plan.fit(&output), Err(Error::AliasedInput)));
}

fn empty_batches_are_whitened(device: &Device) {
    for method in [Method::Zca, Method::Pca { rank: None }, Method::Cholesky] {
        for shape in [[0, 4, 4], [2, 0, 0]] {
            let result = whitening_matrices(
                &device.upload::<f32>(&[], &shape).unwrap(),
                &WhiteningOptions { method, ..Default::default() },
            )
            .unwrap();
            assert_eq!((result.matrices.shape(), result.ranks().len()), (&shape[..], shape[0]));
        }
    }
}

fn meg_covariance_is_whitened(device: &Device, data_directory: PathBuf) {
    let stored = dspk_io::npy::read_f64(&data_directory.join("covariance/test_erm-cov.npy")).unwrap();
    let n = stored.shape()[0];
    let covariance = to_matrix(stored.as_slice().unwrap(), n);
    let result = whitening_matrices(
        &upload_matrices::<f64>(device, std::slice::from_ref(&covariance)),
        &WhiteningOptions::default(),
    )
    .unwrap();
    assert_eq!(result.ranks(), [n]);
    let error = compute_identity_error(&apply_whitening(&download_matrices(&result.matrices)[0], &covariance));
    assert!(error <= 1e-4, "{error:e}");
    let f32_result =
        whitening_matrices(&upload_matrices::<f32>(device, &[covariance]), &WhiteningOptions::default()).unwrap();
    assert_eq!(f32_result.ranks(), [n]);
}

/// A matrix with a non-uniform diagonal, the eigenvalues `lowest_values`, and all others from 1 to 2.
fn generate_with_lowest_values(n: usize, lowest_values: &[f64]) -> Mat<f64> {
    let get_value = |index: usize| lowest_values.get(index).copied().unwrap_or(1.0 + index as f64 / n as f64);
    generate_with_spectrum(&(0..n).map(get_value).collect::<Vec<_>>(), &mut create_rng(9))
}

fn negative_eigenvalue_leaves_other_directions_unchanged<F: Real>(device: &Device) {
    let functions: [(_, ScalarFunction); 2] =
        [(MatrixFunction::PseudoInverse, f64::recip), (MatrixFunction::SquareRoot, f64::sqrt)];
    for (n, _) in list_tier_cases(device) {
        let spectra = [[-2e-4, 7e-4], [0.5, 7e-4], [-1e-4, 0.3]];
        let matrices = spectra.map(|lowest_values| round_matrix::<F>(&generate_with_lowest_values(n, &lowest_values)));
        for (function, scalar) in functions {
            let result =
                matrix_function(&upload_matrices::<F>(device, &matrices), function, Uncertainty::default()).unwrap();
            assert_eq!(result.ranks(), [n - 1, n, n - 1]);
            for (a, actual) in matrices.iter().zip(download_matrices(&result.matrices)) {
                let error = compute_relative_error(
                    &actual,
                    &compute_spectral_function(a, |x| if x > 0.0 { scalar(x) } else { 0.0 }),
                );
                // The condition number is 3000.
                assert!(error <= 3e4 * F::epsilon().into(), "{function:?}, n = {n}: {error:e}");
            }
        }
    }
}

fn ambiguous_rank_returns_an_error<F: Real>(device: &Device) {
    let (n, lowest_values) = (7, [-2e-4, 1.5e-4]);
    let buffer = upload_matrices::<F>(device, &[generate_with_lowest_values(n, &lowest_values)]);
    let get_ranks = |function, relative_error| {
        matrix_function(&buffer, function, Uncertainty { relative_error, noise_floor: 0.0 })
            .map(|result| result.ranks())
    };
    assert_error_contains(get_ranks(MatrixFunction::PseudoInverse, None), "not positive semidefinite");
    assert_error_contains(whitening_matrices(&buffer, &WhiteningOptions::default()), "not positive semidefinite");
    assert_eq!(get_ranks(MatrixFunction::PseudoInverse, Some(1e-4)).unwrap(), [n - 2]);
    // These do not amplify the ambiguous direction.
    assert_eq!(get_ranks(MatrixFunction::SquareRoot, None).unwrap(), [n - 1]);
    let leading = WhiteningOptions { method: Method::Pca { rank: Some(n - 2) }, ..Default::default() };
    let whitening = download_matrices(&whitening_matrices(&buffer, &leading).unwrap().matrices).remove(0);
    assert!(
        compute_identity_error(&apply_whitening(&whitening, &download_matrices(&buffer)[0])) <= get_tolerance::<F>(n)
    );
}

fn f32_rounding_in_f64_input_is_null(device: &Device) {
    let rng = &mut create_rng(10);
    let singular = generate_wishart(23, 9, rng);
    let rescaled = round_matrix::<f32>(&apply_grading(&singular, 1.0, rng)) * Scale(0.3);
    // The null eigenvalue of each has a random sign.
    let mut matrices: Vec<_> = (0..8).map(|_| round_matrix::<f32>(&generate_wishart(23, 22, rng))).collect();
    // The last is exact, with short mantissas and full rank.
    matrices.extend([rescaled, Mat::<f64>::ones(23, 23) + Mat::<f64>::identity(23, 23) * Scale(2f64.powi(-20))]);
    let result = whitening_matrices(&upload_matrices::<f64>(device, &matrices), &WhiteningOptions::default()).unwrap();
    assert_eq!(result.ranks(), [&[22; 8][..], &[9, 23]].concat());
}
