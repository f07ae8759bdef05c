//! Applies the probe file, the per-channel files and the exclusions to a header's channels.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::{RecordingMetadata, RecordingOptions, RecordingWarning, plausibility};
use crate::{
    Channel, ErrorKind, ParseResult, Result, WithPath, npy,
    probe::{convert_labels, read_probe},
    require,
};

pub(super) fn apply_probe_options(metadata: &mut RecordingMetadata, options: &RecordingOptions) -> Result<()> {
    let stored_count = metadata.stored_channel_count;
    if let Some(path) = &options.probe_file {
        let channels = read_probe(path, options.position_unit)?.channels;
        if !options.skip_input_checks {
            plausibility::check_probe_file(path, &channels)?;
        }
        check_columns(&channels, stored_count).with_path(path)?;
        replace_channels(metadata, channels);
    }
    let channels = &mut metadata.probe.channels;
    let read_labels = |path: &Option<PathBuf>| {
        let values = path.as_ref().map(|path| read_channel_values(path, channels, stored_count)).transpose()?;
        Ok(convert_labels(&values.iter().flatten().map(i64::to_string).collect::<Vec<_>>()))
    };
    let (shanks, kinds) = (read_labels(&options.shanks_file)?, read_labels(&options.kinds_file)?);
    channels.iter_mut().zip(shanks).for_each(|(channel, shank)| channel.shank = shank);
    channels.iter_mut().zip(kinds).for_each(|(channel, kind)| channel.kind = kind);

    if let Some(path) = &options.bad_channels_file {
        let mask = read_channel_values(path, channels, stored_count)?;
        if let Some(value) = mask.iter().find(|value| !matches!(value, 0 | 1)) {
            let reason = format!("the mask of bad channels contains {value}, not 0 or 1, so it may be a list");
            return ErrorKind::MissingOptions(&["excluded_columns"]).to_error(path, reason);
        }
        channels.iter_mut().zip(mask).for_each(|(channel, value)| channel.excluded |= value == 1);
    }
    let excluded_columns: HashSet<_> = options.excluded_columns.iter().copied().collect();
    if let Some(column) = excluded_columns.iter().max().filter(|&&column| column >= stored_count) {
        let reason = format!("channel {column} cannot be excluded: the recording has {stored_count}, counted from 0");
        return ErrorKind::InvalidOption("excluded_columns").to_error(&metadata.data_path, reason);
    }
    channels.iter_mut().for_each(|channel| channel.excluded |= excluded_columns.contains(&channel.column));
    Ok(())
}

fn check_columns(channels: &[Channel], stored_count: usize) -> ParseResult<()> {
    let mut columns = HashSet::new();
    for &Channel { column, .. } in channels {
        let is_stored = column < stored_count;
        require!(is_stored, "it lists channel {column}, counted from 0, but the recording has {stored_count} channels");
        require!(columns.insert(column), "it lists channel {column} twice");
    }
    Ok(())
}

/// Replaces the header's channels by `channels`, but retains its gains, delays and reference sites.
fn replace_channels(metadata: &mut RecordingMetadata, mut channels: Vec<Channel>) {
    let by_column: HashMap<_, _> = metadata.probe.channels.iter().map(|channel| (channel.column, *channel)).collect();
    let has_shanks = channels.iter().any(|channel| channel.shank != channels[0].shank);
    for channel in &mut channels {
        let Some(&header) = by_column.get(&channel.column) else {
            metadata.has_delays = false;
            continue;
        };
        let shank = if has_shanks || header.position.is_none() { channel.shank } else { header.shank };
        *channel =
            Channel { position: channel.position, shank, excluded: channel.excluded || header.excluded, ..header };
    }
    metadata.warnings.retain(|warning| !matches!(warning, RecordingWarning::MissingGeometry { .. }));
    let (listed_count, neural_count) = (channels.len(), by_column.len());
    if listed_count < neural_count {
        let is_prefix = channels.iter().all(|channel| channel.column < listed_count);
        metadata.warnings.push(RecordingWarning::PartialProbe { listed_count, neural_count, is_prefix });
    }
    metadata.probe.channels = channels;
}

/// One value for each of `channels`, from a file with one for each of them or one for each stored channel.
fn read_channel_values(path: &Path, channels: &[Channel], stored_count: usize) -> Result<Vec<i64>> {
    let values = npy::read_integers(path)?;
    match values.len() {
        len if len == channels.len() => Ok(values),
        len if len == stored_count => Ok(channels.iter().map(|channel| values[channel.column]).collect()),
        len => Err(format!("it has {len} values, for {} channels", channels.len())).with_path(path),
    }
}
