//! The shifts of a sweep, and the column that introduces their bulge.
//!
//! A pair of shifts, real or conjugate, is stored as a 2 × 2 block with those eigenvalues.

use cubecl::prelude::*;

use super::{
    block::Block,
    bulge::Triple,
    layout::MatrixView,
    scaling::{PowerOfTwoScale, apply_sign, get_safe_min},
};
use crate::components::{
    float_bits::{get_magnitude, splat_constant},
    indexing::is_any_set,
};

/// The shifts are exceptional after each multiple of this many sweeps without a deflation.
pub const EXCEPTIONAL_PERIOD: u32 = 10;

/// Entry (`corner` + `row_offset`, `corner` + `column_offset`), with a different `corner` in each lane.
#[cube]
fn gather_entry<F: Float, N: Size>(
    h: &[Vector<F, N>], view: &MatrixView, corner: Vector<u32, N>, #[comptime] row_offset: usize,
    #[comptime] column_offset: usize,
) -> Vector<F, N> {
    let mut entries = splat_constant::<F, N>(0.0f32);
    #[unroll]
    for lane in 0..N::value() {
        let k = corner.extract(lane) as usize;
        let vector = h[view.get_index(k + row_offset, k + column_offset)];
        entries.insert(lane, vector.extract(lane));
    }
    entries
}

/// The shifts for the active block from `top` to `bottom`: the complex pair of its trailing 2 × 2 block, or twice the
/// real eigenvalue that is nearer the last entry.
///
/// Exceptional shifts lie near one end of the active block instead, to break a symmetry that stalls convergence.
#[cube]
pub fn compute_shifts<F: Float, N: Size>(
    h: &[Vector<F, N>], view: &MatrixView, top: Vector<u32, N>, bottom: Vector<u32, N>, stall_count: Vector<u32, N>,
) -> Block<F, N> {
    let zero = splat_constant::<F, N>(0.0f32);
    let tail = bottom - Vector::new(2u32);
    let b = gather_entry::<F, N>(h, view, tail, 1usize, 2usize);
    let c = gather_entry::<F, N>(h, view, tail, 2usize, 1usize);
    let d = gather_entry::<F, N>(h, view, tail, 2usize, 2usize);
    let half_gap = (gather_entry::<F, N>(h, view, tail, 1usize, 1usize) - d) * splat_constant::<F, N>(0.5f32);
    let discriminant = fma(half_gap, half_gap, b * c);
    let root = discriminant.abs().sqrt();
    let is_complex = discriminant.less_than(&zero);
    let denominator = apply_sign::<F, N>(max(half_gap.abs() + root, get_safe_min::<F, N>()), half_gap);
    let mut real = d + select_many(is_complex, half_gap, -(b * c) / denominator);
    let mut imaginary = select_many(is_complex, root, zero);

    let count = stall_count + Vector::new(1u32);
    let is_exceptional = (count % Vector::new(EXCEPTIONAL_PERIOD)).equal(&Vector::new(0u32));
    if is_any_set::<N>(is_exceptional) {
        let at_bottom = (count % Vector::new(comptime![2 * EXCEPTIONAL_PERIOD])).equal(&Vector::new(0u32));
        let end = select_many(at_bottom, tail, top);
        let radius = gather_entry::<F, N>(h, view, end, 1usize, 0usize).abs()
            + gather_entry::<F, N>(h, view, end, 2usize, 1usize).abs();
        let centre = select_many(at_bottom, d, gather_entry::<F, N>(h, view, top, 0usize, 0usize));
        real = select_many(is_exceptional, fma(radius, splat_constant::<F, N>(0.75f32), centre), real);
        imaginary = select_many(is_exceptional, radius * splat_constant::<F, N>(0.66f32), imaginary);
    }
    Block::<F, N> { a: real, b: imaginary, c: -imaginary, d: real }
}

/// A multiple of the first column of (H − σ₁)(H − σ₂), for the block that starts at `top`.
#[cube]
pub fn compute_first_column<F: Float, N: Size>(
    h: &[Vector<F, N>], view: &MatrixView, top: Vector<u32, N>, shifts: &Block<F, N>,
) -> Triple<F, N> {
    let corner = gather_entry::<F, N>(h, view, top, 0usize, 0usize);
    let subdiagonal = gather_entry::<F, N>(h, view, top, 1usize, 0usize);
    let (gap_a, gap_d) = (corner - shifts.a, corner - shifts.d);
    let magnitude = get_magnitude::<F, N>(gap_a.abs() + shifts.c.abs() + subdiagonal.abs());
    let scale = PowerOfTwoScale::<F, N>::from_magnitude(magnitude);
    let scaled_subdiagonal = subdiagonal * scale.down;
    let shifted = fma(gap_a * scale.down, gap_d, -(shifts.c * scale.down) * shifts.b);
    Triple::<F, N> {
        a: fma(scaled_subdiagonal, gather_entry::<F, N>(h, view, top, 0usize, 1usize), shifted),
        b: scaled_subdiagonal * (gap_a + (gather_entry::<F, N>(h, view, top, 1usize, 1usize) - shifts.d)),
        c: scaled_subdiagonal * gather_entry::<F, N>(h, view, top, 2usize, 1usize),
    }
}
