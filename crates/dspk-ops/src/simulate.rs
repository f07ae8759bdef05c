//! A synthetic recording, for examples and benchmarks.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

/// Rows per random generator.
const CHUNK_LEN: usize = 3000;

/// The samples in a spike, and the index of its trough.
const SPIKE_LEN: usize = 40;
const TROUGH_INDEX: usize = 10;

/// Spatially correlated noise, a common signal, an offset per channel, and spikes.
#[derive(Clone, Debug)]
pub struct Simulation {
    /// Row-major, samples × channels.
    pub samples: Vec<i16>,
    /// In µm, in the staggered pattern of a Neuropixels 1.0 probe.
    pub positions: Vec<[f64; 2]>,
    /// The sample of each spike's trough and the channel at its centre, in time order.
    pub spikes: Vec<(u64, usize)>,
}

impl Simulation {
    /// The sample rate, in Hz.
    pub const SAMPLE_RATE: f64 = 30_000.0;

    /// The result is deterministic.
    pub fn new(channel_count: usize, sample_count: usize, seed: u64) -> Self {
        let get_position = |channel: usize| [[27.0, 59.0, 11.0, 43.0][channel % 4], (channel / 2 * 20) as f64];
        let positions: Vec<_> = (0..channel_count).map(get_position).collect();
        let mut samples = vec![0; channel_count * sample_count];
        let fill_chunk = |(index, chunk): (usize, &mut [i16])| {
            let mut rng = SmallRng::seed_from_u64(seed.wrapping_mul(1 << 32).wrapping_add(index as u64));
            let mut signal = generate_noise(chunk.len() / channel_count, channel_count, &mut rng);
            let spikes = add_spikes(&mut signal, &positions, &mut rng);
            chunk.iter_mut().zip(signal).for_each(|(sample, value)| *sample = value.round() as i16);
            spikes.into_iter().map(move |(row, channel)| ((index * CHUNK_LEN + row) as u64, channel))
        };
        let chunks = samples.par_chunks_mut(CHUNK_LEN * channel_count.max(1));
        let mut spikes: Vec<_> = chunks.enumerate().flat_map_iter(fill_chunk).collect();
        spikes.sort_unstable();
        Self { samples, positions, spikes }
    }
}

fn generate_noise(row_count: usize, channel_count: usize, rng: &mut SmallRng) -> Vec<f32> {
    let mut draw_normal = || rng.sample::<f32, _>(StandardNormal);
    let mut signal = Vec::with_capacity(row_count * channel_count);
    for _ in 0..row_count {
        let (common, mut correlated) = (15.0 * draw_normal(), draw_normal());
        for channel in 0..channel_count {
            correlated = 0.9 * correlated + 0.436 * draw_normal();
            let (gain, offset) = (1.0 + (channel % 7) as f32 / 20.0, (channel % 11 * 30) as f32);
            signal.push(gain * (20.0 * correlated + 6.0 * draw_normal()) + common + offset);
        }
    }
    signal
}

/// Returns the trough row and the centre channel of each spike.
fn add_spikes(signal: &mut [f32], positions: &[[f64; 2]], rng: &mut SmallRng) -> Vec<(usize, usize)> {
    let mut spikes = Vec::new();
    let (channel_count, row_count) = (positions.len(), signal.len() / positions.len());
    let compute_gaussian = |t: usize, centre: usize, width: f32| (-((t as f32 - centre as f32) / width).powi(2)).exp();
    // One spike per second per channel, which adds less than 10% to the whitened variance.
    for _ in 0..(row_count.saturating_sub(SPIKE_LEN) * channel_count).div_ceil(30_000) {
        let (start, centre) = (rng.random_range(0..row_count - SPIKE_LEN), rng.random_range(0..channel_count));
        spikes.push((start + TROUGH_INDEX, centre));
        let amplitude = rng.random_range(150.0..400.0);
        for channel in centre.saturating_sub(10)..channel_count.min(centre + 11) {
            let [dx, dy] = [0, 1].map(|axis| positions[channel][axis] - positions[centre][axis]);
            let scale = amplitude * (-dx.hypot(dy) as f32 / 25.0).exp();
            for t in 0..SPIKE_LEN {
                let waveform = 0.3 * compute_gaussian(t, 22, 8.0) - compute_gaussian(t, TROUGH_INDEX, 4.0);
                signal[(start + t) * channel_count + channel] += scale * waveform;
            }
        }
    }
    spikes
}
