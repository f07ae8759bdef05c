//! Selects the kernel for a batch, and its layout. `float_bytes` is the size of an entry.

use dspk_core::Capabilities;
use dspk_kernels::{
    dense::cholesky::PANEL_WIDTH,
    eigen::{
        parallel_jacobi::{JacobiGroupLayout, MAX_UNROLLED_ROWS},
        tiled_jacobi::ACCUMULATOR_COUNT,
    },
};

use crate::tuning::eigen::*;

/// The schedule that solved a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    /// One launch, with a matrix in each lane of a CPU core's vectors.
    Lanes,
    /// One launch, with one or more matrices in the registers of each GPU plane.
    Plane,
    /// One launch, with a matrix in the registers of each GPU cube.
    Cube,
    /// Blocks of columns in global memory, with a convergence loop on the host.
    Blocked,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Schedule {
    Lanes { max_order: usize, core_count: usize },
    Registers(JacobiGroupLayout),
    Blocked(BlockSchedule),
}

/// How [`Tier::Blocked`] rotates a pair of blocks: in a GPU cube's registers, or by tiles in a CPU core's cache.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BlockSchedule {
    Registers(JacobiGroupLayout),
    Tiles { core_count: usize },
}

impl Schedule {
    pub fn to_tier(self) -> Tier {
        match self {
            Self::Lanes { .. } => Tier::Lanes,
            Self::Registers(layout) if layout.is_one_plane() => Tier::Plane,
            Self::Registers(_) => Tier::Cube,
            Self::Blocked(_) => Tier::Blocked,
        }
    }
}

pub(super) fn select_schedule(limits: &Capabilities, matrix_count: usize, n: usize, float_bytes: usize) -> Schedule {
    let single_launch = match limits.cpu_core_count {
        Some(core_count) => {
            let fills_lanes = matrix_count >= core_count * limits.get_vector_width(float_bytes) / 2;
            let max_order = if fills_lanes { MAX_BATCHED_LANES_ORDER } else { MAX_LANES_ORDER };
            (n <= max_order).then_some(Schedule::Lanes { max_order: round_up_order(n), core_count })
        }
        None => select_register_layout(limits, matrix_count, n, float_bytes).map(Schedule::Registers),
    };
    single_launch.unwrap_or_else(|| Schedule::Blocked(BlockSchedule::new(limits, matrix_count, n, float_bytes)))
}

impl BlockSchedule {
    pub fn new(limits: &Capabilities, matrix_count: usize, n: usize, float_bytes: usize) -> Self {
        if let Some(core_count) = limits.cpu_core_count {
            return Self::Tiles { core_count };
        }
        let column_len = round_up_order(n).next_multiple_of(16);
        let is_saturated = matrix_count * n >= SATURATION_COLUMN_COUNT;
        let row_count = UNIT_COLUMN_BYTES / if is_saturated { size_of::<f32>() } else { float_bytes };
        let max_row_count = MAX_UNROLLED_ROWS.min(MAX_UNIT_COLUMN_BYTES / float_bytes);
        let min_lane_count = column_len.div_ceil(max_row_count).next_power_of_two();
        let lane_count = match min_lane_count > limits.plane_size {
            true => min_lane_count.min(1 << (limits.max_unit_count / 2).ilog2()),
            false => column_len.div_ceil(row_count).next_power_of_two().max(8).min(limits.plane_size),
        };
        let max_width = MAX_BLOCK_WIDTH * if limits.has_grid_sync || limits.plane_size < 32 { 1 } else { 2 };
        let width = (MAX_BLOCK_UNIT_COUNT.min(limits.max_unit_count) / lane_count).clamp(1, max_width);
        let pair_count = (1usize << width.ilog2()).max(limits.plane_size.max(8) / lane_count).max(2);
        let layout = make_layout(limits, 1, pair_count, lane_count, column_len);
        // Only in f64 is the exchange slow enough for vectors and double buffering to be faster.
        let is_f64 = float_bytes == size_of::<f64>();
        Self::Registers(add_exchange_buffers(limits, layout, if is_f64 { 2 } else { 1 }, is_f64, float_bytes))
    }

    /// The matrices per chunk, and the padded column count and column length of each factor.
    pub fn get_workspace_shape(
        self, limits: &Capabilities, matrix_count: usize, n: usize, float_bytes: usize,
    ) -> [usize; 3] {
        let (column_multiple, pitch, chunk_multiple, chunk_bytes) = match self {
            Self::Registers(layout) => {
                let block_multiple = if n >= LONG_OPENING_BLOCK_COUNT * layout.pair_count { 4 } else { 2 };
                let chunk_bytes = MULTIPROCESSOR_CHUNK_BYTES * limits.multiprocessor_count;
                (block_multiple * layout.pair_count, layout.get_column_len(), 1, chunk_bytes)
            }
            Self::Tiles { core_count } => {
                let row_multiple = (ACCUMULATOR_COUNT * limits.get_vector_width(float_bytes)).max(PANEL_WIDTH);
                (1, n.next_multiple_of(row_multiple), core_count, CPU_CHUNK_BYTES)
            }
        };
        let column_count = n.next_multiple_of(column_multiple.max(PANEL_WIDTH));
        let limit = (chunk_bytes / (column_count * pitch * float_bytes).max(1)).max(1);
        let max_len = if limit > chunk_multiple { limit / chunk_multiple * chunk_multiple } else { limit };
        [matrix_count.div_ceil(matrix_count.div_ceil(max_len).max(1)).max(1), column_count, pitch]
    }
}

/// Rounds `n` up by at most an eighth, or to an even number, so that nearby orders share a compiled kernel.
fn round_up_order(n: usize) -> usize {
    n.next_multiple_of((n.next_power_of_two() / 16).max(2))
}

/// The layout that stores an entire matrix in registers, unless it does not fit or [`Tier::Blocked`] is faster.
fn select_register_layout(
    limits: &Capabilities, matrix_count: usize, n: usize, float_bytes: usize,
) -> Option<JacobiGroupLayout> {
    let order = round_up_order(n);
    let mut lane_count = 1;
    // With twice the lanes, a group would have `order * lane_count` units.
    while 2 * lane_count <= limits.plane_size && order * lane_count <= limits.max_unit_count.min(MAX_GROUP_UNIT_COUNT) {
        let max_row_count = match matrix_count * order * lane_count > SATURATION_UNIT_COUNT {
            true => LOW_LATENCY_ROW_COUNT.max(UNIT_COLUMN_BYTES / float_bytes),
            false if order * lane_count <= limits.plane_size => LOW_LATENCY_PLANE_ROW_COUNT,
            false => LOW_LATENCY_ROW_COUNT,
        };
        if order.div_ceil(lane_count) <= max_row_count {
            break;
        }
        lane_count *= 2;
    }
    let group_count = count_groups_per_cube(limits.plane_size, matrix_count, order / 2 * lane_count);
    let layout = make_layout(limits, group_count, order / 2, lane_count, order);
    let (width, is_underfilled) = (limits.get_vector_width(float_bytes), matrix_count <= limits.multiprocessor_count);
    let layout = add_exchange_buffers(limits, layout, width, is_underfilled, float_bytes);
    let fits = order * order * float_bytes / 4 <= MAX_MATRIX_REGISTERS && layout.is_unrolled();
    // A few large matrices are faster on many cubes, unless every round is then a launch.
    let is_underutilised = order > MAX_SMALL_BATCH_REGISTER_ORDER && matrix_count <= MAX_SMALL_BATCH_LEN;
    let is_blocked_faster = is_underutilised && (limits.has_grid_sync || limits.plane_size < 32);
    (fits && !is_blocked_faster && layout.get_cube_unit_count() <= limits.max_unit_count).then_some(layout)
}

/// The groups that fit in a plane. A large batch of groups that each use 50% to 70% of one is packed across several.
fn count_groups_per_cube(plane_size: usize, matrix_count: usize, unit_count: usize) -> usize {
    let is_wasteful = 2 * unit_count > plane_size && 10 * unit_count < 7 * plane_size;
    match plane_size {
        ..8 => 1,
        _ if is_wasteful && matrix_count * unit_count > SATURATION_UNIT_COUNT => MAX_PACKED_UNIT_COUNT / unit_count,
        _ => (plane_size / unit_count).max(1),
    }
}

fn make_layout(
    limits: &Capabilities, group_count: usize, pair_count: usize, lane_count: usize, column_len: usize,
) -> JacobiGroupLayout {
    let (row_count, plane_size) = (column_len.div_ceil(lane_count), limits.plane_size);
    let layout = JacobiGroupLayout { group_count, pair_count, lane_count, row_count, plane_size, ..Default::default() };
    let is_one_shuffle = layout.is_unrolled() && layout.get_entry_count() <= limits.max_vector_lanes;
    JacobiGroupLayout { shuffle_width: if is_one_shuffle { layout.get_entry_count() } else { 1 }, ..layout }
}

/// With `allows_double_buffering`, there are two buffers if an exchange takes one pass and shared memory suffices.
fn add_exchange_buffers(
    limits: &Capabilities, layout: JacobiGroupLayout, width: usize, allows_double_buffering: bool, float_bytes: usize,
) -> JacobiGroupLayout {
    let (vector_count, line_bytes) =
        (layout.get_entry_count().div_ceil(width), width * float_bytes * layout.get_cube_unit_count());
    // Half of the shared memory is reserved for the tables and for other cubes.
    let pass_count = vector_count.div_ceil((limits.shared_bytes / 2 / line_bytes).max(1));
    let fits = pass_count == 1 && 2 * vector_count * line_bytes <= limits.shared_bytes / 4 * 3;
    let buffer_count = if allows_double_buffering && fits && !layout.is_one_plane() { 2 } else { 1 };
    let exchange_vector_count = vector_count.div_ceil(pass_count);
    JacobiGroupLayout { exchange_vector_width: width, exchange_vector_count, buffer_count, ..layout }
}
