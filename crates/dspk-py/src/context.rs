//! The per-device state that Python's threads share.
//!
//! Calls release the GIL and are serialised on one stream of each device. So only one workspace is allocated at a
//! time, and a waiting call can be interrupted.

use std::sync::{Condvar, Mutex, PoisonError};

use dspk_ops::{Device, Result};
use pyo3::prelude::*;

use crate::process::{SIGNAL_POLL_INTERVAL, check_signals, lock_mutex, run_without_gil};

/// Side streams that a pipeline's workers do not use.
const CALL_STREAM: usize = 7;
const RECORDING_STREAM: usize = 6;

static CONTEXTS: Mutex<Vec<&'static DeviceContext>> = Mutex::new(Vec::new());

/// An open device. It lives as long as the process.
pub struct DeviceContext {
    pub device: Device,
    #[cfg(feature = "cuda")]
    pub cuda_interop: std::sync::OnceLock<crate::cuda::CudaInterop>,
    /// The number of calls that own or wait for the stream lock, and whether one owns it.
    lock_state: Mutex<(usize, bool)>,
    lock_released: Condvar,
}

/// A call that owns or waits for the stream lock.
struct StreamLockGuard<'a> {
    context: &'a DeviceContext,
    has_lock: bool,
}

impl Drop for StreamLockGuard<'_> {
    fn drop(&mut self) {
        let (call_count, is_locked) = &mut *lock_mutex(&self.context.lock_state);
        *call_count -= 1;
        *is_locked &= !self.has_lock;
        // A notification costs a system call even without a waiter.
        if *call_count > 0 {
            self.context.lock_released.notify_one();
        }
    }
}

impl DeviceContext {
    pub fn from_device(device: &Device) -> &'static Self {
        let (mut contexts, id) = (lock_mutex(&CONTEXTS), device.client().service_id());
        if let Some(context) = contexts.iter().find(|context| context.device.client().service_id() == id) {
            return context;
        }
        let context: &'static Self = Box::leak(Box::new(Self {
            device: device.clone(),
            #[cfg(feature = "cuda")]
            cuda_interop: Default::default(),
            lock_state: Mutex::default(),
            lock_released: Condvar::new(),
        }));
        contexts.push(context);
        context
    }

    /// The device's runtime must be CUDA.
    #[cfg(feature = "cuda")]
    pub fn get_cuda_interop(&self) -> Result<&crate::cuda::CudaInterop> {
        if let Some(interop) = self.cuda_interop.get() {
            return Ok(interop);
        }
        let interop = crate::cuda::CudaInterop::new(&self.device)?;
        Ok(self.cuda_interop.get_or_init(|| interop))
    }

    fn acquire_stream_lock(&self) -> Result<StreamLockGuard<'_>> {
        lock_mutex(&self.lock_state).0 += 1;
        let mut guard = StreamLockGuard { context: self, has_lock: false };
        loop {
            let state = lock_mutex(&self.lock_state);
            let result = self.lock_released.wait_timeout_while(state, SIGNAL_POLL_INTERVAL, |state| state.1);
            guard.has_lock = !std::mem::replace(&mut result.unwrap_or_else(PoisonError::into_inner).0.1, true);
            if guard.has_lock {
                return Ok(guard);
            }
            check_signals()?;
        }
    }

    /// Runs `function` under the stream lock, without the GIL. It must not call Python.
    pub fn run<T: Send>(&self, py: Python<'_>, function: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
        run_without_gil(py, || {
            let _guard = self.acquire_stream_lock()?;
            Device::on_side_stream(CALL_STREAM, function)
        })
    }

    /// Waits until the current stream is idle.
    pub fn sync_stream(&self) -> Result<()> {
        Ok(cubecl::future::block_on(self.device.client().sync())?)
    }
}

/// Runs `function` without the stream lock, because reading a recording may call Python, and so dspk.
pub fn run_on_recording_stream<T>(function: impl FnOnce() -> T) -> T {
    Device::on_side_stream(RECORDING_STREAM, function)
}

pub fn sync_all_devices(py: Python<'_>) {
    let contexts = lock_mutex(&CONTEXTS).clone();
    for context in contexts {
        // A failed device has no queued work either.
        let _ = context.run(py, || context.sync_stream());
    }
}
