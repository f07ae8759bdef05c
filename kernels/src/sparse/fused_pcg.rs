//! A PCG iteration fused into two sweeps over the levels, which together read each entry once.
//!
//! - Backward: p̂ = y + β p̂ and p = L⁻ᵀ p̂. The values gathered for the solve also give the upper triangle's part of
//!   A p, which by symmetry determines pᵀ A p and so α.
//! - Forward: the lower triangle's part of A p, then x += α p, r −= α A p, and y = L⁻¹ r.
//!
//! The factor is rounded to f32. Both solves use the same rounded entries, so the preconditioner stays symmetric
//! and positive definite. A and all arithmetic stay in the working precision.
//!
//! If L_ij = a_ij / L_jj, the factor is not read (Eisenstat's form), and y_i and p̂_i are stored divided by L_ii.

use cubecl::prelude::*;

use super::{
    NONE,
    fused_reduction::{SweepConfig, reduce_sums, write_partial_sums},
    partition::{Partition, VectorLayout},
    pcg::{ALPHA, BETA, MATRIX_SCALE, STATE_LEN},
    sliced_ell::{PackedTriangle, SLICE_HEIGHT, SlicedEll, Slot, compute_row_scale},
    sync_free::{load_atomic, reset_to_pending, store_value, wait_for_values},
};
use crate::components::{compensated_sum::CompensatedSum, float_bits::get_float_format, indexing::assume_in_bounds};

/// The inputs of one launch, whose grid is systems × tasks. The tasks of a sweep are its partitions in order, and then
/// the reduction. Each partition is within one level, so the units of a cube never wait for each other.
///
/// A sync-free launch assumes that cubes start in order, because a task counter would add 5% to its time. If they
/// do not, a spin-wait times out and is reported.
#[derive(CubeLaunch, CubeType)]
pub struct SweepInputs<F: Float> {
    pub slices: SlicedEll,
    pub packed: PackedTriangle<F>,
    /// 1 / L_ii and a_ii.
    pub reciprocals: Box<[F]>,
    pub diagonal: Box<[F]>,
    /// The previous sweep's solution: p in a forward sweep, and y in a backward sweep.
    pub vector: Box<[F]>,
    pub layout: VectorLayout,
    pub first_task: usize,
    /// The first task of the last level, on which no row depends.
    pub last_level_task: usize,
    /// 1 at the start of the iteration, when p does not exist yet.
    pub is_initial: u32,
    /// 0 if one factor serves all matrices, and otherwise 1.
    pub factor_stride: usize,
}

/// The buffers that a sweep updates. `C` is `F`, or an atomic word in a sync-free launch.
#[derive(CubeLaunch, CubeType)]
pub struct SweepOutputs<F: Float, C: CubePrimitive> {
    /// y in a forward sweep, and p in a backward sweep.
    pub solution: Box<[C]>,
    /// The `solution` of the next sync-free sweep in this direction, which this sweep resets to pending.
    pub next_solution: Box<[C]>,
    /// r in a forward sweep, and p̂ in a backward sweep.
    pub rhs: Box<[F]>,
    /// The part of A p from the diagonal and the upper triangle.
    pub upper_product: Box<[F]>,
    pub correction: Box<[F]>,
    pub sums: Box<[C]>,
    pub states: Box<[F]>,
}

/// The dot products of a row of A with p, and of the packed row of the factor with the solution.
#[derive(CubeType)]
struct RowProducts<F: Float> {
    matrix: F,
    factor: F,
}

/// Prefetches the columns of the entries from `first_entry`. Like all loads of entries, these may extend into the
/// next slice or the buffer's padding, and are then ignored.
#[cube]
fn prefetch_columns(
    slot: &Slot, columns: &[u32], first_entry: usize, prefetched: &mut Array<u32>, #[comptime] config: SweepConfig,
) {
    if first_entry < slot.end {
        #[unroll]
        for i in 0..config.load_unroll {
            prefetched[i] = columns[assume_in_bounds(first_entry) + i * SLICE_HEIGHT];
        }
    }
}

/// `columns` has the row's first columns. Each step prefetches those of the next, so it stalls on memory only once.
#[cube]
fn multiply_row<F: Float, C: CubePrimitive>(
    inputs: &SweepInputs<F>, partition: &Partition, slot: &Slot, columns: &mut Array<u32>, solution: &[C],
    flags: &mut [Atomic<u32>], #[comptime] config: SweepConfig,
) -> RowProducts<F> {
    let value_offset = partition.matrix * inputs.slices.entry_count;
    let stride = comptime![SLICE_HEIGHT * config.load_unroll];
    let mut matrix_product = F::new(0.0f32);
    let mut factor_product = F::new(0.0f32);
    for first_entry in range_stepped(slot.begin, slot.end, stride) {
        let mut indices = Array::<usize>::new(config.load_unroll);
        let mut a_row = Array::<F>::new(config.load_unroll);
        let mut l_row = Array::<f32>::new(config.load_unroll);
        let mut p = Array::<F>::new(config.load_unroll);
        let mut loaded = Array::<F>::new(config.load_unroll);
        #[unroll]
        for i in 0..config.load_unroll {
            let is_entry = first_entry + i * SLICE_HEIGHT < slot.end && columns[i] != NONE;
            let entry = assume_in_bounds(value_offset + first_entry) + i * SLICE_HEIGHT;
            indices[i] = partition.vector_offset + select(is_entry, columns[i] as usize, slot.row);
            a_row[i] = select(is_entry, inputs.packed.values[entry], F::new(0.0f32));
            loaded[i] = select(is_entry, load_atomic::<F, C>(solution, indices[i], config.mode), F::new(0.0f32));
            if comptime![config.reads_factor] {
                l_row[i] = select(is_entry, inputs.packed.factor[entry], 0.0f32);
            }
            if comptime![!config.is_backward] {
                p[i] = inputs.vector[indices[i]];
            }
        }
        prefetch_columns(slot, &inputs.packed.columns, first_entry + stride, columns, config);
        if comptime![!config.is_backward] {
            #[unroll]
            for i in 0..config.load_unroll {
                matrix_product = fma(a_row[i], p[i], matrix_product);
            }
        }
        wait_for_values::<F, C>(solution, &indices, &mut loaded, flags, config.load_unroll, config.mode);
        #[unroll]
        for i in 0..config.load_unroll {
            let l_ij = if comptime![config.reads_factor] { F::cast_from(l_row[i]) } else { a_row[i] };
            factor_product = fma(l_ij, loaded[i], factor_product);
            if comptime![config.is_backward] {
                matrix_product = fma(a_row[i], loaded[i], matrix_product);
            }
        }
    }
    RowProducts::<F> { matrix: matrix_product, factor: factor_product }
}

#[cube]
fn run_sweep_task<F: Float, C: CubePrimitive>(
    inputs: &SweepInputs<F>, outputs: &mut SweepOutputs<F, C>, flags: &mut [Atomic<u32>],
    #[comptime] config: SweepConfig,
) {
    let group = comptime![config.group];
    let format = get_float_format::<F>();
    let partition_count = inputs.layout.partition_count;
    let task = inputs.first_task + CUBE_POS_Y as usize;
    let partition_index =
        if comptime![config.is_backward] { partition_count - 1 - min(task, partition_count - 1) } else { task };
    let partition = Partition::new(&inputs.layout, CUBE_POS_X as usize, partition_index, group);
    let is_initial = inputs.is_initial != 0;
    let state_offset = partition.system * STATE_LEN;
    let coefficient = outputs.states[state_offset + comptime![if config.is_backward { BETA } else { ALPHA }]];
    let matrix_scale = outputs.states[state_offset + MATRIX_SCALE];
    let is_running = coefficient > F::new(0.0f32);
    if task == partition_count {
        reduce_sums::<F, C>(&partition, &mut outputs.sums, &mut outputs.states, flags, is_running, is_initial, config);
    } else {
        let mut dot = CompensatedSum::<F>::new(F::new(0.0f32));
        let mut squares = F::new(0.0f32);
        let end_slot = partition.begin + inputs.layout.partition_len;
        for slot_index in range_stepped(partition.begin + partition.unit, end_slot, group.unit_count) {
            let slot = inputs.slices.get_slot(slot_index);
            if slot.has_row && is_running {
                let mut columns = Array::<u32>::new(config.load_unroll);
                prefetch_columns(&slot, &inputs.packed.columns, slot.begin, &mut columns, config);
                let index = partition.vector_offset + slot.row;
                let reciprocal =
                    inputs.reciprocals[partition.matrix * inputs.factor_stride * inputs.layout.row_count + slot.row];
                let input_i = inputs.vector[index];
                let old_rhs = outputs.rhs[index];
                let mut a_ii = F::new(0.0f32);
                let mut rhs = F::new(0.0f32);
                if comptime![config.is_backward] {
                    a_ii = inputs.diagonal[partition.matrix * inputs.layout.row_count + slot.row];
                    rhs = select(is_initial, input_i, fma(coefficient, old_rhs, input_i));
                    outputs.rhs[index] = rhs;
                } else {
                    rhs = select(is_initial, old_rhs, fma(-coefficient, outputs.upper_product[index], old_rhs));
                    let correction = fma(coefficient, input_i, outputs.correction[index]);
                    outputs.correction[index] = select(is_initial, F::new(0.0f32), correction);
                }
                if task < inputs.last_level_task {
                    reset_to_pending::<F, C>(&mut outputs.next_solution, index, config.mode);
                }
                let products =
                    multiply_row::<F, C>(inputs, &partition, &slot, &mut columns, &outputs.solution, flags, config);
                let scale =
                    if comptime![config.reads_factor] { compute_row_scale::<F>(reciprocal) } else { F::new(1.0f32) };
                if comptime![config.is_backward] {
                    let p_i = if comptime![config.reads_factor] {
                        fma(-products.factor, scale, rhs) * reciprocal
                    } else {
                        fma(-products.matrix * reciprocal, reciprocal, rhs)
                    };
                    store_value::<F, C>(&mut outputs.solution, index, p_i, config.mode);
                    let upper_product = fma(a_ii, p_i, products.matrix);
                    outputs.upper_product[index] = upper_product;
                    if comptime![format.digits < 32] {
                        dot.add_exactly(p_i * (upper_product + products.matrix));
                    } else {
                        dot.add_uncounted(p_i, upper_product + products.matrix);
                    }
                } else {
                    let r_i = select(is_initial, rhs, fma(-coefficient, products.matrix, rhs));
                    let y_i = fma(-products.factor, scale, r_i) * reciprocal;
                    let stored = if comptime![config.reads_factor] { y_i } else { y_i * reciprocal };
                    store_value::<F, C>(&mut outputs.solution, index, stored, config.mode);
                    outputs.rhs[index] = r_i;
                    dot.add_uncounted(y_i, y_i);
                    squares = fma(r_i * matrix_scale, r_i * matrix_scale, squares);
                }
            }
        }
        if is_running {
            write_partial_sums::<F, C>(&partition, task, &mut outputs.sums, &mut dot, squares, config);
        }
    }
}

#[cube(launch, launch_unchecked)]
pub fn sweep_level<F: Float>(
    inputs: &SweepInputs<F>, outputs: &mut SweepOutputs<F, F>, flags: &mut [Atomic<u32>],
    #[comptime] config: SweepConfig, #[define(F)] _float: ElemType,
) {
    run_sweep_task::<F, F>(inputs, outputs, flags, config);
}

#[cube(launch, launch_unchecked)]
pub fn sweep_sync_free<F: Float, W: Int>(
    inputs: &SweepInputs<F>, outputs: &mut SweepOutputs<F, Atomic<W>>, flags: &mut [Atomic<u32>],
    #[comptime] config: SweepConfig, #[define(F)] _float: ElemType, #[define(W)] _word: ElemType,
) {
    run_sweep_task::<F, Atomic<W>>(inputs, outputs, flags, config);
}
