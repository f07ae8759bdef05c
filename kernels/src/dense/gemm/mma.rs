//! The covariance's GEMM on tensor cores.
//!
//! A third of a cube's planes are producers, which split a stage of samples into f16 fragments in shared memory. The
//! others are consumers, which multiply the previous stage. Each channel is scaled by its range.

use cubecl::prelude::*;

use super::tile::{
    GemmArgs, GemmConfig, GemmTile, accumulate_output, get_tile, load_channel_means, load_operand, load_weight,
};
use crate::{
    components::{
        indexing::assume_in_bounds,
        split_f16::{
            F16Fragment, MMA_DEPTH, MMA_WIDTH, PLANE_SIZE, Quad, get_f16_inverse_scale, get_f16_scale, get_plane_index,
            make_zero_quads, multiply_fragments, select_pairs, split_to_f16,
        },
    },
    dense::covariance::{MEAN, RANGE, get_mean_offset},
};

/// Rows and columns per tile, strips per operand, and planes per cube.
pub const TILE_SIZE: usize = 128;
const STRIP_COUNT: usize = TILE_SIZE / MMA_WIDTH;
pub const PLANE_COUNT: usize = 3 * STRIP_COUNT;

/// Fragments per strip, and per stage of both operands.
const STRIP_LEN: usize = 8 * PLANE_SIZE;
const STAGE_LEN: usize = 2 * STRIP_COUNT * STRIP_LEN;

/// Terms per run, and the most terms per split. A stage is a chain.
pub const RUN_LEN: usize = 16 * MMA_DEPTH;
pub const MAX_SPLIT_LEN: usize = 8 * RUN_LEN;

/// The shared memory for a split of several runs: two stages, and the totals of a tile.
pub const MULTI_RUN_SHARED_BYTES: usize = 2 * STAGE_LEN * 16 + TILE_SIZE * TILE_SIZE * 4;

/// A term is a row of `samples`. L is 4, or 1 if the row length is not a multiple of 4. Without `has_runs`, a split is
/// one run.
#[cube(launch, launch_unchecked)]
pub fn compute_gemm_mma<L: Size>(
    samples: &[Vector<f32, L>], means: &[f32], weights: &[f32], output: &mut [Vector<f32, L>], gemm: &GemmArgs,
    #[comptime] config: GemmConfig, #[comptime] has_runs: bool,
) {
    let mut stages = Shared::<[F16Fragment]>::new_slice(2 * STAGE_LEN);
    if CUBE_POS < gemm.matrix_count * gemm.split_count * gemm.tile_count {
        let (tile, plane) = (get_tile(CUBE_POS, gemm, config), get_plane_index());
        // Both roles execute the same number of barriers. As separate branches, they do not add up their registers.
        if plane < STRIP_COUNT {
            split_stages::<L>(samples, means, weights, &mut stages, plane, &tile, gemm, config);
        } else {
            multiply_stages::<L>(&stages, means, output, plane - STRIP_COUNT, &tile, gemm, config, has_runs);
        }
    }
}

/// A producer plane splits one `strip` of each operand. A unit takes every fourth term of four channels.
#[cube]
fn split_stages<L: Size>(
    samples: &[Vector<f32, L>], means: &[f32], weights: &[f32], stages: &mut Shared<[F16Fragment]>, strip: usize,
    tile: &GemmTile, gemm: &GemmArgs, #[comptime] config: GemmConfig,
) {
    // Eight consecutive units load from one cache line, so `group` and `member` are transposed from the MMA layout.
    let (group, member) = (UNIT_POS as usize % 8, UNIT_POS as usize % PLANE_SIZE / 8);
    let mut channels = Array::<usize>::new(2usize);
    let mut scales = Array::<Quad>::new(2usize);
    let mut shifts = Array::<Quad>::new(2usize);
    #[unroll]
    for operand in 0..2usize {
        let channel = strip * MMA_WIDTH + 4 * group + if comptime![operand == 0] { tile.column } else { tile.row };
        channels[operand] = channel;
        scales[operand] = load_scales(means, channel, tile, gemm, config, false);
        shifts[operand] =
            -load_channel_means::<f32, Const<4>>(means, MEAN, channel, tile, gemm, config) * scales[operand];
    }
    let mut offset = strip * STRIP_LEN + swizzle_index(group, member);
    let mut loaded = Array::<Quad>::new(16usize);
    let mut scaled = Array::<Quad>::new(16usize);
    // Each stage is prefetched while the previous one is split.
    for first in range_stepped(tile.first_term, tile.end_term + MMA_DEPTH, MMA_DEPTH) {
        #[unroll]
        for entry in 0..16usize {
            let term = min(first + member + entry % 8 * 4, tile.end_term - 1);
            loaded[entry] =
                load_operand::<f32, Const<4>, L>(samples, &gemm.left, term, channels[entry / 8], gemm.row_count, tile);
        }
        if first != tile.first_term {
            store_fragments(&scaled, stages, offset);
            offset ^= STAGE_LEN;
            sync_cube();
        }
        #[unroll]
        for entry in 0..16usize {
            scaled[entry] = fma(loaded[entry], scales[entry / 8], shifts[entry / 8]);
        }
        if comptime![config.is_weighted] || first + MMA_DEPTH > tile.end_term {
            #[unroll]
            for entry in 0..16usize {
                let term = first + member + entry % 8 * 4;
                let weight = load_weight::<f32>(weights, min(term, tile.end_term - 1), tile, gemm, config);
                // A sample of weight 0 may exceed its channel's range, so it is zeroed in both operands.
                let product = if comptime![entry < 8] { scaled[entry] * Vector::new(weight) } else { scaled[entry] };
                scaled[entry] = select(term < tile.end_term && weight != 0.0f32, product, Vector::new(0.0f32));
            }
        }
    }
}

/// Splits eight terms of each operand into strips, whose layout is (pairs of a group's channels, halves, f16 parts).
#[cube]
fn store_fragments(scaled: &Array<Quad>, stages: &mut Shared<[F16Fragment]>, offset: usize) {
    #[unroll]
    for index in 0..8usize {
        let (operand, half, pair) = (comptime![index / 4], comptime![index / 2 % 2], comptime![index % 2]);
        let mut terms = make_zero_quads(2usize);
        #[unroll]
        for i in 0..8usize {
            let mut quad = terms[i / 4];
            quad.insert(comptime![i % 4], scaled[8 * operand + 4 * half + i % 4].extract(comptime![2 * pair + i / 4]));
            terms[i / 4] = quad;
        }
        let (leading, trailing) = split_to_f16(terms[0], terms[1], 1u32);
        let order = comptime![if operand == 0 { [0usize, 2, 1, 3] } else { [0usize, 1, 2, 3] }];
        let position =
            assume_in_bounds(offset) + operand * STRIP_COUNT * STRIP_LEN + (4 * pair + 2 * half) * PLANE_SIZE;
        stages[position] = select_pairs(leading, leading, order);
        stages[position + PLANE_SIZE] = select_pairs(trailing, trailing, order);
    }
}

/// A consumer `plane` computes one strip of the tile's columns, in half of its rows.
#[cube]
fn multiply_stages<L: Size>(
    stages: &Shared<[F16Fragment]>, means: &[f32], output: &mut [Vector<f32, L>], plane: usize, tile: &GemmTile,
    gemm: &GemmArgs, #[comptime] config: GemmConfig, #[comptime] has_runs: bool,
) {
    let (strip, half, unit) = (plane % STRIP_COUNT, plane / STRIP_COUNT, UNIT_POS as usize % PLANE_SIZE);
    let (group, member) = (unit / 4, unit % 4);
    let (first_row, first_column) = (tile.row + half * (TILE_SIZE / 2), tile.column + strip * MMA_WIDTH);
    let is_needed = first_row < gemm.row_count && first_column < min(first_row + TILE_SIZE / 2, gemm.column_count);
    let mut sums = make_zero_quads(16usize);
    let mut left = Array::<F16Fragment>::new(8usize);
    let mut stage_offset = swizzle_index(group, member);
    let mut totals = Shared::<[Quad]>::new_slice(comptime![if has_runs { TILE_SIZE * TILE_SIZE / 4 } else { 1 }]);
    let total_offset = assume_in_bounds(16 * PLANE_SIZE * plane + unit);
    #[unroll]
    for sum in 0..comptime![16 * usize::from(has_runs)] {
        totals[total_offset + sum * PLANE_SIZE] = sums[sum];
    }
    for term_count in range_stepped(0usize, tile.end_term - tile.first_term, MMA_DEPTH) {
        sync_cube();
        if is_needed {
            let left_offset = assume_in_bounds(stage_offset + strip * STRIP_LEN);
            let right_offset = assume_in_bounds(stage_offset + (STRIP_COUNT + 2 * half) * STRIP_LEN);
            #[unroll]
            for fragment in 0..8usize {
                left[fragment] = stages[left_offset + fragment * PLANE_SIZE];
            }
            #[unroll]
            for index in 0..8usize {
                let offset = right_offset + index / 2 * 4 * PLANE_SIZE;
                let both_halves = comptime![[0usize, 1, 4, 5].map(|position| position + index % 2 * 2)];
                let leading = select_pairs(stages[offset], stages[offset + 2 * PLANE_SIZE], both_halves);
                let trailing = select_pairs(stages[offset + PLANE_SIZE], stages[offset + 3 * PLANE_SIZE], both_halves);
                let products = multiply_fragments(&left, leading, trailing, 1u32);
                sums[2 * index] += products[0];
                sums[2 * index + 1] += products[1];
            }
        }
        stage_offset ^= STAGE_LEN;
        if comptime![has_runs] {
            if (term_count + MMA_DEPTH) % RUN_LEN == 0 {
                #[unroll]
                for sum in 0..16usize {
                    totals[total_offset + sum * PLANE_SIZE] += sums[sum];
                    sums[sum] = Vector::new(0.0f32);
                }
            }
        }
    }
    #[unroll]
    for sum in 0..comptime![16 * usize::from(has_runs)] {
        sums[sum] += totals[total_offset + sum * PLANE_SIZE];
    }

    let column = first_column + 4 * group;
    let inverse_scales = load_scales(means, column, tile, gemm, config, true);
    #[unroll]
    for sum in 0..16usize {
        let row = first_row + 8 * member + comptime![sum / 8 * MMA_WIDTH + sum % 2 * 4 + sum / 2 % 4];
        let range = means[get_mean_offset(tile.matrix, RANGE, gemm.row_count) + min(row, gemm.row_count - 1)];
        if is_needed {
            let unscaled =
                sums[sum] * inverse_scales * Vector::new(get_f16_inverse_scale(u32::reinterpret(range) >> 23));
            accumulate_output::<f32, Const<4>, L>(output, unscaled, row, column, true, tile, gemm);
        }
    }
}

/// The index among a plane's fragments, such that neither producers nor consumers have bank conflicts.
#[cube]
fn swizzle_index(group: usize, member: usize) -> usize {
    8 * member + (group + 2 * member) % 8
}

/// The scales of four channels from `first`, or their reciprocals.
#[cube]
fn load_scales(
    means: &[f32], first: usize, tile: &GemmTile, gemm: &GemmArgs, #[comptime] config: GemmConfig,
    #[comptime] is_inverse: bool,
) -> Quad {
    let mut scales = load_channel_means::<f32, Const<4>>(means, RANGE, first, tile, gemm, config);
    #[unroll]
    for i in 0..4usize {
        let exponent = u32::reinterpret(scales.extract(i)) >> 23;
        scales.insert(i, if comptime![is_inverse] { get_f16_inverse_scale(exponent) } else { get_f16_scale(exponent) });
    }
    scales
}
