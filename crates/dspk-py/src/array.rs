//! A buffer whose element type is known only at run time.

use std::sync::Arc;
#[cfg(feature = "cuda")]
use std::sync::Mutex;

use cubecl::server::Handle;
use dspk_ops::{
    Buffer, Error, Result,
    signal::{Sample, SampleType},
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};

use crate::{
    context::DeviceContext,
    device::Device,
    error::to_exception,
    host_array::{HostArray, as_output_bytes},
};
#[cfg(feature = "cuda")]
use crate::{cuda::ExportedAllocation, dlpack, process::lock_mutex};

fn get_sample_type(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<SampleType> {
    match (descriptor.kind(), descriptor.itemsize(), descriptor.is_native_byteorder() != Some(false)) {
        (b'i', 2, true) => Ok(SampleType::Int16),
        (b'u', 2, true) => Ok(SampleType::Uint16),
        (b'i', 4, true) => Ok(SampleType::Int32),
        (b'f', 4, true) => Ok(SampleType::Float32),
        (b'f', 8, true) => Ok(SampleType::Float64),
        _ => Err(PyTypeError::new_err(format!("dtype {descriptor} is not supported on a device"))),
    }
}

/// Evaluates `$body` with `$buffer` as the array's buffer of f32 or of f64.
macro_rules! dispatch_real {
    ($array:expr, |$buffer:ident| $body:expr) => {
        if $array.dtype == dspk_io::SampleType::Float64 {
            let $buffer = $array.as_buffer::<f64>()?;
            $body
        } else {
            let $buffer = $array.as_buffer::<f32>()?;
            $body
        }
    };
}
pub(crate) use dispatch_real;

/// Evaluates `$body` with `$buffer` as the array's buffer of any sample type.
macro_rules! dispatch_sample {
    ($array:expr, |$buffer:ident| $body:expr) => {
        $crate::array::dispatch_sample!($array, $buffer, $body, Int16 i16, Uint16 u16, Int32 i32, Float64 f64)
    };
    ($array:expr, $buffer:ident, $body:expr, $($variant:ident $sample:ty),*) => {
        match $array.dtype {
            $(dspk_io::SampleType::$variant => {
                let $buffer = $array.as_buffer::<$sample>()?;
                $body
            })*
            _ => {
                let $buffer = $array.as_buffer::<f32>()?;
                $body
            }
        }
    };
}
pub(crate) use dispatch_sample;

enum Storage {
    /// Unless `is_finished`, the work that writes it may still be queued.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a DLPack export reads `is_finished`"))]
    Owned { handle: Handle, is_finished: bool },
    #[cfg(feature = "cuda")]
    Imported(dlpack::ImportedTensor),
}

/// A row-major array on a device. dspk never modifies one.
#[derive(Clone)]
#[pyclass(frozen, module = "dspk._dspk")]
pub struct DeviceArray {
    pub context: &'static DeviceContext,
    pub shape: Vec<usize>,
    pub dtype: SampleType,
    storage: Arc<Storage>,
    /// Prepared in advance for a result that will be exported by DLPack.
    #[cfg(feature = "cuda")]
    pending_export: Arc<Mutex<Option<ExportedAllocation>>>,
}

impl DeviceArray {
    fn new(context: &'static DeviceContext, storage: Storage, shape: &[usize], dtype: SampleType) -> Self {
        Self {
            context,
            shape: shape.to_vec(),
            dtype,
            storage: Arc::new(storage),
            #[cfg(feature = "cuda")]
            pending_export: Arc::default(),
        }
    }

    fn from_buffer<T: Sample>(buffer: &Buffer<T>, is_finished: bool) -> Self {
        let storage = Storage::Owned { handle: buffer.handle().clone(), is_finished };
        Self::new(DeviceContext::from_device(buffer.device()), storage, buffer.shape(), T::TYPE)
    }

    /// The result of work that may still be queued.
    pub fn from_queued<T: Sample>(buffer: &Buffer<T>) -> Self {
        Self::from_buffer(buffer, false)
    }

    /// The result of work that is complete.
    pub fn from_finished<T: Sample>(buffer: &Buffer<T>) -> Self {
        Self::from_buffer(buffer, true)
    }

    /// Runs `function`, which takes this array as input. No thread that it starts may use the device.
    pub fn run(&self, py: Python<'_>, function: impl FnOnce() -> Result<Vec<Self>> + Send) -> PyResult<Vec<Self>> {
        #[cfg(feature = "cuda")]
        if let Storage::Imported(tensor) = &*self.storage {
            let token = dspk_core::CancellationToken::get_current();
            let run_and_export = || {
                let results = token.run(function)?;
                Ok((results.iter().map(Self::create_export).collect::<Result<Vec<_>>>()?, results))
            };
            return self.context.run(py, || {
                // Each address query is a round trip to the device's thread, unless it is made on that thread.
                let output: Result<_> = self.context.device.client().exclusive(run_and_export)?;
                let (exports, results) = output?;
                // Waiting on that thread too would put this one to sleep.
                for (export, result) in exports.into_iter().zip(&results) {
                    result.wait_until_finished()?;
                    *lock_mutex(&result.pending_export) = Some(export);
                }
                tensor.recycle_copy(self.context.get_cuda_interop()?);
                Ok(results)
            });
        }
        self.context.run(py, function)
    }

    /// The memory for another library to use, on any stream.
    #[cfg(feature = "cuda")]
    fn export_memory(&self, py: Python<'_>) -> PyResult<ExportedAllocation> {
        let pending = lock_mutex(&self.pending_export).take();
        let export_now = || self.wait_until_finished().and_then(|()| self.create_export());
        pending.map_or_else(|| self.context.run(py, export_now), Ok)
    }

    #[cfg(feature = "cuda")]
    fn create_export(&self) -> Result<ExportedAllocation> {
        self.context.get_cuda_interop()?.export_memory(&self.context.device, self.get_handle()?, self.get_byte_count())
    }

    #[cfg(feature = "cuda")]
    fn wait_until_finished(&self) -> Result<()> {
        if matches!(*self.storage, Storage::Owned { is_finished: false, .. }) {
            self.as_words()?.wait()
        } else {
            Ok(())
        }
    }

    /// A copy of `len` bytes at offset `start` of an imported tensor.
    pub fn copy_range(&self, start: usize, len: usize) -> Result<Buffer<u8>> {
        #[cfg(feature = "cuda")]
        if let Storage::Imported(tensor) = &*self.storage {
            return Buffer::from_handle(
                &self.context.device,
                tensor.copy_range(self.context, start, len)?.handle,
                &[len],
            );
        }
        Err(Error::new_unsupported(format!("copying {len} bytes at offset {start}"), "the array is not a CUDA tensor"))
    }

    fn get_handle(&self) -> Result<Handle> {
        match &*self.storage {
            Storage::Owned { handle, .. } => Ok(handle.clone()),
            #[cfg(feature = "cuda")]
            Storage::Imported(tensor) => tensor.get_copy(self.context),
        }
    }

    pub fn as_buffer<T: Sample>(&self) -> Result<Buffer<T>> {
        if T::TYPE != self.dtype {
            return Err(Error::new_mismatch("the element type", T::TYPE, self.dtype));
        }
        Buffer::from_handle(&self.context.device, self.get_handle()?, &self.shape)
    }

    fn get_byte_count(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.get_byte_count()
    }

    /// The memory as 32-bit words, for any element type.
    fn as_words(&self) -> Result<Buffer<u32>> {
        let word_count = self.get_byte_count().div_ceil(size_of::<u32>());
        Buffer::from_handle(&self.context.device, self.get_handle()?, &[word_count])
    }
}

fn upload_array(device: &dspk_ops::Device, array: &HostArray) -> Result<Handle> {
    let fill_words = |words: &mut [u32]| {
        array.read_rows(0, &mut bytemuck::cast_slice_mut(words)[..array.get_byte_count()]);
        Ok(())
    };
    Ok(Buffer::from_fill_fn(device, &[array.get_byte_count().div_ceil(size_of::<u32>())], fill_words)?.handle().clone())
}

#[pymethods]
impl DeviceArray {
    /// Copies a NumPy array to `device`.
    #[staticmethod]
    fn from_numpy(device: &Device, array: &Bound<'_, PyUntypedArray>) -> PyResult<Self> {
        let (context, dtype) = (device.context, get_sample_type(&array.dtype())?);
        let host_array = HostArray::from_array_or_copy(array)?;
        let handle = context.run(array.py(), || upload_array(&context.device, &host_array))?;
        Ok(Self::new(context, Storage::Owned { handle, is_finished: false }, array.shape(), dtype))
    }

    /// Imports a row-major tensor on the CUDA GPU `device`. It is copied on first use.
    #[cfg(feature = "cuda")]
    #[staticmethod]
    fn from_dlpack(device: &Device, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (tensor, shape, dtype) = dlpack::import_tensor(device.context, tensor)?;
        Ok(Self::new(device.context, Storage::Imported(tensor), &shape, dtype))
    }

    /// Copies the contents into a NumPy array.
    fn read_into(&self, py: Python<'_>, mut out: Bound<'_, PyUntypedArray>) -> PyResult<()> {
        let output = as_output_bytes(&mut out, self.get_byte_count())?;
        self.context.run(py, || self.as_words()?.into_bytes()?.slice_leading_rows(output.len())?.copy_to_slice(output))
    }

    #[getter]
    fn get_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn get_dtype(&self) -> String {
        self.dtype.to_string()
    }

    /// A view with another `shape` of the same element count.
    fn reshape(&self, shape: Vec<usize>) -> PyResult<Self> {
        let byte_count = shape.iter().try_fold(self.dtype.get_byte_count(), |count, &len| count.checked_mul(len));
        if byte_count != Some(self.get_byte_count()) {
            return Err(to_exception(Error::new_shape_mismatch("an array", format!("{shape:?}"), &self.shape)));
        }
        Ok(Self { shape, ..self.clone() })
    }

    #[cfg(feature = "cuda")]
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self, py: Python<'py>, stream: Option<&Bound<'py, PyAny>>, max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>, copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = dlpark::python::ExportRequest::parse(stream, max_version, dl_device, copy)?;
        let (device, shape, dtype) = (dlpack::get_dlpack_device(self.context)?, &self.shape, self.dtype);
        let exporter = dlpack::TensorExporter { device, shape, dtype, export_memory: &|py| self.export_memory(py) };
        dlpark::python::export_dlpack(&exporter, py, request)
    }

    #[cfg(feature = "cuda")]
    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        let device = dlpack::get_dlpack_device(self.context)?;
        Ok((device.device_type.0, device.device_id))
    }
}
