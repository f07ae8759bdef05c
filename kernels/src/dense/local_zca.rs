//! Local ZCA by eigendecomposition: gathers each channel's neighbourhood, and scatters its row of the result.
//!
//! `members` has `k` channel indices per channel, starting with that channel, and is shared by all matrices.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    indexing::{get_item_index, get_lane_index},
    reduction::reduce_sum_plane,
};

/// The extents of a batch of local fits.
#[derive(CubeLaunch, CubeType)]
pub struct NeighbourhoodShape {
    /// The number of covariances times `channel_count`.
    pub neighbourhood_count: usize,
    pub channel_count: usize,
    /// The maximum neighbourhood size. A smaller neighbourhood is padded with its centre channel.
    pub k: usize,
}

/// Copies the covariance of each neighbourhood into a `k` × `k` block.
#[cube(launch, launch_unchecked)]
pub fn gather_neighbourhoods<F: Float>(
    covariances: &[F], members: &[u32], blocks: &mut [F], shape: &NeighbourhoodShape, #[comptime] mapping: WorkMapping,
    #[define(F)] _float: ElemType,
) {
    let (n, k) = (shape.channel_count, shape.k);
    let row = get_item_index(mapping);
    let index = row / k;
    if index < shape.neighbourhood_count {
        let member_offset = index % n * k;
        let start = (index / n * n + members[member_offset + row % k] as usize) * n;
        for column in range_stepped(get_lane_index(mapping.lane_count), k, mapping.lane_count) {
            blocks[row * k + column] = covariances[start + members[member_offset + column] as usize];
        }
    }
}

/// Writes the first row of V diag(`weights`) Vᵀ for each neighbourhood into its channel's row of `matrices`.
#[cube(launch, launch_unchecked)]
pub fn scatter_centre_rows<F: Float>(
    vectors: &[F], weights: &[F], members: &[u32], sizes: &[u32], matrices: &mut [F], shape: &NeighbourhoodShape,
    #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let (n, k) = (shape.channel_count, shape.k);
    let row = get_item_index(mapping);
    let index = row / k;
    if index < shape.neighbourhood_count {
        let mut sum = F::new(0.0f32);
        for j in range_stepped(get_lane_index(mapping.lane_count), k, mapping.lane_count) {
            sum = fma(vectors[index * k * k + j] * weights[index * k + j], vectors[row * k + j], sum);
        }
        sum = reduce_sum_plane::<F>(sum, mapping.lane_count);
        if get_lane_index(mapping.lane_count) == 0 && row % k < sizes[index] as usize {
            matrices[index * n + members[index % n * k + row % k] as usize] = sum;
        }
    }
}

/// Zeroes the `len` entries of `matrices`, of which a fit writes only those within a neighbourhood.
#[cube(launch, launch_unchecked)]
pub fn fill_zeros<F: Float>(
    matrices: &mut [F], len: usize, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    if get_item_index(mapping) < len {
        matrices[get_item_index(mapping)] = F::new(0.0f32);
    }
}
