//! Threads, memory exhaustion and leaks, lost tasks, bounds checks, CubeCL's configuration and the kernel cache.

mod bounds;
mod cache;
mod config;
mod heap;
mod memory;
mod operations;
mod threads;

use std::{env, process::Command, sync::Arc};

use dspk_ops::{Device, EigenOptions, Runtime, symmetric_eigen_batched};
pub(crate) use heap::enable_guard_pages;

use crate::{BOUNDS_CHECKS_VARIABLE, Suite, assert_error_contains};

const SUBPROCESS_VARIABLE: &str = "DSPK_TEST_SUBPROCESS";

pub(crate) fn register(suite: &mut Suite) {
    threads::register(suite);
    memory::register(suite);
    bounds::register(suite);
    config::register(suite);
    if suite.runtime == Runtime::Cpu {
        cache::register(suite);
    }
    suite.add_isolated_test(false, "faults::reads_fail_after_lost_task", reads_fail_after_lost_task);
}

impl Suite {
    /// Adds a test that runs in a subprocess.
    fn add_isolated_test(&mut self, ignored: bool, name: &'static str, test: fn(&Device)) {
        let run = move |device: &Device| match is_subprocess() {
            true => test(device),
            false => drop(run_subprocess(&mut build_subprocess(device, name))),
        };
        self.add_unless(ignored, name, Arc::new(run));
    }
}

fn is_subprocess() -> bool {
    env::var_os(SUBPROCESS_VARIABLE).is_some()
}

/// A command that runs only the test `name`, on a device without bounds checks.
fn build_subprocess(device: &Device, name: &str) -> Command {
    let runtime = device.runtime().name();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&format!("{runtime}::{name}"), "--exact", "--include-ignored"]);
    command.env(SUBPROCESS_VARIABLE, "1").env("DSPK_TEST_RUNTIMES", runtime).env_remove(BOUNDS_CHECKS_VARIABLE);
    command
}

/// Asserts that the test of `command` passes, and returns its stdout and stderr.
fn run_subprocess(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}\n{text}", output.status);
    text
}

fn reads_fail_after_lost_task(device: &Device) {
    let matrix = device.upload(&[2f32], &[1, 1]).unwrap();
    device.client().exclusive(|| panic!("compilation failed")).unwrap_err();
    assert_error_contains(matrix.to_vec(), "compilation failed");
    assert_error_contains(matrix.wait(), "compilation failed");
    assert_error_contains(symmetric_eigen_batched(&matrix, &EigenOptions::default()), "compilation failed");
}
