//! Swapping two adjacent diagonal blocks, by the direct method of Bai and Demmel (LAPACK's xLAEXC).
//!
//! For [A C; 0 B], the solution of the Sylvester equation A X − X B = C gives the invariant subspace [−X; I] of B,
//! which rotations move to the leading columns. Vectors have one lane.
//!
//! Every size is a compile-time constant, so that the small matrices stay in registers.

use cubecl::prelude::*;

use super::{
    rotation::{Rotation, StandardBlock},
    scaling::{PowerOfTwoScale, get_epsilon, get_safe_min},
};
use crate::components::float_bits::{get_magnitude, splat_constant};

/// The pitch of every small matrix here, which is the maximum order of two adjacent blocks.
pub const PITCH: usize = 4;

/// A swap is rejected if it would discard an entry above this multiple of ε, relative to the largest entry.
const TOLERANCE: f32 = 20.0;

#[cube]
fn get_scalar_magnitude<F: Float, N: Size>(x: Vector<F, N>) -> u32 {
    get_magnitude::<F, N>(x).extract(0usize)
}

#[cube]
fn swap_entries_if<F: Float, N: Size>(condition: bool, entries: &mut [Vector<F, N>], first: usize, second: usize) {
    let saved = entries[first];
    entries[first] = select(condition, entries[second], saved);
    entries[second] = select(condition, saved, entries[second]);
}

/// Solves `system` x = `rhs` by Gaussian elimination with complete pivoting, and overwrites `rhs` with x. A pivot
/// smaller than `min_pivot` is replaced by it.
#[cube]
fn solve_with_pivoting<F: Float, N: Size>(
    system: &mut [Vector<F, N>], rhs: &mut [Vector<F, N>], min_pivot: Vector<F, N>, #[comptime] count: usize,
) {
    let mut pivots = Array::<usize>::new(PITCH);
    #[unroll]
    for k in 0..count {
        let mut pivot = 0usize;
        let mut max_entry = 0u32;
        #[unroll]
        for row in k..count {
            #[unroll]
            for column in k..count {
                let magnitude = get_scalar_magnitude::<F, N>(system[row * PITCH + column]);
                pivot = select(magnitude > max_entry, row * PITCH + column, pivot);
                max_entry = max(max_entry, magnitude);
            }
        }
        pivots[k] = pivot;
        #[unroll]
        for other in comptime![k + 1]..count {
            #[unroll]
            for line in 0..count {
                swap_entries_if::<F, N>(pivot / PITCH == other, system, k * PITCH + line, other * PITCH + line);
            }
            #[unroll]
            for line in 0..count {
                swap_entries_if::<F, N>(pivot % PITCH == other, system, line * PITCH + k, line * PITCH + other);
            }
            swap_entries_if::<F, N>(pivot / PITCH == other, rhs, k, other);
        }
        let diagonal = select_many(system[k * PITCH + k].abs().less_than(&min_pivot), min_pivot, system[k * PITCH + k]);
        system[k * PITCH + k] = diagonal;
        #[unroll]
        for row in comptime![k + 1]..count {
            let factor = -system[row * PITCH + k] / diagonal;
            #[unroll]
            for column in comptime![k + 1]..count {
                system[row * PITCH + column] = fma(factor, system[k * PITCH + column], system[row * PITCH + column]);
            }
            rhs[row] = fma(factor, rhs[k], rhs[row]);
        }
    }
    #[unroll]
    for step in 0..count {
        let k = comptime![count - 1 - step];
        let mut remainder = rhs[k];
        #[unroll]
        for column in comptime![k + 1]..count {
            remainder = fma(-system[k * PITCH + column], rhs[column], remainder);
        }
        rhs[k] = remainder / system[k * PITCH + k];
    }
    #[unroll]
    for step in 0..count {
        let k = comptime![count - 1 - step];
        #[unroll]
        for other in comptime![k + 1]..count {
            swap_entries_if::<F, N>(pivots[k] % PITCH == other, rhs, k, other);
        }
    }
}

/// Fills the first `lower` columns of `subspace` with [−X; I].
#[cube]
fn compute_invariant_subspace<F: Float, N: Size>(
    pair: &[Vector<F, N>], subspace: &mut [Vector<F, N>], #[comptime] upper: usize, #[comptime] lower: usize,
) {
    let zero = splat_constant::<F, N>(0.0f32);
    let count = comptime![upper * lower];
    let mut system = Array::<Vector<F, N>>::new(comptime![PITCH * PITCH]);
    let mut rhs = Array::<Vector<F, N>>::new(PITCH);
    let mut max_entry = splat_constant::<F, N>(0.0f32);
    #[unroll]
    for equation in 0..count {
        let (i, j) = (equation / lower, equation % lower);
        rhs[equation] = -pair[i * PITCH + upper + j];
        #[unroll]
        for unknown in 0..count {
            let (row, column) = (unknown / lower, unknown % lower);
            let upper_term = select(column == j, pair[i * PITCH + row], zero);
            let lower_term = select(row == i, pair[(upper + column) * PITCH + upper + j], zero);
            system[equation * PITCH + unknown] = upper_term - lower_term;
            max_entry = max(max_entry, max(upper_term.abs(), lower_term.abs()));
        }
    }
    let min_pivot = max(max_entry * get_epsilon::<F, N>(), get_safe_min::<F, N>());
    solve_with_pivoting::<F, N>(system.as_mut_slice(), rhs.as_mut_slice(), min_pivot, count);
    #[unroll]
    for column in 0..lower {
        #[unroll]
        for row in 0..upper {
            subspace[row * PITCH + column] = rhs[row * lower + column];
        }
        #[unroll]
        for row in 0..lower {
            subspace[(upper + row) * PITCH + column] = select(row == column, splat_constant::<F, N>(1.0f32), zero);
        }
    }
}

/// Rotates rows and columns `k` and `k` + 1 of `pair`, and those columns of `q`.
#[cube]
fn rotate_pair<F: Float, N: Size>(
    pair: &mut [Vector<F, N>], q: &mut [Vector<F, N>], #[comptime] order: usize, k: usize, rotation: &Rotation<F, N>,
) {
    #[unroll]
    for column in 0..order {
        rotation.apply(pair, k * PITCH + column, PITCH);
    }
    #[unroll]
    for row in 0..order {
        rotation.apply(pair, row * PITCH + k, 1usize);
        rotation.apply(q, row * PITCH + k, 1usize);
    }
}

/// Swaps the blocks of `upper` and `lower` rows in `pair`, which becomes Qᵀ `pair` Q with Q in `q`. Returns whether the
/// residual is within the tolerance.
#[cube]
pub fn swap_blocks<F: Float, N: Size>(
    pair: &mut [Vector<F, N>], q: &mut [Vector<F, N>], #[comptime] upper: usize, #[comptime] lower: usize,
) -> bool {
    let zero = splat_constant::<F, N>(0.0f32);
    let order = comptime![upper + lower];
    let (first, last) = (pair[0], pair[(order - 1) * (PITCH + 1)]);
    let mut max_abs = Vector::<u32, N>::new(0u32);
    #[unroll]
    for index in 0..comptime![PITCH * PITCH] {
        max_abs = max(max_abs, get_magnitude::<F, N>(pair[index]));
        q[index] = select(index % (PITCH + 1) == 0, splat_constant::<F, N>(1.0f32), zero);
    }
    let scale = PowerOfTwoScale::<F, N>::from_magnitude(max_abs);
    #[unroll]
    for index in 0..comptime![order * PITCH] {
        pair[index] *= scale.down;
    }

    let mut subspace = Array::<Vector<F, N>>::new(comptime![PITCH * PITCH]);
    compute_invariant_subspace::<F, N>(&*pair, subspace.as_mut_slice(), upper, lower);
    #[unroll]
    for column in 0..lower {
        #[unroll]
        for step in 0..upper {
            let k = upper + column - 1 - step;
            let rotation =
                Rotation::<F, N>::from_vector(subspace[k * PITCH + column], subspace[(k + 1) * PITCH + column]);
            #[unroll]
            for other in column..lower {
                rotation.apply(subspace.as_mut_slice(), k * PITCH + other, PITCH);
            }
            rotate_pair::<F, N>(pair, q, order, k, &rotation);
        }
    }
    let mut residual = 0u32;
    #[unroll]
    for row in lower..order {
        #[unroll]
        for column in 0..lower {
            residual = max(residual, get_scalar_magnitude::<F, N>(pair[row * PITCH + column]));
            pair[row * PITCH + column] = zero;
        }
    }

    #[unroll]
    for k in 0..comptime![order - 1] {
        if comptime![(k == 0 && lower == 2) || (k == lower && upper == 2)] {
            let standard = StandardBlock::<F, N>::from_block(&*pair, k * (PITCH + 1), PITCH);
            rotate_pair::<F, N>(pair, q, order, k, &standard.rotation);
            standard.block.write(pair, k * (PITCH + 1), PITCH);
        }
    }
    #[unroll]
    for index in 0..comptime![order * PITCH] {
        pair[index] *= scale.up;
    }
    // A real eigenvalue moves without rounding.
    if comptime![lower == 1] {
        pair[0] = last;
    }
    if comptime![upper == 1] {
        pair[(order - 1) * (PITCH + 1)] = first;
    }
    residual <= get_scalar_magnitude::<F, N>(get_epsilon::<F, N>() * splat_constant::<F, N>(TOLERANCE))
}
