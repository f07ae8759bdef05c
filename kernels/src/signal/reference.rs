//! Common reference: subtracts from each sample the mean or median of its group of channels.

use cubecl::prelude::*;
use dspk_core::WorkMapping;
use serde::{Deserialize, Serialize};

use crate::components::{
    float_bits::{SIGN_BIT, from_sort_key, to_sort_keys},
    indexing::{get_item_index, get_lane_index},
    mask::MASK_ROWS,
    reduction::{reduce_max_plane, reduce_sum_plane},
};

/// The group index of a channel that is not referenced.
pub const NO_GROUP: u32 = u32::MAX;

/// Loops over a unit's keys are unrolled up to this length.
pub const MAX_UNROLLED_LEN: usize = 64;

/// An upper bound on the passes of [`compute_median()`] and its caller over the keys.
pub const MAX_MEDIAN_PASS_COUNT: usize = 40;

/// The statistic across channels that a reference subtracts at each sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Centre {
    /// The mean.
    Mean,
    /// The median, which for an even count is the mean of the middle two values, as in NumPy.
    Median,
    /// The median, which for an even count is the lower of the middle two values, as in torch.
    LowerMedian,
}

/// The number of keys less than `limit`, among `lane_count` units with `len` vectors each.
#[cube]
fn count_below<N: Size>(
    keys: &Array<Vector<u32, N>>, limit: u32, #[comptime] len: usize, #[comptime] lane_count: usize,
) -> u32 {
    let mut counts = Vector::<u32, N>::new(0u32);
    #[unroll(comptime![len <= MAX_UNROLLED_LEN])]
    for i in 0..len {
        counts += select_many(keys[i].less_than(&Vector::new(limit)), Vector::new(1u32), Vector::new(0u32));
    }
    reduce_sum_plane::<u32>(counts.vector_sum(), lane_count)
}

/// The key for which key XOR `flip` is the maximum below `limit`. A `flip` of all ones reverses the order.
#[cube]
fn find_max_below<N: Size>(
    keys: &Array<Vector<u32, N>>, limit: u32, flip: u32, #[comptime] len: usize, #[comptime] lane_count: usize,
) -> u32 {
    let mut maxima = Vector::<u32, N>::new(0u32);
    #[unroll(comptime![len <= MAX_UNROLLED_LEN])]
    for i in 0..len {
        let key = keys[i] ^ Vector::new(flip);
        maxima = max(maxima, select_many(key.less_than(&Vector::new(limit)), key, Vector::new(0u32)));
    }
    let mut max_key = 0u32;
    #[unroll]
    for i in 0..N::value() {
        max_key = max(max_key, maxima.extract(i));
    }
    reduce_max_plane::<u32>(max_key, lane_count) ^ flip
}

/// The median of the `count` smallest keys, by bisection on their bits. It stops once a pivot has exactly the lower
/// half below it, which takes about half of the 32 steps.
#[cube]
pub fn compute_median<N: Size>(
    keys: &Array<Vector<u32, N>>, count: u32, #[comptime] centre: Centre, #[comptime] len: usize,
    #[comptime] lane_count: usize,
) -> f32 {
    let half = count.div_ceil(2);
    let mut pivot = 0u32;
    let mut bit = SIGN_BIT.runtime();
    let mut rank = 0u32;
    while bit != 0 && rank != half {
        let trial_rank = count_below::<N>(keys, pivot | bit, len, lane_count);
        if trial_rank <= half {
            pivot |= bit;
            rank = trial_rank;
        }
        bit >>= 1;
    }
    // If there is no such pivot, both middle keys equal the final pivot.
    let lower = from_sort_key(select(rank == half, find_max_below::<N>(keys, pivot, 0u32, len, lane_count), pivot));
    if comptime![centre == Centre::Median] {
        let upper = from_sort_key(find_max_below::<N>(keys, (pivot - 1) ^ u32::MAX, u32::MAX, len, lane_count));
        select(count % 2 == 0, lower * 0.5f32 + upper * 0.5f32, lower)
    } else {
        lower
    }
}

/// The compile-time options of [`subtract_reference()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReferenceConfig {
    pub centre: Centre,
    pub vectors_per_unit: usize,
    pub has_offsets: bool,
    pub has_gains: bool,
    pub has_mask: bool,
}

#[derive(CubeLaunch, CubeType)]
pub struct ReferenceArgs {
    pub row_count: usize,
    pub pitch: usize,
    pub group_count: u32,
    /// The row of the mask that corresponds to row 0 of the input.
    pub mask_offset: usize,
}

/// Subtracts both rows of `offsets` from each row, and then from each group its centre, which is computed on the
/// samples times their `gains`. A sample whose bit is set in `mask` belongs to no group.
#[cube(launch, launch_unchecked)]
pub fn subtract_reference<N: Size>(
    input: &[Vector<f32, N>], offsets: &[Vector<f32, N>], gains: &[Vector<f32, N>], mask: &[Vector<u32, N>],
    group_indices: &[Vector<u32, N>], group_sizes: &[u32], output: &mut [Vector<f32, N>], args: &ReferenceArgs,
    #[comptime] config: ReferenceConfig, #[comptime] mapping: WorkMapping,
) {
    let (row, pitch) = (get_item_index(mapping), args.pitch);
    let len = comptime![config.vectors_per_unit];
    let unroll = comptime![len <= MAX_UNROLLED_LEN];
    if row < args.row_count {
        let mut values = Array::<Vector<f32, N>>::new(len);
        let mut groups = Array::<Vector<u32, N>>::new(len);
        let mut keys = Array::<Vector<u32, N>>::new(len);
        #[unroll(unroll)]
        for i in 0..len {
            let vector = i * mapping.lane_count + get_lane_index(mapping.lane_count);
            let clamped = min(vector, pitch - 1);
            values[i] = input[row * pitch + clamped];
            if comptime![config.has_offsets] {
                values[i] = values[i] - offsets[clamped] - offsets[pitch + clamped];
            }
            if comptime![config.has_gains] {
                values[i] *= gains[clamped];
            }
            groups[i] = select(vector < pitch, group_indices[clamped], Vector::new(NO_GROUP));
            if comptime![config.has_mask] {
                let bit = Vector::new(1u32 << ((row + args.mask_offset) % MASK_ROWS) as u32);
                let words = mask[(row + args.mask_offset) / MASK_ROWS * pitch + clamped];
                groups[i] = select_many((words & bit).equal(&bit), Vector::new(NO_GROUP), groups[i]);
            }
        }
        for group in 0..args.group_count {
            let mut sums = Vector::<f32, N>::new(0.0f32);
            let mut counts = Vector::<u32, N>::new(0u32);
            #[unroll(unroll)]
            for i in 0..len {
                let is_member = groups[i].equal(&Vector::new(group));
                sums += select_many(is_member, values[i], Vector::new(0.0f32));
                counts += select_many(is_member, Vector::new(1u32), Vector::new(0u32));
                keys[i] = select_many(is_member, to_sort_keys::<N>(values[i]), Vector::new(u32::MAX));
            }
            let count = if comptime![config.has_mask] {
                max(reduce_sum_plane::<u32>(counts.vector_sum(), mapping.lane_count), 1u32)
            } else {
                group_sizes[group as usize]
            };
            let centre = if comptime![config.centre == Centre::Mean] {
                reduce_sum_plane::<f32>(sums.vector_sum(), mapping.lane_count) / f32::cast_from(count)
            } else {
                compute_median::<N>(&keys, count, config.centre, len, mapping.lane_count)
            };
            #[unroll(unroll)]
            for i in 0..len {
                values[i] -=
                    select_many(groups[i].equal(&Vector::new(group)), Vector::new(centre), Vector::new(0.0f32));
            }
        }
        #[unroll(unroll)]
        for i in 0..len {
            let vector = i * mapping.lane_count + get_lane_index(mapping.lane_count);
            if vector < pitch {
                if comptime![config.has_gains] {
                    values[i] /= gains[vector];
                }
                output[row * pitch + vector] = values[i];
            }
        }
    }
}
