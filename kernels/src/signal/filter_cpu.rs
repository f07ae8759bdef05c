//! Zero-phase filtering on a CPU, where a chunk of time stays in a core's cache through both passes.

use cubecl::prelude::*;

use super::{
    convert::{NO_COLUMN, load_unaligned},
    filter::{Cascade, ChunkLayout},
};
use crate::components::indexing::{Single, claim_item};

/// Decodes rows `first_row..end_row` of one `vector` of channels into `scratch`, from `offset` on.
#[cube]
fn load_chunk<S: Numeric, N: Size>(
    input: &[S], columns: &[u32], scratch: &mut [Vector<f32, N>], vector: usize, first_row: usize, end_row: usize,
    offset: usize, stride: usize, lane_count: usize, #[comptime] has_columns: bool,
) {
    let mut first_column = vector * N::value();
    let mut is_contiguous = true.runtime();
    if comptime![has_columns] {
        first_column = columns[vector * N::value()] as usize;
        for lane in 0..lane_count {
            let column = columns[vector * N::value() + lane];
            is_contiguous = is_contiguous && column != NO_COLUMN && column as usize == first_column + lane;
        }
    }
    if is_contiguous {
        for row in first_row..end_row {
            scratch[offset + row - first_row] = load_unaligned::<S, N>(input, row * stride + first_column);
        }
    } else if comptime![has_columns] {
        let values = scratch.with_vector_size_mut::<Single>();
        for row in first_row..end_row {
            for lane in 0..lane_count {
                let column = columns[vector * N::value() + lane];
                let is_used = column != NO_COLUMN;
                let sample = f32::cast_from(input[row * stride + select(is_used, column, 0u32) as usize]);
                values[(offset + row - first_row) * N::value() + lane] = Vector::new(select(is_used, sample, 0.0f32));
            }
        }
    }
}

/// Fills `start..end` with the odd reflection about `edge`.
#[cube]
fn reflect_odd<N: Size>(scratch: &mut [Vector<f32, N>], start: usize, end: usize, edge: usize) {
    for index in start..end {
        scratch[index] = scratch[edge] + (scratch[edge] - scratch[2 * edge - index]);
    }
}

/// An item is a chunk of one vector of channels, which are the input's `columns` if `has_columns`. Each core has
/// `scratch_len` vectors of `scratch`. `lane_count` is N as a runtime value, so that the JIT cannot unroll over it.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn filter_zero_phase_cpu<S: Numeric, N: Size>(
    input: &[S], columns: &[u32], table: &[f32], output: &mut [Vector<f32, N>], scratch: &mut [Vector<f32, N>],
    queue: &mut [Atomic<u32>], layout: &ChunkLayout, scratch_len: usize, lane_count: usize,
    #[comptime] section_count: usize, #[comptime] has_columns: bool, #[define(S)] _sample: ElemType,
) {
    let item_count = (layout.end - layout.start).div_ceil(layout.chunk_len) * layout.pitch;
    let base = UNIT_POS as usize * scratch_len;
    let (padding, stride) = (layout.padding, layout.stride);
    let mut item = claim_item(queue, item_count);
    while item < item_count {
        let vector = item % layout.pitch;
        let chunk_start = layout.start + item / layout.pitch * layout.chunk_len;
        let chunk_end = min(chunk_start + layout.chunk_len, layout.end);
        let halo_start = chunk_start - min(layout.settling_len, chunk_start);
        let halo_end = min(chunk_end + layout.settling_len, layout.row_count + 2 * padding);
        let first_row = max(halo_start, padding) - padding;
        let end_row = min(halo_end - padding, layout.row_count);
        let offset = base + first_row + padding - halo_start;
        let end_offset = offset + end_row - first_row;
        load_chunk::<S, N>(
            input,
            columns,
            scratch,
            vector,
            first_row,
            end_row,
            offset,
            stride,
            lane_count,
            has_columns,
        );
        reflect_odd::<N>(scratch, base, offset, offset);
        reflect_odd::<N>(scratch, end_offset, base + halo_end - halo_start, end_offset - 1);
        // One loop for both passes halves the code that the JIT compiles.
        for pass in 0..2u32 {
            let is_backward = pass != 0;
            let first = select(is_backward, halo_end - 1, halo_start);
            let mut cascade = Cascade::<N>::init_steady_state(table, scratch[base + first - halo_start], section_count);
            for step in 0..halo_end - select(is_backward, chunk_start, halo_start) {
                let position = select(is_backward, first - step, first + step);
                let value = cascade.filter_sample(scratch[base + position - halo_start], section_count);
                if is_backward && position < chunk_end {
                    output[(position - layout.start) * layout.pitch + vector] = value;
                } else {
                    scratch[base + position - halo_start] = value;
                }
            }
        }
        item = claim_item(queue, item_count);
    }
}
