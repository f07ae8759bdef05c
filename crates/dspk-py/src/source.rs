//! Python arrays and files as recordings that Ctrl-C can interrupt.

use std::{
    io,
    ops::Range,
    panic::resume_unwind,
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
};

use dspk_ops::{Buffer, CancellationToken, Device, Error, Layout, Recording, Result};
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::{
    array::DeviceArray,
    context::run_on_recording_stream,
    error::parse_sample_type,
    host_array::HostArray,
    process::{SIGNAL_POLL_INTERVAL, check_signals, run_without_gil},
    recording_file::RecordingFile,
};

enum Reader {
    Host(HostArray),
    Tensor(DeviceArray),
    File(Py<RecordingFile>),
    /// Takes a start and a stop row, and returns those rows as a NumPy array.
    Callback(Py<PyAny>),
}

/// Samples that can be read in blocks.
#[pyclass(frozen, module = "dspk._dspk")]
pub struct SampleSource {
    pub layout: Layout,
    reader: Reader,
}

#[pymethods]
impl SampleSource {
    /// `array` has the samples in `sample_type`. Without it, `read_rows` is called.
    #[new]
    fn new(
        shape: (u64, usize), sample_type: &str, sample_rate: f64, array: Option<&Bound<'_, PyAny>>,
        read_rows: Py<PyAny>,
    ) -> PyResult<Self> {
        let sample_type = parse_sample_type(sample_type)?;
        let tensor = array.and_then(|array| array.cast::<DeviceArray>().ok()).map(|tensor| tensor.get().clone());
        let host_array = array.and_then(|array| HostArray::from_array(array.cast::<PyUntypedArray>().ok()?));
        let reader = tensor.map(Reader::Tensor).or(host_array.map(Reader::Host)).unwrap_or(Reader::Callback(read_rows));
        Ok(Self { layout: Layout { sample_type, channels: shape.1, samples: shape.0, sample_rate }, reader })
    }

    #[staticmethod]
    fn from_file(file: Py<RecordingFile>) -> Self {
        Self { layout: file.get().0.layout(), reader: Reader::File(file) }
    }
}

impl SampleSource {
    /// Runs `function` on the recording. It must be too short for Ctrl-C to matter.
    pub fn run_uninterruptible<T: Send>(
        &self, py: Python<'_>, function: impl FnOnce(&dyn Recording) -> Result<T> + Send,
    ) -> PyResult<T> {
        let recording = &InterruptibleRecording { source: self, token: CancellationToken::new() };
        run_without_gil(py, || run_on_recording_stream(|| function(recording)))
    }

    /// Runs `function` on the recording in a worker. This thread polls for Ctrl-C, which makes the next read fail.
    pub fn run_interruptible<T: Send>(
        &self, py: Python<'_>, function: impl FnOnce(&dyn Recording) -> Result<T> + Send,
    ) -> PyResult<T> {
        let recording = &InterruptibleRecording { source: self, token: CancellationToken::new() };
        run_without_gil(py, || {
            thread::scope(|scope| {
                let (sender, receiver) = channel::<()>();
                let worker = scope.spawn(move || {
                    let _sender = sender;
                    run_on_recording_stream(|| function(recording))
                });
                let mut status = Ok(());
                while status.is_ok() && receiver.recv_timeout(SIGNAL_POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    status = check_signals().inspect_err(|_| recording.token.cancel());
                }
                status.and(worker.join().unwrap_or_else(|payload| resume_unwind(payload)))
            })
        })
    }
}

pub fn to_ranges(pairs: Vec<(u64, u64)>) -> Vec<Range<u64>> {
    pairs.into_iter().map(|(start, end)| start..end).collect()
}

struct InterruptibleRecording<'a> {
    source: &'a SampleSource,
    token: CancellationToken,
}

impl Recording for InterruptibleRecording<'_> {
    fn layout(&self) -> Layout {
        self.source.layout
    }

    fn read(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        let is_filled = match &self.source.reader {
            Reader::Host(array) => array.read_rows(first_row as usize, bytes),
            Reader::Tensor(_) => return Err(io::ErrorKind::Unsupported.into()),
            Reader::File(file) => return file.get().0.read(first_row, bytes),
            Reader::Callback(callback) => {
                let rows = (first_row, first_row + (bytes.len() / self.layout().get_row_bytes()) as u64);
                let read_rows = |py: Python<'_>| HostArray::from_array_or_copy(callback.bind(py).call1(rows)?.cast()?);
                let array =
                    Python::try_attach(read_rows).ok_or(io::ErrorKind::Interrupted)?.map_err(io::Error::other)?;
                let is_filled = array.get_byte_count() == bytes.len() && array.read_rows(0, bytes);
                // Without the GIL, the array's deallocation would be deferred.
                Python::try_attach(|_| drop(array));
                is_filled
            }
        };
        let format_message = || format!("the recording returned the wrong number of values at sample {first_row}");
        if is_filled { Ok(()) } else { Err(io::Error::other(format_message())) }
    }

    fn load(&self, device: &Device, first_row: u64, len: usize) -> Result<Buffer<u8>> {
        match &self.source.reader {
            _ if self.token.is_cancelled() => Err(Error::Cancelled),
            Reader::Tensor(tensor) => tensor.copy_range(first_row as usize * self.layout().get_row_bytes(), len),
            _ => Buffer::from_fill_fn(device, &[len], |bytes| self.read(first_row, bytes)),
        }
    }
}
