//! Eigenvalues and eigenvectors of D A D⁻¹ are compared with those of the well-scaled A.

use dspk_ops::{
    Device, Real, Status,
    schur::{SchurOptions, eigenpairs, eigenpairs_each, eigenvalues},
};
use dspk_tests::{
    error_metrics::{round_matrix, upload_matrices},
    schur::{compute_eigenvector_residual, compute_spectral_distance, download_complex},
};
use faer::{Mat, c64};

use super::{ALL_ORDERS, TestMatrices};
use crate::{Suite, add_float_tests, add_tests};

pub fn register(suite: &mut Suite) {
    add_float_tests!(suite, structured_matrices_are_balanced, eigenpairs_of_hard_matrices_are_accurate);
    add_order_tests!(suite, dense_matrices_are_balanced, [f32, f64], ALL_ORDERS);
    add_tests!(suite, eigenpairs_are_independent_of_the_batch);
}

fn apply_similarity(a: &Mat<f64>, exponents: &[i32]) -> Mat<f64> {
    Mat::from_fn(a.nrows(), a.nrows(), |i, j| a[(i, j)] * 2f64.powi(exponents[i] - exponents[j]))
}

/// Asserts that the eigenpairs of D `a` D⁻¹, for each D in `scalings`, are those of `a` to `tolerance`.
fn assert_scaling_is_undone<F: Real>(device: &Device, name: &str, a: &Mat<f64>, scalings: &[Vec<i32>], tolerance: f64) {
    let (n, a) = (a.nrows(), round_matrix::<F>(a));
    let input = upload_matrices::<F>(
        device,
        &scalings.iter().map(|exponents| apply_similarity(&a, exponents)).collect::<Vec<_>>(),
    );
    let pairs = eigenpairs(&input, &SchurOptions::default()).unwrap();
    let (values, entries) = (download_complex(&pairs.eigenvalues.values), download_complex(&pairs.eigenvectors));
    let (values_only, expected) = (download_complex(&eigenvalues(&input).unwrap()), a.eigenvalues().unwrap());
    for (index, exponents) in scalings.iter().enumerate() {
        for actual in [&values, &values_only] {
            let distance = compute_spectral_distance(&actual[index * n..][..n], &expected) / a.norm_l2();
            assert!(distance <= tolerance, "{name}, n = {n}, scaling {index}: {distance:e}");
        }
        let vectors = Mat::from_fn(n, n, |i, j| entries[(index * n + i) * n + j]);
        assert!(vectors.col_iter().all(|column| (column.norm_l2() - 1.0).abs() <= tolerance));
        let unscaled: Mat<c64> = Mat::from_fn(n, n, |i, j| vectors[(i, j)] * 2f64.powi(-exponents[i]));
        let normalised = Mat::from_fn(n, n, |i, j| unscaled[(i, j)] / unscaled.col(j).norm_l2());
        let residual = compute_eigenvector_residual(&a, &values[index * n..], &normalised);
        assert!(residual <= tolerance, "{name}, n = {n}, scaling {index}: residual {residual:e}");
    }
}

/// The exponents of D: none, a ramp, a step, and an irregular sequence.
fn generate_scalings(n: usize, span: usize) -> [Vec<i32>; 4] {
    let generate = |get_exponent: &dyn Fn(usize) -> usize| (0..n).map(|i| get_exponent(i) as i32).collect();
    [
        generate(&|_| 0),
        generate(&|i| i * span / (n - 1)),
        generate(&|i| span * (2 * i / n)),
        generate(&|i| i * 37 % span),
    ]
}

fn dense_matrices_are_balanced<F: Real>(device: &Device, n: usize) {
    let a = TestMatrices::generate_random::<F>(1, n).matrices.remove(0);
    let tolerance = 10.0 * n as f64 * F::epsilon().into();
    assert_scaling_is_undone::<F>(device, "dense", &a, &generate_scalings(n, 90), tolerance);
}

fn structured_matrices_are_balanced<F: Real>(device: &Device) {
    for n in [7, 16] {
        let random = TestMatrices::generate_random::<F>(1, n).matrices.remove(0);
        let select = |is_nonzero: &dyn Fn(usize, usize) -> bool| {
            Mat::from_fn(n, n, |i, j| random[(i, j)] * f64::from(is_nonzero(i, j)))
        };
        let families = [
            ("companion", Mat::from_fn(n, n, |i, j| if i == 0 { random[(0, j)] / 3.0 } else { f64::from(i == j + 1) })),
            ("cycle", Mat::from_fn(n, n, |i, j| f64::from(i == (j + 1) % n))),
            ("banded", select(&|i, j| i.abs_diff(j) < 3)),
        ];
        for (name, a) in families {
            assert_scaling_is_undone::<F>(device, name, &a, &generate_scalings(n, 36), 1e3 * F::epsilon().into());
        }
        // Row 1 has only its diagonal entry and column n − 2 is zero, so a permutation isolates both.
        let reducible = select(&|i, j| (i != 1 || j == 1) && j != n - 2);
        assert_scaling_is_undone::<F>(
            device,
            "reducible",
            &reducible,
            &generate_scalings(n, 36),
            1e3 * F::epsilon().into(),
        );
    }
}

fn eigenpairs_of_hard_matrices_are_accurate<F: Real>(device: &Device) {
    for n in [2, 7, 31] {
        let TestMatrices { names, matrices } = TestMatrices::generate_hard::<F>(n);
        let pairs = eigenpairs(&upload_matrices::<F>(device, &matrices), &SchurOptions::default()).unwrap();
        let (values, entries) = (download_complex(&pairs.eigenvalues.values), download_complex(&pairs.eigenvectors));
        for (index, name) in names.iter().enumerate() {
            let vectors = Mat::from_fn(n, n, |i, j| entries[(index * n + i) * n + j]);
            let residual = compute_eigenvector_residual(&matrices[index], &values[index * n..], &vectors);
            assert!(residual <= 10.0 * n as f64 * F::epsilon().into(), "{name}: {residual:e}");
            assert!(vectors.col_iter().all(|column| (column.norm_l2() - 1.0).abs() < 1e-4), "{name}");
        }
    }
}

fn eigenpairs_are_independent_of_the_batch(device: &Device) {
    let a = TestMatrices::generate_random::<f32>(1, 7).matrices.remove(0);
    let scalings = generate_scalings(7, 40);
    let solve = |others: Mat<f64>| {
        let mut matrices = vec![others; 16];
        (matrices[0], matrices[1]) = (a.clone(), apply_similarity(&a, &scalings[3]));
        let pairs = eigenpairs_each(&upload_matrices::<f32>(device, &matrices), &SchurOptions::default()).unwrap();
        (pairs.eigenvalues.statuses()[2], download_complex(&pairs.eigenvectors)[..2 * 49].to_vec())
    };
    let (status, expected) = solve(Mat::full(7, 7, f64::NAN));
    assert_eq!(status, Status::NotFinite);
    let chain = Mat::from_fn(7, 7, |i, j| f64::from(i.abs_diff(j) == 1));
    assert_eq!(solve(apply_similarity(&chain, &scalings[2])), (Status::Ok, expected));
}
