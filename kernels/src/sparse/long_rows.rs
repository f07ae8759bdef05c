//! Load balancing for long rows. A preceding launch sums each chunk of a long row with one cube, so that the row's
//! lanes add only the chunk sums.

use cubecl::prelude::*;

use super::{
    NONE,
    csr::{CsrTriangle, find_lower_bound},
    partition::ReductionGroup,
};
use crate::components::{compensated_sum::CompensatedSum, reduction::reduce_sum_units};

/// A row of a strict triangle is long if it has more entries than this.
pub const MAX_SHORT_ROW_LEN: usize = 256;
/// Entries per chunk. The last chunk of a row may have fewer.
pub const CHUNK_LEN: usize = 8192;
/// Floats per chunk sum: the fields of a [`RowSum`].
pub const CHUNK_SUM_LEN: usize = 3;

/// The chunks of both triangles, and their sums.
#[derive(CubeLaunch, CubeType)]
pub struct LongRows<F: Float> {
    /// Shape (3, `chunk_count`): each chunk's first entry plus its triangle's `entry_offset`, its row, and its level.
    pub table: Box<[u32]>,
    pub chunk_count: usize,
    /// Shape (systems, `chunk_count`, [`CHUNK_SUM_LEN`]).
    pub chunk_sums: Box<[F]>,
}

/// The chunks that one launch sums: those in `begin..end` with this `level`, or with any level if it is [`NONE`].
#[derive(CubeLaunch, CubeType)]
pub struct ChunkSelection {
    /// As in [`LongRows`].
    pub table: Box<[u32]>,
    pub chunk_count: usize,
    pub begin: usize,
    pub end: usize,
    pub level: u32,
    pub system_count: usize,
    pub systems_per_matrix: usize,
}

/// The compensated sum `high` + `low` of some terms, and the sum of their absolute values.
#[derive(CubeType)]
pub struct RowSum<F: Float> {
    pub high: F,
    pub low: F,
    pub abs_sum: F,
}

/// The entries `begin..end` of `row`, which one cube sums for one system.
#[derive(CubeType)]
pub struct Chunk {
    pub is_selected: bool,
    pub system: usize,
    pub matrix: usize,
    pub row: usize,
    pub begin: usize,
    pub end: usize,
    sum_offset: usize,
}

#[cube]
impl Chunk {
    pub fn from_position<F: Float>(triangle: &CsrTriangle<F>, selection: &ChunkSelection) -> Chunk {
        let system = CUBE_POS / (selection.end - selection.begin);
        let index = selection.begin + CUBE_POS % (selection.end - selection.begin);
        let begin = selection.table[index] as usize - triangle.entry_offset;
        let row = selection.table[selection.chunk_count + index] as usize;
        let level = selection.table[2 * selection.chunk_count + index];
        Chunk {
            is_selected: system < selection.system_count && (selection.level == NONE || selection.level == level),
            system,
            matrix: system / selection.systems_per_matrix,
            row,
            begin,
            end: min(begin + CHUNK_LEN, triangle.row_offsets[row + 1] as usize),
            sum_offset: (system * selection.chunk_count + index) * CHUNK_SUM_LEN,
        }
    }

    /// Reduces `sum` and `abs_sum` over the cube, and writes them to `chunk_sums`.
    pub fn write_sum<F: Float>(
        &self, chunk_sums: &mut [F], sum: &mut CompensatedSum<F>, abs_sum: F, #[comptime] group: ReductionGroup,
    ) {
        sum.reduce_cube(group.unit_count, group.plane_size);
        let cube_abs_sum = reduce_sum_units::<F>(abs_sum, group.unit_count, group.plane_size);
        if UNIT_POS == 0 {
            chunk_sums[self.sum_offset] = sum.high;
            chunk_sums[self.sum_offset + 1] = sum.low;
            chunk_sums[self.sum_offset + 2] = cube_abs_sum;
        }
    }
}

/// Adds the chunk sums of the long row of `triangle` that has `row_len` entries from `begin`.
#[cube]
pub fn sum_chunks<F: Float>(
    triangle: &CsrTriangle<F>, long_rows: &LongRows<F>, system: usize, begin: usize, row_len: usize,
) -> RowSum<F> {
    let first_chunk = system * long_rows.chunk_count
        + find_lower_bound(&long_rows.table, 0usize, long_rows.chunk_count, (triangle.entry_offset + begin) as u32);
    let mut sum = CompensatedSum::<F>::new(F::new(0.0f32));
    let mut abs_sum = F::new(0.0f32);
    for chunk in first_chunk..first_chunk + row_len.div_ceil(CHUNK_LEN) {
        sum.add_parts(long_rows.chunk_sums[chunk * CHUNK_SUM_LEN], long_rows.chunk_sums[chunk * CHUNK_SUM_LEN + 1]);
        abs_sum += long_rows.chunk_sums[chunk * CHUNK_SUM_LEN + 2];
    }
    RowSum::<F> { high: sum.high, low: sum.low, abs_sum }
}

/// Writes the dot product of each selected chunk with `x`, in twice the working precision.
#[cube(launch, launch_unchecked)]
pub fn multiply_chunks<F: Float>(
    triangle: &CsrTriangle<F>, selection: &ChunkSelection, x: &[F], chunk_sums: &mut [F],
    #[comptime] group: ReductionGroup, #[define(F)] _float: ElemType,
) {
    let chunk = Chunk::from_position::<F>(triangle, selection);
    if chunk.is_selected {
        let mut sum = CompensatedSum::<F>::new(F::new(0.0f32));
        let mut abs_sum = F::new(0.0f32);
        for entry in range_stepped(chunk.begin + UNIT_POS as usize, chunk.end, group.unit_count) {
            let a_ij = triangle.values[chunk.matrix * triangle.entry_count + entry];
            let x_j = x[chunk.system * triangle.row_count + triangle.columns[entry] as usize];
            sum.add_product_exactly(a_ij, x_j);
            abs_sum = fma(a_ij.abs(), x_j.abs(), abs_sum);
        }
        chunk.write_sum::<F>(chunk_sums, &mut sum, abs_sum, group);
    }
}
