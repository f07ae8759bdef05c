//! Import and export of CUDA tensors by DLPack. CubeCL cannot adopt a pointer, so input is copied on the GPU.
//! Results are exported without a copy once they are complete, so any stream may use them.

use std::{
    cell::Cell,
    ffi::c_void,
    fmt::Display,
    ptr::{with_exposed_provenance_mut, without_provenance_mut},
    sync::Mutex,
};

use cubecl::server::Handle;
use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned},
    metadata::Dynamic,
    python::{DlpackExporter, DlpackStream, ExportRequest, ImportedDlpack, StreamArg, consumer::stream, from_dlpack},
};
use dspk_core::checks::check_limit;
use dspk_ops::{Result, Runtime, signal::SampleType};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    prelude::*,
    types::IntoPyDict,
};

use crate::{
    context::DeviceContext,
    cuda::{CudaInterop, DevicePointerGuard, ExportedAllocation, get_ordinal},
    error::to_exception,
    process::{CallGuard, ForkSafe, lock_mutex},
};

const PER_THREAD_STREAM: usize = 2;

fn new_buffer_error(reason: impl Display) -> PyErr {
    PyBufferError::new_err(reason.to_string())
}

fn to_dlpack_type(dtype: SampleType) -> DLDataType {
    match dtype {
        SampleType::Int16 => DLDataType::of::<i16>(),
        SampleType::Uint16 => DLDataType::of::<u16>(),
        SampleType::Int32 => DLDataType::of::<i32>(),
        SampleType::Float32 => DLDataType::of::<f32>(),
        SampleType::Float64 => DLDataType::of::<f64>(),
    }
}

/// The DLPack identifier of the context's device.
pub fn get_dlpack_device(context: &DeviceContext) -> PyResult<DLDevice> {
    match context.device.runtime() {
        Runtime::Cuda => Ok(DLDevice::cuda(get_ordinal(&context.device))),
        _ => Err(new_buffer_error(format!("{} does not support DLPack", context.device))),
    }
}

/// The stream on which a tensor is ready: dspk's, which the producer must synchronise, or the
/// producer's if it names one.
struct ReadyStream(Cell<*mut c_void>);

// SAFETY: it starts as the stream of a `CudaInterop`, which lives as long as the process.
unsafe impl DlpackStream for ReadyStream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(self.0.get()))
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, producer: *mut c_void) -> PyResult<bool> {
        // The copy may be made on another thread, for which this handle denotes another stream.
        let is_usable = producer.addr() != PER_THREAD_STREAM;
        if is_usable {
            self.0.set(producer);
        }
        Ok(is_usable)
    }
}

/// Another library's tensor, for use within the call that it was passed to.
pub struct ImportedTensor {
    _owner: ForkSafe<ImportedDlpack>,
    address: u64,
    len: usize,
    stream: usize,
    copy: Mutex<Option<DevicePointerGuard>>,
}

impl ImportedTensor {
    pub fn get_copy(&self, context: &'static DeviceContext) -> Result<Handle> {
        let mut cached = lock_mutex(&self.copy);
        let copy = cached.take().map_or_else(|| self.copy_range(context, 0, self.len), Ok)?;
        Ok(cached.insert(copy).handle.clone())
    }

    /// Passes the copy to `interop` for reuse. All work on it must be complete.
    pub fn recycle_copy(&self, interop: &CudaInterop) {
        lock_mutex(&self.copy).take().into_iter().for_each(|copy| interop.recycle_copy(copy));
    }

    /// A copy of `len` bytes at offset `start`.
    pub fn copy_range(&self, context: &'static DeviceContext, start: usize, len: usize) -> Result<DevicePointerGuard> {
        check_limit("the end of a byte range in the tensor", start.saturating_add(len), self.len)?;
        let (interop, stream) = (context.get_cuda_interop()?, with_exposed_provenance_mut(self.stream));
        // SAFETY: the tensor is on this GPU and `_owner` keeps it alive, and the caller keeps its stream alive.
        unsafe { interop.copy_from_pointer(&context.device, self.address + start as u64, len, stream) }
    }
}

/// The tensor, its shape and its type.
pub fn import_tensor(
    context: &'static DeviceContext, tensor: &Bound<'_, PyAny>,
) -> PyResult<(ImportedTensor, Vec<usize>, SampleType)> {
    let (_call, device) = (CallGuard::new()?, get_dlpack_device(context)?);
    let interop = context.get_cuda_interop().map_err(to_exception)?;
    let ready_stream = ReadyStream(Cell::new(interop.get_stream()));
    let imported = import_with_fallback(tensor, &ready_stream)?;
    let view = imported.validate().map_err(new_buffer_error)?;
    if view.device() != device {
        return Err(new_buffer_error(format!("the tensor is not on {}", context.device)));
    }
    let dtype = SampleType::ALL.into_iter().find(|&dtype| to_dlpack_type(dtype).matches(view.dtype()));
    let dtype =
        dtype.ok_or_else(|| new_buffer_error("dspk does not support the tensor's element type: convert it first"))?;
    let shape: Vec<_> = view.shape().iter().map(|&len| len as usize).collect();
    let len = view.num_bytes();
    if len > 0 && !is_row_major(view.shape(), view.strides()) {
        return Err(new_buffer_error("the tensor is not contiguous"));
    }
    let (address, stream) =
        (view.data_ptr().addr() as u64 + view.byte_offset(), ready_stream.0.get().expose_provenance());
    Ok((ImportedTensor { _owner: ForkSafe::new(imported), address, len, stream, copy: Mutex::default() }, shape, dtype))
}

/// As the protocol specifies, retries without `max_version`, which torch before 2.8 rejects.
fn import_with_fallback(tensor: &Bound<'_, PyAny>, ready_stream: &ReadyStream) -> PyResult<ImportedDlpack> {
    let py = tensor.py();
    match from_dlpack(tensor.as_borrowed(), Some(ready_stream), None) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            let stream = [("stream", ready_stream.0.get().addr())].into_py_dict(py)?;
            from_dlpack(tensor.call_method("__dlpack__", (), Some(&stream))?.as_borrowed(), None, None)
        }
        result => result,
    }
}

/// The stride of an axis of length 1 may be anything.
fn is_row_major(shape: &[i64], strides: Option<&[i64]>) -> bool {
    let get_dense_stride = |axis: usize| shape[axis + 1..].iter().product::<i64>();
    strides
        .is_none_or(|strides| (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == get_dense_stride(axis)))
}

/// Exports a row-major array on `device`.
pub struct TensorExporter<'a> {
    pub device: DLDevice,
    pub shape: &'a [usize],
    pub dtype: SampleType,
    pub export_memory: &'a dyn Fn(Python<'_>) -> PyResult<ExportedAllocation>,
}

impl TensorExporter<'_> {
    fn create_tensor<M: ManagedTensorBase>(&self, py: Python<'_>) -> PyResult<Managed<M>> {
        let allocation = (self.export_memory)(py)?;
        // An empty tensor must have a null pointer.
        let address = without_provenance_mut(if self.shape.contains(&0) { 0 } else { allocation.address as usize });
        let mut tensor =
            Dynamic::compact(self.shape).initialize_as::<M>(Box::new(allocation)).map_err(new_buffer_error)?;
        tensor.set_data(address).set_device(self.device).set_dtype(to_dlpack_type(self.dtype));
        // SAFETY: the metadata is the array's, and `allocation` owns its memory until the deleter runs.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for TensorExporter<'_> {
    fn device(&self) -> DLDevice {
        self.device
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    fn prepare_export(&self, _: Python<'_>, _: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, py: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.create_tensor(py)
    }

    fn export_versioned(&self, py: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.create_tensor(py)
    }
}
