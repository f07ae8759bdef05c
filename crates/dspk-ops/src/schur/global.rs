//! The launches and the convergence loop for matrices that stay in global memory between launches.

use dspk_core::{Buffer, Capabilities, Device, LaunchGeometry, Real, Result};
use dspk_kernels::schur::{global::*, layout::*};

use super::{
    results::Schur,
    schedule::{SchurDimensions, SweepConfig, can_reduce_in_cube, count_balancing_iterations, count_sweep_iterations},
};
use crate::{launch::launch, tuning::schur::*};

pub(super) struct GlobalWorkspace<F> {
    dimensions: SchurDimensions,
    group: SchurGroupLayout,
    sweep: SweepConfig,
    pitch: usize,
    h: Buffer<F>,
    schur_vectors: Buffer<F>,
    integer_workspace: Buffer<u32>,
    records: Buffer<u32>,
}

impl<F: Real> GlobalWorkspace<F> {
    pub fn new(
        device: &Device, dimensions: SchurDimensions, group: SchurGroupLayout, sweep: SweepConfig,
    ) -> Result<Self> {
        let SchurDimensions { batch_size, n, .. } = dimensions;
        // Preparation has the longest loops: up to n rounds of isolation, and the passes of balancing.
        let plane_count = group.unit_count / group.plane_size;
        device.check_loop_iterations(n * (n + plane_count + 48) + count_balancing_iterations(n, group))?;
        let pitch = (n + 1).next_multiple_of(PADDING);
        let h = Buffer::empty(device, &[batch_size, get_dense_len(n, pitch)])?;
        let schur_vectors = Buffer::empty(device, &[batch_size * usize::from(group.computes_form), h.shape()[1]])?;
        let integer_workspace = Buffer::empty(device, &[batch_size, INTEGERS_PER_ROW * n])?;
        let records = Buffer::empty(device, &[batch_size, RECORD_LEN])?;
        Ok(Self { dimensions, group, sweep, pitch, h, schur_vectors, integer_workspace, records })
    }

    fn get_layout(&self) -> BatchLayoutLaunch {
        self.dimensions.as_arg(self.pitch, self.h.shape()[1])
    }

    /// One cube per matrix.
    fn get_geometry(&self, group: SchurGroupLayout) -> LaunchGeometry {
        LaunchGeometry::from_cube_count(self.h.device().capabilities(), self.dimensions.batch_size, group.unit_count)
    }

    pub fn decompose_batch(&self, input: &Buffer<F>, result: &Schur<F>, reports: &Buffer<u32>) -> Result<()> {
        self.reduce_to_hessenberg(input);
        self.run_sweeps()?;
        let (h, z, records) = (self.h.as_arg(), self.schur_vectors.as_arg(), self.records.as_arg());
        // In bounds: the workspace has a view and a record for each matrix, and the results have the input's shape.
        launch!(
            self.h.device(),
            self.get_geometry(self.group),
            finish_batch(1, h, z, records, result.as_outputs(reports), self.get_layout(), self.group, F::elem_type())
        );
        Ok(())
    }

    fn reduce_to_hessenberg(&self, input: &Buffer<F>) {
        let (device, n, input, batch) = (self.h.device(), self.dimensions.n, input.as_arg(), self.get_layout());
        let (h, z, records) = (self.h.as_arg(), self.schur_vectors.as_arg(), self.records.as_arg());
        if let SweepConfig { group, packed_order, is_reduced_in_shared: true } = self.sweep {
            // In bounds: the workspace has a view and a record for each matrix, and n ≤ `packed_order` ≤ `unit_count`.
            return launch!(
                device,
                self.get_geometry(group),
                reduce_batch_shared(1, input, h, z, records, batch, packed_order, group, F::elem_type())
            );
        }
        let reduces_in_cube = n <= MAX_CUBE_REDUCTION_ORDER && can_reduce_in_cube(device.capabilities(), n);
        let integers = self.integer_workspace.as_arg();
        // In bounds: the workspace has a view, integers and a record for each matrix of the input.
        launch!(
            device,
            self.get_geometry(self.group),
            prepare_batch(1, input, h, z, integers, records, batch, reduces_in_cube.into(), self.group, F::elem_type())
        );
        if !reduces_in_cube {
            self.launch_reflectors();
        }
    }

    fn launch_reflectors(&self) {
        let (device, SchurDimensions { batch_size, n, .. }) = (self.h.device(), self.dimensions);
        let plane_size = device.capabilities().plane_size;
        let is_narrow = batch_size * n >= MIN_NARROW_REFLECTION_ROW_COUNT;
        let lane_count = if is_narrow { plane_size.min(NARROW_REFLECTION_LANE_COUNT) } else { plane_size };
        let limits = Capabilities { plane_size: lane_count, ..*device.capabilities() };
        let z_row_count = n * usize::from(self.group.computes_form);
        for k in 0..n.saturating_sub(2) {
            for (is_left, h_line_count, z_line_count) in [(1, n - k - 1, z_row_count), (0, n, 0)] {
                let first_z_item = (batch_size * h_line_count).next_multiple_of(plane_size);
                let geometry = LaunchGeometry::with_plane_per_item(&limits, first_z_item + batch_size * z_line_count);
                let (h, z, batch) = (self.h.as_arg(), self.schur_vectors.as_arg(), self.get_layout());
                let (pass, mapping) = (ReflectorPassLaunch { k, is_left, first_z_item }, geometry.mapping);
                // In bounds: the workspace has a view for each matrix, and k + 2 < n.
                launch!(device, geometry, apply_reflector(1, h, z, batch, pass, mapping, self.group, F::elem_type()));
            }
        }
    }

    fn count_sweeps_per_launch(&self) -> u32 {
        let (limits, SchurDimensions { batch_size, n, .. }) = (self.h.device().capabilities(), self.dimensions);
        let wave_count = batch_size.div_ceil(4 * limits.multiprocessor_count);
        let step_count = n * wave_count * n.div_ceil(self.sweep.group.unit_count);
        let max_count = (limits.max_loop_iterations / count_sweep_iterations(n, self.sweep.group)).saturating_sub(3);
        (STEPS_PER_LAUNCH / step_count).min(max_count).max(1) as u32
    }

    /// Sweeps until every matrix has converged or reached `max_sweeps`.
    fn run_sweeps(&self) -> Result<()> {
        let SweepConfig { group, packed_order, is_reduced_in_shared } = self.sweep;
        let sweeps_per_launch = self.count_sweeps_per_launch();
        for sweep_count in (0..self.dimensions.max_sweeps).step_by(sweeps_per_launch as usize) {
            let has_tails = u32::from(sweep_count == 0 && !is_reduced_in_shared);
            let max_sweeps = sweeps_per_launch.min(self.dimensions.max_sweeps - sweep_count);
            let (h, z, records) = (self.h.as_arg(), self.schur_vectors.as_arg(), self.records.as_arg());
            // In bounds: the workspace has a view for each matrix, and a private record whose `BOTTOM` is below n.
            launch!(
                self.h.device(),
                self.get_geometry(group),
                iterate_batch(
                    1,
                    h,
                    z,
                    records,
                    self.get_layout(),
                    has_tails,
                    max_sweeps,
                    packed_order,
                    group,
                    F::elem_type()
                )
            );
            if self.records.clone().into_host()?.chunks(RECORD_LEN).all(|record| record[BOTTOM] == 0) {
                break;
            }
        }
        Ok(())
    }
}
