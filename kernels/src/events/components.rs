//! The mean and covariance of each channel's waveforms, and projections on its principal components.
//!
//! The waveforms are sorted by channel and split into short chunks of one channel each. A unit sums one chunk,
//! which keeps the sums accurate and the load balanced even if a few channels have most of the events.
//!
//! A caller's kernel can overwrite `channel_indices`, so every kernel here bounds the values that it reads from it.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::{get_item_index, get_lane_index},
    reduction::reduce_sum_plane,
};

/// Covariance rows, or components, per work item.
pub const TILE_LEN: usize = 4;

/// Chunks that are summed before they are added to their channel's total.
const CHUNKS_PER_SUM: usize = 64;

/// Waveforms that are loaded together, so that their latencies overlap.
const LOAD_UNROLL: usize = 16;

#[derive(CubeLaunch, CubeType)]
pub struct ChannelGroups {
    /// The indices of the `waveform_count` waveforms that are not padding, sorted by channel.
    pub order: Box<[u32]>,
    /// The offset in `order` of each chunk, and of the end.
    pub chunk_offsets: Box<[u32]>,
    /// The first chunk of each channel, and then `chunk_count`.
    pub channel_offsets: Box<[u32]>,
    pub channel_count: usize,
    pub chunk_count: usize,
    pub waveform_count: usize,
    pub waveform_len: usize,
    /// `waveform_len`, rounded up to whole tiles and vectors.
    pub pitch: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct ChunkReduction {
    /// Rows of each chunk's partial sums to reduce.
    pub row_count: usize,
    pub chunk_stride: usize,
    /// Subtracted from a channel's waveform count to give the divisor.
    pub ddof: u32,
}

#[derive(CubeLaunch, CubeType)]
pub struct ProjectionShape {
    pub waveform_count: usize,
    pub channel_count: usize,
    pub component_count: usize,
    /// Vectors per waveform.
    pub pitch: usize,
}

/// Fills `partials`, of shape (chunks, pitch).
#[cube(launch, launch_unchecked)]
pub fn sum_chunks(waveforms: &[f32], partials: &mut [f32], groups: &ChannelGroups, #[comptime] mapping: WorkMapping) {
    let chunk = get_item_index(mapping) / groups.waveform_len;
    let sample = get_item_index(mapping) % groups.waveform_len;
    if chunk < groups.chunk_count {
        let mut sum = 0.0f32;
        let end = groups.chunk_offsets[chunk + 1] as usize;
        for start in range_stepped(groups.chunk_offsets[chunk] as usize, end, LOAD_UNROLL) {
            #[unroll]
            for step in 0..LOAD_UNROLL {
                let value = waveforms[groups.order[min(start + step, end - 1)] as usize * groups.waveform_len + sample];
                sum += select(start + step < end, value, 0.0f32);
            }
        }
        partials[chunk * groups.pitch + sample] = sum;
    }
}

/// Averages each channel's `partials` into `averages`, of shape (channels, `row_count`, `waveform_len`). Of a square
/// result, only the lower triangle is computed.
#[cube(launch, launch_unchecked)]
pub fn reduce_chunks(
    partials: &[f32], averages: &mut [f32], groups: &ChannelGroups, reduction: &ChunkReduction,
    #[comptime] mapping: WorkMapping,
) {
    let column = get_item_index(mapping) % groups.waveform_len;
    let row = get_item_index(mapping) / groups.waveform_len % reduction.row_count;
    let channel = get_item_index(mapping) / groups.waveform_len / reduction.row_count;
    if channel < groups.channel_count {
        let first_chunk = groups.channel_offsets[channel] as usize;
        let end_chunk = groups.channel_offsets[channel + 1] as usize;
        let mut total = 0.0f32;
        if reduction.row_count == 1 || column <= row {
            for start in range_stepped(first_chunk, end_chunk, CHUNKS_PER_SUM) {
                let mut sum = 0.0f32;
                for chunk in start..min(start + CHUNKS_PER_SUM, end_chunk) {
                    sum += partials[chunk * reduction.chunk_stride + row * groups.pitch + column];
                }
                total += sum;
            }
        }
        let count = groups.chunk_offsets[end_chunk] - groups.chunk_offsets[first_chunk];
        averages[get_item_index(mapping)] = total / f32::cast_from(max(count, reduction.ddof + 1) - reduction.ddof);
    }
}

/// Copies the waveforms in `order`, minus their channel's mean, into rows that are zero-padded to `pitch`.
#[cube(launch, launch_unchecked)]
pub fn centre_waveforms(
    waveforms: &[f32], channel_indices: &[u32], means: &[f32], centred: &mut [f32], groups: &ChannelGroups,
    #[comptime] mapping: WorkMapping,
) {
    let (index, len) = (get_item_index(mapping), groups.waveform_len);
    if index < groups.waveform_count {
        let waveform = groups.order[index] as usize;
        let channel = min(channel_indices[waveform] as usize, groups.channel_count - 1);
        for sample in range_stepped(get_lane_index(mapping.lane_count), groups.pitch, mapping.lane_count) {
            let mut value = 0.0f32;
            if sample < len {
                value = waveforms[waveform * len + sample] - means[channel * len + sample];
            }
            centred[index * groups.pitch + sample] = value;
        }
    }
}

/// Fills the lower triangles of `partials`, of shape (chunks, pitch, pitch). `tiles` is `centred` in vectors of
/// `TILE_LEN` lanes.
#[cube(launch, launch_unchecked)]
pub fn sum_outer_products<N: Size, T: Size>(
    centred: &[Vector<f32, N>], tiles: &[Vector<f32, T>], partials: &mut [Vector<f32, N>], groups: &ChannelGroups,
    #[comptime] mapping: WorkMapping,
) {
    let vector_count = groups.pitch / N::value();
    let tile_count = groups.pitch / TILE_LEN;
    let vector = get_item_index(mapping) % vector_count;
    let tile = get_item_index(mapping) / vector_count % tile_count;
    let chunk = get_item_index(mapping) / vector_count / tile_count;
    if chunk < groups.chunk_count && vector * N::value() < (tile + 1) * TILE_LEN {
        let mut sums = Array::<Vector<f32, N>>::new(TILE_LEN);
        #[unroll]
        for i in 0..TILE_LEN {
            sums[i] = Vector::new(0.0f32);
        }
        for index in groups.chunk_offsets[chunk] as usize..groups.chunk_offsets[chunk + 1] as usize {
            let column_values = centred[index * vector_count + vector];
            let row_values = tiles[index * tile_count + tile];
            #[unroll]
            for i in 0..TILE_LEN {
                sums[i] = fma(column_values, Vector::new(row_values.extract(i)), sums[i]);
            }
        }
        #[unroll]
        for i in 0..TILE_LEN {
            partials[(chunk * groups.pitch + tile * TILE_LEN + i) * vector_count + vector] = sums[i];
        }
    }
}

/// Copies the first `component_count` eigenpairs of each channel, with the vectors in rows. The covariance of n
/// waveforms has rank n − 1 at most, so later components are zero.
#[cube(launch, launch_unchecked)]
pub fn copy_leading_eigenpairs(
    values: &[f32], vectors: &[f32], variances: &mut [f32], components: &mut [f32], groups: &ChannelGroups,
    component_count: usize, #[comptime] mapping: WorkMapping,
) {
    let (index, len) = (get_item_index(mapping), groups.waveform_len);
    let (channel, component, sample) = (index / len / component_count, index / len % component_count, index % len);
    if channel < groups.channel_count {
        let end = groups.chunk_offsets[groups.channel_offsets[channel + 1] as usize];
        let exists = component + 1 < (end - groups.chunk_offsets[groups.channel_offsets[channel] as usize]) as usize;
        components[index] = select(exists, vectors[(channel * len + sample) * len + component], 0.0f32);
        if sample == 0 {
            let variance = max(values[channel * len + component], 0.0f32);
            variances[channel * component_count + component] = select(exists, variance, 0.0f32);
        }
    }
}

/// Fills `scores`, of shape (waveforms, components). A channel index of `channel_count` or more is padding.
#[cube(launch, launch_unchecked)]
pub fn project_waveforms<N: Size>(
    waveforms: &[Vector<f32, N>], channel_indices: &[u32], means: &[Vector<f32, N>], components: &[Vector<f32, N>],
    scores: &mut [f32], shape: &ProjectionShape, #[comptime] mapping: WorkMapping,
) {
    let (waveform, pitch, component_count) = (get_item_index(mapping), shape.pitch, shape.component_count);
    if waveform < shape.waveform_count {
        let unchecked_channel = channel_indices[waveform] as usize;
        let is_present = unchecked_channel < shape.channel_count;
        let channel = select(is_present, unchecked_channel, 0usize);
        let mut sums = Array::<Vector<f32, N>>::new(TILE_LEN);
        for start in range_stepped(0usize, component_count, TILE_LEN) {
            #[unroll]
            for i in 0..TILE_LEN {
                sums[i] = Vector::new(0.0f32);
            }
            for vector in range_stepped(get_lane_index(mapping.lane_count), pitch, mapping.lane_count) {
                let centred = waveforms[waveform * pitch + vector] - means[channel * pitch + vector];
                #[unroll]
                for i in 0..TILE_LEN {
                    let component = channel * component_count + min(start + i, component_count - 1);
                    sums[i] = fma(centred, components[component * pitch + vector], sums[i]);
                }
            }
            #[unroll]
            for i in 0..TILE_LEN {
                let score = reduce_sum_plane::<f32>(sums[i].vector_sum(), mapping.lane_count);
                if get_lane_index(mapping.lane_count) == 0 && start + i < component_count {
                    scores[waveform * component_count + start + i] = select(is_present, score, 0.0f32);
                }
            }
        }
    }
}
