//! Selecting the kernels that decompose a batch, and their layout.

use dspk_core::Capabilities;
use dspk_kernels::schur::{layout::*, multishift::SWEEPS_PER_BULGE, resident::get_shared_stride};

use crate::tuning::schur::*;

/// A badly scaled dense matrix needs about 20 passes, and a companion matrix up to 8 n.
const MAX_BALANCING_PASSES: usize = 512;

/// The schedule that decomposed a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    /// One launch, with a matrix in each lane of a CPU core's vectors.
    Lanes,
    /// One launch, with each matrix in a GPU's shared memory.
    Shared,
    /// Matrices in global memory, with a convergence loop on the host.
    Global,
}

/// How the bulges were chased. Tests assert it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepMethod {
    InPlace,
    Registers,
    Packed,
    Windowed,
}

#[derive(Clone, Copy)]
pub(super) struct SchurDimensions {
    pub batch_size: usize,
    pub n: usize,
    pub max_sweeps: u32,
}

impl SchurDimensions {
    pub fn as_arg(self, pitch: usize, view_stride: usize) -> BatchLayoutLaunch {
        BatchLayoutLaunch { batch_size: self.batch_size, n: self.n, pitch, view_stride }
    }
}

/// What a plan computes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    /// T and an orthogonal Z.
    SchurForm,
    /// T of the balanced matrix, and a non-orthogonal Z with A Z = Z T.
    BalancedForm,
    /// The eigenvalues of the balanced matrix. T and Z are empty.
    Eigenvalues,
}

/// A [`Tier`] with its parameters. `width` counts the matrices in a vector.
#[derive(Clone, Copy, Debug)]
pub(super) enum Schedule {
    Lanes { group: SchurGroupLayout, width: usize },
    Shared { group: SchurGroupLayout, max_order: usize },
    Global { group: SchurGroupLayout, sweep: SweepConfig },
}

/// The cube that sweeps a matrix of the global tier.
#[derive(Clone, Copy, Debug)]
pub(super) struct SweepConfig {
    pub group: SchurGroupLayout,
    /// The maximum order of the packed Hessenberg form in its shared memory, or 0 if it uses a window.
    pub packed_order: usize,
    /// Whether the dense matrix also fits in its shared memory, for the Hessenberg reduction.
    pub is_reduced_in_shared: bool,
}

impl Schedule {
    pub fn select_schedule(
        limits: &Capabilities, dimensions: SchurDimensions, float_size: usize, output: Output,
    ) -> Self {
        let SchurDimensions { batch_size, n, max_sweeps } = dimensions;
        let computes_form = output != Output::Eigenvalues;
        // Where loop iterations are limited, balancing uses about half of them.
        let max_passes = MAX_BALANCING_PASSES.min(limits.max_loop_iterations / (4 * n + 160));
        let max_balancing_passes = if output == Output::SchurForm { 0 } else { max_passes };
        let serial = SchurGroupLayout { computes_form, max_balancing_passes, ..new_serial_group(limits) };
        if let Some(core_count) = limits.cpu_core_count {
            let matrix_bytes = float_size * get_dense_len(n, get_odd_pitch(n)) * (1 + usize::from(computes_form));
            let max_width = 1 << (MAX_CORE_WORKSPACE_BYTES / matrix_bytes).max(1).ilog2();
            let width = batch_size.div_ceil(core_count).next_power_of_two().min(max_width);
            return Self::Lanes { group: serial, width: width.min(limits.get_vector_width(float_size)) };
        }

        let max_order = if n <= 4 { 4 } else { n.next_multiple_of(8) };
        let unit_count = if max_order <= 32 { max_order.next_power_of_two() } else { max_order.next_multiple_of(32) };
        let unit_count = if limits.plane_size < MIN_UNIT_COUNT { unit_count.max(MIN_UNIT_COUNT) } else { unit_count };
        let (memory, group_count) = (MemorySpace::Shared, (limits.plane_size / unit_count).max(1));
        let group = SchurGroupLayout { memory, unit_count, group_count, has_private_z: computes_form, ..serial };
        let cube_bytes = count_resident_bytes(max_order, float_size, group);
        let fits = cube_bytes <= limits.shared_bytes && unit_count <= limits.max_unit_count;
        // These counts are per multiprocessor.
        let cube_count = batch_size.div_ceil(group_count).div_ceil(limits.multiprocessor_count);
        let resident_cube_count = cube_count.min(limits.shared_bytes / cube_bytes);
        let resident_unit_count = resident_cube_count * group_count * unit_count;
        let has_low_occupancy =
            resident_cube_count < cube_count && resident_unit_count < MIN_RESIDENT_UNIT_COUNT && group_count == 1;
        let iteration_count = (max_sweeps as usize + 2 * n + 64).saturating_mul(count_sweep_iterations(n, group))
            + count_balancing_iterations(n, group);
        if fits && !has_low_occupancy && iteration_count <= limits.max_loop_iterations {
            // Z is in shared memory too if all cubes are still resident.
            let shared_z = SchurGroupLayout { has_private_z: false, ..group };
            let bytes =
                cube_count.saturating_mul(count_resident_bytes(max_order, float_size, shared_z) + CUBE_OVERHEAD_BYTES);
            let group = if max_order <= MAX_SHARED_Z_ORDER || bytes <= limits.shared_bytes { shared_z } else { group };
            let uses_registers = resident_unit_count < SATURATION_UNIT_COUNT;
            return Self::Shared { group: SchurGroupLayout { uses_registers, ..group }, max_order };
        }

        let windowed = new_windowed_group(limits, dimensions, float_size, serial);
        let group =
            SchurGroupLayout { memory: MemorySpace::Global, unit_count: unit_count.max(limits.plane_size), ..serial };
        let is_packed = max_order <= MAX_PACKED_ORDER
            && group.unit_count <= limits.max_unit_count
            && get_packed_len(max_order) * float_size + count_reduction_bytes(group) <= limits.shared_bytes;
        let sweep = SweepConfig {
            group: if is_packed { group } else { windowed },
            packed_order: if is_packed { max_order } else { 0 },
            is_reduced_in_shared: is_packed && fits && can_reduce_in_cube(limits, n),
        };
        Self::Global { group: windowed, sweep }
    }

    pub fn get_tier(self) -> Tier {
        match self {
            Self::Lanes { .. } => Tier::Lanes,
            Self::Shared { .. } => Tier::Shared,
            Self::Global { .. } => Tier::Global,
        }
    }

    pub fn get_sweep_method(self) -> SweepMethod {
        match self {
            Self::Global { sweep, .. } if sweep.packed_order == 0 => SweepMethod::Windowed,
            Self::Global { .. } => SweepMethod::Packed,
            Self::Shared { group, .. } if group.uses_registers => SweepMethod::Registers,
            Self::Shared { .. } | Self::Lanes { .. } => SweepMethod::InPlace,
        }
    }
}

/// The shared memory of a cube that decomposes its matrices in one launch.
fn count_resident_bytes(max_order: usize, float_size: usize, group: SchurGroupLayout) -> usize {
    let view_count = 1 + usize::from(group.computes_form && !group.has_private_z);
    let float_bytes = view_count * get_shared_stride(max_order, group) * float_size;
    group.group_count * (float_bytes + INTEGERS_PER_ROW * max_order * size_of::<u32>()) + count_reduction_bytes(group)
}

/// Whether a Hessenberg reduction in one launch is within the device's limit on loop iterations.
pub(super) fn can_reduce_in_cube(limits: &Capabilities, n: usize) -> bool {
    8 * n * n <= limits.max_loop_iterations
}

/// A cube with a window, which computes the same outputs as `serial`.
fn new_windowed_group(
    limits: &Capabilities, dimensions: SchurDimensions, float_size: usize, serial: SchurGroupLayout,
) -> SchurGroupLayout {
    let SchurDimensions { batch_size, n, .. } = dimensions;
    let is_wide = n > MAX_NARROW_WINDOW_ORDER && float_size == size_of::<f32>();
    let width = if is_wide { WIDE_WINDOW_WIDTH } else { NARROW_WINDOW_WIDTH };
    let is_idle = limits.plane_size > 1 && batch_size <= MAX_LOW_OCCUPANCY_MATRIX_COUNT * limits.multiprocessor_count;
    let cube = new_cube_group(limits, width.max(if is_idle { 2 * n } else { n }));
    let (unit_count, bulge_count) = (cube.unit_count, (cube.unit_count / width).min(width / 8));
    let height = (unit_count / 2).clamp(width, MAX_WINDOW_HEIGHT);
    let mut window = WindowLayout { width, height, bulge_count, rows_per_squared_bulge: ROWS_PER_SQUARED_BULGE };
    if window.get_shared_len() * float_size + count_reduction_bytes(cube) > limits.shared_bytes {
        window.height = width;
    }
    SchurGroupLayout { memory: MemorySpace::Global, unit_count, window, ..serial }
}

/// A cube for a matrix in global memory, with `line_count` units if the device allows.
pub(super) fn new_cube_group(limits: &Capabilities, line_count: usize) -> SchurGroupLayout {
    let max_count = 1 << MAX_UNIT_COUNT.min(limits.max_unit_count).ilog2();
    let unit_count = line_count.next_power_of_two().max(MIN_UNIT_COUNT).max(limits.plane_size).min(max_count);
    SchurGroupLayout { memory: MemorySpace::Global, unit_count, ..new_serial_group(limits) }
}

/// One unit per matrix.
pub(super) fn new_serial_group(limits: &Capabilities) -> SchurGroupLayout {
    SchurGroupLayout {
        memory: MemorySpace::Private,
        unit_count: 1,
        group_count: 1,
        plane_size: limits.plane_size,
        computes_form: true,
        max_balancing_passes: 0,
        has_private_z: false,
        uses_registers: false,
        window: WindowLayout::default(),
    }
}

/// An upper bound on the iterations of a unit's loops in one sweep.
pub(super) fn count_sweep_iterations(n: usize, group: SchurGroupLayout) -> usize {
    let bulge_count = group.window.bulge_count;
    let shift_iterations = SWEEPS_PER_BULGE * bulge_count * (4 * bulge_count + 4) * (bulge_count + 3);
    3 * n + 2 * group.unit_count / group.plane_size + 32 + shift_iterations + n * bulge_count
}

/// An upper bound on the iterations of a unit's loops in the passes of balancing.
pub(super) fn count_balancing_iterations(n: usize, group: SchurGroupLayout) -> usize {
    group.max_balancing_passes * (n + group.unit_count / group.plane_size + 16)
}

/// The shared memory of a kernel's reductions over its group: 8, and one more for balancing.
fn count_reduction_bytes(group: SchurGroupLayout) -> usize {
    (8 + usize::from(group.max_balancing_passes > 0)) * size_of::<u32>() * group.unit_count.div_ceil(group.plane_size)
}
