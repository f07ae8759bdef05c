use std::path::PathBuf;

use crate::{SampleType, probe::PositionUnit};

/// How to open a recording. SpikeGLX and Open Ephys recordings need no field, and a field that contradicts
/// the header is an error.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordingOptions {
    /// Selects one of several streams by its name, or by a substring that no other name has.
    pub stream: Option<String>,
    /// The number of channels in each row, including sync channels. With `sample_rate`, it opens any binary
    /// file as a flat file.
    pub channel_count: Option<usize>,
    /// In Hz. Flat and `.npy` files need it.
    pub sample_rate: Option<f64>,
    /// The sample type of a flat file. The default is int16.
    pub sample_type: Option<SampleType>,
    /// The number of bytes to skip at the start of a flat file.
    pub header_bytes: Option<u64>,
    /// Whether a flat file stores all samples of one channel before those of the next.
    pub is_channel_major: bool,
    /// Uses the complete rows of a truncated file, with a warning.
    pub allow_truncated: bool,
    /// Disables the plausibility checks of flat files and probe files.
    pub skip_input_checks: bool,
    /// A Kilosort `.mat` or `.json`, a probeinterface `.json`, a `.npy` of positions, or a table. It replaces the
    /// header's positions, and selects the channels.
    pub probe_file: Option<PathBuf>,
    /// Replaces the unit that `probe_file` states or implies.
    pub position_unit: Option<PositionUnit>,
    /// A `.npy` with the shank of each channel.
    pub shanks_file: Option<PathBuf>,
    /// A `.npy` with the kind of each channel.
    pub kinds_file: Option<PathBuf>,
    /// A `.npy` mask that is true or 1 for each channel to exclude.
    pub bad_channels_file: Option<PathBuf>,
    /// The channels to exclude, as indices into a stored row.
    pub excluded_columns: Vec<usize>,
}
