//! One row of a small covariance's inverse square root, by tridiagonalisation and quadrature.
//!
//! Householder reflectors that fix the first channel give C = Q T Qᵀ with T tridiagonal, so the first row of C^-½ is Q
//! T^-½ e₁. A quadrature rule approximates T^-½ by a sum of (T + s I)⁻¹, each a tridiagonal solve. Reflectors are
//! accurate only relative to the norm, so f32 input is processed in f64.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::local_zca::NeighbourhoodShape;
use crate::components::{
    float_bits::is_finite_scalar,
    indexing::{get_item_index, get_lane_index},
};

/// Terms of the quadrature rule, which is valid for eigenvalues from `MIN_TRACE_FRACTION` of the trace to the trace.
pub const SHIFT_COUNT: usize = 16;
pub const MIN_TRACE_FRACTION: f32 = 1e-6;

/// Indices in `parameters`, which starts with each term's shift and weight for a trace of 1.
pub const EPSILON: usize = 2 * SHIFT_COUNT;
pub const NOISE_FLOOR: usize = EPSILON + 1;
pub const RELATIVE_FLOOR: usize = EPSILON + 2;

/// One extra solve tests that no eigenvalue is too small.
const SOLVE_COUNT: usize = SHIFT_COUNT + 1;

/// The auxiliary columns, which follow the matrix in each row of the workspace.
const SUBDIAGONAL: usize = 0;
const BETA: usize = 1;
const VECTORS: usize = 2;
const TERMS: usize = 4;

/// The group of units that share a neighbourhood (a cube, or one core), and its workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TridiagonalLayout {
    pub unit_count: usize,
    /// The maximum neighbourhood size. It is even, so that the pitch is odd.
    pub max_order: usize,
}

impl TridiagonalLayout {
    fn get_pitch(self) -> usize {
        self.max_order + TERMS + SOLVE_COUNT
    }

    pub fn get_workspace_len(self) -> usize {
        self.max_order * self.get_pitch()
    }
}

#[cube]
fn get_index(row: usize, column: usize, #[comptime] layout: TridiagonalLayout) -> usize {
    row * comptime![layout.get_pitch()] + column
}

#[cube]
fn get_aux_index(row: usize, column: usize, #[comptime] layout: TridiagonalLayout) -> usize {
    get_index(row, layout.max_order + column, layout)
}

#[cube]
fn sync_group(#[comptime] layout: TridiagonalLayout) {
    if comptime![layout.unit_count > 1] {
        sync_cube();
    }
}

/// `members` has `k` channel indices per channel, starting with that channel, of which `sizes` are in use.
#[derive(CubeLaunch, CubeType)]
pub struct NeighbourhoodInput {
    pub covariances: Box<[f32]>,
    pub members: Box<[u32]>,
    pub sizes: Box<[u32]>,
    pub parameters: Box<[f64]>,
    pub shape: NeighbourhoodShape,
}

/// Writes each row of `matrices`, and whether it is valid, which requires a finite and symmetric neighbourhood with
/// signal in every direction.
#[cube(launch, launch_unchecked)]
pub fn compute_centre_rows_gpu(
    input: &NeighbourhoodInput, matrices: &mut [f32], is_valid: &mut [u32], #[comptime] layout: TridiagonalLayout,
) {
    let mut work = Shared::<[f64]>::new_slice(comptime![layout.get_workspace_len()]);
    if CUBE_POS < input.shape.neighbourhood_count {
        compute_centre_row(input, matrices, is_valid, &mut work, CUBE_POS, layout);
    }
}

/// The same, with each core's workspace in `scratch`, because the JIT compiles a local array of that size slowly.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn compute_centre_rows_cpu(
    input: &NeighbourhoodInput, matrices: &mut [f32], is_valid: &mut [u32], scratch: &mut [f64],
    #[comptime] layout: TridiagonalLayout, #[comptime] mapping: WorkMapping,
) {
    let offset = UNIT_POS as usize * comptime![layout.get_workspace_len()];
    let work = &mut scratch[offset..offset + comptime![layout.get_workspace_len()]];
    if get_item_index(mapping) < input.shape.neighbourhood_count {
        compute_centre_row(input, matrices, is_valid, work, get_item_index(mapping), layout);
    }
}

#[cube]
fn compute_centre_row(
    input: &NeighbourhoodInput, matrices: &mut [f32], is_valid: &mut [u32], work: &mut [f64], output_row: usize,
    #[comptime] layout: TridiagonalLayout,
) {
    let (channel_count, k) = (input.shape.channel_count, input.shape.k);
    let lane = get_lane_index(layout.unit_count);
    let centre = output_row % channel_count;
    let offset = (output_row - centre) * channel_count;
    // A smaller neighbourhood is padded with uncorrelated channels.
    let size = input.sizes[centre] as usize;
    for index in range_stepped(lane, k * k, layout.unit_count) {
        let (row, column) = (index / k, index % k);
        let (i, j) = (input.members[centre * k + row] as usize, input.members[centre * k + column] as usize);
        let entry = read_checked_entry(&input.covariances, offset, i, j, channel_count);
        let off_diagonal = select(max(row, column) < size, entry, f64::new(0.0f32));
        work[get_index(row, column, layout)] = select(row == column, entry + input.parameters[EPSILON], off_diagonal);
    }
    sync_group(layout);
    let mut trace = f64::new(0.0f32);
    let mut max_diagonal = f64::new(0.0f32);
    for i in 0..k {
        trace += work[get_index(i, i, layout)];
        max_diagonal = max(max_diagonal, work[get_index(i, i, layout)]);
    }
    reduce_to_tridiagonal(work, k, trace, layout);

    let absolute_floor = input.parameters[NOISE_FLOOR] + input.parameters[EPSILON];
    let floor = fma(input.parameters[RELATIVE_FLOOR], max_diagonal, absolute_floor);
    for term in range_stepped(lane, SOLVE_COUNT, layout.unit_count) {
        let min_eigenvalue = max(floor, f64::new(MIN_TRACE_FRACTION) * trace);
        let shift = select(term < SHIFT_COUNT, input.parameters[2 * term] * trace, -min_eigenvalue);
        let weight = input.parameters[2 * term + 1] * trace.abs().sqrt();
        let is_definite = solve_shifted(work, k, term, shift, weight, layout);
        if term == SHIFT_COUNT {
            is_valid[output_row] = u32::cast_from(is_definite);
        }
    }
    sync_group(layout);
    back_transform_sum(work, k, layout);
    for i in range_stepped(lane, size, layout.unit_count) {
        let channel = input.members[centre * k + i] as usize;
        matrices[output_row * channel_count + channel] = f32::cast_from(work[get_aux_index(i, VECTORS, layout)]);
    }
}

/// The mean of aᵢⱼ and aⱼᵢ. If they are asymmetric or not finite, a value that makes the matrix indefinite.
#[cube]
fn read_checked_entry(covariances: &[f32], offset: usize, i: usize, j: usize, n: usize) -> f64 {
    let (a_ij, a_ji) = (covariances[offset + i * n + j], covariances[offset + j * n + i]);
    let skew = (f64::cast_from(a_ij) - f64::cast_from(a_ji)) / f64::new(comptime![4.0 * f32::EPSILON]);
    let (a_ii, a_jj) = (covariances[offset + i * n + i], covariances[offset + j * n + j]);
    let is_symmetric = skew * skew <= f64::cast_from(a_ii) * f64::cast_from(a_jj);
    let is_valid = is_finite_scalar::<f32>(a_ij) && is_finite_scalar::<f32>(a_ji) && is_symmetric;
    select(is_valid, (f64::cast_from(a_ij) + f64::cast_from(a_ji)) * f64::new(0.5f32), f64::new(comptime![f32::MIN]))
}

/// Computes T's diagonal in place. Each reflector I − β v vᵀ is stored as v below the diagonal and β in column `BETA`.
#[cube]
fn reduce_to_tridiagonal(work: &mut [f64], k: usize, trace: f64, #[comptime] layout: TridiagonalLayout) {
    let lane = get_lane_index(layout.unit_count);
    let row_unit_count = comptime![layout.unit_count.min(32)];
    for first in 1..k {
        let j = first - 1;
        for i in range_stepped(first + lane, k, layout.unit_count) {
            let mut squares = f64::new(0.0f32);
            let mut product = f64::new(0.0f32);
            for c in first..k {
                let x = work[get_index(j, c, layout)];
                squares = fma(x, x, squares);
                product = fma(x, work[get_index(c, i, layout)], product);
            }
            let leading = work[get_index(j, first, layout)];
            let subdiagonal = select(leading > f64::new(0.0f32), -squares.sqrt(), squares.sqrt());
            let mut beta = f64::new(0.0f32);
            if squares > f64::new(1e-36f32) * trace * trace {
                beta = f64::new(1.0f32) / (squares - subdiagonal * leading);
            }
            work[get_index(i, j, layout)] = select(i == first, leading - subdiagonal, work[get_index(j, i, layout)]);
            work[get_aux_index(i, VECTORS, layout)] =
                beta * (product - subdiagonal * work[get_index(first, i, layout)]);
            if i == first {
                work[get_aux_index(j, SUBDIAGONAL, layout)] = subdiagonal;
                work[get_aux_index(j, BETA, layout)] = beta;
            }
        }
        sync_group(layout);
        apply_reflector(work, k, j, VECTORS, VECTORS + 1, 0.5f32, layout);
        for row in range_stepped(first + lane / row_unit_count, k, comptime![layout.unit_count / row_unit_count]) {
            let (v, w) = (work[get_index(row, j, layout)], work[get_aux_index(row, VECTORS + 1, layout)]);
            for i in range_stepped(first + lane % row_unit_count, k, row_unit_count) {
                work[get_index(row, i, layout)] -=
                    fma(v, work[get_aux_index(i, VECTORS + 1, layout)], w * work[get_index(i, j, layout)]);
            }
        }
        sync_group(layout);
    }
}

/// Sets auxiliary column `target` to (I − `fraction` β v vᵀ) times column `source`, in the rows of reflector `j`.
#[cube]
fn apply_reflector(
    work: &mut [f64], k: usize, j: usize, source: usize, target: usize, #[comptime] fraction: f32,
    #[comptime] layout: TridiagonalLayout,
) {
    let lane = get_lane_index(layout.unit_count);
    if j + 1 + lane < k {
        let mut product = f64::new(0.0f32);
        for c in j + 1..k {
            product = fma(work[get_index(c, j, layout)], work[get_aux_index(c, source, layout)], product);
        }
        product *= f64::new(fraction) * work[get_aux_index(j, BETA, layout)];
        for i in range_stepped(j + 1 + lane, k, layout.unit_count) {
            work[get_aux_index(i, target, layout)] =
                fma(-product, work[get_index(i, j, layout)], work[get_aux_index(i, source, layout)]);
        }
    }
    sync_group(layout);
}

/// Writes `weight` (T + `shift` I)⁻¹ e₁ to column `TERMS + term`. Returns whether T + `shift` I is positive definite.
#[cube]
fn solve_shifted(
    work: &mut [f64], k: usize, term: usize, shift: f64, weight: f64, #[comptime] layout: TridiagonalLayout,
) -> bool {
    let mut pivot = work[get_index(k - 1, k - 1, layout)] + shift;
    let mut is_definite = pivot > f64::new(0.0f32);
    for step in 1..k {
        let i = k - 1 - step;
        let subdiagonal = work[get_aux_index(i, SUBDIAGONAL, layout)];
        let ratio = -subdiagonal / pivot;
        work[get_aux_index(i + 1, TERMS + term, layout)] = ratio;
        pivot = fma(subdiagonal, ratio, work[get_index(i, i, layout)] + shift);
        is_definite = is_definite && pivot > f64::new(0.0f32);
    }
    let mut value = weight / pivot;
    work[get_aux_index(0usize, TERMS + term, layout)] = value;
    for i in 1..k {
        value *= work[get_aux_index(i, TERMS + term, layout)];
        work[get_aux_index(i, TERMS + term, layout)] = value;
    }
    is_definite
}

/// Writes Q times the sum of the terms to column `VECTORS`.
#[cube]
fn back_transform_sum(work: &mut [f64], k: usize, #[comptime] layout: TridiagonalLayout) {
    let lane = get_lane_index(layout.unit_count);
    for i in range_stepped(lane, k, layout.unit_count) {
        let mut sum = f64::new(0.0f32);
        for term in 0..SHIFT_COUNT {
            sum += work[get_aux_index(i, TERMS + term, layout)];
        }
        work[get_aux_index(i, VECTORS, layout)] = sum;
        work[get_aux_index(i, VECTORS + 1, layout)] = sum;
    }
    sync_group(layout);
    for step in 1..k {
        let j = k - 1 - step;
        apply_reflector(work, k, j, VECTORS + 1 - j % 2, VECTORS + j % 2, 1.0f32, layout);
    }
}
