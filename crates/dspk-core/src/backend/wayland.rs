//! Silences libwayland's "error: XDG_RUNTIME_DIR ..." on a machine without a display.
//!
//! Mesa tries to connect to a compositor each time wgpu lists adapters, and works without one.

use std::{
    env,
    ffi::{c_char, c_void},
    path::Path,
    sync::Once,
};

type LogHandler = extern "C" fn(format: *const c_char, arguments: *mut c_void);

/// Replaces libwayland's log handler if no compositor can be reached. The host program then has no Wayland
/// connection whose messages could be lost, and its environment and stderr stay as they are.
pub(crate) fn silence_connection_errors() {
    extern "C" fn discard_message(_: *const c_char, _: *mut c_void) {}

    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let is_absolute = |name| env::var_os(name).is_some_and(|value| Path::new(&value).is_absolute());
        if is_absolute("XDG_RUNTIME_DIR") || is_absolute("WAYLAND_DISPLAY") || env::var_os("WAYLAND_SOCKET").is_some() {
            return;
        }
        // SAFETY: the function has this signature in libwayland's stable ABI. The library is never closed,
        // so it keeps the handler when Mesa's drivers are unloaded.
        unsafe {
            let library = libc::dlopen(c"libwayland-client.so.0".as_ptr(), libc::RTLD_LAZY);
            if library.is_null() {
                return;
            }
            let symbol = libc::dlsym(library, c"wl_log_set_handler_client".as_ptr());
            if let Some(set_handler) = std::mem::transmute::<*mut c_void, Option<extern "C" fn(LogHandler)>>(symbol) {
                set_handler(discard_message);
            }
        }
    });
}
