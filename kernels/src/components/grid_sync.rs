//! Synchronisation between the cubes of one launch, which replaces a launch per step.
//!
//! A cube acquires its task index from a counter when it starts, and waits only for tasks with lower indices. Those
//! have all started, so progress does not depend on how many cubes are resident. This needs
//! [`has_grid_sync`](dspk_core::Capabilities::has_grid_sync).

use cubecl::prelude::*;

/// Spin-wait timeout, in polling iterations of about 1 µs each.
pub const SPIN_TIMEOUT_POLLS: u32 = 1 << 25;

/// The number of cubes that started before this one. `counters[0]` is 0 before and after the launch.
#[cube]
pub fn acquire_task_index(counters: &mut [Atomic<u32>]) -> usize {
    increment_counter(counters, CUBE_COUNT)
}

/// The next unclaimed task index, or `task_count` or more if there is none. `counters[0]` is 0 before and after the
/// launch, provided that every cube calls this until there is none.
#[cube]
pub fn acquire_next_task_index(counters: &mut [Atomic<u32>], task_count: usize) -> usize {
    // All units must have read the previous index before it is overwritten.
    sync_cube();
    increment_counter(counters, task_count + CUBE_COUNT)
}

/// Returns the previous value of `counters[0]` to every unit of the cube, and resets it after `call_count` calls.
#[cube]
fn increment_counter(counters: &mut [Atomic<u32>], call_count: usize) -> usize {
    let mut shared_index = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        let index = counters[0].fetch_add(1u32);
        shared_index[0] = index;
        if index as usize + 1 == call_count {
            counters[0].store(0u32);
        }
    }
    sync_cube();
    // The broadcast marks the value as uniform, which removes a divergence check from every later shuffle.
    plane_broadcast(shared_index[0], 0u32) as usize
}

/// Waits until counters `first` and `second` reach `step`, and the writes before that are visible. On a timeout,
/// returns false to unit 0.
#[cube]
pub fn wait_for_counters(counters: &[Atomic<u32>], first: usize, second: usize, step: u32) -> bool {
    let mut poll_count = 0u32;
    if UNIT_POS == 0 {
        while poll_count < SPIN_TIMEOUT_POLLS && min(counters[first].load(), counters[second].load()) < step {
            poll_count += 1;
        }
    }
    sync_storage();
    poll_count < SPIN_TIMEOUT_POLLS
}

/// Makes this cube's writes visible, and then sets counters `first` and `second` to `step`.
#[cube]
pub fn signal_counters(counters: &mut [Atomic<u32>], first: usize, second: usize, step: u32) {
    sync_storage();
    if UNIT_POS == 0 {
        counters[first].store(step);
        counters[second].store(step);
    }
}
