//! The noise level of each channel in each window of [`NOISE_WINDOW_LEN`] rows, and adaptive thresholds.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::{get_item_index, get_lane_index},
    mask::{BlockShape, MASK_ROWS},
};

/// Rows in a window: 20 ms at 30 kHz. The level of Gaussian noise then has a standard error of about 7%.
pub const NOISE_WINDOW_LEN: usize = 600;

/// A window with fewer non-blank samples has level 0.
const MIN_SAMPLE_COUNT: f32 = 64.0;

/// The median absolute value of a standard normal distribution.
pub const NORMAL_MAD: f64 = 0.674_489_750_196_081_7;

/// Whether `value` and the `previous` sample are both zero. A pipeline outputs invalid samples as runs of zeros.
#[cube]
pub fn is_blank<N: Size>(value: Vector<f32, N>, previous: Vector<f32, N>) -> Vector<bool, N> {
    (value.abs() + previous.abs()).equal(&Vector::new(0.0f32))
}

#[derive(CubeLaunch, CubeType)]
pub struct WindowNoiseArgs {
    pub first_row: usize,
    pub end_row: usize,
    pub pitch: usize,
    pub pass_count: u32,
}

/// Sets `levels`, of shape (windows, pitch), to the median absolute value divided by `NORMAL_MAD`.
///
/// The first pass starts from the mean absolute value. Each later one counts the fraction f below the estimate, and
/// corrects that by the half-normal quantile function, to which f / (1 − f²)^¼ is nearly proportional.
#[cube(launch, launch_unchecked)]
pub fn estimate_window_noise<N: Size>(
    block: &[Vector<f32, N>], levels: &mut [Vector<f32, N>], args: &WindowNoiseArgs, #[comptime] mapping: WorkMapping,
) {
    let (end_row, pitch) = (args.end_row, args.pitch);
    let vector = get_item_index(mapping) % pitch;
    let start_row = args.first_row + get_item_index(mapping) / pitch * NOISE_WINDOW_LEN;
    if start_row < end_row {
        let zero = Vector::<f32, N>::new(0.0f32);
        let one = Vector::<f32, N>::new(1.0f32);
        let mut median = Vector::<f32, N>::new(0.0f32);
        for pass in 0..args.pass_count {
            let mut previous = Vector::<f32, N>::new(0.0f32);
            let mut count = Vector::<f32, N>::new(0.0f32);
            let mut sum = Vector::<f32, N>::new(0.0f32);
            let mut count_above = Vector::<f32, N>::new(0.0f32);
            for row in start_row..min(start_row + NOISE_WINDOW_LEN, end_row) {
                let value = block[row * pitch + vector].abs();
                count += select_many(is_blank::<N>(value, previous), zero, one);
                sum += value;
                count_above += select_many(value.greater_than(&median), one, zero);
                previous = value;
            }
            let divisor = max(count, one);
            let fraction = clamp(one - count_above / divisor, Vector::new(0.02f32), Vector::new(0.98f32));
            let correction = Vector::new(0.537_285f32) * (one - fraction * fraction).sqrt().sqrt() / fraction;
            median = select(pass == 0, Vector::new(0.845f32) * sum / divisor, median * correction);
            median = select_many(count.less_than(&Vector::new(MIN_SAMPLE_COUNT)), zero, median);
        }
        levels[get_item_index(mapping)] = median * Vector::new(comptime![NORMAL_MAD.recip() as f32]);
    }
}

/// Marks the samples beyond their channel's entry in `thresholds` times its level, which is the mean of the non-zero
/// `levels` of their window and the two adjacent ones. Each unit writes one word of the mask.
#[cube(launch, launch_unchecked)]
pub fn mark_crossings<N: Size>(
    block: &[Vector<f32, N>], levels: &[Vector<f32, N>], thresholds: &[Vector<f32, N>], mask: &mut [Vector<u32, N>],
    row_count: usize, pitch: usize, #[comptime] mapping: WorkMapping,
) {
    let vector = get_item_index(mapping) % pitch;
    let start_row = get_item_index(mapping) / pitch * MASK_ROWS;
    if start_row < row_count {
        let zero = Vector::<f32, N>::new(0.0f32);
        let mut limit = Vector::<f32, N>::new(0.0f32);
        let mut word = Vector::<u32, N>::new(0u32);
        for row in start_row..min(start_row + MASK_ROWS, row_count) {
            if row == start_row || row % NOISE_WINDOW_LEN == 0 {
                let window = row / NOISE_WINDOW_LEN;
                let mut sum = Vector::<f32, N>::new(0.0f32);
                let mut count = Vector::<f32, N>::new(0.0f32);
                for other_window in max(window, 1usize) - 1..min(window + 2, row_count.div_ceil(NOISE_WINDOW_LEN)) {
                    sum += levels[other_window * pitch + vector];
                    count += select_many(
                        levels[other_window * pitch + vector].greater_than(&zero),
                        Vector::new(1.0f32),
                        zero,
                    );
                }
                let level = sum / max(count, Vector::new(1.0f32));
                limit = select_many(count.equal(&zero), Vector::new(f32::MAX), thresholds[vector] * level);
            }
            let bit = Vector::new(1u32 << (row - start_row) as u32);
            word |= select_many(block[row * pitch + vector].abs().greater_than(&limit), bit, Vector::new(0u32));
        }
        mask[get_item_index(mapping)] = word;
    }
}

/// Multiplies each sample by its window's entry in `scales`. Row 0 is row `window_offset` of the first window.
#[cube(launch, launch_unchecked)]
pub fn scale_windows(
    block: &[f32], scales: &[f32], output: &mut [f32], shape: &BlockShape, window_offset: usize,
    #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < shape.row_count {
        let window_start = (row + window_offset) / NOISE_WINDOW_LEN * shape.channel_count;
        for channel in range_stepped(get_lane_index(mapping.lane_count), shape.channel_count, mapping.lane_count) {
            let index = row * shape.channel_count + channel;
            output[index] = block[index] * scales[window_start + channel];
        }
    }
}
