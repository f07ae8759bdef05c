//! The calls of `python_server.py` in Rust, each timed from host memory to host memory.

use std::path::Path;

use anyhow::{Result, bail};
use dspk_bench::time_minimum;
use dspk_io::{mtx, npy};
use dspk_ops::{
    Device, Probe, Recording, Samples, Simulation, Whitener,
    covariance::ledoit_wolf,
    dense::{MatrixFunction, matrix_function},
    events::{PeakDetector, Source, noise_levels, noise_stretches},
    pipeline::{Pipeline, Stage},
    schur::schur,
    signal::{Band, Butterworth, Filter, Fir, Resampler},
    sparse::{SymmetricMatrix, Triangle, solve},
    symmetric_eigen_batched, whitening_matrices,
};
use serde_json::Value;

const SAMPLE_RATE: f64 = Simulation::SAMPLE_RATE;

pub fn run_benchmark(device: &Device, work: &str, path: &Path) -> Result<Value> {
    if work == "cg" {
        let entries = mtx::read(path)?;
        return time_minimum(|| {
            let (rows, columns) = (entries.row_inds(), entries.col_inds());
            let a = SymmetricMatrix::from_triplets(entries.shape(), rows, columns, entries.data(), Triangle::Both)?;
            Ok(solve(&a, &device.upload(&vec![1.0; a.get_row_count()], &[a.get_row_count()])?, &Default::default())?
                .x
                .to_vec()?)
        });
    }
    let input = npy::read_f64(path)?;
    let floats: Vec<_> = input.iter().map(|&value| value as f32).collect();
    let upload_input = || device.upload(&floats, input.shape());
    match work {
        "eigh" => time_minimum(|| {
            let eigen = symmetric_eigen_batched(&upload_input()?, &Default::default())?;
            Ok((eigen.values.to_vec()?, eigen.vectors.map(|vectors| vectors.to_vec()).transpose()?))
        }),
        "schur" => time_minimum(|| {
            let form = schur(&upload_input()?, &Default::default())?;
            Ok((form.t.to_vec()?, form.z.to_vec()?))
        }),
        "sqrtm" => time_minimum(|| {
            Ok(matrix_function(&upload_input()?, MatrixFunction::SquareRoot, Default::default())?.matrices.to_vec()?)
        }),
        "zca" => time_minimum(|| Ok(whitening_matrices(&upload_input()?, &Default::default())?.matrices.to_vec()?)),
        "ledoit_wolf" => time_minimum(|| Ok(ledoit_wolf(&upload_input()?)?.covariances.to_vec()?)),
        _ => {
            let samples: Vec<_> = floats.iter().map(|&value| value as i16).collect();
            time_recording_call(device, work, &Samples::new(&samples, input.shape()[1], SAMPLE_RATE)?)
        }
    }
}

fn time_recording_call(device: &Device, work: &str, recording: &Samples) -> Result<Value> {
    let layout = recording.layout();
    let probe = Probe::from_positions(&Simulation::new(layout.channels, 0, 0).positions);
    let fit = || Whitener::fit(device, recording, &probe, &Default::default());
    let apply_stage = |stage: Stage| {
        let columns: Vec<_> = (0..layout.channels).map(Some).collect();
        let pipeline = Pipeline::new(device, &layout, &columns)?.then(stage)?;
        Ok(pipeline.read(recording, 0..pipeline.length(layout.samples))?.to_vec()?)
    };
    let band = Butterworth { order: 3, band: Band::BandPass(300.0, 6000.0) };
    match work {
        "whiten" => time_minimum(|| Ok(fit()?.apply(device, recording)?)),
        "bandpass" => time_minimum(|| apply_stage(Filter::new(device, &band, SAMPLE_RATE)?.into())),
        "convolve" => time_minimum(|| apply_stage(Fir::from_taps(device, &[1.0 / 211.0; 211])?.into())),
        "resample" => time_minimum(|| apply_stage(Resampler::new(device, 7, 11)?.into())),
        "detect" => time_minimum(|| {
            let (whitener, ranges) = (fit()?.on(device)?, &noise_stretches(device, recording, &probe)?);
            let pipeline = whitener.pipeline();
            let noise = noise_levels(Source::Stretches { pipeline, recording, stretches: ranges })?;
            let detector = PeakDetector::new(device, &probe, SAMPLE_RATE, &noise, &Default::default())?;
            Ok(detector.stream(pipeline, recording, &mut |_, _| ())?)
        }),
        _ => bail!("unknown work {work:?}"),
    }
}
