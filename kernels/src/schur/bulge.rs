//! One step of a sweep: the 3 × 3 reflector that moves the bulge down a row.

use cubecl::prelude::*;

use super::{
    layout::*,
    scaling::{PowerOfTwoScale, apply_sign},
};
use crate::components::float_bits::{compute_reciprocal, get_float_format, get_magnitude, splat_constant};

/// Three consecutive entries of a row or column.
#[derive(CubeType)]
pub struct Triple<F: Float, N: Size> {
    pub a: Vector<F, N>,
    pub b: Vector<F, N>,
    pub c: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Triple<F, N> {
    pub fn read(entries: &[Vector<F, N>], start: usize, stride: usize) -> Triple<F, N> {
        Triple::<F, N> { a: entries[start], b: entries[start + stride], c: entries[start + 2 * stride] }
    }

    pub fn write(&self, entries: &mut [Vector<F, N>], start: usize, stride: usize) {
        entries[start] = self.a;
        entries[start + stride] = self.b;
        entries[start + 2 * stride] = self.c;
    }
}

/// I − τ v vᵀ with v = (1, `second`, `third`).
#[derive(CubeType)]
pub struct Reflector<F: Float, N: Size> {
    pub second: Vector<F, N>,
    pub third: Vector<F, N>,
    pub tau: Vector<F, N>,
    /// The subdiagonal entry after the step.
    pub beta: Vector<F, N>,
}

#[cube]
impl<F: Float, N: Size> Reflector<F, N> {
    /// The reflector that maps `x` to the first axis (LAPACK's xLARFG). It is the identity if `x` is on that axis.
    fn from_column(x: &Triple<F, N>, is_first_step: Vector<bool, N>) -> Reflector<F, N> {
        let format = get_float_format::<F>();
        let (zero, one) = (splat_constant::<F, N>(0.0f32), splat_constant::<F, N>(1.0f32));
        let tail = max(get_magnitude::<F, N>(x.b), get_magnitude::<F, N>(x.c));
        let has_tail = tail.greater_equal(&Vector::new(comptime![1u32 << format.fraction]));
        let scale = PowerOfTwoScale::<F, N>::from_moderate_magnitude(max(tail, get_magnitude::<F, N>(x.a)));
        let (a, b, c) = (x.a * scale.down, x.b * scale.down, x.c * scale.down);
        let norm = max(fma(a, a, fma(b, b, c * c)), one).sqrt();
        let (signed_norm, v_head) = (apply_sign::<F, N>(norm, a), a.abs() + norm);
        let inverse = compute_reciprocal::<F, N>(norm * v_head);
        let second = select_many(has_tail, b * signed_norm, zero) * inverse;
        let third = select_many(has_tail, c * signed_norm, zero) * inverse;
        // One Newton step towards τ = 2 / vᵀv keeps the reflector orthogonal despite the rounding of v.
        let tau_estimate = select_many(has_tail, v_head * v_head, zero) * inverse;
        let half = tau_estimate * splat_constant::<F, N>(0.5f32);
        let error = fma(-half, fma(second, second, third * third), one - half);
        let beta = select_many(is_first_step, zero, select_many(has_tail, -signed_norm * scale.up, x.a));
        Reflector::<F, N> { second, third, tau: fma(tau_estimate, error, tau_estimate), beta }
    }

    /// The reflector for `bulge`, or for `first_column` where `is_first_step`. Outside the active block there is no
    /// bulge, so it is the identity.
    pub fn from_bulge(
        bulge: &Triple<F, N>, is_first_step: Vector<bool, N>, first_column: &Triple<F, N>,
    ) -> Reflector<F, N> {
        let column = Triple::<F, N> {
            a: select_many(is_first_step, first_column.a, bulge.a),
            b: select_many(is_first_step, first_column.b, bulge.b),
            c: select_many(is_first_step, first_column.c, bulge.c),
        };
        Reflector::<F, N>::from_column(&column, is_first_step)
    }

    pub fn apply(&self, x: &Triple<F, N>) -> Triple<F, N> {
        let weight = -self.tau * fma(self.third, x.c, fma(self.second, x.b, x.a));
        Triple::<F, N> { a: x.a + weight, b: fma(weight, self.second, x.b), c: fma(weight, self.third, x.c) }
    }

    /// Reflects `line_count` triples. They start `line_stride` apart, and their entries are `stride` apart.
    pub fn apply_to_lines(
        &self, entries: &mut [Vector<F, N>], start: usize, stride: usize, line_stride: usize, line_count: usize,
        unit: usize, #[comptime] group: SchurGroupLayout,
    ) {
        if comptime![group.memory == MemorySpace::Shared] {
            if unit < line_count {
                self.apply_in_place(entries, start + unit * line_stride, stride);
            }
        } else {
            for line in range_stepped(unit, line_count, group.unit_count) {
                self.apply_in_place(entries, start + line * line_stride, stride);
            }
        }
    }

    fn apply_in_place(&self, entries: &mut [Vector<F, N>], start: usize, stride: usize) {
        let reflected = self.apply(&Triple::<F, N>::read(&*entries, start, stride));
        reflected.write(entries, start, stride);
    }
}

/// The first half of step `k`: computes its reflector, and applies it from the left to columns `k..end`.
#[cube]
pub fn reflect_rows<F: Float, N: Size>(
    h: &mut [Vector<F, N>], view: &MatrixView, k: usize, end: usize, is_first_step: Vector<bool, N>,
    first_column: &Triple<F, N>, #[comptime] group: SchurGroupLayout,
) -> Reflector<F, N> {
    let corner = view.get_index(k, k);
    let reflector =
        Reflector::<F, N>::from_bulge(&Triple::<F, N>::read(&*h, corner - 1, view.pitch), is_first_step, first_column);
    reflector.apply_to_lines(h, corner, view.pitch, 1usize, end - k, view.unit, group);
    reflector
}

/// The second half of step `k`, after a barrier: applies the reflector from the right to rows `begin..end`.
#[cube]
pub fn reflect_columns<F: Float, N: Size>(
    h: &mut [Vector<F, N>], view: &MatrixView, k: usize, begin: usize, end: usize, reflector: &Reflector<F, N>,
    #[comptime] group: SchurGroupLayout,
) {
    let row_count = min(k + 4, end) - begin;
    reflector.apply_to_lines(h, view.get_index(begin, k), 1usize, view.pitch, row_count, view.unit, group);
    if view.unit == 0 {
        let zero = splat_constant::<F, N>(0.0f32);
        let cleared = Triple::<F, N> { a: reflector.beta, b: zero, c: zero };
        cleared.write(h, view.get_index(k, k) - 1, view.pitch);
    }
}
