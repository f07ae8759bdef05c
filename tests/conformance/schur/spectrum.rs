use dspk_ops::{
    Device, Real,
    schur::{Complex64, Region, SchurOptions, eigenvalues, schur},
};
use dspk_tests::{
    error_metrics::upload_matrices,
    schur::{apply_unbalancing, compute_eigenvector_residual, compute_spectral_distance, download_complex},
};
use faer::{Mat, Scale};

use super::{TIER_ORDERS, TestMatrices, get_expected_tier};
use crate::{Suite, add_float_tests, add_tests};

pub fn register(suite: &mut Suite) {
    add_order_tests!(suite, eigenvalues_match_faer, [f32, f64], [7, 31, 49, 243]);
    add_order_tests!(suite, reordering_is_a_stable_partition, [f32], TIER_ORDERS);
    add_float_tests!(suite, eigenvectors_of_hard_matrices_are_accurate, reordering_hard_matrices_preserves_the_form);
    add_tests!(suite, eigenvalues_of_hard_matrices_are_backward_stable, reordering_moves_conjugate_pairs_together);
}

/// Without balancing, the scaling of rows and columns would lose all accuracy.
fn eigenvalues_match_faer<F: Real>(device: &Device, n: usize) {
    let a = TestMatrices::generate_random::<F>(1, n).matrices.remove(0);
    let input = upload_matrices::<F>(device, &[a.clone(), apply_unbalancing(&a, 60)]);
    let values_only = download_complex(&eigenvalues(&input).unwrap());
    let with_form = download_complex(&schur(&input, &SchurOptions::default()).unwrap().eigenvalues);
    for values in [&values_only[..n], &values_only[n..], &with_form[..n]] {
        let distance = compute_spectral_distance(values, &a.eigenvalues().unwrap());
        assert!(distance <= 10.0 * n as f64 * F::epsilon().into() * a.norm_l2(), "n = {n}: {distance}");
    }
}

/// Many are too ill-conditioned to compare directly, but each must be an eigenvalue of a nearby matrix.
fn eigenvalues_of_hard_matrices_are_backward_stable(device: &Device) {
    for n in [2, 3, 7, 31] {
        let TestMatrices { names, matrices } = TestMatrices::generate_hard::<f32>(n);
        let spectra = download_complex(&eigenvalues(&upload_matrices::<f32>(device, &matrices)).unwrap());
        for ((name, a), values) in names.iter().zip(&matrices).zip(spectra.chunks(n)) {
            let tolerance = 10.0 * n as f64 * f64::from(f32::EPSILON) * a.norm_l2();
            let trace: f64 = (0..n).map(|k| a[(k, k)]).sum();
            assert!((values.iter().sum::<Complex64>() - trace).norm() <= tolerance, "{name}");
            let scale = a.norm_l2().max(1e-300);
            for value in values {
                let shifted = Mat::from_fn(n, n, |i, j| (a[(i, j)] - value * f64::from(i == j)) / scale);
                let distance = shifted.singular_values().unwrap()[n - 1] * scale;
                assert!(distance <= tolerance, "{name}: {value} is off by {distance}");
            }
        }
    }
}

fn eigenvectors_of_hard_matrices_are_accurate<F: Real>(device: &Device) {
    for n in [2, 7, 31] {
        let TestMatrices { names, matrices } = TestMatrices::generate_hard::<F>(n);
        let result = schur(&upload_matrices::<F>(device, &matrices), &SchurOptions::default()).unwrap();
        let (values, entries) =
            (download_complex(&result.eigenvalues), download_complex(&result.eigenvectors().unwrap()));
        let tolerance = 10.0 * n as f64 * F::epsilon().into();
        for (index, name) in names.iter().enumerate() {
            let vectors = Mat::from_fn(n, n, |i, j| entries[(index * n + i) * n + j]);
            let values = &values[index * n..];
            let residual = compute_eigenvector_residual(&matrices[index], values, &vectors);
            assert!(residual <= tolerance, "{name}: {residual}");
            for (j, column) in vectors.col_iter().enumerate() {
                let max_abs = column.iter().map(|x| x.norm()).fold(0.0, f64::max);
                assert!((column.norm_l2() - 1.0).abs() <= tolerance, "{name}: column {j}");
                assert!(column.iter().any(|x| x.im == 0.0 && x.re >= max_abs - tolerance), "{name}: column {j}");
                let conjugate = if values[j].im > 0.0 { j + 1 } else { j - usize::from(values[j].im < 0.0) };
                assert!((0..n).all(|i| column[i].conj() == vectors[(i, conjugate)]), "{name}: column {j}");
            }
        }
    }
}

/// A swap may be rejected where eigenvalues nearly coincide, but the form must stay valid.
fn reordering_hard_matrices_preserves_the_form<F: Real>(device: &Device) {
    for n in [2, 3, 7, 31] {
        let cases = TestMatrices::generate_hard::<F>(n);
        let mut result = schur(&upload_matrices::<F>(device, &cases.matrices), &SchurOptions::default()).unwrap();
        for region in [Region::LeftHalfPlane, Region::OutsideUnitCircle] {
            result.reorder_each(|value| region.contains(value)).unwrap();
            cases.assert_decomposed(&result);
        }
        for (name, status) in cases.names.iter().zip(result.statuses()) {
            let is_sensitive = ["Jordan", "nilpotent", "repeated", "unbalanced"].iter().any(|word| name.contains(word));
            assert!(status == dspk_ops::Status::Ok || is_sensitive, "{name} {status}");
        }
    }
}

fn reordering_is_a_stable_partition<F: Real>(device: &Device, n: usize) {
    let regions = [Region::InsideUnitCircle, Region::OutsideUnitCircle, Region::LeftHalfPlane, Region::RightHalfPlane];
    let scale = Scale(1.4 / (n as f64).sqrt());
    let cases = TestMatrices::from_named::<F>(
        TestMatrices::generate_random::<F>(3, n).matrices.iter().map(|a| a * scale).enumerate(),
    );
    let mut result = schur(&upload_matrices::<F>(device, &cases.matrices), &SchurOptions::default()).unwrap();
    assert_eq!(result.tier(), get_expected_tier(device, n));
    for region in regions {
        let before = download_complex(&result.eigenvalues);
        let counts = result.reorder(|value| region.contains(value)).unwrap();
        cases.assert_decomposed(&result);
        let after = download_complex(&result.eigenvalues);
        for ((before, after), count) in before.chunks(n).zip(after.chunks(n)).zip(counts) {
            let (selected, others): (Vec<Complex64>, Vec<_>) =
                before.iter().partition(|&&value| region.contains(value));
            assert_eq!(count, selected.len());
            for (expected, actual) in selected.iter().chain(&others).zip(after) {
                assert!((expected - actual).norm() < 1e-3, "n = {n}, {region:?}: {actual} is not {expected}");
            }
        }
    }
}

fn reordering_moves_conjugate_pairs_together(device: &Device) {
    let a = device.upload(&[5.0f32, 1.0, 2.0, 0.0, 1.0, -4.0, 0.0, 1.0, 1.0], &[3, 3]).unwrap();
    let mut result = schur(&a, &SchurOptions::default()).unwrap();
    assert_eq!(result.reorder(|value| value.im < 0.0).unwrap(), [2]);
    let values = download_complex(&result.eigenvalues);
    assert!(
        (values[0] - Complex64::new(1.0, 2.0)).norm() < 1e-5 && values[2] == Complex64::new(5.0, 0.0),
        "{values:?}"
    );
}
