//! Two consecutive order statistics of each channel, by radix selection.
//!
//! Floats are mapped to integer keys with the same order. Each pass builds a histogram of the next digit of the keys
//! that match the known prefix, and [`select_radix_digit()`] selects the digit that contains the requested rank.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::noise::is_blank;
use crate::components::{
    float_bits::{from_sort_key, get_magnitude, is_finite, to_sort_keys},
    indexing::{Single, gather_lanes, get_item_index, get_lane_index, is_any_set, scatter_lanes, wrap_scalar},
    reduction::reduce_sum_plane,
};

pub const DIGIT_BITS: u32 = 8;
pub const BIN_COUNT: usize = 1 << DIGIT_BITS;
/// The bit offset of the most significant digit.
pub const TOP_SHIFT: u32 = 32 - DIGIT_BITS;

/// Rows of a histogram, which has a column per channel: the bins, and two maxima.
pub const HISTOGRAM_ROWS: usize = BIN_COUNT + 2;
/// The bitwise complement of the smallest key above the prefix.
const SUCCESSOR: usize = BIN_COUNT;
const MAX_MAGNITUDE: usize = BIN_COUNT + 1;

/// Rows of the state, which has a column per channel.
pub const STATE_ROWS: usize = 5;
/// The key's prefix, and after the last pass the bits of the order statistic.
pub const LOWER: usize = 0;
/// After the last pass, the bits of the order statistic `rank_step` ranks higher.
pub const UPPER: usize = 1;
/// Non-zero if a value was NaN or infinite.
pub const HAS_NON_FINITE: usize = 2;
/// The requested rank among the keys that match the prefix.
const RANK: usize = 3;
/// The number of keys, without blank samples.
const KEY_COUNT: usize = 4;

/// Rows that a unit loads before it counts any.
const LOAD_UNROLL: usize = 8;

/// One pass over a block.
#[derive(CubeLaunch, CubeType)]
pub struct RadixPass {
    pub row_count: usize,
    pub channel_count: usize,
    /// Rows per cube or core.
    pub run_len: usize,
    /// The bit offset of the digit.
    pub shift: u32,
    /// The bits above the digit.
    pub prefix_mask: u32,
    /// Non-zero to count absolute deviations from the midpoint of `LOWER` and `UPPER` in `centres`, an earlier state.
    pub is_centred: u32,
}

#[derive(CubeLaunch, CubeType)]
pub struct RankQuery {
    pub channel_count: usize,
    pub shift: u32,
    pub rank: u32,
    pub rank_step: u32,
}

#[cube]
fn compute_keys<N: Size>(values: Vector<f32, N>, centre: Vector<f32, N>, pass: &RadixPass) -> Vector<u32, N> {
    let deviations = Vector::<f32, N>::reinterpret(get_magnitude::<f32, N>(values - centre));
    to_sort_keys::<N>(select(pass.is_centred != 0, deviations, values))
}

#[cube]
fn compute_midpoint<N: Size>(lower: Vector<u32, N>, upper: Vector<u32, N>) -> Vector<f32, N> {
    let half = Vector::new(0.5f32);
    Vector::<f32, N>::reinterpret(lower) * half + Vector::<f32, N>::reinterpret(upper) * half
}

/// A term of the maximum in `SUCCESSOR`.
#[cube]
fn invert_if_above<N: Size>(keys: Vector<u32, N>, prefix: Vector<u32, N>, pass: &RadixPass) -> Vector<u32, N> {
    let is_above = (keys & Vector::new(pass.prefix_mask)).greater_than(&prefix);
    select_many(is_above, keys ^ Vector::new(u32::MAX), Vector::new(0u32))
}

/// The magnitude of the float with this key.
#[cube]
fn get_key_magnitude<N: Size>(keys: Vector<u32, N>) -> Vector<u32, N> {
    max(keys, keys ^ Vector::new(u32::MAX)) & Vector::new(0x7fff_ffffu32)
}

#[cube(launch, launch_unchecked)]
pub fn clear_histograms<N: Size>(histograms: &mut [Vector<u32, N>], len: usize, #[comptime] mapping: WorkMapping) {
    if get_item_index(mapping) < len {
        histograms[get_item_index(mapping)] = Vector::new(0u32);
    }
}

/// Adds all `copy_count` histograms into the first, and clears the others. A row has `pitch` vectors.
#[cube(launch, launch_unchecked)]
pub fn merge_histograms<N: Size>(
    histograms: &mut [Vector<u32, N>], copy_count: usize, pitch: usize, #[comptime] mapping: WorkMapping,
) {
    let index = get_item_index(mapping);
    if index < HISTOGRAM_ROWS * pitch {
        let mut merged = histograms[index];
        for copy in 1..copy_count {
            let other = histograms[copy * HISTOGRAM_ROWS * pitch + index];
            merged = select(index < BIN_COUNT * pitch, merged + other, max(merged, other));
            histograms[copy * HISTOGRAM_ROWS * pitch + index] = Vector::new(0u32);
        }
        histograms[index] = merged;
    }
}

/// A cube counts `tile_width` channels of a run of rows in shared memory, and adds the counts to `histogram`.
/// The units of a plane have different channels, which avoids atomic contention and bank conflicts.
#[cube(launch, launch_unchecked)]
pub fn count_digits_gpu(
    block: &[f32], centres: &[u32], state: &[u32], histogram: &mut [Atomic<u32>], pass: &RadixPass,
    #[comptime] tile_width: usize, #[comptime] unit_count: usize, #[comptime] skips_blanks: bool,
) {
    let counts = Shared::<[Atomic<u32>]>::new_slice(comptime![BIN_COUNT * tile_width]);
    let row_stride = comptime![unit_count / tile_width];
    let (pitch, tile_count) = (pass.channel_count, pass.channel_count.div_ceil(tile_width));
    let (unit_row, column) = (UNIT_POS as usize / tile_width, get_lane_index(tile_width));
    let channel = CUBE_POS % tile_count * tile_width + column;
    for bin in range_stepped(unit_row, BIN_COUNT, row_stride) {
        counts[bin * tile_width + column].store(0u32);
    }
    sync_cube();
    if channel < pass.channel_count {
        let first_row = CUBE_POS / tile_count * pass.run_len;
        let end_row = min(first_row + pass.run_len, pass.row_count);
        let prefix = wrap_scalar::<u32>(state[LOWER * pitch + channel] & pass.prefix_mask);
        let (lower, upper) = (centres[LOWER * pitch + channel], centres[UPPER * pitch + channel]);
        let centre = compute_midpoint::<Single>(wrap_scalar::<u32>(lower), wrap_scalar::<u32>(upper));
        let mut values = Array::<f32>::new(LOAD_UNROLL);
        let mut successor = 0u32;
        let mut max_magnitude = 0u32;
        for start in range_stepped(first_row + unit_row, end_row, comptime![LOAD_UNROLL * row_stride]) {
            #[unroll]
            for step in 0..LOAD_UNROLL {
                values[step] = block[min(start + step * row_stride, end_row - 1) * pitch + channel];
            }
            #[unroll]
            for step in 0..LOAD_UNROLL {
                let keys = compute_keys::<Single>(wrap_scalar::<f32>(values[step]), centre, pass);
                let key = keys.extract(0usize);
                let mut is_counted = start + step * row_stride < end_row;
                let mut inverted = invert_if_above::<Single>(keys, prefix, pass).extract(0usize);
                if comptime![skips_blanks] {
                    let previous = block[(clamp(start + step * row_stride, 1usize, end_row) - 1) * pitch + channel];
                    let is_skipped = is_blank::<Single>(wrap_scalar::<f32>(values[step]), wrap_scalar::<f32>(previous));
                    is_counted = is_counted && !is_skipped.extract(0usize);
                    inverted = select(is_counted, inverted, 0u32);
                }
                successor = max(successor, inverted);
                max_magnitude = max(max_magnitude, get_key_magnitude::<Single>(keys).extract(0usize));
                if is_counted && key & pass.prefix_mask == prefix.extract(0usize) {
                    counts[(key >> pass.shift) as usize % BIN_COUNT * tile_width + column].fetch_add(1u32);
                }
            }
        }
        if pass.shift == 0 {
            histogram[SUCCESSOR * pitch + channel].fetch_max(successor);
        }
        if !is_finite::<f32, Single>(wrap_scalar::<u32>(max_magnitude)).extract(0usize) {
            histogram[MAX_MAGNITUDE * pitch + channel].fetch_max(max_magnitude);
        }
    }
    sync_cube();
    for bin in range_stepped(unit_row, BIN_COUNT, row_stride) {
        let count = counts[bin * tile_width + column].load();
        if count != 0 {
            histogram[bin * pitch + channel].fetch_add(count);
        }
    }
}

/// Each core counts a run of rows in a private histogram.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn count_digits_cpu<N: Size>(
    block: &[Vector<f32, N>], centres: &[Vector<u32, N>], state: &[Vector<u32, N>], histograms: &mut [u32],
    pass: &RadixPass, #[comptime] skips_blanks: bool,
) {
    let pitch = pass.channel_count / N::value();
    let first_row = UNIT_POS as usize * pass.run_len;
    let end_row = min(first_row + pass.run_len, pass.row_count);
    let bin_stride = Vector::<u32, N>::new(pass.channel_count as u32);
    let mut lane_indices = Vector::<u32, N>::new(0u32);
    #[unroll]
    for lane in 0..N::value() {
        lane_indices.insert(lane, lane as u32);
    }
    for start in range_stepped(first_row, end_row, LOAD_UNROLL) {
        for vector in 0..pitch {
            let offset = UNIT_POS as usize * HISTOGRAM_ROWS * pass.channel_count + vector * N::value();
            let prefix = state[LOWER * pitch + vector] & Vector::new(pass.prefix_mask);
            let centre = compute_midpoint::<N>(centres[LOWER * pitch + vector], centres[UPPER * pitch + vector]);
            let mut successor = Vector::<u32, N>::new(0u32);
            let mut max_magnitude = Vector::<u32, N>::new(0u32);
            for row in start..min(start + LOAD_UNROLL, end_row) {
                let keys = compute_keys::<N>(block[row * pitch + vector], centre, pass);
                let mut inverted = invert_if_above::<N>(keys, prefix, pass);
                max_magnitude = max(max_magnitude, get_key_magnitude::<N>(keys));
                let mut mismatch = (keys & Vector::new(pass.prefix_mask)) ^ prefix;
                if comptime![skips_blanks] {
                    let previous = block[(max(row, 1usize) - 1) * pitch + vector];
                    let is_skipped = is_blank::<N>(block[row * pitch + vector], previous);
                    mismatch = select_many(is_skipped, Vector::new(1u32), mismatch);
                    inverted = select_many(is_skipped, Vector::new(0u32), inverted);
                }
                successor = max(successor, inverted);
                let is_match = mismatch.equal(&Vector::new(0u32));
                if is_any_set::<N>(is_match) {
                    let bins = (keys >> Vector::new(pass.shift)) & Vector::new(comptime![BIN_COUNT as u32 - 1]);
                    let indices = bins * bin_stride + lane_indices + Vector::new(offset as u32);
                    let increments = select_many(is_match, Vector::new(1u32), Vector::new(0u32));
                    let counts = gather_lanes::<u32, N>(&*histograms, indices) + increments;
                    scatter_lanes::<u32, N>(histograms, indices, counts);
                }
            }
            if pass.shift == 0 {
                update_maxima::<N>(histograms, offset + SUCCESSOR * pass.channel_count, successor);
            }
            if pass.shift == TOP_SHIFT {
                update_maxima::<N>(histograms, offset + MAX_MAGNITUDE * pass.channel_count, max_magnitude);
            }
        }
    }
}

#[cube]
fn update_maxima<N: Size>(histograms: &mut [u32], offset: usize, values: Vector<u32, N>) {
    #[unroll]
    for lane in 0..N::value() {
        histograms[offset + lane] = max(histograms[offset + lane], values.extract(lane));
    }
}

/// The total count of the bins below `end_bin`. `counts` is distributed over `lane_count` units.
#[cube]
fn count_below(counts: &Array<u32>, end_bin: u32, #[comptime] lane_count: usize) -> u32 {
    let mut sum = 0u32;
    #[unroll(comptime![lane_count >= 8])]
    for i in 0..comptime![BIN_COUNT / lane_count] {
        sum += select(((i * lane_count + get_lane_index(lane_count)) as u32) < end_bin, counts[i], 0u32);
    }
    reduce_sum_plane::<u32>(sum, lane_count)
}

/// The bin that contains `rank`, by binary search.
#[cube]
fn find_bin(counts: &Array<u32>, rank: u32, #[comptime] lane_count: usize) -> u32 {
    let mut bin = 0u32;
    for step in 0..DIGIT_BITS {
        let pivot = bin | (comptime![BIN_COUNT as u32 / 2] >> step);
        bin = select(count_below(counts, pivot, lane_count) <= rank, pivot, bin);
    }
    bin
}

/// Selects the digit at `query.shift` from `histogram`, and clears its bins. With `skips_blanks` the order statistics
/// are the middle two of each channel's keys, or 0 if it has none.
#[cube(launch, launch_unchecked)]
pub fn select_radix_digit(
    histogram: &mut [u32], state: &mut [u32], query: &RankQuery, #[comptime] skips_blanks: bool,
    #[comptime] mapping: WorkMapping,
) {
    let (channel, pitch, shift) = (get_item_index(mapping), query.channel_count, query.shift);
    let lane_count = comptime![mapping.lane_count];
    let bins_per_lane = comptime![BIN_COUNT / lane_count];
    let unroll = comptime![lane_count >= 8];
    if channel < query.channel_count {
        let mut counts = Array::<u32>::new(bins_per_lane);
        #[unroll(unroll)]
        for i in 0..bins_per_lane {
            counts[i] = histogram[(i * lane_count + get_lane_index(lane_count)) * pitch + channel];
        }
        #[unroll(unroll)]
        for i in 0..bins_per_lane {
            histogram[(i * lane_count + get_lane_index(lane_count)) * pitch + channel] = 0u32;
        }
        let successor = histogram[SUCCESSOR * pitch + channel];
        let max_magnitude = histogram[MAX_MAGNITUDE * pitch + channel];
        let mut rank = query.rank;
        let mut rank_step = query.rank_step;
        let mut key_count = 1u32;
        if comptime![skips_blanks] {
            let total = count_below(&counts, comptime![BIN_COUNT as u32], lane_count);
            key_count = select(shift == TOP_SHIFT, total, state[KEY_COUNT * pitch + channel]);
            rank = (max(key_count, 1u32) - 1) / 2;
            rank_step = 1 - key_count % 2;
        }
        rank = select(shift == TOP_SHIFT, rank, state[RANK * pitch + channel]);
        let prefix = select(shift == TOP_SHIFT, 0u32, state[LOWER * pitch + channel]);
        let bin = find_bin(&counts, rank, lane_count);
        let lower_count = count_below(&counts, bin, lane_count);
        let mut lower = prefix | (bin << shift);
        let mut upper = 0u32;
        if shift == 0 {
            let is_counted = rank + rank_step < count_below(&counts, comptime![BIN_COUNT as u32], lane_count);
            let next =
                select(is_counted, prefix | find_bin(&counts, rank + rank_step, lane_count), successor ^ u32::MAX);
            upper = select(key_count == 0, 0u32, u32::reinterpret(from_sort_key(next)));
            lower = select(key_count == 0, 0u32, u32::reinterpret(from_sort_key(lower)));
        }
        if get_lane_index(lane_count) == 0 {
            state[LOWER * pitch + channel] = lower;
            state[UPPER * pitch + channel] = upper;
            state[RANK * pitch + channel] = rank - lower_count;
            state[KEY_COUNT * pitch + channel] = key_count;
            state[HAS_NON_FINITE * pitch + channel] =
                u32::cast_from(!is_finite::<f32, Single>(wrap_scalar::<u32>(max_magnitude)).extract(0usize));
        }
    }
}
