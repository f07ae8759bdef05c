//! Runs a `#[cube]` kernel as a pipeline stage, on a CubeCL client and a handle that the program owns.
//!
//! `cargo run --release -p dspk-ops --example custom_stage`

use cubecl::{calculate_cube_count_elemwise, prelude::*};
use dspk_ops::{
    Buffer, Device, Recording, Runtime, Samples, Simulation,
    pipeline::{BlockPosition, CustomStage, Output, Pipeline},
    signal::{Band, Butterworth, Filter, Fir},
};

const CHANNEL_COUNT: usize = 16;
const SAMPLE_COUNT: usize = 6000;

/// `input` has `halo_len` values before the one that corresponds to `output[0]`. It is zero beyond its ends.
#[cube(launch)]
fn compute_energy(input: &[f32], output: &mut [f32], halo_len: usize, lag_stride: usize) {
    if ABSOLUTE_POS < output.len() {
        let index = ABSOLUTE_POS + halo_len;
        let mut energy = input[index] * input[index];
        if index >= lag_stride && index + lag_stride < input.len() {
            energy -= input[index - lag_stride] * input[index + lag_stride];
        }
        output[ABSOLUTE_POS] = energy;
    }
}

/// The nonlinear energy operator, x[t]² − x[t − lag] x[t + lag], which emphasises spikes.
struct NonlinearEnergy {
    lag: usize,
}

impl CustomStage for NonlinearEnergy {
    fn get_halo(&self) -> usize {
        self.lag
    }

    fn apply(&self, input: &Buffer<f32>, position: &BlockPosition) -> dspk_ops::Result<Buffer<f32>> {
        let (device, channel_count) = (input.device(), input.shape()[1]);
        let BlockPosition { input_range, output_range, .. } = position;
        let output = Buffer::empty(device, &[(output_range.end - output_range.start) as usize, channel_count])?;
        // The device's client is on the stream of the worker that processes this block.
        let client = device.client();
        let cube_dim = CubeDim::new(client, output.len());
        compute_energy::launch(
            client,
            calculate_cube_count_elemwise(client, output.len(), cube_dim),
            cube_dim,
            input.as_arg(),
            output.as_arg(),
            (output_range.start - input_range.start) as usize * channel_count,
            self.lag * channel_count,
        );
        Ok(output)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The program creates the client and uploads the samples. dspk adopts both without a copy.
    let client = cubecl::Device::cpu()?.client();
    let simulation = Simulation::new(CHANNEL_COUNT, SAMPLE_COUNT, 0);
    let handle = client.create_from_slice(bytemuck::cast_slice(&simulation.samples));
    let device = Device::from_client(client, Runtime::Cpu);
    let stored = Buffer::<i16>::from_handle(&device, handle, &[SAMPLE_COUNT, CHANNEL_COUNT])?;

    // High-pass filter, energy, and a moving average.
    let recording = Samples::new(&simulation.samples, CHANNEL_COUNT, Simulation::SAMPLE_RATE)?;
    let high_pass = Butterworth { order: 3, band: Band::HighPass(300.0) };
    let pipeline = Pipeline::new(&device, &recording.layout(), &Vec::from_iter((0..CHANNEL_COUNT).map(Some)))?
        .then(Filter::new(&device, &high_pass, Simulation::SAMPLE_RATE)?)?
        .then(NonlinearEnergy { lag: 4 })?
        .then(Fir::from_taps(&device, &[0.2; 5])?)?;
    let energy = pipeline.apply(&stored)?.to_vec()?;

    // The energy is highest at a simulated spike.
    let (max_index, &max_energy) = energy.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)).ok_or("no output")?;
    let (sample, channel) = ((max_index / CHANNEL_COUNT) as u64, max_index % CHANNEL_COUNT);
    println!("maximum energy {max_energy:.0} at sample {sample} of channel {channel}");
    assert!(simulation.spikes.iter().any(|spike| spike.0.abs_diff(sample) <= 2 && spike.1 == channel));

    // Streaming in short blocks gives the same result, up to the filter's rounding.
    let mut streamed = Vec::new();
    let mut sink = |bytes: &[u8]| {
        streamed.extend(bytemuck::pod_collect_to_vec::<u8, f32>(bytes));
        Ok(())
    };
    pipeline.with_block_samples(700).stream(&recording, Output::Float32, &mut sink, &mut |_, _| ())?;
    assert_eq!(streamed.len(), energy.len());
    assert!(streamed.iter().zip(&energy).all(|(actual, expected)| (actual - expected).abs() < 1e-4 * max_energy));
    Ok(())
}
