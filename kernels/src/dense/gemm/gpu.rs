//! GEMM on a GPU without tensor cores.

use cubecl::prelude::*;

use super::tile::{
    CHAIN_LEN, GemmArgs, GemmConfig, GemmTile, accumulate_output, get_tile, load_channel_means, load_operand,
    load_weight,
};
use crate::{components::float_bits::splat_constant, dense::covariance::MEAN};

/// A cube is a square of units of this width.
pub const CUBE_WIDTH: usize = 8;

/// Terms per run, after which the sums are added to the output, and the most terms per split.
const RUN_LEN: usize = 8 * CHAIN_LEN;
pub const MAX_SPLIT_LEN: usize = 4 * RUN_LEN;

/// A cube stages both operands in shared memory, and each unit accumulates a square of `span` vectors in each
/// direction. With `is_left_k_major`, `load_count` must equal N.
#[cube(launch, launch_unchecked)]
pub fn compute_gemm_gpu<F: Float, N: Size, L: Size, R: Size>(
    left: &[Vector<F, L>], right: &[Vector<F, R>], means: &[F], weights: &[F], output: &mut [Vector<F, R>],
    gemm: &GemmArgs, #[comptime] config: GemmConfig, #[define(F)] _float: ElemType,
) {
    let width = N::value().comptime();
    let pitch = comptime![config.tile_size / width];
    let span = comptime![pitch / CUBE_WIDTH];
    let line_count = comptime![CUBE_WIDTH * CUBE_WIDTH / pitch];
    let mut left_stage = Shared::<[Vector<F, N>]>::new_slice(comptime![config.depth * pitch]);
    let mut right_stage = Shared::<[Vector<F, N>]>::new_slice(comptime![config.depth * pitch]);
    let sum_count = comptime![span * width * span];
    let mut sums = Array::<Vector<F, N>>::new(sum_count);
    let mut chains = Array::<Vector<F, N>>::new(sum_count);

    if CUBE_POS < gemm.matrix_count * gemm.split_count * gemm.tile_count {
        let tile = get_tile(CUBE_POS, gemm, config);
        let unit = UNIT_POS as usize;
        let row = tile.row + unit % pitch * width;
        let column = tile.column + unit % pitch * width;
        let left_mean = load_channel_means::<F, N>(means, MEAN, row, &tile, gemm, config);
        let right_mean = load_channel_means::<F, N>(means, MEAN, column, &tile, gemm, config);
        // Four consecutive units form a 2 × 2 square, so that their shared-memory loads of both operands coalesce.
        let unit_row = unit / (2 * CUBE_WIDTH) * 2 + unit / 2 % 2;
        let unit_column = unit % (2 * CUBE_WIDTH) / 4 * 2 + unit % 2;

        #[unroll]
        for sum in 0..sum_count {
            sums[sum] = splat_constant::<F, N>(0.0f32);
        }
        // Each stage is prefetched while the previous one is multiplied.
        let load_count = comptime![config.depth / line_count];
        let line = unit / pitch * load_count;
        let mut left_next = Array::<Vector<F, N>>::new(load_count);
        let mut right_next = Array::<Vector<F, N>>::new(load_count);
        let mut weights_next = Array::<F>::new(load_count);
        for stage in range_stepped(tile.first_term, tile.end_term + config.depth, config.depth) {
            #[unroll]
            for load in 0..load_count {
                let term = min(stage + line + load, tile.end_term - 1);
                if comptime![config.is_left_k_major] {
                    let start = tile.matrix * gemm.left.matrix + min(stage + line, tile.end_term - width);
                    let index = start + min(row + load, gemm.row_count - 1) * gemm.left.index;
                    left_next[load] = Vector::<F, N>::cast_from(left[index / width]);
                } else {
                    left_next[load] = load_operand::<F, N, L>(left, &gemm.left, term, row, gemm.row_count, &tile);
                }
                right_next[load] = load_operand::<F, N, R>(right, &gemm.right, term, column, gemm.column_count, &tile);
                weights_next[load] = load_weight::<F>(weights, term, &tile, gemm, config);
            }
            if stage != tile.first_term {
                #[unroll]
                for term in 0..config.depth {
                    #[unroll]
                    for i in 0..span {
                        let factors = left_stage[term * pitch + i * CUBE_WIDTH + unit_row];
                        #[unroll]
                        for j in 0..span {
                            let values = right_stage[term * pitch + j * CUBE_WIDTH + unit_column];
                            #[unroll]
                            for lane in 0..width {
                                let sum = comptime![(i * width + lane) * span + j];
                                let factor = Vector::new(factors.extract(lane));
                                if comptime![!config.is_chained] {
                                    sums[sum] = fma(factor, values, sums[sum]);
                                } else if comptime![term % CHAIN_LEN == 0] {
                                    chains[sum] = factor * values;
                                } else {
                                    chains[sum] = fma(factor, values, chains[sum]);
                                }
                                if comptime![config.is_chained && term % CHAIN_LEN == CHAIN_LEN - 1] {
                                    sums[sum] += chains[sum];
                                }
                            }
                        }
                    }
                }
                let term_count = stage - tile.first_term;
                if comptime![config.is_chained] {
                    if term_count % RUN_LEN == 0 || stage >= tile.end_term {
                        let is_first = term_count <= RUN_LEN;
                        store_sums::<F, N, R>(output, &mut sums, unit_row, unit_column, is_first, &tile, gemm, span);
                    }
                }
            }
            sync_cube();
            #[unroll]
            for load in 0..load_count {
                let mut values = left_next[load];
                if comptime![config.is_left_k_major] {
                    #[unroll]
                    for lane in 0..width {
                        values.insert(lane, left_next[lane].extract(load));
                    }
                }
                let factor = select(stage + line + load < tile.end_term, weights_next[load], F::new(0.0f32));
                let index = (line + load) * pitch + unit % pitch;
                left_stage[index] = (values - left_mean) * Vector::new(factor);
                right_stage[index] = right_next[load] - right_mean;
            }
            sync_cube();
        }
        if comptime![!config.is_chained] {
            store_sums::<F, N, R>(output, &mut sums, unit_row, unit_column, true, &tile, gemm, span);
        }
    }
}

/// Adds a unit's `sums` to the output, and zeroes them.
#[cube]
fn store_sums<F: Float, N: Size, R: Size>(
    output: &mut [Vector<F, R>], sums: &mut Array<Vector<F, N>>, unit_row: usize, unit_column: usize, is_first: bool,
    tile: &GemmTile, gemm: &GemmArgs, #[comptime] span: usize,
) {
    let width = N::value().comptime();
    #[unroll]
    for sum in 0..comptime![span * width * span] {
        let row = tile.row + unit_row * width + comptime![sum / span / width * CUBE_WIDTH * width + sum / span % width];
        let column = tile.column + unit_column * width + comptime![sum % span * CUBE_WIDTH * width];
        accumulate_output::<F, N, R>(output, sums[sum], row, column, is_first, tile, gemm);
        sums[sum] = splat_constant::<F, N>(0.0f32);
    }
}
