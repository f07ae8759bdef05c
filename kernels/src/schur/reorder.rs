//! Moving selected eigenvalues to the leading rows of a Schur form (LAPACK's xTRSEN). Vectors have one lane.
//!
//! A caller can overwrite T, so the block orders that are read from it are bounded by n, whatever its entries.

use cubecl::prelude::*;

use super::{
    finish::get_imaginary_part,
    layout::*,
    scaling::is_nonzero,
    swap::{PITCH, swap_blocks},
};
use crate::components::{
    float_bits::{is_finite, splat_constant},
    indexing::get_lane_index,
    status,
};

/// Multiplies the `order` entries from `start` by `q`.
#[cube]
fn transform_line<F: Float, N: Size>(
    entries: &mut [Vector<F, N>], start: usize, stride: usize, order: usize, q: &[Vector<F, N>],
) {
    let mut old = Array::<Vector<F, N>>::new(PITCH);
    #[unroll]
    for index in 0..PITCH {
        old[index] = entries[start + min(order - 1, index) * stride];
    }
    #[unroll]
    for column in 0..PITCH {
        let mut sum = splat_constant::<F, N>(0.0f32);
        #[unroll]
        for row in 0..PITCH {
            sum = fma(old[row], q[row * PITCH + column], sum);
        }
        if order > column {
            entries[start + column * stride] = sum;
        }
    }
}

/// Whether rows `k` and `k` + 1 exist and form one block.
#[cube]
fn is_2x2_block<F: Float, N: Size>(t: &[Vector<F, N>], view: &MatrixView, k: usize) -> bool {
    k + 1 < view.n && is_nonzero::<F, N>(t[view.get_index(min(k + 1, view.n - 1), k)]).extract(0usize)
}

/// Swaps the block of `upper` rows at `corner` with the next `lower` rows, unless that would be inaccurate. Returns
/// whether it did.
#[cube]
fn try_swap<F: Float, N: Size>(
    t: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, corner: usize, upper: usize, lower: usize,
    #[comptime] group: SchurGroupLayout,
) -> bool {
    let order = upper + lower;
    let mut pair = Array::<Vector<F, N>>::new(comptime![PITCH * PITCH]);
    let mut q = Array::<Vector<F, N>>::new(comptime![PITCH * PITCH]);
    #[unroll]
    for index in 0..comptime![PITCH * PITCH] {
        let (row, column) = (index / PITCH, index % PITCH);
        let entry = t[view.get_index(corner + min(order - 1, row), corner + min(order - 1, column))];
        pair[index] = select(order > row && order > column, entry, splat_constant::<F, N>(0.0f32));
    }
    let mut is_accurate = false;
    #[unroll]
    for case in 0..4usize {
        let (above, below) = (comptime![1 + case / 2], comptime![1 + case % 2]);
        if upper == above && lower == below {
            is_accurate = swap_blocks::<F, N>(pair.as_mut_slice(), q.as_mut_slice(), above, below);
        }
    }
    sync_group(group);
    if is_accurate {
        if view.unit == 0 {
            #[unroll]
            for index in 0..comptime![PITCH * PITCH] {
                if order > comptime![(index / PITCH).max(index % PITCH)] {
                    t[view.get_index(corner + index / PITCH, corner + index % PITCH)] = pair[index];
                }
            }
        }
        for line in range_stepped(view.unit, view.n, group.unit_count) {
            if line < corner || line >= corner + order {
                let start = view.get_index(min(line, corner), max(line, corner));
                transform_line::<F, N>(t, start, select(line < corner, 1usize, view.pitch), order, q.as_slice());
            }
            transform_line::<F, N>(z, view.get_index(line, corner), 1usize, order, q.as_slice());
        }
    }
    is_accurate
}

/// Performs up to `max_swaps` swaps that move the rows flagged in `selected` before the others, and permutes the flags
/// with them. A matrix that needs more is reported as not converged.
#[cube(launch, launch_unchecked)]
pub fn reorder_blocks<F: Float, N: Size>(
    t: &mut [Vector<F, N>], z: &mut [Vector<F, N>], eigenvalues: &mut [Vector<F, N>], selected: &mut [u32],
    reports: &mut [u32], batch: &BatchLayout, max_swaps: u32, #[comptime] group: SchurGroupLayout,
    #[define(F)] _float: ElemType,
) {
    let n = batch.n;
    let mut matrix = CUBE_POS;
    if comptime![group.memory == MemorySpace::Private] {
        matrix = ABSOLUTE_POS;
    }
    if matrix < batch.batch_size {
        let view = MatrixView::new_dense(matrix * batch.view_stride, batch.pitch, n, get_lane_index(group.unit_count));
        let offset = matrix * n;
        let mut report = status::OK.runtime();
        let mut swap_count = 0u32;
        let mut k = 1usize.runtime();
        while k < n && report == status::OK {
            if selected[offset + k] <= selected[offset + k - 1] {
                k += 1;
            } else if swap_count == max_swaps {
                report = status::NOT_CONVERGED;
            } else {
                let upper = 1 + usize::cast_from(k > 1 && is_2x2_block::<F, N>(&*t, &view, max(k, 2usize) - 2));
                let lower = 1 + usize::cast_from(is_2x2_block::<F, N>(&*t, &view, k));
                let corner = k - upper;
                if try_swap::<F, N>(t, z, &view, corner, upper, lower, group) {
                    for row in range_stepped(view.unit, upper + lower, group.unit_count) {
                        selected[offset + corner + row] = u32::cast_from(row < lower);
                    }
                    swap_count += 1;
                    k = max(corner, 1usize);
                } else {
                    report = status::INSEPARABLE;
                }
                sync_group(group);
            }
        }
        if swap_count > 0 {
            for row in range_stepped(view.unit, n, group.unit_count) {
                eigenvalues[2 * (offset + row)] = t[view.get_index(row, row)];
                eigenvalues[2 * (offset + row) + 1] = get_imaginary_part::<F, N>(&*t, &view, row);
            }
        }
        let fits = is_finite::<F, N>(find_max_abs::<F, N>(&*t, &view, group)).extract(0usize);
        if view.unit == 0 {
            reports[matrix] = select(fits, report, status::OVERFLOW);
        }
    }
}
