//! Right eigenvectors of a Schur form (LAPACK's xTREVC), with one unit per eigenvalue.
//!
//! A complex matrix is stored as n rows of n pairs, so that a real GEMM can multiply it by Z.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::{
    layout::MatrixView,
    rotation::compute_imaginary_part,
    scaling::{PowerOfTwoScale, compute_working_scale, get_epsilon, get_safe_min},
};
use crate::components::{
    float_bits::{get_magnitude, prevent_reassociation},
    indexing::{Single, get_item_index, wrap_scalar},
    scale::Scale,
};

/// A vector is rescaled once a component exceeds this, so that the next quotient cannot overflow.
const RESCALE_THRESHOLD: f32 = 256.0;

/// The real and the imaginary part.
type Parts = Const<2>;

#[cube]
fn make_complex<F: Float>(real: F, imaginary: F) -> Vector<F, Parts> {
    let mut number = Vector::<F, Parts>::new(real);
    number.insert(1usize, imaginary);
    number
}

#[cube]
fn conjugate<F: Float>(x: Vector<F, Parts>) -> Vector<F, Parts> {
    make_complex::<F>(x.extract(0usize), -x.extract(1usize))
}

#[cube]
fn multiply_complex<F: Float>(x: Vector<F, Parts>, y: Vector<F, Parts>) -> Vector<F, Parts> {
    let rotated = make_complex::<F>(-x.extract(1usize), x.extract(0usize));
    fma(x, Vector::new(y.extract(0usize)), rotated * Vector::new(y.extract(1usize)))
}

/// The larger of the absolute values of the parts.
#[cube]
fn get_max_part<F: Float>(x: Vector<F, Parts>) -> F {
    let parts = x.abs();
    max(parts.extract(0usize), parts.extract(1usize))
}

#[cube]
fn get_squared_modulus<F: Float>(x: Vector<F, Parts>) -> F {
    fma(x.extract(0usize), x.extract(0usize), x.extract(1usize) * x.extract(1usize))
}

/// The power of two that brings `magnitude` near 1, for both parts.
#[cube]
fn compute_rescale_factor<F: Float>(magnitude: F) -> Vector<F, Parts> {
    let scale = PowerOfTwoScale::<F, Single>::from_magnitude(get_magnitude::<F, Single>(wrap_scalar::<F>(magnitude)));
    Vector::<F, Parts>::new(scale.down.extract(0usize))
}

/// 1 / `pivot`, or 1 / `min_pivot` if the pivot is smaller than that.
#[cube]
fn invert_pivot<F: Float>(pivot: Vector<F, Parts>, min_pivot: F) -> Vector<F, Parts> {
    let clamped = select(get_max_part::<F>(pivot) < min_pivot, make_complex::<F>(min_pivot, F::new(0.0f32)), pivot);
    conjugate::<F>(clamped) / Vector::new(get_squared_modulus::<F>(clamped))
}

#[cube]
fn load_complex<F: Float>(x: &[F], index: usize) -> Vector<F, Parts> {
    make_complex::<F>(x[2 * index], x[2 * index + 1])
}

#[cube]
fn store_complex<F: Float>(x: &mut [F], index: usize, value: Vector<F, Parts>) {
    x[2 * index] = value.extract(0usize);
    x[2 * index + 1] = value.extract(1usize);
}

#[cube]
fn load_scaled<F: Float>(t: &[F], index: usize, scale: &Scale<F, Single>) -> F {
    prevent_reassociation::<F, Single>(scale.apply(wrap_scalar::<F>(t[index]))).extract(0usize)
}

/// Whether rows `k` − 1 and `k` exist and form one block. The range check bounds all indices, whatever T contains.
#[cube]
fn is_block_end<F: Float>(t: &[F], view: &MatrixView, k: usize) -> bool {
    k > 0 && k < view.n && t[view.get_index(min(k, view.n - 1), max(k, 1usize) - 1)] != F::new(0.0f32)
}

/// The right-hand side of `row`: minus its product with components `start..end` of this unit's vector.
#[cube]
fn compute_rhs<F: Float>(
    t: &[F], x: &[F], view: &MatrixView, row: usize, start: usize, end: usize, scale: &Scale<F, Single>,
) -> Vector<F, Parts> {
    let mut sum = Vector::<F, Parts>::new(F::new(0.0f32));
    for k in start..end {
        let entry = load_scaled::<F>(t, view.get_index(row, k), scale);
        sum = fma(Vector::new(-entry), load_complex::<F>(x, view.get_index(k, view.unit)), sum);
    }
    sum
}

/// Writes the components in the eigenvalue's diagonal block, `first..end`, and returns the eigenvalue.
#[cube]
fn init_vector<F: Float>(
    t: &[F], x: &mut [F], view: &MatrixView, first: usize, end: usize, scale: &Scale<F, Single>,
) -> Vector<F, Parts> {
    let (zero, one) = (F::new(0.0f32), make_complex::<F>(F::new(1.0f32), F::new(0.0f32)));
    let mut imaginary = F::new(0.0f32);
    if end == first + 1 {
        store_complex::<F>(x, view.get_index(first, view.unit), one);
    } else {
        let b = load_scaled::<F>(t, view.get_index(first, first + 1), scale);
        let c = load_scaled::<F>(t, view.get_index(first + 1, first), scale);
        let positive = compute_imaginary_part::<F, Single>(wrap_scalar::<F>(b), wrap_scalar::<F>(c)).extract(0usize);
        imaginary = select(view.unit == first, positive, -positive);
        let is_b_larger =
            get_max_part::<F>(make_complex::<F>(b, zero)) >= get_max_part::<F>(make_complex::<F>(c, zero));
        let larger = select(is_b_larger, b, c);
        let other = make_complex::<F>(zero, select(larger == zero, zero, imaginary / larger));
        store_complex::<F>(x, view.get_index(first, view.unit), select(is_b_larger, one, other));
        store_complex::<F>(x, view.get_index(first + 1, view.unit), select(is_b_larger, other, one));
    }
    make_complex::<F>(load_scaled::<F>(t, view.get_index(first, first), scale), imaginary)
}

/// Fills `x` with eigenvectors of `t`, by back substitution.
#[cube(launch, launch_unchecked)]
pub fn solve_eigenvectors<F: Float>(
    t: &[F], x: &mut [F], batch_size: usize, n: usize, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (matrix, j) = (get_item_index(mapping) / n, get_item_index(mapping) % n);
    if matrix < batch_size {
        let zero = F::new(0.0f32);
        let view = MatrixView::new_dense(matrix * n * n, n, n, j);
        let mut solved_row = j - usize::cast_from(is_block_end::<F>(t, &view, j));
        let end = j + 1 + usize::cast_from(is_block_end::<F>(t, &view, j + 1));
        let mut max_abs = Vector::<u32, Single>::new(0u32);
        for row in 0..end {
            for column in max(row, 1usize) - 1..end {
                max_abs = max(max_abs, get_magnitude::<F, Single>(wrap_scalar::<F>(t[view.get_index(row, column)])));
            }
        }
        for row in end..n {
            store_complex::<F>(x, view.get_index(row, j), make_complex::<F>(zero, zero));
        }
        let scale = compute_working_scale::<F, Single>(max_abs);
        let value = init_vector::<F>(t, x, &view, solved_row, end, &scale);
        let roundoff = get_epsilon::<F, Single>() * wrap_scalar::<F>(get_max_part::<F>(value));
        let min_pivot = max(roundoff, get_safe_min::<F, Single>()).extract(0usize);

        while solved_row > 0 {
            let row = solved_row - 1;
            let diagonal = make_complex::<F>(load_scaled::<F>(t, view.get_index(row, row), &scale), zero) - value;
            let lower = compute_rhs::<F>(t, &*x, &view, row, solved_row, end, &scale);
            let mut max_new = F::new(0.0f32);
            if is_block_end::<F>(t, &view, row) {
                // Elimination with complete pivoting on [diagonal b; c diagonal].
                let upper = compute_rhs::<F>(t, &*x, &view, row - 1, solved_row, end, &scale);
                let b = make_complex::<F>(load_scaled::<F>(t, view.get_index(row - 1, row), &scale), zero);
                let c = make_complex::<F>(load_scaled::<F>(t, view.get_index(row, row - 1), &scale), zero);
                let (b_abs, c_abs, d_abs) = (get_max_part::<F>(b), get_max_part::<F>(c), get_max_part::<F>(diagonal));
                let (pivots_on_b, pivots_on_c) = (b_abs > d_abs && b_abs >= c_abs, c_abs > d_abs && c_abs > b_abs);
                let pivot = invert_pivot::<F>(select(pivots_on_b, b, select(pivots_on_c, c, diagonal)), min_pivot);
                let off_diagonal = multiply_complex::<F>(select(pivots_on_b || pivots_on_c, diagonal, b), pivot);
                let multiplier = select(pivots_on_b || pivots_on_c, diagonal, c);
                let second_pivot = select(pivots_on_b, c, select(pivots_on_c, b, diagonal))
                    - multiply_complex::<F>(multiplier, off_diagonal);
                let leading = select(pivots_on_c, lower, upper);
                let reduced = select(pivots_on_c, upper, lower)
                    - multiply_complex::<F>(multiply_complex::<F>(multiplier, pivot), leading);
                let second = multiply_complex::<F>(reduced, invert_pivot::<F>(second_pivot, min_pivot));
                let first = multiply_complex::<F>(leading, pivot) - multiply_complex::<F>(off_diagonal, second);
                store_complex::<F>(x, view.get_index(row - 1, j), select(pivots_on_b, second, first));
                store_complex::<F>(x, view.get_index(row, j), select(pivots_on_b, first, second));
                max_new = max(get_max_part::<F>(first), get_max_part::<F>(second));
                solved_row -= 2;
            } else {
                let component = multiply_complex::<F>(lower, invert_pivot::<F>(diagonal, min_pivot));
                store_complex::<F>(x, view.get_index(row, j), component);
                max_new = get_max_part::<F>(component);
                solved_row -= 1;
            }
            if max_new > F::new(RESCALE_THRESHOLD) {
                for k in solved_row..end {
                    let rescaled = load_complex::<F>(&*x, view.get_index(k, j)) * compute_rescale_factor::<F>(max_new);
                    store_complex::<F>(x, view.get_index(k, j), rescaled);
                }
            }
        }
    }
}

/// Scales each column of `vectors` to unit length, with its largest component real and positive.
#[cube(launch, launch_unchecked)]
pub fn normalise_columns<F: Float>(
    vectors: &mut [F], batch_size: usize, n: usize, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (matrix, j) = (get_item_index(mapping) / n, get_item_index(mapping) % n);
    if matrix < batch_size {
        let view = MatrixView::new_dense(matrix * n * n, n, n, j);
        // After balancing, a column can have any scale.
        let mut max_abs = F::new(0.0f32);
        for row in 0..n {
            max_abs = max(max_abs, get_max_part::<F>(load_complex::<F>(&*vectors, view.get_index(row, j))));
        }
        let scale = compute_rescale_factor::<F>(max_abs);
        let mut squares = F::new(0.0f32);
        let mut max_square = F::new(0.0f32);
        let mut max_row = 0usize;
        for row in 0..n {
            let component = load_complex::<F>(&*vectors, view.get_index(row, j)) * scale;
            store_complex::<F>(vectors, view.get_index(row, j), component);
            let square = get_squared_modulus::<F>(component);
            squares += square;
            max_row = select(square > max_square, row, max_row);
            max_square = max(max_square, square);
        }
        let length = Vector::<F, Parts>::new(squares * max_square).sqrt();
        let factor = conjugate::<F>(load_complex::<F>(&*vectors, view.get_index(max_row, j))) / length;
        for row in 0..n {
            let rotated = multiply_complex::<F>(load_complex::<F>(&*vectors, view.get_index(row, j)), factor);
            let real = make_complex::<F>(rotated.extract(0usize), F::new(0.0f32));
            let is_real = row == max_row && squares > F::new(0.0f32);
            store_complex::<F>(vectors, view.get_index(row, j), select(is_real, real, rotated));
        }
    }
}
