//! Peak detection: thresholding, non-maximum suppression, and compaction in order of time and channel.
//!
//! A mask has one word per channel for each run of 32 rows. Samples outside the block count as 0.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::traversal::{RUN_LEN, Traversal, get_partition, load_or_zero};
use crate::components::{
    float_bits::{get_magnitude, is_finite, is_finite_scalar},
    indexing::{get_item_index, get_lane_index},
    mask::BlockShape,
    reduction::{reduce_sum_plane, scan_sum_plane},
};

/// Words in the summary of each run.
pub const SUMMARY_LEN: usize = 2;
/// The summary word with the run's peak count, and `NON_FINITE_FLAG` if it contains NaN or infinity.
pub const PEAK_COUNT: usize = 0;
/// The summary word with the bitwise OR of the run's mask words.
const OCCUPIED_ROWS: usize = 1;
pub const NON_FINITE_FLAG: u32 = 1 << 31;

/// Lists in the result: the peaks' rows, their channels and the bits of their amplitudes.
pub const PEAK_LIST_COUNT: usize = 3;

#[derive(CubeLaunch, CubeType)]
pub struct PeakSearch {
    pub row_count: usize,
    pub channel_count: usize,
    /// Only peaks in `start_row..end_row` are reported.
    pub start_row: usize,
    pub end_row: usize,
    /// The maximum distance in rows at which one peak suppresses another.
    pub exclusion_len: usize,
    /// 1 if peaks of that sign are detected, else 0.
    pub finds_positive: u32,
    pub finds_negative: u32,
}

#[derive(CubeLaunch, CubeType)]
pub struct ChannelTables {
    pub thresholds: Box<[f32]>,
    /// The offset of each channel's neighbour list and of the end, followed by the lists.
    pub neighbours: Box<[u32]>,
}

#[cube]
fn select_bits<N: Size>(flags: Vector<bool, N>, bits: u32) -> Vector<u32, N> {
    select_many(flags, Vector::new(bits), Vector::new(0u32))
}

/// Marks the local extrema at or beyond their threshold (strictly beyond, if `is_strict` is 1), and every non-finite
/// value. Clears the summaries.
#[cube(launch, launch_unchecked)]
pub fn mark_candidates<N: Size>(
    block: &[Vector<f32, N>], thresholds: &[Vector<f32, N>], candidates: &mut [Vector<u32, N>], summaries: &mut [u32],
    search: &PeakSearch, is_strict: u32, #[comptime] traversal: Traversal,
) {
    let pitch = search.channel_count / N::value();
    let (run, first_vector, end_vector) = get_partition(pitch, traversal);
    let zero = Vector::<f32, N>::new(0.0f32);
    if run * RUN_LEN < search.row_count {
        for offset in range_stepped(0usize, RUN_LEN, traversal.row_unroll) {
            let row = run * RUN_LEN + offset;
            for vector in first_vector..end_vector {
                let min_magnitude = get_magnitude::<f32, N>(thresholds[vector]) + Vector::new(is_strict);
                let mut previous = load_or_zero::<N>(block, row - 1, vector, pitch, search.row_count);
                let mut value = load_or_zero::<N>(block, row, vector, pitch, search.row_count);
                let mut word = Vector::<u32, N>::new(0u32);
                if offset > 0 {
                    word = candidates[run * pitch + vector];
                }
                #[unroll]
                for step in 0..traversal.row_unroll {
                    let next = load_or_zero::<N>(block, row + step + 1, vector, pitch, search.row_count);
                    let is_maximum = value.greater_than(&max(previous, zero)).vec_and(value.greater_equal(&next));
                    let is_minimum = value.less_than(&min(previous, zero)).vec_and(value.less_equal(&next));
                    let extremum_bit = select_bits::<N>(is_maximum, search.finds_positive)
                        | select_bits::<N>(is_minimum, search.finds_negative);
                    let magnitude = get_magnitude::<f32, N>(value);
                    let bit = select_many(magnitude.greater_equal(&min_magnitude), extremum_bit, Vector::new(0u32));
                    let bit = select_many(is_finite::<f32, N>(magnitude), bit, Vector::new(1u32));
                    word |= bit << Vector::new((offset + step) as u32);
                    previous = value;
                    value = next;
                }
                candidates[run * pitch + vector] = word;
            }
        }
        if first_vector == 0 {
            summaries[run * SUMMARY_LEN + PEAK_COUNT] = 0u32;
            summaries[run * SUMMARY_LEN + OCCUPIED_ROWS] = 0u32;
        }
    }
}

/// The score of `value` in a comparison with `candidate`: its multiple of `threshold`, or within one channel its
/// amplitude in the candidate's direction.
#[cube]
fn compute_score(value: f32, threshold: f32, candidate: f32, #[comptime] cross_channel: bool) -> f32 {
    if comptime![cross_channel] { value.abs() / threshold } else { select(candidate < 0.0f32, -value, value) }
}

/// Whether a neighbouring candidate has a higher score, or an equal one in an earlier row.
#[cube]
fn has_stronger_neighbour(
    block: &[f32], tables: &ChannelTables, candidates: &[u32], row: usize, channel: usize, search: &PeakSearch,
    #[comptime] cross_channel: bool,
) -> bool {
    let candidate = block[row * search.channel_count + channel];
    let score = compute_score(candidate, tables.thresholds[channel], candidate, cross_channel);
    let first_row = row - min(row, search.exclusion_len);
    let last_row = min(row + search.exclusion_len, search.row_count - 1);
    let mut is_suppressed = 0u32;
    if comptime![!cross_channel] {
        // Every sample is compared in this mode, but the strongest is either a candidate or at an end of the range.
        let first_score = compute_score(block[first_row * search.channel_count + channel], 1.0f32, candidate, false);
        let last_score = compute_score(block[last_row * search.channel_count + channel], 1.0f32, candidate, false);
        is_suppressed = u32::cast_from((first_row < row && first_score >= score) || last_score > score);
    }
    let mut entry = tables.neighbours[channel] as usize;
    let end = tables.neighbours[channel + 1] as usize;
    while entry < end && is_suppressed == 0 {
        let neighbour = tables.neighbours[entry] as usize;
        for run in first_row / RUN_LEN..last_row / RUN_LEN + 1 {
            let mut word = candidates[run * search.channel_count + neighbour];
            while word != 0 {
                let other_row = run * RUN_LEN + word.trailing_zeros() as usize;
                word &= word - 1;
                if other_row >= first_row && other_row <= last_row && (other_row != row || neighbour != channel) {
                    let value = block[other_row * search.channel_count + neighbour];
                    let other_score = compute_score(value, tables.thresholds[neighbour], candidate, cross_channel);
                    is_suppressed |= u32::cast_from(select(other_row < row, other_score >= score, other_score > score));
                }
            }
        }
        entry += 1;
    }
    is_suppressed != 0
}

/// Sets `peak_mask` to the candidates that have no stronger neighbour, and updates each run's summary.
#[cube(launch, launch_unchecked)]
pub fn suppress_non_maxima(
    block: &[f32], tables: &ChannelTables, candidates: &[u32], peak_mask: &mut [u32], summaries: &mut [Atomic<u32>],
    search: &PeakSearch, #[comptime] cross_channel: bool, #[comptime] mapping: WorkMapping,
) {
    let (index, channel_count) = (get_item_index(mapping), search.channel_count);
    if index < search.row_count.div_ceil(RUN_LEN) * channel_count {
        let mut word = candidates[index];
        let mut peak_word = 0u32;
        while word != 0 {
            let (run, channel, bit_index) = (index / channel_count, index % channel_count, word.trailing_zeros());
            let row = run * RUN_LEN + bit_index as usize;
            word &= word - 1;
            if !is_finite_scalar::<f32>(block[row * channel_count + channel]) {
                summaries[run * SUMMARY_LEN + PEAK_COUNT].fetch_or(NON_FINITE_FLAG);
            } else if row >= search.start_row && row < search.end_row {
                let is_suppressed =
                    has_stronger_neighbour(block, tables, candidates, row, channel, search, cross_channel);
                peak_word |= u32::cast_from(!is_suppressed) << bit_index;
            }
        }
        peak_mask[index] = peak_word;
        if peak_word != 0 {
            summaries[index / channel_count * SUMMARY_LEN + PEAK_COUNT].fetch_add(peak_word.count_ones());
            summaries[index / channel_count * SUMMARY_LEN + OCCUPIED_ROWS].fetch_or(peak_word);
        }
    }
}

/// Writes the peaks of each row. Those of a run start at its entry in `offsets`.
#[cube(launch, launch_unchecked)]
pub fn compact_peaks<N: Size>(
    block: &[f32], peak_mask: &[Vector<u32, N>], summaries: &[u32], offsets: &[u32], peaks: &mut [u32],
    shape: &BlockShape, peak_count: usize, #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < shape.row_count {
        let run = row / RUN_LEN;
        let bit = 1u32 << (row % RUN_LEN) as u32;
        if summaries[run * SUMMARY_LEN + OCCUPIED_ROWS] & bit != 0 {
            let pitch = shape.channel_count / N::value();
            let mut earlier_counts = Vector::<u32, N>::new(0u32);
            for vector in range_stepped(get_lane_index(mapping.lane_count), pitch, mapping.lane_count) {
                earlier_counts += (peak_mask[run * pitch + vector] & Vector::new(bit - 1)).count_ones();
            }
            let mut offset = offsets[run] + reduce_sum_plane::<u32>(earlier_counts.vector_sum(), mapping.lane_count);
            for start in range_stepped(0usize, pitch, mapping.lane_count) {
                let vector = start + get_lane_index(mapping.lane_count);
                let words = peak_mask[run * pitch + min(vector, pitch - 1)];
                let flags = (words & Vector::new(select(vector < pitch, bit, 0u32))).count_ones();
                let count = flags.vector_sum();
                let (prefix, total) = scan_sum_plane(count, mapping.lane_count);
                if count != 0 {
                    let mut index = (offset + prefix) as usize;
                    #[unroll]
                    for i in 0..N::value() {
                        if flags.extract(i) != 0 {
                            let channel = vector * N::value() + i;
                            peaks[index] = row as u32;
                            peaks[peak_count + index] = channel as u32;
                            peaks[2 * peak_count + index] =
                                u32::reinterpret(block[row * shape.channel_count + channel]);
                            index += 1;
                        }
                    }
                }
                offset += total;
            }
        }
    }
}
