//! The extension module of the Python package. `python/dspk` wraps it in NumPy's, SciPy's and scikit-learn's
//! conventions.

mod array;
mod context;
mod covariance;
#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod device;
#[cfg(feature = "cuda")]
mod dlpack;
mod error;
mod events;
mod exit;
mod host_array;
mod pipeline;
mod process;
mod recording_file;
mod schur;
mod source;
mod sparse;
mod stages;
mod whiten;

use pyo3::prelude::*;

#[pymodule]
mod _dspk {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::DeviceArray,
        covariance::{Accumulator, apply_oas, compute_covariance, compute_shrunk_covariance},
        dense::{apply_matrix_function, compute_eigh, compute_whitening_matrices},
        device::{Device, devices},
        events::{
            Components, compute_levels, compute_noise_levels, compute_quantiles, detect_peaks, extract_waveforms,
        },
        exit::prepare_to_exit,
        pipeline::DevicePipeline,
        process::{CancellationToken, is_forked_process},
        recording_file::RecordingFile,
        schur::{compute_eig, compute_schur},
        source::SampleSource,
        sparse::SparseSystem,
        stages::CausalFilter,
        whiten::{CausalWhitener, FitPlan, Whitener, check_position_unit},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_CHANNELS: usize = dspk_ops::pipeline::MAX_CHANNELS;
    #[pymodule_export]
    const MAX_MATRIX_ORDER: usize = dspk_ops::eigen::MAX_MATRIX_ORDER;
    #[pymodule_export]
    const MAX_SCHUR_ORDER: usize = dspk_ops::schur::MAX_MATRIX_ORDER;

    /// Runs the `dspk` command, which exits the process.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) {
        py.detach(|| dspk_cli::main(arguments))
    }
}
