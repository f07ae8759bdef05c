//! One-sided Jacobi sweeps by one CPU core, over tiles of columns that stay in its cache.
//!
//! Columns are arrays of `Vector<F, N>`. Their squared `norms` and deferred `scales` are `Vector<F, M>`. With M = N
//! each lane is a different matrix. With M = 1 the lanes are rows of one matrix.

use cubecl::prelude::*;

use super::{
    params::EigenParams,
    rotation::{ColumnNorm, Rotation, compute_rescale_factor, compute_rotation},
};
use crate::components::float_bits::splat_constant;

/// Columns per tile.
pub const TILE_WIDTH: usize = 8;

type PairLanes = Const<TILE_WIDTH>;

/// Tile pairs after which a column is rescaled and its norm is recomputed.
const TILES_PER_RESCALE: usize = 4;

/// Independent accumulators in a dot product, which hide latency. `vector_count` is a multiple of this.
pub const ACCUMULATOR_COUNT: usize = 2;

/// The location of a matrix in the buffers.
#[derive(CubeType)]
pub struct ColumnLayout {
    /// The index of its first column.
    pub offset: usize,
    pub column_count: usize,
    /// The stride between columns, in vectors.
    pub pitch: usize,
    /// Vectors per column.
    pub vector_count: usize,
}

/// Two ranges of tiles.
#[derive(CubeType)]
pub struct TileRanges {
    pub left_start: usize,
    pub left_end: usize,
    pub right_start: usize,
    pub right_end: usize,
}

#[cube]
pub fn compute_dot<F: Float, N: Size, M: Size>(
    data: &[Vector<F, N>], x: usize, y: usize, layout: &ColumnLayout,
) -> Vector<F, M> {
    let mut even = splat_constant::<F, N>(0.0f32);
    let mut odd = splat_constant::<F, N>(0.0f32);
    let x_rows = &data[x * layout.pitch..x * layout.pitch + layout.vector_count];
    let y_rows = &data[y * layout.pitch..y * layout.pitch + layout.vector_count];
    for pair in 0..layout.vector_count / ACCUMULATOR_COUNT {
        even = fma(x_rows[2 * pair], y_rows[2 * pair], even);
        odd = fma(x_rows[2 * pair + 1], y_rows[2 * pair + 1], odd);
    }
    reduce_matrix_lanes::<F, N, M>(even + odd)
}

/// Sums the lanes that belong to the same matrix.
#[cube]
fn reduce_matrix_lanes<F: Float, N: Size, M: Size>(sums: Vector<F, N>) -> Vector<F, M> {
    let matrix_count = M::value().comptime();
    if comptime![matrix_count == 1] { Vector::<F, M>::new(sums.vector_sum()) } else { Vector::<F, M>::cast_from(sums) }
}

/// Applies the deferred scales of the columns of `tile`, and recomputes their norms.
#[cube]
pub fn rescale_tile<F: Float, N: Size, M: Size>(
    data: &mut [Vector<F, N>], norms: &mut [Vector<F, M>], scales: &mut [Vector<F, M>], tile: usize,
    layout: &ColumnLayout,
) {
    for index in tile * TILE_WIDTH..min(tile * TILE_WIDTH + TILE_WIDTH, layout.column_count) {
        let column = layout.offset + index;
        let rescaling = compute_rescale_factor(scales[column]);
        let factor = Vector::<F, N>::cast_from(rescaling.factor);
        for row in 0..layout.vector_count {
            data[column * layout.pitch + row] *= factor;
        }
        scales[column] = rescaling.deferred_scale;
        norms[column] = compute_dot::<F, N, M>(&*data, column, column, layout);
    }
}

/// Rotates each column of the left `tiles` against each later column of the right. Returns the convergence flags.
#[cube]
pub fn sweep_tiles<F: Float, N: Size, M: Size>(
    data: &mut [Vector<F, N>], norms: &mut [Vector<F, M>], scales: &mut [Vector<F, M>], tiles: &TileRanges,
    layout: &ColumnLayout, threshold: Vector<F, M>, params: &EigenParams,
) -> Vector<u32, M> {
    let mut flags = Vector::<u32, M>::new(0u32);
    let matrix_count = M::value().comptime();
    let is_one_matrix = comptime![matrix_count == 1];
    let mut dots = Array::<Vector<F, M>>::new(TILE_WIDTH);
    let mut factors = Array::<Vector<F, M>>::new(2 * TILE_WIDTH);
    for k in 0..TILE_WIDTH {
        dots[k] = splat_constant::<F, M>(0.0f32);
    }
    for i in tiles.left_start..tiles.left_end {
        for j in max(i, tiles.right_start)..tiles.right_end {
            for operand in 0..2usize {
                let visit_count = select(operand == 0, i - tiles.left_start, j - tiles.right_start);
                if visit_count % TILES_PER_RESCALE == 0 && (operand == 0 || i != j) {
                    rescale_tile::<F, N, M>(data, norms, scales, select(operand == 0, j, i), layout);
                }
            }
            let (x, y) = (layout.offset + i * TILE_WIDTH, layout.offset + j * TILE_WIDTH);
            let width = min(TILE_WIDTH, layout.column_count - i * TILE_WIDTH);
            let are_full = x < y && y + TILE_WIDTH <= layout.offset + layout.column_count;
            // The pairs of one `mask` are disjoint, so computing all their rotations first overlaps the latencies.
            for mask in 0..TILE_WIDTH {
                for k in 0..TILE_WIDTH {
                    if k < width && is_valid_pair(x + k, y + (k ^ mask), layout) {
                        if mask == 0 || !are_full {
                            dots[k] = compute_dot::<F, N, M>(&*data, x + k, y + (k ^ mask), layout);
                        }
                        if comptime![!is_one_matrix] {
                            let x_norm = load_norm(&*norms, &*scales, x + k);
                            let y_norm = load_norm(&*norms, &*scales, y + (k ^ mask));
                            let rotation = compute_rotation(&x_norm, &y_norm, dots[k], threshold, params);
                            flags |= store_rotation(&rotation, norms, scales, &mut factors, k, x + k, y + (k ^ mask));
                        }
                    }
                }
                if comptime![is_one_matrix] {
                    flags |= compute_tile_rotations::<F, M>(
                        norms,
                        scales,
                        &mut factors,
                        &dots,
                        x,
                        y,
                        mask,
                        layout,
                        threshold,
                        params,
                    );
                }
                if are_full && mask + 1 < TILE_WIDTH {
                    rotate_tiles_and_compute_dots::<F, N, M>(data, &mut dots, &factors, x, y, mask, layout);
                } else {
                    for k in 0..width {
                        if is_valid_pair(x + k, y + (k ^ mask), layout) {
                            rotate_pair::<F, N, M>(data, &factors, k, x + k, y + (k ^ mask), layout);
                        }
                    }
                }
            }
        }
    }
    flags
}

#[cube]
fn is_valid_pair(x: usize, y: usize, layout: &ColumnLayout) -> bool {
    x < y && y < layout.offset + layout.column_count
}

#[cube]
fn load_norm<F: Float, M: Size>(norms: &[Vector<F, M>], scales: &[Vector<F, M>], column: usize) -> ColumnNorm<F, M> {
    ColumnNorm::<F, M> { squared: norms[column], deferred_scale: scales[column] }
}

/// Stores the new norms and the two `factors` of pair `k`. Returns the rotation's convergence flags.
#[cube]
fn store_rotation<F: Float, M: Size>(
    rotation: &Rotation<F, M>, norms: &mut [Vector<F, M>], scales: &mut [Vector<F, M>],
    factors: &mut Array<Vector<F, M>>, k: usize, x: usize, y: usize,
) -> Vector<u32, M> {
    factors[k] = rotation.x_multiplier;
    factors[TILE_WIDTH + k] = rotation.y_multiplier;
    norms[x] = rotation.x.squared;
    norms[y] = rotation.y.squared;
    scales[x] = rotation.x.deferred_scale;
    scales[y] = rotation.y.deferred_scale;
    rotation.convergence_flags
}

/// Computes the rotations of one `mask` with a pair in each lane, because each costs more than rotating a short column.
#[cube]
fn compute_tile_rotations<F: Float, M: Size>(
    norms: &mut [Vector<F, M>], scales: &mut [Vector<F, M>], factors: &mut Array<Vector<F, M>>,
    dots: &Array<Vector<F, M>>, x: usize, y: usize, mask: usize, layout: &ColumnLayout, threshold: Vector<F, M>,
    params: &EigenParams,
) -> Vector<u32, M> {
    // Lanes without a valid pair read the padding of the last tile, and are not stored.
    let mut dot = splat_constant::<F, PairLanes>(0.0f32);
    #[unroll]
    for k in 0..TILE_WIDTH {
        dot.insert(k, dots[k].extract(0usize));
    }
    let x_norms = load_tile_norms::<F, M>(&*norms, &*scales, x, 0usize);
    let y_norms = load_tile_norms::<F, M>(&*norms, &*scales, y, mask);
    let rotations =
        compute_rotation::<F, PairLanes>(&x_norms, &y_norms, dot, Vector::new(threshold.extract(0usize)), params);
    let mut flags = Vector::<u32, M>::new(0u32);
    #[unroll]
    for k in 0..TILE_WIDTH {
        if is_valid_pair(x + k, y + (k ^ mask), layout) {
            let rotation = Rotation::<F, M> {
                x_multiplier: Vector::new(rotations.x_multiplier.extract(k)),
                y_multiplier: Vector::new(rotations.y_multiplier.extract(k)),
                x: extract_norm::<F, M>(&rotations.x, k),
                y: extract_norm::<F, M>(&rotations.y, k),
                convergence_flags: Vector::new(rotations.convergence_flags.extract(k)),
            };
            flags |= store_rotation::<F, M>(&rotation, norms, scales, factors, k, x + k, y + (k ^ mask));
        }
    }
    flags
}

#[cube]
fn load_tile_norms<F: Float, M: Size>(
    norms: &[Vector<F, M>], scales: &[Vector<F, M>], offset: usize, mask: usize,
) -> ColumnNorm<F, PairLanes> {
    let mut squared = splat_constant::<F, PairLanes>(0.0f32);
    let mut deferred_scale = splat_constant::<F, PairLanes>(0.0f32);
    #[unroll]
    for k in 0..TILE_WIDTH {
        squared.insert(k, norms[offset + (k ^ mask)].extract(0usize));
        deferred_scale.insert(k, scales[offset + (k ^ mask)].extract(0usize));
    }
    ColumnNorm::<F, PairLanes> { squared, deferred_scale }
}

#[cube]
fn extract_norm<F: Float, M: Size>(norms: &ColumnNorm<F, PairLanes>, #[comptime] lane: usize) -> ColumnNorm<F, M> {
    ColumnNorm::<F, M> {
        squared: Vector::new(norms.squared.extract(lane)),
        deferred_scale: Vector::new(norms.deferred_scale.extract(lane)),
    }
}

#[cube]
fn rotate_pair<F: Float, N: Size, M: Size>(
    data: &mut [Vector<F, N>], factors: &Array<Vector<F, M>>, k: usize, x: usize, y: usize, layout: &ColumnLayout,
) {
    let x_factor = Vector::<F, N>::cast_from(factors[k]);
    let y_factor = Vector::<F, N>::cast_from(factors[TILE_WIDTH + k]);
    for row in 0..layout.vector_count {
        let old_x = data[x * layout.pitch + row];
        let old_y = data[y * layout.pitch + row];
        data[x * layout.pitch + row] = fma(x_factor, old_y, old_x);
        data[y * layout.pitch + row] = fma(y_factor, old_x, old_y);
    }
}

/// Rotates the pairs of `mask` between two full tiles, and computes the next mask's `dots` in the same pass. Each
/// iteration takes two pairs whose columns are paired crosswise in the next mask.
#[cube]
fn rotate_tiles_and_compute_dots<F: Float, N: Size, M: Size>(
    data: &mut [Vector<F, N>], dots: &mut Array<Vector<F, M>>, factors: &Array<Vector<F, M>>, x: usize, y: usize,
    mask: usize, layout: &ColumnLayout,
) {
    for k in 0..TILE_WIDTH {
        let other = k ^ mask ^ (mask + 1);
        if k < other {
            let (a, b) = ((x + k) * layout.pitch, (y + (k ^ mask)) * layout.pitch);
            let (c, d) = ((x + other) * layout.pitch, (y + (other ^ mask)) * layout.pitch);
            let (a_factor, b_factor) =
                (Vector::<F, N>::cast_from(factors[k]), Vector::<F, N>::cast_from(factors[TILE_WIDTH + k]));
            let (c_factor, d_factor) =
                (Vector::<F, N>::cast_from(factors[other]), Vector::<F, N>::cast_from(factors[TILE_WIDTH + other]));
            let mut a_dot_d = splat_constant::<F, N>(0.0f32);
            let mut c_dot_b = splat_constant::<F, N>(0.0f32);
            for row in 0..layout.vector_count {
                let (old_a, old_b, old_c, old_d) = (data[a + row], data[b + row], data[c + row], data[d + row]);
                let (new_a, new_b) = (fma(a_factor, old_b, old_a), fma(b_factor, old_a, old_b));
                let (new_c, new_d) = (fma(c_factor, old_d, old_c), fma(d_factor, old_c, old_d));
                data[a + row] = new_a;
                data[b + row] = new_b;
                data[c + row] = new_c;
                data[d + row] = new_d;
                a_dot_d = fma(new_a, new_d, a_dot_d);
                c_dot_b = fma(new_c, new_b, c_dot_b);
            }
            dots[k] = reduce_matrix_lanes::<F, N, M>(a_dot_d);
            dots[other] = reduce_matrix_lanes::<F, N, M>(c_dot_b);
        }
    }
}
