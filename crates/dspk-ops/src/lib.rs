//! Batched eigensolvers, filters and whitening on CUDA, wgpu and the CPU.

#[cfg(feature = "ndarray")]
mod array;
mod batch;
mod cholesky;
pub mod covariance;
pub mod dense;
pub mod eigen;
pub mod events;
pub mod invalid;
mod launch;
mod neighbours;
pub mod pipeline;
mod probe;
mod ranges;
mod recording;
pub mod schur;
pub mod signal;
mod simulate;
pub mod sparse;
mod tuning;
mod versioned;
pub mod whiten;

#[cfg(feature = "ndarray")]
pub use array::ArraySamples;
pub use covariance::CovarianceAccumulator;
pub use dense::{WhiteningOptions, whitening_matrices};
pub use dspk_core::{
    Buffer, CancellationToken, Capabilities, Device, Element, Error, FileError, HostView, Real, Result, Runtime,
    SparseError, Status,
};
pub use eigen::{EigenOptions, symmetric_eigen, symmetric_eigen_batched, symmetric_eigen_host};
pub use probe::{Channel, Probe, check_probe};
pub use recording::{
    FileRecording, Layout, PositionUnit, Recording, RecordingMetadata, RecordingOptions, RecordingWarning, Samples,
    inspect_recording, open_recording,
};
pub use simulate::Simulation;
pub use whiten::{WhitenOptions, Whitener};
