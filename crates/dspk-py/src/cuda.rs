//! Memory sharing with other CUDA libraries. All use the GPU's primary context.

use std::{any::Any, ffi::c_void, mem::take, ptr::null_mut, sync::Mutex};

use cubecl::{cuda::CudaRuntime, server::Handle};
use cudarc::driver::{DriverError, result, sys};
use dspk_ops::{Device, Error, Result};

use crate::process::{is_forked_process, lock_mutex};

type Server = <CudaRuntime as cubecl_runtime::runtime::Runtime>::Server;

/// Released memory is reclaimed in batches of this size, since that stalls every stream. No measurement is recorded.
const MIN_RECLAIM_BYTES: usize = 16 << 20;

/// A smaller export counts as this size, which bounds the length of the list of released allocations.
const MIN_EXPORT_BYTES: usize = 64 << 10;

/// The time of a larger copy hides the synchronisation for a new allocation. No measurement is recorded.
const MAX_RECYCLED_BYTES: u64 = 128 << 20;

fn to_device_error(error: DriverError) -> Error {
    Error::Device(error.to_string())
}

/// Pins an allocation's address, and prevents its reuse by the pool.
pub struct DevicePointerGuard {
    pub handle: Handle,
    address: u64,
    _pin: Box<dyn Any + Send>,
}

impl DevicePointerGuard {
    fn new(device: &Device, handle: Handle) -> Result<Self> {
        let resource = device.client().get_resource::<Server>(handle.clone())?;
        Ok(Self { handle, address: resource.resource().ptr, _pin: Box::new(resource) })
    }

    /// The pool orders the reuse of memory only on CubeCL's stream, which is not exposed, so this waits for it.
    fn allocate_synchronised(device: &Device, len: usize) -> Result<Self> {
        let words = dspk_ops::Buffer::<u32>::empty(device, &[len.div_ceil(size_of::<u32>())])?;
        let guard = Self::new(device, words.handle().clone())?;
        words.wait().map(|()| guard)
    }

    fn can_store(&self, device: &Device, len: usize) -> bool {
        let capacity = self.handle.size_in_used() as usize;
        self.handle.stream == device.get_stream_id() && (len..=2 * len.max(MIN_EXPORT_BYTES)).contains(&capacity)
    }
}

/// The state of a GPU besides CubeCL's client.
pub struct CudaInterop {
    context: sys::CUcontext,
    /// For copies, if the producer does not name its stream.
    stream: sys::CUstream,
    released_exports: Mutex<Vec<(usize, DevicePointerGuard)>>,
    /// The copy of an earlier input, which no kernel uses any more.
    cached_copy: Mutex<Option<DevicePointerGuard>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaInterop {}
// SAFETY: the driver's handles may be used concurrently.
unsafe impl Sync for CudaInterop {}

pub fn get_ordinal(device: &Device) -> i32 {
    device.client().service_id().device.index_id.into()
}

impl CudaInterop {
    pub fn new(device: &Device) -> Result<Self> {
        let gpu = result::device::get(get_ordinal(device)).map_err(to_device_error)?;
        // SAFETY: the driver has just returned this device. The context is never released.
        let context = unsafe { result::primary_ctx::retain(gpu) }.map_err(to_device_error)?;
        let mut interop =
            Self { context, stream: null_mut(), released_exports: Mutex::default(), cached_copy: Mutex::default() };
        interop.stream = interop.run_in_context(|| result::stream::create(result::stream::StreamKind::NonBlocking))?;
        Ok(interop)
    }

    pub fn get_stream(&self) -> *mut c_void {
        self.stream.cast()
    }

    /// The thread's current context is also torch's and CuPy's current device, so it is restored.
    fn run_in_context<T>(&self, function: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.context) }.result().map_err(to_device_error)?;
        let output = function();
        // SAFETY: this pops the context that was pushed above.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) }.result().and(output).map_err(to_device_error)
    }

    /// Copies `len` bytes at `source` into new memory of `device`, after the work on `stream`.
    ///
    /// # Safety
    ///
    /// `source` and `stream` must belong to this GPU, and stay valid until this returns.
    pub unsafe fn copy_from_pointer(
        &self, device: &Device, source: u64, len: usize, stream: *mut c_void,
    ) -> Result<DevicePointerGuard> {
        self.reclaim_exports(MIN_RECLAIM_BYTES)?;
        let cached_copy = lock_mutex(&self.cached_copy).take_if(|copy| copy.can_store(device, len));
        let copy = cached_copy.map_or_else(|| DevicePointerGuard::allocate_synchronised(device, len), Ok)?;
        if len > 0 {
            // SAFETY: the copy has `len` bytes, and the caller guarantees `source` and `stream`.
            self.run_in_context(|| unsafe {
                result::memcpy_dtod_async(copy.address, source, len, stream.cast())?;
                result::stream::synchronize(stream.cast())
            })?;
        }
        Ok(copy)
    }

    /// Caches `copy` for the next input, unless its handle is shared. All work on it must be complete.
    pub fn recycle_copy(&self, copy: DevicePointerGuard) {
        *lock_mutex(&self.cached_copy) =
            Some(copy).filter(|copy| copy.handle.can_mut() && copy.handle.size() <= MAX_RECYCLED_BYTES);
    }

    /// Exports the `len` bytes of `handle`.
    pub fn export_memory(&'static self, device: &Device, handle: Handle, len: usize) -> Result<ExportedAllocation> {
        let memory = DevicePointerGuard::new(device, handle)?;
        Ok(ExportedAllocation { interop: self, address: memory.address, len, memory: Some(memory) })
    }

    /// Returns the cached copy and all released exports to the pool.
    pub fn release_memory(&self) -> Result<()> {
        lock_mutex(&self.cached_copy).take();
        self.reclaim_exports(0)
    }

    /// Returns released exports to the pool, if they total at least `min_bytes`.
    ///
    /// A consumer releases memory when its last tensor is dropped, while kernels that read it may still be queued
    /// on any of its streams. So this synchronises the context.
    fn reclaim_exports(&self, min_bytes: usize) -> Result<()> {
        let mut released_exports = lock_mutex(&self.released_exports);
        if released_exports.iter().map(|(len, _)| len).sum::<usize>() < min_bytes {
            return Ok(());
        }
        let _memory = take(&mut *released_exports);
        drop(released_exports);
        self.run_in_context(result::ctx::synchronize)
    }
}

/// Memory that another library uses. Dropping this releases it.
pub struct ExportedAllocation {
    interop: &'static CudaInterop,
    pub address: u64,
    len: usize,
    memory: Option<DevicePointerGuard>,
}

impl Drop for ExportedAllocation {
    fn drop(&mut self) {
        match self.memory.take() {
            Some(memory) if !is_forked_process() => {
                lock_mutex(&self.interop.released_exports).push((self.len.max(MIN_EXPORT_BYTES), memory))
            }
            memory => std::mem::forget(memory),
        }
    }
}
