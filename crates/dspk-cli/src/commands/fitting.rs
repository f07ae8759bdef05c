//! Fits a whitener from the command's arguments, for `whiten` and `detect`.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use dspk_ops::{
    CovarianceAccumulator, Device, FileRecording, Probe, WhitenOptions, Whitener, check_probe, open_recording,
    whiten::{FitPlan, Preset, Report},
};
use serde_json::Value;

use super::fit_options::FitOptions;
use crate::{
    input::{ProbeArguments, RecordingArguments, format_warnings},
    process::print_note,
    progress,
};

#[derive(Args)]
pub struct FitArguments {
    #[command(flatten)]
    recording: RecordingArguments,
    #[command(flatten)]
    probe: ProbeArguments,
    #[command(flatten)]
    fit: FitOptions,
}

/// An open recording, and the options of the fit.
pub struct FitInput<'a> {
    pub recording: FileRecording,
    /// The warnings for the report.
    pub notes: Vec<String>,
    pub probe: Probe,
    options: WhitenOptions,
    /// Indices into the probe before the Kilosort preset removes these channels.
    excluded_indices: Vec<usize>,
    arguments: &'a FitArguments,
}

impl FitArguments {
    /// Opens and validates the input, without a device.
    pub fn open(&self) -> Result<FitInput<'_>> {
        let options = self.fit.to_whiten_options()?;
        let recording = open_recording(&self.recording.path, &self.recording.to_options(&self.probe))?;
        let mut probe = recording.get_probe().clone();
        check_probe(&probe, recording.get_layout().channels)?;
        let excluded_indices = (0..probe.channels.len()).filter(|&index| probe.channels[index].excluded).collect();
        if options.preset == Preset::Kilosort4 {
            // Kilosort's matrices have no row for a channel that is not connected.
            probe.channels.retain(|channel| !channel.excluded);
        }
        ensure!(
            recording.get_metadata().has_delays || !self.fit.correct_delays,
            "--correct-delays needs a header that gives the delays of a Neuropixels probe"
        );
        let notes = format_warnings(recording.get_warnings());
        notes.iter().for_each(print_note);
        Ok(FitInput { recording, notes, probe, options, excluded_indices, arguments: self })
    }
}

impl FitInput<'_> {
    /// The input files.
    pub fn list_files(&self) -> Vec<&Path> {
        let FitArguments { probe, fit, .. } = self.arguments;
        probe.list_files().chain(fit.list_files()).chain([self.recording.get_metadata().data_path.as_path()]).collect()
    }

    pub fn plan_fit(&self, device: &Device) -> Result<FitPlan> {
        Ok(FitPlan::new(device, &self.recording, &self.probe, &self.options, &mut progress::new_bar("Screening"))?)
    }

    pub fn fit_whitener(&self, device: &Device, plan: &FitPlan) -> Result<(Whitener, CovarianceAccumulator)> {
        let accumulator =
            plan.accumulate(device, &self.recording, plan.stretches(), &mut progress::new_bar("Fitting"))?;
        Ok((plan.finish(device, &accumulator)?, accumulator))
    }

    /// A fit's report as JSON, including the excluded channels that were removed before the fit.
    pub fn serialize_report(&self, report: &Report) -> Result<Value> {
        let mut value = serde_json::to_value(report)?;
        value["excluded_channels"] = self.excluded_indices.clone().into();
        Ok(value)
    }
}

pub fn print_warnings(report: &Report) {
    for (kind, channels) in [("digital", &report.digital_channels), ("dead", &report.dead_channels)] {
        if !channels.is_empty() {
            print_note(format_args!("these channels are {kind}, and their output is zero: {channels:?}"));
        }
    }
    if let Some(frequency) = report.line_frequency {
        print_note(format_args!("line noise at the harmonics of {frequency} Hz is removed"));
    }
    if report.fitted_samples > 0 && report.rank < report.live_channels {
        print_note(format_args!("the {} live channels have rank {}", report.live_channels, report.rank));
    }
}
