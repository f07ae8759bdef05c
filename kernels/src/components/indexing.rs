//! Mapping units to work items, and indexing by the lanes of a vector.

use cubecl::prelude::*;
use dspk_core::{MAX_ELEMENTS, WorkMapping};

/// The size of a vector with one lane.
pub type Single = Const<1>;

/// The index of this unit's work item. It may exceed the item count.
#[cube]
pub fn get_item_index(#[comptime] mapping: WorkMapping) -> usize {
    if comptime![mapping.is_contiguous] {
        UNIT_POS as usize * CUBE_COUNT + CUBE_POS
    } else {
        ABSOLUTE_POS / mapping.lane_count
    }
}

/// Takes the next item index from a work queue that the cores of a single cube share. A result of
/// `item_count` or more means that the queue is empty.
///
/// A static partition would wait for the core that also runs the host thread. `queue[0]` is 0 before
/// and after the launch, provided that every core calls this until the queue is empty.
#[cube]
pub fn claim_item(queue: &mut [Atomic<u32>], item_count: usize) -> usize {
    let index = queue[0].fetch_add(1u32) as usize;
    if index + 1 == item_count + CUBE_DIM as usize {
        queue[0].store(0u32);
    }
    index
}

/// This unit's index among the `lane_count` units that share its item.
#[cube]
pub fn get_lane_index(#[comptime] lane_count: usize) -> usize {
    UNIT_POS as usize % lane_count
}

/// Returns `index`, which must be a valid buffer index. Knowing that it cannot wrap, the compiler folds
/// constant offsets into the address instead of keeping a register for each.
#[cube]
pub fn assume_in_bounds(index: usize) -> usize {
    index % MAX_ELEMENTS
}

/// A scalar as a vector of one lane, for functions that are written on vectors.
#[cube]
pub fn wrap_scalar<T: Scalar>(value: T) -> Vector<T, Single> {
    Vector::new(value)
}

/// `source[index]`, lane by lane.
#[cube]
pub fn gather_lanes<T: Numeric, N: Size>(source: &[T], index: Vector<u32, N>) -> Vector<T, N> {
    let mut values = Vector::<T, N>::new(T::from_int(0));
    #[unroll]
    for lane in 0..N::value() {
        values.insert(lane, source[index.extract(lane) as usize]);
    }
    values
}

/// `target[index] = values`, lane by lane.
#[cube]
pub fn scatter_lanes<T: Numeric, N: Size>(target: &mut [T], index: Vector<u32, N>, values: Vector<T, N>) {
    #[unroll]
    for lane in 0..N::value() {
        target[index.extract(lane) as usize] = values.extract(lane);
    }
}

/// Whether any lane of `flags` is set.
#[cube]
pub fn is_any_set<N: Size>(flags: Vector<bool, N>) -> bool {
    select_many(flags, Vector::<u32, N>::new(1u32), Vector::new(0u32)).vector_sum() != 0
}
