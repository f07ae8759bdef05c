//! The kernels of a covariance before and after its [`gemm`](super::gemm).

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    compensated_sum::add_compensated,
    float_bits::{is_finite_scalar, round_scalar, splat_constant},
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
    reduction::{reduce_max_plane, reduce_sum_plane},
};

/// Samples of shape (`window_count`, `row_count`, `channel_count`).
#[derive(CubeLaunch, CubeType)]
pub struct SampleShape {
    pub window_count: usize,
    pub row_count: usize,
    pub channel_count: usize,
    /// A row of non-zero weight. It is subtracted before summing, so that an offset costs no precision.
    pub reference_row: usize,
    /// The sum of a window's row weights.
    pub sample_count: u32,
}

/// The rows of the channel `means`, whose shape is (windows, `MEAN_ROW_COUNT`, channels): a float near the mean, the
/// mean minus that float, and a bound on the weighted samples' distance from it.
pub const MEAN: usize = 0;
pub const REMAINDER: usize = 1;
pub const RANGE: usize = 2;
pub const MEAN_ROW_COUNT: usize = 3;

/// The offset of a `row` of the `means` of `matrix`.
#[cube]
pub fn get_mean_offset(matrix: usize, #[comptime] row: usize, channel_count: usize) -> usize {
    (MEAN_ROW_COUNT * matrix + row) * channel_count
}

/// Rows per partial sum.
pub const PARTITION_LEN: usize = 64;

/// Loads that are issued together, so that their latencies overlap.
const LOAD_UNROLL: usize = 16;

/// The `len` rows from row `start - padding`, of which those outside the buffer are clamped to its end rows.
#[derive(CubeLaunch, CubeType)]
pub struct ClampedRange {
    pub start: usize,
    pub padding: usize,
    pub len: usize,
}

/// Writes how often each row occurs in `range`.
#[cube(launch, launch_unchecked)]
pub fn count_rows<F: Float>(
    counts: &mut [F], range: &ClampedRange, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (row, range_end) = (get_item_index(mapping), range.start + range.len);
    if row < counts.len() {
        let start = select(row == 0, 0usize, row + range.padding);
        let end = select(row + 1 == counts.len(), range_end, row + range.padding + 1);
        counts[row] = F::cast_from(clamp(end, range.start, range_end) - clamp(start, range.start, range_end));
    }
}

/// Fills `partials`, of shape (windows, partitions, 2, channels), with the sum and the maximum absolute value of the
/// weighted samples minus the reference row.
#[cube(launch, launch_unchecked)]
pub fn sum_rows<F: Float, N: Size>(
    samples: &[Vector<F, N>], weights: &[F], partials: &mut [Vector<F, N>], shape: &SampleShape,
    #[comptime] is_weighted: bool, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let pitch = shape.channel_count / N::value();
    let partition_count = shape.row_count.div_ceil(PARTITION_LEN);
    let (partition, vector) = (get_item_index(mapping) / pitch, get_item_index(mapping) % pitch);
    if partition < shape.window_count * partition_count {
        let first_row = partition / partition_count * shape.row_count;
        let start = first_row + partition % partition_count * PARTITION_LEN;
        let end = min(start + PARTITION_LEN, first_row + shape.row_count);
        let reference = samples[(first_row + shape.reference_row) * pitch + vector];
        let mut sum = splat_constant::<F, N>(0.0f32);
        let mut max_abs = splat_constant::<F, N>(0.0f32);
        for first in range_stepped(start, end, LOAD_UNROLL) {
            #[unroll]
            for step in 0..LOAD_UNROLL {
                // The reference row contributes 0.
                let row = select(first + step < end, first + step, first_row + shape.reference_row);
                let mut value = samples[row * pitch + vector] - reference;
                if comptime![is_weighted] {
                    value *= Vector::new(weights[row]);
                }
                sum += value;
                max_abs = max(max_abs, value.abs());
            }
        }
        partials[2 * partition * pitch + vector] = sum;
        partials[(2 * partition + 1) * pitch + vector] = max_abs;
    }
}

/// Reduces the `partials` of [`sum_rows()`] to `means`. No weight exceeds `max_weight`.
#[cube(launch, launch_unchecked)]
pub fn compute_channel_means<F: Float>(
    samples: &[F], partials: &[F], means: &mut [F], shape: &SampleShape, max_weight: u32,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, partition_count) = (shape.channel_count, shape.row_count.div_ceil(PARTITION_LEN));
    let (matrix, channel) = (get_item_index(mapping) / n, get_item_index(mapping) % n);
    let lane = get_lane_index(mapping.lane_count);
    if matrix < shape.window_count {
        let mut sum = F::new(0.0f32);
        let mut max_abs = F::new(0.0f32);
        let mut has_fraction = 0u32;
        for first in range_stepped(lane, partition_count, comptime![LOAD_UNROLL * mapping.lane_count]) {
            #[unroll]
            for step in 0..LOAD_UNROLL {
                let partition = first + step * mapping.lane_count;
                let index = 2 * (matrix * partition_count + min(partition, partition_count - 1)) * n + channel;
                let partial = select(partition < partition_count, partials[index], F::new(0.0f32));
                sum += partial;
                max_abs = max(max_abs, partials[index + n]);
                has_fraction |= u32::cast_from(partial != partial.floor());
            }
        }
        max_abs = reduce_max_plane::<F>(max_abs, mapping.lane_count);
        let is_integer = reduce_max_plane::<u32>(has_fraction, mapping.lane_count) == 0;
        let offset = reduce_sum_plane::<F>(sum, mapping.lane_count) / F::cast_from(shape.sample_count);
        if lane == 0 {
            let reference = samples[(matrix * shape.row_count + shape.reference_row) * n + channel];
            // Integer samples stay integers, whose products are exact. With few distinct values, rounding errors would
            // be correlated and accumulate.
            let step = select(is_integer && partition_count > 1, (offset + F::new(0.5f32)).floor(), offset);
            let mean = round_scalar::<F>(reference + step);
            let residual = round_scalar::<F>(reference - mean);
            means[get_mean_offset(matrix, MEAN, n) + channel] = mean;
            means[get_mean_offset(matrix, REMAINDER, n) + channel] = residual + offset;
            // The lower limit keeps the mean of a constant channel finite after division by the range.
            let range = fma(F::cast_from(max_weight), residual.abs(), max_abs);
            means[get_mean_offset(matrix, RANGE, n) + channel] = max(range, mean.abs() * F::new(1e-9f32));
        }
    }
}

/// Sums the `split_count` lower triangles of each window, and writes both triangles of its covariance.
#[cube(launch, launch_unchecked)]
pub fn reduce_split_k<F: Float>(
    partials: &[F], means: &[F], covariances: &mut [F], split_count: usize, shape: &SampleShape,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index) = (shape.channel_count, get_item_index(mapping));
    let (matrix, row, column) = (index / n / n, index / n % n, index % n);
    if matrix < shape.window_count && column <= row {
        let mut total = splat_constant::<F, Single>(0.0f32);
        let mut pending = splat_constant::<F, Single>(0.0f32);
        for first in range_stepped(0usize, split_count, LOAD_UNROLL) {
            #[unroll]
            for split in 0..LOAD_UNROLL {
                let part = matrix * split_count + min(first + split, split_count - 1);
                let partial = partials[(part * n + row) * n + column];
                pending += wrap_scalar::<F>(select(first + split < split_count, partial, F::new(0.0f32)));
                if comptime![split % 2 == 1] {
                    add_compensated::<F, Single>(&mut total, &mut pending);
                }
            }
        }
        let sum = (total + pending).extract(0usize);
        let remainders = get_mean_offset(matrix, REMAINDER, n);
        let entry = sum / F::cast_from(shape.sample_count) - means[remainders + row] * means[remainders + column];
        covariances[index] = entry;
        covariances[(matrix * n + column) * n + row] = entry;
    }
}

/// Writes, for each n × n matrix, 1 plus the last channel whose variance is not finite, or 0 if there is none.
#[cube(launch, launch_unchecked)]
pub fn find_non_finite_variances<F: Float>(
    covariances: &[F], channel_numbers: &mut [u32], matrix_count: usize, n: usize, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let matrix = get_item_index(mapping);
    if matrix < matrix_count {
        let mut number = 0u32;
        for channel in range_stepped(get_lane_index(mapping.lane_count), n, mapping.lane_count) {
            let is_finite = is_finite_scalar::<F>(covariances[(matrix * n + channel) * n + channel]);
            number = select(is_finite, number, channel as u32 + 1);
        }
        number = reduce_max_plane::<u32>(number, mapping.lane_count);
        if get_lane_index(mapping.lane_count) == 0 {
            channel_numbers[matrix] = number;
        }
    }
}

/// Converts `len` values of `input` from `offset` on to f64.
#[cube(launch, launch_unchecked)]
pub fn widen_samples(input: &[f32], output: &mut [f64], offset: usize, len: usize, #[comptime] mapping: WorkMapping) {
    if get_item_index(mapping) < len {
        output[get_item_index(mapping)] = f64::cast_from(input[offset + get_item_index(mapping)]);
    }
}
