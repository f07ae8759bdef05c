//! Data exchange between the lanes of a row.
//!
//! After a spin-wait, a plane can remain diverged even past a plane barrier, and CubeCL's shuffles only reach the
//! lanes that are active. So a sync-free launch broadcasts through shared memory, which the barrier does order.

use cubecl::prelude::*;

use super::level_schedule::{ScheduleConfig, reconverge_plane};
use crate::components::indexing::get_lane_index;

/// The maximum number of units in a cube of a sync-free launch.
pub const SYNC_FREE_UNIT_COUNT: usize = 128;

/// Shared memory with one entry per unit of a sync-free launch.
#[cube]
pub fn allocate_exchange_buffer<F: Float>(#[comptime] config: ScheduleConfig) -> Shared<[F]> {
    Shared::<[F]>::new_slice(comptime![if config.is_sync_free() { SYNC_FREE_UNIT_COUNT } else { 1 }])
}

/// The `value` of `source_lane` in this row. A plane barrier must separate two calls with the same `source_lane`.
#[cube]
pub fn broadcast_in_row<F: Float>(
    value: F, source_lane: usize, exchange_buffer: &mut Shared<[F]>, #[comptime] config: ScheduleConfig,
) -> F {
    let lane = get_lane_index(config.lane_count);
    if comptime![config.is_sync_free()] {
        if lane == source_lane {
            exchange_buffer[UNIT_POS as usize] = value;
        }
        reconverge_plane(config);
        exchange_buffer[UNIT_POS as usize - lane + source_lane]
    } else {
        plane_shuffle(value, UNIT_POS_PLANE - lane as u32 + source_lane as u32)
    }
}
