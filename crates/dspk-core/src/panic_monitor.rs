//! Detection of the failures that CubeCL does not report.
//!
//! Launches and uploads run on CubeCL's device thread, which catches a panic and continues. The task is then lost,
//! and a read returns the previous contents of its buffers. Only a panic hook observes this.

use std::{
    any::Any,
    cell::OnceCell,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use cubecl::{prelude::Client, server::ServerError};
use cubecl_environment::stream::StreamId;

use crate::{Error, Result};

/// The device thread runs each task under its sender's stream ID. This ID marks an allocation.
pub(crate) const ALLOCATION_MARKER: StreamId = StreamId { value: u64::MAX };

/// The CPU runtime's panic message when a kernel's output could not be allocated.
const UNALLOCATED_OUTPUT_MESSAGE: &str = "Memory location was never initialized";

/// The number of devices that are starting. Several runtimes can share a device thread.
static STARTING_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THREAD_MONITOR: OnceCell<PanicMonitor> = const { OnceCell::new() };
}

/// Records the first panic that lost a task of a device. No later result is reliable.
#[derive(Clone, Default)]
pub(crate) struct PanicMonitor(Arc<OnceLock<String>>);

impl PanicMonitor {
    pub fn from_client(client: &Client) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(install_hook);
        let get_monitor = || THREAD_MONITOR.with(|monitor| monitor.get_or_init(Self::default).clone());
        client.exclusive(get_monitor).unwrap_or_default()
    }

    /// The result of a `call` that blocks on the device thread, unless an earlier task was lost.
    pub fn run_call<T>(&self, call: impl FnOnce() -> Result<T, ServerError>) -> Result<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(call));
        if let Some(message) = self.0.get() {
            return Err(Error::Device(format!("{message}. It cannot be used again in this process")));
        }
        Ok(result.map_err(|payload| Error::Device(get_panic_message(&*payload)))??)
    }
}

/// Runs `start`, whose panic on a broken driver must not mark the other devices as failed.
pub(crate) fn catch_startup_panic<T>(start: impl FnOnce() -> T) -> Result<T, String> {
    STARTING_COUNT.fetch_add(1, SeqCst);
    let result = panic::catch_unwind(AssertUnwindSafe(start));
    STARTING_COUNT.fetch_sub(1, SeqCst);
    result.map_err(|payload| get_panic_message(&*payload))
}

fn install_hook() {
    let previous_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let monitor = THREAD_MONITOR.try_with(|monitor| monitor.get().cloned()).ok().flatten();
        let Some(monitor) = monitor.filter(|_| STARTING_COUNT.load(SeqCst) == 0) else { return previous_hook(panic) };
        let message = get_panic_message(panic.payload());
        // After a failed allocation, CubeCL itself marks every affected buffer.
        if StreamId::current() != ALLOCATION_MARKER && !message.contains(UNALLOCATED_OUTPUT_MESSAGE) {
            monitor.0.get_or_init(|| message);
            previous_hook(panic);
        }
    }));
}

fn get_panic_message(payload: &(dyn Any + Send)) -> String {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    message.unwrap_or("a panic without a message").split_whitespace().collect::<Vec<_>>().join(" ")
}
