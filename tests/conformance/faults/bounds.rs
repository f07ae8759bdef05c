//! Shows that the suite's bounds checks detect an overrun.

use std::os::unix::process::ExitStatusExt;

use cubecl::prelude::*;
use dspk_ops::{Buffer, Device, Runtime};

use super::{build_subprocess, is_subprocess, run_subprocess};
use crate::{BOUNDS_CHECKS_VARIABLE, Suite};

const NAME: &str = "faults::bounds::overrun_hits_guard_page";

pub(super) fn register(suite: &mut Suite) {
    suite.add_if(|device| device.runtime() == Runtime::Cpu, NAME, overrun_hits_guard_page);
}

#[cube(launch_unchecked)]
fn write_entry(output: &mut [u32], index: usize) {
    output[index] = 1;
}

fn overrun_hits_guard_page(device: &Device) {
    const LEN: usize = 1600;
    if is_subprocess() {
        let index = std::env::var("INDEX").unwrap().parse().unwrap();
        let buffer = Buffer::<u32>::empty(device, &[LEN]).unwrap();
        let (cube_count, cube_dim) = (CubeCount::Static(1, 1, 1), CubeDim::new_1d(1));
        // SAFETY: an index past the end is on the guard page, which terminates this subprocess.
        unsafe { write_entry::launch_unchecked(device.client(), cube_count, cube_dim, buffer.as_arg(), index) };
        return assert_eq!(buffer.to_vec().unwrap()[LEN - 1], 1);
    }
    let mut command = build_subprocess(device, NAME);
    command.env(BOUNDS_CHECKS_VARIABLE, "1");
    run_subprocess(command.env("INDEX", (LEN - 1).to_string()));
    assert_eq!(command.env("INDEX", LEN.to_string()).output().unwrap().status.signal(), Some(libc::SIGSEGV));
}
