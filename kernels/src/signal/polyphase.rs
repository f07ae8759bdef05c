//! Polyphase FIR filtering and resampling, as a banded matrix along the time axis.
//!
//! Outputs are computed in groups. Each group reads a window of input rows, and has a table with a weight for each of
//! those rows and each of its outputs. The tables repeat with a period of `phase_count` groups.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::{assume_in_bounds, get_item_index};

/// Rows that are loaded before any is used. It divides the window length.
pub const LOAD_UNROLL: usize = 4;

/// The alignment of the output groups with the input block. A position is an input row index, from an origin that is
/// after neither the first window nor the block.
#[derive(CubeLaunch, CubeType)]
pub struct BlockView {
    pub row_count: usize,
    pub pitch: usize,
    /// The position of the block's first row.
    pub block_start: usize,
    /// The position of the last phase-0 window that is not after the first group's window.
    pub window_start: usize,
    /// The requested outputs, as indices from the start of the first group.
    pub output_start: usize,
    pub output_end: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct PhaseLayout {
    pub window_len: usize,
    pub phase_count: usize,
    pub first_phase: usize,
    /// Input rows per cycle of all phases.
    pub period: usize,
}

/// An item is a vector of channels in a group of `group_len` outputs, which share each load of the input.
///
/// `weights` has shape (phases, `window_len` + 1, `group_len`), and the last row of each phase is the sum of the
/// others. `window_offsets` has each phase's window position relative to phase 0. Rows outside the block are zero.
#[cube(launch, launch_unchecked)]
pub fn convolve_polyphase<N: Size, W: Size>(
    input: &[Vector<f32, N>], weights: &[Vector<f32, W>], window_offsets: &[u32], output: &mut [Vector<f32, N>],
    view: &BlockView, layout: &PhaseLayout, #[comptime] group_len: usize, #[comptime] mapping: WorkMapping,
) {
    let lane_count = W::value().comptime();
    let weight_pitch = comptime![group_len / lane_count];
    let vector = get_item_index(mapping) % view.pitch;
    let group = get_item_index(mapping) / view.pitch;
    if group * group_len < view.output_end {
        let cycle = (layout.first_phase + group) / layout.phase_count;
        let phase = (layout.first_phase + group) % layout.phase_count;
        let position = view.window_start + cycle * layout.period + window_offsets[phase] as usize;
        let table_offset = phase * (layout.window_len + 1) * weight_pitch;
        // Subtracting the window's first row keeps a DC offset out of the rounding error.
        let baseline = input[clamp_to_block(position, view) * view.pitch + vector];
        let mut sums = Array::<Vector<f32, N>>::new(group_len);
        let mut values = Array::<Vector<f32, N>>::new(LOAD_UNROLL);
        #[unroll]
        for i in 0..group_len {
            sums[i] = Vector::new(0.0f32);
        }
        for first in range_stepped(0usize, layout.window_len, LOAD_UNROLL) {
            load_rows::<N>(&mut values, input, position + first, vector, view);
            let base = assume_in_bounds(table_offset + first * weight_pitch);
            #[unroll]
            for k in 0..LOAD_UNROLL {
                accumulate_row::<N, W>(&mut sums, values[k] - baseline, weights, base + k * weight_pitch, weight_pitch);
            }
        }
        let sum_offset = table_offset + layout.window_len * weight_pitch;
        accumulate_row::<N, W>(&mut sums, baseline, weights, sum_offset, weight_pitch);
        #[unroll]
        for i in 0..group_len {
            let sample = group * group_len + i;
            if sample >= view.output_start && sample < view.output_end {
                output[(sample - view.output_start) * view.pitch + vector] = sums[i];
            }
        }
    }
}

/// Loads `LOAD_UNROLL` rows from `position` on.
#[cube]
fn load_rows<N: Size>(
    values: &mut Array<Vector<f32, N>>, input: &[Vector<f32, N>], position: usize, vector: usize, view: &BlockView,
) {
    if position >= view.block_start && position + LOAD_UNROLL <= view.block_start + view.row_count {
        let base = (position - view.block_start) * view.pitch + vector;
        #[unroll]
        for k in 0..LOAD_UNROLL {
            values[k] = input[base + k * view.pitch];
        }
    } else {
        #[unroll]
        for k in 0..LOAD_UNROLL {
            values[k] = load_or_zero::<N>(input, position + k, vector, view);
        }
    }
}

/// The samples at `position`, or zero outside the block.
#[cube]
pub fn load_or_zero<N: Size>(
    input: &[Vector<f32, N>], position: usize, vector: usize, view: &BlockView,
) -> Vector<f32, N> {
    let row = clamp_to_block(position, view);
    select(row + view.block_start == position, input[row * view.pitch + vector], Vector::new(0.0f32))
}

/// The row of the block that is nearest to `position`.
#[cube]
pub fn clamp_to_block(position: usize, view: &BlockView) -> usize {
    min(max(position, view.block_start) - view.block_start, view.row_count - 1)
}

/// Adds `value` times the row of `weights` that starts at `offset` to `sums`.
#[cube]
fn accumulate_row<N: Size, W: Size>(
    sums: &mut Array<Vector<f32, N>>, value: Vector<f32, N>, weights: &[Vector<f32, W>], offset: usize,
    #[comptime] weight_pitch: usize,
) {
    let lane_count = W::value().comptime();
    #[unroll]
    for vector in 0..weight_pitch {
        let loaded = weights[offset + vector];
        #[unroll]
        for lane in 0..lane_count {
            let i = comptime![vector * lane_count + lane];
            sums[i] = fma(Vector::new(loaded.extract(lane)), value, sums[i]);
        }
    }
}
