//! The flags that select a recording and its channels.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use dspk_io::recording::MAX_STORED_CHANNELS;
use dspk_ops::{PositionUnit, RecordingOptions, RecordingWarning, signal::SampleType};

/// A parser of the sample types in `names`, which `--help` lists.
pub fn new_sample_type_parser(names: &'static [&'static str]) -> impl TypedValueParser<Value = SampleType> {
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

#[derive(Args)]
#[command(next_help_heading = "Recording")]
pub struct RecordingArguments {
    /// SpikeGLX .bin or .meta, Open Ephys directory or structure.oebin, .npy, or flat binary
    #[arg(value_name = "REC", help_heading = None)]
    pub path: PathBuf,
    /// The stream to open, if there are several: its name, or a unique substring of it
    #[arg(long)]
    stream: Option<String>,
    /// Number of channels in each row of a flat file, including sync channels
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
    /// Sample rate of a flat or .npy file
    #[arg(long, value_name = "HZ")]
    sample_rate: Option<f64>,
    /// Sample type of a flat file [default: int16]
    #[arg(long, ignore_case = true)]
    #[arg(value_parser = new_sample_type_parser(&["int16", "uint16", "int32", "float32", "float64"]))]
    dtype: Option<SampleType>,
    /// Number of bytes to skip at the start of a flat file
    #[arg(long, value_name = "N")]
    header_bytes: Option<u64>,
    /// The flat file stores all samples of one channel before those of the next
    #[arg(long)]
    channel_major: bool,
    /// Use the complete rows of a truncated file
    #[arg(long)]
    allow_truncated: bool,
    /// Use a flat file and positions as declared, even if their content suggests another layout or unit
    #[arg(long)]
    skip_input_checks: bool,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Channels")]
pub struct ProbeArguments {
    /// Kilosort .mat or JSON, probeinterface JSON, or a CSV of positions in µm
    #[arg(long, value_name = "FILE", group = "geometry")]
    probe: Option<PathBuf>,
    /// Positions in µm, of shape (channels, 2) or (channels, 3)
    #[arg(long, value_name = "XY.npy", group = "geometry")]
    positions: Option<PathBuf>,
    /// Unit of the positions in --probe or --positions, overriding the file's
    #[arg(long, value_name = "UNIT", requires = "geometry", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["um", "mm", "m"]).try_map(|name| name.parse::<PositionUnit>()))]
    position_unit: Option<PositionUnit>,
    /// The shank of each channel
    #[arg(long, value_name = "S.npy")]
    shanks: Option<PathBuf>,
    /// The kind of each channel, if channels differ in unit or noise level, as EEG and MEG do
    #[arg(long, value_name = "K.npy")]
    kinds: Option<PathBuf>,
    /// Channels to exclude, counted from 0 as in the file, such as 191,300-310
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_channel_range)]
    exclude: Vec<RangeInclusive<usize>>,
    /// A mask that is true or 1 for each channel to exclude
    #[arg(long, value_name = "MASK.npy")]
    bad_channels: Option<PathBuf>,
}

fn parse_channel_range(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse()?..=last.trim().parse()?;
    ensure!(!range.is_empty(), "the range runs backwards: its start is greater than its end");
    Ok(range)
}

impl ProbeArguments {
    pub fn list_files(&self) -> impl Iterator<Item = &Path> {
        let files = [&self.probe, &self.positions, &self.shanks, &self.kinds, &self.bad_channels];
        files.into_iter().filter_map(Option::as_deref)
    }
}

impl RecordingArguments {
    pub fn to_options(&self, probe: &ProbeArguments) -> RecordingOptions {
        // A longer range is an error, which names its end.
        let expand_range = |range: &RangeInclusive<usize>| range.clone().rev().take(MAX_STORED_CHANNELS);
        RecordingOptions {
            stream: self.stream.clone(),
            channel_count: self.channels,
            sample_rate: self.sample_rate,
            sample_type: self.dtype,
            header_bytes: self.header_bytes,
            is_channel_major: self.channel_major,
            allow_truncated: self.allow_truncated,
            skip_input_checks: self.skip_input_checks,
            probe_file: probe.probe.clone().or(probe.positions.clone()),
            position_unit: probe.position_unit,
            shanks_file: probe.shanks.clone(),
            kinds_file: probe.kinds.clone(),
            bad_channels_file: probe.bad_channels.clone(),
            excluded_columns: probe.exclude.iter().flat_map(expand_range).collect(),
        }
    }
}

/// The flag for a field of [`RecordingOptions`].
pub fn format_flag(option: &str) -> String {
    let name = match option {
        "channel_count" => "channels",
        "sample_type" => "dtype",
        "is_channel_major" => "channel_major",
        "excluded_columns" => "exclude",
        _ => option.trim_end_matches("_file"),
    };
    format!("--{}", name.replace('_', "-"))
}

pub fn format_warnings<'a>(warnings: impl IntoIterator<Item = &'a RecordingWarning>) -> Vec<String> {
    warnings.into_iter().map(|warning| warning.format_message(format_flag)).collect()
}
