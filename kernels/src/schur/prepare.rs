//! Loading, permuting and scaling a matrix.
//!
//! From `offset` on, `workspace` has two lists of n integers for the matrix.

use cubecl::prelude::*;

use super::{
    balance::{IsolatedCounts, balance_matrix},
    layout::*,
    scaling::{compute_working_scale, is_nonzero},
};
use crate::components::{
    float_bits::{is_finite, splat_constant},
    indexing::{gather_lanes, is_any_set},
};

/// One word counts the non-zero entries of a row in its lower half, and those of a column in its upper half.
const COLUMN_INCREMENT: u32 = 1 << 16;

/// Loads and scales `matrix`, and initialises Z. Returns the magnitude that set the scale. If it is not finite, H is 0.
#[cube]
pub fn prepare_matrix<F: Float, N: Size>(
    input: &[F], matrix: Vector<u32, N>, h: &mut [Vector<F, N>], z: &mut [Vector<F, N>],
    workspace: &mut [Vector<u32, N>], offset: usize, view: &MatrixView, #[comptime] group: SchurGroupLayout,
) -> Vector<u32, N> {
    let n = view.n;
    let zero = splat_constant::<F, N>(0.0f32);

    for index in range_stepped(view.origin - PADDING + view.unit, view.get_index(n + 1, 0usize), group.unit_count) {
        h[index] = zero;
    }
    sync_group(group);
    let start = matrix * splat_index::<N>(n * n);
    for row in 0..n {
        for column in range_stepped(view.unit, n, group.unit_count) {
            h[view.get_index(row, column)] = gather_lanes::<F, N>(input, start + splat_index::<N>(row * n + column));
        }
    }
    sync_group(group);
    let mut max_abs = find_max_abs::<F, N>(&*h, view, group);
    let is_valid = is_finite::<F, N>(max_abs);

    if comptime![group.computes_form] {
        for column in 0..n + 1 {
            for row in range_stepped(view.unit, n, group.unit_count) {
                z[view.get_z_index(row, column, group)] = select(row == column, splat_constant::<F, N>(1.0f32), zero);
            }
        }
    }
    let mut leading_count = Vector::<u32, N>::new(0u32);
    let mut trailing_count = Vector::<u32, N>::new(0u32);
    if isolate_eigenvalues::<F, N>(&*h, workspace, offset, view, group) {
        for index in 0..n {
            leading_count += to_flags::<N>(workspace[offset + index].less_than(&splat_index::<N>(n + 1)));
            trailing_count += to_flags::<N>(workspace[offset + index].greater_than(&splat_index::<N>(n + 1)));
        }
        permute_matrix::<F, N>(input, start, h, z, workspace, offset, leading_count, trailing_count, view, group);
    }
    sync_group(group);
    if comptime![group.max_balancing_passes > 0] {
        let isolated = IsolatedCounts::<N> { leading: leading_count, trailing: trailing_count };
        balance_matrix::<F, N>(h, z, workspace, offset, &isolated, view, group);
        max_abs = select_many(is_valid, find_max_abs::<F, N>(&*h, view, group), max_abs);
    }

    let scale = compute_working_scale::<F, N>(max_abs);
    for row in 0..n {
        for column in range_stepped(view.unit, n, group.unit_count) {
            let index = view.get_index(row, column);
            h[index] = select_many(is_valid, scale.apply(h[index]), zero);
        }
    }
    sync_group(group);
    max_abs
}

/// Assigns each index a sort key, in the first list, that makes the matrix block triangular, as in LAPACK's xGEBAL.
/// Returns whether any key differs from n + 1.
///
/// In each round, an index with no off-diagonal entry in its row moves to the end of the remaining submatrix, and one
/// with none in its column to the start. Their diagonal entries are exact eigenvalues.
#[cube]
fn isolate_eigenvalues<F: Float, N: Size>(
    h: &[Vector<F, N>], workspace: &mut [Vector<u32, N>], offset: usize, view: &MatrixView,
    #[comptime] group: SchurGroupLayout,
) -> bool {
    let n = view.n;
    let counts = offset + n;
    let increment = Vector::<u32, N>::new(COLUMN_INCREMENT);
    let zero_count = Vector::<u32, N>::new(0u32);
    let unisolated = splat_index::<N>(n + 1);
    let mut lower_count = Vector::<u32, N>::new(0u32);
    for index in range_stepped(view.unit, n, group.unit_count) {
        let mut in_row = Vector::<u32, N>::new(0u32);
        let mut in_column = Vector::<u32, N>::new(0u32);
        for other in 0..n {
            if other == index {
                lower_count += in_row;
            } else {
                in_row += to_flags::<N>(is_nonzero::<F, N>(h[view.get_index(index, other)]));
                in_column += to_flags::<N>(is_nonzero::<F, N>(h[view.get_index(other, index)]));
            }
        }
        workspace[offset + index] = unisolated;
        workspace[counts + index] = in_row + in_column * increment;
    }
    // A triangular matrix keeps its order.
    let may_permute = reduce_max_matrix::<N>(lower_count, group).not_equal(&zero_count);

    let mut round = 0usize;
    loop {
        round += 1;
        let (leading_key, trailing_key) = (splat_index::<N>(round), splat_index::<N>(2 * n + 2 - round));
        let mut isolated_count = Vector::<u32, N>::new(0u32);
        for index in range_stepped(view.unit, n, group.unit_count) {
            let mut key = select_many(workspace[counts + index].less_than(&increment), leading_key, unisolated);
            key = select_many((workspace[counts + index] % increment).equal(&zero_count), trailing_key, key);
            let is_isolated =
                may_permute.vec_and(workspace[offset + index].equal(&unisolated)).vec_and(key.not_equal(&unisolated));
            workspace[offset + index] = select_many(is_isolated, key, workspace[offset + index]);
            isolated_count += to_flags::<N>(is_isolated);
        }
        sync_group(group);
        if reduce_max_lockstep::<N>(reduce_max_matrix::<N>(isolated_count, group), group) == 0 {
            break;
        }
        for other in 0..n {
            let is_removed =
                workspace[offset + other].equal(&leading_key).or(workspace[offset + other].equal(&trailing_key));
            if is_any_set::<N>(is_removed) {
                for index in range_stepped(view.unit, n, group.unit_count) {
                    let (in_row, in_column) = (h[view.get_index(index, other)], h[view.get_index(other, index)]);
                    if index != other {
                        workspace[counts + index] -= to_flags::<N>(is_removed.vec_and(is_nonzero::<F, N>(in_row)));
                        workspace[counts + index] -=
                            to_flags::<N>(is_removed.vec_and(is_nonzero::<F, N>(in_column))) * increment;
                    }
                }
            }
        }
        sync_group(group);
    }
    round > 1
}

/// Reloads the matrix in the order of its keys, and initialises Z to that permutation. `leading` and `trailing` count
/// the isolated indices at each end.
#[cube]
fn permute_matrix<F: Float, N: Size>(
    input: &[F], start: Vector<u32, N>, h: &mut [Vector<F, N>], z: &mut [Vector<F, N>],
    workspace: &mut [Vector<u32, N>], offset: usize, leading: Vector<u32, N>, trailing: Vector<u32, N>,
    view: &MatrixView, #[comptime] group: SchurGroupLayout,
) {
    let n = view.n;
    // The permutation overwrites the keys once they have been ranked.
    let (ranks, order) = (offset + n, offset);
    let zero = splat_constant::<F, N>(0.0f32);
    for index in range_stepped(view.unit, n, group.unit_count) {
        let mut rank = Vector::<u32, N>::new(0u32);
        for other in 0..n {
            let limit = workspace[offset + index] + Vector::new(u32::cast_from(other < index));
            rank += to_flags::<N>(workspace[offset + other].less_than(&limit));
        }
        workspace[ranks + index] = rank;
    }
    sync_group(group);
    for rank in range_stepped(view.unit, n, group.unit_count) {
        let mut source = Vector::<u32, N>::new(0u32);
        for index in 0..n {
            source =
                select_many(workspace[ranks + index].equal(&splat_index::<N>(rank)), splat_index::<N>(index), source);
        }
        workspace[order + rank] = source;
    }
    sync_group(group);
    for row in 0..n {
        for column in range_stepped(view.unit, n, group.unit_count) {
            let source = start + workspace[order + row] * splat_index::<N>(n) + workspace[order + column];
            let mut entry = gather_lanes::<F, N>(input, source);
            if comptime![group.computes_form] {
                let is_source = workspace[order + row].equal(&splat_index::<N>(column));
                z[view.get_z_index(column, row, group)] = select_many(is_source, splat_constant::<F, N>(1.0f32), zero);
            } else if row != column {
                // These entries do not affect the eigenvalues, and would distort the balancing.
                let is_outside = splat_index::<N>(row).less_than(&leading);
                entry = select_many(is_outside.or(splat_index::<N>(n - column).less_equal(&trailing)), zero, entry);
            }
            h[view.get_index(row, column)] = entry;
        }
    }
}
