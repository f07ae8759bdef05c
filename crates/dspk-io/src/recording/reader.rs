//! Reads the samples of a recording.

use std::{fs::File, io, path::Path};

use rayon::prelude::*;

use super::{RecordingMetadata, RecordingOptions, RecordingWarning, format::read_metadata};
use crate::{Layout, Probe, Result, WithPath, file::read_exact_at};

/// Chunks are read in parallel, since one core copies from the page cache more slowly than a GPU's bus transfers.
const CHUNK_BYTES: usize = 4 << 20;

/// A recording on disk in any supported format, open for reading only.
#[derive(Debug)]
pub struct FileRecording {
    file: File,
    metadata: RecordingMetadata,
    sample_count: u64,
}

impl FileRecording {
    /// Opens the recording at `path`, which is a data file, a header or a directory, and checks its size.
    pub fn open(path: &Path, options: &RecordingOptions) -> Result<Self> {
        let metadata = read_metadata(path, options)?;
        let file = File::open(&metadata.data_path).with_path(&metadata.data_path)?;
        Ok(Self { file, sample_count: metadata.count_samples()?, metadata })
    }

    /// The sample type and the dimensions of the stored rows.
    pub fn get_layout(&self) -> Layout {
        let RecordingMetadata { sample_type, stored_channel_count, sample_rate, .. } = self.metadata;
        Layout { sample_type, channels: stored_channel_count, samples: self.sample_count, sample_rate }
    }

    /// The neural channels, with their positions, shanks, exclusions, gains and delays.
    pub fn get_probe(&self) -> &Probe {
        &self.metadata.probe
    }

    /// The format, the data path and the other properties from the header.
    pub fn get_metadata(&self) -> &RecordingMetadata {
        &self.metadata
    }

    /// The conditions to report to the user. The library prints nothing.
    pub fn get_warnings(&self) -> &[RecordingWarning] {
        &self.metadata.warnings
    }

    /// Fills `bytes` with complete rows, starting at `first_row`. Several threads may call it at once.
    pub fn read_rows(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (len, row_bytes, sample_count) = (bytes.len() as u64, self.metadata.get_row_bytes(), self.sample_count);
        let result = if len.is_multiple_of(row_bytes) && first_row.saturating_add(len / row_bytes) <= sample_count {
            self.read_rows_in_range(first_row, bytes)
        } else {
            let reason = format!("cannot read {len} bytes at row {first_row} of {sample_count} {row_bytes}-byte rows");
            Err(io::Error::new(io::ErrorKind::InvalidInput, reason))
        };
        result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.metadata.data_path.display())))
    }

    fn read_rows_in_range(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        let RecordingMetadata { data_offset, stored_channel_count, is_channel_major, sample_type, .. } = self.metadata;
        let read_chunks = |bytes: &mut [u8], chunk_bytes: usize, start: u64, stride: u64| {
            (bytes.par_chunks_mut(chunk_bytes.max(1)).enumerate()).try_for_each(|(index, chunk)| {
                read_exact_at(&self.file, data_offset + start + index as u64 * stride, chunk)
            })
        };
        if !is_channel_major {
            return read_chunks(bytes, CHUNK_BYTES, first_row * self.metadata.get_row_bytes(), CHUNK_BYTES as u64);
        }
        let (size, column_bytes) = (sample_type.get_byte_count(), bytes.len() / stored_channel_count);
        let mut columns = vec![0; bytes.len()];
        read_chunks(&mut columns, column_bytes, first_row * size as u64, self.sample_count * size as u64)?;
        bytes.par_chunks_mut(stored_channel_count * size).enumerate().for_each(|(sample, row)| {
            for (channel, value) in row.chunks_exact_mut(size).enumerate() {
                value.copy_from_slice(&columns[channel * column_bytes + sample * size..][..size]);
            }
        });
        Ok(())
    }
}
