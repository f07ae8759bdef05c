//! The kernels of Newton–Schulz iteration other than its [`gemm`](super::gemm), on one square matrix.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::{get_item_index, get_lane_index},
    reduction::{reduce_max_plane, reduce_sum_plane},
};

/// Floats per row in the output of [`compute_row_stats()`], and their offsets.
pub const ROW_STAT_COUNT: usize = 5;
pub const ABSOLUTE_SUM: usize = 0;
pub const SUM_SQUARES: usize = 1;
pub const MAX_ABS: usize = 2;
pub const SKEW: usize = 3;
pub const DIAGONAL: usize = 4;

/// NaN in a row propagates to its `ABSOLUTE_SUM` and `SUM_SQUARES`.
#[cube(launch, launch_unchecked)]
pub fn compute_row_stats<F: Float>(
    matrix: &[F], stats: &mut [F], n: usize, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let row = get_item_index(mapping);
    if row < n {
        let mut sum = F::new(0.0f32);
        let mut squares = F::new(0.0f32);
        let mut max_abs = F::new(0.0f32);
        let mut skew = F::new(0.0f32);
        for column in range_stepped(get_lane_index(mapping.lane_count), n, mapping.lane_count) {
            let entry = matrix[row * n + column];
            sum += entry.abs();
            squares = fma(entry, entry, squares);
            max_abs = max(max_abs, entry.abs());
            skew = max(skew, (entry - matrix[column * n + row]).abs());
        }
        sum = reduce_sum_plane::<F>(sum, mapping.lane_count);
        squares = reduce_sum_plane::<F>(squares, mapping.lane_count);
        max_abs = reduce_max_plane::<F>(max_abs, mapping.lane_count);
        skew = reduce_max_plane::<F>(skew, mapping.lane_count);
        if get_lane_index(mapping.lane_count) == 0 {
            stats[row * ROW_STAT_COUNT + ABSOLUTE_SUM] = sum;
            stats[row * ROW_STAT_COUNT + SUM_SQUARES] = squares;
            stats[row * ROW_STAT_COUNT + MAX_ABS] = max_abs;
            stats[row * ROW_STAT_COUNT + SKEW] = skew;
            stats[row * ROW_STAT_COUNT + DIAGONAL] = matrix[row * n + row];
        }
    }
}

/// The output is `alpha` (A + Aᵀ) / 2 + `beta` I, cropped to `output_order` or padded to it with the identity.
#[derive(CubeLaunch, CubeType)]
pub struct SymmetriseArgs {
    pub input_order: usize,
    pub output_order: usize,
    pub alpha: f32,
    pub beta: f32,
}

#[cube(launch, launch_unchecked)]
pub fn symmetrise_matrix<F: Float>(
    matrix: &[F], output: &mut [F], args: &SymmetriseArgs, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let (n, index) = (args.input_order, get_item_index(mapping));
    let (row, column) = (index / args.output_order, index % args.output_order);
    if row < args.output_order {
        let mut entry = F::cast_from(row == column);
        if max(row, column) < n {
            let mean = (matrix[row * n + column] + matrix[column * n + row]) * F::new(0.5f32);
            entry = fma(F::cast_from(args.alpha), mean, entry * F::cast_from(args.beta));
        }
        output[index] = entry;
    }
}
