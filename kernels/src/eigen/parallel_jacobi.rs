//! Parallel one-sided Jacobi sweeps, by a group of GPU units that store the columns in registers.
//!
//! A group has `pair_count` pairs of a top and a bottom column, and `lane_count` units share the rows of each pair.
//! Only bottom columns move between rounds. The ordering is recursive: every top is rotated against every bottom, then
//! one half of the group takes the tops and the other the bottoms. An odd subgroup uses odd-even transposition.

use cubecl::prelude::*;

use super::{
    params::EigenParams,
    rotation::{ColumnNorm, LARGE_ROTATION, NOT_ORTHOGONAL, compute_rescale_factor, compute_rotation},
};
use crate::components::{
    indexing::{Single, assume_in_bounds, wrap_scalar},
    reduction::{ReductionLayout, reduce_max_units, reduce_sum_group},
};

/// Rounds after which columns are rescaled and their norms are recomputed.
const ROUNDS_PER_RESCALE: u32 = 32;

/// More rows per unit do not fit in registers, so unrolling would only slow compilation.
pub const MAX_UNROLLED_ROWS: usize = 64;

/// The partition of a cube into groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct JacobiGroupLayout {
    /// Groups per cube.
    pub group_count: usize,
    /// Column pairs per group.
    pub pair_count: usize,
    /// Units per pair: a power of two, which exceeds `plane_size` only for very long columns.
    pub lane_count: usize,
    /// Rows per unit.
    pub row_count: usize,
    pub plane_size: usize,
    /// Entries per shuffle. It divides [`Self::get_entry_count`].
    pub shuffle_width: usize,
    /// Entries per vector of the shared-memory exchange buffer.
    pub exchange_vector_width: usize,
    /// Vectors per unit in each exchange buffer.
    pub exchange_vector_count: usize,
    /// Exchange buffers. With 2 (double buffering), each exchange needs only one barrier.
    pub buffer_count: usize,
}

impl JacobiGroupLayout {
    pub fn get_group_unit_count(self) -> usize {
        self.pair_count * self.lane_count
    }

    pub fn to_group_reduction(self) -> ReductionLayout {
        ReductionLayout { group_count: self.group_count, segment_count: self.pair_count, lane_count: self.lane_count }
    }

    /// The reduction over the units of each pair.
    fn to_pair_reduction(self) -> ReductionLayout {
        let lane_count = self.lane_count.min(self.plane_size);
        let segment_count = self.lane_count / lane_count;
        ReductionLayout { group_count: self.group_count * self.pair_count, segment_count, lane_count }
    }

    /// Whether a cube is a single plane, so that shuffles suffice for every exchange.
    pub fn is_one_plane(self) -> bool {
        self.get_cube_unit_count() == self.plane_size
    }

    /// Whether several groups span several planes, to fill them.
    pub fn is_packed(self) -> bool {
        self.group_count > 1 && !self.is_one_plane()
    }

    /// A multiple of `plane_size` and of 8: software Vulkan miscompiles barriers in a partial vector of 8 units.
    pub fn get_cube_unit_count(self) -> usize {
        (self.group_count * self.get_group_unit_count()).next_multiple_of(self.plane_size.max(8))
    }

    /// The most pairs in a ring that exchanges columns by shuffles. For two, shared memory alone is faster.
    pub fn get_max_ring_len(self) -> usize {
        let pair_count = self.plane_size / self.lane_count;
        if pair_count > 2 || self.is_one_plane() { pair_count } else { 1 }
    }

    /// Whether rings are so short that a branch to skip the shuffle after each shared-memory exchange is profitable.
    pub fn has_short_rings(self) -> bool {
        !self.is_one_plane() && self.pair_count % 8 != 0
    }

    pub fn get_column_len(self) -> usize {
        self.row_count * self.lane_count
    }

    /// A unit's rows of a column, followed by the column's squared norm and deferred scale.
    pub fn get_entry_count(self) -> usize {
        self.row_count + 2
    }

    /// Vectors per exchange buffer.
    fn get_buffer_len(self) -> usize {
        self.exchange_vector_count * self.get_cube_unit_count()
    }

    pub fn is_unrolled(self) -> bool {
        self.row_count <= MAX_UNROLLED_ROWS
    }
}

/// A unit's coordinates in its cube. Its rows are `lane`, `lane + lane_count` and so on.
#[derive(CubeType)]
pub struct UnitIndices {
    pub group: usize,
    pub pair: usize,
    pub lane: usize,
    /// False for the units that pad the last plane. They read the data of group 0 and write nothing.
    pub is_member: bool,
}

#[cube]
pub fn get_unit_indices(#[comptime] layout: JacobiGroupLayout) -> UnitIndices {
    let index = UNIT_POS as usize;
    let group_unit_count = comptime![layout.get_group_unit_count()];
    let is_member = index < comptime![layout.group_count * group_unit_count];
    UnitIndices {
        group: select(is_member, index / group_unit_count, 0usize),
        pair: index % group_unit_count / layout.lane_count,
        lane: index % layout.lane_count,
        is_member,
    }
}

/// The cube index of the unit that has the same group and lane as `unit`, in `pair`.
#[cube]
fn get_source_unit(pair: usize, unit: &UnitIndices, #[comptime] layout: JacobiGroupLayout) -> usize {
    (unit.group * layout.pair_count + pair) * layout.lane_count + unit.lane
}

/// The plane lane of the unit with cube index `index`, which is in this unit's plane.
#[cube]
fn get_plane_lane(index: usize, #[comptime] layout: JacobiGroupLayout) -> u32 {
    let plane_size = comptime![layout.plane_size as u32];
    UNIT_POS_PLANE / plane_size * plane_size + index as u32 % plane_size
}

/// The union of the convergence `flags` of this unit's group. Every unit of the cube must call it.
#[cube]
pub fn reduce_convergence_flags(flags: u32, #[comptime] layout: JacobiGroupLayout) -> u32 {
    let fields = (flags & NOT_ORTHOGONAL) | ((flags & LARGE_ROTATION) << 16);
    let counts = reduce_sum_group::<u32>(fields, comptime![layout.to_group_reduction()]);
    select(counts & 0xffff != 0, NOT_ORTHOGONAL, 0u32) | select(counts >> 16 != 0, LARGE_ROTATION, 0u32)
}

/// Whether `flag`, which is uniform within each group, is set in any group of the cube.
#[cube]
pub fn is_set_in_any_group(flag: bool, #[comptime] layout: JacobiGroupLayout) -> bool {
    let mut is_set = flag;
    if comptime![layout.is_packed()] {
        let unit_count = comptime![layout.get_cube_unit_count()];
        is_set = reduce_max_units::<u32>(u32::cast_from(flag), unit_count, layout.plane_size) != 0;
    }
    // Even for one group, a vote tells the compiler that the result is uniform.
    if comptime![layout.plane_size > 1] { plane_any(is_set) } else { is_set }
}

#[cube]
fn compute_dot<F: Float>(x: &Array<F>, y: &Array<F>, #[comptime] layout: JacobiGroupLayout) -> F {
    let accumulator_count = comptime![if layout.row_count >= 16 { 4usize } else { 2usize }];
    let mut sums = Array::<F>::new(accumulator_count);
    #[unroll]
    for accumulator in 0..accumulator_count {
        sums[accumulator] = F::new(0.0f32);
    }
    #[unroll(layout.is_unrolled())]
    for row in 0..layout.row_count {
        sums[row % accumulator_count] = fma(x[row], y[row], sums[row % accumulator_count]);
    }
    let mut sum = sums[0] + sums[1];
    if comptime![accumulator_count > 2] {
        sum += sums[2] + sums[3];
    }
    reduce_sum_group::<F>(sum, comptime![layout.to_pair_reduction()])
}

#[cube]
fn load_norm<F: Float>(column: &Array<F>, #[comptime] layout: JacobiGroupLayout) -> ColumnNorm<F, Single> {
    ColumnNorm::<F, Single> {
        squared: wrap_scalar(column[layout.row_count]),
        deferred_scale: wrap_scalar(column[layout.row_count + 1]),
    }
}

#[cube]
fn store_norm<F: Float>(column: &mut Array<F>, norm: &ColumnNorm<F, Single>, #[comptime] layout: JacobiGroupLayout) {
    column[layout.row_count] = norm.squared.extract(0usize);
    column[layout.row_count + 1] = norm.deferred_scale.extract(0usize);
}

/// Applies a column's deferred scale, and recomputes its norm.
#[cube]
pub fn rescale_column<F: Float>(column: &mut Array<F>, #[comptime] layout: JacobiGroupLayout) {
    let rescaling = compute_rescale_factor::<F, Single>(wrap_scalar::<F>(column[layout.row_count + 1]));
    let factor = rescaling.factor.extract(0usize);
    #[unroll(layout.is_unrolled())]
    for row in 0..layout.row_count {
        column[row] *= factor;
    }
    let squared = wrap_scalar(compute_dot::<F>(&*column, &*column, layout));
    store_norm(column, &ColumnNorm::<F, Single> { squared, deferred_scale: rescaling.deferred_scale }, layout);
}

/// Orthogonalises the two columns. Returns the rotation's convergence flags.
#[cube]
fn rotate_pair<F: Float>(
    top: &mut Array<F>, bottom: &mut Array<F>, threshold: F, params: &EigenParams,
    #[comptime] layout: JacobiGroupLayout,
) -> u32 {
    let dot = wrap_scalar(compute_dot::<F>(&*top, &*bottom, layout));
    let (top_norm, bottom_norm) = (load_norm::<F>(&*top, layout), load_norm::<F>(&*bottom, layout));
    let rotation = compute_rotation::<F, Single>(&top_norm, &bottom_norm, dot, wrap_scalar(threshold), params);
    let top_multiplier = rotation.x_multiplier.extract(0usize);
    let bottom_multiplier = rotation.y_multiplier.extract(0usize);
    #[unroll(layout.is_unrolled())]
    for row in 0..layout.row_count {
        let old_bottom = bottom[row];
        bottom[row] = fma(bottom_multiplier, top[row], old_bottom);
        top[row] = fma(top_multiplier, old_bottom, top[row]);
    }
    store_norm(top, &rotation.x, layout);
    store_norm(bottom, &rotation.y, layout);
    rotation.convergence_flags.extract(0usize)
}

#[cube]
fn swap_columns_if<F: Float>(
    is_swapped: bool, top: &mut Array<F>, bottom: &mut Array<F>, #[comptime] layout: JacobiGroupLayout,
) {
    #[unroll(layout.is_unrolled())]
    for entry in 0..comptime![layout.get_entry_count()] {
        let old_top = top[entry];
        top[entry] = select(is_swapped, bottom[entry], old_top);
        bottom[entry] = select(is_swapped, old_top, bottom[entry]);
    }
}

/// Replaces `column` with that of unit `source`. Each shuffle queries the active mask, so wide shuffles are faster.
#[cube]
fn exchange_via_shuffle<F: Float>(column: &mut Array<F>, source: usize, #[comptime] layout: JacobiGroupLayout) {
    let lane = get_plane_lane(source, layout);
    let size!(P) = layout.shuffle_width;
    #[unroll(layout.is_unrolled())]
    for index in 0..comptime![layout.get_entry_count() / layout.shuffle_width] {
        let mut sent = Vector::<F, P>::new(F::new(0.0f32));
        #[unroll]
        for entry in 0..layout.shuffle_width {
            sent.insert(entry, column[index * layout.shuffle_width + entry]);
        }
        let received = plane_shuffle(sent, lane);
        #[unroll]
        for entry in 0..layout.shuffle_width {
            column[index * layout.shuffle_width + entry] = received.extract(entry);
        }
    }
}

/// Replaces `column` with that of unit `source`, through the exchange buffer that starts at `offset`.
#[cube]
fn exchange_via_shared_memory<F: Float>(
    column: &mut Array<F>, source: usize, offset: usize, #[comptime] layout: JacobiGroupLayout,
) {
    let unit_count = comptime![layout.get_cube_unit_count()];
    let entry_count = comptime![layout.get_entry_count()];
    let size!(L) = layout.exchange_vector_width;
    let (write_index, read_index) = (assume_in_bounds(offset + UNIT_POS as usize), assume_in_bounds(offset + source));
    let mut buffers = Shared::<[Vector<F, L>]>::new_slice(comptime![layout.buffer_count * layout.get_buffer_len()]);
    #[unroll(layout.is_unrolled())]
    for pass in 0..comptime![entry_count.div_ceil(layout.exchange_vector_count * layout.exchange_vector_width)] {
        if comptime![layout.buffer_count == 1] {
            sync_cube();
        }
        #[unroll]
        for vector in 0..layout.exchange_vector_count {
            let first = (pass * layout.exchange_vector_count + vector) * layout.exchange_vector_width;
            if first < entry_count {
                let mut sent = Vector::<F, L>::new(F::new(0.0f32));
                #[unroll]
                for entry in 0..layout.exchange_vector_width {
                    if first + entry < entry_count {
                        sent.insert(entry, column[first + entry]);
                    }
                }
                buffers[write_index + vector * unit_count] = sent;
            }
        }
        sync_cube();
        #[unroll]
        for vector in 0..layout.exchange_vector_count {
            let first = (pass * layout.exchange_vector_count + vector) * layout.exchange_vector_width;
            if first < entry_count {
                let received = buffers[read_index + vector * unit_count];
                #[unroll]
                for entry in 0..layout.exchange_vector_width {
                    if first + entry < entry_count {
                        column[first + entry] = received.extract(entry);
                    }
                }
            }
        }
    }
}

/// Rotates every top against every bottom within each subgroup of `initial_subgroup_len` pairs and, with
/// `has_all_pairs`, all other column pairs of the subgroup. It permutes the columns within their subgroup. Returns this
/// pair's convergence flags. The cube must execute a barrier before its next sweep.
#[cube]
pub fn run_sweep<F: Float>(
    top: &mut Array<F>, bottom: &mut Array<F>, initial_subgroup_len: usize, has_all_pairs: bool, threshold: F,
    unit: &UnitIndices, params: &EigenParams, #[comptime] layout: JacobiGroupLayout,
) -> u32 {
    let mut flags = 0u32;
    let mut rounds_since_rescale = ROUNDS_PER_RESCALE.runtime();
    // The pair in this plane that has the next round's bottom column.
    let mut source = unit.pair;
    let mut has_moved = true;
    let mut subgroup_len = initial_subgroup_len;
    let mut buffer_offset = 0usize;
    while subgroup_len != 0 {
        let position = unit.pair % subgroup_len;
        let first = unit.pair - position;
        let half = subgroup_len / 2;
        let is_transposition = has_all_pairs && subgroup_len % 2 == 1 && subgroup_len > 1;
        let is_split = has_all_pairs && subgroup_len % 2 == 0;
        // Bottom columns cycle within each ring of pairs in a plane, and then advance by one ring.
        let lowest_bit = subgroup_len & (!subgroup_len + 1);
        let ring_len = select(is_transposition, 1usize, min(lowest_bit, comptime![layout.get_max_ring_len()]));
        let step_count = select(is_transposition, 2 * subgroup_len, subgroup_len / ring_len);
        let next_in_ring = unit.pair - (position & (ring_len - 1)) + ((position + 1) & (ring_len - 1));
        let in_next_ring = first + (position + ring_len) % subgroup_len;
        let previous = first + (position + subgroup_len - 1) % subgroup_len;

        for step in 0..step_count {
            if rounds_since_rescale >= ROUNDS_PER_RESCALE {
                rescale_column(top, layout);
                rescale_column(bottom, layout);
                rounds_since_rescale = 0;
            }
            rounds_since_rescale += ring_len as u32;
            // This loop takes nearly all the time, and any branch in it is measurable.
            for _ in 0..ring_len {
                if comptime![layout.is_one_plane() || layout.get_max_ring_len() > 1] {
                    if comptime![!layout.has_short_rings()] || !has_moved {
                        exchange_via_shuffle(bottom, get_source_unit(source, unit, layout), layout);
                    }
                    has_moved = false;
                }
                flags |= rotate_pair::<F>(top, bottom, threshold, params, layout);
                source = next_in_ring;
            }

            let is_last = step + 1 == step_count;
            source = select(is_last, unit.pair, in_next_ring);
            if select(is_last, is_split, is_transposition) {
                let is_backward = step % 2 == 1;
                let is_at_end = is_backward && position + 1 == subgroup_len;
                swap_columns_if(select(is_transposition, !is_at_end, position >= half), top, bottom, layout);
                let in_other_half = select(position >= half, unit.pair - half, unit.pair + half);
                source = select(is_transposition, select(is_backward, previous, in_next_ring), in_other_half);
            }
            if comptime![!layout.is_one_plane()] {
                if select(is_last, is_split && step_count > 1, true) {
                    exchange_via_shared_memory(bottom, get_source_unit(source, unit, layout), buffer_offset, layout);
                    buffer_offset = comptime![(layout.buffer_count - 1) * layout.get_buffer_len()] - buffer_offset;
                    source = unit.pair;
                    has_moved = true;
                }
            }
        }
        subgroup_len = select(is_split, half, 0usize);
    }
    flags
}
