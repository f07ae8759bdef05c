use dspk_ops::{
    Device, Error, Real,
    sparse::{Analysis, Breakdown, Ic0Options, Ordering, Schedule, ic0},
};
use dspk_tests::{
    matrices::create_rng,
    sparse::{
        build_kershaw, build_laplacian, compute_factor_errors, compute_max_abs, compute_reference_ic0, generate_arrow,
        generate_banded, generate_grid, generate_irregular,
    },
};
use faer::{Mat, Side};
use sprs::CsMat;

use super::{
    add_pattern_tests, add_schedule_tests, assert_factor_matches, is_cpu, select_cases, supports_long_loops,
    supports_sync_free, to_elimination_order, to_f64, to_symmetric,
};
use crate::{Suite, add_float_tests, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_pattern_tests::<f32>(suite, "ic0::factor_matches_reference", factor_matches_reference::<f32>);
    add_pattern_tests::<f64>(suite, "ic0::factor_matches_reference", factor_matches_reference::<f64>);
    add_schedule_tests::<f32>(suite, "ic0::grid_selects_expected_schedule", grid_selects_expected_schedule);
    add_schedule_tests::<f32>(suite, "ic0::batch_factors_are_deterministic", batch_factors_are_deterministic);
    add_float_tests!(suite, factor_without_fill_equals_dense_cholesky, breakdown_policies_report_row_and_modification);
    add_tests!(
        suite,
        breakdown_in_batch_affects_only_its_matrix,
        entries_below_drop_tolerance_are_dropped,
        factor_is_invariant_under_power_of_four_scaling,
        dense_row_is_summed_accurately
    );
    let has_sync_free = |device: &Device| supports_sync_free::<f32>(device) && supports_long_loops(device);
    suite.add_if(
        has_sync_free,
        "sparse::ic0::long_spin_waits_do_not_change_results::f32",
        long_spin_waits_do_not_change_results::<f32>,
    );
    suite.add_if(
        supports_sync_free::<f64>,
        "sparse::ic0::long_spin_waits_do_not_change_results::f64",
        long_spin_waits_do_not_change_results::<f64>,
    );
    add_tests!(suite, if supports_long_loops; multi_chunk_dense_row_is_summed_accurately, dense_matrix_is_factored);
    add_tests!(suite, if |device| !supports_long_loops(device); exceeded_loop_limit_returns_error);
}

fn make_options(breakdown: Breakdown) -> Ic0Options {
    Ic0Options { breakdown, ..Ic0Options::default() }
}

fn shift_diagonal(a: &CsMat<f64>, relative: f64, absolute: f64) -> CsMat<f64> {
    let mut shifted = a.clone();
    shifted.diag_iter_mut().flatten().for_each(|a_ii| *a_ii += relative * *a_ii + absolute);
    shifted
}

#[track_caller]
fn assert_near<F: Real>(l: &CsMat<F>, expected: &CsMat<f64>, name: &str) {
    let difference = compute_max_abs((&to_f64(l) - expected).data().iter().copied())
        / compute_max_abs(expected.data().iter().copied());
    assert!(difference <= 300.0 * F::epsilon().into(), "{name}: differs by {difference}");
}

fn factor_matches_reference<F: Real>(device: &Device, schedule: Schedule) {
    for case in select_cases::<F>(device, schedule, [(Ordering::Natural, 1), (Ordering::Multicolour, 1)]) {
        let a = to_f64(&case.matrix.to_sprs());
        let factor = case.analysis.upload(&[&case.matrix]).unwrap().factor(&Ic0Options::default()).unwrap();
        assert_factor_matches(&factor, 0, &a, case.name);
        let expected = compute_reference_ic0(&to_elimination_order(&case.analysis, &a), 0.0).unwrap();
        assert_near(&factor.lower(0).unwrap(), &expected, case.name);
    }
}

/// On a large grid, resident rows wait for many levels, and the lanes of a plane diverge meanwhile.
fn long_spin_waits_do_not_change_results<F: Real>(device: &Device) {
    for (axis_len, has_corner_neighbours) in [(64, true), (80, false)] {
        let matrix = to_symmetric::<F>(&generate_grid([axis_len; 3], has_corner_neighbours, &mut create_rng(9)));
        let analysis = Analysis::new(device, &matrix, Ordering::Natural).unwrap();
        assert_eq!(analysis.schedule::<F>(1), Schedule::Relay);
        let values = analysis.upload(&[&matrix]).unwrap();
        let rhs = device.upload_vector(&vec![F::one(); matrix.get_row_count()]).unwrap();
        let factor = values.factor(&Ic0Options::default()).unwrap();
        let (lower, solution) = (factor.lower(0).unwrap(), factor.apply(&rhs).unwrap().to_vec().unwrap());
        assert_factor_matches(&factor, 0, &to_f64(&matrix.to_sprs()), "grid");
        for _ in 0..20 {
            assert!(values.factor(&Ic0Options::default()).unwrap().lower(0).unwrap() == lower);
            assert!(factor.apply(&rhs).unwrap().to_vec().unwrap() == solution);
        }
    }
}

fn factor_without_fill_equals_dense_cholesky<F: Real>(device: &Device) {
    let rng = &mut create_rng(4);
    for a in [
        generate_banded(200, 1, rng),
        generate_banded(90, 40, rng),
        generate_banded(33, 33, rng),
        generate_arrow(300, 299, rng),
    ] {
        let dense = Mat::from_fn(a.rows(), a.rows(), |i, j| a.get(i, j).copied().unwrap_or(0.0));
        let exact = dense.llt(Side::Lower).unwrap();
        let mut expected = sprs::TriMat::new(a.shape());
        (0..a.rows()).for_each(|i| (0..=i).for_each(|j| expected.add_triplet(i, j, exact.L()[(i, j)])));
        let factor = ic0(device, &to_symmetric::<F>(&a), Ordering::Natural, &Ic0Options::default()).unwrap();
        assert_near(&factor.lower(0).unwrap(), &expected.to_csr(), "no fill");
    }
}

fn breakdown_policies_report_row_and_modification<F: Real>(device: &Device) {
    let a = build_kershaw();
    let matrix = to_symmetric::<F>(&a);
    let compute_factor = |options| ic0(device, &matrix, Ordering::Natural, &options);
    assert!(matches!(compute_factor(Ic0Options::default()), Err(Error::Breakdown { matrix: None, row: 3 })));

    let retried = compute_factor(make_options(Breakdown::Shift)).unwrap();
    let report = retried.reports()[0];
    assert_eq!((report.breakdown_row, report.replaced_pivots), (Some(3), 0));
    assert_factor_matches(&retried, 0, &shift_diagonal(&a, report.relative_shift, 0.0), "retried");
    assert_eq!(compute_reference_ic0(&shift_diagonal(&a, report.relative_shift / 2.0, 0.0), 0.0).unwrap_err(), 3);

    let replaced = compute_factor(make_options(Breakdown::Replace)).unwrap();
    let report = replaced.reports()[0];
    assert_eq!((report.breakdown_row, report.replaced_pivots, report.relative_shift), (Some(3), 1, 0.0));
    let errors = compute_factor_errors(&a, &to_f64(&replaced.lower(0).unwrap()));
    assert_eq!(errors.iter().filter(|error| error.1 > 1e-5).map(|error| error.0).collect::<Vec<_>>(), [(3, 3)]);

    let shifted = compute_factor(Ic0Options { shift: 2.0, ..Ic0Options::default() }).unwrap();
    assert_eq!(shifted.reports()[0].breakdown_row, None);
    assert_factor_matches(&shifted, 0, &shift_diagonal(&a, 0.0, 2.0), "shifted");

    let mut negative = generate_banded(9, 1, &mut create_rng(5));
    negative[[5, 5]] = -1.0;
    for breakdown in [Breakdown::Fail, Breakdown::Shift, Breakdown::Replace] {
        let result = ic0(device, &to_symmetric::<F>(&negative), Ordering::Multicolour, &make_options(breakdown));
        assert_error_contains(result, "the diagonal is not positive in row 5");
    }
    let indefinite = shift_diagonal(&build_laplacian(2, [(0, 1, 1.0)], 0.0), -0.99, 0.0);
    assert_error_contains(
        ic0(device, &to_symmetric::<F>(&indefinite), Ordering::Natural, &make_options(Breakdown::Shift)),
        "no shift",
    );
}

fn grid_selects_expected_schedule(device: &Device, schedule: Schedule) {
    let a = to_symmetric::<f32>(&generate_grid([150, 130, 1], false, &mut create_rng(6)));
    let [natural, multicolour, fastest] = [Ordering::Natural, Ordering::Multicolour, Ordering::Fastest]
        .map(|ordering| Analysis::new(device, &a, ordering).unwrap());
    assert_eq!((natural.get_level_count(), multicolour.get_level_count()), (150 + 130 - 1, 2));
    assert_eq!(natural.schedule::<f32>(1), schedule);
    let is_single_core = device.capabilities().cpu_core_count == Some(1);
    assert_eq!(multicolour.schedule::<f32>(1), if is_single_core { Schedule::InOrder } else { Schedule::Levels });
    assert_eq!(fastest.get_ordering(), if is_cpu(device) { Ordering::Natural } else { Ordering::Multicolour });
}

fn batch_factors_are_deterministic(device: &Device, schedule: Schedule) {
    let batch: Vec<_> = (0..5).map(|seed| generate_grid([9, 8, 7], true, &mut create_rng(seed))).collect();
    let matrices: Vec<_> = batch.iter().map(to_symmetric::<f32>).collect();
    let analysis = Analysis::new(device, &matrices[0], Ordering::Natural).unwrap();
    assert_eq!(analysis.schedule::<f32>(5), schedule);
    let values = analysis.upload(&matrices.iter().collect::<Vec<_>>()).unwrap();
    let factor = values.factor(&Ic0Options::default()).unwrap();
    batch.iter().enumerate().for_each(|(index, a)| assert_factor_matches(&factor, index, a, "batch"));
    assert_eq!(values.factor(&Ic0Options::default()).unwrap().lower(4).unwrap(), factor.lower(4).unwrap());
}

fn breakdown_in_batch_affects_only_its_matrix(device: &Device) {
    let dominant = shift_diagonal(&build_kershaw(), 1.0, 0.0);
    let analysis = Analysis::new(device, &to_symmetric::<f32>(&dominant), Ordering::Natural).unwrap();
    let pair = analysis.upload::<f32>(&[&to_symmetric(&dominant), &to_symmetric(&build_kershaw())]).unwrap();
    assert_error_contains(pair.factor(&Ic0Options::default()), "row 3 (counted from 0) of matrix 1");
    let factors = pair.factor_each(&Ic0Options::default()).unwrap();
    assert_factor_matches(&factors, 0, &dominant, "in a batch with a breakdown");
    assert!(matches!(factors.lower(1), Err(Error::Breakdown { matrix: Some(1), row: 3 })));
    assert!(matches!(factors.lower(2), Err(Error::IndexOutOfRange { index: 2, len: 2, .. })));
    let retried = pair.factor(&make_options(Breakdown::Shift)).unwrap();
    assert_eq!(retried.reports().iter().map(|report| report.relative_shift).collect::<Vec<_>>(), [0.0, 0.256]);
}

fn entries_below_drop_tolerance_are_dropped(device: &Device) {
    let a = generate_irregular(200, 1500, &mut create_rng(7));
    let options = Ic0Options { drop_tolerance: 0.05, ..Ic0Options::default() };
    let l = ic0(device, &to_symmetric::<f32>(&a), Ordering::Natural, &options).unwrap().lower(0).unwrap();
    let expected = compute_reference_ic0(&a, 0.05).unwrap();
    assert!((400..1400).contains(&expected.nnz()), "{}", expected.nnz());
    assert_eq!(l.indices(), expected.indices());
    assert_near(&l, &expected, "dropped");
}

fn factor_is_invariant_under_power_of_four_scaling(device: &Device) {
    let a = generate_grid([9, 8, 7], true, &mut create_rng(8));
    let compute_unscaled = |exponent: i32| {
        let matrix = to_symmetric::<f32>(&a.map(|value| value * 4f64.powi(exponent)));
        let l = ic0(device, &matrix, Ordering::Natural, &Ic0Options::default()).unwrap().lower(0).unwrap();
        l.map(|value| value * 2f32.powi(-exponent))
    };
    assert!(compute_unscaled(-45) == compute_unscaled(0) && compute_unscaled(55) == compute_unscaled(0));
}

/// With equal terms, the rounding errors of an uncompensated sum all have the same sign.
fn assert_dense_row_is_accurate(device: &Device, n: usize) {
    let matrix = to_symmetric::<f32>(&build_laplacian(n, (0..n).map(|i| (i, n - 1, 0.7)), 0.3));
    let factor = ic0(device, &matrix, Ordering::Natural, &Ic0Options::default()).unwrap();
    assert_factor_matches(&factor, 0, &to_f64(&matrix.to_sprs()), "arrow");
}

fn dense_row_is_summed_accurately(device: &Device) {
    assert_dense_row_is_accurate(device, 2047);
}

fn multi_chunk_dense_row_is_summed_accurately(device: &Device) {
    assert_dense_row_is_accurate(device, 200_000);
}

fn dense_matrix_is_factored(device: &Device) {
    let a = generate_banded(400, 400, &mut create_rng(10));
    let factor = ic0(device, &to_symmetric::<f32>(&a), Ordering::Natural, &Ic0Options::default()).unwrap();
    assert_factor_matches(&factor, 0, &a, "dense");
}

fn exceeded_loop_limit_returns_error(device: &Device) {
    let matrix = to_symmetric::<f32>(&generate_banded(400, 400, &mut create_rng(10)));
    let values = Analysis::new(device, &matrix, Ordering::Natural).unwrap().upload(&[&matrix]).unwrap();
    let expected = device.check_loop_iterations(usize::MAX).unwrap_err();
    assert_error_contains(values.factor(&Ic0Options::default()), &expected.to_string());
}
