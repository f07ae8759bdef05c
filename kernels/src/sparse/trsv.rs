//! Sparse triangular solves (TRSV): forward and backward substitution.

use cubecl::prelude::*;

use super::{
    csr::CsrTriangle,
    level_schedule::{LevelLaunchArgs, NON_FINITE_FLAG, RowIterator, ScheduleConfig, reconverge_plane},
    long_rows::{LongRows, MAX_SHORT_ROW_LEN, sum_chunks},
    sync_free::{load_atomic, store_value, wait_for_value},
};
use crate::components::{
    compensated_sum::CompensatedSum, float_bits::is_finite_scalar, indexing::get_lane_index,
    reduction::reduce_sum_plane,
};

/// The systems T x = `rhs`, where T has the strict triangle `factor` and the diagonal 1 / `reciprocals`.
#[derive(CubeLaunch, CubeType)]
pub struct TrsvInputs<F: Float> {
    pub factor: CsrTriangle<F>,
    pub reciprocals: Box<[F]>,
    pub long_rows: LongRows<F>,
    pub rhs: Box<[F]>,
    pub levels: LevelLaunchArgs,
}

#[cube]
fn solve_rows<F: Float, C: CubePrimitive>(
    inputs: &TrsvInputs<F>, x: &mut [C], flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
) {
    let lane = get_lane_index(config.lane_count);
    let mut rows = RowIterator::new(&inputs.levels, config);
    while rows.advance_row(&inputs.levels, flags, config) {
        let vector_offset = rows.system * inputs.factor.row_count;
        let begin = inputs.factor.row_offsets[rows.row] as usize;
        let mut row_len = select(rows.has_row, inputs.factor.row_offsets[rows.row + 1] as usize - begin, 0usize);
        // Scaling each term, and adding the nearest row last, minimises the work after the last dependency.
        let scale = inputs.reciprocals[rows.matrix * inputs.factor.row_count + rows.row];
        let scaled_rhs = inputs.rhs[vector_offset + rows.row] * scale;
        let mut sum = CompensatedSum::<F>::new(select(lane == 0, scaled_rhs, F::new(0.0f32)));
        if comptime![config.splits_long_rows].runtime() && row_len > MAX_SHORT_ROW_LEN {
            if lane == 0 {
                let row_sum = sum_chunks::<F>(&inputs.factor, &inputs.long_rows, rows.system, begin, row_len);
                sum.add_uncounted(-scale, row_sum.high + row_sum.low);
            }
            row_len = 0;
        }
        for first_step in range_stepped(lane, row_len, comptime![config.lane_count * config.load_unroll]) {
            let mut weights = Array::<F>::new(config.load_unroll);
            let mut indices = Array::<usize>::new(config.load_unroll);
            let mut loaded = Array::<F>::new(config.load_unroll);
            #[unroll]
            for i in 0..config.load_unroll {
                let unclamped = first_step + i * config.lane_count;
                let step = select(unclamped < row_len, unclamped, first_step);
                let entry = if comptime![config.is_backward] { begin + row_len - 1 - step } else { begin + step };
                let weight = -inputs.factor.values[rows.matrix * inputs.factor.entry_count + entry] * scale;
                weights[i] = select(unclamped < row_len, weight, F::new(0.0f32));
                indices[i] = vector_offset + inputs.factor.columns[entry] as usize;
            }
            #[unroll]
            for i in 0..config.load_unroll {
                loaded[i] = load_atomic::<F, C>(&*x, indices[i], config.mode);
            }
            #[unroll]
            for i in 0..config.load_unroll {
                sum.add_uncounted(weights[i], wait_for_value::<F, C>(&*x, indices[i], loaded[i], flags, config.mode));
            }
            sum.count_terms(config.load_unroll);
        }
        reconverge_plane(config);
        let x_i = reduce_sum_plane::<F>(sum.get_total(), config.lane_count);
        if rows.has_row && lane == 0 {
            store_value::<F, C>(x, vector_offset + rows.row, x_i, config.mode);
            if !is_finite_scalar::<F>(x_i) {
                flags[NON_FINITE_FLAG].store(1u32);
            }
        }
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn solve_levels<F: Float>(
    inputs: &TrsvInputs<F>, x: &mut [F], flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
    #[define(F)] _float: ElemType,
) {
    solve_rows::<F, F>(inputs, x, flags, config);
}

#[cube(launch, launch_unchecked)]
pub fn solve_sync_free<F: Float, W: Int>(
    inputs: &TrsvInputs<F>, x: &mut [Atomic<W>], flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
    #[define(F)] _float: ElemType, #[define(W)] _word: ElemType,
) {
    solve_rows::<F, Atomic<W>>(inputs, x, flags, config);
}
