//! Loads and stores of results that later rows of the same launch read.
//!
//! With [`SyncMode::SyncFree`], the element type `C` is an atomic word, initialised to [`PENDING`]. A value is then
//! its own ready flag, so no fence is needed. In the other modes `C` is the float type.

use cubecl::prelude::*;

use super::level_schedule::{SPIN_TIMED_OUT, SyncMode};
use crate::components::{
    float_bits::{from_high_word, get_float_format, get_high_word, get_magnitude},
    grid_sync::SPIN_TIMEOUT_POLLS,
    indexing::{Single, wrap_scalar},
};

/// The high word of the NaN that marks an element as not yet written.
const PENDING: u32 = u32::MAX;

const POLLS_PER_TIMEOUT_CHECK: u32 = 1 << 10;

#[cube]
fn is_pending<F: Float>(value: F) -> bool {
    get_high_word::<F, Single>(wrap_scalar::<F>(value)).extract(0usize) == PENDING
}

/// The current contents of `results[index]`, which may be pending.
#[cube]
pub fn load_atomic<F: Float, C: CubePrimitive>(results: &[C], index: usize, #[comptime] mode: SyncMode) -> F {
    let format = get_float_format::<F>();
    if comptime![mode != SyncMode::SyncFree] {
        results.downcast::<F>()[index]
    } else if comptime![format.digits < 32] {
        F::reinterpret(results.downcast::<Atomic<u32>>()[index].load())
    } else {
        F::reinterpret(results.downcast::<Atomic<u64>>()[index].load())
    }
}

/// Returns the next poll count. After one timeout all waits time out, so that their durations do not accumulate.
#[cube]
fn count_poll(poll_count: u32, flags: &mut [Atomic<u32>]) -> u32 {
    let mut next_count = poll_count + 1;
    if next_count % POLLS_PER_TIMEOUT_CHECK == 0 {
        next_count = select(flags[SPIN_TIMED_OUT].load() != 0, SPIN_TIMEOUT_POLLS, next_count);
    }
    next_count
}

#[cube]
fn is_any_pending<F: Float>(values: &Array<F>, #[comptime] value_count: usize) -> bool {
    let mut max_word = 0u32.runtime();
    #[unroll]
    for i in 0..value_count {
        let word = get_high_word::<F, Single>(wrap_scalar::<F>(values[i])).extract(0usize);
        max_word = max(max_word, word);
    }
    max_word == PENDING
}

/// [`wait_for_value()`] for the `value_count` elements at `indices`. It updates the loaded `values` in place.
#[cube]
pub fn wait_for_values<F: Float, C: CubePrimitive>(
    results: &[C], indices: &Array<usize>, values: &mut Array<F>, flags: &mut [Atomic<u32>],
    #[comptime] value_count: usize, #[comptime] mode: SyncMode,
) {
    if comptime![mode == SyncMode::SyncFree] {
        let mut poll_count = 0u32.runtime();
        let mut is_waiting = is_any_pending::<F>(&*values, value_count);
        // The vote keeps the plane converged.
        while plane_any(is_waiting) && poll_count < SPIN_TIMEOUT_POLLS {
            #[unroll]
            for i in 0..value_count {
                if is_pending::<F>(values[i]) {
                    values[i] = load_atomic::<F, C>(results, indices[i], mode);
                }
            }
            is_waiting = is_any_pending::<F>(&*values, value_count);
            poll_count = count_poll(poll_count, flags);
        }
        if is_waiting {
            flags[SPIN_TIMED_OUT].store(1u32);
        }
    }
}

/// The final value of `results[index]`, for which [`load_atomic()`] returned `loaded`.
#[cube]
pub fn wait_for_value<F: Float, C: CubePrimitive>(
    results: &[C], index: usize, loaded: F, flags: &mut [Atomic<u32>], #[comptime] mode: SyncMode,
) -> F {
    let mut value = loaded;
    if comptime![mode == SyncMode::SyncFree] {
        let mut poll_count = 0u32.runtime();
        while is_pending::<F>(value) && poll_count < SPIN_TIMEOUT_POLLS {
            value = load_atomic::<F, C>(results, index, mode);
            poll_count = count_poll(poll_count, flags);
        }
        if is_pending::<F>(value) {
            flags[SPIN_TIMED_OUT].store(1u32);
        }
    }
    value
}

/// The final value of `results[index]`, which an earlier row writes.
#[cube]
pub fn load_value<F: Float, C: CubePrimitive>(
    results: &[C], index: usize, flags: &mut [Atomic<u32>], #[comptime] mode: SyncMode,
) -> F {
    wait_for_value::<F, C>(results, index, load_atomic::<F, C>(results, index, mode), flags, mode)
}

/// Sets `results[index]` to `value`. A NaN that would read as pending is stored as another NaN.
#[cube]
pub fn store_value<F: Float, C: CubePrimitive>(results: &mut [C], index: usize, value: F, #[comptime] mode: SyncMode) {
    let format = get_float_format::<F>();
    if comptime![mode == SyncMode::SyncFree] {
        let other_nan =
            from_high_word::<F, Single>(get_magnitude::<F, Single>(wrap_scalar::<F>(value))).extract(0usize);
        let stored = select(is_pending::<F>(value), other_nan, value);
        if comptime![format.digits < 32] {
            results.downcast_mut::<Atomic<u32>>()[index].store(u32::reinterpret(stored));
        } else {
            results.downcast_mut::<Atomic<u64>>()[index].store(u64::reinterpret(stored));
        }
    } else {
        let floats = results.downcast_mut::<F>();
        floats[index] = value;
    }
}

/// Marks `results[index]` as pending, for a later sync-free launch.
#[cube]
pub fn reset_to_pending<F: Float, C: CubePrimitive>(results: &mut [C], index: usize, #[comptime] mode: SyncMode) {
    let format = get_float_format::<F>();
    if comptime![mode == SyncMode::SyncFree && format.digits < 32] {
        results.downcast_mut::<Atomic<u32>>()[index].store(PENDING);
    } else if comptime![mode == SyncMode::SyncFree] {
        results.downcast_mut::<Atomic<u64>>()[index].store(u64::cast_from(PENDING) << 32u64);
    }
}
