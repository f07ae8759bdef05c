//! Row-wise IC(0): L_ij = (a_ij − Σ_k L_ik L_jk) / L_jj, over the columns k < j that rows i and j both have.
//!
//! The lanes of a row process its entries in chunks of `lane_count`. Each lane sums over the entries before the chunk
//! independently. The lanes then finish in order, and each broadcasts its result to the later ones.

use cubecl::prelude::*;

use super::{
    NONE,
    csr::{CsrTriangle, find_lower_bound, update_minimum},
    level_schedule::{LOOP_LIMIT_EXCEEDED, LevelLaunchArgs, RowIterator, ScheduleConfig, SyncMode, reconverge_plane},
    long_rows::{Chunk, ChunkSelection, LongRows, MAX_SHORT_ROW_LEN, sum_chunks},
    partition::ReductionGroup,
    row_exchange::{allocate_exchange_buffer, broadcast_in_row},
    sync_free::{load_atomic, load_value, store_value, wait_for_value},
};
use crate::components::{
    compensated_sum::CompensatedSum,
    float_bits::{compute_normaliser, estimate_sqrt, get_float_format, get_magnitude, is_finite_scalar},
    indexing::{Single, get_lane_index, wrap_scalar},
    reduction::reduce_sum_plane,
};

/// The length of each matrix's report. Each field has the initial value [`NONE`].
pub const REPORT_LEN: usize = 4;
/// The first row whose diagonal entry is not positive.
pub const FIRST_BAD_DIAGONAL: usize = 0;
/// The first row whose pivot is not positive.
pub const FIRST_BAD_PIVOT: usize = 1;
/// The first row whose pivot is not finite.
pub const FIRST_OVERFLOW: usize = 2;
/// Decremented once per replaced pivot.
pub const REPLACED_COUNTDOWN: usize = 3;

/// Indices into [`Ic0Inputs::parameters`].
const SHIFT: usize = 0;
const DROP_TOLERANCE_SQUARED: usize = 1;
const RELATIVE_SHIFTS: usize = 2;

/// The maximum length of a row whose dot product with the dense row is summed without compensation.
const MAX_GATHERED_ROW_LEN: usize = 48;

/// The optional code paths of a factorisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ic0Features {
    pub drops_entries: bool,
    /// Whether two coupled rows can have a column in common. If not, L_ij = a_ij / L_jj.
    pub has_overlap: bool,
    /// Whether the current row is also scattered into a dense row, which avoids the branches of a merge on a CPU.
    /// It requires one unit per matrix.
    pub uses_dense_row: bool,
    /// Whether to detect that the device skipped loop iterations, whose number depends on the pattern.
    pub checks_loop_limit: bool,
}

/// The batch of matrices to factor.
#[derive(CubeLaunch, CubeType)]
pub struct Ic0Inputs<F: Float> {
    pub lower: CsrTriangle<F>,
    pub diagonal: Box<[F]>,
    /// The absolute shift, the square of the drop tolerance, and the relative shift α of each matrix.
    pub parameters: Box<[F]>,
}

/// The factors L. `C` is `F`, or an atomic word in a sync-free launch.
#[derive(CubeLaunch, CubeType)]
pub struct Ic0Outputs<F: Float, C: CubePrimitive> {
    /// The strict lower triangle.
    pub factor: Box<[C]>,
    /// 1 / L_ii.
    pub reciprocals: Box<[C]>,
    pub diagonal: Box<[F]>,
    /// Scratch for [`Ic0Features::uses_dense_row`].
    pub dense_row: Box<[F]>,
    pub reports: Box<[Atomic<u32>]>,
}

/// The entries `begin..end` of row i of one matrix.
#[derive(CubeType)]
struct RowSegment<F: Float> {
    /// The offsets of the matrix in a batch of strict triangles, and in a batch of diagonals.
    value_offset: usize,
    vector_offset: usize,
    begin: usize,
    end: usize,
    /// An entry whose square is less than this is dropped.
    drop_threshold: F,
}

#[cube]
fn make_row_segment<F: Float>(
    inputs: &Ic0Inputs<F>, matrix: usize, begin: usize, end: usize, a_ii: F,
) -> RowSegment<F> {
    RowSegment::<F> {
        value_offset: matrix * inputs.lower.entry_count,
        vector_offset: matrix * inputs.lower.row_count,
        begin,
        end,
        drop_threshold: inputs.parameters[DROP_TOLERANCE_SQUARED] * a_ii,
    }
}

#[cube]
fn load_shifted_diagonal<F: Float>(inputs: &Ic0Inputs<F>, matrix: usize, row: usize) -> F {
    let a_ii = inputs.diagonal[matrix * inputs.lower.row_count + row];
    fma(inputs.parameters[RELATIVE_SHIFTS + matrix], a_ii, a_ii) + inputs.parameters[SHIFT]
}

/// `a_ij` − Σ L_ik L_jk, by merging the entries of `row` before `chunk` with the entries `j_begin..j_end` of row j.
#[cube]
fn subtract_dot<F: Float, C: CubePrimitive>(
    a_ij: F, lower: &CsrTriangle<F>, factor: &[C], row: &RowSegment<F>, chunk: usize, j_begin: usize, j_end: usize,
    flags: &mut [Atomic<u32>], #[comptime] mode: SyncMode,
) -> F {
    let mut sum = CompensatedSum::<F>::new(a_ij);
    let mut i_entry = row.begin;
    let mut j_entry = j_begin;
    while i_entry < chunk && j_entry < j_end {
        let i_column = lower.columns[i_entry];
        let j_column = lower.columns[j_entry];
        if i_column == j_column {
            let l_ik = load_value::<F, C>(factor, row.value_offset + i_entry, flags, mode);
            sum.add_product(-l_ik, load_value::<F, C>(factor, row.value_offset + j_entry, flags, mode));
            i_entry += 1;
            j_entry += 1;
        } else if i_column < j_column {
            i_entry = find_lower_bound(&lower.columns, i_entry + 1, chunk, j_column);
        } else {
            j_entry = find_lower_bound(&lower.columns, j_entry + 1, j_end, i_column);
        }
    }
    sum.get_total()
}

#[cube]
fn drop_if_small<F: Float>(l_ij: F, threshold: F, #[comptime] features: Ic0Features) -> F {
    if comptime![features.drops_entries] { select(l_ij * l_ij < threshold, F::new(0.0f32), l_ij) } else { l_ij }
}

/// Stores up to `lane_count` entries of `row`, from entry `chunk`, and subtracts their squares from `pivot`.
#[cube]
fn factor_chunk<F: Float, C: CubePrimitive>(
    lower: &CsrTriangle<F>, outputs: &mut Ic0Outputs<F, C>, row: &RowSegment<F>, chunk: usize,
    pivot: &mut CompensatedSum<F>, flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
    #[comptime] features: Ic0Features,
) {
    let mode = comptime![config.mode];
    let lane = get_lane_index(config.lane_count);
    let mut numerator = F::new(0.0f32);
    let mut scale = F::new(0.0f32);
    // L_jk and its entry index, for the column k of each earlier lane. They stay 0 and `NONE` if row j lacks k.
    let mut l_jk = Array::<F>::new(config.lane_count);
    let mut jk_entries = Array::<u32>::new(config.lane_count);
    #[unroll]
    for earlier in 0..comptime![config.lane_count - 1] {
        l_jk[earlier] = F::new(0.0f32);
        jk_entries[earlier] = NONE;
    }
    if chunk + lane < row.end {
        let j = lower.columns[chunk + lane] as usize;
        let j_begin = lower.row_offsets[j] as usize;
        let j_end = lower.row_offsets[j + 1] as usize;
        let a_ij = lower.values[row.value_offset + chunk + lane];
        let mut j_entry = j_begin;
        #[unroll]
        for earlier in 0..comptime![config.lane_count - 1] {
            if earlier < lane && j_entry < j_end {
                let k = lower.columns[chunk + earlier];
                j_entry = find_lower_bound(&lower.columns, j_entry, j_end, k);
                if lower.columns[min(j_entry, j_end - 1)] == k {
                    jk_entries[earlier] = j_entry as u32;
                    j_entry += 1;
                }
            }
        }
        if comptime![features.uses_dense_row].runtime() && j_end - j_begin <= MAX_GATHERED_ROW_LEN {
            numerator = a_ij;
            for entry in j_begin..j_end {
                let l_ik = outputs.dense_row[row.vector_offset + lower.columns[entry] as usize];
                numerator = fma(-l_ik, load_atomic::<F, C>(&outputs.factor, row.value_offset + entry, mode), numerator);
            }
        } else {
            numerator = subtract_dot::<F, C>(a_ij, lower, &outputs.factor, row, chunk, j_begin, j_end, flags, mode);
        }
        scale = load_value::<F, C>(&outputs.reciprocals, row.vector_offset + j, flags, mode);
    }
    reconverge_plane(config);
    // All loads are issued before the first wait, so that their latencies overlap.
    #[unroll]
    for earlier in 0..comptime![config.lane_count - 1] {
        if jk_entries[earlier] != NONE {
            l_jk[earlier] = load_atomic::<F, C>(&outputs.factor, row.value_offset + jk_entries[earlier] as usize, mode);
        }
    }
    #[unroll]
    for earlier in 0..comptime![config.lane_count - 1] {
        let index = row.value_offset + jk_entries[earlier] as usize;
        l_jk[earlier] = wait_for_value::<F, C>(&outputs.factor, index, l_jk[earlier], flags, mode);
    }
    reconverge_plane(config);

    let mut l_ij = drop_if_small::<F>(numerator * scale, row.drop_threshold, features);
    if comptime![config.lane_count == 1] {
        pivot.add_product(-l_ij, l_ij);
    } else {
        let mut exchange_buffer = allocate_exchange_buffer::<F>(config);
        let mut squares = F::new(0.0f32);
        #[unroll]
        for earlier in 0..config.lane_count {
            let l_ik = broadcast_in_row::<F>(l_ij, earlier, &mut exchange_buffer, config);
            squares = fma(l_ik, l_ik, squares);
            if comptime![earlier + 1 < config.lane_count] {
                numerator = fma(-l_ik, l_jk[earlier], numerator);
                l_ij = drop_if_small::<F>(numerator * scale, row.drop_threshold, features);
            }
        }
        pivot.add_product(squares, F::new(-1.0f32));
    }
    if chunk + lane < row.end {
        store_value::<F, C>(&mut outputs.factor, row.value_offset + chunk + lane, l_ij, mode);
        if comptime![features.uses_dense_row] {
            outputs.dense_row[row.vector_offset + lower.columns[chunk] as usize] = l_ij;
        }
    }
    reconverge_plane(config);
}

/// Stores L_ij = a_ij / L_jj for this lane's entries of a `row` without overlap, and adds their `squares`.
#[cube]
fn scale_entries<F: Float, C: CubePrimitive>(
    inputs: &Ic0Inputs<F>, factor: &mut [C], reciprocals: &[C], row: &RowSegment<F>, squares: &mut CompensatedSum<F>,
    flags: &mut [Atomic<u32>], #[comptime] lane_count: usize, #[comptime] mode: SyncMode,
    #[comptime] features: Ic0Features,
) {
    for entry in range_stepped(row.begin + get_lane_index(lane_count), row.end, lane_count) {
        let a_ij = inputs.lower.values[row.value_offset + entry];
        let j = inputs.lower.columns[entry] as usize;
        let scale = load_value::<F, C>(reciprocals, row.vector_offset + j, flags, mode);
        let l_ij = drop_if_small::<F>(a_ij * scale, row.drop_threshold, features);
        store_value::<F, C>(factor, row.value_offset + entry, l_ij, mode);
        squares.add_product(l_ij, l_ij);
    }
}

/// `scale_entries` for the selected chunks of long rows. Their sums of squares go to `chunk_sums`.
#[cube(launch, launch_unchecked)]
pub fn scale_chunks<F: Float>(
    inputs: &Ic0Inputs<F>, selection: &ChunkSelection, factor: &mut [F], reciprocals: &[F], chunk_sums: &mut [F],
    flags: &mut [Atomic<u32>], #[comptime] group: ReductionGroup, #[comptime] features: Ic0Features,
    #[define(F)] _float: ElemType,
) {
    let mode = comptime![SyncMode::Barrier];
    let lane_count = comptime![group.unit_count];
    let chunk = Chunk::from_position::<F>(&inputs.lower, selection);
    if chunk.is_selected {
        let a_ii = load_shifted_diagonal::<F>(inputs, chunk.matrix, chunk.row);
        let row = make_row_segment::<F>(inputs, chunk.matrix, chunk.begin, chunk.end, a_ii);
        let mut squares = CompensatedSum::<F>::new(F::new(0.0f32));
        scale_entries::<F, F>(inputs, factor, reciprocals, &row, &mut squares, flags, lane_count, mode, features);
        chunk.write_sum::<F>(chunk_sums, &mut squares, F::new(0.0f32), group);
    }
}

/// Returns `pivot` if it is finite and above ε |`a_ii`|. Otherwise it reports `row` and returns a replacement.
#[cube]
fn validate_pivot<F: Float>(pivot: F, a_ii: F, reports: &mut [Atomic<u32>], report_offset: usize, row: u32) -> F {
    let format = get_float_format::<F>();
    let epsilon = F::new(comptime![0.5f32.powi(format.digits as i32 - 1)]);
    let mut valid_pivot = pivot;
    if !(is_finite_scalar::<F>(pivot) && pivot > epsilon * a_ii.abs()) {
        update_minimum(reports, report_offset + FIRST_BAD_PIVOT, row);
        reports[report_offset + REPLACED_COUNTDOWN].fetch_sub(1u32);
        if !is_finite_scalar::<F>(pivot) {
            update_minimum(reports, report_offset + FIRST_OVERFLOW, row);
        }
        valid_pivot = a_ii;
        if a_ii <= F::new(0.0f32) {
            update_minimum(reports, report_offset + FIRST_BAD_DIAGONAL, row);
            valid_pivot = F::new(1.0f32);
        }
    }
    valid_pivot
}

/// 1 / `root`, for `root` = √`pivot`. On a CPU this is on the critical path, so it is computed as `root` / `pivot`,
/// whose division overlaps the square root.
#[cube]
fn compute_reciprocal_root<F: Float>(pivot: F, root: F, a_ii: F, #[comptime] mode: SyncMode) -> F {
    if comptime![mode == SyncMode::Sequential] {
        // A power of two near √a_ii keeps the quotient in range, and does not depend on the pivot.
        let root_estimate = estimate_sqrt::<F, Single>(wrap_scalar::<F>(a_ii.abs()));
        let inverse_scale = compute_normaliser::<F, Single>(get_magnitude::<F, Single>(root_estimate));
        let scale = compute_normaliser::<F, Single>(get_magnitude::<F, Single>(inverse_scale));
        (root * inverse_scale.extract(0usize)) * (scale.extract(0usize) / pivot)
    } else {
        F::new(1.0f32) / root
    }
}

#[cube]
fn factor_rows<F: Float, C: CubePrimitive>(
    inputs: &Ic0Inputs<F>, levels: &LevelLaunchArgs, long_rows: &LongRows<F>, outputs: &mut Ic0Outputs<F, C>,
    flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig, #[comptime] features: Ic0Features,
) {
    let lane_count = comptime![config.lane_count];
    let mut rows = RowIterator::new(levels, config);
    while rows.advance_row(levels, flags, config) {
        let a_ii = load_shifted_diagonal::<F>(inputs, rows.matrix, rows.row);
        let begin = inputs.lower.row_offsets[rows.row] as usize;
        let row_len = select(rows.has_row, inputs.lower.row_offsets[rows.row + 1] as usize - begin, 0usize);
        let row = make_row_segment::<F>(inputs, rows.matrix, begin, begin + row_len, a_ii);
        let diagonal_index = row.vector_offset + rows.row;
        let pivot = if comptime![features.has_overlap] {
            let mut pivot = CompensatedSum::<F>::new(a_ii);
            let max_row_len = if comptime![lane_count > 1] { plane_max(row_len as u32) as usize } else { row_len };
            for step in range_stepped(0usize, max_row_len, lane_count) {
                factor_chunk::<F, C>(&inputs.lower, outputs, &row, begin + step, &mut pivot, flags, config, features);
            }
            pivot.get_total()
        } else {
            let mut squares = CompensatedSum::<F>::new(select(get_lane_index(lane_count) == 0, -a_ii, F::new(0.0f32)));
            if comptime![config.splits_long_rows].runtime() && row_len > MAX_SHORT_ROW_LEN {
                if get_lane_index(lane_count) == 0 {
                    let row_sum = sum_chunks::<F>(&inputs.lower, long_rows, rows.matrix, begin, row_len);
                    squares.add_parts(row_sum.high, row_sum.low);
                }
            } else {
                scale_entries::<F, C>(
                    inputs,
                    &mut outputs.factor,
                    &outputs.reciprocals,
                    &row,
                    &mut squares,
                    flags,
                    lane_count,
                    config.mode,
                    features,
                );
            }
            reconverge_plane(config);
            -reduce_sum_plane::<F>(squares.get_total(), lane_count)
        };
        if rows.has_row && get_lane_index(lane_count) == 0 {
            let valid_pivot =
                validate_pivot::<F>(pivot, a_ii, &mut outputs.reports, rows.matrix * REPORT_LEN, rows.row as u32);
            let root = valid_pivot.sqrt();
            let reciprocal = compute_reciprocal_root::<F>(valid_pivot, root, a_ii, config.mode);
            store_value::<F, C>(&mut outputs.reciprocals, diagonal_index, reciprocal, config.mode);
            outputs.diagonal[diagonal_index] = root;
        }
        if comptime![features.uses_dense_row] {
            outputs.dense_row[diagonal_index] = F::new(0.0f32);
            for entry in row.begin..row.end {
                outputs.dense_row[row.vector_offset + inputs.lower.columns[entry] as usize] = F::new(0.0f32);
            }
        }
    }
    if comptime![features.checks_loop_limit] {
        // A device that has exceeded its loop limit runs each later loop only once.
        let mut iteration_count = 0usize.runtime();
        while iteration_count <= levels.systems_per_matrix {
            iteration_count += 1;
        }
        if iteration_count <= levels.systems_per_matrix {
            flags[LOOP_LIMIT_EXCEEDED].store(1u32);
        }
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn factor_levels<F: Float>(
    inputs: &Ic0Inputs<F>, levels: &LevelLaunchArgs, long_rows: &LongRows<F>, outputs: &mut Ic0Outputs<F, F>,
    flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig, #[comptime] features: Ic0Features,
    #[define(F)] _float: ElemType,
) {
    factor_rows::<F, F>(inputs, levels, long_rows, outputs, flags, config, features);
}

#[cube(launch, launch_unchecked)]
pub fn factor_sync_free<F: Float, W: Int>(
    inputs: &Ic0Inputs<F>, levels: &LevelLaunchArgs, long_rows: &LongRows<F>, outputs: &mut Ic0Outputs<F, Atomic<W>>,
    flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig, #[comptime] features: Ic0Features,
    #[define(F)] _float: ElemType, #[define(W)] _word: ElemType,
) {
    factor_rows::<F, Atomic<W>>(inputs, levels, long_rows, outputs, flags, config, features);
}
