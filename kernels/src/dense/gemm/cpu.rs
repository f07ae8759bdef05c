//! GEMM on a CPU.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::tile::{
    CHAIN_LEN, GemmArgs, GemmConfig, accumulate_output, get_tile, load_channel_means, load_operand, load_weight,
};
use crate::{
    components::{compensated_sum::add_compensated, float_bits::splat_constant, indexing::get_item_index},
    dense::covariance::MEAN,
};

/// Rows per register block, which is two vectors wide.
const BLOCK_ROWS: usize = 8;

/// A core packs both operands in its cache, and multiplies them one register block at a time. Each core has `depth`
/// rows of a tile in `scalars`, and `depth + 2 * tile_size` rows in `vectors`.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn compute_gemm_cpu<F: Float, N: Size, L: Size, R: Size>(
    left: &[Vector<F, L>], right: &[Vector<F, R>], means: &[F], weights: &[F], output: &mut [Vector<F, R>],
    scalars: &mut [F], vectors: &mut [Vector<F, N>], gemm: &GemmArgs, #[comptime] config: GemmConfig,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let width = N::value().comptime();
    let pitch = comptime![config.tile_size / width];
    let left_stage = UNIT_POS as usize * comptime![config.depth * config.tile_size];
    let right_stage = UNIT_POS as usize * comptime![(config.depth + 2 * config.tile_size) * pitch];
    let sums = right_stage + comptime![config.depth * pitch];
    let mut left_means = Array::<Vector<F, N>>::new(pitch);
    let mut right_means = Array::<Vector<F, N>>::new(pitch);

    if get_item_index(mapping) < gemm.matrix_count * gemm.split_count * gemm.tile_count {
        let tile = get_tile(get_item_index(mapping), gemm, config);
        let row_count = min(config.tile_size, gemm.row_count - tile.row).div_ceil(BLOCK_ROWS) * BLOCK_ROWS;
        let pair_count = min(config.tile_size, gemm.column_count - tile.column).div_ceil(2 * width);
        for vector in 0..max(row_count.div_ceil(width), 2 * pair_count) {
            let (row, column) = (tile.row + vector * width, tile.column + vector * width);
            left_means[vector] = load_channel_means::<F, N>(means, MEAN, row, &tile, gemm, config);
            right_means[vector] = load_channel_means::<F, N>(means, MEAN, column, &tile, gemm, config);
        }
        for sum in 0..row_count * pitch {
            vectors[sums + sum] = splat_constant::<F, N>(0.0f32);
            if comptime![config.is_chained] {
                vectors[sums + config.tile_size * pitch + sum] = splat_constant::<F, N>(0.0f32);
            }
        }
        for stage in range_stepped(tile.first_term, tile.end_term, config.depth) {
            let depth = min(config.depth, tile.end_term - stage);
            for k in 0..depth {
                let term = stage + k;
                for vector in 0..row_count.div_ceil(width) {
                    let row = tile.row + vector * width;
                    let values = load_operand::<F, N, L>(left, &gemm.left, term, row, gemm.row_count, &tile);
                    let weight = Vector::new(load_weight::<F>(weights, term, &tile, gemm, config));
                    let values = (values - left_means[vector]) * weight;
                    #[unroll]
                    for lane in 0..width {
                        scalars[left_stage + k * config.tile_size + vector * width + lane] = values.extract(lane);
                    }
                }
                for vector in 0..2 * pair_count {
                    let column = tile.column + vector * width;
                    let values = load_operand::<F, N, R>(right, &gemm.right, term, column, gemm.column_count, &tile);
                    vectors[right_stage + k * pitch + vector] = values - right_means[vector];
                }
            }
            for row in range_stepped(0usize, row_count, BLOCK_ROWS) {
                for pair in 0..pair_count {
                    let (left, right) = (left_stage + row, right_stage + 2 * pair);
                    add_block::<F, N>(&*scalars, vectors, left, right, sums + row * pitch + 2 * pair, depth, config);
                }
            }
        }
        for row in 0..row_count {
            for vector in 0..2 * pair_count {
                let mut total = vectors[sums + row * pitch + vector];
                if comptime![config.is_chained] {
                    total += vectors[sums + (config.tile_size + row) * pitch + vector];
                }
                let column = tile.column + vector * width;
                accumulate_output::<F, N, R>(output, total, tile.row + row, column, true, &tile, gemm);
            }
        }
    }
}

/// Multiplies one stage, which is a run. Its chains are added to the last run's rounding error, one tile after `sums`.
#[cube]
fn add_block<F: Float, N: Size>(
    scalars: &[F], vectors: &mut [Vector<F, N>], left: usize, right: usize, sums: usize, depth: usize,
    #[comptime] config: GemmConfig,
) {
    let pitch = config.tile_size / N::value();
    let chain_len = comptime![if config.is_chained { CHAIN_LEN } else { config.depth }];
    let partials = sums + comptime![usize::from(config.is_chained) * config.tile_size] * pitch;
    let mut block = Array::<Vector<F, N>>::new(2 * BLOCK_ROWS);
    for first_term in range_stepped(0usize, depth, chain_len) {
        #[unroll]
        for sum in 0..2 * BLOCK_ROWS {
            block[sum] = splat_constant::<F, N>(0.0f32);
        }
        for term in first_term..min(first_term + chain_len, depth) {
            let first = vectors[right + term * pitch];
            let second = vectors[right + term * pitch + 1];
            #[unroll]
            for i in 0..BLOCK_ROWS {
                let factor = Vector::<F, N>::new(scalars[left + term * config.tile_size + i]);
                block[2 * i] = fma(factor, first, block[2 * i]);
                block[2 * i + 1] = fma(factor, second, block[2 * i + 1]);
            }
        }
        #[unroll]
        for sum in 0..2 * BLOCK_ROWS {
            vectors[partials + sum / 2 * pitch + sum % 2] += block[sum];
        }
    }
    #[unroll]
    for sum in 0..comptime![2 * BLOCK_ROWS * usize::from(config.is_chained)] {
        let index = sum / 2 * pitch + sum % 2;
        let mut total = vectors[sums + index];
        let mut partial = vectors[partials + index];
        add_compensated::<F, N>(&mut total, &mut partial);
        vectors[sums + index] = total;
        vectors[partials + index] = partial;
    }
}
