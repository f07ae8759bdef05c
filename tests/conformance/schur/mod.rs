//! The real Schur form, and what is computed from it.

/// Adds the generic `test(device, n)` for each float type and matrix order. Orders over 49 show as ignored
/// except on a hardware GPU.
macro_rules! add_order_tests {
    ($suite:expr, $test:ident, [$($float:ident),+], $orders:expr) => {$(
        for n in $orders {
            let name = format!("{}::{}::n{n}", crate::format_test_name(module_path!(), stringify!($test)), stringify!($float));
            let is_supported = |device: &dspk_ops::Device| {
                (size_of::<$float>() == 4 || device.capabilities().has_float64) && (n <= 49 || super::is_hardware_gpu(device))
            };
            $suite.add_if(is_supported, &name, move |device| $test::<$float>(device, n));
        }
    )+};
}

mod balancing;
mod failures;
mod form;
mod spectrum;

use dspk_ops::{
    Device, Real,
    schur::{Schur, Tier},
};
use dspk_tests::{
    error_metrics::{download_matrices, round_matrix},
    matrices::{create_rng, generate_gaussian},
    schur::{SchurErrors, download_complex, extract_eigenvalues, generate_hard_matrices},
};
use faer::Mat;

use crate::capabilities::{is_gpu, supports_long_loops};

pub(crate) fn register(suite: &mut crate::Suite) {
    form::register(suite);
    spectrum::register(suite);
    balancing::register(suite);
    failures::register(suite);
}

/// Matrices, with names for failure messages.
struct TestMatrices {
    names: Vec<String>,
    matrices: Vec<Mat<f64>>,
}

impl TestMatrices {
    fn from_named<F: Real>(named: impl IntoIterator<Item = (impl ToString, Mat<f64>)>) -> Self {
        let describe = |(name, a): (_, Mat<f64>)| {
            (format!("{}, n = {}", ToString::to_string(&name), a.nrows()), round_matrix::<F>(&a))
        };
        let (names, matrices) = named.into_iter().map(describe).unzip();
        Self { names, matrices }
    }

    fn generate_hard<F: Real>(n: usize) -> Self {
        Self::from_named::<F>(generate_hard_matrices(
            n,
            F::epsilon().into(),
            F::max_value().into(),
            &mut create_rng(n as u64),
        ))
    }

    fn generate_random<F: Real>(batch_size: usize, n: usize) -> Self {
        let mut rng = create_rng(n as u64);
        Self::from_named::<F>(
            (0..batch_size).map(|index| (format!("random {index}"), generate_gaussian(n, n, &mut rng))),
        )
    }

    /// Asserts that `schur` is an accurate decomposition in standard form, with matching eigenvalues.
    fn assert_decomposed<F: Real>(&self, schur: &Schur<F>) {
        let (ts, zs, values) =
            (download_matrices(&schur.t), download_matrices(&schur.z), download_complex(&schur.eigenvalues));
        for (index, (name, a)) in self.names.iter().zip(&self.matrices).enumerate() {
            let errors = SchurErrors::from_factors::<F>(a, &ts[index], &zs[index]);
            assert!(errors.are_acceptable(), "{name}: {errors:?}, {:?}", schur.statuses()[index]);
            let on_diagonal = extract_eigenvalues(&ts[index]).unwrap_or_else(|violation| panic!("{name}: {violation}"));
            // T's entries may have underflowed after the eigenvalues were read from it.
            let underflow = (F::min_positive_value().into()).sqrt() * a.norm_max().sqrt();
            for (expected, actual) in on_diagonal.iter().zip(&values[index * a.nrows()..]) {
                let tolerance = 4.0 * F::epsilon().into() * expected.im.abs() + underflow;
                let is_equal = actual.re == expected.re && (actual.im - expected.im).abs() <= tolerance;
                assert!(is_equal, "{name}: {actual} is not {expected}");
            }
        }
    }
}

fn is_hardware_gpu(device: &Device) -> bool {
    is_gpu(device) && supports_long_loops(device)
}

/// The orders for tests of the entire range of sizes, and for one size in each tier of each device.
const ALL_ORDERS: [usize; 9] = [2, 3, 4, 7, 16, 31, 49, 64, 243];
const TIER_ORDERS: [usize; 3] = [7, 49, 243];

/// The tier for a small batch. From 65 to 232 rows it depends on a hardware GPU's shared memory, and is not covered.
fn get_expected_tier(device: &Device, n: usize) -> Tier {
    let max_shared_order = if supports_long_loops(device) { 64 } else { 16 };
    match is_gpu(device) {
        false => Tier::Lanes,
        true if n <= max_shared_order => Tier::Shared,
        true => Tier::Global,
    }
}
