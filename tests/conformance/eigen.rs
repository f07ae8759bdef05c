use std::collections::HashSet;

use approx::assert_relative_eq;
use dspk_ops::{
    Buffer, Capabilities, Device, EigenOptions, Error, Real, Status,
    eigen::{Compute, Eigen, EigenPlan, Order, Tier, Triangle, symmetric_eigen_each, symmetric_eigen_ragged},
    symmetric_eigen, symmetric_eigen_batched, symmetric_eigen_host,
};
use dspk_tests::{error_metrics::*, matrices::*};
use faer::{Mat, Scale};

use crate::{
    Suite, add_float_tests, add_tests, assert_error_contains,
    capabilities::{has_full_planes, is_gpu},
};

pub(crate) fn register(suite: &mut Suite) {
    add_float_tests!(
        suite,
        hard_matrices_are_solved_in_every_tier,
        graded_matrices_have_small_relative_errors,
        scaling_by_power_of_two_is_exact,
        invalid_matrices_do_not_affect_rest_of_batch,
        ragged_batches_match_their_leading_blocks,
        first_near_maximal_component_is_positive,
        symmetry_tolerance_is_relative_to_diagonal,
    );
    add_tests!(
        suite,
        odd_and_prime_orders_are_solved,
        matrices_with_different_sweep_counts_are_independent,
        sort_orders_and_values_only_agree,
        unselected_triangle_is_not_read,
        max_sweeps_and_tolerance_limit_sweep_count,
        empty_and_scalar_matrices_are_solved,
        two_million_small_matrices_are_solved_deterministically,
        batch_of_several_chunks_is_solved,
        eigen_plan_result_is_independent_of_previous_input,
        eigen_plan_rejects_its_outputs_as_input,
        device_without_planes_and_with_short_grid_solves_batches,
        invalid_arguments_return_specific_errors,
    );
    add_tests!(suite, if has_full_planes; packed_groups_are_independent);
    add_tests!(suite, if is_gpu; columns_spanning_several_narrow_planes_are_solved);
    add_tests!(
        suite,
        if |device| has_full_planes(device) && device.capabilities().has_float64;
        f64_columns_spanning_several_planes_are_solved
    );
    // A CPU has two blocks per core, and columns are sorted only from 8 blocks.
    add_tests!(
        suite,
        if |device| device.capabilities().cpu_core_count.is_none_or(|count| count >= 4);
        sorting_reduces_sweep_count
    );
    add_tests!(suite, if |device| device.capabilities().has_grid_sync; sorting_reduces_sweep_count_without_grid_sync);
}

/// Matrix orders that cover every tier of the device, each with its expected tier.
pub fn list_tier_cases(device: &Device) -> Vec<(usize, Tier)> {
    let capabilities = device.capabilities();
    match capabilities.cpu_core_count {
        Some(_) => vec![(7, Tier::Lanes), (32, Tier::Lanes), (67, Tier::Blocked)],
        None if capabilities.plane_size < 8 => {
            vec![(7, Tier::Cube), (23, Tier::Cube), (67, Tier::Blocked)]
        }
        None if capabilities.plane_size < 32 => {
            vec![(7, Tier::Plane), (23, Tier::Cube), (197, Tier::Blocked)]
        }
        None => vec![(7, Tier::Plane), (32, Tier::Plane), (71, Tier::Cube), (197, Tier::Blocked)],
    }
}

fn solve_in_tier<F: Real>(device: &Device, matrices: &[Mat<f64>], tier: Tier) -> Eigen<F> {
    let eigen = symmetric_eigen_each(&upload_matrices::<F>(device, matrices), &EigenOptions::default()).unwrap();
    assert_eq!(eigen.tier(), tier);
    eigen
}

fn download_eigenpairs<F: Real>(eigen: &Eigen<F>) -> Vec<(Vec<F>, Mat<f64>)> {
    let vectors = download_matrices(eigen.vectors.as_ref().unwrap());
    let values = eigen.values.to_vec().unwrap();
    values.chunks(vectors[0].nrows()).map(<[F]>::to_vec).zip(vectors).collect()
}

#[track_caller]
fn assert_solves<F: Real>(name: &str, a: &Mat<f64>, (values, vectors): &(Vec<F>, Mat<f64>)) {
    let (a, n) = (round_matrix::<F>(a), a.nrows());
    let errors = EigenErrors::from_eigenpairs(&a, values, vectors);
    assert!(errors.are_acceptable(), "{name}, n = {n}: {errors:?}");
    let expected = compute_eigenvalues(&a);
    let tolerance = 10.0 * n as f64 * F::epsilon().into() * expected[0].abs().max(expected[n - 1].abs());
    for (&value, expected) in values.iter().zip(expected) {
        assert!((value.into() - expected).abs() <= tolerance, "{name}, n = {n}: {value} for {expected}");
    }
    assert!(values.is_sorted_by(|x, y| x >= y), "{name}, n = {n}: not descending");
}

fn assert_batch_solves<F: Real>(device: &Device, matrices: &[Mat<f64>]) -> Tier {
    let eigen = symmetric_eigen_batched(&upload_matrices::<F>(device, matrices), &EigenOptions::default()).unwrap();
    for (index, (a, result)) in matrices.iter().zip(download_eigenpairs(&eigen)).enumerate() {
        assert_solves(&format!("matrix {index}"), a, &result);
    }
    eigen.tier()
}

fn generate_definite_and_indefinite(n: usize, seed: u64) -> [Mat<f64>; 2] {
    let rng = &mut create_rng(seed);
    [generate_wishart(n, 2 * n, rng), symmetrise_matrix(&generate_gaussian(n, n, rng))]
}

fn hard_matrices_are_solved_in_every_tier<F: Real>(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let families = generate_hard_matrices(n, F::epsilon().into(), F::max_value().into(), &mut create_rng(1));
        let (names, matrices): (Vec<_>, Vec<_>) = families.into_iter().unzip();
        let eigen = solve_in_tier::<F>(device, &matrices, tier);
        for (index, result) in download_eigenpairs(&eigen).iter().enumerate() {
            assert_eq!(eigen.statuses()[index], Status::Ok, "{}, n = {n}", names[index]);
            assert_solves(names[index], &matrices[index], result);
        }
    }
}

fn graded_matrices_have_small_relative_errors<F: Real>(device: &Device) {
    let max_decades = if size_of::<F>() == 4 { 26.0 } else { 280.0 };
    for (n, tier) in list_tier_cases(device) {
        let rng = &mut create_rng(2);
        let b = compute_correlation(&generate_wishart(n, 2 * n, rng));
        let spectrum = compute_eigenvalues(&b);
        let tolerance = 10.0 * n as f64 * F::epsilon().into() * spectrum[0] / spectrum[n - 1];
        let matrices = [4.0, max_decades].map(|decades| round_matrix::<F>(&apply_grading(&b, decades, rng)));
        for (a, (values, _)) in matrices.iter().zip(download_eigenpairs(&solve_in_tier::<F>(device, &matrices, tier))) {
            for (value, expected) in values.into_iter().zip(compute_graded_eigenvalues(a)) {
                assert_relative_eq!(value.into(), expected, epsilon = 0.0, max_relative = tolerance);
            }
        }
    }
}

fn scaling_by_power_of_two_is_exact<F: Real>(device: &Device) {
    let max_exponent = if size_of::<F>() == 4 { 95 } else { 901 };
    for (n, tier) in list_tier_cases(device) {
        let scales = [0, 1, -max_exponent, max_exponent + 1].map(|power| 2f64.powi(power));
        let bases = generate_definite_and_indefinite(n, 3).map(|a| round_matrix::<F>(&a));
        let matrices: Vec<_> = bases.iter().flat_map(|a| scales.map(|scale| a * Scale(scale))).collect();
        for results in download_eigenpairs(&solve_in_tier::<F>(device, &matrices, tier)).chunks(scales.len()) {
            for ((values, vectors), scale) in results.iter().zip(scales) {
                let unscaled: Vec<F> = values.iter().map(|&value| F::from_f64(value.into() / scale)).collect();
                assert_eq!(unscaled, results[0].0);
                assert!(*vectors == results[0].1);
            }
        }
    }
}

fn invalid_matrices_do_not_affect_rest_of_batch<F: Real>(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let [definite, indefinite] = generate_definite_and_indefinite(n, 4);
        let replace_entry = |i: usize, j: usize, value: f64| {
            let mut a = definite.clone();
            a[(i, j)] = value;
            a
        };
        let cases = [
            (definite.clone(), Status::Ok),
            (replace_entry(1, n - 1, f64::NAN), Status::NotFinite),
            (replace_entry(2, 2, f64::NAN), Status::NotFinite),
            (replace_entry(n - 1, 0, f64::NEG_INFINITY), Status::NotFinite),
            (replace_entry(0, 1, definite[(0, 1)] + 1e-2), Status::NotSymmetric),
            (replace_entry(0, 1, definite[(0, 1)] + F::epsilon().into()), Status::Ok),
            (Mat::full(n, n, F::max_value().into() / 2.0), Status::Overflow),
            (indefinite, Status::Ok),
        ];
        let (matrices, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
        let eigen = solve_in_tier::<F>(device, &matrices, tier);
        assert_eq!(eigen.statuses(), expected);
        for ((a, status), result) in matrices.iter().zip(expected).zip(download_eigenpairs(&eigen)) {
            match status {
                Status::Ok => assert_solves("a valid matrix", &symmetrise_matrix(a), &result),
                Status::Overflow => assert!(result.0[0].is_infinite()),
                _ => assert!(result.0.iter().all(|value| value.is_nan()) && result.1[(0, 0)].is_nan()),
            }
        }
        let error = symmetric_eigen_batched(&upload_matrices::<F>(device, &matrices), &EigenOptions::default());
        assert!(matches!(error, Err(Error::Matrix { index: 1, status: Status::NotFinite, failed: 5 })));
    }
}

fn ragged_batches_match_their_leading_blocks<F: Real>(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let sizes = [n, 0, 1, n / 2, n - 1, 2];
        let blocks: Vec<_> =
            (0..sizes.len()).map(|i| generate_definite_and_indefinite(n, i as u64)[i % 2].clone()).collect();
        let pad_block = |(a, size): (&Mat<f64>, usize)| {
            Mat::from_fn(n, n, |i, j| if i.max(j) < size { a[(i, j)] } else { f64::NAN })
        };
        let padded: Vec<_> = blocks.iter().zip(sizes).map(pad_block).collect();
        let eigen =
            symmetric_eigen_ragged(&upload_matrices::<F>(device, &padded), &sizes, &EigenOptions::default()).unwrap();
        assert_eq!(eigen.tier(), tier);
        for ((a, size), (values, mut vectors)) in blocks.iter().zip(sizes).zip(download_eigenpairs(&eigen)) {
            let crop_block = |a: &Mat<f64>| a.submatrix(0, 0, size, size).to_owned();
            if size > 0 {
                assert_solves("a block", &crop_block(a), &(values[..size].to_vec(), crop_block(&vectors)));
            }
            vectors.submatrix_mut(0, 0, size, size).fill(0.0);
            assert!(values[size..].iter().all(|value| value.is_zero()) && compute_max_abs(&vectors) == 0.0);
        }
    }
}

fn first_near_maximal_component_is_positive<F: Real>(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let [definite, indefinite] = generate_definite_and_indefinite(n, 5);
        let results =
            download_eigenpairs(&solve_in_tier::<F>(device, &[Mat::identity(n, n), definite, indefinite], tier));
        assert!(compute_identity_error(&results[0].1) <= F::epsilon().into());
        for column in results.iter().flat_map(|(_, vectors)| vectors.col_iter()) {
            let first_near_max = column.iter().find(|x| x.abs() >= 0.999 * column.norm_max()).unwrap();
            assert!(*first_near_max > 0.0);
        }
    }
    let exchange_matrix = [0.0, 1.0, 1.0, 0.0].map(F::from_f64);
    let eigen = symmetric_eigen_host(device, &exchange_matrix, 2, &EigenOptions::default()).unwrap();
    assert_eq!(eigen.vectors.iter().map(|x| x.is_sign_positive()).collect::<Vec<_>>(), [true, true, true, false]);
}

fn odd_and_prime_orders_are_solved(device: &Device) {
    let mut actual_tiers = HashSet::new();
    for n in [2, 3, 5, 10, 13, 17, 33, 41, 53, 101, 211, 257] {
        actual_tiers.insert(assert_batch_solves::<f32>(device, &generate_definite_and_indefinite(n, n as u64)));
    }
    assert_eq!(actual_tiers, list_tier_cases(device).into_iter().map(|(_, tier)| tier).collect());
    // A large batch has a layout for throughput, and a small one for latency.
    for n in [8, 32, 40] {
        let matrices: Vec<_> = generate_definite_and_indefinite(n, 6).into_iter().cycle().take(2100).collect();
        assert_ne!(assert_batch_solves::<f32>(device, &matrices), Tier::Blocked);
    }
}

/// Solves a batch that cycles through matrices with different shifts and sweep counts, one of them invalid.
fn assert_mixed_batch_solves(device: &Device, n: usize, matrix_count: usize, tier: Tier) {
    let [definite, indefinite] = generate_definite_and_indefinite(n, 6);
    let kinds = [definite, Mat::full(n, n, f64::NAN), Mat::identity(n, n), indefinite, Mat::ones(n, n)];
    let matrices: Vec<_> = kinds.iter().cycle().take(matrix_count).cloned().collect();
    let eigen = solve_in_tier::<f32>(device, &matrices, tier);
    for (index, (result, status)) in download_eigenpairs(&eigen).iter().zip(eigen.statuses()).enumerate() {
        assert_eq!(status, if index % kinds.len() == 1 { Status::NotFinite } else { Status::Ok });
        if status == Status::Ok {
            assert_solves(&format!("matrix {index}"), &matrices[index], result);
        }
    }
}

fn matrices_with_different_sweep_counts_are_independent(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        assert_mixed_batch_solves(device, n, 5, tier);
    }
}

fn packed_groups_are_independent(device: &Device) {
    // Seven groups share a cube. Without packing, this order would be in `Tier::Plane`.
    assert_mixed_batch_solves(device, 33, 1901, Tier::Cube);
    // One group ends within its cube's last plane.
    assert_mixed_batch_solves(device, 65, 467, Tier::Cube);
}

fn sort_orders_and_values_only_agree(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let [_, a] = generate_definite_and_indefinite(n, 7);
        let buffer = upload_matrices::<f32>(device, std::slice::from_ref(&a));
        let run = |order, compute| {
            let eigen =
                symmetric_eigen_batched(&buffer, &EigenOptions { order, compute, ..Default::default() }).unwrap();
            assert_eq!(eigen.tier(), tier);
            eigen
        };
        let descending = run(Order::Descending, Compute::ValuesOnly);
        assert!(descending.vectors.is_none());
        let mut expected = descending.values.to_vec().unwrap();
        type Comparison = fn(&f32, &f32) -> std::cmp::Ordering;
        let sorts: [(_, Comparison); 2] =
            [(Order::Ascending, f32::total_cmp), (Order::DescendingMagnitude, |x, y| y.abs().total_cmp(&x.abs()))];
        for (order, compare) in sorts {
            let (values, vectors) = &download_eigenpairs(&run(order, Compute::ValuesAndVectors))[0];
            expected.sort_by(compare);
            assert_eq!(*values, expected);
            assert!(EigenErrors::from_eigenpairs(&a, values, vectors).are_acceptable());
        }
    }
}

fn unselected_triangle_is_not_read(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let [a, _] = generate_definite_and_indefinite(n, 8);
        let lower = Mat::from_fn(n, n, |i, j| if i >= j { a[(i, j)] } else { f64::NAN });
        for (triangle, half) in [(Triangle::Upper, lower.transpose().to_owned()), (Triangle::Lower, lower)] {
            let options = EigenOptions { triangle, ..Default::default() };
            let eigen = symmetric_eigen_batched(&upload_matrices::<f32>(device, &[half]), &options).unwrap();
            assert_eq!(eigen.tier(), tier);
            assert_solves("one triangle", &a, &download_eigenpairs(&eigen)[0]);
        }
    }
}

fn max_sweeps_and_tolerance_limit_sweep_count(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let [a, _] = generate_definite_and_indefinite(n, 9);
        let buffer = upload_matrices::<f32>(device, &[Mat::identity(n, n), a]);
        let run = |options| symmetric_eigen_each(&buffer, &options).unwrap();
        let limited = run(EigenOptions { max_sweeps: 2, ..Default::default() });
        assert_eq!((limited.tier(), limited.sweeps()), (tier, vec![1, 2]));
        assert_error_contains(limited.check(), "matrix 1 did not converge");

        let sweep_count = run(EigenOptions::default()).sweeps()[1];
        run(EigenOptions { max_sweeps: sweep_count, ..Default::default() }).check().unwrap();
        assert_eq!(run(EigenOptions { tolerance: 1e-30, ..Default::default() }).sweeps()[1], sweep_count);
        assert!(run(EigenOptions { tolerance: 0.9, ..Default::default() }).sweeps()[1] < sweep_count);
    }
}

fn empty_and_scalar_matrices_are_solved(device: &Device) {
    for shape in [[0, 5, 5], [3, 0, 0], [0, 0, 0], [0, 300, 300]] {
        let empty = device.upload::<f32>(&[], &shape).unwrap();
        let eigen = symmetric_eigen_batched(&empty, &EigenOptions::default()).unwrap();
        assert_eq!(eigen.values.shape(), &shape[..2]);
        assert_eq!(eigen.statuses(), vec![Status::Ok; shape[0]]);
        assert!(eigen.vectors.unwrap().to_vec().unwrap().is_empty());
    }
    assert_batch_solves::<f32>(device, &[4.0, -3.0, 0.0, 1e-30].map(|value| Mat::full(1, 1, value)));
}

fn two_million_small_matrices_are_solved_deterministically(device: &Device) {
    let (matrix_count, rng) = (2_000_000, &mut create_rng(10));
    let kinds: Vec<_> = (0..125).map(|_| symmetrise_matrix(&generate_gaussian(3, 3, rng))).collect();
    let buffer = Buffer::from_vec(
        device,
        flatten_matrices::<f32>(&kinds).repeat(matrix_count / kinds.len()),
        &[matrix_count, 3, 3],
    )
    .unwrap();
    let eigen = symmetric_eigen_batched(&buffer, &EigenOptions::default()).unwrap();
    assert_eq!(eigen.tier(), list_tier_cases(device)[0].1);
    let (values, vectors) = (eigen.values.to_vec().unwrap(), eigen.vectors.unwrap().to_vec().unwrap());
    for (i, a) in kinds.iter().enumerate() {
        assert_solves("3 × 3", a, &(values[3 * i..][..3].to_vec(), to_matrix(&vectors[9 * i..][..9], 3)));
    }
    // Copies have different neighbours in their vector or plane, which must not change any bit.
    for (all, period) in [(values, 3 * kinds.len()), (vectors, 9 * kinds.len())] {
        assert!(all.chunks(period).all(|copy| copy == &all[..period]));
    }
}

fn batch_of_several_chunks_is_solved(device: &Device) {
    let (n, matrix_count) = (211, 130);
    let make_diagonal = |k: usize| Mat::from_fn(n, n, |i, j| if i == j { (i + k + 1) as f64 } else { 0.0 });
    let mut matrices: Vec<_> = (0..matrix_count).map(make_diagonal).collect();
    matrices[matrix_count - 2..].clone_from_slice(&generate_definite_and_indefinite(n, 11));
    let restricted = device.restrict_capabilities(Capabilities { multiprocessor_count: 30, ..*device.capabilities() });
    assert_eq!(assert_batch_solves::<f32>(&restricted, &matrices), Tier::Blocked);
}

/// Without sorting, this matrix takes 8 or 9 sweeps. On a GPU its last block is all padding.
fn sorting_reduces_sweep_count(device: &Device) {
    let [a, _] = generate_definite_and_indefinite(257, 14);
    let eigen = solve_in_tier::<f32>(device, std::slice::from_ref(&a), Tier::Blocked);
    assert_solves("sorted", &a, &download_eigenpairs(&eigen)[0]);
    assert!(eigen.sweeps()[0] <= 7, "{:?}", eigen.sweeps());
}

fn sorting_reduces_sweep_count_without_grid_sync(device: &Device) {
    let capabilities = Capabilities { has_grid_sync: false, ..*device.capabilities() };
    sorting_reduces_sweep_count(&device.restrict_capabilities(capabilities));
}

fn eigen_plan_result_is_independent_of_previous_input(device: &Device) {
    for (n, tier) in list_tier_cases(device) {
        let valid = generate_definite_and_indefinite(n, 12);
        let expected = download_eigenpairs(&solve_in_tier::<f32>(device, &valid, tier));
        let mut plan = EigenPlan::<f32>::new(device, &[2, n, n], &EigenOptions::default()).unwrap();
        let invalid = [Mat::full(n, n, f64::NAN), Mat::full(n, n, -3e38)];
        assert!(plan.run(&upload_matrices(device, &invalid)).unwrap().check().is_err());
        let input = upload_matrices(device, &valid);
        assert!(download_eigenpairs(plan.run(&input).unwrap()) == expected);
        assert_eq!(input.to_vec().unwrap(), flatten_matrices::<f32>(&valid));
    }
}

fn device_without_planes_and_with_short_grid_solves_batches(device: &Device) {
    let restricted = device.restrict_capabilities(Capabilities {
        plane_size: 1,
        max_cube_count: 100,
        has_grid_sync: false,
        ..*device.capabilities()
    });
    let small: Vec<_> = (0..125).flat_map(|seed| generate_definite_and_indefinite(6, seed)).collect();
    assert_eq!(assert_batch_solves::<f32>(&restricted, &small), if is_gpu(device) { Tier::Cube } else { Tier::Lanes });
    assert_eq!(assert_batch_solves::<f32>(&restricted, &generate_definite_and_indefinite(70, 13)), Tier::Blocked);
}

fn columns_spanning_several_narrow_planes_are_solved(device: &Device) {
    let capabilities = Capabilities { plane_size: 2, has_grid_sync: false, ..*device.capabilities() };
    let restricted = device.restrict_capabilities(capabilities);
    assert_eq!(assert_batch_solves::<f32>(&restricted, &generate_definite_and_indefinite(150, 13)), Tier::Blocked);
}

fn f64_columns_spanning_several_planes_are_solved(device: &Device) {
    assert_eq!(assert_batch_solves::<f64>(device, &generate_definite_and_indefinite(1290, 13)[1..]), Tier::Blocked);
}

fn eigen_plan_rejects_its_outputs_as_input(device: &Device) {
    let shape = [4, 1, 1];
    let mut plan = EigenPlan::new(device, &shape, &EigenOptions::default()).unwrap();
    let eigen = plan.run(&device.upload(&[2f32; 4], &shape).unwrap()).unwrap();
    for output in [eigen.vectors.clone().unwrap(), eigen.values.reshape(&shape).unwrap()] {
        assert!(matches!(plan.run(&output), Err(Error::AliasedInput)));
    }
}

fn invalid_arguments_return_specific_errors(device: &Device) {
    let options = EigenOptions::default();
    let make_zeros = |shape: &[usize]| device.upload(&vec![0f32; shape.iter().product()], shape).unwrap();
    assert_error_contains(symmetric_eigen_batched(&make_zeros(&[2, 3]), &options), "square");
    assert_error_contains(symmetric_eigen(&make_zeros(&[1, 2, 2]), &options), "one matrix");
    assert_error_contains(symmetric_eigen_host(device, &[1f32; 5], 2, &options), "5");
    let solve_ragged = |sizes: &[usize]| symmetric_eigen_ragged(&make_zeros(&[1, 2, 2]), sizes, &options);
    assert_error_contains(solve_ragged(&[3]), "sizes[0] must be from 0 to 2, got 3");
    assert_error_contains(solve_ragged(&[(1 << 32) + 1]), "sizes[0] must be from 0 to 2");
    assert!(matches!(solve_ragged(&[]), Err(Error::LengthMismatch { expected: 1, actual: 0, .. })));
    let result = symmetric_eigen(&make_zeros(&[2, 2]), &EigenOptions { tolerance: f64::NAN, ..options });
    assert!(matches!(result, Err(Error::InvalidParameter { name, .. }) if name == "tolerance"));
    let make_plan = |shape: &[usize]| EigenPlan::<f32>::new(device, shape, &options);
    assert!(matches!(make_plan(&[9000, 9000]), Err(Error::LimitExceeded { actual: 9000, limit: 8192, .. })));
    assert!(matches!(make_plan(&[1 << 40, 8, 8]), Err(Error::OutOfMemory(_))));
    let mut plan = make_plan(&[2, 2]).unwrap();
    assert!(matches!(plan.run(&make_zeros(&[3, 3])), Err(Error::ShapeMismatch { actual, .. }) if actual == [3, 3]));
    let f32_only = device.restrict_capabilities(Capabilities { has_float64: false, ..*device.capabilities() });
    assert!(matches!(symmetric_eigen_host(&f32_only, &[1f64], 1, &options), Err(Error::NoFloat64 { .. })));
}

fn symmetry_tolerance_is_relative_to_diagonal<F: Real>(device: &Device) {
    let tolerance = 4.0 * F::epsilon().into().sqrt();
    for (n, tier) in list_tier_cases(device) {
        let base = compute_correlation(&generate_wishart(n, 4 * n, &mut create_rng(21)));
        // The first rows have a hundredth of the others' variance.
        let get_scale = |index: usize| if index < 3 { 0.1 } else { 1.0 };
        let perturb = |row: usize, column: usize, multiple: f64| {
            let get_skew = |i, j| if (i, j) == (row, column) { multiple * tolerance } else { 0.0 };
            Mat::from_fn(n, n, |i, j| (base[(i, j)] + get_skew(i, j) - get_skew(j, i)) * get_scale(i) * get_scale(j))
        };
        let matrices = [perturb(n - 1, 4, 0.4), perturb(1, 5, 0.4), perturb(n - 1, 4, 0.6), perturb(0, 2, 2.0)];
        let eigen = solve_in_tier::<F>(device, &matrices, tier);
        assert_eq!(eigen.statuses(), [Status::Ok, Status::Ok, Status::NotSymmetric, Status::NotSymmetric], "n = {n}");
        let vectors = download_matrices(eigen.vectors.as_ref().unwrap());
        let errors = EigenErrors::from_eigenpairs(
            &symmetrise_matrix(&matrices[0]),
            &eigen.values.to_vec().unwrap()[..n],
            &vectors[0],
        );
        assert!(errors.are_acceptable(), "n = {n}: {errors:?}");
    }
}
