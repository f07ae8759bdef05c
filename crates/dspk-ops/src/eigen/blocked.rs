//! The host loop of the blocked eigensolver.

use std::ops::Range;

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::{
    dense::cholesky::{LARGE_ROTATION_SWEEPS, NOT_ORTHOGONAL_SWEEPS},
    eigen::{
        blocked::{
            results::{EIGENPAIR_LEN, compute_eigenpairs, write_sorted},
            sorting::{copy_columns_to_scratch, permute_columns},
            sweep::{SweepScheduleLaunch, rotate_block_pairs_cpu, rotate_block_pairs_gpu},
        },
        tiled_jacobi::TILE_WIDTH,
    },
};

use super::{results::EigenBuffers, schedule::BlockSchedule, settings::EigenSettings};
use crate::{
    cholesky::workspace::CholeskyWorkspace,
    launch::launch,
    tuning::eigen::{LONG_OPENING_BLOCK_COUNT, MIN_GPU_SWEEP_COUNT, MIN_SORTED_BLOCK_COUNT, UNSORTED_SWEEP_COUNT},
};

pub(super) struct BlockedSolver<F> {
    schedule: BlockSchedule,
    workspace: CholeskyWorkspace<F>,
    /// Column norms and sort keys during the sweeps, and eigenpairs after them.
    column_values: Buffer<F>,
}

impl<F: Real> BlockedSolver<F> {
    pub fn new(device: &Device, matrix_count: usize, n: usize, schedule: BlockSchedule) -> Result<Self> {
        let shape = schedule.get_workspace_shape(device.capabilities(), matrix_count, n, size_of::<F>());
        let column_values = Buffer::empty(device, &[shape[0], shape[1], EIGENPAIR_LEN])?;
        Ok(Self { schedule, workspace: CholeskyWorkspace::new(device, shape, n)?, column_values })
    }

    pub fn solve_batch(&self, input: &Buffer<F>, buffers: &EigenBuffers<F>, settings: &EigenSettings) -> Result<()> {
        let is_cpu = input.device().capabilities().cpu_core_count.is_some();
        let count_flagged_sweeps = |words: &[u32]| words[NOT_ORTHOGONAL_SWEEPS].min(words[LARGE_ROTATION_SWEEPS]);
        for chunk in self.workspace.iterate_chunks(settings.cholesky.matrix_count) {
            self.workspace.factor_chunk(input, &buffers.sizes, &chunk, &settings.cholesky)?;
            for sweep in 0..settings.options.max_sweeps {
                self.run_sweep(sweep, &chunk, settings)?;
                if (is_cpu || sweep + 1 >= MIN_GPU_SWEEP_COUNT)
                    && self.workspace.read_progress(&chunk, count_flagged_sweeps)?.iter().all(|&count| count <= sweep)
                {
                    break;
                }
            }
            self.write_results(buffers, &chunk, settings);
        }
        Ok(())
    }

    fn run_sweep(&self, sweep: u32, chunk: &Range<usize>, settings: &EigenSettings) -> Result<()> {
        let (workspace, device) = (&self.workspace, self.column_values.device());
        let (capabilities, n) = (device.capabilities(), settings.cholesky.n);
        let block_count = match self.schedule {
            BlockSchedule::Registers(layout) => workspace.column_count / layout.pair_count,
            BlockSchedule::Tiles { core_count } => 2 * (core_count / chunk.len()).min(n / (4 * TILE_WIDTH)).max(1),
        };
        let opening_len = match block_count {
            ..MIN_SORTED_BLOCK_COUNT => 0,
            LONG_OPENING_BLOCK_COUNT.. if block_count % 4 == 0 => 7,
            _ => 3,
        };
        let get_step = |sweep: usize| sweep * block_count + sweep.saturating_sub(UNSORTED_SWEEP_COUNT) * opening_len;
        let steps = get_step(sweep as usize)..get_step(sweep as usize + 1);
        let pair_count = chunk.len() * block_count / 2;
        if steps.len() > block_count {
            self.sort_columns(sweep, chunk, settings);
        }
        let is_fused = capabilities.has_grid_sync && matches!(self.schedule, BlockSchedule::Registers(_));
        // Without grid synchronisation, each step is a launch, and a GPU counts the steps itself.
        let (launch_steps, Range { start, end }) = if is_fused { (0..1, steps) } else { (steps, 0..1) };
        for step in launch_steps {
            let [factor, scales] = [&workspace.factor, &workspace.deferred_scales].map(Buffer::as_arg);
            let (progress, chunk) = (workspace.progress.as_arg(), workspace.to_chunk_arg(chunk));
            let schedule = SweepScheduleLaunch { block_count, opening_len, unsorted_sweep_count: UNSORTED_SWEEP_COUNT };
            let (params, float) = (settings.to_params::<F>(), F::elem_type());
            if let BlockSchedule::Registers(layout) = self.schedule {
                let (cube_count, counters) = ((end - start) * pair_count, workspace.counters.as_arg());
                let geometry = LaunchGeometry::from_cube_count(capabilities, cube_count, layout.get_cube_unit_count());
                let width = capabilities.get_dividing_vector_width(size_of::<F>(), layout.row_count);
                // In bounds: a factor is `block_count` blocks of the layout's pair count and column length.
                launch!(
                    device,
                    geometry,
                    rotate_block_pairs_gpu(
                        width, progress, counters, factor, scales, start, end, schedule, chunk, params, layout,
                        is_fused, float
                    )
                );
            } else {
                let geometry = LaunchGeometry::with_unit_per_item(capabilities, pair_count).interleave_items();
                let (width, mapping) = (capabilities.get_vector_width(size_of::<F>()), geometry.mapping);
                let norms = self.column_values.as_arg();
                device.throttle_launches()?;
                // In bounds: the workspace's columns fill their tiles, and its pitch is a multiple of two vectors.
                launch!(
                    device,
                    geometry,
                    rotate_block_pairs_cpu(
                        width, progress, factor, norms, scales, step, schedule, chunk, params, mapping, float
                    )
                );
            }
        }
        Ok(())
    }

    fn sort_columns(&self, sweep: u32, chunk: &Range<usize>, settings: &EigenSettings) {
        let (workspace, device) = (&self.workspace, self.column_values.device());
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), chunk.len() * workspace.column_count);
        let width = device.capabilities().get_dividing_vector_width(size_of::<F>(), workspace.pitch);
        for is_permutation in [false, true] {
            let [factor, scales] = [&workspace.factor, &workspace.deferred_scales].map(Buffer::as_arg);
            let [scratch, keys] = [&workspace.schur, &self.column_values].map(Buffer::as_arg);
            let (progress, chunk) = (workspace.progress.as_arg(), workspace.to_chunk_arg(chunk));
            let (params, mapping, float) = (settings.cholesky.to_params(), geometry.mapping, F::elem_type());
            // In bounds: `scratch` has the factor's shape, `keys` has 2 floats per column, and ranks are in range.
            if is_permutation {
                launch!(
                    device,
                    geometry,
                    permute_columns(
                        width, progress, factor, scales, scratch, keys, sweep, chunk, params, mapping, float
                    )
                );
            } else {
                launch!(
                    device,
                    geometry,
                    copy_columns_to_scratch(
                        width, progress, factor, scales, scratch, keys, sweep, chunk, params, mapping, float
                    )
                );
            }
        }
    }

    fn write_results(&self, buffers: &EigenBuffers<F>, chunk: &Range<usize>, settings: &EigenSettings) {
        let (workspace, device) = (&self.workspace, self.column_values.device());
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), chunk.len() * workspace.column_count);
        // In bounds: `chunk` is within the workspace's capacity.
        launch!(
            device,
            geometry,
            compute_eigenpairs(
                workspace.factor.as_arg(),
                workspace.deferred_scales.as_arg(),
                workspace.permutation.as_arg(),
                workspace.diagonal.as_arg(),
                workspace.matrix_stats.as_arg(),
                workspace.progress.as_arg(),
                self.column_values.as_arg(),
                workspace.column_stats.as_arg(),
                workspace.to_chunk_arg(chunk),
                settings.to_params::<F>(),
                geometry.mapping,
                F::elem_type()
            )
        );
        // In bounds: the outputs have the plan's shape, and are indexed by `permutation` and by ranks below n.
        launch!(
            device,
            geometry,
            write_sorted(
                workspace.factor.as_arg(),
                workspace.permutation.as_arg(),
                workspace.matrix_stats.as_arg(),
                workspace.progress.as_arg(),
                self.column_values.as_arg(),
                workspace.column_stats.as_arg(),
                buffers.values.as_arg(),
                buffers.vectors.as_arg(),
                buffers.reports.as_arg(),
                workspace.to_chunk_arg(chunk),
                settings.to_params::<F>(),
                geometry.mapping,
                F::elem_type()
            )
        );
    }
}
