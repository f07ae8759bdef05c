//! Balancing: the similarity D⁻¹ A D, where D is diagonal and its entries are powers of two.
//!
//! The iteration equates the largest entries of each row and its column. It works on fixed-point logarithms and
//! rounds D only at the end, because rounded steps stall on banded and companion matrices, where a small imbalance
//! at each index accumulates along the chain. Momentum reduces the passes for a chain from order n² to order n.

use cubecl::prelude::*;

use super::layout::*;
use crate::components::{
    float_bits::{get_float_format, get_magnitude, is_finite, make_power_of_two},
    scale::Scale,
};

/// Logarithms are to base 2, with this many fraction bits.
const FRACTION_BITS: u32 = 8;
const OCTAVE: u32 = 1 << FRACTION_BITS;

/// Added to the logarithms of D, which keeps them unsigned.
const LOG_OFFSET: u32 = 1 << 22;

/// A matrix is balanced if some row and its column differ by this much, and then until none differs by `TOLERANCE`.
const START_THRESHOLD: u32 = 2 * OCTAVE;
const TOLERANCE: u32 = OCTAVE / 16;

/// The numbers of indices at each end of the matrix whose eigenvalues a permutation has isolated.
#[derive(CubeType)]
pub struct IsolatedCounts<N: Size> {
    pub leading: Vector<u32, N>,
    pub trailing: Vector<u32, N>,
}

/// 1 where `index` of `n` is isolated, and 0 elsewhere.
#[cube]
fn flag_isolated<N: Size>(index: usize, isolated: &IsolatedCounts<N>, n: usize) -> Vector<u32, N> {
    let is_leading = splat_index::<N>(index).less_than(&isolated.leading);
    to_flags::<N>(is_leading.or(splat_index::<N>(n - index).less_equal(&isolated.trailing)))
}

/// log |`entry`| + `shift`, or 0 if the entry is zero or subnormal.
#[cube]
fn get_shifted_log<F: Float, N: Size>(entry: Vector<F, N>, shift: Vector<u32, N>) -> Vector<u32, N> {
    let format = get_float_format::<F>();
    let log = get_magnitude::<F, N>(entry) >> Vector::new(comptime![format.fraction - FRACTION_BITS]);
    select_many(log.less_than(&Vector::new(OCTAVE)), Vector::new(0u32), log + shift)
}

/// The logarithms of the largest entries of a row and its column in D⁻¹ A D, plus one common offset.
#[derive(CubeType)]
struct LineNorms<N: Size> {
    row: Vector<u32, N>,
    column: Vector<u32, N>,
}

/// The norms of row and column `index`, where `workspace[logs..]` is log D. They are equal if either line is zero.
#[cube]
fn compute_line_norms<F: Float, N: Size>(
    h: &[Vector<F, N>], workspace: &[Vector<u32, N>], logs: usize, index: usize, isolated: &IsolatedCounts<N>,
    view: &MatrixView, #[comptime] group: SchurGroupLayout,
) -> LineNorms<N> {
    let zero = Vector::<u32, N>::new(0u32);
    let double_offset = Vector::<u32, N>::new(comptime![2 * LOG_OFFSET]);
    let index_flag = flag_isolated::<N>(index, isolated, view.n);
    let mut row = Vector::<u32, N>::new(0u32);
    let mut column = Vector::<u32, N>::new(0u32);
    for other in 0..view.n {
        let mut row_log = get_shifted_log::<F, N>(h[view.get_index(index, other)], workspace[logs + other]);
        let mut column_log =
            get_shifted_log::<F, N>(h[view.get_index(other, index)], double_offset - workspace[logs + other]);
        if comptime![group.computes_form] {
            // Entries that couple the unreduced block to an isolated index do not affect its eigenvalues.
            let is_coupling = flag_isolated::<N>(other, isolated, view.n).greater_than(&index_flag);
            row_log = select_many(is_coupling, zero, row_log);
            column_log = select_many(is_coupling, zero, column_log);
        }
        row = max(row, row_log);
        column = max(column, column_log);
    }
    let is_zero = min(row, column).equal(&zero);
    LineNorms::<N> {
        row: select_many(is_zero, zero, row + double_offset),
        column: select_many(is_zero, zero, column + workspace[logs + index] + workspace[logs + index]),
    }
}

/// Iterates on log D in `workspace[logs..]`, with each index's last step in `workspace[steps..]`. Returns whether it
/// changed for any matrix in lockstep. A step is its length times 2, plus 1 if it is upward.
#[cube]
fn compute_scale_logs<F: Float, N: Size>(
    h: &[Vector<F, N>], workspace: &mut [Vector<u32, N>], logs: usize, steps: usize, isolated: &IsolatedCounts<N>,
    view: &MatrixView, #[comptime] group: SchurGroupLayout,
) -> bool {
    let format = get_float_format::<F>();
    let zero = Vector::<u32, N>::new(0u32);
    let low_bit = Vector::<u32, N>::new(1u32);
    // Within this range, the rows of D Z keep their precision and their sums cannot overflow.
    let log_range = comptime![if group.computes_form { 3 * format.bias / 4 * OCTAVE } else { LOG_OFFSET / 2 }];
    let min_log = Vector::<u32, N>::new(comptime![LOG_OFFSET - log_range]);
    let max_log = Vector::<u32, N>::new(comptime![LOG_OFFSET + log_range]);
    for index in range_stepped(view.unit, view.n, group.unit_count) {
        workspace[logs + index] = Vector::new(LOG_OFFSET);
        workspace[steps + index] = zero;
    }
    sync_group(group);
    let mut threshold = Vector::<u32, N>::new(START_THRESHOLD);
    let mut pass_count = 0usize;
    while pass_count < group.max_balancing_passes {
        let mut max_gap = Vector::<u32, N>::new(0u32);
        for index in range_stepped(view.unit, view.n, group.unit_count) {
            let norms = compute_line_norms::<F, N>(h, &*workspace, logs, index, isolated, view, group);
            let is_upward = norms.row.greater_than(&norms.column);
            let is_at_limit = workspace[logs + index].equal(&select_many(is_upward, max_log, min_log));
            let gap = select_many(is_at_limit, zero, max(norms.row, norms.column) - min(norms.row, norms.column));
            // All indices update simultaneously, so each takes half its step. A reversal resets the momentum.
            let previous = workspace[steps + index];
            let is_monotonic = (previous & low_bit).equal(&to_flags::<N>(is_upward)).vec_and(gap.not_equal(&zero));
            let momentum = ((previous >> low_bit) * Vector::new(7u32)) >> Vector::new(3u32);
            let length = select_many(is_monotonic, momentum, zero) + (gap >> Vector::new(2u32));
            workspace[steps + index] = (length << low_bit) | to_flags::<N>(is_upward);
            max_gap = max(max_gap, gap);
        }
        sync_group(group);
        // An inactive matrix keeps its gap and threshold, so its result does not depend on the others in lockstep.
        let is_active = reduce_max_matrix::<N>(max_gap, group).greater_equal(&threshold);
        if reduce_max_lockstep::<N>(to_flags::<N>(is_active), group) == 0 {
            break;
        }
        threshold = select_many(is_active, Vector::new(TOLERANCE), threshold);
        for index in range_stepped(view.unit, view.n, group.unit_count) {
            let (log, step) = (workspace[logs + index], workspace[steps + index]);
            let length = select_many(is_active, step >> low_bit, zero);
            let (raised, lowered) = (min(log + length, max_log), max(log, min_log + length) - length);
            workspace[logs + index] = select_many((step & low_bit).equal(&low_bit), raised, lowered);
        }
        sync_group(group);
        pass_count += 1;
    }
    pass_count > 0
}

/// The integer nearest to a fixed-point `log`.
#[cube]
fn round_log<N: Size>(log: Vector<u32, N>) -> Vector<u32, N> {
    (log + Vector::new(comptime![OCTAVE / 2])) >> Vector::new(FRACTION_BITS)
}

/// `entry` times the entry of D for its column, divided by that for its row.
#[cube]
fn scale_entry<F: Float, N: Size>(
    entry: Vector<F, N>, row_log: Vector<u32, N>, column_log: Vector<u32, N>,
) -> Vector<F, N> {
    let format = get_float_format::<F>();
    let row_exponent = round_log::<N>(row_log);
    let raised = round_log::<N>(column_log) + Vector::new(comptime![2 * format.bias]);
    let biased_twice = max(raised, row_exponent + Vector::new(2u32)) - row_exponent;
    Scale::<F, N>::from_exponent(min(biased_twice, Vector::new(comptime![4 * format.bias]))).apply(entry)
}

/// Replaces A by D⁻¹ A D, unless an entry would overflow.
///
/// If Z is computed, it is multiplied by D. The later transformations act on its columns, so it ends as a
/// non-orthogonal basis with A Z = Z T. From `offset` on, `workspace` has two lists of n integers.
#[cube]
pub fn balance_matrix<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], workspace: &mut [Vector<u32, N>], offset: usize,
    isolated: &IsolatedCounts<N>, view: &MatrixView, #[comptime] group: SchurGroupLayout,
) {
    let format = get_float_format::<F>();
    let n = view.n;
    if compute_scale_logs::<F, N>(&*h, workspace, offset, offset + n, isolated, view, group) {
        let mut max_magnitude = Vector::<u32, N>::new(0u32);
        for column in range_stepped(view.unit, n, group.unit_count) {
            for row in 0..n {
                let entry = h[view.get_index(row, column)];
                let scaled = scale_entry::<F, N>(entry, workspace[offset + row], workspace[offset + column]);
                max_magnitude = max(max_magnitude, get_magnitude::<F, N>(scaled));
            }
        }
        let fits = is_finite::<F, N>(reduce_max_matrix::<N>(max_magnitude, group));
        for column in range_stepped(view.unit, n, group.unit_count) {
            for row in 0..n {
                let entry = h[view.get_index(row, column)];
                let scaled = scale_entry::<F, N>(entry, workspace[offset + row], workspace[offset + column]);
                h[view.get_index(row, column)] = select_many(fits, scaled, entry);
            }
        }
        if comptime![group.computes_form] {
            let bias = Vector::<u32, N>::new(format.bias);
            for column in 0..n {
                let biased =
                    round_log::<N>(workspace[offset + column]) + bias - Vector::new(comptime![LOG_OFFSET / OCTAVE]);
                let factor = make_power_of_two::<F, N>(select_many(fits, biased, bias));
                for row in range_stepped(view.unit, n, group.unit_count) {
                    z[view.get_z_index(row, column, group)] *= factor;
                }
            }
        }
        sync_group(group);
    }
}
