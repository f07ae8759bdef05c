use dspk_ops::{
    Buffer, Capabilities, Device, Error, Real, Status,
    schur::{MAX_MATRIX_ORDER, Schur, SchurOptions, SchurPlan, Tier, eigenvalues, eigenvalues_each, schur, schur_each},
};
use dspk_tests::{
    error_metrics::{download_matrices, upload_matrices},
    matrices::{create_rng, generate_gaussian},
    schur::SchurErrors,
};
use faer::Mat;

use super::{TIER_ORDERS, TestMatrices, get_expected_tier, is_gpu};
use crate::{Suite, add_tests, assert_error_contains};

pub fn register(suite: &mut Suite) {
    add_order_tests!(suite, failed_matrices_do_not_affect_the_batch, [f32, f64], TIER_ORDERS);
    add_order_tests!(suite, sweep_limit_reports_not_converged, [f32], TIER_ORDERS);
    add_tests!(
        suite,
        inaccurate_swap_reports_inseparable,
        invalid_arguments_return_errors,
        malformed_t_stays_in_bounds
    );
    add_tests!(suite, if is_gpu; loop_limit_rejects_large_matrix);
}

fn failed_matrices_do_not_affect_the_batch<F: Real>(device: &Device, n: usize) {
    let mut matrices = TestMatrices::generate_random::<F>(5, n).matrices;
    matrices[1][(n - 1, 2)] = f64::NAN;
    matrices[2][(0, 0)] = f64::NEG_INFINITY;
    matrices[3] = Mat::full(n, n, F::max_value().into() / 2.0);
    let expected = [Status::Ok, Status::NotFinite, Status::NotFinite, Status::Overflow, Status::Ok];
    let input = upload_matrices::<F>(device, &matrices);
    for error in [schur(&input, &SchurOptions::default()).err().unwrap(), eigenvalues(&input).err().unwrap()] {
        assert!(matches!(error, Error::Matrix { index: 1, status: Status::NotFinite, failed: 3 }), "{error}");
    }
    let values_only = eigenvalues_each(&input, &SchurOptions::default()).unwrap();
    assert_eq!(values_only.statuses(), expected);

    let mut result = schur_each(&input, &SchurOptions::default()).unwrap();
    assert_eq!(result.tier(), get_expected_tier(device, n));
    assert_eq!(result.reorder_each(|value| value.re < 0.0).unwrap()[1..4], [0; 3]);
    assert_eq!(result.statuses(), expected);
    let vectors = result.eigenvectors().unwrap().reshape(&[5, n, 2 * n]).unwrap();
    let outputs = [&result.t, &result.z, &result.eigenvalues, &values_only.values, &vectors].map(download_matrices);
    for index in [0, 4] {
        assert!(
            SchurErrors::from_factors::<F>(&matrices[index], &outputs[0][index], &outputs[1][index]).are_acceptable()
        );
        assert!(outputs.iter().all(|output| output[index].is_all_finite()));
    }
    assert!(outputs.iter().flat_map(|output| &output[1..4]).all(|output| output[(1, 0)].is_nan()));
}

fn sweep_limit_reports_not_converged<F: Real>(device: &Device, n: usize) {
    let cycle = Mat::from_fn(n, n, |i, j| f64::from(i == (j + 1) % n));
    let input = upload_matrices::<F>(device, &[Mat::identity(n, n), cycle]);
    let result = schur_each(&input, &SchurOptions { max_sweeps_per_row: 1 }).unwrap();
    // With so few sweeps, the single launch is within software Vulkan's loop limit too.
    assert_eq!(result.tier(), if is_gpu(device) && n <= 64 { Tier::Shared } else { get_expected_tier(device, n) });
    assert!(matches!(result.check(), Err(Error::Matrix { index: 1, status: Status::NotConverged, failed: 1 })));
    assert!(download_matrices(&result.t)[1][(0, 0)].is_nan());
}

/// Highly non-normal blocks with almost equal eigenvalues, some of which cannot be swapped accurately.
fn inaccurate_swap_reports_inseparable(device: &Device) {
    let mut rng = create_rng(3);
    let cases = TestMatrices::from_named::<f32>((0..512).map(|index| {
        let mut t = generate_gaussian(4, 4, &mut rng);
        let (skew, gap) = (2f64.powi(index % 16), 2f64.powi(-(index / 32)));
        for (k, centre) in [(0, gap), (2, -gap)] {
            let skew = skew * t[(k, k)];
            (t[(k, k)], t[(k, k + 1)], t[(k + 1, k)], t[(k + 1, k + 1)]) = (centre, skew, -gap * gap / skew, centre);
        }
        t.submatrix_mut(2, 0, 2, 2).fill(0.0);
        (index, t)
    }));
    let mut result = schur(&upload_matrices::<f32>(device, &cases.matrices), &SchurOptions::default()).unwrap();
    assert!(matches!(result.reorder(|value| value.re < 0.0), Err(Error::Matrix { status: Status::Inseparable, .. })));
    cases.assert_decomposed(&result);
    assert!(result.statuses().contains(&Status::Ok));
}

fn invalid_arguments_return_errors(device: &Device) {
    let options = SchurOptions::default();
    let zeros = |shape: &[usize]| Buffer::from_vec(device, vec![0.0f32; shape.iter().product()], shape).unwrap();
    assert_error_contains(schur(&zeros(&[2, 3, 4]), &options), "square matrices");
    assert_error_contains(eigenvalues(&zeros(&[4])), "square matrices");
    let too_large = SchurPlan::<f32>::new(device, &[MAX_MATRIX_ORDER + 1; 2], &options);
    assert!(matches!(too_large, Err(Error::LimitExceeded { actual: 4097, limit: 4096, .. })));
    assert_error_contains(schur(&zeros(&[2, 2]), &SchurOptions { max_sweeps_per_row: 0 }), "from 1 to 1000, got 0");

    let mut plan = SchurPlan::new(device, &[3, 3], &options).unwrap();
    assert_error_contains(plan.run(&zeros(&[2, 2])), "input of shape [3, 3], got [2, 2]");
    let previous_t = plan.run(&zeros(&[3, 3])).unwrap().t.clone();
    assert!(matches!(plan.run(&previous_t), Err(Error::AliasedInput)));
    let mut result = plan.run_once(&zeros(&[3, 3])).unwrap();
    result.z = zeros(&[2, 2]);
    assert_error_contains(result.eigenvectors(), "z of shape [3, 3], got [2, 2]");
    result.z = result.t.clone();
    assert_error_contains(result.reorder(|_| true), "separate allocations");
    (result.z, result.eigenvalues) = (zeros(&[3, 3]), zeros(&[2, 2]));
    assert_error_contains(result.reorder(|_| true), "6 elements in eigenvalues, got 4");
    result.t = zeros(&[2, 3, 3]);
    assert_error_contains(result.eigenvectors(), "1 matrices in t, got 2");
}

fn loop_limit_rejects_large_matrix(device: &Device) {
    let limited = device.restrict_capabilities(Capabilities { max_loop_iterations: 65_535, ..*device.capabilities() });
    assert_error_contains(SchurPlan::<f32>::new(&limited, &[400, 400], &SchurOptions::default()), "65535 iterations");
}

/// A caller can replace T, from which the kernels read the block structure. The well-formed matrices on both sides
/// of the malformed one have no eigenvalue to move, so any change in them is an out-of-bounds write.
fn malformed_t_stays_in_bounds(device: &Device) {
    for (n, subdiagonal) in [(2, 1.0), (7, 1.0), (7, f64::NAN), (8, 1.0)] {
        let guard = Mat::from_fn(n, n, |i, j| f64::from(i <= j) * (1 + j) as f64);
        let alternating = Mat::from_fn(n, n, |i, j| f64::from(i == j) * [1.0, -1.0][i % 2]);
        let input = upload_matrices::<f32>(device, &[guard.clone(), alternating, guard.clone()]);
        let mut result = schur(&input, &SchurOptions::default()).unwrap();
        let download_guards = |buffer: &Buffer<f32>| {
            let values = buffer.to_vec().unwrap();
            [&values[..values.len() / 3], &values[2 * values.len() / 3..]].concat()
        };
        let download_results = |result: &Schur<f32>| {
            [&result.t, &result.z, &result.eigenvalues, &result.eigenvectors().unwrap()].map(download_guards)
        };
        let expected = download_results(&result);
        let malformed = Mat::from_fn(n, n, |i, j| if i == j + 1 { subdiagonal } else { (i * n + j) as f64 });
        result.t = upload_matrices(device, &[guard.clone(), malformed, guard]);
        assert_eq!(download_results(&result), expected, "n = {n}");
        assert_eq!(result.reorder_each(|value| value.re < 0.0).unwrap(), [0, n / 2, 0]);
        assert_eq!(download_results(&result), expected, "n = {n}");
    }
}
