//! Recordings on disk. Opening and reading one needs no device, so it also works in a forked process.

use std::{io, ops::Range, path::PathBuf, process, sync::Mutex};

use dspk_ops::{FileRecording, PositionUnit, RecordingOptions, RecordingWarning, Result, open_recording};
use numpy::{PyReadonlyArray1, PyUntypedArray};
use pyo3::{exceptions::PyValueError, prelude::*};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

use crate::{
    error::{catch_panic, format_keyword, parse_sample_type},
    host_array::as_output_bytes,
    process::lock_mutex,
};

/// Rows that are at most a page apart are read in one call, together with the rows between them.
const MAX_GAP_BYTES: usize = 4096;

/// Runs `function` without the GIL, in a thread pool of this process. rayon's global pool would hang after a fork.
fn run_in_file_pool<T: Send>(py: Python<'_>, function: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    // Python forks under the GIL, and this is locked only under the GIL, so a child never inherits it locked.
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let pool = match &mut *lock_mutex(&POOL) {
        Some((process_id, pool)) if *process_id == process::id() => *pool,
        entry => {
            let pool = ThreadPoolBuilder::new().build().map_err(io::Error::other)?;
            entry.insert((process::id(), Box::leak(Box::new(pool)))).1
        }
    };
    py.detach(|| catch_panic(|| pool.install(function)))
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct RecordingFile(pub FileRecording);

#[pymethods]
impl RecordingFile {
    #[new]
    #[pyo3(signature = (
        path, *, stream, channels, sample_rate, dtype, header_bytes, channel_major, allow_truncated, skip_input_checks,
        probe, position_unit, shanks, kinds, bad_channels,
    ))]
    #[allow(clippy::too_many_arguments, reason = "these are keywords, which PyO3 names in its type errors")]
    fn new(
        py: Python<'_>, path: PathBuf, stream: Option<String>, channels: Option<usize>, sample_rate: Option<f64>,
        dtype: Option<&str>, header_bytes: Option<u64>, channel_major: bool, allow_truncated: bool,
        skip_input_checks: bool, probe: Option<PathBuf>, position_unit: Option<&str>, shanks: Option<PathBuf>,
        kinds: Option<PathBuf>, bad_channels: Option<PathBuf>,
    ) -> PyResult<Self> {
        let options = RecordingOptions {
            stream,
            channel_count: channels,
            sample_rate,
            sample_type: dtype.map(parse_sample_type).transpose()?,
            header_bytes,
            is_channel_major: channel_major,
            allow_truncated,
            skip_input_checks,
            probe_file: probe,
            position_unit: position_unit.map(str::parse::<PositionUnit>).transpose().map_err(PyValueError::new_err)?,
            shanks_file: shanks,
            kinds_file: kinds,
            bad_channels_file: bad_channels,
            excluded_columns: Vec::new(),
        };
        run_in_file_pool(py, || open_recording(path, &options).map(Self))
    }

    #[getter]
    fn get_data_path(&self) -> PathBuf {
        self.0.get_metadata().data_path.clone()
    }

    /// The format, the layout, the probe and the warnings, as JSON. `has_positions` omits a warning about geometry.
    fn get_metadata(&self, has_positions: bool) -> String {
        let metadata = self.0.get_metadata();
        let warnings = (metadata.warnings.iter())
            .filter(|warning| !(has_positions && matches!(warning, RecordingWarning::MissingGeometry { .. })))
            .map(|warning| warning.format_message(format_keyword));
        let json = json!({
            "format": metadata.format,
            "layout": self.0.get_layout(),
            "probe": metadata.probe,
            "has_delays": metadata.has_delays,
            "warnings": warnings.collect::<Vec<_>>(),
        });
        json.to_string()
    }

    /// Fills `out` with the stored `columns` of `rows`, which must be in ascending order.
    fn read_into(
        &self, rows: PyReadonlyArray1<'_, u64>, columns: Vec<usize>, mut out: Bound<'_, PyUntypedArray>,
    ) -> PyResult<()> {
        let (py, rows, layout) = (out.py(), rows.as_slice()?, self.0.get_layout());
        let (value_bytes, row_bytes) = (layout.sample_type.get_byte_count(), layout.get_row_bytes());
        let mut unfilled = as_output_bytes(&mut out, rows.len() * columns.len() * value_bytes)?;
        let to_byte_range = |run: &[usize]| run[0] * value_bytes..(run[0] + run.len()) * value_bytes;
        let byte_ranges: Vec<Range<usize>> = columns.chunk_by(|a, b| a + 1 == *b).map(to_byte_range).collect();
        let max_step = 1 + (MAX_GAP_BYTES / row_bytes) as u64;
        run_in_file_pool(py, || {
            let mut block = Vec::new();
            for run in rows.chunk_by(|a, b| a <= b && b - a <= max_step) {
                block.resize((run[run.len() - 1] - run[0] + 1) as usize * row_bytes, 0);
                self.0.read_rows(run[0], &mut block)?;
                for row in run {
                    let stored_row = &block[(row - run[0]) as usize * row_bytes..][..row_bytes];
                    for range in &byte_ranges {
                        io::Write::write_all(&mut unfilled, &stored_row[range.clone()])?;
                    }
                }
            }
            Ok(())
        })
    }
}
