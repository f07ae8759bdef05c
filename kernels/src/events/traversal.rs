//! The order in which units traverse a block, in runs of consecutive rows.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{indexing::get_item_index, mask::MASK_ROWS};

/// Rows per work item, which is one word of a mask.
pub const RUN_LEN: usize = MASK_ROWS;

/// A GPU unit processes one vector of channels for a whole run. A CPU core processes all vectors,
/// `row_unroll` rows at a time, because its prefetcher follows only sequential accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Traversal {
    pub mapping: WorkMapping,
    /// A divisor of `RUN_LEN`.
    pub row_unroll: usize,
}

/// This unit's run index, and the start and end of its range among the `pitch` vectors of a row.
#[cube]
pub fn get_partition(pitch: usize, #[comptime] traversal: Traversal) -> (usize, usize, usize) {
    let vector_count = if comptime![traversal.mapping.is_contiguous] { pitch } else { 1usize.runtime() };
    let index = get_item_index(traversal.mapping);
    let first_vector = index % (pitch / vector_count);
    (index / (pitch / vector_count), first_vector, first_vector + vector_count)
}

/// One vector of `row`, or zeros if `row` ≥ `row_count`. That includes row −1, which wraps.
#[cube]
pub fn load_or_zero<N: Size>(
    block: &[Vector<f32, N>], row: usize, vector: usize, pitch: usize, row_count: usize,
) -> Vector<f32, N> {
    select(row < row_count, block[min(row, row_count - 1) * pitch + vector], Vector::new(0.0f32))
}
