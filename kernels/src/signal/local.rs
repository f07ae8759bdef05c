//! Local median reference: subtracts from each channel the median of its neighbours.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::reference::{Centre, MAX_UNROLLED_LEN, compute_median};
use crate::components::{
    float_bits::to_sort_keys,
    indexing::{Single, get_item_index, wrap_scalar},
    mask::BlockShape,
};

/// The maximum list length for a sorting network. Longer lists use bisection.
pub const MAX_NETWORK_LEN: usize = 32;

/// Padding entries of a neighbour list, which sort below and above all samples.
pub const LOW_PADDING: u32 = u32::MAX - 1;
pub const HIGH_PADDING: u32 = u32::MAX;

/// The `counts` entry of a channel whose output is zero.
pub const EXCLUDED: u32 = u32::MAX;

/// The comparators of Batcher's merge-exchange sort of `len` values, in order.
fn build_sorting_network(len: usize) -> Vec<(usize, usize)> {
    let strides =
        std::iter::successors(Some(len.next_power_of_two() / 2), |&stride| (stride > 1).then_some(stride / 2));
    let mut pairs = Vec::new();
    for bit in strides.clone() {
        let merges = strides.clone().take_while(|&span| span > bit).map(|span| (span - bit, bit));
        for (distance, pattern) in [(bit, 0)].into_iter().chain(merges) {
            pairs.extend((0..len.saturating_sub(distance)).filter(|i| i & bit == pattern).map(|i| (i, i + distance)));
        }
    }
    pairs
}

/// The samples of `channel` in the rows that start at `offsets`.
#[cube]
fn load_column<N: Size>(input: &[f32], offsets: &Array<usize>, channel: usize) -> Vector<f32, N> {
    let mut values = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for lane in 0..N::value() {
        values.insert(lane, input[offsets[lane] + channel]);
    }
    values
}

/// An item is one channel in N rows. `neighbours` has shape (`list_len`, channels), and `counts` has each list's length
/// without padding. For a sorting network, `list_len` is even, and the padding puts the lower median at sorted index
/// `list_len` / 2 − 1. For bisection, the padding is [`HIGH_PADDING`] and N is 1.
#[cube(launch, launch_unchecked)]
pub fn subtract_local_median<N: Size>(
    input: &[f32], neighbours: &[u32], counts: &[u32], output: &mut [f32], shape: &BlockShape,
    #[comptime] centre: Centre, #[comptime] list_len: usize, #[comptime] mapping: WorkMapping,
) {
    let pitch = shape.channel_count;
    let channel = get_item_index(mapping) % pitch;
    let first_row = get_item_index(mapping) / pitch * N::value();
    if first_row < shape.row_count {
        let count = counts[channel];
        let mut offsets = Array::<usize>::new(N::value().comptime());
        #[unroll]
        for lane in 0..N::value() {
            offsets[lane] = min(first_row + lane, shape.row_count - 1) * pitch;
        }
        let mut median = Vector::<f32, N>::new(0.0f32);
        if count != 0 && count != EXCLUDED {
            if comptime![list_len <= MAX_NETWORK_LEN] {
                median = sort_for_median::<N>(input, neighbours, &offsets, channel, pitch, count, centre, list_len);
            } else {
                let mut keys = Array::<Vector<u32, Single>>::new(list_len);
                #[unroll(comptime![list_len <= MAX_UNROLLED_LEN])]
                for slot in 0..list_len {
                    let neighbour = neighbours[slot * pitch + channel];
                    let is_padding = neighbour == HIGH_PADDING;
                    let value = wrap_scalar::<f32>(input[offsets[0] + select(is_padding, 0u32, neighbour) as usize]);
                    keys[slot] = select(is_padding, wrap_scalar::<u32>(u32::MAX), to_sort_keys::<Single>(value));
                }
                median = Vector::new(compute_median::<Single>(&keys, count, centre, list_len, 1usize));
            }
        }
        let result =
            select(count == EXCLUDED, Vector::new(0.0f32), load_column::<N>(input, &offsets, channel) - median);
        #[unroll]
        for lane in 0..N::value() {
            output[offsets[lane] + channel] = result.extract(lane);
        }
    }
}

/// The median of the `count` neighbours of `channel`, by a sorting network.
#[cube]
fn sort_for_median<N: Size>(
    input: &[f32], neighbours: &[u32], offsets: &Array<usize>, channel: usize, pitch: usize, count: u32,
    #[comptime] centre: Centre, #[comptime] list_len: usize,
) -> Vector<f32, N> {
    let mut values = Array::<Vector<f32, N>>::new(list_len);
    #[unroll]
    for slot in 0..list_len {
        let neighbour = neighbours[slot * pitch + channel];
        let padding = select(neighbour == LOW_PADDING, -3.402_823_3e38_f32, 3.402_823_3e38_f32);
        let loaded = load_column::<N>(input, offsets, select(neighbour >= LOW_PADDING, channel, neighbour as usize));
        values[slot] = select(neighbour >= LOW_PADDING, Vector::new(padding), loaded);
    }
    let pairs = comptime![build_sorting_network(list_len)];
    #[unroll]
    for pair in 0..comptime![pairs.len()] {
        let i = comptime![pairs[pair].0];
        let j = comptime![pairs[pair].1];
        let smaller = min(values[i], values[j]);
        values[j] = max(values[i], values[j]);
        values[i] = smaller;
    }
    let lower = values[comptime![list_len / 2 - 1]];
    if comptime![centre == Centre::Median] {
        let half = Vector::<f32, N>::new(0.5f32);
        select(count % 2 == 0, lower * half + values[comptime![list_len / 2]] * half, lower)
    } else {
        lower
    }
}
