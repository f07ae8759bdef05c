//! Every test here runs once on each runtime in `DSPK_TEST_RUNTIMES`.
//!
//! The default is `cpu,wgpu`, as far as they are compiled in, and any other runtime that has a
//! device. A listed runtime that is missing fails all its tests. With
//! `DSPK_TEST_BOUNDS_CHECKS` set, every device has bounds checks.

mod capabilities;
mod common_mode;
mod covariance;
mod dense;
mod device;
mod eigen;
mod events;
mod faults;
mod invalid;
mod local_zca;
mod noise_fit;
mod pipeline;
mod recordings;
mod schur;
mod signal;
mod sparse;
mod whiten;
mod whiten_robustness;

use std::{path::PathBuf, sync::Arc};

use dspk_ops::{Device, Runtime};
use libtest_mimic::{Arguments, Trial};

const BOUNDS_CHECKS_VARIABLE: &str = "DSPK_TEST_BOUNDS_CHECKS";

/// Collects the tests of one runtime.
struct Suite {
    runtime: Runtime,
    device: Result<Device, String>,
    trials: Vec<Trial>,
}

impl Suite {
    fn add(&mut self, name: &str, test: impl Fn(&Device) + Send + Sync + 'static) {
        self.add_unless(false, name, Arc::new(test));
    }

    /// Adds a test that shows as ignored on a device for which `is_supported` is false.
    fn add_if(
        &mut self, is_supported: impl Fn(&Device) -> bool, name: &str, test: impl Fn(&Device) + Send + Sync + 'static,
    ) {
        self.add_unless(self.device.as_ref().is_ok_and(|device| !is_supported(device)), name, Arc::new(test));
    }

    /// Adds a test of the public data, which shows as ignored without `DSPK_TEST_DATA`.
    fn add_with_data(&mut self, name: &str, test: fn(&Device, PathBuf)) {
        let data = std::env::var_os("DSPK_TEST_DATA").map(PathBuf::from);
        let ignored = data.is_none() || self.lacks_f64();
        self.add_unless(ignored, name, Arc::new(move |device| test(device, data.clone().unwrap())));
    }

    fn lacks_f64(&self) -> bool {
        self.device.as_ref().is_ok_and(|device| !device.capabilities().has_float64)
    }

    fn add_unless(&mut self, ignored: bool, name: &str, test: Arc<dyn Fn(&Device) + Send + Sync>) {
        let device = self.device.clone();
        let run = move || {
            test(&device?);
            Ok(())
        };
        self.trials.push(Trial::test(format!("{}::{name}", self.runtime), run).with_ignored_flag(ignored));
    }
}

/// Adds tests under their module's name and their own. With `if predicate;` before the list, they show as
/// ignored on a device for which `predicate` is false.
#[macro_export]
macro_rules! add_tests {
    ($suite:expr, if $is_supported:expr; $($test:ident),+ $(,)?) => {$(
        $suite.add_if($is_supported, &$crate::format_test_name(module_path!(), stringify!($test)), $test);
    )+};
    ($suite:expr, $($test:ident),+ $(,)?) => { $crate::add_tests!($suite, if |_| true; $($test),+) };
}

/// [`add_tests`] for tests that are generic over the float type, in f32 and f64.
#[macro_export]
macro_rules! add_float_tests {
    ($suite:expr, if $is_supported:expr; $($test:ident),+ $(,)?) => {$(
        let name = $crate::format_test_name(module_path!(), stringify!($test));
        let is_supported: fn(&dspk_ops::Device) -> bool = $is_supported;
        $suite.add_if(is_supported, &format!("{name}::f32"), $test::<f32>);
        $suite.add_if(|device| device.capabilities().has_float64 && is_supported(device), &format!("{name}::f64"), $test::<f64>);
    )+};
    ($suite:expr, $($test:ident),+ $(,)?) => { $crate::add_float_tests!($suite, if |_| true; $($test),+) };
}

fn format_test_name(module: &str, test: &str) -> String {
    format!("{}::{test}", module.trim_start_matches("conformance::"))
}

/// Asserts that `result` is an error whose message contains `expected`.
#[track_caller]
fn assert_error_contains<T>(result: dspk_ops::Result<T>, expected: &str) {
    match result {
        Ok(_) => panic!("expected an error about {expected:?}"),
        Err(error) => assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}"),
    }
}

fn select_runtimes() -> Vec<Runtime> {
    match std::env::var("DSPK_TEST_RUNTIMES") {
        Ok(names) => names.split(',').map(|name| name.parse().unwrap()).collect(),
        Err(_) => Runtime::ALL
            .into_iter()
            .filter(|&runtime| match runtime {
                Runtime::Cpu | Runtime::Wgpu => runtime.is_compiled(),
                Runtime::Cuda | Runtime::Hip => Device::open(runtime).is_ok(),
            })
            .collect(),
    }
}

fn main() {
    let has_bounds_checks = std::env::var_os(BOUNDS_CHECKS_VARIABLE).is_some();
    if has_bounds_checks {
        faults::enable_guard_pages();
    }
    let mut trials = Vec::new();
    for runtime in select_runtimes() {
        let device = Device::open(runtime).map_err(|error| error.to_string());
        let device = device.map(|device| if has_bounds_checks { device.with_bounds_checks() } else { device });
        let mut suite = Suite { runtime, device, trials: Vec::new() };
        let modules = [
            device::register,
            eigen::register,
            dense::register,
            local_zca::register,
            covariance::register,
            common_mode::register,
            signal::register,
            whiten::register,
            whiten_robustness::register,
            invalid::register,
            noise_fit::register,
            faults::register,
            schur::register,
            sparse::register,
            pipeline::register,
            recordings::register,
            events::register,
        ];
        modules.iter().for_each(|register| register(&mut suite));
        trials.append(&mut suite.trials);
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
