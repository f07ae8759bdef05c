use cubecl::{CubeCount, CubeDim};

use crate::Capabilities;

/// Units per cube on a GPU, for kernels whose units do not cooperate beyond a plane.
const DEFAULT_UNIT_COUNT: usize = 128;

/// The mapping from the units of a launch to its work items. Kernels take it at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkMapping {
    /// The number of consecutive units that share one item.
    pub lane_count: usize,
    /// Whether a unit processes a contiguous range of items, which suits a CPU core's cache.
    pub is_contiguous: bool,
}

/// The cubes and units of one launch. It may have a few more than were requested.
#[derive(Clone, Debug)]
pub struct LaunchGeometry {
    /// The grid of cubes.
    pub cube_count: CubeCount,
    /// The units of each cube.
    pub cube_dim: CubeDim,
    /// The mapping from those units to work items.
    pub mapping: WorkMapping,
}

impl LaunchGeometry {
    /// At least `cube_count` cubes of `unit_count` units, on two axes if the device's limit for one is too low.
    pub fn from_cube_count(capabilities: &Capabilities, cube_count: usize, unit_count: usize) -> Self {
        let y_count = cube_count.div_ceil(capabilities.max_cube_count).max(1);
        Self::from_grid(cube_count.div_ceil(y_count).max(1), y_count, unit_count)
    }

    /// Exactly `x_count` × `y_count` cubes of `unit_count` units. Neither may exceed the device's limit for an axis.
    pub fn from_grid(x_count: usize, y_count: usize, unit_count: usize) -> Self {
        Self {
            cube_count: CubeCount::Static(x_count as u32, y_count as u32, 1),
            cube_dim: CubeDim::new_1d(unit_count as u32),
            mapping: WorkMapping { lane_count: 1, is_contiguous: false },
        }
    }

    /// One unit for each of `item_count` items.
    pub fn with_unit_per_item(capabilities: &Capabilities, item_count: usize) -> Self {
        Self::with_lanes(capabilities, item_count, 1)
    }

    /// One cube on a CPU, whose cores take `item_count` items from a work queue.
    pub fn with_work_queue(capabilities: &Capabilities, item_count: usize) -> Self {
        let core_count = capabilities.cpu_core_count.unwrap_or(1).min(capabilities.max_unit_count);
        Self::from_cube_count(capabilities, 1, core_count.min(item_count).max(1))
    }

    /// One plane for each of `item_count` items, which is one unit on a device without planes.
    pub fn with_plane_per_item(capabilities: &Capabilities, item_count: usize) -> Self {
        Self::with_lanes(capabilities, item_count, capabilities.plane_size)
    }

    /// Assigns items to the cores round-robin, to balance work whose cost decreases with the index.
    pub fn interleave_items(mut self) -> Self {
        self.mapping.is_contiguous = false;
        self
    }

    fn with_lanes(capabilities: &Capabilities, item_count: usize, lane_count: usize) -> Self {
        let unit_count = capabilities.cpu_core_count.unwrap_or(DEFAULT_UNIT_COUNT).min(capabilities.max_unit_count);
        Self {
            mapping: WorkMapping { lane_count, is_contiguous: capabilities.cpu_core_count.is_some() },
            ..Self::from_cube_count(capabilities, (item_count * lane_count).div_ceil(unit_count), unit_count)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cube_count_over_axis_limit_uses_second_axis() {
        let capabilities = Capabilities {
            cpu_core_count: None,
            multiprocessor_count: 1,
            plane_size: 32,
            max_unit_count: 256,
            max_cube_count: 65_535,
            shared_bytes: 1 << 15,
            vector_bytes: 16,
            max_vector_lanes: 4,
            max_buffer_bytes: 1 << 31,
            max_loop_iterations: usize::MAX,
            has_grid_sync: false,
            atomic_float_bytes: 0,
            has_tensor_cores: false,
            has_float64: false,
        };
        for cubes in [1, 65_535, 65_536, 2_000_000] {
            let CubeCount::Static(x, y, 1) = LaunchGeometry::from_cube_count(&capabilities, cubes, 32).cube_count
            else {
                panic!("the grid has a third axis");
            };
            assert!(x <= 65_535 && y <= 65_535);
            assert!((cubes..cubes + y as usize).contains(&((x * y) as usize)));
        }
    }
}
