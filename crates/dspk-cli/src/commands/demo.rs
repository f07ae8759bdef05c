use std::time::Instant;

use anyhow::Result;
use clap::{Args, value_parser};
use dspk_ops::{CovarianceAccumulator, Device, Probe, Samples, Simulation, WhitenOptions, Whitener};

use super::common::OpenDevice;
use crate::{
    correlation::{compute_correlation, compute_mean_max_correlation, get_covariance},
    process::print_line,
};

#[derive(Args)]
pub struct Arguments {
    /// Channels to simulate
    #[arg(long, default_value_t = 384, value_parser = value_parser!(u16).range(2..=1536))]
    channels: u16,
    /// Seconds to simulate
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=10))]
    seconds: u16,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let (channel_count, seconds) = (usize::from(arguments.channels), arguments.seconds);
    let device = open_device()?;
    print_line(format_args!("Device:       {device}"))?;
    let simulation = Simulation::new(channel_count, usize::from(seconds) * Simulation::SAMPLE_RATE as usize, 0);
    print_line(format_args!(
        "Simulated:    {channel_count} channels for {seconds} s at 30 kHz, with correlated noise and spikes"
    ))?;
    let recording = Samples::new(&simulation.samples, channel_count, Simulation::SAMPLE_RATE)?;
    let probe = Probe::from_positions(&simulation.positions);

    let whitener = time_step("Fit:", || Whitener::fit(&device, &recording, &probe, &WhitenOptions::default()))?;
    let whitened = time_step("Whiten:", || whitener.apply(&device, &recording))?;

    let before =
        measure_correlation(&device, simulation.samples.iter().map(|&sample| sample.into()).collect(), channel_count)?;
    let after = measure_correlation(&device, whitened, channel_count)?;
    print_line(format_args!(
        "Correlation:  {before:.3} before, {after:.3} after (mean of each channel's maximum with another)"
    ))
}

fn time_step<T>(label: &str, step: impl Fn() -> dspk_ops::Result<T>) -> Result<T> {
    let start = Instant::now();
    step()?;
    let first_time = start.elapsed();
    let result = step()?;
    let (first_time, second_time) =
        (first_time.as_secs_f64() * 1e3, (start.elapsed() - first_time).as_secs_f64() * 1e3);
    print_line(format_args!(
        "{label:13} {second_time:.1} ms ({first_time:.0} ms the first time, which compiles the kernels)"
    ))?;
    Ok(result)
}

fn measure_correlation(device: &Device, samples: Vec<f32>, channel_count: usize) -> Result<f64> {
    let mut accumulator = CovarianceAccumulator::new();
    for block in samples.chunks(channel_count << 14) {
        accumulator.add(&device.upload(block, &[block.len() / channel_count, channel_count])?)?;
    }
    Ok(compute_mean_max_correlation(&compute_correlation(get_covariance(&accumulator).view())))
}
