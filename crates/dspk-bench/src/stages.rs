use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use dspk_bench::time_median;
use dspk_io::npy;
use dspk_ops::{
    Buffer, Device, Simulation,
    signal::{Centre, ChannelMatrix, Design, Filter, Fir, LocalReference, Resampler},
};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Sections(Vec<[f64; 6]>),
    Taps(Vec<f64>),
    Resample(usize, usize),
    Neighbours(Centre, Vec<Vec<usize>>),
    Matrix(Vec<f32>),
}

/// `work` is a JSON object of named operations, and each is timed on the block in `path`.
pub fn run_benchmark(device: &Device, work: &str, path: &Path) -> Result<Value> {
    let samples = npy::read_f64(path)?;
    let block = Buffer::from_vec(device, samples.iter().map(|&sample| sample as f32).collect(), samples.shape())?;
    let operations: BTreeMap<String, Operation> = serde_json::from_str(work)?;
    operations.into_iter().map(|(name, operation)| Ok((name, time_operation(operation, &block)?))).collect()
}

fn time_operation(operation: Operation, block: &Buffer<f32>) -> Result<Value> {
    type Apply<Plan> = fn(&Plan, &Buffer<f32>) -> dspk_ops::Result<Buffer<f32>>;
    fn time_plan<Plan>(plan: Plan, apply: Apply<Plan>, block: &Buffer<f32>) -> Result<Value> {
        time_median(|| Ok(apply(&plan, block)?.wait()?))
    }
    let device = block.device();
    match operation {
        Operation::Sections(biquads) => {
            time_plan(Filter::new(device, Design::Sections(biquads), Simulation::SAMPLE_RATE)?, Filter::apply, block)
        }
        Operation::Taps(taps) => time_plan(Fir::from_taps(device, &taps)?, Fir::apply, block),
        Operation::Resample(up, down) => time_plan(Resampler::new(device, up, down)?, Resampler::apply, block),
        Operation::Neighbours(centre, lists) => {
            time_plan(LocalReference::from_neighbours(device, centre, &lists)?, LocalReference::apply, block)
        }
        Operation::Matrix(weights) => {
            time_plan(ChannelMatrix::new(device, &weights, block.shape()[1])?, ChannelMatrix::apply, block)
        }
    }
}
