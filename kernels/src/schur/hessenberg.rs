//! Reduction to Hessenberg form by Householder reflectors.
//!
//! Column k is not updated until the end, and each unit recomputes reflector k from it while it reflects a line (a row
//! or column). Generating the reflectors therefore needs no barrier or launch.

use cubecl::prelude::*;

use super::{
    layout::*,
    scaling::{apply_sign, get_safe_min},
};
use crate::components::{float_bits::splat_constant, indexing::assume_in_bounds, reduction::reduce_sum_plane};

/// Entries that are loaded together, so that their latencies overlap.
const LOAD_UNROLL: usize = 4;

/// Entry `index` of Z, or else of H.
#[cube]
fn load_entry<F: Float, N: Size>(
    h: &[Vector<F, N>], z: &[Vector<F, N>], index: usize, #[comptime] is_z: bool,
) -> Vector<F, N> {
    if comptime![is_z] { z[index] } else { h[index] }
}

#[cube]
fn store_entry<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], index: usize, value: Vector<F, N>, #[comptime] is_z: bool,
) {
    if comptime![is_z] {
        z[index] = value;
    } else {
        h[index] = value;
    }
}

/// Whether a column needs a reflector. `squares` is the sum of squares of its tail, the entries below the subdiagonal.
#[cube]
fn has_tail<F: Float, N: Size>(squares: Vector<F, N>) -> Vector<bool, N> {
    squares.greater_than(&(get_safe_min::<F, N>() * get_safe_min::<F, N>()))
}

#[cube]
fn compute_signed_norm<F: Float, N: Size>(first: Vector<F, N>, squares: Vector<F, N>) -> Vector<F, N> {
    apply_sign::<F, N>(fma(first, first, squares).sqrt(), first)
}

/// Applies reflector `k` to the `len` = n − k − 1 entries of H or Z from `start`, with `lane_count` consecutive units.
/// `len` is 0 for units that only take part in the plane's shuffles.
#[cube]
pub fn reflect_line<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, k: usize, start: usize, stride: usize,
    len: usize, lane: usize, #[comptime] lane_count: usize, #[comptime] is_z: bool,
) {
    let source = view.get_index(k + 1, k);
    let (first, leading) = (h[source], load_entry::<F, N>(&*h, &*z, start, is_z));
    let mut squares = splat_constant::<F, N>(0.0f32);
    let mut product = splat_constant::<F, N>(0.0f32);
    let mut index = 1 + lane;
    while index + comptime![(LOAD_UNROLL - 1) * lane_count] < len {
        let mut partial_squares = splat_constant::<F, N>(0.0f32);
        let mut partial_dot = splat_constant::<F, N>(0.0f32);
        let (v_start, line_start) =
            (assume_in_bounds(source + index * view.pitch), assume_in_bounds(start + index * stride));
        #[unroll]
        for step in 0..LOAD_UNROLL {
            let x = h[v_start + step * lane_count * view.pitch];
            partial_squares = fma(x, x, partial_squares);
            let entry = load_entry::<F, N>(&*h, &*z, line_start + step * lane_count * stride, is_z);
            partial_dot = fma(x, entry, partial_dot);
        }
        squares += partial_squares;
        product += partial_dot;
        index += comptime![LOAD_UNROLL * lane_count];
    }
    let unrolled_end = index;
    for i in range_stepped(unrolled_end, len, lane_count) {
        let x = h[source + i * view.pitch];
        squares = fma(x, x, squares);
        product = fma(x, load_entry::<F, N>(&*h, &*z, start + i * stride, is_z), product);
    }
    if comptime![lane_count > 1] {
        squares = Vector::new(reduce_sum_plane::<F>(squares.extract(0usize), lane_count));
        product = Vector::new(reduce_sum_plane::<F>(product.extract(0usize), lane_count));
    }

    let v_head = first + compute_signed_norm::<F, N>(first, squares);
    let norm_squared = max(fma(v_head, v_head, squares), get_safe_min::<F, N>() * get_safe_min::<F, N>());
    let weight = splat_constant::<F, N>(-2.0f32) * fma(v_head, leading, product) / norm_squared;
    let weight = select_many(has_tail::<F, N>(squares), weight, splat_constant::<F, N>(0.0f32));
    if lane == 0 && len > 0 {
        let reflected = fma(weight, v_head, leading);
        store_entry::<F, N>(h, z, start, reflected, is_z);
    }
    let mut values = Array::<Vector<F, N>>::new(LOAD_UNROLL);
    for chunk in range_stepped(1 + lane, unrolled_end, comptime![LOAD_UNROLL * lane_count]) {
        let (v_start, line_start) =
            (assume_in_bounds(source + chunk * view.pitch), assume_in_bounds(start + chunk * stride));
        #[unroll]
        for step in 0..LOAD_UNROLL {
            let old = load_entry::<F, N>(&*h, &*z, line_start + step * lane_count * stride, is_z);
            values[step] = fma(weight, h[v_start + step * lane_count * view.pitch], old);
        }
        #[unroll]
        for step in 0..LOAD_UNROLL {
            let reflected = values[step];
            store_entry::<F, N>(h, z, line_start + step * lane_count * stride, reflected, is_z);
        }
    }
    for i in range_stepped(unrolled_end, len, lane_count) {
        let reflected = fma(weight, h[source + i * view.pitch], load_entry::<F, N>(&*h, &*z, start + i * stride, is_z));
        store_entry::<F, N>(h, z, start + i * stride, reflected, is_z);
    }
}

/// Applies every reflector. In global memory a few units process each row of H, to coalesce the loads.
#[cube]
pub fn apply_all_reflectors<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, #[comptime] group: SchurGroupLayout,
) {
    let lane_count = comptime![if group.memory == MemorySpace::Global { group.plane_size.min(8) } else { 1usize }];
    for k in 0..max(view.n, 2usize) - 2 {
        let len = view.n - k - 1;
        // The reversed order assigns these columns to idle units first.
        for column in range_stepped(k + group.unit_count - view.unit, view.n, group.unit_count) {
            let start = view.get_index(k + 1, column);
            reflect_line::<F, N>(h, z, view, k, start, view.pitch, len, 0usize, 1usize, false);
        }
        if comptime![group.computes_form] {
            for row in range_stepped(view.unit, view.n, group.unit_count) {
                let start = view.get_z_index(row, k + 1, group);
                reflect_line::<F, N>(h, z, view, k, start, view.get_z_stride(group), len, 0usize, 1usize, true);
            }
        }
        sync_group(group);
        for first in range_stepped(0usize, view.n, comptime![group.unit_count / lane_count]) {
            let row = min(first + view.unit / lane_count, view.n);
            let (start, row_len) = (view.get_index(row, k + 1), select(row < view.n, len, 0usize));
            reflect_line::<F, N>(h, z, view, k, start, 1usize, row_len, view.unit % lane_count, lane_count, false);
        }
        sync_group(group);
    }
}

/// Applies each column's reflector to the column itself, which zeroes its tail.
#[cube]
pub fn clear_tails<F: Float, N: Size>(h: &mut [Vector<F, N>], view: &MatrixView, #[comptime] group: SchurGroupLayout) {
    for k in range_stepped(view.unit, max(view.n, 2usize) - 2, group.unit_count) {
        let mut squares = splat_constant::<F, N>(0.0f32);
        for row in k + 2..view.n {
            let x = h[view.get_index(row, k)];
            squares = fma(x, x, squares);
        }
        for row in k + 2..view.n {
            h[view.get_index(row, k)] = splat_constant::<F, N>(0.0f32);
        }
        let index = view.get_index(k + 1, k);
        let first = h[index];
        h[index] = select_many(has_tail::<F, N>(squares), -compute_signed_norm::<F, N>(first, squares), first);
    }
    sync_group(group);
}
