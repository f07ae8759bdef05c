//! Conversion of errors to Python exceptions, and parsing of arguments.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
};

use dspk_ops::{Error, FileError, Result, signal::SampleType};
use pyo3::{
    exceptions::{PyFileNotFoundError, PyInterruptedError, PyMemoryError, PyRuntimeError, PyValueError},
    prelude::*,
};
use serde::{Serialize, de::DeserializeOwned};

pyo3::import_exception!(numpy.linalg, LinAlgError);

pub fn to_exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        // This also unwraps an exception that a callback raised.
        Error::Io(error) => error.into(),
        Error::File(FileError::NotFound { path, reason }) => {
            PyFileNotFoundError::new_err((libc::ENOENT, reason, path.into_os_string()))
        }
        Error::File(FileError::Io { kind, .. }) => io::Error::new(kind, message).into(),
        Error::File(error) => PyValueError::new_err(error.format_message(format_keyword)),
        Error::Matrix { .. } | Error::Breakdown { .. } | Error::Indefinite(_) | Error::NotConverged { .. } => {
            LinAlgError::new_err(message)
        }
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::Cancelled => PyInterruptedError::new_err(message),
        Error::Unavailable { .. } | Error::NoDevice(_) | Error::Device(_) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// The keyword of `open_recording` for a field of `RecordingOptions`.
pub fn format_keyword(field: &str) -> String {
    let keyword = match field {
        "channel_count" => "channels",
        "sample_type" => "dtype",
        "is_channel_major" => "channel_major",
        "excluded_columns" => "exclude",
        _ => field.trim_end_matches("_file"),
    };
    format!("`{keyword}`")
}

/// Runs `function`. CubeCL panics when a driver fails, and `except Exception` does not catch PyO3's `PanicException`.
pub fn catch_panic<T>(function: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let result = catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::Device(message.unwrap_or("panic without a message").into()))
    });
    result.map_err(to_exception)
}

/// The value for `name` among the `choices` of `parameter`.
pub fn parse_choice<T: Copy>(parameter: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        PyValueError::new_err(format!("{parameter} must be one of {names:?}, not {name:?}"))
    })
}

pub fn parse_sample_type(name: &str) -> PyResult<SampleType> {
    name.parse().map_err(PyValueError::new_err)
}

/// Python passes options and stored objects as JSON.
pub fn from_json<T: DeserializeOwned>(name: &str, json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        PyValueError::new_err(format!("invalid {name}: {cause}"))
    })
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every serialised map has string keys")
}
