use std::{path::PathBuf, time::Instant};

use anyhow::Result;
use clap::Args;
use dspk_io::{compute_pseudo_inverse, npy, output::AtomicOutput};
use dspk_ops::{Recording, Whitener, whiten::Neighbourhood};
use serde_json::Value;

use super::{
    common::{APPLY_REPORT_FILE, OpenDevice, OverwriteArguments, REPORT_FILE, WHITENER_FILE},
    fitting::{FitArguments, print_warnings},
    whitened_file::{WHITENED_FILE, WhitenedFileArguments},
};
use crate::{html, process::print_line, report::new_report};

const MATRIX_FILE: &str = "whitening_mat.npy";
const INVERSE_FILE: &str = "whitening_mat_inv.npy";
const CHANNELS_FILE: &str = "channel_map.npy";
const HTML_REPORT_FILE: &str = "report.html";

#[derive(Args)]
pub struct Arguments {
    /// Output directory for the whitened samples, the matrices, the saved whitener and the reports
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Write everything but whitened.bin
    #[arg(long)]
    fit_only: bool,
    #[command(flatten)]
    overwrite: OverwriteArguments,
    #[command(flatten)]
    input: FitArguments,
    #[command(flatten)]
    samples: WhitenedFileArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let start = Instant::now();
    let input = arguments.input.open()?;
    let names = [
        WHITENED_FILE,
        APPLY_REPORT_FILE,
        MATRIX_FILE,
        INVERSE_FILE,
        CHANNELS_FILE,
        WHITENER_FILE,
        HTML_REPORT_FILE,
        REPORT_FILE,
    ];
    let outputs = arguments.overwrite.stage_files(&arguments.output, &names, &input.list_files())?;

    let create_file =
        || arguments.samples.create_file(&outputs, input.recording.layout().samples, input.probe.channels.len());
    let samples = (!arguments.fit_only).then(create_file).transpose()?;
    let device = open_device()?;
    let (recording, plan) = (&input.recording, input.plan_fit(&device)?);
    let (whitener, accumulator) = input.fit_whitener(&device, &plan)?;
    let device_whitener = whitener.on(&device)?;
    print_warnings(whitener.report());

    let mut report = new_report(&device, recording, &input.notes);
    if let (Value::Object(report), Value::Object(fit)) = (&mut report, input.serialize_report(whitener.report())?) {
        report.extend(fit);
    }
    let preview = html::TracePreview::from_recording(&whitener, &device_whitener, recording)?;
    let page_report = report.clone();
    report["output"] = Value::Null;
    let (files, samples) = std::thread::scope(|scope| {
        let files = scope.spawn(|| {
            write_matrices(&whitener, &outputs)?;
            let page = html::render_page(&page_report, &whitener, &accumulator, plan.get_live_channels(), &preview)?;
            anyhow::Ok(outputs.write(HTML_REPORT_FILE, page)?)
        });
        let samples = samples.map(|file| file.write(&device_whitener, recording, &mut report));
        (files.join().expect("writing the matrices does not panic"), samples.transpose())
    });
    samples?;
    files?;
    let is_global = matches!(whitener.report().neighbourhood, Neighbourhood::Global | Neighbourhood::Shank);
    report["mode"] = if is_global { "global" } else { "local" }.into();
    outputs.write(REPORT_FILE, format!("{report:#}\n"))?;
    outputs.finish()?;

    let (layout, fit_report) = (recording.layout(), whitener.report());
    print_line(format_args!(
        "{} {} of {} channels, {:.1} s long, in {:.1} s on {device}. See {}",
        if arguments.fit_only { "Fitted" } else { "Whitened" },
        fit_report.live_channels,
        fit_report.channels,
        layout.samples as f64 / layout.sample_rate,
        start.elapsed().as_secs_f64(),
        arguments.output.join(HTML_REPORT_FILE).display(),
    ))
}

fn write_matrices(whitener: &Whitener, outputs: &AtomicOutput) -> Result<()> {
    let (matrix, channels) = (whitener.matrix(), &whitener.probe().channels);
    let n = channels.len();
    let columns: Vec<_> = channels.iter().map(|channel| channel.column as i32).collect();
    npy::write(&outputs.get_staging_path(MATRIX_FILE), &matrix, &[n, n])?;
    npy::write(&outputs.get_staging_path(INVERSE_FILE), &compute_pseudo_inverse(&matrix, n), &[n, n])?;
    npy::write(&outputs.get_staging_path(CHANNELS_FILE), &columns, &[n])?;
    Ok(outputs.write(WHITENER_FILE, whitener.to_json())?)
}
