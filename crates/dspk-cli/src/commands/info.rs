use std::collections::BTreeSet;

use anyhow::Result;
use clap::Args;
use dspk_ops::{Channel, RecordingMetadata, check_probe, inspect_recording};
use serde_json::{Value, json};

use crate::{
    input::{ProbeArguments, RecordingArguments, format_warnings},
    process::print_line,
};

#[derive(Args)]
pub struct Arguments {
    /// Print JSON, with the position, shank and gain of every channel
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recording: RecordingArguments,
    #[command(flatten)]
    probe: ProbeArguments,
}

pub fn run(Arguments { json, recording, probe }: &Arguments) -> Result<()> {
    let (metadata, sample_count) = inspect_recording(&recording.path, &recording.to_options(probe))?;
    check_probe(&metadata.probe, metadata.stored_channel_count)?;
    print_line(if *json { format!("{:#}", to_json(&metadata, sample_count)) } else { to_text(&metadata, sample_count) })
}

/// The `field` of every channel, or `None` if any channel lacks it.
fn collect_field<T>(metadata: &RecordingMetadata, field: impl Fn(&Channel) -> Option<T>) -> Option<Vec<T>> {
    metadata.probe.channels.iter().map(field).collect()
}

fn list_excluded_columns(metadata: &RecordingMetadata) -> Vec<usize> {
    metadata.probe.channels.iter().filter(|channel| channel.excluded).map(|channel| channel.column).collect()
}

fn to_json(metadata: &RecordingMetadata, sample_count: Option<u64>) -> Value {
    let is_planar = metadata.probe.channels.iter().filter_map(|channel| channel.position).all(|[.., z]| z == 0.0);
    let axis_count = if is_planar { 2 } else { 3 };
    json!({
        "version": 1,
        "format": metadata.format,
        "data": metadata.data_path.display().to_string(),
        "dtype": metadata.sample_type,
        "channels": metadata.probe.channels.len(),
        "stored_channels": metadata.stored_channel_count,
        "sample_rate": metadata.sample_rate,
        "samples": sample_count,
        "columns": collect_field(metadata, |channel| Some(channel.column)),
        "positions": collect_field(metadata, |channel| Some(channel.position?[..axis_count].to_vec())),
        "shanks": collect_field(metadata, |channel| Some(channel.shank)),
        "microvolts_per_count": collect_field(metadata, |channel| channel.microvolts_per_count),
        "delays": collect_field(metadata, |channel| metadata.has_delays.then_some(channel.delay)),
        "excluded_channels": list_excluded_columns(metadata),
        "notes": format_warnings(&metadata.warnings),
    })
}

fn format_range(values: Option<Vec<f64>>) -> Option<String> {
    let (min, max) =
        values?.into_iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), x| (min.min(x), max.max(x)));
    Some(if min == max { format!("{}", min as f32) } else { format!("{} to {}", min as f32, max as f32) })
}

fn to_text(metadata: &RecordingMetadata, sample_count: Option<u64>) -> String {
    let RecordingMetadata { probe, stored_channel_count, sample_type, sample_rate, .. } = metadata;
    let shanks: BTreeSet<_> = probe.channels.iter().map(|channel| channel.shank).collect();
    let [x, y] = [0, 1].map(|axis| format_range(collect_field(metadata, |channel| Some(channel.position?[axis]))));
    let gain = format_range(collect_field(metadata, |channel| channel.microvolts_per_count));
    let neural_count = probe.channels.len();
    let rows = [
        ("Format", Some(metadata.format.to_owned())),
        ("Samples in", Some(metadata.data_path.display().to_string())),
        ("Channels", Some(format!("{neural_count} neural, of {stored_channel_count} stored as {sample_type}"))),
        ("Sample rate", Some(format!("{sample_rate} Hz"))),
        ("Length", sample_count.map(|count| format!("{count} samples, {:.3} s", count as f64 / sample_rate))),
        ("Shanks", Some(shanks.len().to_string())),
        ("Positions", x.zip(y).map(|(x, y)| format!("x {x} µm, y {y} µm"))),
        ("Gain", gain.map(|gain| format!("{gain} µV per count"))),
        ("Excluded", Some(format!("{:?}", list_excluded_columns(metadata)))),
    ];
    let notes = format_warnings(&metadata.warnings).into_iter().map(|note| ("Note", Some(note)));
    let format_row =
        |(label, value): (&str, Option<String>)| format!("{label:12} {}", value.unwrap_or("unknown".into()));
    rows.into_iter().chain(notes).map(format_row).collect::<Vec<_>>().join("\n")
}
