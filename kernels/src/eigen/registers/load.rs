//! Orders, reads and scales a group's matrix.

use cubecl::prelude::*;

use crate::{
    components::{
        float_bits::get_magnitude,
        indexing::{Single, wrap_scalar},
        reduction::{reduce_max_group, reduce_sum_group},
    },
    dense::cholesky::{
        CholeskyParams, add_square, compute_pivot_key_scalar, compute_working_scale, count_preceding_scalar,
        get_excess_skew, read_diagonal, read_entry_scalar,
    },
    eigen::parallel_jacobi::{JacobiGroupLayout, UnitIndices},
};

/// Loads that are issued together, so that their latencies overlap.
const LOAD_UNROLL: usize = 8;

/// A group's matrix.
#[derive(CubeType)]
pub(super) struct GroupTask {
    pub matrix: u32,
    pub size: usize,
    /// The start of the group's part of each shared-memory table.
    pub offset: usize,
    /// 2 and `2 * layout.row_count`, as runtime values, so that the compiler does not unroll the loops over them.
    pub column_count: usize,
    pub local_len: usize,
}

/// Fills `permutation` with the input index of each row, and `diagonal` with its unscaled diagonal entry. Returns
/// whether any of those is negative.
#[cube]
pub(super) fn sort_rows<F: Float>(
    input: &[F], keys: &mut [F], permutation: &mut [u32], diagonal: &mut [F], task: &GroupTask, unit: &UnitIndices,
    n: u32, #[comptime] layout: JacobiGroupLayout,
) -> bool {
    let column_len = comptime![layout.get_column_len()];
    let unit_count = comptime![layout.get_group_unit_count()];
    let pass_count = comptime![column_len.div_ceil(unit_count)];
    let first_row = unit.pair * layout.lane_count + unit.lane;
    let mut entries = Array::<F>::new(pass_count);
    let mut has_negative = false;
    #[unroll]
    for pass in 0..pass_count {
        let row = pass * unit_count + first_row;
        entries[pass] = F::new(0.0f32);
        if row < task.size {
            entries[pass] = read_diagonal::<F>(input, task.matrix, row, n);
        }
        has_negative = has_negative || entries[pass] < F::new(0.0f32);
        if unit.is_member && row < column_len {
            keys[task.offset + row] = compute_pivot_key_scalar::<F>(entries[pass], row < task.size);
        }
    }
    sync_cube();
    #[unroll]
    for pass in 0..pass_count {
        let row = pass * unit_count + first_row;
        if unit.is_member && row < column_len {
            let key = keys[task.offset + row];
            let mut rank = 0u32;
            for other in 0..column_len {
                rank += count_preceding_scalar::<F>(keys[task.offset + other], other as u32, key, row as u32);
            }
            permutation[task.offset + rank as usize] = row as u32;
            diagonal[task.offset + rank as usize] = entries[pass];
        }
    }
    sync_cube();
    reduce_max_group::<u32>(u32::cast_from(has_negative), comptime![layout.to_group_reduction()]) != 0
}

/// Magnitudes of a matrix's largest entry, largest asymmetry and sum of squares.
#[derive(CubeType)]
pub(super) struct MatrixStats {
    pub max_abs: Vector<u32, Single>,
    pub skew: Vector<u32, Single>,
    pub sum_squares: Vector<u32, Single>,
}

/// Fills `local_columns` with this unit's scaled rows of its two columns, from their diagonals down.
#[cube]
pub(super) fn load_columns<F: Float>(
    input: &[F], permutation: &[u32], diagonal: &[F], local_columns: &mut Array<F>, task: &GroupTask,
    unit: &UnitIndices, params: &CholeskyParams, #[comptime] layout: JacobiGroupLayout,
) -> MatrixStats {
    let reduction = comptime![layout.to_group_reduction()];
    let mut max_abs = 0u32;
    let mut skew = 0u32;
    for first in range_stepped(0usize, task.local_len, LOAD_UNROLL) {
        #[unroll]
        for step in 0..LOAD_UNROLL {
            let index = min(first + step, task.local_len - 1);
            let column = unit.pair + select(index < layout.row_count, 0usize, layout.pair_count);
            let row = select(index < layout.row_count, index, index - layout.row_count) * layout.lane_count + unit.lane;
            let (i, j) = (permutation[task.offset + row], permutation[task.offset + column]);
            let entry = read_entry_scalar::<F>(input, task.matrix, i, j, row >= column && row < task.size, params);
            local_columns[index] = entry.mean.extract(0usize);
            max_abs = max(max_abs, entry.max_abs.extract(0usize));
            let (a_ii, a_jj) = (wrap_scalar(diagonal[task.offset + row]), wrap_scalar(diagonal[task.offset + column]));
            skew = max(skew, get_excess_skew::<F, Single>(entry.skew, a_ii, a_jj, params).extract(0usize));
        }
    }
    let max_abs = wrap_scalar::<u32>(reduce_max_group::<u32>(max_abs, reduction));
    let skew = wrap_scalar::<u32>(reduce_max_group::<u32>(skew, reduction));

    let scale = compute_working_scale::<F, Single>(max_abs);
    let mut partial = wrap_scalar::<F>(F::new(0.0f32));
    for index in 0..task.local_len {
        let scaled = scale.apply(wrap_scalar(local_columns[index]));
        local_columns[index] = scaled.extract(0usize);
        partial = add_square::<F, Single>(partial, scaled);
    }
    let total = wrap_scalar::<F>(reduce_sum_group::<F>(partial.extract(0usize), reduction));
    MatrixStats { max_abs, skew, sum_squares: get_magnitude::<F, Single>(total) }
}
