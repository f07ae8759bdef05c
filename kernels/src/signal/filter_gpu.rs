//! One direction of a zero-phase filter on a GPU, with a unit for each chunk of time of each channel.

use cubecl::prelude::*;
use dspk_core::WorkMapping;
use dspk_io::SampleType;

use super::{
    convert::{NO_COLUMN, decode_sample},
    filter::{Cascade, ChunkLayout},
};
use crate::components::indexing::{Single, get_item_index, wrap_scalar};

/// How a chunk obtains its initial state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChunkMode {
    /// It filters and discards the preceding `settling_len` samples.
    WarmUp,
    /// It starts from the zero state, and writes only its final state.
    ZeroState,
    /// It propagates the final states of a `ZeroState` launch across the preceding chunks.
    Scan,
}

/// The compile-time options of [`filter_pass_gpu()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PassConfig {
    pub sample_type: SampleType,
    pub section_count: usize,
    /// Samples that are loaded before any is used.
    pub load_unroll: usize,
    pub mode: ChunkMode,
}

/// The sample of `column` at `position` of the padded input.
#[cube]
fn load_padded(
    words: &[u32], position: usize, column: usize, layout: &ChunkLayout, #[comptime] sample_type: SampleType,
) -> f32 {
    let row = min(max(position, layout.padding) - layout.padding, layout.row_count - 1);
    let mut value = decode_sample(words, row * layout.stride + column, sample_type);
    if row + layout.padding != position {
        let mirror_row = 2 * row + layout.padding - position;
        value = value + (value - decode_sample(words, mirror_row * layout.stride + column, sample_type));
    }
    value
}

/// The initial state of `chunk`, by Horner's rule over the preceding `final_states` with one chunk's `transition`.
#[cube]
fn propagate_states(
    cascade: &mut Cascade<Single>, final_states: &[f32], transition: &[f32], chunk: usize, channel: usize,
    layout: &ChunkLayout, #[comptime] state_count: usize,
) {
    let mut next = Array::<Vector<f32, Single>>::new(state_count);
    for earlier in chunk - min(chunk, layout.settling_len.div_ceil(layout.chunk_len))..chunk {
        #[unroll]
        for i in 0..state_count {
            next[i] = wrap_scalar::<f32>(final_states[(earlier * state_count + i) * layout.pitch + channel]);
            // The matrix is block lower triangular: no section depends on a later one.
            #[unroll]
            for j in 0..comptime![i / 2 * 2 + 2] {
                let weight = wrap_scalar::<f32>(transition[comptime![i * state_count + j]]);
                next[i] = fma(weight, cascade.states[j], next[i]);
            }
        }
        #[unroll]
        for i in 0..state_count {
            cascade.states[i] = next[i];
        }
    }
}

/// Filters all chunks in parallel, backward if `direction` is non-zero. The channels are the input's `columns` if
/// `has_columns` is non-zero. [`ChunkMode::ZeroState`] fills `output`, of shape (chunks, states, channels), with the
/// `final_states` of [`ChunkMode::Scan`].
#[cube(launch, launch_unchecked)]
pub fn filter_pass_gpu(
    words: &[u32], columns: &[u32], table: &[f32], transition: &[f32], final_states: &[f32], output: &mut [f32],
    layout: &ChunkLayout, direction: u32, has_columns: u32, #[comptime] config: PassConfig,
    #[comptime] mapping: WorkMapping,
) {
    let sample_type = comptime![config.sample_type];
    let state_count = comptime![2 * config.section_count];
    let is_warm_up = comptime![config.mode == ChunkMode::WarmUp];
    let channel = get_item_index(mapping) % layout.pitch;
    let chunk = get_item_index(mapping) / layout.pitch;
    // The bounds below are steps, which count from the first position in the direction of the pass.
    let is_backward = direction != 0;
    let last = layout.row_count + 2 * layout.padding - 1;
    let output_start = select(is_backward, last + 1 - layout.end, layout.start);
    let output_end = output_start + layout.end - layout.start;
    let start = chunk * layout.chunk_len + if comptime![is_warm_up] { output_start } else { 0usize.runtime() };
    let end = min(start + layout.chunk_len, output_end);
    if start < output_end && (end > output_start || comptime![config.mode == ChunkMode::ZeroState]) {
        let mut column_entry = channel as u32;
        if has_columns != 0 {
            column_entry = columns[channel];
        }
        let column = select(column_entry == NO_COLUMN, 0u32, column_entry) as usize;
        let halo_start = if comptime![is_warm_up] { start - min(layout.settling_len, start) } else { start };
        // Chunks whose states are summed must have the same baseline.
        let origin = if comptime![is_warm_up] { halo_start } else { 0usize.runtime() };
        let baseline = load_padded(words, select(is_backward, last - origin, origin), column, layout, sample_type);
        let mut cascade = Cascade::<Single>::init_steady_state(table, wrap_scalar(baseline), config.section_count);
        if comptime![config.mode == ChunkMode::Scan] {
            propagate_states(&mut cascade, final_states, transition, chunk, channel, layout, state_count);
        }
        let first_written = max(start, output_start);
        let mut values = Array::<f32>::new(config.load_unroll);
        for first in range_stepped(halo_start, end, config.load_unroll) {
            let position = select(is_backward, last - first, first);
            if first >= layout.padding && first + config.load_unroll <= min(end, layout.padding + layout.row_count) {
                let base = (position - layout.padding) * layout.stride + column;
                #[unroll]
                for i in 0..config.load_unroll {
                    let index = select(is_backward, base - i * layout.stride, base + i * layout.stride);
                    values[i] = decode_sample(words, index, sample_type);
                }
            } else {
                #[unroll]
                for i in 0..config.load_unroll {
                    let step = min(first + i, end - 1);
                    values[i] = load_padded(words, select(is_backward, last - step, step), column, layout, sample_type);
                }
            }
            #[unroll]
            for i in 0..config.load_unroll {
                let value = cascade.filter_sample(wrap_scalar::<f32>(values[i]), config.section_count).extract(0usize);
                if comptime![config.mode != ChunkMode::ZeroState] {
                    if first + i >= first_written && first + i < end {
                        let row = select(is_backward, position - i, position + i) - layout.start;
                        output[row * layout.pitch + channel] = select(column_entry == NO_COLUMN, 0.0f32, value);
                    }
                }
            }
        }
        if comptime![config.mode == ChunkMode::ZeroState] {
            #[unroll]
            for i in 0..state_count {
                output[(chunk * state_count + i) * layout.pitch + channel] = cascade.states[i].extract(0usize);
            }
        }
    }
}
