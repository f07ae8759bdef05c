use anyhow::Result;
use dspk_ops::{Device, Runtime};

use crate::process::print_line;

pub fn run() -> Result<()> {
    let devices = Device::open_all();
    for device in &devices {
        let capabilities = device.capabilities();
        let floats = if capabilities.has_float64 { "float32 and float64" } else { "float32 only" };
        let cores = capabilities.cpu_core_count.map_or(String::new(), |cores| format!(", {cores} cores"));
        print_line(format_args!("{:5} {}: {floats}{cores}", device.runtime(), device.name()))?;
    }
    let is_absent =
        |runtime: &Runtime| runtime.is_compiled() && devices.iter().all(|device| device.runtime() != *runtime);
    for error in Runtime::ALL.into_iter().filter(is_absent).filter_map(|runtime| Device::open(runtime).err()) {
        print_line(format_args!("({error})"))?;
    }
    Ok(())
}
