use std::path::PathBuf;

use dspk_ops::{
    Buffer, Device, Error, Real, SparseError,
    sparse::{
        Analysis, CgOptions, Ic0Options, Ordering, Outcome, Solution, Solver, SolverOptions, SymmetricMatrix, Triangle,
        conjugate_gradients, ic0, solve,
    },
};
use dspk_tests::{
    matrices::create_rng,
    sparse::{
        build_kershaw, build_laplacian, compute_reference_ic0, compute_relative_residual, count_reference_iterations,
        generate_arrow, generate_banded, generate_grid, generate_irregular,
    },
};
use sprs::CsMat;

use super::{
    assert_factor_matches, assert_sparse_error, disable_sync_free, download_f64, generate_vectors, is_cpu,
    supports_sync_free, to_elimination_order, to_f64, to_symmetric, upload_vectors,
};
use crate::{Suite, add_float_tests, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_float_tests!(suite, solver_converges_and_reports_true_residual, stagnation_at_rounding_level_is_reported);
    add_float_tests!(suite, if is_cpu; unfused_iteration_count_matches_reference);
    add_float_tests!(suite, if |device| !is_cpu(device); fused_level_iteration_count_matches_reference);
    let name = "sparse::pcg::fused_sync_free_iteration_count_matches_reference";
    suite.add_if(supports_sync_free::<f32>, &format!("{name}::f32"), |device| {
        assert_iteration_counts::<f32>(device, true)
    });
    suite.add_if(supports_sync_free::<f64>, &format!("{name}::f64"), |device| {
        assert_iteration_counts::<f64>(device, true)
    });
    add_tests!(suite, if |device| device.capabilities().has_float64; graded_iteration_count_matches_reference);
    add_tests!(
        suite,
        batch_accepts_one_or_several_factors,
        solution_is_invariant_under_power_of_two_scaling,
        initial_guess_reduces_iteration_count,
        unsolvable_system_returns_error
    );
    suite.add_with_data("sparse::pcg::suitesparse_matrices_are_solved", suitesparse_matrices_are_solved);
}

fn make_options(tolerance: f64, max_iterations: usize) -> SolverOptions {
    SolverOptions { iteration: CgOptions { tolerance: Some(tolerance), max_iterations }, ..SolverOptions::default() }
}

/// Asserts that the report on `system` has `outcome` and the true residual. Returns that residual.
#[track_caller]
fn verify_report<F: Real>(
    a: &SymmetricMatrix<F>, b: &Buffer<F>, solution: &Solution<F>, system: usize, outcome: Outcome,
) -> f64 {
    let [x, b] = [&solution.x, b]
        .map(|vectors| download_f64(vectors)[system * a.get_row_count()..][..a.get_row_count()].to_vec());
    let (residual, report) = (compute_relative_residual(&to_f64(&a.to_sprs()), &x, &b), solution.reports[system]);
    assert_eq!(report.outcome, outcome, "{report:?}");
    assert!((report.residual - residual).abs() <= 1e-3 * residual, "{report:?}, and the residual is {residual}");
    residual
}

fn solver_converges_and_reports_true_residual<F: Real>(device: &Device) {
    let rng = &mut create_rng(12);
    let tolerance = CgOptions::default().get_tolerance::<F>();
    let cases = [
        (generate_grid([150, 130, 1], false, rng), Ordering::Multicolour, 260),
        (generate_grid([9, 8, 7], true, rng), Ordering::Natural, 30),
        (generate_irregular(700, 4000, rng), Ordering::Multicolour, 20),
        (generate_arrow(900, 450, rng), Ordering::Multicolour, 20),
        (generate_banded(500, 1, rng), Ordering::Fastest, 1),
        (build_kershaw(), Ordering::Natural, 8),
    ];
    for (a, ordering, max_iterations) in cases {
        let (matrix, n) = (to_symmetric::<F>(&a), a.rows());
        let mut rhs = download_f64(&generate_vectors::<F>(device, 3, n));
        rhs[n..2 * n].fill(0.0);
        let b = upload_vectors::<F>(device, &rhs, &[3, n]);
        let solver = Solver::new(device, &matrix, &SolverOptions { ordering, ..SolverOptions::default() }).unwrap();
        let solution = solver.solve(&b).unwrap();
        for system in [0, 2] {
            assert!(verify_report(&matrix, &b, &solution, system, Outcome::Converged) <= tolerance);
            let report = solution.reports[system];
            assert!((1..=max_iterations).contains(&report.iterations), "{n} rows: {report:?}");
            assert_eq!(report.relative_shift > 0.0, n == 4);
        }
        assert_eq!((solution.reports[1].iterations, &download_f64(&solution.x)[n..2 * n]), (0, &rhs[n..2 * n]));
        assert_eq!(download_f64(&b), rhs);
    }
}

/// A wrong preconditioner would still converge, but with more iterations than the reference.
fn assert_iteration_count<F: Real>(device: &Device, a: &CsMat<f64>, is_fused: bool) {
    let (matrix, n, tolerance) = (to_symmetric::<F>(a), a.rows(), F::epsilon().into().sqrt());
    let options = SolverOptions { ordering: Ordering::Multicolour, ..make_options(tolerance, 1000) };
    let solver = Solver::new(device, &matrix, &options).unwrap();
    assert_eq!(solver.uses_fused_iteration(1), is_fused, "{n} rows");
    let compute_rhs = |a: &CsMat<f64>| a.diag().data().iter().map(|a_ii| a_ii.sqrt()).collect::<Vec<_>>();
    let b = upload_vectors::<F>(device, &compute_rhs(a), &[n]);
    let solution = solver.solve(&b).unwrap();
    assert!(verify_report(&matrix, &b, &solution, 0, Outcome::Converged) <= tolerance);
    assert_eq!(download_f64(&solver.solve(&b).unwrap().x), download_f64(&solution.x));

    let permuted = to_elimination_order(solver.matrix.analysis(), a);
    let expected = count_reference_iterations(&permuted, &compute_rhs(&permuted), tolerance);
    let actual = solution.reports[0].iterations;
    assert!(actual.abs_diff(expected) <= 1 + expected / 5, "{n} rows: expected {expected} iterations, got {actual}");
}

fn assert_iteration_counts<F: Real>(device: &Device, is_fused: bool) {
    let rng = &mut create_rng(16);
    for a in [
        generate_grid([40, 30, 1], false, rng),
        generate_grid([13, 12, 11], true, rng),
        generate_irregular(700, 2000, rng),
    ] {
        assert_iteration_count::<F>(device, &a, is_fused);
    }
}

fn unfused_iteration_count_matches_reference<F: Real>(device: &Device) {
    assert_iteration_counts::<F>(device, false);
}

fn fused_level_iteration_count_matches_reference<F: Real>(device: &Device) {
    assert_iteration_counts::<F>(&disable_sync_free(device), true);
}

/// With rows scaled by 2⁻¹⁴⁰ the factor cannot be rounded to f32, so a GPU uses the unfused iteration too.
fn graded_iteration_count_matches_reference(device: &Device) {
    let rng = &mut create_rng(16);
    for (exponent, fits_f32) in [(-40, true), (-140, false)] {
        let get_scale = |row: usize| 2f64.powi(if row.is_multiple_of(3) { exponent } else { 0 });
        let (a, mut scaled) = (generate_grid([9, 8, 7], true, rng), sprs::TriMat::new((504, 504)));
        a.iter().for_each(|(value, (i, j))| scaled.add_triplet(i, j, value * get_scale(i) * get_scale(j)));
        for device in [device, &disable_sync_free(device)] {
            assert_iteration_count::<f64>(device, &scaled.to_csr(), fits_f32 && !is_cpu(device));
        }
    }
}

fn initial_guess_reduces_iteration_count(device: &Device) {
    let a = to_symmetric::<f32>(&generate_grid([9, 8, 7], true, &mut create_rng(17)));
    let solver = Solver::new(device, &a, &make_options(1e-4, 100)).unwrap();
    let rhs = download_f64(&generate_vectors::<f32>(device, 1, 504));
    let cold = solver.solve(&upload_vectors(device, &rhs, &[504])).unwrap();
    let x = download_f64(&cold.x);
    let perturbed: Vec<_> = x.iter().map(|x| x * 1.001).collect();
    let mut guesses = [&x[..], &perturbed, &rhs, &rhs].concat();
    let b = upload_vectors::<f32>(device, &[rhs.repeat(3), vec![0.0; 504]].concat(), &[4, 504]);
    let guess = upload_vectors(device, &guesses, &[4, 504]);
    let warm = solver.solve_from(&b, &guess).unwrap();
    (0..3).for_each(|system| assert!(verify_report(&a, &b, &warm, system, Outcome::Converged) <= 1e-4));
    assert_eq!(warm.reports[0].iterations, 0);
    assert!((1..cold.reports[0].iterations).contains(&warm.reports[1].iterations), "{:?}", warm.reports);
    assert_eq!((&download_f64(&warm.x)[3 * 504..], &download_f64(&guess)[..504]), (&[0.0; 504][..], &x[..]));
    assert_error_contains(solver.solve_from(&b, &cold.x), "expected a guess of shape [4, 504], got [504]");
    guesses[504 + 9] = f64::NAN;
    assert_error_contains(solver.solve_from(&b, &upload_vectors(device, &guesses, &[4, 504])), "row 9 of guess 1");
}

fn stagnation_at_rounding_level_is_reported<F: Real>(device: &Device) {
    let a = to_symmetric::<F>(&generate_grid([9, 8, 7], true, &mut create_rng(13)));
    let b = upload_vectors::<F>(device, &[1.0; 504], &[504]);
    let solution = solve(&a, &b, &make_options(F::epsilon().into(), 1000)).unwrap();
    verify_report(&a, &b, &solution, 0, Outcome::Stalled);
    let report = solution.reports[0];
    assert!(report.backward_error <= F::epsilon().into() && report.iterations < 250, "{report:?}");
}

fn batch_accepts_one_or_several_factors(device: &Device) {
    let batch = [0, 1].map(|seed| to_symmetric::<f32>(&generate_grid([9, 8, 7], true, &mut create_rng(seed))));
    let analysis = Analysis::new(device, &batch[0], Ordering::Multicolour).unwrap();
    let (values, b) = (analysis.upload(&[&batch[0], &batch[1]]).unwrap(), generate_vectors::<f32>(device, 4, 504));
    let options = CgOptions { tolerance: Some(1e-4), ..CgOptions::default() };
    for factored in [values.clone(), analysis.upload(&[&batch[0]]).unwrap()] {
        let solution =
            conjugate_gradients(&values, &factored.factor(&Ic0Options::default()).unwrap(), &b, None, &options)
                .unwrap();
        (0..4).for_each(|system| {
            assert!(verify_report(&batch[system / 2], &b, &solution, system, Outcome::Converged) <= 1e-4)
        });
    }
    let (first_matrix, both_factors) =
        (analysis.upload(&[&batch[0]]).unwrap(), values.factor(&Ic0Options::default()).unwrap());
    let solution = conjugate_gradients(&first_matrix, &both_factors, &b, None, &options).unwrap();
    assert!(verify_report(&batch[0], &b, &solution, 3, Outcome::Converged) <= 1e-4);
    let other_factor = ic0(device, &batch[0], Ordering::Natural, &Ic0Options::default()).unwrap();
    assert_sparse_error(conjugate_gradients(&values, &other_factor, &b, None, &options), SparseError::AnalysisMismatch);
}

fn solution_is_invariant_under_power_of_two_scaling(device: &Device) {
    let a = generate_grid([9, 8, 7], true, &mut create_rng(14));
    let rhs = download_f64(&generate_vectors::<f32>(device, 1, 504));
    let solve_unscaled = |matrix_exponent: i32, rhs_exponent: i32| {
        let matrix = to_symmetric::<f32>(&a.map(|value| value * 2f64.powi(matrix_exponent)));
        let rhs: Vec<_> = rhs.iter().map(|value| value * 2f64.powi(rhs_exponent)).collect();
        let solution = solve(&matrix, &upload_vectors(device, &rhs, &[504]), &SolverOptions::default()).unwrap();
        download_f64(&solution.x).iter().map(|x| x * 2f64.powi(matrix_exponent - rhs_exponent)).collect::<Vec<_>>()
    };
    let expected = solve_unscaled(0, 0);
    for (matrix_exponent, rhs_exponent) in [(0, 0), (-80, -70), (100, 90), (0, -70), (-40, 60)] {
        assert!(solve_unscaled(matrix_exponent, rhs_exponent) == expected, "2^{matrix_exponent} and 2^{rhs_exponent}");
    }
}

fn unsolvable_system_returns_error(device: &Device) {
    let try_solve = |a: &CsMat<f64>, rhs: &[f64], options: SolverOptions| {
        solve(&to_symmetric::<f32>(a), &upload_vectors(device, rhs, &[rhs.len()]), &options)
    };
    let mut a = generate_grid([9, 8, 7], true, &mut create_rng(15));
    let mut rhs = [1.0; 504];
    let truncated = try_solve(&a, &rhs, make_options(1e-4, 3));
    assert!(matches!(truncated, Err(Error::NotConverged { system: 0, iterations: 3, .. })), "{truncated:?}");
    assert_error_contains(
        try_solve(&a, &rhs, make_options(f64::NAN, 3)),
        "tolerance must be at least 0 and less than 1, got NaN",
    );
    a.diag_iter_mut().flatten().for_each(|a_ii| *a_ii -= 1.0);
    assert!(matches!(try_solve(&a, &rhs, SolverOptions::default()), Err(Error::Indefinite(_))));
    // The right-hand side is the eigenvector of this matrix's only positive eigenvalue.
    let saddle = CsMat::new((2, 2), vec![0, 2, 4], vec![0, 1, 0, 1], vec![1.0, 2.0, 2.0, 1.0]);
    assert_error_contains(try_solve(&saddle, &[1.0; 2], SolverOptions::default()), "a trial solve");
    let singular_laplacian = build_laplacian(504, (1..504).map(|i| (i, i - 1, 1.0)), 0.0);
    let singular = try_solve(&singular_laplacian, &rhs, make_options(1e-4, 300));
    assert!(matches!(singular, Err(Error::Indefinite(_) | Error::NotConverged { .. })), "{singular:?}");
    rhs[17] = f64::INFINITY;
    assert_error_contains(try_solve(&a, &rhs, SolverOptions::default()), "row 17 of right-hand side 0");
}

fn suitesparse_matrices_are_solved(device: &Device, data: PathBuf) {
    let load_matrix = |name: &str| {
        let triplets = dspk_io::mtx::read(&data.join(format!("mtx/{name}.mtx"))).unwrap();
        SymmetricMatrix::from_sprs_triplets(&triplets, Triangle::Both)
    };
    for (name, breakdown) in [("494_bus", None), ("pts5ldd03", None), ("LFAT5", Some(13)), ("bcsstk13", Some(95))] {
        let matrix = load_matrix(name).unwrap();
        assert_eq!(compute_reference_ic0(&matrix.to_sprs(), 0.0).err(), breakdown);
        match ic0(device, &matrix, Ordering::Natural, &Ic0Options::default()) {
            Ok(factor) if breakdown.is_none() => assert_factor_matches(&factor, 0, &matrix.to_sprs(), name),
            Err(Error::Breakdown { row, .. }) => assert_eq!(Some(row), breakdown, "{name}"),
            other => panic!("{name}: {other:?}"),
        }
        let b = upload_vectors::<f64>(device, &vec![1.0; matrix.get_row_count()], &[matrix.get_row_count()]);
        let solution = solve(&matrix, &b, &SolverOptions::default()).unwrap();
        assert!(verify_report(&matrix, &b, &solution, 0, Outcome::Converged) <= 1e-8, "{name}");
    }
    ["west0067", "west0479"].into_iter().for_each(|name| assert_error_contains(load_matrix(name), "has no diagonal"));
    assert_error_contains(load_matrix("bfwa62"), "not symmetric");
}
