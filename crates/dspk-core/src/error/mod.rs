mod file;
mod sparse;

use std::fmt::Display;

use cubecl::server::{IoError, ServerError};

pub use self::{file::FileError, sparse::SparseError};
use crate::{Runtime, Status};

/// The result of any dspk operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason that an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A runtime that was requested by name cannot be used.
    #[error("the {runtime} runtime is not available: {reason}")]
    Unavailable {
        /// The requested runtime.
        runtime: Runtime,
        /// What is missing.
        reason: String,
    },
    /// Automatic selection found no device.
    #[error("no device was found: {0}")]
    NoDevice(String),
    /// An f64 operation was requested on a device without f64.
    #[error("{device} has no float64: use float32, or the cuda or cpu runtime")]
    NoFloat64 {
        /// The device's name.
        device: String,
    },
    /// A device allocation failed. The device remains usable.
    #[error("not enough device memory: {0}")]
    OutOfMemory(String),
    /// A kernel failed to compile, launch or finish.
    #[error("the device failed: {0}")]
    Device(String),
    /// A parameter is outside its domain.
    #[error("{name} must be {expected}, got {value}")]
    InvalidParameter {
        /// The parameter.
        name: String,
        /// Its value.
        value: String,
        /// Its domain.
        expected: String,
    },
    /// An array has the wrong shape.
    #[error("expected {name} of shape {expected}, got {actual:?}")]
    ShapeMismatch {
        /// The array.
        name: String,
        /// The accepted shapes.
        expected: String,
        /// Its shape.
        actual: Vec<usize>,
    },
    /// A list or an axis has the wrong length.
    #[error("expected {expected} {name}, got {actual}")]
    LengthMismatch {
        /// The elements, in the plural.
        name: String,
        /// The required length.
        expected: usize,
        /// The length.
        actual: usize,
    },
    /// A size is over a documented limit.
    #[error("{name} {actual} is over the limit of {limit}")]
    LimitExceeded {
        /// The quantity.
        name: String,
        /// Its value.
        actual: u64,
        /// The maximum.
        limit: u64,
    },
    /// An index is past the end of what it indexes.
    #[error("{name} is {index} (counted from 0), but must be less than {len}")]
    IndexOutOfRange {
        /// The index's role.
        name: String,
        /// The index.
        index: u64,
        /// The number of valid indices.
        len: u64,
    },
    /// A list of distinct indices has one twice.
    #[error("{name} contains index {index} twice")]
    DuplicateIndex {
        /// The list.
        name: String,
        /// The repeated index.
        index: usize,
    },
    /// An input contains NaN or infinity.
    #[error("{name} contains NaN or infinity")]
    NonFinite {
        /// The input, or the part of it.
        name: String,
    },
    /// A result or an intermediate value is outside the range of its float type.
    #[error("{name} overflows {float_type}")]
    Overflow {
        /// The value.
        name: String,
        /// `float32` or `float64`.
        float_type: &'static str,
    },
    /// An operation needs a probe with geometry.
    #[error("{operation} needs the channels' positions")]
    MissingPositions {
        /// The operation.
        operation: &'static str,
    },
    /// Two arguments disagree, such as a whitener and a recording, or a buffer and a device.
    #[error("{name} does not match: expected {expected}, got {actual}")]
    Mismatch {
        /// The property that differs.
        name: String,
        /// Its required value.
        expected: String,
        /// Its value.
        actual: String,
    },
    /// An operation does not exist for this combination of options or on this device.
    #[error("{operation} is not supported: {reason}")]
    Unsupported {
        /// The operation.
        operation: String,
        /// The cause, and the alternative if there is one.
        reason: String,
    },
    /// The input has too few usable samples or channels.
    #[error("not enough data for {operation}: {reason}")]
    InsufficientData {
        /// The operation.
        operation: &'static str,
        /// What is missing.
        reason: String,
    },
    /// A plan was given its own output buffer as input.
    #[error("a plan cannot take its own result as input")]
    AliasedInput,
    /// A stored whitener, plan or accumulator is malformed, or from a later version.
    #[error("not a valid {name}: {reason}")]
    InvalidStoredData {
        /// The kind of object.
        name: &'static str,
        /// The defect.
        reason: String,
    },
    /// A sparse matrix is malformed.
    #[error(transparent)]
    Sparse(#[from] SparseError),
    /// A recording or a probe file cannot be opened.
    #[error(transparent)]
    File(#[from] FileError),
    /// The operation's [`CancellationToken`](crate::CancellationToken) was cancelled.
    #[error("the operation was cancelled")]
    Cancelled,
    /// At least one matrix of a batch failed.
    #[error("matrix {index} {status}{}", format_failed_count(*.failed))]
    Matrix {
        /// The first matrix that failed.
        index: usize,
        /// Why it failed.
        status: Status,
        /// The number of matrices that failed.
        failed: usize,
    },
    /// An incomplete Cholesky factorisation reached a pivot that is not positive.
    #[error("IC(0) breaks down at row {row} (counted from 0){}: its pivot is not positive", sparse::format_matrix(*.matrix))]
    Breakdown {
        /// The matrix, if there is more than one.
        matrix: Option<usize>,
        /// The row, in the caller's numbering.
        row: usize,
    },
    /// A sparse matrix was found not to be positive definite.
    #[error("the matrix is not positive definite: {0}")]
    Indefinite(String),
    /// Conjugate gradients did not reach the tolerance, and rounding does not explain it.
    #[error("system {system} did not converge: the relative residual is {residual:.3e} after {iterations} iterations")]
    NotConverged {
        /// The first right-hand side that failed.
        system: usize,
        /// Its iteration count.
        iterations: usize,
        /// ‖b − A x‖ / ‖b‖ at the end.
        residual: f64,
    },
    /// A recording contains NaN or infinity.
    #[error("sample {sample} of channel {channel} is NaN or infinite: is the sample type right?")]
    Sample {
        /// The channel, counted from 0.
        channel: usize,
        /// The sample, counted from 0.
        sample: u64,
    },
    /// Reading samples or writing results failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

fn format_failed_count(failed: usize) -> String {
    match failed {
        0 | 1 => String::new(),
        _ => format!(" ({failed} matrices failed in all)"),
    }
}

impl Error {
    /// An [`Error::InvalidParameter`].
    pub fn new_invalid_parameter(name: impl Display, value: impl Display, expected: impl Display) -> Self {
        Self::InvalidParameter { name: name.to_string(), value: value.to_string(), expected: expected.to_string() }
    }

    /// An [`Error::ShapeMismatch`].
    pub fn new_shape_mismatch(name: impl Display, expected: impl Display, actual: &[usize]) -> Self {
        Self::ShapeMismatch { name: name.to_string(), expected: expected.to_string(), actual: actual.to_vec() }
    }

    /// An [`Error::Mismatch`].
    pub fn new_mismatch(name: impl Display, expected: impl Display, actual: impl Display) -> Self {
        Self::Mismatch { name: name.to_string(), expected: expected.to_string(), actual: actual.to_string() }
    }

    /// An [`Error::Unsupported`].
    pub fn new_unsupported(operation: impl Display, reason: impl Display) -> Self {
        Self::Unsupported { operation: operation.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn new_out_of_memory(bytes: u64) -> Self {
        Self::OutOfMemory(format!("cannot allocate {bytes} bytes"))
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        match error {
            ServerError::Several { mut errors, .. } if !errors.is_empty() => errors.swap_remove(0).into(),
            ServerError::Unwritten { root, .. } => (*root).into(),
            ServerError::Io(
                IoError::BufferTooBig { size, .. }
                | IoError::OutOfMemory { size, .. }
                | IoError::PageSizesExhausted { size, .. },
            ) => Self::new_out_of_memory(size),
            // The errors of a launch whose buffer was never allocated.
            ServerError::Io(IoError::NotFound { .. }) | ServerError::TornDown => {
                Self::OutOfMemory("a buffer could not be allocated".into())
            }
            other => match strip_backtraces(&other.to_string()) {
                message if message.contains("out of memory") => Self::OutOfMemory(message),
                message => Self::Device(message),
            },
        }
    }
}

/// CubeCL nests causes several deep and prints a backtrace with each.
fn strip_backtraces(text: &str) -> String {
    let is_frame = |line: &str| {
        line.starts_with("at ") || line.split_once(':').is_some_and(|(head, _)| head.parse::<u32>().is_ok())
    };
    let is_heading = |line: &str| matches!(line, "" | "Backtrace:" | "Caused by:");
    let lines = text.lines().map(str::trim).filter(|line| !is_frame(line) && !is_heading(line));
    lines.collect::<Vec<_>>().join("; ")
}
