//! Process-wide state: the GIL, signals, forks and the count of running calls.

use std::{
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use dspk_ops::{Error, Result};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::error::catch_panic;

/// The maximum latency of Ctrl-C while a call waits.
pub const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

static IS_FORKED: AtomicBool = AtomicBool::new(false);
static RUNNING_CALL_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Locks `mutex`, ignoring poison.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the process was forked from one that had opened a device, whose threads it then lacks.
#[pyfunction]
pub fn is_forked_process() -> bool {
    IS_FORKED.load(SeqCst)
}

/// Whether no call is using a device, and the devices' threads exist.
pub fn can_shut_down() -> bool {
    RUNNING_CALL_COUNT.load(SeqCst) == 0 && !is_forked_process()
}

/// Counts a call that may use a device as running, until it is dropped.
pub struct CallGuard(());

impl CallGuard {
    pub fn new() -> PyResult<Self> {
        if is_forked_process() {
            return Err(PyRuntimeError::new_err(
                "dspk cannot run in a process forked from one that has used it: start workers with the \
                 'spawn' or 'forkserver' method, or use threads",
            ));
        }
        static FORK_HANDLER: Once = Once::new();
        FORK_HANDLER.call_once(register_fork_handler);
        RUNNING_CALL_COUNT.fetch_add(1, SeqCst);
        Ok(Self(()))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        RUNNING_CALL_COUNT.fetch_sub(1, SeqCst);
    }
}

fn register_fork_handler() {
    #[cfg(unix)]
    {
        extern "C" fn mark_forked() {
            IS_FORKED.store(true, SeqCst);
        }
        // SAFETY: the handler only stores to an atomic, and Python never unloads an extension.
        unsafe { libc::pthread_atfork(None, None, Some(mark_forked)) };
    }
}

/// Releases the GIL and runs `function`, which may use threads or devices.
pub fn run_without_gil<T: Send>(py: Python<'_>, function: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let _guard = CallGuard::new()?;
    py.detach(|| catch_panic(function))
}

/// Fails with the exception of a signal handler, such as `KeyboardInterrupt`.
pub fn check_signals() -> Result<()> {
    let result = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
    result.map_err(|exception| Error::Io(std::io::Error::other(exception)))
}

/// Cancels the dspk calls of a Python function that runs on another thread.
#[pyclass(frozen, module = "dspk._dspk")]
pub struct CancellationToken(dspk_ops::CancellationToken);

#[pymethods]
impl CancellationToken {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn run<'py>(&self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.run(|| function.call0())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

/// Owns a device resource. A forked process leaks it, since dropping it could wait for a missing thread.
pub struct ForkSafe<T>(Option<T>);

impl<T> ForkSafe<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> std::ops::Deref for ForkSafe<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> Drop for ForkSafe<T> {
    fn drop(&mut self) {
        if is_forked_process() {
            std::mem::forget(self.0.take());
        }
    }
}
