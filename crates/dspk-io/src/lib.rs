//! Recordings, probes and matrix files. This crate does not use a device.

mod banded;
mod error;
mod file;
mod inverse;
mod layout;
pub mod mtx;
pub mod npy;
pub mod output;
pub mod probe;
pub mod recording;

pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{ParseResult, WithPath, require};
pub use inverse::compute_pseudo_inverse;
pub use layout::{Layout, SampleType};
pub use probe::{Channel, Probe};
