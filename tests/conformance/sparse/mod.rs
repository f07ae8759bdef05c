mod csr;
mod ic0;
mod pcg;
mod trsv;

use dspk_ops::{
    Buffer, Capabilities, Device, Error, Real, SparseError,
    sparse::{Analysis, Factor, Ordering, Schedule, SymmetricMatrix, Triangle},
};
use dspk_tests::{
    matrices::{create_rng, generate_gaussian},
    sparse::{
        compute_factor_errors, compute_max_abs, generate_arrow, generate_banded, generate_grid, generate_irregular,
        permute_symmetric,
    },
};
use sprs::CsMat;

use crate::{
    Suite,
    capabilities::{has_full_planes, is_cpu, supports_long_loops},
};

pub(crate) fn register(suite: &mut Suite) {
    csr::register(suite);
    ic0::register(suite);
    trsv::register(suite);
    pcg::register(suite);
}

fn supports_sync_free<F>(device: &Device) -> bool {
    match *device.capabilities() {
        Capabilities { has_grid_sync: true, atomic_float_bytes, .. } => size_of::<F>() <= atomic_float_bytes,
        Capabilities { has_float64, .. } => size_of::<F>() == 4 && has_full_planes(device) && has_float64,
    }
}

/// `device` without the capabilities that sync-free kernels need.
fn disable_sync_free(device: &Device) -> Device {
    device.restrict_capabilities(Capabilities { has_grid_sync: false, plane_size: 16, ..*device.capabilities() })
}

/// Adds `test` once per schedule, for patterns with many narrow levels. On a GPU, `Levels` disables sync-free kernels.
fn add_schedule_tests<F>(suite: &mut Suite, name: &str, test: fn(&Device, Schedule)) {
    let name = format!("sparse::{name}::{}", std::any::type_name::<F>());
    let has_type = |device: &Device| size_of::<F>() == 4 || device.capabilities().has_float64;
    let run_sync_free = move |device: &Device| test(device, Schedule::Relay);
    let run_levels = move |device: &Device| test(&disable_sync_free(device), Schedule::Levels);
    let run_in_order = move |device: &Device| test(device, Schedule::InOrder);
    suite.add_if(
        |device| has_type(device) && supports_sync_free::<F>(device),
        &format!("{name}::sync_free"),
        run_sync_free,
    );
    suite.add_if(|device| has_type(device) && !is_cpu(device), &format!("{name}::levels_gpu"), run_levels);
    suite.add_if(|device| has_type(device) && is_cpu(device), &format!("{name}::in_order"), run_in_order);
}

/// [`add_schedule_tests`], and `Levels` on the unrestricted device, which a GPU selects for patterns with few levels
/// and a CPU with several cores for few wide levels. `test` takes its cases from [`select_cases`].
fn add_pattern_tests<F>(suite: &mut Suite, name: &str, test: fn(&Device, Schedule)) {
    add_schedule_tests::<F>(suite, name, test);
    let is_supported = |device: &Device| {
        let has_levels = has_full_planes(device) || device.capabilities().cpu_core_count.is_some_and(|count| count > 1);
        has_levels && (size_of::<F>() == 4 || device.capabilities().has_float64)
    };
    let name = format!("sparse::{name}::{}::levels_unrestricted", std::any::type_name::<F>());
    suite.add_if(is_supported, &name, move |device| test(device, Schedule::Levels));
}

fn to_symmetric<F: Real>(a: &CsMat<f64>) -> SymmetricMatrix<F> {
    SymmetricMatrix::from_sprs(a.view(), Triangle::Both).unwrap().cast().unwrap()
}

fn to_f64<F: Real>(a: &CsMat<F>) -> CsMat<f64> {
    a.map(|&value| value.into())
}

fn download_f64<F: Real>(buffer: &Buffer<F>) -> Vec<f64> {
    buffer.to_vec().unwrap().into_iter().map(Into::into).collect()
}

fn upload_vectors<F: Real>(device: &Device, values: &[f64], shape: &[usize]) -> Buffer<F> {
    Buffer::from_vec(device, values.iter().copied().map(F::from_f64).collect(), shape).unwrap()
}

fn generate_vectors<F: Real>(device: &Device, vector_count: usize, n: usize) -> Buffer<F> {
    let values = generate_gaussian(vector_count * n, 1, &mut create_rng(9));
    upload_vectors(device, values.col_as_slice(0), &[vector_count, n])
}

struct PatternCase<F> {
    name: &'static str,
    matrix: SymmetricMatrix<F>,
    analysis: Analysis,
    system_count: usize,
}

/// The cases for which `device` selects `schedule`, among patterns with short and long rows in wide and narrow levels.
/// Each ordering comes with a system count. Every case runs in the test of the schedule that it selects.
fn select_cases<F: Real>(
    device: &Device, schedule: Schedule, orderings: [(Ordering, usize); 2],
) -> Vec<PatternCase<F>> {
    let rng = &mut create_rng(1);
    let patterns = [
        ("5-point", generate_grid([150, 130, 1], false, rng)),
        ("27-point", generate_grid([9, 8, 7], true, rng)),
        ("chain", generate_banded(500, 1, rng)),
        ("band", generate_banded(90, 40, rng)),
        ("irregular", generate_irregular(700, 4000, rng)),
        ("first row dense", generate_arrow(900, 0, rng)),
        ("middle row dense", generate_arrow(900, 450, rng)),
    ];
    let mut cases = Vec::new();
    for (name, a) in patterns {
        for (ordering, system_count) in orderings {
            let matrix = to_symmetric::<F>(&a);
            let analysis = Analysis::new(device, &matrix, ordering).unwrap();
            cases.push(PatternCase { name, matrix, analysis, system_count });
        }
    }
    cases.retain(|case| case.analysis.schedule::<F>(case.system_count) == schedule);
    assert!(!cases.is_empty(), "no pattern selects {schedule:?}");
    cases
}

fn to_elimination_order(analysis: &Analysis, a: &CsMat<f64>) -> CsMat<f64> {
    analysis.permutation().map_or_else(|| a.clone(), |permutation| permute_symmetric(a, permutation))
}

/// Asserts that L is lower triangular on the pattern of `a`, and that L Lᵀ equals `a` there.
#[track_caller]
fn assert_factor_matches<F: Real>(factor: &Factor<F>, index: usize, a: &CsMat<f64>, name: &str) {
    let (a, l) = (to_elimination_order(factor.analysis(), a), to_f64(&factor.lower(index).unwrap()));
    let errors = compute_factor_errors(&a, &l);
    assert!(l.iter().map(|entry| entry.1).eq(errors.iter().map(|error| error.0)), "{name}: the pattern differs");
    let error = compute_max_abs(errors.iter().map(|error| error.1)) / F::epsilon().into();
    assert!(error <= 100.0, "{name}: the error is {error} ε");
}

#[track_caller]
fn assert_sparse_error<T: std::fmt::Debug>(result: dspk_ops::Result<T>, expected: SparseError) {
    match result {
        Err(Error::Sparse(actual)) => assert_eq!(actual, expected),
        other => panic!("expected {expected:?}, got {other:?}"),
    }
}
