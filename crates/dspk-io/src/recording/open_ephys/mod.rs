//! Open Ephys binary: a `structure.oebin` that lists streams, each with a `continuous.dat` of int16.

mod settings;
mod stream;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use stream::{Stream, StreamChannel};

use super::{RecordingMetadata, RecordingWarning, metadata::DeclaredSize};
use crate::{Channel, Result, SampleType, WithPath, file, npy::Header};

#[derive(Deserialize)]
pub(super) struct Structure {
    #[serde(skip)]
    path: PathBuf,
    pub continuous: Vec<Stream>,
}

impl Structure {
    pub fn read(path: &Path) -> Result<Self> {
        let structure = serde_json::from_str(&file::read_text(path, file::MAX_DOCUMENT_MIB)?)
            .map_err(|error| format!("it is not a complete Open Ephys header: {error}"));
        Ok(Self { path: std::path::absolute(path).with_path(path)?, ..structure.with_path(path)? })
    }

    pub fn get_data_path(&self, stream: &Stream) -> PathBuf {
        self.path.with_file_name("continuous").join(stream.get_directory_name()).join("continuous.dat")
    }

    pub fn read_metadata(&self, stream: &Stream) -> Result<RecordingMetadata> {
        let (name, count, listed_count) = (stream.get_directory_name(), stream.num_channels, stream.channels.len());
        if listed_count != count {
            return Err(format!("stream {name} has num_channels {count}, but lists {listed_count}"))
                .with_path(&self.path);
        }
        let data_path = self.get_data_path(stream);
        let mut metadata =
            RecordingMetadata::new("Open Ephys binary", &data_path, SampleType::Int16, count, stream.sample_rate)?;
        let neural_entries = stream.channels.iter().enumerate().filter(|(_, entry)| entry.is_neural());
        let to_channel = |(column, entry): (usize, &StreamChannel)| Channel {
            column,
            microvolts_per_count: Some(entry.get_microvolts_per_count()),
            ..Channel::default()
        };
        metadata.probe.channels = neural_entries.map(to_channel).collect();
        if metadata.probe.channels.is_empty() {
            return Err(format!("stream {name} has no neural channels")).with_path(&self.path);
        }
        if let Err(cause) = settings::apply_geometry(&self.path, stream, &mut metadata) {
            let reason = format!("no geometry was found ({cause})");
            metadata.warnings.push(RecordingWarning::MissingGeometry { reason });
        }
        metadata.set_declared_size(read_declared_size(&metadata));
        Ok(metadata)
    }
}

/// Open Ephys updates the header of the sample numbers when recording stops, so after a crash its count is too low.
fn read_declared_size(metadata: &RecordingMetadata) -> DeclaredSize {
    let read_header = |name| Header::read(&metadata.data_path.with_file_name(name)).ok();
    let Some(header) = ["sample_numbers.npy", "timestamps.npy"].into_iter().find_map(read_header) else {
        return DeclaredSize::Unknown;
    };
    let bytes = header.shape.first().map_or(0, |&count| (count as u64).saturating_mul(metadata.get_row_bytes()));
    let is_stale = metadata.data_path.metadata().is_ok_and(|file| bytes < file.len());
    if is_stale { DeclaredSize::Unfinished } else { DeclaredSize::Bytes(bytes) }
}
