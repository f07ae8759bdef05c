//! Dividing the vectors of a call among cubes or cores.

use dspk_core::{Buffer, Capabilities, Device, Element, LaunchGeometry, Result};
use dspk_kernels::sparse::partition::{ReductionGroup, VectorLayoutLaunch};

use super::pattern_stats::PatternStats;
use crate::tuning::sparse as tuning;

pub(super) fn select_reduction_group(capabilities: &Capabilities) -> ReductionGroup {
    let unit_count = match capabilities.cpu_core_count {
        Some(_) => 1,
        None if capabilities.plane_size == 1 => tuning::PLANELESS_REDUCTION_UNIT_COUNT,
        None => tuning::REDUCTION_UNIT_COUNT,
    };
    ReductionGroup { unit_count, plane_size: capabilities.plane_size }
}

/// The vectors of a call. Each matrix takes `system_count` / `matrix_count` consecutive systems.
#[derive(Clone, Copy)]
pub(super) struct BatchShape {
    pub system_count: usize,
    pub matrix_count: usize,
}

impl BatchShape {
    pub fn get_systems_per_matrix(self) -> usize {
        self.system_count / self.matrix_count.max(1)
    }
}

/// The host form of the kernels' `VectorLayout`.
#[derive(Clone, Copy)]
pub(super) struct VectorPartitions {
    pub row_count: usize,
    pub batch: BatchShape,
    pub partition_count: usize,
    pub partition_len: usize,
    pub group: ReductionGroup,
}

impl VectorPartitions {
    /// For `lane_count` units per row. On a GPU, each vector has at most `max_partition_count` partitions.
    pub fn new(
        device: &Device, stats: &PatternStats, batch: BatchShape, lane_count: usize, max_partition_count: usize,
    ) -> Result<Self> {
        let (group, row_count) = (select_reduction_group(device.capabilities()), stats.row_count);
        let rows_per_step = group.unit_count / lane_count;
        let partition_len = match device.capabilities().cpu_core_count {
            Some(core_count) => row_count.div_ceil(core_count).max(tuning::MIN_CPU_PARTITION_LEN),
            None => row_count.max(1).div_ceil(max_partition_count).next_multiple_of(rows_per_step),
        };
        let step_count = partition_len.div_ceil(rows_per_step);
        device.check_loop_iterations(step_count * (stats.max_row_len + 4) + tuning::MAX_PCG_PARTITION_COUNT)?;
        Ok(Self { row_count, batch, partition_count: row_count.max(1).div_ceil(partition_len), partition_len, group })
    }

    /// [Throttles](Device::throttle_launches) the queue, and returns a geometry with one group per partition.
    pub fn prepare_launch(&self, device: &Device) -> Result<LaunchGeometry> {
        device.throttle_launches()?;
        let (capabilities, group_count) = (device.capabilities(), self.batch.system_count * self.partition_count);
        Ok(match capabilities.cpu_core_count {
            Some(_) => LaunchGeometry::with_unit_per_item(capabilities, group_count),
            None => LaunchGeometry::from_cube_count(capabilities, group_count, self.group.unit_count),
        })
    }

    pub fn as_arg(&self) -> VectorLayoutLaunch {
        let Self { row_count, batch, partition_count, partition_len, .. } = *self;
        let (system_count, systems_per_matrix) = (batch.system_count, batch.get_systems_per_matrix());
        VectorLayoutLaunch { row_count, system_count, systems_per_matrix, partition_count, partition_len }
    }

    /// A buffer for each partition's partial results of `quantity_count` quantities.
    pub fn allocate_partials<T: Element>(&self, device: &Device, quantity_count: usize) -> Result<Buffer<T>> {
        Buffer::empty(device, &[quantity_count, self.batch.system_count, self.partition_count])
    }
}
