//! The `Device` class.

use dspk_ops::{Error, Runtime};
use pyo3::{prelude::*, types::PyType};

use crate::{context::DeviceContext, process::run_without_gil};

/// A GPU or the host's cores.
///
/// `name` is a runtime ("cuda", "wgpu", "cpu"), a runtime and an index ("cuda:1"), or "auto" for the best
/// available device. It defaults to the environment variable `DSPK_RUNTIME`, and else "auto".
#[pyclass(frozen, module = "dspk")]
pub struct Device {
    pub context: &'static DeviceContext,
    /// The `name` that reopens it, also on another machine.
    selector: Option<String>,
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (name = None))]
    fn new(py: Python<'_>, name: Option<&str>) -> PyResult<Self> {
        let open_device = || match name.map(|name| (name, name.split_once(':'))) {
            None => dspk_ops::Device::auto(),
            Some((name, None)) => dspk_ops::Device::from_name(name),
            Some((name, Some((runtime, index)))) => {
                let index = index.parse().map_err(|_| Error::new_invalid_parameter("device", name, "runtime:index"))?;
                dspk_ops::Device::open_by_index(runtime.parse::<Runtime>()?, index)
            }
        };
        run_without_gil(py, || {
            Ok(Self { context: DeviceContext::from_device(&open_device()?), selector: name.map(Into::into) })
        })
    }

    /// The vendor's name for the device.
    #[getter]
    fn name(&self) -> &str {
        self.context.device.name()
    }

    /// "cuda", "wgpu", "cpu" or "hip".
    #[getter]
    fn runtime(&self) -> &'static str {
        self.context.device.runtime().name()
    }

    /// The number of cores, if the device is the host's processor.
    #[getter]
    fn cores(&self) -> Option<usize> {
        self.context.device.capabilities().cpu_core_count
    }

    /// Whether the device computes in float64.
    #[getter]
    fn has_float64(&self) -> bool {
        self.context.device.capabilities().has_float64
    }

    /// The bytes of device memory that dspk has allocated, in use or pooled.
    fn memory_reserved(&self, py: Python<'_>) -> PyResult<u64> {
        let client = self.context.device.client();
        self.context.run(py, || Ok(client.memory_report(cubecl::MemoryScope::Device).usage().bytes_reserved))
    }

    /// Returns pooled memory to the driver.
    fn release_memory(&self, py: Python<'_>) -> PyResult<()> {
        let context = self.context;
        context.run(py, || {
            #[cfg(feature = "cuda")]
            if let Some(interop) = context.cuda_interop.get() {
                interop.release_memory()?;
            }
            context.device.client().memory_cleanup()?;
            context.sync_stream()
        })
    }

    fn __eq__(&self, other: &Self) -> bool {
        std::ptr::eq(self.context, other.context)
    }

    fn __hash__(&self) -> usize {
        std::ptr::from_ref(self.context).addr()
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (Option<String>,)) {
        (this.get_type(), (this.get().selector.clone(),))
    }

    fn __repr__(&self) -> String {
        format!("<dspk.Device {}>", self.context.device)
    }
}

/// Every available device, best first.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<Device>> {
    let devices = run_without_gil(py, || Ok(dspk_ops::Device::open_all()))?;
    let wrap_device = |(position, device): (usize, &dspk_ops::Device)| {
        let index = devices[..position].iter().filter(|other| other.runtime() == device.runtime()).count();
        let selector = Some(format!("{}:{index}", device.runtime()));
        Device { context: DeviceContext::from_device(device), selector }
    };
    Ok(devices.iter().enumerate().map(wrap_device).collect())
}
