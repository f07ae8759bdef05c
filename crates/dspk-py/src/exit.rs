//! Interpreter shutdown. C libraries' exit handlers unload drivers and LLVM, which aborts any thread that uses them.

use pyo3::prelude::*;

use crate::{context::sync_all_devices, process::can_shut_down};

/// Registered with `atexit`.
#[pyfunction]
pub fn prepare_to_exit(py: Python<'_>) {
    if can_shut_down() {
        sync_all_devices(py);
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    register_exit_handler();
}

/// After Python has finalised, exits before the C libraries' handlers if they are not safe to run.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register_exit_handler() {
    use std::{
        ffi::{c_int, c_void},
        ptr::null_mut,
    };

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handle_exit(status: c_int, _: *mut c_void) {
        if !can_shut_down() {
            // SAFETY: a null stream flushes all streams, and the process is already exiting.
            unsafe {
                libc::fflush(null_mut());
                libc::_exit(status)
            }
        }
    }
    // SAFETY: the handler ignores its argument. It is registered last, so it runs first.
    unsafe { on_exit(handle_exit, null_mut()) };
}
