//! The reductions of a fused PCG sweep: each partition writes two partial sums, and the last cube reduces them.

use cubecl::prelude::*;

use super::{
    level_schedule::SyncMode,
    partition::{Partition, ReductionGroup},
    pcg::{ALPHA, BETA, RHO, RUNNING, STATE_LEN, STATUS, compute_step_length, record_iteration},
    sync_free::{load_atomic, reset_to_pending, store_value, wait_for_values},
};
use crate::components::{compensated_sum::CompensatedSum, float_bits::get_float_format, reduction::reduce_sum_units};

/// Partial sums per partition: ρ and rᵀ r in a forward sweep, and the two parts of pᵀ A p in a backward sweep.
pub const SUM_COUNT: usize = 2;
/// Partitions whose sums a unit loads together.
const LOAD_UNROLL: usize = 4;

/// The compile-time parameters of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SweepConfig {
    pub mode: SyncMode,
    pub group: ReductionGroup,
    /// Entries that a unit loads together, so that their latencies overlap.
    pub load_unroll: usize,
    pub reads_factor: bool,
    pub is_backward: bool,
}

/// Writes the partial sums of a partition. They are indexed by `task`, so that the reduction reads the latest last.
#[cube]
pub(super) fn write_partial_sums<F: Float, C: CubePrimitive>(
    partition: &Partition, task: usize, sums: &mut [C], dot: &mut CompensatedSum<F>, squares: F,
    #[comptime] config: SweepConfig,
) {
    let format = get_float_format::<F>();
    let group = comptime![config.group];
    // Reconverges each plane after its spin-waits.
    sync_cube();
    if comptime![config.is_backward && format.digits < 32] {
        // The terms of pᵀ A p are large and cancel between distant partitions, so f32 needs compensation.
        dot.reduce_cube(group.unit_count, group.plane_size);
    } else {
        dot.high = reduce_sum_units::<F>(dot.get_total(), group.unit_count, group.plane_size);
        dot.low = if comptime![config.is_backward] {
            squares
        } else {
            reduce_sum_units::<F>(squares, group.unit_count, group.plane_size)
        };
    }
    if partition.unit == 0 {
        store_value::<F, C>(sums, partition.get_partials_offset(0usize) + task, dot.high, config.mode);
        store_value::<F, C>(sums, partition.get_partials_offset(1usize) + task, dot.low, config.mode);
    }
}

/// Reduces `sums` to the coefficient of the next sweep: β after a forward sweep, and α after a backward sweep.
#[cube]
pub(super) fn reduce_sums<F: Float, C: CubePrimitive>(
    partition: &Partition, sums: &mut [C], states: &mut [F], flags: &mut [Atomic<u32>], is_running: bool,
    is_initial: bool, #[comptime] config: SweepConfig,
) {
    let group = comptime![config.group];
    let mut first_sum = CompensatedSum::<F>::new(F::new(0.0f32));
    let mut second_sum = F::new(0.0f32);
    let end = select(is_running, partition.partition_count, 0usize);
    for first_task in range_stepped(partition.unit, end, comptime![LOAD_UNROLL * group.unit_count]) {
        let mut indices = Array::<usize>::new(comptime![SUM_COUNT * LOAD_UNROLL]);
        let mut loaded = Array::<F>::new(comptime![SUM_COUNT * LOAD_UNROLL]);
        #[unroll]
        for i in 0..comptime![SUM_COUNT * LOAD_UNROLL] {
            let task = first_task + i / SUM_COUNT * group.unit_count;
            let is_in_range = task < partition.partition_count;
            indices[i] = partition.get_partials_offset(i % SUM_COUNT) + select(is_in_range, task, first_task);
            loaded[i] = select(is_in_range, load_atomic::<F, C>(&*sums, indices[i], config.mode), F::new(0.0f32));
        }
        wait_for_values::<F, C>(&*sums, &indices, &mut loaded, flags, comptime![SUM_COUNT * LOAD_UNROLL], config.mode);
        #[unroll]
        for i in 0..LOAD_UNROLL {
            first_sum.add_exactly(loaded[SUM_COUNT * i]);
            second_sum += loaded[SUM_COUNT * i + 1];
            reset_to_pending::<F, C>(sums, indices[SUM_COUNT * i], config.mode);
            reset_to_pending::<F, C>(sums, indices[SUM_COUNT * i + 1], config.mode);
        }
    }
    sync_cube();
    let state_offset = partition.system * STATE_LEN;
    if comptime![config.is_backward] {
        first_sum.low += second_sum;
        first_sum.reduce_cube(group.unit_count, group.plane_size);
        if partition.unit == 0 {
            states[state_offset + ALPHA] =
                compute_step_length::<F>(states[state_offset + RHO], first_sum.get_total(), is_running);
        }
    } else {
        let rho = reduce_sum_units::<F>(first_sum.get_total(), group.unit_count, group.plane_size);
        let norm_squared = reduce_sum_units::<F>(second_sum, group.unit_count, group.plane_size);
        if partition.unit == 0 {
            if !is_initial {
                record_iteration::<F>(states, state_offset, norm_squared);
            }
            let beta = select(is_initial, F::new(1.0f32), rho / states[state_offset + RHO]);
            states[state_offset + BETA] =
                select(states[state_offset + STATUS] == F::new(RUNNING), beta, F::new(0.0f32));
            states[state_offset + RHO] = rho;
        }
    }
}
