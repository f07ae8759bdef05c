//! A small call of each kind, whose plans are shared between calls.

use dspk_ops::{
    Device, EigenOptions, Probe, Result, Samples, Simulation, WhitenOptions, Whitener,
    covariance::covariance,
    events::{PeakDetector, PeakOptions, WaveformCutter, WaveformOptions, noise_levels},
    schur::{SchurOptions, schur},
    sparse::{Solver, SolverOptions, SymmetricMatrix, Triangle},
    symmetric_eigen_batched,
};
use dspk_tests::{
    error_metrics::flatten_matrices,
    matrices::{create_rng, generate_gaussian, generate_wishart},
    sparse::generate_grid,
};

pub type Operation = Box<dyn Fn() -> Result<Vec<f32>> + Sync>;

const CHANNEL_COUNT: usize = 8;
const SAMPLE_COUNT: usize = 3000;
const SAMPLE_RATE: f64 = Simulation::SAMPLE_RATE;

pub fn create_operations(device: &Device) -> Vec<(&'static str, Operation)> {
    let mut operations = vec![
        ("eigen", create_eigen_operation(device, 5)),
        ("large eigen", create_eigen_operation(device, 50)),
        ("solve", create_solve_operation(device)),
    ];
    let general =
        device.upload(&flatten_matrices::<f32>(&[generate_gaussian(6, 6, &mut create_rng(2))]), &[6, 6]).unwrap();
    operations.push(("schur", Box::new(move || schur(&general, &SchurOptions::default())?.eigenvectors()?.to_vec())));
    operations.extend(create_signal_operations(device));
    operations
}

fn create_eigen_operation(device: &Device, n: usize) -> Operation {
    let matrix =
        device.upload(&flatten_matrices::<f32>(&[generate_wishart(n, 2 * n, &mut create_rng(1))]), &[1, n, n]).unwrap();
    Box::new(move || symmetric_eigen_batched(&matrix, &EigenOptions::default())?.vectors.unwrap().to_vec())
}

fn create_solve_operation(device: &Device) -> Operation {
    let matrix = generate_grid([6, 5, 1], false, &mut create_rng(3));
    let matrix = SymmetricMatrix::from_sprs(matrix.view(), Triangle::Both).unwrap().cast::<f32>().unwrap();
    let solver = Solver::new(device, &matrix, &SolverOptions::default()).unwrap();
    let right = device.upload(&[1f32; 30], &[30]).unwrap();
    Box::new(move || solver.solve(&right)?.x.to_vec())
}

pub fn create_signal_operations(device: &Device) -> [(&'static str, Operation); 4] {
    let simulation = Simulation::new(CHANNEL_COUNT, SAMPLE_COUNT, 0);
    let probe = Probe::from_positions(&simulation.positions);
    let stored = device.upload(&simulation.samples, &[SAMPLE_COUNT, CHANNEL_COUNT]).unwrap();
    let (fit_device, fit_probe) = (device.clone(), probe.clone());
    let fit = move || {
        let recording = Samples::new(&simulation.samples, CHANNEL_COUNT, SAMPLE_RATE)?;
        Whitener::fit(&fit_device, &recording, &fit_probe, &WhitenOptions::default())
    };
    let whitener = fit().unwrap().on(device).unwrap();
    let block = whitener.apply(&stored).unwrap();
    let options = PeakOptions { threshold: 3.0, ..Default::default() };
    let detector = PeakDetector::new(device, &probe, SAMPLE_RATE, &[1.0; CHANNEL_COUNT], &options).unwrap();
    let cutter = WaveformCutter::new(device, &probe, SAMPLE_RATE, &WaveformOptions::default()).unwrap();
    let statistics_block = block.clone();
    [
        ("fit", Box::new(move || Ok(fit()?.matrix().to_vec()))),
        ("whiten", Box::new(move || whitener.apply(&stored)?.to_vec())),
        (
            "statistics",
            Box::new(move || Ok([noise_levels(&statistics_block)?, covariance(&statistics_block)?.to_vec()?].concat())),
        ),
        ("waveforms", Box::new(move || cutter.cut(&block, &detector.locate(&block)?)?.values().to_vec())),
    ]
}
