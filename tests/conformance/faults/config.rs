//! dspk uses the CubeCL configuration of the program that embeds it.

use std::{env, fs, process, thread};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl_environment::stream::StreamId;
use dspk_ops::Device;

use super::{build_subprocess, is_subprocess, operations, run_subprocess};
use crate::{Suite, add_tests};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(suite, stream_policy_is_unchanged, config_file_is_applied);
}

/// By CubeCL's default policy, each thread has its own stream.
fn stream_policy_is_unchanged(_: &Device) {
    assert_ne!(thread::spawn(StreamId::current).join().unwrap(), StreamId::current());
}

fn config_file_is_applied(device: &Device) {
    if is_subprocess() {
        assert_eq!(CubeClRuntimeConfig::get().streaming.max_streams, 2);
        assert!(device.has_bounds_checks());
        for (name, operation) in operations::create_signal_operations(device) {
            assert!(operation().unwrap().iter().any(|value| value.is_normal()), "{name}");
        }
        return;
    }
    // CubeCL also searches the parents of the working directory.
    let root = env::temp_dir().join(format!("dspk-config-test-{}-{}", process::id(), device.runtime()));
    let working_directory = root.join("nested");
    fs::create_dir_all(&working_directory).unwrap();
    let config = "[streaming]\nmax_streams = 2\n[compilation]\ncheck_mode = \"enforce\"\n";
    fs::write(root.join("cubecl.toml"), config).unwrap();
    run_subprocess(build_subprocess(device, "faults::config::config_file_is_applied").current_dir(working_directory));
    fs::remove_dir_all(root).unwrap();
}
