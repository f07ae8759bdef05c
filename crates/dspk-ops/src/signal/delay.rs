use dspk_core::{Buffer, Device, LaunchGeometry, Result, checks::check_range};
use dspk_kernels::signal::delay::{DelayArgsLaunch, ROWS_PER_ITEM, apply_delays};

use super::{
    block::{create_block, get_row_count, get_row_vector_width},
    fir::{Window, compute_sinc},
};
use crate::launch::launch;

/// This window keeps the error under 0.1% up to 0.43 of the sample rate.
const WINDOW: Window = Window::Kaiser(7.0);

/// Aligns the sampling times of channels that share a multiplexed converter, by windowed-sinc interpolation.
/// Without it, a reference across channels leaves part of any high-frequency common signal.
#[derive(Clone)]
pub struct DelayCorrection {
    /// The shape is (taps, channels).
    taps: Buffer<f32>,
}

impl DelayCorrection {
    /// The number of samples that the correction reads on each side of an output.
    pub const MARGIN: usize = 16;

    /// Channel i is sampled `delays[i]` sample periods late, from −1 to 1.
    pub fn new(device: &Device, delays: &[f64]) -> Result<Self> {
        let (tap_count, radius) = (2 * Self::MARGIN + 1, Self::MARGIN as f64);
        let compute_weight = |lag: f64| match lag.abs() < radius {
            true => compute_sinc(lag) * WINDOW.evaluate_at(lag / radius),
            false => 0.0,
        };
        let mut taps = vec![0.0; tap_count * delays.len()];
        for (channel, &delay) in delays.iter().enumerate() {
            check_range(format_args!("the delay of channel {channel}, in samples,"), delay, -1.0, 1.0)?;
            let weights: Vec<_> = (0..tap_count).map(|tap| compute_weight(tap as f64 - radius + delay)).collect();
            let total: f64 = weights.iter().sum();
            for (tap, weight) in weights.iter().enumerate() {
                taps[tap * delays.len() + channel] = (weight / total) as f32;
            }
        }
        Ok(Self { taps: Buffer::from_vec(device, taps, &[tap_count, delays.len()])? })
    }

    /// Corrects a block, which is extended by repeating its first and last samples.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let (device, channel_count) = (self.taps.device(), self.taps.shape()[1]);
        let row_count = get_row_count(block, device, channel_count)?;
        create_block(device, [row_count, channel_count], |output| {
            let width = get_row_vector_width(device, channel_count);
            let args = DelayArgsLaunch { row_count, pitch: channel_count / width, radius: Self::MARGIN };
            let item_count = row_count.div_ceil(ROWS_PER_ITEM) * args.pitch;
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), item_count);
            // In bounds: the taps and both blocks have the same channel count, and the kernel clamps its rows.
            launch!(
                device,
                geometry,
                apply_delays(width, block.as_arg(), self.taps.as_arg(), output.as_arg(), args, geometry.mapping)
            );
            Ok(())
        })
    }
}
