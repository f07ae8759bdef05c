//! Level scheduling: units visit each row after the rows that it depends on.
//!
//! The rows of a level are independent. A *slot* is a position in the list of rows sorted by level.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::NONE;
use crate::components::{grid_sync::acquire_next_task_index, indexing::get_item_index};

/// The length of `flags`, which is zero-initialised. `flags[0]` is the task counter of a sync-free launch.
pub const FLAG_COUNT: usize = 4;
/// A spin-wait timed out.
pub const SPIN_TIMED_OUT: usize = 1;
/// The device skipped loop iterations.
pub const LOOP_LIMIT_EXCEEDED: usize = 2;
/// A triangular solve produced NaN or infinity.
pub const NON_FINITE_FLAG: usize = 3;

/// How the dependencies between rows are enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SyncMode {
    /// One launch. Cubes claim slots from a counter, and each row spin-waits for the values that it reads.
    SyncFree,
    /// Several cubes process one level, or one cube processes several levels with a barrier after each.
    Barrier,
    /// Each CPU core processes a range of slots in order.
    Sequential,
}

/// The compile-time parameters of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScheduleConfig {
    pub mode: SyncMode,
    /// Consecutive units per row.
    pub lane_count: usize,
    /// Entries that a lane loads together, so that their latencies overlap.
    pub load_unroll: usize,
    pub plane_size: usize,
    /// Whether a plane barrier is independent of other planes.
    pub has_plane_sync: bool,
    /// Whether slot i is row i.
    pub is_identity_order: bool,
    /// Whether a preceding launch sums the chunks of long rows.
    pub splits_long_rows: bool,
    /// Whether the levels are visited in descending order.
    pub is_backward: bool,
}

impl ScheduleConfig {
    pub fn is_sync_free(self) -> bool {
        self.mode == SyncMode::SyncFree
    }

    pub fn get_address_type(self) -> AddressType {
        if self.mode == SyncMode::Sequential { AddressType::U64 } else { AddressType::U32 }
    }
}

/// Writes each row to its slot of `slot_rows`: its level's offset plus its rank in that level.
#[cube(launch, launch_unchecked)]
pub fn sort_rows_by_level(
    levels: &[u32], ranks: &[u32], level_offsets: &[u32], slot_rows: &mut [u32], row_count: usize,
    #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < row_count {
        slot_rows[(level_offsets[levels[row] as usize] + ranks[row]) as usize] = row as u32;
    }
}

/// The slots of one launch.
#[derive(CubeLaunch, CubeType)]
pub struct LevelLaunchArgs {
    /// The row in each slot, or [`NONE`].
    pub slot_rows: Box<[u32]>,
    /// The first slot of each level.
    pub level_offsets: Box<[u32]>,
    /// Matrices to factor, or right-hand sides to solve for.
    pub system_count: usize,
    pub systems_per_matrix: usize,
    /// The initial range of slots: one level, or all levels.
    pub begin: usize,
    pub end: usize,
    /// Slots per cube or core, or per plane in a sync-free launch.
    pub partition_len: usize,
    pub first_level: usize,
    /// Levels that the same cube processes after `first_level`.
    pub extra_level_count: usize,
}

/// Iterates over the rows of one unit.
#[derive(CubeType)]
pub struct RowIterator {
    /// The current row. It is 0 for a unit without a row, which still takes part in plane operations.
    pub row: usize,
    pub has_row: bool,
    pub system: usize,
    pub matrix: usize,
    slot: usize,
    end: usize,
    level_step: usize,
}

#[cube]
impl RowIterator {
    pub fn new(args: &LevelLaunchArgs, #[comptime] config: ScheduleConfig) -> RowIterator {
        let mut system = 0usize.runtime();
        let mut slot = 0usize.runtime();
        let mut end = 0usize.runtime();
        let mut level_step = 0usize.runtime();
        if comptime![!config.is_sync_free()] {
            let worker = if comptime![config.mode == SyncMode::Sequential] { ABSOLUTE_POS } else { CUBE_POS };
            let partition_count = (args.end - args.begin).div_ceil(args.partition_len);
            if worker / partition_count < args.system_count {
                system = worker / partition_count;
                slot = args.begin + worker % partition_count * args.partition_len;
                end = min(slot + args.partition_len, args.end);
            } else {
                level_step = args.extra_level_count;
            }
        }
        let matrix = system / args.systems_per_matrix;
        RowIterator { row: 0usize, has_row: false, system, matrix, slot, end, level_step }
    }

    /// Moves to the next row. Returns false once the cube has none left. Every unit of the cube must call it.
    pub fn advance_row(
        &mut self, args: &LevelLaunchArgs, flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
    ) -> bool {
        if comptime![config.is_sync_free()] {
            self.advance_sync_free(args, flags, config)
        } else if comptime![config.mode == SyncMode::Barrier] {
            self.advance_with_barrier(args, config)
        } else {
            let has_next = self.slot < self.end;
            let slot = if comptime![config.is_backward] { args.begin + args.end - 1 - self.slot } else { self.slot };
            self.load_row(args, slot, has_next, config);
            self.slot += 1;
            has_next
        }
    }

    /// Levels are padded to a multiple of `partition_len`, so the rows of a plane never wait for each other.
    fn advance_sync_free(
        &mut self, args: &LevelLaunchArgs, flags: &mut [Atomic<u32>], #[comptime] config: ScheduleConfig,
    ) -> bool {
        let plane_count = CUBE_DIM as usize / config.plane_size;
        let partition_count = args.end / args.partition_len;
        let cube_task_count = (partition_count * args.system_count).div_ceil(plane_count);
        if comptime![config.has_plane_sync] {
            sync_plane();
        }
        let cube_task = acquire_next_task_index(flags, cube_task_count);
        let plane_task = cube_task * plane_count + UNIT_POS as usize / config.plane_size;
        let partition = plane_task / args.system_count;
        let local_slot = UNIT_POS as usize % config.plane_size / config.lane_count;
        self.system = plane_task % args.system_count;
        self.matrix = self.system / args.systems_per_matrix;
        let position = partition * args.partition_len + local_slot;
        let slot = if comptime![config.is_backward] { args.end - 1 - position } else { position };
        self.load_row(args, slot, partition < partition_count && local_slot < args.partition_len, config);
        cube_task < cube_task_count
    }

    fn advance_with_barrier(&mut self, args: &LevelLaunchArgs, #[comptime] config: ScheduleConfig) -> bool {
        if self.slot >= self.end && self.level_step < args.extra_level_count {
            sync_storage();
            self.level_step += 1;
            let level = if comptime![config.is_backward] {
                args.first_level - self.level_step
            } else {
                args.first_level + self.level_step
            };
            self.slot = args.level_offsets[level] as usize;
            self.end = args.level_offsets[level + 1] as usize;
        }
        let has_next = self.slot < self.end;
        let slot = self.slot + UNIT_POS as usize / config.lane_count;
        self.load_row(args, slot, slot < self.end, config);
        self.slot += CUBE_DIM as usize / config.lane_count;
        has_next
    }

    fn load_row(&mut self, args: &LevelLaunchArgs, slot: usize, is_in_range: bool, #[comptime] config: ScheduleConfig) {
        if comptime![config.is_identity_order] {
            self.has_row = is_in_range;
            self.row = select(is_in_range, slot, 0usize);
        } else {
            let mut row = NONE.runtime();
            if is_in_range {
                row = args.slot_rows[slot];
            }
            self.has_row = row != NONE;
            self.row = select(row != NONE, row, 0u32) as usize;
        }
    }
}

/// A plane barrier, for use after divergent code. With one lane per row the barrier is unnecessary, and would
/// deadlock inside loops whose lengths differ between units.
#[cube]
pub fn reconverge_plane(#[comptime] config: ScheduleConfig) {
    if comptime![config.has_plane_sync && config.lane_count > 1] {
        sync_plane();
    }
}
