//! Conversion between raw samples and f32. Raw samples are read as 32-bit words, the narrowest type in WGSL.

use cubecl::prelude::*;
use dspk_core::WorkMapping;
use dspk_io::SampleType;

use crate::components::{
    float_bits::{is_finite_scalar, round_scalar},
    indexing::{get_item_index, get_lane_index},
    reduction::reduce_sum_plane,
};

/// The `columns` entry of a channel that is filled with zeros.
pub const NO_COLUMN: u32 = u32::MAX;

/// The initial value of `first_non_finite`.
pub const ALL_FINITE: u32 = u32::MAX;

/// Rows of the offset table. An offset is the sum of both, and so has 48 significant bits.
pub const OFFSET_ROWS: usize = 2;

/// Rows that [`select_offsets()`] compares.
const OFFSET_CANDIDATE_COUNT: usize = 9;

/// Output words per item of [`quantise_samples()`].
pub const QUANTISE_CHUNK_LEN: usize = 1024;

/// A raw block of shape (`row_count`, `stride`), of which `channel_count` columns are decoded.
#[derive(CubeLaunch, CubeType)]
pub struct RawShape {
    pub row_count: usize,
    pub stride: usize,
    pub channel_count: usize,
}

/// The consecutive elements from `start` on, as f32. They compile to one load, which need not be aligned.
#[cube]
pub fn load_unaligned<S: Numeric, N: Size>(input: &[S], start: usize) -> Vector<f32, N> {
    let mut samples = Vector::<S, N>::new(S::from_int(0));
    #[unroll]
    for lane in 0..N::value() {
        samples.insert(lane, input[start + lane]);
    }
    Vector::<f32, N>::cast_from(samples)
}

/// The 16-bit sample at `index`, from the `word` that contains it.
#[cube]
pub fn decode_half_word(word: u32, index: usize, #[comptime] sample_type: SampleType) -> f32 {
    let half_word = (word >> (index as u32 % 2 * 16)) & 0xffff;
    let sign = comptime![if sample_type == SampleType::Int16 { 0x8000i32 } else { 0i32 }];
    f32::cast_from((half_word as i32 ^ sign) - sign)
}

/// The sample at `index`, truncated to f32. An f64 outside the range of f32 gives a non-finite value.
#[cube]
pub fn decode_sample(words: &[u32], index: usize, #[comptime] sample_type: SampleType) -> f32 {
    if comptime![sample_type.is_16_bit()] {
        decode_half_word(words[index / 2], index, sample_type)
    } else if comptime![sample_type == SampleType::Int32] {
        f32::cast_from(i32::reinterpret(words[index] & 0xffff_ff00u32))
    } else if comptime![sample_type == SampleType::Float64] {
        let high = words[2 * index + 1];
        let exponent = clamp((high >> 20) & 0x7ff, 896u32, 1151u32) - 896;
        let fraction = ((high & 0xf_ffff) << 3) | (words[2 * index] >> 29);
        f32::reinterpret((high & 0x8000_0000u32) | (exponent << 23) | select(exponent == 0, 0u32, fraction))
    } else {
        f32::reinterpret(words[index])
    }
}

/// The truncation error of [`decode_sample()`], whose result for the same `index` is `leading`.
#[cube]
fn decode_remainder(words: &[u32], index: usize, leading: f32, #[comptime] sample_type: SampleType) -> f32 {
    if comptime![sample_type == SampleType::Int32] {
        f32::cast_from(words[index] & 0xff)
    } else if comptime![sample_type == SampleType::Float64] {
        let scale = f32::reinterpret(u32::reinterpret(leading) & 0xff80_0000u32);
        f32::cast_from(words[2 * index] & 0x1fff_ffff) * comptime![f64::EPSILON as f32] * scale
    } else {
        0.0f32.runtime()
    }
}

/// Gathers `columns` from each row, and subtracts their `offsets` before rounding to f32. `first_non_finite` receives
/// the minimum raw index of any NaN or infinity.
#[cube(launch, launch_unchecked)]
pub fn decode_rows(
    words: &[u32], columns: &[u32], offsets: &[f32], output: &mut [f32], first_non_finite: &mut [Atomic<u32>],
    shape: &RawShape, #[comptime] sample_type: SampleType, #[comptime] has_offsets: bool,
    #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < shape.row_count {
        for channel in range_stepped(get_lane_index(mapping.lane_count), shape.channel_count, mapping.lane_count) {
            let column = columns[channel];
            let is_used = column != NO_COLUMN;
            let index = row * shape.stride + select(is_used, column, 0u32) as usize;
            let mut value = decode_sample(words, index, sample_type);
            if comptime![sample_type.is_float()] {
                if is_used && !is_finite_scalar::<f32>(value) {
                    first_non_finite[0].fetch_min(index as u32);
                }
            }
            let remainder = decode_remainder(words, index, value, sample_type);
            if comptime![has_offsets] {
                let leading = round_scalar::<f32>(value - offsets[channel]);
                value = leading + round_scalar::<f32>(remainder - offsets[shape.channel_count + channel]);
            } else if comptime![sample_type.exceeds_f32()] {
                value += remainder;
            }
            output[row * shape.channel_count + channel] = select(is_used, value, 0.0f32);
        }
    }
}

/// Sets each channel's offset to the medoid of its non-zero samples in evenly spaced rows, which is robust to blanking
/// and outliers.
#[cube(launch, launch_unchecked)]
pub fn select_offsets(
    words: &[u32], columns: &[u32], offsets: &mut [f32], shape: &RawShape, #[comptime] sample_type: SampleType,
    #[comptime] mapping: WorkMapping,
) {
    let channel = get_item_index(mapping);
    if channel < shape.channel_count {
        let column = select(columns[channel] == NO_COLUMN, 0u32, columns[channel]) as usize;
        let index_step = (shape.row_count - 1) / comptime![OFFSET_CANDIDATE_COUNT - 1] * shape.stride;
        let mut medoid = 0.0f32;
        let mut medoid_remainder = 0.0f32;
        let mut min_distance = f32::MAX.runtime();
        for candidate in 0..OFFSET_CANDIDATE_COUNT {
            let value = decode_sample(words, candidate * index_step + column, sample_type);
            let remainder = decode_remainder(words, candidate * index_step + column, value, sample_type);
            let mut distance = 0.0f32;
            for other in 0..OFFSET_CANDIDATE_COUNT {
                let other_value = decode_sample(words, other * index_step + column, sample_type);
                let other_remainder = decode_remainder(words, other * index_step + column, other_value, sample_type);
                let difference = (other_value - value) + (other_remainder - remainder);
                distance += select(other_value + other_remainder == 0.0f32, 0.0f32, difference.abs());
            }
            if value + remainder != 0.0f32 && distance < min_distance {
                min_distance = distance;
                medoid = value;
                medoid_remainder = remainder;
            }
        }
        offsets[channel] = medoid;
        offsets[shape.channel_count + channel] = medoid_remainder;
    }
}

/// Rounds `scale` times each of `len` samples to int16, two per word. `clipped_counts` has an entry for each item.
#[cube(launch, launch_unchecked)]
pub fn quantise_samples(
    samples: &[f32], words: &mut [u32], clipped_counts: &mut [u32], len: usize, scale: f32,
    #[comptime] mapping: WorkMapping,
) {
    let lane = get_lane_index(mapping.lane_count);
    let first = get_item_index(mapping) * QUANTISE_CHUNK_LEN;
    let mut clipped_count = 0u32;
    for word in range_stepped(first + lane, min(first + QUANTISE_CHUNK_LEN, len.div_ceil(2)), mapping.lane_count) {
        let mut packed = 0u32;
        #[unroll]
        for half in 0..2usize {
            let index = 2 * word + half;
            let rounded = (samples[min(index, len - 1)] * scale).round();
            let clamped = clamp(rounded, -32768.0f32, 32767.0f32);
            clipped_count += u32::cast_from(index < len && clamped != rounded);
            packed |= (u32::reinterpret(i32::cast_from(clamped)) & 0xffff) << comptime![16 * half as u32];
        }
        words[word] = packed;
    }
    clipped_count = reduce_sum_plane::<u32>(clipped_count, mapping.lane_count);
    if lane == 0 && 2 * first < len {
        clipped_counts[get_item_index(mapping)] = clipped_count;
    }
}
