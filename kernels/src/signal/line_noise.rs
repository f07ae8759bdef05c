//! Subtracts the mains-periodic component from a segment of rows. Zeros are invalid samples, and stay zero.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// Taps of the interpolator, of which `LEADING_TAP_COUNT` precede the floor of the position.
pub const TAP_COUNT: usize = 6;
const LEADING_TAP_COUNT: usize = 2;

/// A segment of a block. Its template has a row for each phase from −`LEADING_TAP_COUNT` samples on.
#[derive(CubeLaunch, CubeType)]
pub struct Segment {
    pub first_row: usize,
    pub row_count: usize,
    pub pitch: usize,
    /// In samples.
    pub period: f32,
    pub template_len: usize,
}

/// The Lagrange polynomial through `TAP_COUNT` rows from `first` on, at `fraction` past the leading ones. The second
/// result is the minimum absolute value among those rows.
#[cube]
fn interpolate_rows<N: Size>(
    rows: &[Vector<f32, N>], first: usize, vector: usize, pitch: usize, fraction: f32,
) -> (Vector<f32, N>, Vector<f32, N>) {
    let mut sum = Vector::<f32, N>::new(0.0f32);
    let mut min_abs = Vector::<f32, N>::new(f32::MAX);
    #[unroll]
    for tap in 0..TAP_COUNT {
        let mut weight = 1.0f32;
        #[unroll]
        for other in 0..TAP_COUNT {
            if comptime![other != tap] {
                let node = comptime![other as f32 - LEADING_TAP_COUNT as f32];
                weight *= (fraction - node) * comptime![1.0 / (tap as f32 - other as f32)];
            }
        }
        let value = rows[(first + tap) * pitch + vector];
        sum = fma(Vector::new(weight), value, sum);
        min_abs = min(min_abs, value.abs());
    }
    (sum, min_abs)
}

/// Averages the segment's periods at each phase. Values over five mean absolute deviations from the first mean are
/// excluded from the second, so that a spike is not subtracted from the other periods.
#[cube(launch, launch_unchecked)]
pub fn fold_periods<N: Size>(
    block: &[Vector<f32, N>], template: &mut [Vector<f32, N>], segment: &Segment, #[comptime] mapping: WorkMapping,
) {
    let vector = get_item_index(mapping) % segment.pitch;
    let phase = get_item_index(mapping) / segment.pitch;
    if phase < segment.template_len {
        let zero = Vector::<f32, N>::new(0.0f32);
        let unity = Vector::<f32, N>::new(1.0f32);
        let period_count = usize::cast_from(f32::cast_from(segment.row_count) / segment.period) + 1;
        let mut mean = Vector::<f32, N>::new(0.0f32);
        let mut limit = Vector::<f32, N>::new(f32::MAX);
        for pass in 0..3u32 {
            let mut count = Vector::<f32, N>::new(0.0f32);
            let mut sum = Vector::<f32, N>::new(0.0f32);
            let mut deviation_sum = Vector::<f32, N>::new(0.0f32);
            for period in 0..period_count {
                let start = f32::cast_from(period) * segment.period;
                // The first tap's row in the segment, plus 2 `LEADING_TAP_COUNT` so that it is not negative.
                let shifted_row = usize::cast_from(start) + phase;
                if shifted_row >= 2 * LEADING_TAP_COUNT
                    && shifted_row + TAP_COUNT <= segment.row_count + 2 * LEADING_TAP_COUNT
                {
                    let first = segment.first_row + shifted_row - 2 * LEADING_TAP_COUNT;
                    let (value, min_abs) =
                        interpolate_rows::<N>(block, first, vector, segment.pitch, start - start.floor());
                    let deviation = (value - mean).abs();
                    let is_included = min_abs.greater_than(&zero).vec_and(deviation.less_equal(&limit));
                    let weight = select_many(is_included, unity, zero);
                    count += weight;
                    sum = fma(weight, value, sum);
                    deviation_sum = fma(weight, deviation, deviation_sum);
                }
            }
            // The mean of one or two periods would be dominated by their noise and spikes.
            mean = select_many(count.greater_than(&Vector::new(2.0f32)), sum / max(count, unity), zero);
            if pass == 1 {
                limit = Vector::new(5.0f32) * deviation_sum / max(count, unity) + Vector::new(1e-5f32) * mean.abs();
            }
        }
        template[get_item_index(mapping)] = mean;
    }
}

/// Subtracts the template at each row's phase, in place.
#[cube(launch, launch_unchecked)]
pub fn subtract_template<N: Size>(
    block: &mut [Vector<f32, N>], template: &[Vector<f32, N>], segment: &Segment, #[comptime] mapping: WorkMapping,
) {
    let vector = get_item_index(mapping) % segment.pitch;
    let row = get_item_index(mapping) / segment.pitch;
    if row < segment.row_count {
        let time = f32::cast_from(row);
        let phase = clamp(time - (time / segment.period).floor() * segment.period, 0.0f32, segment.period);
        let (periodic, _) =
            interpolate_rows::<N>(template, usize::cast_from(phase), vector, segment.pitch, phase - phase.floor());
        let index = (segment.first_row + row) * segment.pitch + vector;
        let value = block[index];
        block[index] = select_many(value.equal(&Vector::new(0.0f32)), value, value - periodic);
    }
}
