//! Sources of samples: the `Recording` trait, arrays in memory, and files.

use std::{io, path::Path};

use dspk_core::{Buffer, Device, Error, FileError, Result, checks::check_parameter, copy_parallel};
use dspk_io::ErrorKind;
pub use dspk_io::{
    Layout,
    probe::PositionUnit,
    recording::{FileRecording, RecordingMetadata, RecordingOptions, RecordingWarning},
};

use crate::signal::Sample;

/// A recording of any length that can be read in blocks, from several threads at once.
pub trait Recording: Sync {
    /// The sample type and the dimensions.
    fn layout(&self) -> Layout;

    /// Fills `bytes` with complete rows, starting at `first_row`. An error aborts the calling operation.
    fn read(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// The `len` bytes that start at `first_row`, on `device`. A recording that is already on the device can
    /// bypass [`read`](Self::read).
    fn load(&self, device: &Device, first_row: u64, len: usize) -> Result<Buffer<u8>> {
        Buffer::from_fill_fn(device, &[len], |bytes| self.read(first_row, bytes))
    }
}

/// A recording in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Samples<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl<'a> Samples<'a> {
    /// `data` is row-major, of shape (samples, `channel_count`).
    pub fn new<S: Sample>(data: &'a [S], channel_count: usize, sample_rate: f64) -> Result<Self> {
        let has_complete_rows = channel_count > 0 && data.len().is_multiple_of(channel_count);
        let expected = format_args!("a positive divisor of the data length {}", data.len());
        check_parameter(has_complete_rows, "the number of channels", channel_count, expected)?;
        let samples = (data.len() / channel_count) as u64;
        let layout = Layout { sample_type: S::TYPE, channels: channel_count, samples, sample_rate };
        Ok(Self { bytes: bytemuck::cast_slice(data), layout })
    }
}

impl Recording for Samples<'_> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn read(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        let start = (first_row as usize).saturating_mul(self.layout.get_row_bytes());
        let source = self.bytes.get(start..start.saturating_add(bytes.len())).ok_or(io::ErrorKind::UnexpectedEof)?;
        copy_parallel(source, bytes);
        Ok(())
    }
}

impl Recording for FileRecording {
    fn layout(&self) -> Layout {
        self.get_layout()
    }

    fn read(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_rows(first_row, bytes)
    }
}

/// Opens a SpikeGLX, Open Ephys binary, `.npy` or flat binary recording, as the `dspk` command does.
///
/// `path` is a data file, a header, or a directory above them. The result is a [`Recording`] of all stored channels,
/// and its [probe](FileRecording::get_probe) selects the neural ones. Every failure is an [`Error::File`].
///
/// ```no_run
/// use dspk_ops::{Device, RecordingOptions, WhitenOptions, Whitener, open_recording};
///
/// let recording = open_recording("run_g0_t0.imec0.ap.bin", &RecordingOptions::default())?;
/// let device = Device::from_name("auto")?;
/// let whitener = Whitener::fit(&device, &recording, recording.get_probe(), &WhitenOptions::default())?;
/// # Ok::<(), dspk_ops::Error>(())
/// ```
pub fn open_recording(path: impl AsRef<Path>, options: &RecordingOptions) -> Result<FileRecording> {
    FileRecording::open(path.as_ref(), options).map_err(convert_file_error)
}

/// The metadata that [`open_recording`] gives, and the number of rows if it is known. A header without its data
/// is enough: the number is then the one that it declares.
pub fn inspect_recording(
    path: impl AsRef<Path>, options: &RecordingOptions,
) -> Result<(RecordingMetadata, Option<u64>)> {
    dspk_io::recording::inspect_recording(path.as_ref(), options).map_err(convert_file_error)
}

/// dspk-core and dspk-io do not depend on each other, so neither can implement `From`.
fn convert_file_error(dspk_io::Error { kind, path, reason }: dspk_io::Error) -> Error {
    Error::File(match kind {
        ErrorKind::Io(io::ErrorKind::NotFound) => FileError::NotFound { path, reason },
        ErrorKind::Io(kind) => FileError::Io { path, reason, kind },
        ErrorKind::OutputExists | ErrorKind::OutputConflict => {
            FileError::Io { path, reason, kind: io::ErrorKind::AlreadyExists }
        }
        ErrorKind::Malformed => FileError::Malformed { path, reason },
        ErrorKind::UnsupportedFormat => FileError::UnsupportedFormat { path, reason },
        ErrorKind::MissingOptions(options) => FileError::MissingOptions { path, reason, options },
        ErrorKind::InvalidOption(option) => FileError::InvalidOption { path, reason, option },
        ErrorKind::AmbiguousStream(streams) => FileError::AmbiguousStream { path, reason, streams },
        ErrorKind::Truncated { expected_bytes, actual_bytes, is_recoverable } => {
            FileError::Truncated { path, reason, expected_bytes, actual_bytes, is_recoverable }
        }
        ErrorKind::PartialRow => FileError::PartialRow { path, reason },
        ErrorKind::Implausible { option, value } => FileError::Implausible { path, reason, option, value },
    })
}
