//! The sliced ELLPACK format. Each slice of consecutive rows is stored column-major, so that a plane with one unit
//! per row makes coalesced loads.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{NONE, csr::CsrTriangle};
use crate::components::{
    float_bits::{compute_normaliser, get_magnitude},
    indexing::{Single, get_item_index, wrap_scalar},
};

/// Row slots per slice.
pub const SLICE_HEIGHT: usize = 32;
/// Units that pack one row. Together they read a full cache line.
pub const PACK_LANE_COUNT: usize = 4;

/// The slices of one strict triangle.
#[derive(CubeLaunch, CubeType)]
pub struct SlicedEll {
    /// Shape (`slice_count` + 1, 2): the first row and the first entry of each slice.
    pub table: Box<[u32]>,
    pub slice_count: usize,
    /// Includes the entries that pad each row to the width of its slice, whose column is [`NONE`].
    pub entry_count: usize,
}

/// The row in one slot of a slice. Its entries are `begin..end` with a stride of [`SLICE_HEIGHT`].
#[derive(CubeType)]
pub struct Slot {
    pub has_row: bool,
    pub row: usize,
    pub begin: usize,
    pub end: usize,
}

#[cube]
impl SlicedEll {
    pub fn get_slot(&self, index: usize) -> Slot {
        let slice = index / SLICE_HEIGHT;
        let local_row = index % SLICE_HEIGHT;
        let row = self.table[2 * slice] as usize + local_row;
        Slot {
            has_row: row < self.table[2 * slice + 2] as usize,
            row,
            begin: self.table[2 * slice + 1] as usize + local_row,
            end: self.table[2 * slice + 3] as usize,
        }
    }
}

/// The power of two near 1 / `reciprocal` by which a packed row of the factor is divided, to fit the range of f32.
#[cube]
pub fn compute_row_scale<F: Float>(reciprocal: F) -> F {
    compute_normaliser::<F, Single>(get_magnitude::<F, Single>(wrap_scalar::<F>(reciprocal))).extract(0usize)
}

/// One strict triangle of a batch of matrices and of their factors, in sliced ELLPACK.
#[derive(CubeLaunch, CubeType)]
pub struct PackedTriangle<F: Float> {
    pub columns: Box<[u32]>,
    pub values: Box<[F]>,
    pub factor: Box<[f32]>,
}

#[derive(CubeLaunch, CubeType)]
pub struct PackInputs<F: Float> {
    pub triangle: CsrTriangle<F>,
    /// The same triangle of the factors, and their 1 / L_ii.
    pub factor: Box<[F]>,
    pub reciprocals: Box<[F]>,
    pub slices: SlicedEll,
    pub matrix_count: usize,
    /// 0 if one factor serves all matrices, and otherwise 1.
    pub factor_stride: usize,
}

/// Converts CSR to sliced ELLPACK. With `is_reversed`, the columns of each row descend.
#[cube(launch, launch_unchecked)]
pub fn pack_triangle<F: Float>(
    inputs: &PackInputs<F>, packed: &mut PackedTriangle<F>, #[comptime] is_reversed: bool,
    #[comptime] packs_factor: bool, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let item = get_item_index(mapping);
    let task = item / comptime![SLICE_HEIGHT * PACK_LANE_COUNT];
    let matrix = task / inputs.slices.slice_count;
    let slot = inputs.slices.get_slot(task % inputs.slices.slice_count * SLICE_HEIGHT + item % SLICE_HEIGHT);
    if matrix < inputs.matrix_count && slot.has_row && slot.begin < slot.end {
        let begin = inputs.triangle.row_offsets[slot.row] as usize;
        let row_len = inputs.triangle.row_offsets[slot.row + 1] as usize - begin;
        let reciprocal = inputs.reciprocals[matrix * inputs.factor_stride * inputs.triangle.row_count + slot.row];
        let inverse_scale = compute_row_scale::<F>(compute_row_scale::<F>(reciprocal));
        let slice_width = (slot.end - slot.begin).div_ceil(SLICE_HEIGHT);
        for step in range_stepped(item / SLICE_HEIGHT % PACK_LANE_COUNT, slice_width, PACK_LANE_COUNT) {
            let mut column = NONE.runtime();
            let mut a_ij = F::new(0.0f32);
            let mut l_ij = F::new(0.0f32);
            if step < row_len {
                let entry = if comptime![is_reversed] { begin + row_len - 1 - step } else { begin + step };
                column = inputs.triangle.columns[entry];
                a_ij = inputs.triangle.values[matrix * inputs.triangle.entry_count + entry];
                if comptime![packs_factor] {
                    l_ij = inputs.factor[matrix * inputs.factor_stride * inputs.triangle.entry_count + entry];
                }
            }
            let packed_entry = slot.begin + step * SLICE_HEIGHT;
            packed.values[matrix * inputs.slices.entry_count + packed_entry] = a_ij;
            if comptime![packs_factor] {
                packed.factor[matrix * inputs.slices.entry_count + packed_entry] = f32::cast_from(l_ij * inverse_scale);
            }
            if matrix == 0 {
                packed.columns[packed_entry] = column;
            }
        }
    }
}
