//! Whitens samples and a batch of covariances that are stored in `ndarray` arrays.
//!
//! `cargo run --release -p dspk-ops --features ndarray --example ndarray`

use dspk_ops::{
    ArraySamples, Buffer, Device, Probe, Simulation, WhitenOptions, Whitener, WhiteningOptions, covariance::covariance,
    whitening_matrices,
};
use ndarray::{Array2, Array3, ArrayView2};

const CHANNEL_COUNT: usize = 32;
const WINDOW_COUNT: usize = 4;
const WINDOW_LEN: usize = 7500;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::auto()?;
    let simulation = Simulation::new(CHANNEL_COUNT, WINDOW_COUNT * WINDOW_LEN, 0);
    let samples = ArrayView2::from_shape((WINDOW_COUNT * WINDOW_LEN, CHANNEL_COUNT), &simulation.samples)?;

    // An array is a recording, from which a whitener is fitted.
    let recording = ArraySamples::new(samples, Simulation::SAMPLE_RATE);
    let probe = Probe::from_positions(&simulation.positions);
    let whitener = Whitener::fit(&device, &recording, &probe, &WhitenOptions::default())?;
    let whitened: Array2<f32> = whitener.on(&device)?.apply(&Buffer::from_ndarray(&device, &samples)?)?.to_ndarray()?;
    println!("whitened {:?} samples, with a standard deviation of {:.2}", whitened.dim(), whitened.std(0.0));

    // One whitening matrix W for the covariance C of each window.
    let windows = samples.mapv(f32::from).into_shape_with_order((WINDOW_COUNT, WINDOW_LEN, CHANNEL_COUNT))?;
    let covariances = covariance(&Buffer::from_ndarray(&device, &windows)?)?;
    let matrices: Array3<f32> =
        whitening_matrices(&covariances, &WhiteningOptions::default())?.matrices.to_ndarray()?;
    let covariances: Array3<f32> = covariances.to_ndarray()?;
    for (w, c) in matrices.outer_iter().zip(covariances.outer_iter()) {
        let residual = w.dot(&c).dot(&w.t()) - Array2::<f32>::eye(CHANNEL_COUNT);
        let error = residual.fold(0f32, |max_abs, entry| max_abs.max(entry.abs()));
        println!("max |W C Wᵀ − I| = {error:.1e}");
        assert!(error < 1e-3);
    }
    Ok(())
}
