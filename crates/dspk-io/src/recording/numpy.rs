//! A recording saved as a NumPy array.

use std::path::Path;

use super::{RecordingMetadata, RecordingOptions, metadata::DeclaredSize};
use crate::{ErrorKind, Result, SampleType, WithPath, npy::Header};

pub(super) fn read_metadata(path: &Path, options: &RecordingOptions) -> Result<RecordingMetadata> {
    let header = Header::read(path)?;
    let sample_type = match header.dtype.as_str() {
        "<i2" => SampleType::Int16,
        "<u2" => SampleType::Uint16,
        "<i4" => SampleType::Int32,
        "<f4" => SampleType::Float32,
        "<f8" => SampleType::Float64,
        dtype => {
            let reason = format!("its type is {dtype}, not little-endian int16, uint16, int32, float32 or float64");
            return ErrorKind::UnsupportedFormat.to_error(path, reason);
        }
    };
    let &[row_count, column_count] = &header.shape[..] else {
        return Err(format!("expected shape (samples, channels), got {:?}", header.shape)).with_path(path);
    };
    if options.channel_count.is_none() && column_count > row_count {
        let reason = format!("its shape is ({row_count}, {column_count}), so the channel axis is ambiguous");
        return ErrorKind::MissingOptions(&["channel_count"]).to_error(path, reason);
    }
    let Some(sample_rate) = options.sample_rate else {
        return ErrorKind::MissingOptions(&["sample_rate"]).to_error(path, "a .npy file has no sample rate");
    };
    let is_transposed = options.channel_count == Some(row_count) && row_count != column_count;
    let channel_count = if is_transposed { row_count } else { column_count };
    Ok(RecordingMetadata {
        declared_size: header.compute_declared_bytes().map_or(DeclaredSize::Unknown, DeclaredSize::Bytes),
        data_offset: header.data_offset,
        is_channel_major: header.is_fortran != is_transposed,
        ..RecordingMetadata::new("npy", path, sample_type, channel_count, sample_rate)?
    })
}
