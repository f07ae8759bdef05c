use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

/// The result of reading or writing a file.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a parser that does not know the path. The error is a message.
pub(crate) type ParseResult<T> = std::result::Result<T, String>;

/// A failure to read or write a file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct Error {
    /// The category, and the values that a caller can act on.
    pub kind: ErrorKind,
    /// The file or directory.
    pub path: PathBuf,
    /// The cause. It names no option, since each front end has its own names for them.
    pub reason: String,
}

/// The category of an [`Error`]. An option is the name of a field of
/// [`RecordingOptions`](crate::recording::RecordingOptions).
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ErrorKind {
    /// The operating system or an encoder reported an error.
    Io(io::ErrorKind),
    /// The content is invalid or over a limit.
    Malformed,
    /// The format is not one that dspk reads.
    UnsupportedFormat,
    /// These options are required.
    MissingOptions(&'static [&'static str]),
    /// This option is out of range, or contradicts the header.
    InvalidOption(&'static str),
    /// The option `stream` does not select exactly one of these streams.
    AmbiguousStream(Vec<String>),
    /// The data is shorter than its header declares. It is recoverable if it has complete rows.
    Truncated { expected_bytes: u64, actual_bytes: u64, is_recoverable: bool },
    /// The data ends within a row.
    PartialRow,
    /// The content contradicts the options. `value` is the probable value of `option`.
    Implausible { option: Option<&'static str>, value: Option<String> },
    /// An output file exists, and the [`OverwritePolicy`](crate::output::OverwritePolicy) is to keep it.
    OutputExists,
    /// An output file must not be replaced under any policy, or another process is writing it.
    OutputConflict,
}

impl ErrorKind {
    pub(crate) fn new_implausible(option: &'static str, value: Option<&dyn Display>) -> Self {
        Self::Implausible { option: Some(option), value: value.map(ToString::to_string) }
    }

    pub(crate) fn to_error<T>(&self, path: &Path, reason: impl Display) -> Result<T> {
        Err(Error { kind: self.clone(), path: path.to_owned(), reason: reason.to_string() })
    }
}

/// An error that has no path yet.
pub(crate) trait Cause: Display {
    fn get_kind(&self) -> ErrorKind {
        ErrorKind::Malformed
    }
}

impl Cause for String {}
impl Cause for &str {}
impl Cause for io::Error {
    fn get_kind(&self) -> ErrorKind {
        ErrorKind::Io(self.kind())
    }
}

pub(crate) trait WithPath<T> {
    /// Adds the path of the file to an error.
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T, E: Cause> WithPath<T> for std::result::Result<T, E> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.or_else(|cause| cause.get_kind().to_error(path, cause))
    }
}

/// Returns a formatted message as the error of a [`ParseResult`] unless the condition is true.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;
