//! Statistics of each channel in each short window, for finding dead channels, gaps and artefacts.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// Output rows per window.
pub const WINDOW_ROWS: usize = 10;
/// These rows describe the raw samples.
pub const MIN_VALUE: usize = 0;
pub const MAX_VALUE: usize = 1;
/// 1 if any sample lies between those two, else 0.
pub const HAS_THIRD_LEVEL: usize = 2;
/// The count, sum and minimum of the non-zero absolute differences between consecutive samples.
pub const CHANGE_COUNT: usize = 3;
pub const CHANGE_SUM: usize = 4;
pub const MIN_CHANGE: usize = 5;
/// These rows describe the valid filtered samples.
pub const VALID_COUNT: usize = 6;
pub const MEAN: usize = 7;
pub const VARIANCE: usize = 8;
pub const MAX_DEVIATION: usize = 9;

#[derive(CubeLaunch, CubeType)]
pub struct WindowArgs {
    /// The row of `raw` that corresponds to row 0 of `filtered`.
    pub raw_offset: usize,
    pub row_count: usize,
    pub pitch: usize,
    pub window_len: usize,
    /// Non-zero if a zero in `filtered` is an invalid sample.
    pub has_invalid: u32,
}

/// 1 where `value` is valid, else 0.
#[cube]
fn get_weight<N: Size>(value: Vector<f32, N>, args: &WindowArgs) -> Vector<f32, N> {
    let zero_weight = Vector::<f32, N>::cast_from(1 - args.has_invalid);
    select_many(value.equal(&Vector::new(0.0f32)), zero_weight, Vector::new(1.0f32))
}

/// Fills `output`, of shape (windows, `WINDOW_ROWS`, pitch).
#[cube(launch, launch_unchecked)]
pub fn reduce_windows<N: Size>(
    raw: &[Vector<f32, N>], filtered: &[Vector<f32, N>], output: &mut [Vector<f32, N>], args: &WindowArgs,
    #[comptime] mapping: WorkMapping,
) {
    let pitch = args.pitch;
    let vector = get_item_index(mapping) % pitch;
    let window = get_item_index(mapping) / pitch;
    let first = window * args.window_len;
    if first < args.row_count {
        let end = min(first + args.window_len, args.row_count);
        let zero = Vector::<f32, N>::new(0.0f32);
        let unity = Vector::<f32, N>::new(1.0f32);
        let baseline = filtered[first * pitch + vector];
        let mut previous = raw[(args.raw_offset + first) * pitch + vector];
        let mut min_value = previous;
        let mut max_value = previous;
        let mut change_count = Vector::<f32, N>::new(0.0f32);
        let mut change_sum = Vector::<f32, N>::new(0.0f32);
        let mut min_change = Vector::<f32, N>::new(f32::MAX);
        let mut valid_count = Vector::<f32, N>::new(0.0f32);
        let mut sum = Vector::<f32, N>::new(0.0f32);
        for row in first..end {
            let value = raw[(args.raw_offset + row) * pitch + vector];
            let change = (value - previous).abs();
            let is_repeat = change.equal(&zero);
            previous = value;
            min_value = min(min_value, value);
            max_value = max(max_value, value);
            change_count += select_many(is_repeat, zero, unity);
            change_sum += change;
            min_change = select_many(is_repeat, min_change, min(min_change, change));
            let sample = filtered[row * pitch + vector];
            let weight = get_weight::<N>(sample, args);
            valid_count += weight;
            sum = fma(weight, sample - baseline, sum);
        }
        let divisor = max(valid_count, unity);
        let mean = baseline + sum / divisor;
        let mut has_third_level = Vector::<f32, N>::new(0.0f32);
        let mut square_sum = Vector::<f32, N>::new(0.0f32);
        let mut max_deviation = Vector::<f32, N>::new(0.0f32);
        for row in first..end {
            let value = raw[(args.raw_offset + row) * pitch + vector];
            let is_interior = value.greater_than(&min_value).vec_and(value.less_than(&max_value));
            has_third_level = select_many(is_interior, unity, has_third_level);
            let sample = filtered[row * pitch + vector];
            let deviation = get_weight::<N>(sample, args) * (sample - mean);
            square_sum = fma(deviation, deviation, square_sum);
            max_deviation = max(max_deviation, deviation.abs());
        }
        let index = window * WINDOW_ROWS * pitch + vector;
        output[index + MIN_VALUE * pitch] = min_value;
        output[index + MAX_VALUE * pitch] = max_value;
        output[index + HAS_THIRD_LEVEL * pitch] = has_third_level;
        output[index + CHANGE_COUNT * pitch] = change_count;
        output[index + CHANGE_SUM * pitch] = change_sum;
        output[index + MIN_CHANGE * pitch] = min_change;
        output[index + VALID_COUNT * pitch] = valid_count;
        output[index + MEAN * pitch] = mean;
        output[index + VARIANCE * pitch] = square_sum / divisor;
        output[index + MAX_DEVIATION * pitch] = max_deviation;
    }
}
