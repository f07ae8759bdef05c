//! A single-pass test on the raw samples, which lets a clean block skip classification.

use cubecl::prelude::*;
use dspk_core::WorkMapping;
use dspk_io::SampleType;

use super::criteria::{LOWER_LIMIT, MIN_FLAT_LEN, STEP_ISOLATION, STEP_THRESHOLD, UPPER_LIMIT};
use crate::{
    components::{
        indexing::{get_item_index, is_any_set},
        reduction::reduce_max_plane,
    },
    signal::convert::{decode_half_word, load_unaligned},
};

/// Rows that consecutive items overlap by, because a step is compared with the differences on both sides.
pub const SCAN_OVERLAP: usize = 3;

/// The compile-time options of [`scan_samples()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScanConfig {
    /// The type of samples that are packed two per `u32`, for devices without 16-bit types.
    pub packing: Option<SampleType>,
    /// Rows that are loaded before any is used. It divides `chunk_len` − 1.
    pub load_unroll: usize,
    /// Consecutive units that share one flag.
    pub plane_size: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct ScanArgs {
    pub row_count: usize,
    /// Columns of the input and of the criteria. It is at least the vector width.
    pub stride: usize,
    /// Rows per item. It is at most `row_count`.
    pub chunk_len: usize,
    pub item_count: usize,
}

/// The consecutive samples from `start` on.
#[cube]
fn load_vector<S: Numeric, N: Size>(input: &[S], start: usize, #[comptime] config: ScanConfig) -> Vector<f32, N> {
    if comptime![config.packing.is_some()] {
        Vector::new(decode_half_word(u32::cast_from(input[start / 2]), start, comptime![config.packing.unwrap()]))
    } else {
        load_unaligned::<S, N>(input, start)
    }
}

/// Sets a flag wherever [`classify`](crate::invalid::classify) may find an invalid sample.
#[cube(launch, launch_unchecked)]
pub fn scan_samples<S: Numeric, N: Size>(
    input: &[S], criteria: &[f32], flags: &mut [u32], args: &ScanArgs, #[comptime] config: ScanConfig,
    #[comptime] mapping: WorkMapping, #[define(S)] _sample: ElemType,
) {
    let (index, stride) = (get_item_index(mapping), args.stride);
    let mut flag = 0u32;
    if index < args.item_count {
        let pitch = stride.div_ceil(N::value());
        let column = min(index % pitch * N::value(), stride - N::value());
        let first = min(index / pitch * (args.chunk_len - SCAN_OVERLAP), args.row_count - args.chunk_len);
        let zero = Vector::<f32, N>::new(0.0f32);
        let unity = Vector::<f32, N>::new(1.0f32);
        let min_flat_len = load_unaligned::<f32, N>(criteria, MIN_FLAT_LEN * stride + column);
        let step_threshold = load_unaligned::<f32, N>(criteria, STEP_THRESHOLD * stride + column);
        let mut previous = load_vector::<S, N>(input, first * stride + column, config);
        let mut min_value = previous;
        let mut max_value = previous;
        let mut repeat_count = Vector::<f32, N>::new(0.0f32);
        let mut max_repeat_count = Vector::<f32, N>::new(0.0f32);
        // The differences before the first row are unknown. These values rule out a step next to them.
        let mut earlier_change = Vector::<f32, N>::new(1e37f32);
        let mut middle_change = Vector::<f32, N>::new(1e37f32);
        let mut step_excess = Vector::<f32, N>::new(0.0f32);
        let mut values = Array::<Vector<f32, N>>::new(config.load_unroll);
        for start in range_stepped(first + 1, first + args.chunk_len, config.load_unroll) {
            #[unroll]
            for offset in 0..config.load_unroll {
                values[offset] = load_vector::<S, N>(input, (start + offset) * stride + column, config);
            }
            #[unroll]
            for offset in 0..config.load_unroll {
                let change = (values[offset] - previous).abs();
                previous = values[offset];
                min_value = min(min_value, previous);
                max_value = max(max_value, previous);
                repeat_count = select_many(change.equal(&zero), repeat_count + unity, zero);
                max_repeat_count = max(max_repeat_count, repeat_count);
                let limit = max(step_threshold, Vector::new(STEP_ISOLATION) * (earlier_change + change));
                step_excess = max(step_excess, middle_change - limit);
                earlier_change = middle_change;
                middle_change = change;
            }
        }
        // Follow the runs that cross the end of the chunk.
        repeat_count = select_many(min_flat_len.less_than(&Vector::new(f32::MAX)), repeat_count, zero);
        let mut row = first + args.chunk_len;
        while row < args.row_count
            && is_any_set::<N>(repeat_count.greater_than(&zero).vec_and(repeat_count.less_than(&min_flat_len)))
        {
            let is_repeat = load_vector::<S, N>(input, row * stride + column, config).equal(&previous);
            repeat_count = select_many(is_repeat.vec_and(repeat_count.greater_than(&zero)), repeat_count + unity, zero);
            max_repeat_count = max(max_repeat_count, repeat_count);
            row += 1;
        }
        let lower_limit = load_unaligned::<f32, N>(criteria, LOWER_LIMIT * stride + column);
        let upper_limit = load_unaligned::<f32, N>(criteria, UPPER_LIMIT * stride + column);
        let is_low = is_any_set::<N>(min_value.less_equal(&lower_limit));
        let is_saturated = is_low || is_any_set::<N>(max_value.greater_equal(&upper_limit));
        let is_flat = is_any_set::<N>((max_repeat_count + unity).greater_equal(&min_flat_len));
        flag = u32::cast_from(is_saturated || is_flat || is_any_set::<N>(step_excess.greater_than(&zero)));
    }
    flag = reduce_max_plane::<u32>(flag, config.plane_size);
    if index < args.item_count && index % config.plane_size == 0 {
        flags[index / config.plane_size] = flag;
    }
}
