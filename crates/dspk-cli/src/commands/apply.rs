use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use dspk_io::output::AtomicOutput;
use dspk_ops::{Recording, RecordingWarning, Whitener, open_recording};
use serde_json::Value;

use super::{
    common::{APPLY_REPORT_FILE, OpenDevice, OverwriteArguments, REPORT_FILE, WHITENER_FILE},
    whitened_file::{WHITENED_FILE, WhitenedFileArguments},
};
use crate::{
    input::{ProbeArguments, RecordingArguments, format_warnings},
    process::{print_line, print_note},
    report::new_report,
};

#[derive(Args)]
pub struct Arguments {
    /// A whitener.json from `dspk whiten`, or its directory
    #[arg(short, long, value_name = "FILE")]
    whitener: PathBuf,
    /// Output directory for whitened.bin and apply_report.json
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    overwrite: OverwriteArguments,
    #[command(flatten)]
    recording: RecordingArguments,
    #[command(flatten)]
    samples: WhitenedFileArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let path =
        if arguments.whitener.is_dir() { arguments.whitener.join(WHITENER_FILE) } else { arguments.whitener.clone() };
    let whitener = load_whitener(&path)?;
    let recording =
        open_recording(&arguments.recording.path, &arguments.recording.to_options(&ProbeArguments::default()))?;
    // The whitener has its own geometry.
    let is_relevant = |warning: &&RecordingWarning| !matches!(warning, RecordingWarning::MissingGeometry { .. });
    let notes = format_warnings(recording.get_warnings().iter().filter(is_relevant));
    notes.iter().for_each(print_note);
    whitener.check_recording(&recording.layout(), recording.get_probe())?;
    let inputs = [recording.get_metadata().data_path.as_path(), &path];
    let mut outputs =
        arguments.overwrite.stage_files(&arguments.output, &[WHITENED_FILE, APPLY_REPORT_FILE], &inputs)?;
    update_fit_report(&arguments.output, &whitener, &mut outputs)?;

    let samples =
        arguments.samples.create_file(&outputs, recording.layout().samples, whitener.probe().channels.len())?;
    let device = open_device()?;
    let mut report = new_report(&device, &recording, &notes);
    report["whitener"] = path.display().to_string().into();
    samples.write(&whitener.on(&device)?, &recording, &mut report)?;
    outputs.write(APPLY_REPORT_FILE, format!("{report:#}\n"))?;
    outputs.finish()?;
    print_line(format_args!("Whitened on {device} into {}", arguments.output.join(WHITENED_FILE).display()))
}

fn load_whitener(path: &Path) -> Result<Whitener> {
    let load = || anyhow::Ok(Whitener::from_json(&fs::read_to_string(path)?)?);
    load().with_context(|| path.display().to_string())
}

/// Keeps the results of `dspk whiten` in `directory` consistent with the new `whitened.bin`. They must be those of
/// `whitener`, and their report no longer has an `output`, as after `--fit-only`.
fn update_fit_report(directory: &Path, whitener: &Whitener, outputs: &mut AtomicOutput) -> Result<()> {
    let report = fs::read(directory.join(REPORT_FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Some(mut report) = report.filter(|report: &Value| report.get("dspk").is_some()) else { return Ok(()) };
    ensure!(
        load_whitener(&directory.join(WHITENER_FILE)).ok().is_none_or(|fitted| fitted.to_json() == whitener.to_json()),
        "{}: its {REPORT_FILE} and matrices belong to another whitener, and would not describe the new \
         {WHITENED_FILE}: choose another --output",
        directory.display()
    );
    if !report["output"].take().is_null() {
        outputs.write_update(REPORT_FILE, format!("{report:#}\n"))?;
    }
    Ok(())
}
