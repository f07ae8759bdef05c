//! Shrinks a covariance C toward μI, where μ is its mean variance.
//!
//! Sums are in units of μ, so that fourth powers cannot overflow or underflow.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::covariance::{MEAN, REMAINDER, SampleShape, get_mean_offset};
use crate::components::{
    float_bits::{is_finite_scalar, round_scalar, set_nan_where},
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
    reduction::reduce_sum_plane,
};

/// The sum of `len` entries of `values`, `stride` apart from `start`, by all the lanes of an item.
#[cube]
fn sum_strided<F: Float>(values: &[F], start: usize, stride: usize, len: usize, #[comptime] mapping: WorkMapping) -> F {
    let mut sum = F::new(0.0f32);
    for index in range_stepped(get_lane_index(mapping.lane_count), len, mapping.lane_count) {
        sum += values[start + index * stride];
    }
    reduce_sum_plane::<F>(sum, mapping.lane_count)
}

/// μ, or 1 for a zero matrix.
#[cube]
fn compute_mean_variance<F: Float>(covariances: &[F], matrix: usize, n: usize, #[comptime] mapping: WorkMapping) -> F {
    let mean = sum_strided::<F>(covariances, matrix * n * n, n + 1, n, mapping) / F::cast_from(n);
    select(mean == F::new(0.0f32), F::new(1.0f32), mean)
}

/// Sums |x|⁴ / μ² over each of `partition_count` partitions of each window's centred samples, for Ledoit–Wolf.
#[cube(launch, launch_unchecked)]
pub fn sum_fourth_powers<F: Float>(
    samples: &[F], channel_means: &[F], covariances: &[F], sums: &mut [F], shape: &SampleShape, partition_count: usize,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, index, lane) = (shape.channel_count, get_item_index(mapping), get_lane_index(mapping.lane_count));
    let matrix = index / partition_count;
    if matrix < shape.window_count {
        let inverse_variance = F::new(1.0f32) / compute_mean_variance::<F>(covariances, matrix, n, mapping);
        let partition_len = shape.row_count.div_ceil(partition_count);
        let first_row = index % partition_count * partition_len;
        let mut sum = F::new(0.0f32);
        for row in first_row..min(first_row + partition_len, shape.row_count) {
            let mut squares = F::new(0.0f32);
            for channel in range_stepped(lane, n, mapping.lane_count) {
                let sample = samples[(matrix * shape.row_count + row) * n + channel];
                let difference = round_scalar::<F>(sample - channel_means[get_mean_offset(matrix, MEAN, n) + channel]);
                // `MEAN` is an integer for integer-valued samples, so `REMAINDER` can be as large as 0.5.
                let value = difference - channel_means[get_mean_offset(matrix, REMAINDER, n) + channel];
                squares = fma(value, value, squares);
            }
            let squared_norm = reduce_sum_plane::<F>(squares, mapping.lane_count) * inverse_variance;
            sum = fma(squared_norm, squared_norm, sum);
        }
        if lane == 0 {
            sums[index] = sum;
        }
    }
}

/// Writes each row's contribution to |C − μI|² / μ².
#[cube(launch, launch_unchecked)]
pub fn compute_row_distances<F: Float>(
    covariances: &[F], distances: &mut [F], shape: &SampleShape, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let (n, row, lane) = (shape.channel_count, get_item_index(mapping), get_lane_index(mapping.lane_count));
    if row / n < shape.window_count {
        let mean = compute_mean_variance::<F>(covariances, row / n, n, mapping);
        let mut squares = F::new(0.0f32);
        for column in range_stepped(lane, n, mapping.lane_count) {
            let entry = covariances[row * n + column] / mean - F::cast_from(row % n == column);
            squares = fma(entry, entry, squares);
        }
        squares = reduce_sum_plane::<F>(squares, mapping.lane_count);
        if lane == 0 {
            distances[row] = squares;
        }
    }
}

/// Writes (1 − s) C + s μ I and the intensity s. With a `partition_count` of `fourth_powers`, s is Ledoit and Wolf's.
/// With 0, it is the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero, without their 2 / n terms.
#[cube(launch, launch_unchecked)]
pub fn apply_shrinkage<F: Float>(
    covariances: &[F], distances: &[F], fourth_powers: &[F], output: &mut [F], intensities: &mut [F],
    shape: &SampleShape, partition_count: usize, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, row, lane) = (shape.channel_count, get_item_index(mapping), get_lane_index(mapping.lane_count));
    let matrix = row / n;
    if matrix < shape.window_count {
        let mean = compute_mean_variance::<F>(covariances, matrix, n, mapping);
        let distance = sum_strided::<F>(distances, matrix * n, 1usize, n, mapping);
        let (matrix_order, sample_count) = (F::cast_from(n), F::cast_from(shape.sample_count));
        let mut noise = (distance + matrix_order + matrix_order * matrix_order) / (sample_count + F::new(1.0f32));
        // With one channel, C is already μI.
        let mut is_unshrunk =
            sum_strided::<F>(covariances, matrix * n * n, n + 1, n, mapping) == F::new(0.0f32) || n == 1;
        if partition_count > 0 {
            let sum = sum_strided::<F>(fourth_powers, matrix * partition_count, 1usize, partition_count, mapping);
            noise = max(sum / sample_count - distance - matrix_order, F::new(0.0f32)) / sample_count;
            is_unshrunk = is_unshrunk || distance == F::new(0.0f32);
        }
        let ratio = select(noise >= distance, F::new(1.0f32), noise / distance);
        let is_non_finite = wrap_scalar::<bool>(!is_finite_scalar::<F>(distance));
        let intensity = wrap_scalar::<F>(select(is_unshrunk, F::new(0.0f32), ratio));
        let intensity = set_nan_where::<F, Single>(is_non_finite, intensity).extract(0usize);
        for column in range_stepped(lane, n, mapping.lane_count) {
            let target = select(row % n == column, intensity * mean, F::new(0.0f32));
            output[row * n + column] = fma(F::new(1.0f32) - intensity, covariances[row * n + column], target);
        }
        if lane == 0 && row % n == 0 {
            intensities[matrix] = intensity;
        }
    }
}
