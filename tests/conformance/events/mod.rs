mod peaks;
mod statistics;
mod streams;
mod tracking;
mod waveforms;

use dspk_ops::{Buffer, Device, Probe};
use dspk_tests::{
    error_metrics::upload_matrices,
    signals::{generate_noise, generate_two_column_positions},
};
use faer::Mat;

use crate::Suite;

pub(crate) fn register(suite: &mut Suite) {
    statistics::register(suite);
    peaks::register(suite);
    waveforms::register(suite);
    streams::register(suite);
    tracking::register(suite);
}

const SAMPLE_RATE: f64 = 30_000.0;

fn upload_block(device: &Device, signal: &Mat<f64>) -> Buffer<f32> {
    upload_matrices(device, std::slice::from_ref(signal)).reshape(&[signal.nrows(), signal.ncols()]).unwrap()
}

/// Noise with an RMS of about 25, in multiples of `step`. A coarse step makes many ties.
fn generate_quantised_noise(sample_count: usize, channel_count: usize, step: f64) -> Mat<f64> {
    let noise = generate_noise(sample_count, channel_count, (sample_count + channel_count) as u64);
    Mat::from_fn(sample_count, channel_count, |i, j| f64::from(((noise[(i, j)] / step).round() * step) as f32))
}

/// Two adjacent shanks, with channel 2 excluded.
fn create_two_shank_probe(channel_count: usize) -> Probe {
    let mut probe = Probe::from_positions(&generate_two_column_positions(channel_count));
    for (index, channel) in probe.channels.iter_mut().enumerate() {
        (channel.shank, channel.excluded) = (u32::from(3 * index > 2 * channel_count), index == 2);
    }
    probe
}
