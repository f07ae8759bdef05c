//! Probes, and their file formats: Kilosort, probeinterface, `.npy` and text tables.

mod channel;
mod format;
mod json;
mod kilosort;
mod labels;
mod matlab;
mod table;
mod unit;

pub use channel::{Channel, Probe};
pub use format::read_probe;
pub(crate) use labels::convert_labels;
pub use unit::PositionUnit;
