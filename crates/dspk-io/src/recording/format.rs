//! Selects the format of a path, and validates its header against the options.

use std::path::Path;

use super::{
    RecordingMetadata, RecordingOptions, RecordingWarning, discovery,
    metadata::{check_channel_count, check_sample_rate},
    numpy, plausibility,
    probe_options::apply_probe_options,
    spikeglx,
};
use crate::{Channel, ErrorKind, ParseResult, Probe, Result, SampleType, WithPath, file::get_extension, require};

/// The relative difference up to which the option `sample_rate` agrees with a header's calibrated rate.
const SAMPLE_RATE_TOLERANCE: f64 = 1e-3;

/// The metadata of the recording at `path`, and its number of rows. If the data is missing, that is the number
/// which the header declares, if any.
pub fn inspect_recording(path: &Path, options: &RecordingOptions) -> Result<(RecordingMetadata, Option<u64>)> {
    let mut metadata = read_metadata(path, options)?;
    let sample_count = if metadata.data_path.exists() {
        Some(metadata.count_samples()?)
    } else {
        metadata.warnings.push(RecordingWarning::MissingData);
        metadata.get_declared_sample_count()
    };
    Ok((metadata, sample_count))
}

pub(super) fn read_metadata(path: &Path, options: &RecordingOptions) -> Result<RecordingMetadata> {
    let (is_directory, extension) = (path.metadata().with_path(path)?.is_dir(), get_extension(path));
    for (option, result) in [
        ("channel_count", options.channel_count.map_or(Ok(()), check_channel_count)),
        ("sample_rate", options.sample_rate.map_or(Ok(()), check_sample_rate)),
    ] {
        result.or_else(|reason| ErrorKind::InvalidOption(option).to_error(path, reason))?;
    }
    let is_in_path = |stream: &str| path.to_string_lossy().to_lowercase().contains(&stream.to_lowercase());
    let mut metadata = if is_directory || extension == "oebin" {
        discovery::select_stream(path, options.stream.as_deref())
    } else if let Some(stream) = options.stream.as_ref().filter(|stream| !is_in_path(stream)) {
        let reason = format!("it is a single stream, and not {stream:?}; only a directory has several");
        ErrorKind::InvalidOption("stream").to_error(path, reason)
    } else {
        match extension.as_str() {
            "meta" => spikeglx::read_metadata(path),
            "npy" => numpy::read_metadata(path, options),
            "cbin" => ErrorKind::UnsupportedFormat.to_error(path, "it is compressed: decompress it with mtscomp first"),
            _ => read_binary_metadata(path, options),
        }
    }?;
    check_options(&metadata, options)?;
    check_header_channels(&metadata.probe).with_path(path)?;
    if options.allow_truncated {
        metadata.accept_truncation();
    }
    apply_probe_options(&mut metadata, options)?;
    Ok(metadata)
}

/// The metadata of a data file, from an adjacent header or from `options`.
fn read_binary_metadata(path: &Path, options: &RecordingOptions) -> Result<RecordingMetadata> {
    let header = discovery::read_adjacent_header(path);
    let runs_checks = !matches!(header, Ok(Some(_))) && !options.skip_input_checks;
    if runs_checks {
        plausibility::check_format(path)?;
    }
    let (Some(channel_count), Some(sample_rate)) = (options.channel_count, options.sample_rate) else {
        let kind = ErrorKind::MissingOptions(&["channel_count", "sample_rate"]);
        return header?.map_or_else(|| kind.to_error(path, "no header was found beside it"), Ok);
    };
    let sample_type = options.sample_type.unwrap_or(SampleType::Int16);
    let mut metadata = RecordingMetadata {
        data_offset: options.header_bytes.unwrap_or(0),
        is_channel_major: options.is_channel_major,
        ..RecordingMetadata::new("flat binary", path, sample_type, channel_count, sample_rate)?
    };
    if let Ok(Some(header)) = header {
        check_options(&header, options)?;
        metadata.warnings.push(RecordingWarning::HeaderIgnored { format: header.format });
    }
    if runs_checks {
        plausibility::check_flat_file(&metadata)?;
    }
    Ok(metadata)
}

fn check_options(header: &RecordingMetadata, options: &RecordingOptions) -> Result<()> {
    let (option, header_value) = if options.channel_count.is_some_and(|count| count != header.stored_channel_count) {
        ("channel_count", format!("{} stored channels", header.stored_channel_count))
    } else if options.sample_rate.is_some_and(|rate| (rate / header.sample_rate - 1.0).abs() > SAMPLE_RATE_TOLERANCE) {
        ("sample_rate", format!("a sample rate of {} Hz", header.sample_rate))
    } else if options.sample_type.is_some_and(|sample_type| sample_type != header.sample_type) {
        ("sample_type", format!("{} samples", header.sample_type))
    } else if options.header_bytes.is_some_and(|size| size != header.data_offset) {
        ("header_bytes", format!("samples that start at byte {}", header.data_offset))
    } else if options.is_channel_major && !header.is_channel_major {
        ("is_channel_major", "interleaved channels".into())
    } else {
        return Ok(());
    };
    let reason = format!("its {} header gives {header_value}, which contradicts the options", header.format);
    ErrorKind::InvalidOption(option).to_error(&header.data_path, reason)
}

fn check_header_channels(probe: &Probe) -> ParseResult<()> {
    for Channel { column, position, microvolts_per_count, .. } in &probe.channels {
        let is_finite = position.iter().flatten().all(|x| x.is_finite());
        require!(is_finite, "its header gives channel {column} a position that is not finite");
        let gain = microvolts_per_count.unwrap_or(1.0);
        require!(gain.is_normal(), "its header gives channel {column} a gain of {gain} µV per count");
    }
    Ok(())
}
