//! Arguments, file names and array input that several subcommands use.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use dspk_io::{
    npy::{
        Floats, {self},
    },
    output::{AtomicOutput, OverwritePolicy},
};
use dspk_ops::{Buffer, Device, Real};
use ndarray::ArrayD;

pub const WHITENER_FILE: &str = "whitener.json";
pub const REPORT_FILE: &str = "report.json";
/// Not `report.json`, so that `apply` and `whiten` can share a directory.
pub const APPLY_REPORT_FILE: &str = "apply_report.json";

/// Opens the selected device. Commands call it after they have validated their input.
pub type OpenDevice<'a> = &'a dyn Fn() -> dspk_ops::Result<Device>;

#[derive(Args)]
pub struct OverwriteArguments {
    /// Replace existing results
    #[arg(long, help_heading = None)]
    force: bool,
}

impl OverwriteArguments {
    fn get_policy(&self) -> OverwritePolicy {
        if self.force { OverwritePolicy::Replace } else { OverwritePolicy::Keep }
    }

    pub fn stage_files(&self, directory: &Path, names: &[&str], inputs: &[&Path]) -> Result<AtomicOutput> {
        Ok(AtomicOutput::from_directory(directory, names, self.get_policy(), inputs)?)
    }

    pub fn stage_file(&self, path: &Path, inputs: &[&Path]) -> Result<(AtomicOutput, PathBuf)> {
        Ok(AtomicOutput::from_file_path(path, self.get_policy(), inputs)?)
    }
}

/// Reads a `.npy` file, unless the last axis in its header is longer than `max_order`.
pub fn read_matrices(path: &Path, max_order: usize) -> Result<Floats> {
    let order = npy::read_shape(path)?.last().copied().unwrap_or(0);
    ensure!(order <= max_order, "{}: matrix order {order} is over the limit of {max_order}", path.display());
    Ok(npy::read_floats(path)?)
}

pub fn upload_array<F: Real>(device: &Device, array: ArrayD<F>) -> Result<Buffer<F>> {
    let shape = array.shape().to_vec();
    Ok(Buffer::from_vec(device, array.into_raw_vec_and_offset().0, &shape)?)
}
