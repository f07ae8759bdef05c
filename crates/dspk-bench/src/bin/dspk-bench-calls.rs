//! Times the Rust calls that the Python package wraps.
//!
//! The arguments are a runtime and `.npy` files, of float32 matrices or of a block of samples. For each file
//! it prints two median times in ms: with the data on the device, and from host memory to host memory.

use std::{env, io::ErrorKind, path::Path};

use anyhow::{Context, Result};
use dspk_bench::time_median;
use dspk_core::copy_parallel;
use dspk_io::npy;
use dspk_ops::{Device, EigenOptions, Probe, Samples, Simulation, Whitener, symmetric_eigen_batched, whiten::Output};
use serde_json::Value;

fn time_eigen(device: &Device, entries: &[f32], shape: &[usize]) -> Result<[Value; 2]> {
    let resident = device.upload(entries, shape)?;
    let on_device = time_median(|| Ok(symmetric_eigen_batched(&resident, &EigenOptions::default())?))?;
    let from_host = time_median(|| {
        let matrices = device.upload(entries, shape)?;
        let eigen = symmetric_eigen_batched(&matrices, &EigenOptions::default())?;
        Ok(vec![eigen.values.to_vec()?, eigen.vectors.context("the result has no eigenvectors")?.to_vec()?])
    })?;
    Ok([on_device, from_host])
}

fn time_whitening(device: &Device, samples: &[i16], channel_count: usize) -> Result<[Value; 2]> {
    let recording = Samples::new(samples, channel_count, Simulation::SAMPLE_RATE)?;
    let probe = Probe::from_positions(&Simulation::new(channel_count, 0, 0).positions);
    let whitener = Whitener::fit(device, &recording, &probe, &Default::default())?.on(device)?;
    let resident = device.upload(samples, &[samples.len() / channel_count, channel_count])?;
    let on_device = time_median(|| Ok(whitener.apply(&resident)?.wait()?))?;
    let from_host = time_median(|| {
        let mut whitened = vec![0; samples.len() * size_of::<f32>()];
        let mut remaining = &mut whitened[..];
        let mut append_output = |bytes: &[u8]| {
            copy_parallel(bytes, remaining.split_off_mut(..bytes.len()).ok_or(ErrorKind::WriteZero)?);
            Ok(())
        };
        whitener.stream(&recording, Output::Float32, &mut append_output, &mut |_, _| ())?;
        Ok(whitened)
    })?;
    Ok([on_device, from_host])
}

fn main() -> Result<()> {
    let mut arguments = env::args().skip(1);
    let device = Device::from_name(&arguments.next().context("usage: dspk-bench-calls RUNTIME FILE.npy...")?)?;
    for path in arguments {
        let input = npy::read_f64(Path::new(&path))?;
        let [on_device, from_host] = match *input.shape() {
            [_, channel_count] => {
                time_whitening(&device, &input.iter().map(|&value| value as i16).collect::<Vec<_>>(), channel_count)?
            }
            _ => time_eigen(&device, &input.iter().map(|&value| value as f32).collect::<Vec<_>>(), input.shape())?,
        };
        println!("{} {}", on_device["ms"], from_host["ms"]);
    }
    Ok(())
}
