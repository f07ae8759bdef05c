//! PCG with two fused sweeps per iteration, on a sliced ELLPACK copy of a multicolour matrix and its factor.

use std::{mem::swap, ops::Range};

use dspk_core::{Buffer, LaunchGeometry, MAX_ELEMENTS, Real, Result};
use dspk_kernels::sparse::{
    CubePrimitive, Float,
    arrays::get_unsigned_word_type,
    fused_pcg::{SweepInputsLaunch, SweepOutputsLaunch, sweep_level, sweep_sync_free},
    fused_reduction::{SUM_COUNT, SweepConfig},
    level_schedule::SyncMode,
    sliced_ell::{PACK_LANE_COUNT, PackInputsLaunch, PackedTriangleLaunch, SLICE_HEIGHT, pack_triangle},
};

use super::{
    arrays::fill_bits,
    csr::Uplo,
    device_matrix::DeviceMatrix,
    ic0::Factor,
    level_schedule::supports_sync_free,
    partition::{BatchShape, VectorPartitions},
    pcg::{PcgIteration, RefinementStep},
    sliced_ell::SlicedEll,
};
use crate::{
    launch::launch,
    tuning::sparse::{MAX_SWEEP_LAUNCH_COUNT, MAX_SWEEP_LOAD_UNROLL},
};

/// Extra entries for the unrolled loads that extend past the last slice.
const PADDING_LEN: usize = SLICE_HEIGHT * MAX_SWEEP_LOAD_UNROLL;

/// One packed triangle, and the solution of its sweep.
struct Sweep<F> {
    columns: Buffer<u32>,
    values: Buffer<F>,
    factor: Buffer<f32>,
    /// y or p. Sync-free sweeps double-buffer it.
    solution: Buffer<F>,
    next_solution: Buffer<F>,
}

impl<F: Real> Sweep<F> {
    fn get_packed_arg<K: Float>(&self) -> PackedTriangleLaunch<K> {
        let Self { columns, values, factor, .. } = self;
        PackedTriangleLaunch { columns: columns.as_arg(), values: values.as_arg(), factor: factor.as_arg() }
    }
}

pub(super) struct FusedPcg<'a, F> {
    matrix: &'a DeviceMatrix<F>,
    factor: &'a Factor<F>,
    slices: &'a SlicedEll,
    partitions: VectorPartitions,
    forward_config: SweepConfig,
    /// 0 if one factor serves all matrices, and otherwise 1.
    factor_stride: usize,
    /// Indexed by [`Uplo`].
    sweeps: [Sweep<F>; 2],
    /// p̂ = Lᵀ p.
    transformed_direction: Buffer<F>,
    sums: Buffer<F>,
}

/// The layout for fused PCG. `None` if the pattern has none, or if the packed values would not fit a buffer or f32.
pub(super) fn select_slices<'a, F: Real>(
    matrix: &'a DeviceMatrix<F>, factor: &Factor<F>, system_count: usize,
) -> Option<&'a SlicedEll> {
    let (capabilities, matrix_count) = (matrix.analysis.device().capabilities(), matrix.get_matrix_count());
    let max_len = MAX_ELEMENTS.min(capabilities.max_buffer_bytes as usize / size_of::<F>());
    matrix.analysis.0.slices.as_ref().filter(|slices| {
        (supports_sync_free(capabilities, size_of::<F>()) || slices.level_task_counts.len() <= MAX_SWEEP_LAUNCH_COUNT)
            && [1, matrix_count].contains(&factor.reports().len())
            && !factor.is_graded
            && slices.entry_counts.iter().all(|entry_count| matrix_count * entry_count + PADDING_LEN <= max_len)
            && matrix_count * slices.get_slice_count() * SLICE_HEIGHT * PACK_LANE_COUNT <= MAX_ELEMENTS
            && system_count.max(slices.partition_count + 1) <= capabilities.max_cube_count
    })
}

impl<'a, F: Real> FusedPcg<'a, F> {
    /// `slices` is the result of [`select_slices`] for the other arguments.
    pub fn new(
        matrix: &'a DeviceMatrix<F>, factor: &'a Factor<F>, slices: &'a SlicedEll, batch: BatchShape,
    ) -> Result<Self> {
        let (device, row_count) = (matrix.analysis.device(), matrix.analysis.get_row_count());
        let is_sync_free = supports_sync_free(device.capabilities(), size_of::<F>());
        let SlicedEll { group, partition_count, partition_len, max_width, .. } = *slices;
        let forward_config = SweepConfig {
            mode: if is_sync_free { SyncMode::SyncFree } else { SyncMode::Barrier },
            group,
            load_unroll: max_width.div_ceil(max_width.div_ceil(MAX_SWEEP_LOAD_UNROLL).max(2)),
            reads_factor: !factor.is_scaled_copy_of(matrix),
            is_backward: false,
        };
        let allocate_vectors = |vector_count| Buffer::empty(device, &[vector_count, row_count]);
        let allocate_sweep = |entry_count: usize| -> Result<Sweep<F>> {
            let len = batch.matrix_count * entry_count + PADDING_LEN;
            Ok(Sweep {
                columns: Buffer::empty(device, &[entry_count + PADDING_LEN])?,
                values: Buffer::empty(device, &[len])?,
                factor: Buffer::empty(device, &[if forward_config.reads_factor { len } else { 0 }])?,
                solution: allocate_vectors(batch.system_count)?,
                next_solution: allocate_vectors(if is_sync_free { batch.system_count } else { 0 })?,
            })
        };
        let partitions = VectorPartitions { row_count, batch, partition_count, partition_len, group };
        let pcg = Self {
            matrix,
            factor,
            slices,
            partitions,
            forward_config,
            factor_stride: usize::from(factor.reports().len() > 1),
            sweeps: [allocate_sweep(slices.entry_counts[0])?, allocate_sweep(slices.entry_counts[1])?],
            transformed_direction: allocate_vectors(batch.system_count)?,
            sums: partitions.allocate_partials(device, SUM_COUNT)?,
        };
        pcg.pack_values(Uplo::Lower, &matrix.lower, &factor.lower);
        pcg.pack_values(Uplo::Upper, &matrix.upper, &factor.upper);
        fill_bits(&pcg.sums, true);
        Ok(pcg)
    }

    fn pack_values(&self, uplo: Uplo, values: &Buffer<F>, factor: &Buffer<F>) {
        let (device, matrix_count) = (values.device(), self.partitions.batch.matrix_count);
        let item_count = matrix_count * self.slices.get_slice_count() * SLICE_HEIGHT * PACK_LANE_COUNT;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), item_count);
        let inputs = PackInputsLaunch {
            triangle: self.matrix.analysis.0.get_triangle_arg(uplo, values),
            factor: factor.as_arg(),
            reciprocals: self.factor.reciprocals.as_arg(),
            slices: self.slices.as_arg(uplo),
            matrix_count,
            factor_stride: self.factor_stride,
        };
        let (packed, packs_factor) = (self.sweeps[uplo as usize].get_packed_arg(), self.forward_config.reads_factor);
        let (is_reversed, float) = (uplo == Uplo::Upper, F::elem_type());
        // In bounds: the slices are those of this pattern, and `packed` was allocated for their entries.
        launch!(device, geometry, pack_triangle(inputs, packed, is_reversed, packs_factor, geometry.mapping, float));
    }

    fn launch_sweep(&self, step: &RefinementStep<F>, uplo: Uplo, tasks: Range<usize>, is_initial: bool) -> Result<()> {
        let (device, flags, float) = (step.states.device(), step.flags.0.as_arg(), F::elem_type());
        let config = SweepConfig { is_backward: uplo == Uplo::Upper, ..self.forward_config };
        let geometry =
            LaunchGeometry::from_grid(self.partitions.batch.system_count, tasks.len(), config.group.unit_count);
        device.throttle_launches()?;
        if config.mode == SyncMode::SyncFree {
            let (inputs, outputs) = self.get_sweep_args(step, uplo, tasks.start, is_initial);
            let word = get_unsigned_word_type::<F>();
            // In bounds: every buffer was allocated for these slices and systems, and `word` is as large as `F`.
            launch!(device, geometry, sweep_sync_free(inputs, outputs, flags, config, float, word));
        } else {
            let (inputs, outputs) = self.get_sweep_args(step, uplo, tasks.start, is_initial);
            // In bounds: every buffer was allocated for these slices and systems.
            launch!(device, geometry, sweep_level(inputs, outputs, flags, config, float));
        }
        Ok(())
    }

    fn get_sweep_args<K: Float, C: CubePrimitive>(
        &self, step: &RefinementStep<F>, uplo: Uplo, first_task: usize, is_initial: bool,
    ) -> (SweepInputsLaunch<K>, SweepOutputsLaunch<K, C>) {
        let (sweep, other_sweep) = (&self.sweeps[uplo as usize], &self.sweeps[1 - uplo as usize]);
        let (rhs, last_level) = match uplo {
            Uplo::Lower => (&step.residual, self.slices.level_task_counts.len() - 1),
            Uplo::Upper => (&self.transformed_direction, 0),
        };
        let inputs = SweepInputsLaunch {
            slices: self.slices.as_arg(uplo),
            packed: sweep.get_packed_arg(),
            reciprocals: self.factor.reciprocals.as_arg(),
            diagonal: self.matrix.diagonal.as_arg(),
            vector: other_sweep.solution.as_arg(),
            layout: self.partitions.as_arg(),
            first_task,
            last_level_task: self.partitions.partition_count - self.slices.level_task_counts[last_level],
            is_initial: is_initial.into(),
            factor_stride: self.factor_stride,
        };
        let outputs = SweepOutputsLaunch {
            solution: sweep.solution.as_arg(),
            next_solution: sweep.next_solution.as_arg(),
            rhs: rhs.as_arg(),
            upper_product: step.scratch.as_arg(),
            correction: step.correction.as_arg(),
            sums: self.sums.as_arg(),
            states: step.states.as_arg(),
        };
        (inputs, outputs)
    }
}

impl<F: Real> PcgIteration<F> for FusedPcg<'_, F> {
    fn enqueue_iteration(&mut self, step: &RefinementStep<F>, is_initial: bool) -> Result<()> {
        for uplo in [Uplo::Lower, Uplo::Upper] {
            if self.forward_config.mode == SyncMode::SyncFree {
                let Sweep { solution, next_solution, .. } = &mut self.sweeps[uplo as usize];
                if is_initial {
                    fill_bits(next_solution, true);
                }
                swap(solution, next_solution);
                self.launch_sweep(step, uplo, 0..self.partitions.partition_count + 1, is_initial)?;
            } else {
                let (counts, mut first_task) = (&self.slices.level_task_counts, 0);
                for task_count in uplo.iterate_levels(counts.len()).map(|level| counts[level]).chain([1]) {
                    self.launch_sweep(step, uplo, first_task..first_task + task_count, is_initial)?;
                    first_task += task_count;
                }
            }
        }
        Ok(())
    }
}
