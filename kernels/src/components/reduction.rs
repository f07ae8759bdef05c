//! Sum and maximum reductions across units. Every unit of a reduction gets the same bits.

use cubecl::prelude::*;

use super::indexing::get_lane_index;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operator {
    Sum,
    Max,
}

/// Equal groups of consecutive units, from the start of a cube. Any units after them read the first group's result.
#[derive(Clone, Copy, Debug)]
pub struct ReductionLayout {
    pub group_count: usize,
    /// Segments per group. Their results are combined through shared memory.
    pub segment_count: usize,
    /// Units per segment, which are reduced by plane shuffles.
    pub lane_count: usize,
}

impl ReductionLayout {
    /// Groups of `unit_count` units: parts of a plane, or else a whole cube.
    pub fn from_unit_count(unit_count: usize, plane_size: usize) -> Self {
        Self { group_count: 1, segment_count: unit_count.div_ceil(plane_size), lane_count: unit_count.min(plane_size) }
    }
}

#[cube]
fn apply_operator<T: Numeric>(left: T, right: T, #[comptime] operator: Operator) -> T {
    if comptime![operator == Operator::Sum] { left + right } else { max(left, right) }
}

#[cube]
fn reduce_plane<T: Numeric>(value: T, #[comptime] lane_count: usize, #[comptime] operator: Operator) -> T {
    let mut result = value;
    #[unroll]
    for step in 0..comptime![lane_count.ilog2()] {
        result = apply_operator::<T>(result, plane_shuffle_xor(result, comptime![1u32 << step]), operator);
    }
    result
}

/// Stores the `value` of each segment's first unit in shared memory. Every unit of the cube must call it.
#[cube]
pub fn share_partials<T: Numeric>(value: T, #[comptime] layout: ReductionLayout) -> Shared<[T]> {
    let partial_count = comptime![layout.group_count * layout.segment_count];
    let mut shared_partials = Shared::<[T]>::new_slice(partial_count);
    let segment = UNIT_POS as usize / layout.lane_count;
    sync_cube();
    if get_lane_index(layout.lane_count) == 0 && segment < partial_count {
        shared_partials[segment] = value;
    }
    sync_cube();
    shared_partials
}

#[cube]
fn reduce_group<T: Numeric>(value: T, #[comptime] layout: ReductionLayout, #[comptime] operator: Operator) -> T {
    let mut result = reduce_plane::<T>(value, layout.lane_count, operator);
    if comptime![layout.segment_count > 1] {
        let shared_partials = share_partials::<T>(result, layout);
        let mut offset = 0usize;
        if comptime![layout.group_count > 1] {
            let group = UNIT_POS as usize / comptime![layout.segment_count * layout.lane_count];
            offset = select(group < layout.group_count, group * layout.segment_count, 0usize);
        }
        result = shared_partials[offset];
        for segment in 1..layout.segment_count {
            result = apply_operator::<T>(result, shared_partials[offset + segment], operator);
        }
    }
    result
}

/// The sum over `lane_count` consecutive units of a plane.
#[cube]
pub fn reduce_sum_plane<T: Numeric>(value: T, #[comptime] lane_count: usize) -> T {
    reduce_plane::<T>(value, lane_count, Operator::Sum)
}

/// The maximum over `lane_count` consecutive units of a plane.
#[cube]
pub fn reduce_max_plane<T: Numeric>(value: T, #[comptime] lane_count: usize) -> T {
    reduce_plane::<T>(value, lane_count, Operator::Max)
}

/// The sum over this unit's group. Unless a group is one segment, every unit of the cube must call it.
#[cube]
pub fn reduce_sum_group<T: Numeric>(value: T, #[comptime] layout: ReductionLayout) -> T {
    reduce_group::<T>(value, layout, Operator::Sum)
}

/// The maximum over this unit's group, with the precondition of [`reduce_sum_group()`].
#[cube]
pub fn reduce_max_group<T: Numeric>(value: T, #[comptime] layout: ReductionLayout) -> T {
    reduce_group::<T>(value, layout, Operator::Max)
}

/// The sum over `unit_count` consecutive units. More than `plane_size` must be a whole cube, all of which must call it.
#[cube]
pub fn reduce_sum_units<T: Numeric>(value: T, #[comptime] unit_count: usize, #[comptime] plane_size: usize) -> T {
    reduce_sum_group::<T>(value, comptime![ReductionLayout::from_unit_count(unit_count, plane_size)])
}

/// The maximum over `unit_count` consecutive units, with the precondition of [`reduce_sum_units()`].
#[cube]
pub fn reduce_max_units<T: Numeric>(value: T, #[comptime] unit_count: usize, #[comptime] plane_size: usize) -> T {
    reduce_max_group::<T>(value, comptime![ReductionLayout::from_unit_count(unit_count, plane_size)])
}

/// The exclusive prefix sum over `lane_count` consecutive units of a plane, and their total.
#[cube]
pub fn scan_sum_plane(value: u32, #[comptime] lane_count: usize) -> (u32, u32) {
    let mut prefix = 0u32;
    let mut total = value;
    #[unroll]
    for step in 0..comptime![lane_count.ilog2()] {
        let other = plane_shuffle_xor(total, comptime![1u32 << step]);
        prefix += select(UNIT_POS & comptime![1u32 << step] != 0, other, 0u32);
        total += other;
    }
    (prefix, total)
}
