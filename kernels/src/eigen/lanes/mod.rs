//! Small matrices on a CPU: each core solves a vector of them at a time, one per lane.

mod cholesky;
mod results;

use cubecl::prelude::*;

use self::{
    cholesky::{factor_in_lanes, sort_rows},
    results::write_results,
};
use super::{
    eigenpair::pack_report,
    params::EigenParams,
    rotation::{get_threshold, needs_another_sweep},
    tiled_jacobi::{ColumnLayout, TILE_WIDTH, TileRanges, rescale_tile, sweep_tiles},
};
use crate::{
    components::{
        float_bits::splat_constant,
        indexing::{claim_item, is_any_set, scatter_lanes},
        status,
    },
    dense::cholesky::get_sizes,
};

/// Solves matrices of order up to `max_order`, which is even. Each core has `max_order` × (`max_order` + 1) vectors
/// of `scratch`, because the JIT compiles a local array of that size slowly.
#[cube(launch, launch_unchecked, address_type = "u64")]
pub fn solve_in_lanes<F: Float, N: Size>(
    input: &[F], sizes: &[u32], values: &mut [F], vectors: &mut [F], reports: &mut [u32], scratch: &mut [Vector<F, N>],
    queue: &mut [Atomic<u32>], params: &EigenParams, #[comptime] max_order: usize, #[define(F)] _float: ElemType,
) {
    let n = params.cholesky.n as usize;
    let item_count = (params.cholesky.matrix_count as usize).div_ceil(N::value());
    let mut item = claim_item(queue, item_count);
    while item < item_count {
        let first = (item * N::value()) as u32;
        // Lanes past the end of the batch repeat the last matrix, and write the same result.
        let mut matrix = Vector::<u32, N>::new(0u32);
        #[unroll]
        for lane in 0..N::value() {
            matrix.insert(lane, min(first + lane as u32, params.cholesky.matrix_count - 1));
        }
        // An odd pitch avoids cache set conflicts between columns.
        let pitch = comptime![max_order + 1];
        let layout =
            ColumnLayout { offset: 0usize, column_count: n, pitch: pitch.runtime(), vector_count: max_order.runtime() };
        let offset = UNIT_POS as usize * comptime![max_order * pitch];
        let data = &mut scratch[offset..offset + comptime![max_order * pitch]];
        let mut permutation = Array::<Vector<u32, N>>::new(max_order);
        let mut diagonal = Array::<Vector<F, N>>::new(max_order);
        let mut norms = Array::<Vector<F, N>>::new(max_order);
        let mut scales = Array::<Vector<F, N>>::new(max_order);
        let (permutation, diagonal) = (permutation.as_mut_slice(), diagonal.as_mut_slice());
        let (norms, scales) = (norms.as_mut_slice(), scales.as_mut_slice());

        let size = get_sizes(sizes, matrix, &params.cholesky);
        sort_rows::<F, N>(input, matrix, size, permutation, params.cholesky.n, max_order);
        let info =
            factor_in_lanes::<F, N>(input, matrix, size, &*permutation, data, diagonal, &params.cholesky, max_order);

        for column in 0..n {
            scales[column] = splat_constant::<F, N>(0.0f32);
        }
        let tile_count = n.div_ceil(TILE_WIDTH);
        let tiles = TileRanges { left_start: 0usize, left_end: tile_count, right_start: 0usize, right_end: tile_count };
        let mut is_active = info.status.equal(&Vector::new(status::OK));
        let mut sweep_count = Vector::<u32, N>::new(0u32);
        let mut sweep = 0u32;
        while sweep < params.max_sweeps && is_any_set(is_active) {
            sweep += 1;
            sweep_count = select_many(is_active, Vector::new(sweep), sweep_count);
            let threshold = get_threshold::<F, N>(is_active, info.attempt, params);
            let flags = sweep_tiles::<F, N, N>(data, norms, scales, &tiles, &layout, threshold, params);
            is_active = needs_another_sweep(flags);
        }
        for tile in 0..tile_count {
            rescale_tile::<F, N, N>(data, norms, scales, tile, &layout);
        }

        let column_status = write_results::<F, N>(
            values,
            vectors,
            matrix,
            data,
            &*scales,
            &*permutation,
            &*diagonal,
            &layout,
            &info,
            params,
            max_order,
        );
        scatter_lanes(reports, matrix, pack_report(info.status, is_active, column_status, info.attempt, sweep_count));
        item = claim_item(queue, item_count);
    }
}
