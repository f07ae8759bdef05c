//! Selecting a schedule, and planning its launches.

use std::ops::Range;

use dspk_core::{Capabilities, LaunchGeometry};
use dspk_kernels::sparse::{
    level_schedule::{ScheduleConfig, SyncMode},
    long_rows::CHUNK_LEN,
};

use super::{csr::Uplo, host_vectors::compute_prefix_sum, levels::Levels, pattern_stats::PatternStats};
use crate::tuning::sparse as tuning;

/// The maximum steps of one cube in a launch, which stays well below a display driver's watchdog timeout.
const MAX_STEP_COUNT: usize = 16_384;

/// How a factorisation or a triangular solve orders its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// Sync-free: one launch, in which each row spin-waits for the values that it reads.
    Relay,
    /// One launch per wide level, and on a GPU one per sequence of narrow levels.
    Levels,
    /// One core per matrix or right-hand side, which processes the rows in order.
    InOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Factor,
    Solve(Uplo),
}

impl Operation {
    fn get_uplo(self) -> Uplo {
        if let Self::Solve(uplo) = self { uplo } else { Uplo::Lower }
    }
}

/// One launch. Its fields are those of the kernels' `LevelLaunchArgs`.
#[derive(Clone, Debug)]
pub(super) struct LaunchRange {
    pub geometry: LaunchGeometry,
    pub slots: Range<usize>,
    pub partition_len: usize,
    pub first_level: usize,
    pub extra_level_count: usize,
}

/// Sync-free kernels need atomic words of `float_bytes` and forward progress of started cubes, but no fence.
/// Without `has_grid_sync` to guarantee progress, planes of 32 together with f64 distinguish desktop GPUs, which
/// provide it, from mobile GPUs, which may not. If that is wrong, a spin-wait times out and the call fails.
pub(super) fn supports_sync_free(capabilities: &Capabilities, float_bytes: usize) -> bool {
    if capabilities.has_grid_sync {
        return float_bytes <= capabilities.atomic_float_bytes;
    }
    float_bytes == size_of::<u32>() && capabilities.plane_size == 32 && capabilities.has_float64
}

/// The slots of a pattern's rows, sorted by level.
pub(super) struct LevelSchedule {
    capabilities: Capabilities,
    pub stats: PatternStats,
    /// The first slot of each level, followed by the slot count.
    pub level_offsets: Vec<u32>,
    /// The slot count of each level is a multiple of this.
    alignment: usize,
    /// Whether slot i is row i.
    pub is_identity_order: bool,
}

impl LevelSchedule {
    pub fn new(&capabilities: &Capabilities, levels: &Levels, stats: PatternStats) -> Self {
        let mut schedule =
            Self { capabilities, stats, level_offsets: Vec::new(), alignment: 1, is_identity_order: true };
        match schedule.select_schedule(size_of::<f32>(), 1) {
            Schedule::InOrder => return schedule,
            // This padding at most doubles the slot count.
            Schedule::Relay => schedule.alignment = capabilities.plane_size.min(1 << stats.mean_level_width.ilog2()),
            Schedule::Levels => {}
        }
        let padded_widths = levels.widths.iter().map(|width| width.next_multiple_of(schedule.alignment as u32));
        schedule.level_offsets = compute_prefix_sum(padded_widths);
        schedule.is_identity_order = schedule.get_slot_count() == stats.row_count && levels.row_levels.is_sorted();
        schedule
    }

    pub fn get_slot_count(&self) -> usize {
        self.level_offsets[self.stats.level_count] as usize
    }

    pub fn select_schedule(&self, float_bytes: usize, system_count: usize) -> Schedule {
        let (stats, width) = (&self.stats, self.stats.mean_level_width);
        let has_few_levels = stats.level_count <= tuning::MAX_LAUNCHED_LEVEL_COUNT;
        // The sync-free schedule does not split long rows, so one plane would process each.
        let prefers_sync_free = stats.level_count >= tuning::MIN_SYNC_FREE_LEVEL_COUNT
            && width < tuning::ROWS_PER_LAUNCH
            && !(stats.max_row_len > CHUNK_LEN && has_few_levels);
        let has_wide_levels = has_few_levels && width >= tuning::MIN_CPU_LEVEL_WIDTH;
        match self.capabilities.cpu_core_count {
            Some(core_count) if system_count.max(1) < core_count && has_wide_levels => Schedule::Levels,
            Some(_) => Schedule::InOrder,
            None if prefers_sync_free && supports_sync_free(&self.capabilities, float_bytes) => Schedule::Relay,
            None => Schedule::Levels,
        }
    }

    fn is_throughput_bound(&self, system_count: usize) -> bool {
        self.stats.mean_level_width * system_count >= tuning::SATURATION_ROW_COUNT
    }

    /// Lanes per row of `row_len` entries, when the rows saturate the device.
    pub fn select_throughput_lanes(&self, row_len: usize) -> usize {
        (row_len.next_power_of_two() / (2 * tuning::LOAD_UNROLL)).clamp(1, self.capabilities.plane_size)
    }

    pub fn plan_launches(
        &self, operation: Operation, float_bytes: usize, system_count: usize,
    ) -> (ScheduleConfig, Vec<LaunchRange>) {
        let (stats, Capabilities { plane_size, cpu_core_count, has_grid_sync, .. }) = (&self.stats, self.capabilities);
        let schedule = self.select_schedule(float_bytes, system_count);
        let mode = match schedule {
            Schedule::Relay => SyncMode::SyncFree,
            _ if cpu_core_count.is_some() => SyncMode::Sequential,
            _ => SyncMode::Barrier,
        };
        let has_plane_sync = has_grid_sync || mode == SyncMode::SyncFree;
        let merges_rows = operation == Operation::Factor && stats.has_overlap;
        let splits_long_rows = mode == SyncMode::Barrier
            && stats.has_long_rows
            && stats.level_count <= tuning::MAX_LAUNCHED_LEVEL_COUNT
            && !merges_rows;
        let is_throughput_bound = self.is_throughput_bound(system_count);
        let row_len = if splits_long_rows { stats.mean_short_row_len } else { stats.mean_row_len };
        let max_lane_count = plane_size.min(tuning::MAX_FACTOR_LANE_COUNT);
        let lane_count = match operation {
            _ if merges_rows && has_plane_sync => stats.mean_lower_len.next_power_of_two().min(max_lane_count),
            // Without a plane barrier the previous chunk's stores may not be visible, so a row must be one chunk.
            _ if merges_rows => {
                Some(stats.max_lower_len.next_power_of_two()).filter(|&len| len <= max_lane_count).unwrap_or(1)
            }
            Operation::Solve(_) if is_throughput_bound => self.select_throughput_lanes(row_len),
            _ => row_len.next_power_of_two().min(plane_size),
        };
        let config = ScheduleConfig {
            mode,
            lane_count,
            load_unroll: if mode != SyncMode::Sequential && is_throughput_bound { tuning::LOAD_UNROLL } else { 1 },
            plane_size,
            has_plane_sync,
            is_identity_order: self.is_identity_order || schedule == Schedule::InOrder,
            splits_long_rows,
            is_backward: operation.get_uplo() == Uplo::Upper,
        };
        let ranges = match (schedule, cpu_core_count) {
            _ if system_count * stats.row_count == 0 => Vec::new(),
            (Schedule::Relay, _) => vec![self.plan_sync_free(lane_count, system_count)],
            (Schedule::InOrder, _) => vec![self.plan_range_cpu(0..stats.row_count, 1, system_count)],
            (Schedule::Levels, Some(core_count)) => {
                let slots = operation.get_uplo().iterate_levels(stats.level_count).map(|level| self.get_slots(level));
                slots.map(|slots| self.plan_range_cpu(slots, core_count / system_count, system_count)).collect()
            }
            (Schedule::Levels, None) => self.plan_levels_gpu(operation, config, system_count),
        };
        (config, ranges)
    }

    fn get_slots(&self, level: usize) -> Range<usize> {
        self.level_offsets[level] as usize..self.level_offsets[level + 1] as usize
    }

    /// Launches enough cubes to load the next few levels while one is solved. More would only add polling traffic.
    fn plan_sync_free(&self, lane_count: usize, system_count: usize) -> LaunchRange {
        let Capabilities { plane_size, has_grid_sync, multiprocessor_count, .. } = self.capabilities;
        // Without grid synchronisation a plane barrier is a cube barrier, so a cube must be one plane.
        let unit_count =
            if has_grid_sync { dspk_kernels::sparse::row_exchange::SYNC_FREE_UNIT_COUNT } else { plane_size };
        let (slots, partition_len) = (0..self.get_slot_count(), self.alignment.min(plane_size / lane_count));
        let planes_per_level = (slots.len() / partition_len * system_count).div_ceil(self.stats.level_count);
        let is_saturated = self.is_throughput_bound(system_count);
        let resident_unit_count = if is_saturated { tuning::SATURATION_UNIT_COUNT } else { tuning::POLLING_UNIT_COUNT };
        let cube_count = (planes_per_level * tuning::LOOKAHEAD_LEVEL_COUNT * plane_size)
            .div_ceil(unit_count)
            .min(multiprocessor_count * (resident_unit_count / unit_count).min(tuning::MAX_RESIDENT_CUBE_COUNT));
        let geometry = LaunchGeometry::from_cube_count(&self.capabilities, cube_count, unit_count);
        LaunchRange { geometry, slots, partition_len, first_level: 0, extra_level_count: 0 }
    }

    fn plan_range_cpu(&self, slots: Range<usize>, cores_per_system: usize, system_count: usize) -> LaunchRange {
        let partition_len = slots.len().div_ceil(cores_per_system).max(1);
        let item_count = slots.len().div_ceil(partition_len) * system_count;
        let geometry = LaunchGeometry::with_unit_per_item(&self.capabilities, item_count);
        LaunchRange { geometry, slots, partition_len, first_level: 0, extra_level_count: 0 }
    }

    /// An upper bound on a unit's loop iterations for one row.
    fn estimate_row_iterations(&self, operation: Operation) -> usize {
        let len = self.stats.max_lower_len + 1;
        match operation {
            Operation::Factor if self.stats.has_overlap => len.pow(2).saturating_mul(8 * (len.ilog2() as usize + 2)),
            _ => self.stats.max_row_len + 8,
        }
    }

    /// One launch per wide level. Consecutive narrow levels are merged into a launch with one cube per system.
    fn plan_levels_gpu(&self, operation: Operation, config: ScheduleConfig, system_count: usize) -> Vec<LaunchRange> {
        let capabilities = &self.capabilities;
        let allows_large_cubes = system_count < capabilities.multiprocessor_count && capabilities.plane_size > 1;
        let unit_count = match self.stats.mean_level_width * config.lane_count {
            ..=tuning::MAX_NARROW_LEVEL_LANE_COUNT => tuning::NARROW_LEVEL_UNIT_COUNT,
            ..=tuning::MAX_MEDIUM_LEVEL_LANE_COUNT if allows_large_cubes => tuning::MEDIUM_LEVEL_UNIT_COUNT,
            _ => tuning::LEVEL_UNIT_COUNT,
        };
        let unit_count = unit_count.min(1 << capabilities.max_unit_count.ilog2());
        let rows_per_step = unit_count / config.lane_count;
        let max_step_count = capabilities.max_loop_iterations / self.estimate_row_iterations(operation);
        let (mut ranges, mut remaining_steps) = (Vec::<LaunchRange>::new(), 0);
        for level in operation.get_uplo().iterate_levels(self.stats.level_count) {
            let slots = self.get_slots(level);
            let step_count = slots.len().div_ceil(rows_per_step);
            let is_narrow = !config.splits_long_rows && step_count <= tuning::STEPS_PER_LAUNCH.min(max_step_count);
            if let Some(range) = ranges.last_mut().filter(|_| is_narrow && step_count <= remaining_steps) {
                range.extra_level_count += 1;
                remaining_steps -= step_count;
            } else {
                let (partition_len, cube_count) =
                    if is_narrow { (slots.len(), 1) } else { (rows_per_step, step_count) };
                let geometry = LaunchGeometry::from_cube_count(capabilities, cube_count * system_count, unit_count);
                ranges.push(LaunchRange { geometry, slots, partition_len, first_level: level, extra_level_count: 0 });
                remaining_steps = if is_narrow { max_step_count.min(MAX_STEP_COUNT) - step_count } else { 0 };
            }
        }
        ranges
    }
}
