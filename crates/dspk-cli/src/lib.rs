//! The `dspk` command.

// These macros panic on a closed stream: use `print_line` and `print_diagnostic`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod commands;
mod correlation;
mod html;
mod input;
mod process;
mod progress;
mod report;

use std::ffi::OsString;

use anyhow::Result;
use clap::{Parser, Subcommand};
use commands::{apply, demo, detect, devices, eigh, ic0, info, schur, solve, whiten, zca};
use dspk_io::ErrorKind;
use dspk_ops::Device;
use process::{exit, print_diagnostic};

/// Whitening and batched linear algebra for spike sorting, on CUDA, wgpu and the CPU.
#[derive(Parser)]
#[command(name = "dspk", version)]
struct Arguments {
    /// cuda, wgpu, cpu, hip, or auto for the best device present
    #[arg(long, global = true, env = "DSPK_RUNTIME", default_value = "auto")]
    runtime: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fit a whitener to a recording, and whiten it
    Whiten(Box<whiten::Arguments>),
    /// Whiten a recording with a saved whitener
    Apply(apply::Arguments),
    /// Detect the spikes in a recording
    Detect(Box<detect::Arguments>),
    /// Show the metadata of a recording, or of its header alone
    Info(info::Arguments),
    /// Eigenvalues and eigenvectors of one symmetric matrix or a batch
    Eigh(eigh::Arguments),
    /// Whitening matrices of one covariance or a batch
    Zca(zca::Arguments),
    /// The real Schur form of one square matrix or a batch
    Schur(schur::Arguments),
    /// The incomplete Cholesky factor of a sparse positive definite matrix
    Ic0(ic0::Arguments),
    /// Solve a sparse positive definite system by preconditioned conjugate gradients
    Solve(solve::Arguments),
    /// List the devices that dspk can use, best first
    Devices,
    /// Whiten a simulated probe, and show the times and the correlation before and after
    Demo(demo::Arguments),
}

fn run(arguments: Arguments) -> Result<()> {
    process::install_signal_handlers()?;
    let open_device = &|| Device::from_name(&arguments.runtime);
    match &arguments.command {
        Command::Whiten(arguments) => whiten::run(arguments, open_device),
        Command::Apply(arguments) => apply::run(arguments, open_device),
        Command::Info(arguments) => info::run(arguments),
        Command::Eigh(arguments) => eigh::run(arguments, open_device),
        Command::Zca(arguments) => zca::run(arguments, open_device),
        Command::Detect(arguments) => detect::run(arguments, open_device),
        Command::Schur(arguments) => schur::run(arguments, open_device),
        Command::Ic0(arguments) => ic0::run(arguments, open_device),
        Command::Solve(arguments) => solve::run(arguments, open_device),
        Command::Devices => devices::run(),
        Command::Demo(arguments) => demo::run(arguments, open_device),
    }
}

/// The message of `error` and its causes, with flags in place of the library's options.
fn format_error(error: &anyhow::Error) -> String {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(dspk_ops::Error::File(error)), _) => error.format_message(input::format_flag),
        (_, Some(dspk_io::Error { kind: ErrorKind::OutputExists, .. })) => {
            format!("{error:#}: use --force to replace it")
        }
        _ => format!("{error:#}"),
    }
}

/// Runs the command, whose name is the first of `arguments`, and exits the process.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ! {
    #[cfg(unix)]
    process::reserve_standard_descriptors();
    match run(Arguments::parse_from(arguments)) {
        Ok(()) => exit(0),
        Err(error) => {
            print_diagnostic(format_args!("dspk: error: {}", format_error(&error)));
            exit(1)
        }
    }
}
