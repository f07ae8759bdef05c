//! Deterministic two-pass reductions over long vectors. Each group of units reduces one partition, and in the next
//! launch every group reduces all partial results in the same order.
//!
//! A buffer of `partials` has shape (quantities, systems, partitions).

use cubecl::prelude::*;

use crate::components::reduction::{reduce_max_units, reduce_sum_units};

/// The units that process one partition: a cube on a GPU, and one core on a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReductionGroup {
    pub unit_count: usize,
    pub plane_size: usize,
}

/// Vectors of shape (`system_count`, `row_count`), each divided into `partition_count` ranges of rows.
#[derive(CubeLaunch, CubeType)]
pub struct VectorLayout {
    pub row_count: usize,
    pub system_count: usize,
    pub systems_per_matrix: usize,
    pub partition_count: usize,
    pub partition_len: usize,
}

/// The rows `begin..end` of one system.
#[derive(CubeType)]
pub struct Partition {
    /// False for the surplus groups of a launch.
    pub is_valid: bool,
    pub system: usize,
    pub matrix: usize,
    /// The index of the first element of the system's vector.
    pub vector_offset: usize,
    pub begin: usize,
    pub end: usize,
    /// This unit's index in its group.
    pub unit: usize,
    /// Whether this unit writes the system's scalars.
    pub is_leader: bool,
    index: usize,
    pub partition_count: usize,
    system_count: usize,
}

#[cube]
impl Partition {
    /// The partition of this unit's group, in a launch with one group per partition.
    pub fn from_position(layout: &VectorLayout, #[comptime] group: ReductionGroup) -> Partition {
        let position = if comptime![group.unit_count == 1] { ABSOLUTE_POS } else { CUBE_POS };
        Partition::new(layout, position / layout.partition_count, position % layout.partition_count, group)
    }

    pub fn new(layout: &VectorLayout, system: usize, index: usize, #[comptime] group: ReductionGroup) -> Partition {
        let begin = index * layout.partition_len;
        let unit = UNIT_POS as usize % group.unit_count;
        Partition {
            is_valid: system < layout.system_count,
            system,
            matrix: system / layout.systems_per_matrix,
            vector_offset: system * layout.row_count,
            begin,
            end: min(begin + layout.partition_len, layout.row_count),
            unit,
            is_leader: begin + unit == 0,
            index,
            partition_count: layout.partition_count,
            system_count: layout.system_count,
        }
    }

    /// The index of this unit's first vector element.
    pub fn get_first_element(&self) -> usize {
        self.vector_offset + self.begin + self.unit
    }

    /// The index after the partition's last vector element.
    pub fn get_end_element(&self) -> usize {
        self.vector_offset + self.end
    }

    /// The index of the system's first partial result of `quantity`.
    pub fn get_partials_offset(&self, quantity: usize) -> usize {
        (quantity * self.system_count + self.system) * self.partition_count
    }

    pub fn write_partial_sum<F: Float>(
        &self, partials: &mut [F], quantity: usize, value: F, #[comptime] group: ReductionGroup,
    ) {
        let sum = reduce_sum_units::<F>(value, group.unit_count, group.plane_size);
        if self.unit == 0 {
            partials[self.get_partials_offset(quantity) + self.index] = sum;
        }
    }

    pub fn write_partial_max(
        &self, partials: &mut [u32], quantity: usize, value: u32, #[comptime] group: ReductionGroup,
    ) {
        let maximum = reduce_max_units::<u32>(value, group.unit_count, group.plane_size);
        if self.unit == 0 {
            partials[self.get_partials_offset(quantity) + self.index] = maximum;
        }
    }

    /// The sum of the system's partial results of `quantity`.
    pub fn reduce_sum<F: Float>(&self, partials: &[F], quantity: usize, #[comptime] group: ReductionGroup) -> F {
        let mut sum = F::new(0.0f32);
        for index in range_stepped(self.unit, self.partition_count, group.unit_count) {
            sum += partials[self.get_partials_offset(quantity) + index];
        }
        reduce_sum_units::<F>(sum, group.unit_count, group.plane_size)
    }

    /// The maximum of the system's partial results of `quantity`.
    pub fn reduce_max(&self, partials: &[u32], quantity: usize, #[comptime] group: ReductionGroup) -> u32 {
        let mut maximum = 0u32.runtime();
        for index in range_stepped(self.unit, self.partition_count, group.unit_count) {
            maximum = max(maximum, partials[self.get_partials_offset(quantity) + index]);
        }
        reduce_max_units::<u32>(maximum, group.unit_count, group.plane_size)
    }
}
