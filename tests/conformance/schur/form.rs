use std::path::{Path, PathBuf};

use dspk_ops::{
    Buffer, Capabilities, Device, Real,
    schur::{SchurOptions, SchurPlan, SweepMethod, Tier, eigenvalues, schur, schur_each},
};
use dspk_tests::{
    error_metrics::{download_matrices, upload_matrices},
    matrices::create_rng,
    schur::{compute_spectral_distance, download_complex, permute_randomly},
};
use faer::{Mat, Scale};

use super::{ALL_ORDERS, TIER_ORDERS, TestMatrices, get_expected_tier, is_gpu, is_hardware_gpu, supports_long_loops};
use crate::{Suite, add_float_tests, add_tests};

pub fn register(suite: &mut Suite) {
    add_order_tests!(suite, hard_matrices_are_decomposed, [f32, f64], ALL_ORDERS);
    add_order_tests!(suite, plan_result_is_independent_of_previous_input, [f32], TIER_ORDERS);
    add_float_tests!(suite, small_integer_matrices_are_decomposed, power_of_two_scaling_is_exact);
    add_tests!(
        suite,
        order_120_is_decomposed,
        triangular_input_is_exact,
        result_is_independent_of_batch_position,
        empty_and_scalar_inputs_are_supported,
    );
    add_tests!(suite, if supports_long_loops; order_300_is_decomposed);
    add_tests!(suite, if is_gpu; narrow_window_is_accurate, saturated_multiprocessor_sweeps_in_place);
    add_tests!(suite, if is_hardware_gpu; order_1024_is_decomposed, wide_window_is_accurate, order_64_is_packed);
    // With wider planes, several matrices of this order share a cube, which is never packed.
    add_tests!(suite, if |device| is_gpu(device) && device.capabilities().plane_size <= 16; order_16_is_packed);
    for (name, needs_long_loops) in [("bfwa62", false), ("west0067", false), ("pts5ldd03", true), ("west0479", true)] {
        let directory = std::env::var_os("DSPK_TEST_DATA").map(PathBuf::from);
        let path = directory.map(|directory| directory.join(format!("mtx/{name}.mtx")));
        let has_data = path.is_some();
        suite.add_if(
            |device| {
                has_data && device.capabilities().has_float64 && (!needs_long_loops || supports_long_loops(device))
            },
            &format!("schur::form::public_matrix_matches_faer::{name}"),
            move |device| public_matrix_matches_faer(device, path.as_ref().unwrap()),
        );
    }
}

/// Asserts that the decomposition is accurate and leaves its input unchanged, and returns the schedule that ran.
fn assert_accurate<F: Real>(device: &Device, cases: &TestMatrices) -> (Tier, SweepMethod) {
    let input = upload_matrices::<F>(device, &cases.matrices);
    let result = schur_each(&input, &SchurOptions::default()).unwrap();
    cases.assert_decomposed(&result);
    result.check().unwrap();
    assert_eq!(download_matrices(&input), cases.matrices, "the input changed");
    (result.tier(), result.get_sweep_method())
}

fn hard_matrices_are_decomposed<F: Real>(device: &Device, n: usize) {
    let (tier, method) = assert_accurate::<F>(device, &TestMatrices::generate_hard::<F>(n));
    assert_eq!(tier, get_expected_tier(device, n));
    // A small batch does not saturate a GPU.
    assert_eq!(method == SweepMethod::Registers, tier == Tier::Shared);
}

/// These cover every tie and zero that the standard form has a case for, and blocks within an ulp of them.
fn small_integer_matrices_are_decomposed<F: Real>(device: &Device) {
    let entries = [-2.0, -1.0, 0.0, F::epsilon().into(), 1.0, 1.0 + F::epsilon().into(), 3.0];
    let build_block = |code: usize| Mat::from_fn(2, 2, |i, j| entries[code / 7usize.pow((2 * i + j) as u32) % 7]);
    assert_accurate::<F>(
        device,
        &TestMatrices::from_named::<F>(
            (0..7 * 7 * 7 * 7).map(|code| (format!("{:?}", build_block(code)), build_block(code))),
        ),
    );
    let build_signs = |code: usize| Mat::from_fn(3, 3, |i, j| (code / 3usize.pow((3 * i + j) as u32) % 3) as f64 - 1.0);
    assert_accurate::<F>(
        device,
        &TestMatrices::from_named::<F>((0..19_683).step_by(4).map(|code| (code, build_signs(code)))),
    );
}

/// Asserts that `cases` are swept in a window, given too little shared memory for a packed f32 Hessenberg form.
fn assert_windowed(device: &Device, cases: &TestMatrices) {
    let shared_bytes = 2 * cases.matrices[0].nrows().pow(2);
    let limited = device.restrict_capabilities(Capabilities { shared_bytes, ..*device.capabilities() });
    assert_eq!(assert_accurate::<f32>(&limited, cases), (Tier::Global, SweepMethod::Windowed));
}

/// The orders surround a multiple of the 28 steps of a window.
fn narrow_window_is_accurate(device: &Device) {
    (55..61).for_each(|n| assert_windowed(device, &TestMatrices::generate_random::<f32>(2, n)));
    assert_windowed(device, &TestMatrices::generate_hard::<f32>(57));
}

fn wide_window_is_accurate(device: &Device) {
    (255..259).for_each(|n| assert_windowed(device, &TestMatrices::generate_random::<f32>(2, n)));
    assert_windowed(device, &TestMatrices::generate_hard::<f32>(243));
}

/// Asserts the schedule and the accuracy of 100 matrices on one multiprocessor with `shared_bytes`.
fn assert_oversubscribed(device: &Device, n: usize, shared_bytes: usize, expected: (Tier, SweepMethod)) {
    let limits = Capabilities { multiprocessor_count: 1, shared_bytes, ..*device.capabilities() };
    let limited = device.restrict_capabilities(limits);
    let TestMatrices { names, matrices } = TestMatrices::generate_hard::<f32>(n);
    let cases = TestMatrices::from_named::<f32>(names.into_iter().zip(matrices).cycle().take(100));
    assert_eq!(assert_accurate::<f32>(&limited, &cases), expected);
    let random = TestMatrices::generate_random::<f32>(100, n).matrices;
    let values = download_complex(&eigenvalues(&upload_matrices::<f32>(&limited, &random)).unwrap());
    assert!(compute_spectral_distance(&values[..n], &random[0].eigenvalues().unwrap()) <= 1e-5 * random[0].norm_l2());
}

fn saturated_multiprocessor_sweeps_in_place(device: &Device) {
    assert_oversubscribed(device, 7, 1 << 15, (Tier::Shared, SweepMethod::InPlace));
}

fn order_16_is_packed(device: &Device) {
    assert_oversubscribed(device, 16, 10 * 16 * 16, (Tier::Global, SweepMethod::Packed));
}

fn order_64_is_packed(device: &Device) {
    assert_oversubscribed(device, 64, 10 * 64 * 64, (Tier::Global, SweepMethod::Packed));
}

/// The maximum order of software Vulkan.
fn order_120_is_decomposed(device: &Device) {
    assert_accurate::<f32>(device, &TestMatrices::generate_random::<f32>(1, 120));
}

fn order_300_is_decomposed(device: &Device) {
    let (tier, _) = assert_accurate::<f32>(device, &TestMatrices::generate_random::<f32>(1, 300));
    assert_eq!(tier, get_expected_tier(device, 300));
}

fn order_1024_is_decomposed(device: &Device) {
    let schedule = assert_accurate::<f32>(device, &TestMatrices::generate_random::<f32>(1, 1024));
    assert_eq!(schedule, (Tier::Global, SweepMethod::Windowed));
}

fn public_matrix_matches_faer(device: &Device, path: &Path) {
    let triplets = dspk_io::mtx::read(path).unwrap();
    let mut a = Mat::<f64>::zeros(triplets.rows(), triplets.cols());
    triplets.triplet_iter().for_each(|(value, index)| a[index] += value);
    let cases = TestMatrices::from_named::<f64>([(path.display(), a.clone())]);
    assert_accurate::<f64>(device, &cases);
    let values = download_complex(&eigenvalues(&upload_matrices::<f64>(device, &cases.matrices)).unwrap());
    let distance = compute_spectral_distance(&values, &a.eigenvalues().unwrap());
    assert!(distance <= 1e-11 * a.norm_l2(), "{distance}");
}

fn triangular_input_is_exact(device: &Device) {
    for n in [7, 31] {
        let dense = TestMatrices::generate_random::<f32>(1, n).matrices.remove(0);
        let upper = Mat::from_fn(n, n, |i, j| if i == j || (i < j && i != 1) { dense[(i, j)] } else { 0.0 });
        let inputs = [upper.clone(), upper.transpose().to_owned(), permute_randomly(&upper, &mut create_rng(1))];
        let result = schur(&upload_matrices::<f32>(device, &inputs), &SchurOptions::default()).unwrap();
        let (ts, zs) = (download_matrices(&result.t), download_matrices(&result.z));
        assert_eq!((&ts[0], &zs[0]), (&upper, &Mat::identity(n, n)));
        for ((a, t), z) in inputs.iter().zip(&ts).zip(&zs) {
            assert_eq!(&(z * t * z.transpose()), a);
            assert!((1..n).all(|k| t[(k, k - 1)] == 0.0));
        }
    }
}

fn power_of_two_scaling_is_exact<F: Real>(device: &Device) {
    let max_exponent = F::max_value().into().log2() as i32 - 40;
    for n in [7, 31] {
        let a = TestMatrices::generate_random::<F>(1, n).matrices.remove(0);
        let factors = [0, 1, -max_exponent, max_exponent + 30].map(|exponent| 2f64.powi(exponent));
        let input = upload_matrices::<F>(device, &factors.map(|factor| &a * Scale(factor)));
        let result = schur(&input, &SchurOptions::default()).unwrap();
        let (ts, zs) = (download_matrices(&result.t), download_matrices(&result.z));
        let spectra = [download_matrices(&result.eigenvalues), download_matrices(&eigenvalues(&input).unwrap())];
        let vectors = result.eigenvectors().unwrap().to_vec().unwrap();
        for (index, factor) in factors.into_iter().enumerate() {
            assert!(ts[index] == &ts[0] * Scale(factor) && zs[index] == zs[0], "n = {n}, by {factor}");
            assert!(spectra.iter().all(|values| values[index] == &values[0] * Scale(factor)), "n = {n}, by {factor}");
            assert!(vectors[index * 2 * n * n..].starts_with(&vectors[..2 * n * n]), "n = {n}, by {factor}");
        }
    }
}

fn result_is_independent_of_batch_position(device: &Device) {
    let mut matrices = TestMatrices::generate_hard::<f32>(7).matrices;
    let solve = |matrices: &[Mat<f64>]| {
        let input = upload_matrices::<f32>(device, matrices);
        let result = schur(&input, &SchurOptions::default()).unwrap();
        [download_matrices(&result.t), download_matrices(&result.z), download_matrices(&eigenvalues(&input).unwrap())]
    };
    let before = solve(&matrices);
    matrices.rotate_left(5);
    for (mut expected, actual) in before.into_iter().zip(solve(&matrices)) {
        expected.rotate_left(5);
        assert_eq!(expected, actual);
    }
}

fn empty_and_scalar_inputs_are_supported(device: &Device) {
    for shape in [&[0, 0][..], &[3, 0, 0], &[0, 5, 5], &[1, 1], &[3, 1, 1]] {
        let len = shape.iter().product();
        let input = Buffer::from_vec(device, vec![-2.5f32; len], shape).unwrap();
        let mut result = schur(&input, &SchurOptions::default()).unwrap();
        let batch = if shape.len() == 3 { shape[0] } else { 1 };
        assert_eq!(result.reorder(|_| true).unwrap(), vec![shape[1]; batch]);
        assert_eq!((result.t.to_vec().unwrap(), result.z.to_vec().unwrap()), (vec![-2.5; len], vec![1.0; len]));
        assert_eq!(result.eigenvalues.shape(), [&shape[..shape.len() - 1], &[2]].concat());
        assert_eq!(result.eigenvalues.to_vec().unwrap(), [-2.5, 0.0].repeat(len));
        assert_eq!(eigenvalues(&input).unwrap().to_vec().unwrap(), [-2.5, 0.0].repeat(len));
        assert_eq!(result.eigenvectors().unwrap().to_vec().unwrap(), [1.0, 0.0].repeat(len));
    }
}

fn plan_result_is_independent_of_previous_input<F: Real>(device: &Device, n: usize) {
    let (cases, others) = (TestMatrices::generate_random::<F>(3, n), TestMatrices::generate_hard::<F>(n));
    let input = upload_matrices::<F>(device, &cases.matrices);
    let mut plan = SchurPlan::new(device, input.shape(), &SchurOptions::default()).unwrap();
    let first = download_matrices(&plan.run(&input).unwrap().t);
    plan.run(&upload_matrices::<F>(device, &others.matrices[4..7])).unwrap().check().unwrap();
    let repeated = plan.run(&input).unwrap();
    assert_eq!(repeated.tier(), get_expected_tier(device, n));
    cases.assert_decomposed(repeated);
    assert_eq!(download_matrices(&repeated.t), first);
}
