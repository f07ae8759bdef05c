//! A sweep over a matrix in shared memory, with one barrier per step. Vectors have one lane.
//!
//! Every unit has the 3 × 3 block of H around the bulge in registers, so the next reflector never waits for a load. It
//! also has the leading entries of one line outside that block: its column until the bulge reaches it, and then its
//! row. The bulge is never stored.

use cubecl::prelude::*;

use super::{
    bulge::{Reflector, Triple},
    layout::*,
    sweep::Sweep,
    z_row::ZRow,
};
use crate::components::{float_bits::splat_constant, indexing::assume_in_bounds};

/// The index of entry (`line`, `k`) or (`k`, `line`), whichever is in the upper triangle.
#[cube]
fn get_upper_index(view: &MatrixView, line: usize, k: usize) -> usize {
    view.get_index(min(line, k), max(line, k))
}

/// Accesses only the entries of a Hessenberg matrix and its border.
#[cube]
pub fn sweep_in_registers<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, sweep: &Sweep<F, N>,
    first_column: &Triple<F, N>, #[comptime] group: SchurGroupLayout,
) {
    let zero = splat_constant::<F, N>(0.0f32);
    let (n, first, last) = (view.n, sweep.first, sweep.last);
    let line = min(view.unit, n);
    // Rows k to k + 2 of columns k − 1 to k + 1, in column-major order.
    let mut corner = Array::<Vector<F, N>>::new(9usize);
    #[unroll]
    for index in 0..9usize {
        corner[index] = zero;
        if comptime![index % 3 <= index / 3] {
            corner[index] = h[view.get_index(first + index % 3, first + index / 3) - 1];
        }
    }
    let mut front_index = get_upper_index(view, line, first);
    let mut second_index = get_upper_index(view, line, first + 1);
    let mut third_index = get_upper_index(view, line, first + 2);
    let mut front = h[front_index];
    let mut second = h[second_index];
    let mut z_row = ZRow::<F, N>::from_column(&*z, view, first, group);
    sync_group(group);

    for k in first..last {
        let top = assume_in_bounds(view.get_index(k, k + 2));
        let next = top + view.get_row_stride(k);
        let diagonal = next + view.get_row_stride(k + 1);
        let incoming = Triple::<F, N> { a: h[top], b: h[next], c: h[diagonal] };
        let subdiagonal = h[min(diagonal + view.get_row_stride(k + 2), view.get_index(n, n))];
        let third = h[third_index];

        let is_first_step = sweep.top.equal(&splat_index::<N>(k));
        let bulge = Triple::<F, N>::read(corner.as_slice(), 0usize, 1usize);
        let reflector = Reflector::<F, N>::from_bulge(&bulge, is_first_step, first_column);
        let left = reflector.apply(&Triple::<F, N>::read(corner.as_slice(), 3usize, 1usize));
        let middle = reflector.apply(&Triple::<F, N>::read(corner.as_slice(), 6usize, 1usize));
        let right = reflector.apply(&incoming);
        let first_row = reflector.apply(&Triple::<F, N> { a: left.b, b: middle.b, c: right.b });
        let second_row = reflector.apply(&Triple::<F, N> { a: left.c, b: middle.c, c: right.c });
        let third_row = reflector.apply(&Triple::<F, N> { a: zero, b: zero, c: subdiagonal });
        first_row.write(corner.as_mut_slice(), 0usize, 3usize);
        second_row.write(corner.as_mut_slice(), 1usize, 3usize);
        third_row.write(corner.as_mut_slice(), 2usize, 3usize);

        // Row k exits the block, and unit k continues with it.
        let is_exit_row = line == k;
        let reflected = reflector.apply(&Triple::<F, N> {
            a: select(is_exit_row, left.a, front),
            b: select(is_exit_row, middle.a, second),
            c: select(is_exit_row, right.a, third),
        });
        front = reflected.b;
        second = reflected.c;
        if line <= k || (line > k + 2 && line < n) {
            h[front_index] = reflected.a;
        }
        if is_exit_row {
            h[top - 3] = reflector.beta;
        }
        if line == k + 3 && line < n {
            h[next + 1] = front;
            h[diagonal + 1] = second;
        }
        front_index = second_index;
        second_index = third_index;
        third_index += select(line > k + 2, view.get_row_stride(k + 2), 1usize);
        z_row.apply_step(z, view, k, &reflector, group);
        sync_group(group);
    }

    if line == last {
        h[view.get_index(last, last) - 1] = corner[0];
        front = corner[3];
        second = corner[6];
    }
    if line != last + 1 && line < n {
        h[front_index] = front;
        h[second_index] = second;
    }
    z_row.store_tail(z, view, last, group);
    sync_group(group);
}
