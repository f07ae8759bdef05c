//! Times dspk, and faer as a peer, for `compare.py`.
//!
//! Each line of standard input is a JSON request with a benchmark name (`work`) and an input file (`path`). The reply
//! is one line of JSON. This lets the Python driver time the peers on the same input in the same run.

mod awkward_shapes;
mod events;
mod linear_algebra;
mod schur;
mod sparse;
mod stages;
mod whitening;

use std::{io, path::PathBuf};

use anyhow::Result;
use clap::Parser;
use dspk_io::npy::{self, Floats};
use dspk_ops::Device;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Parser)]
struct Arguments {
    /// cuda, wgpu or cpu
    runtime: String,
}

#[derive(Deserialize)]
struct Request {
    work: String,
    path: PathBuf,
}

fn run_benchmark(device: &Device, request: &Request) -> Result<Value> {
    let path = &request.path;
    match request.work.split_once(' ') {
        Some(("signal", work)) => whitening::run_benchmark(device, work, &npy::read_f64(path)?),
        Some(("stages", work)) => stages::run_benchmark(device, work, path),
        Some(("events", work)) => events::run_benchmark(device, work, path),
        Some(("schur", work)) => schur::run_benchmark(device, work, path),
        Some(("width", work)) => awkward_shapes::run_benchmark(device, work, path),
        Some(("sparse", work)) => sparse::run_benchmark(device, work, path),
        _ => match npy::read_floats(path)? {
            Floats::F32(input) => linear_algebra::run_benchmark(device, &request.work, &input),
            Floats::F64(input) => linear_algebra::run_benchmark(device, &request.work, &input),
        },
    }
}

fn main() -> Result<()> {
    let device = Device::from_name(&Arguments::parse().runtime)?;
    println!("{}", json!({ "device": device.name() }));
    for line in io::stdin().lines() {
        let reply = run_benchmark(&device, &serde_json::from_str(&line?)?);
        println!("{}", reply.unwrap_or_else(|error| json!({ "error": format!("{error:#}") })));
    }
    Ok(())
}
