use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use dspk_io::{npy, output::AtomicOutput};
use dspk_ops::{
    Probe, Recording,
    events::{Exclusion, PeakOptions, Peaks, Sign, detect_peaks},
};
use serde_json::json;

use super::{
    common::{OpenDevice, OverwriteArguments},
    fitting::{FitArguments, print_warnings},
};
use crate::{
    process::{print_line, print_note},
    progress,
    report::{new_report, record_invalid_samples},
};

const TIMES_FILE: &str = "spike_times.npy";
const CHANNELS_FILE: &str = "spike_channels.npy";
const AMPLITUDES_FILE: &str = "spike_amplitudes.npy";
/// Not `report.json`, so that `detect` and `whiten` can share a directory.
const REPORT_FILE: &str = "detect_report.json";

#[derive(Args)]
pub struct Arguments {
    /// Output directory for the spikes' times, channels and amplitudes, and a report
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    overwrite: OverwriteArguments,
    #[command(flatten)]
    detection: DetectOptions,
    #[command(flatten)]
    input: FitArguments,
}

#[derive(Clone, Copy, ValueEnum)]
enum SignName {
    #[value(alias = "negative")]
    Neg,
    #[value(alias = "positive")]
    Pos,
    Both,
}

#[derive(Args)]
#[command(next_help_heading = "Detection")]
struct DetectOptions {
    /// Detection threshold, in noise levels
    #[arg(long, value_name = "SIGMAS", default_value_t = PeakOptions::default().threshold)]
    threshold: f64,
    /// Polarity of the peaks
    #[arg(long, ignore_case = true, default_value = "neg")]
    sign: SignName,
    /// Keep only the largest peak within this time before and after
    #[arg(long, value_name = "MS", default_value_t = PeakOptions::default().exclusion_ms)]
    exclusion_ms: f64,
    /// And within this distance [default: 50, given positions]
    #[arg(long, value_name = "UM")]
    exclusion_radius: Option<f64>,
    /// Detect on each channel independently, so that one spike can give a peak on several
    #[arg(long, conflicts_with = "exclusion_radius")]
    by_channel: bool,
    /// Detect on the filtered and referenced samples
    #[arg(long, conflicts_with_all = ["mode", "neighbourhood", "epsilon"])]
    no_whitening: bool,
}

impl DetectOptions {
    fn to_peak_options(&self, probe: &Probe) -> PeakOptions {
        let exclusion = match self.exclusion_radius {
            Some(radius) => Exclusion::Radius(radius),
            None if self.by_channel || !probe.has_geometry() => Exclusion::ByChannel,
            None => PeakOptions::default().exclusion,
        };
        let sign = match self.sign {
            SignName::Neg => Sign::Negative,
            SignName::Pos => Sign::Positive,
            SignName::Both => Sign::Both,
        };
        PeakOptions { threshold: self.threshold, sign, exclusion, exclusion_ms: self.exclusion_ms }
    }
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let start = Instant::now();
    let mut input = arguments.input.open()?;
    let (layout, options) = (input.recording.layout(), arguments.detection.to_peak_options(&input.probe));
    options.check(&input.probe, layout.sample_rate)?;
    if !input.probe.has_geometry() && !arguments.detection.by_channel {
        let note = "the channels have no positions, so one spike can be detected on several channels";
        print_note(note);
        input.notes.push(note.into());
    }
    let names = [TIMES_FILE, CHANNELS_FILE, AMPLITUDES_FILE, REPORT_FILE];
    let outputs = arguments.overwrite.stage_files(&arguments.output, &names, &input.list_files())?;

    let device = open_device()?;
    let (recording, probe, plan) = (&input.recording, &input.probe, input.plan_fit(&device)?);
    let (pipeline, fit) = if arguments.detection.no_whitening {
        (plan.conditioning(&device)?, plan.report().clone())
    } else {
        let whitener = input.fit_whitener(&device, &plan)?.0;
        (whitener.on(&device)?.pipeline().clone(), whitener.report().clone())
    };
    print_warnings(&fit);
    let detection = detect_peaks(&pipeline, recording, probe, &options, &mut progress::new_bar("Detecting"))?;
    ensure!(
        !detection.noise_stretches.is_empty(),
        "the recording is flat in every sample range for measuring its noise"
    );
    let peaks = &detection.peaks;

    let mut report = new_report(&device, recording, &input.notes);
    report["spikes"] = peaks.len().into();
    report["whitened"] = (!arguments.detection.no_whitening).into();
    report["detection"] = json!(options);
    report["channel_map"] = probe.channels.iter().map(|channel| channel.column).collect();
    report["noise_levels"] = json!(detection.noise_levels);
    report["noise_stretches"] = json!(detection.noise_stretches);
    report["noise_changes"] = json!(detection.noise_changes);
    record_invalid_samples(&detection.invalid_samples, &mut report);
    report["fit"] = input.serialize_report(&fit)?;
    write_peaks(peaks, probe, &outputs)?;
    outputs.write(REPORT_FILE, format!("{report:#}\n"))?;
    outputs.finish()?;
    print_line(format_args!(
        "Found {} spikes on {} channels, {:.1} s long, in {:.1} s on {device}. See {}",
        peaks.len(),
        fit.live_channels,
        layout.samples as f64 / layout.sample_rate,
        start.elapsed().as_secs_f64(),
        arguments.output.display(),
    ))
}

/// Channels are counted as in the recording, regardless of the probe's order and omissions.
fn write_peaks(peaks: &Peaks, probe: &Probe, outputs: &AtomicOutput) -> Result<()> {
    let times: Vec<_> = peaks.samples.iter().map(|&sample| sample as i64).collect();
    let columns: Vec<_> = peaks.channels.iter().map(|&index| probe.channels[index as usize].column as i32).collect();
    npy::write(&outputs.get_staging_path(TIMES_FILE), &times, &[peaks.len()])?;
    npy::write(&outputs.get_staging_path(CHANNELS_FILE), &columns, &[peaks.len()])?;
    Ok(npy::write(&outputs.get_staging_path(AMPLITUDES_FILE), &peaks.amplitudes, &[peaks.len()])?)
}
