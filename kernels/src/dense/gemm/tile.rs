//! The arguments of a product, and the loads and stores of a tile that all schedules share.

use cubecl::prelude::*;

use crate::{components::float_bits::splat_constant, dense::covariance::get_mean_offset};

/// Terms per chain.
pub const CHAIN_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    /// Rows and columns per output tile.
    pub tile_size: usize,
    /// Terms per stage.
    pub depth: usize,
    /// Whether the channel `means` are subtracted from both operands, and tiles above the diagonal are skipped.
    pub is_covariance: bool,
    /// Whether terms are added in chains.
    pub is_chained: bool,
    /// Whether `weights` is read. Otherwise all wₖ are 1.
    pub is_weighted: bool,
    /// Whether a vector of the left operand has consecutive terms instead of indices, which requires a GPU.
    pub is_left_k_major: bool,
}

/// The strides of an operand, in scalars.
#[derive(CubeLaunch, CubeType)]
pub struct Strides {
    pub matrix: usize,
    pub term: usize,
    pub index: usize,
}

/// The output has shape (`matrix_count`, `split_count`, `row_count`, `column_count`).
#[derive(CubeLaunch, CubeType)]
pub struct GemmArgs {
    pub matrix_count: usize,
    pub row_count: usize,
    pub column_count: usize,
    pub term_count: usize,
    pub split_count: usize,
    pub split_len: usize,
    pub tile_count: usize,
    pub left: Strides,
    pub right: Strides,
    /// The stride between output matrices.
    pub output_stride: usize,
    pub alpha: f32,
    pub beta: f32,
}

/// One output tile of one split.
#[derive(CubeType)]
pub(super) struct GemmTile {
    pub matrix: usize,
    pub row: usize,
    pub column: usize,
    pub first_term: usize,
    pub end_term: usize,
    pub output_offset: usize,
}

#[cube]
pub(super) fn get_tile(index: usize, gemm: &GemmArgs, #[comptime] config: GemmConfig) -> GemmTile {
    let mut tile_column = index % gemm.tile_count;
    let mut tile_row = 0usize;
    if comptime![config.is_covariance] {
        while tile_column > tile_row {
            tile_row += 1;
            tile_column -= tile_row;
        }
    } else {
        tile_row = tile_column / gemm.column_count.div_ceil(config.tile_size);
        tile_column %= gemm.column_count.div_ceil(config.tile_size);
    }
    let split = index / gemm.tile_count;
    let first_term = split % gemm.split_count * gemm.split_len;
    GemmTile {
        matrix: split / gemm.split_count,
        row: tile_row * config.tile_size,
        column: tile_column * config.tile_size,
        first_term,
        end_term: min(first_term + gemm.split_len, gemm.term_count),
        output_offset: split * gemm.output_stride,
    }
}

/// Loads indices `index..index + N` of one `term`. L is N, or 1 if they are not an aligned vector. Indices from `len`
/// on load duplicates, whose sums are never stored.
#[cube]
pub(super) fn load_operand<F: Float, N: Size, L: Size>(
    source: &[Vector<F, L>], strides: &Strides, term: usize, index: usize, len: usize, tile: &GemmTile,
) -> Vector<F, N> {
    let start = tile.matrix * strides.matrix + term * strides.term;
    let load_width = L::value().comptime();
    if comptime![load_width > 1] {
        Vector::<F, N>::cast_from(source[(start + min(index, len - load_width)) / load_width])
    } else {
        let mut values = splat_constant::<F, N>(0.0f32);
        #[unroll]
        for lane in 0..N::value() {
            values.insert(lane, source[start + min(index + lane, len - 1) * strides.index].extract(0usize));
        }
        values
    }
}

/// One `row` of the `means` of channels `index..index + N`, or zeros unless the product is a covariance.
#[cube]
pub(super) fn load_channel_means<F: Float, N: Size>(
    means: &[F], #[comptime] row: usize, index: usize, tile: &GemmTile, gemm: &GemmArgs, #[comptime] config: GemmConfig,
) -> Vector<F, N> {
    let mut values = splat_constant::<F, N>(0.0f32);
    if comptime![config.is_covariance] {
        #[unroll]
        for lane in 0..N::value() {
            let channel = min(index + lane, gemm.row_count - 1);
            values.insert(lane, means[get_mean_offset(tile.matrix, row, gemm.row_count) + channel]);
        }
    }
    values
}

#[cube]
pub(super) fn load_weight<F: Float>(
    weights: &[F], term: usize, tile: &GemmTile, gemm: &GemmArgs, #[comptime] config: GemmConfig,
) -> F {
    if comptime![config.is_weighted] { weights[tile.matrix * gemm.term_count + term] } else { F::new(1.0f32) }
}

/// Adds the `sums` of a run to one `row` of the output, which is first initialised if `is_first`. O is N, or 1 if
/// `column_count` is not a multiple of N.
#[cube]
pub(super) fn accumulate_output<F: Float, N: Size, O: Size>(
    output: &mut [Vector<F, O>], sums: Vector<F, N>, row: usize, column: usize, is_first: bool, tile: &GemmTile,
    gemm: &GemmArgs,
) {
    let (width, store_width) = (N::value().comptime(), O::value().comptime());
    #[unroll]
    for part in 0..comptime![width / store_width] {
        let first_column = column + part * store_width;
        if row < gemm.row_count && first_column < gemm.column_count {
            let index = (tile.output_offset + row * gemm.column_count + first_column) / store_width;
            let mut values = splat_constant::<F, O>(0.0f32);
            let mut previous = splat_constant::<F, O>(0.0f32);
            #[unroll]
            for lane in 0..store_width {
                values.insert(lane, sums.extract(comptime![part * store_width + lane]));
                previous.insert(lane, select(row == first_column + lane, F::cast_from(gemm.beta), F::new(0.0f32)));
            }
            if !is_first {
                previous = output[index];
            }
            output[index] = fma(Vector::new(F::cast_from(gemm.alpha)), values, previous);
        }
    }
}
