//! The properties of a recording that are known without reading its samples.

use std::path::{Path, PathBuf};

use super::RecordingWarning;
use crate::{ErrorKind, ParseResult, Probe, Result, SampleType, WithPath, require};

/// The maximum number of channels in a row of a recording.
pub const MAX_STORED_CHANNELS: usize = 1 << 16;

/// The properties of a recording, from its header and the options.
#[derive(Clone, Debug)]
pub struct RecordingMetadata {
    /// The name of the format, for display.
    pub format: &'static str,
    /// The location of the samples, as opposed to the header. It need not exist.
    pub data_path: PathBuf,
    /// The type of each sample.
    pub sample_type: SampleType,
    /// The number of channels in each row, including sync and auxiliary channels.
    pub stored_channel_count: usize,
    /// In Hz.
    pub sample_rate: f64,
    /// The neural channels.
    pub probe: Probe,
    /// Whether the sampling delay of every channel of `probe` is known. An unknown delay is 0.
    pub has_delays: bool,
    /// The conditions to report to the user.
    pub warnings: Vec<RecordingWarning>,
    pub(super) declared_size: DeclaredSize,
    /// In bytes.
    pub(super) data_offset: u64,
    pub(super) is_channel_major: bool,
}

/// The size of the data according to the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DeclaredSize {
    Bytes(u64),
    /// The acquisition did not finish, so the last row may be incomplete.
    Unfinished,
    Unknown,
}

pub(super) fn check_channel_count(channel_count: usize) -> ParseResult<()> {
    let is_valid = (1..=MAX_STORED_CHANNELS).contains(&channel_count);
    require!(is_valid, "a recording has from 1 to {MAX_STORED_CHANNELS} channels, not {channel_count}");
    Ok(())
}

pub(super) fn check_sample_rate(sample_rate: f64) -> ParseResult<()> {
    require!(sample_rate > 0.0 && sample_rate.is_finite(), "the sample rate must be positive, not {sample_rate}");
    Ok(())
}

impl RecordingMetadata {
    /// Metadata in which every channel is neural, and has no geometry, gain or delay.
    pub(super) fn new(
        format: &'static str, data_path: &Path, sample_type: SampleType, stored_channel_count: usize, sample_rate: f64,
    ) -> Result<Self> {
        check_channel_count(stored_channel_count).and(check_sample_rate(sample_rate)).with_path(data_path)?;
        Ok(Self {
            format,
            data_path: data_path.to_owned(),
            sample_type,
            stored_channel_count,
            sample_rate,
            probe: Probe::from_channel_count(stored_channel_count),
            has_delays: false,
            warnings: Vec::new(),
            declared_size: DeclaredSize::Unknown,
            data_offset: 0,
            is_channel_major: false,
        })
    }

    pub(super) fn get_row_bytes(&self) -> u64 {
        (self.stored_channel_count * self.sample_type.get_byte_count()) as u64
    }

    /// The number of values from one sample of a channel to the next.
    pub(super) fn get_sample_stride(&self) -> usize {
        if self.is_channel_major { 1 } else { self.stored_channel_count }
    }

    pub(super) fn set_declared_size(&mut self, size: DeclaredSize) {
        self.declared_size = size;
        self.warnings.extend((size == DeclaredSize::Unfinished).then_some(RecordingWarning::UnfinishedAcquisition));
    }

    /// The number of rows that the header declares, if any.
    pub(super) fn get_declared_sample_count(&self) -> Option<u64> {
        let DeclaredSize::Bytes(bytes) = self.declared_size else { return None };
        Some(bytes / self.get_row_bytes())
    }

    fn get_available_bytes(&self) -> Result<u64> {
        Ok(self.data_path.metadata().with_path(&self.data_path)?.len().saturating_sub(self.data_offset))
    }

    /// Limits a truncated recording to its complete rows, with a warning.
    pub(super) fn accept_truncation(&mut self) {
        let Ok(available_bytes) = self.get_available_bytes() else { return };
        let is_truncated = match self.declared_size {
            DeclaredSize::Bytes(expected_bytes) => available_bytes < expected_bytes,
            DeclaredSize::Unknown => !available_bytes.is_multiple_of(self.get_row_bytes()),
            DeclaredSize::Unfinished => false,
        };
        if is_truncated && !self.is_channel_major {
            self.declared_size = DeclaredSize::Unfinished;
            self.warnings.push(RecordingWarning::Truncated { sample_count: available_bytes / self.get_row_bytes() });
        }
    }

    /// The number of rows in the data. Fails if the size of the data contradicts the metadata.
    pub(super) fn count_samples(&self) -> Result<u64> {
        let (actual_bytes, row_bytes, path) = (self.get_available_bytes()?, self.get_row_bytes(), &self.data_path);
        match self.declared_size {
            DeclaredSize::Bytes(expected_bytes) if actual_bytes < expected_bytes => {
                let is_recoverable = !self.is_channel_major;
                let reason = format!(
                    "it is truncated: its header states {expected_bytes} bytes, and it has {actual_bytes}{}",
                    if is_recoverable { "" } else { "; it stores one channel after another, so no row is complete" }
                );
                ErrorKind::Truncated { expected_bytes, actual_bytes, is_recoverable }.to_error(path, reason)
            }
            DeclaredSize::Bytes(expected_bytes) if actual_bytes > expected_bytes => Err(format!(
                "its header states {expected_bytes} bytes, but it has {actual_bytes}: they may not belong together"
            ))
            .with_path(path),
            DeclaredSize::Bytes(_) | DeclaredSize::Unknown if !actual_bytes.is_multiple_of(row_bytes) => {
                let Self { stored_channel_count, sample_type, .. } = self;
                let row = format!("{stored_channel_count} {sample_type} channels");
                let reason = format!("its size, {actual_bytes} bytes, is not a whole number of rows of {row}");
                ErrorKind::PartialRow.to_error(path, reason)
            }
            _ if actual_bytes < row_bytes => Err("it contains no samples").with_path(path),
            _ => Ok(actual_bytes / row_bytes),
        }
    }
}
