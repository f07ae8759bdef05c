//! The interface of a PCG iteration, and its unfused implementation, which serves any pattern and schedule.

use dspk_core::{Buffer, Real, Result};
use dspk_kernels::sparse::pcg::{DirectionInputsLaunch, sum_squares, update_residual, update_search_direction};

use super::{csr::Uplo, flags::DeviceFlags, ic0::Factor, spmv::SpmvPlan, trsv::TrsvPlan};
use crate::launch::launch;

/// The buffers of one refinement step, in which PCG solves A `correction` = `residual`.
pub(super) struct RefinementStep<F> {
    pub residual: Buffer<F>,
    pub correction: Buffer<F>,
    /// Vectors that are not preserved between refinement steps.
    pub scratch: Buffer<F>,
    pub states: Buffer<F>,
    pub flags: DeviceFlags,
}

pub(super) trait PcgIteration<F> {
    /// Queues one iteration. With `is_initial`, it sets the correction to 0 and computes the first direction instead.
    fn enqueue_iteration(&mut self, step: &RefinementStep<F>, is_initial: bool) -> Result<()>;
}

pub(super) struct UnfusedPcg<'a, F> {
    spmv: SpmvPlan<'a, F>,
    forward: TrsvPlan<'a, F>,
    backward: TrsvPlan<'a, F>,
    direction: Buffer<F>,
    preconditioned: Buffer<F>,
    /// The partial sums of pᵀ A p and later of ρ, and those of rᵀ r.
    dots: Buffer<F>,
    squares: Buffer<F>,
    /// The index of the latest ρ in each state.
    rho_index: usize,
}

impl<'a, F: Real> UnfusedPcg<'a, F> {
    pub fn new(spmv: SpmvPlan<'a, F>, factor: &'a Factor<F>) -> Result<Self> {
        let (device, partitions) = (factor.analysis.device(), spmv.partitions);
        let system_count = partitions.batch.system_count;
        Ok(Self {
            spmv,
            forward: TrsvPlan::new(factor, Uplo::Lower, system_count)?,
            backward: TrsvPlan::new(factor, Uplo::Upper, system_count)?,
            direction: Buffer::empty(device, &[system_count, partitions.row_count])?,
            preconditioned: Buffer::empty(device, &[system_count, partitions.row_count])?,
            dots: partitions.allocate_partials(device, 1)?,
            squares: partitions.allocate_partials(device, 1)?,
            rho_index: 0,
        })
    }
}

impl<F: Real> PcgIteration<F> for UnfusedPcg<'_, F> {
    fn enqueue_iteration(&mut self, step: &RefinementStep<F>, is_initial: bool) -> Result<()> {
        let (device, partitions, rho_index) = (step.states.device(), self.spmv.partitions, self.rho_index);
        let (group, float) = (partitions.group, F::elem_type());
        if !is_initial {
            self.spmv.launch(&self.direction, &step.scratch, Some(&self.dots))?;
            let [residual, product, dots, squares, states] =
                [&step.residual, &step.scratch, &self.dots, &self.squares, &step.states].map(Buffer::as_arg);
            // In bounds: there is a vector and a state per system, and a partial sum per partition.
            launch!(
                device,
                partitions.prepare_launch(device)?,
                update_residual(residual, product, dots, squares, states, rho_index, partitions.as_arg(), group, float)
            );
        }
        self.forward.launch(&step.residual, &step.scratch, &step.flags)?;
        let (geometry, layout) = (partitions.prepare_launch(device)?, partitions.as_arg());
        // In bounds: there is a vector per system, and a partial sum per partition.
        launch!(device, geometry, sum_squares(step.scratch.as_arg(), self.dots.as_arg(), layout, group, float));
        self.backward.launch(&step.scratch, &self.preconditioned, &step.flags)?;
        let [preconditioned, rhos, squares] = [&self.preconditioned, &self.dots, &self.squares].map(Buffer::as_arg);
        let [correction, direction, states] = [&step.correction, &self.direction, &step.states].map(Buffer::as_arg);
        let inputs = DirectionInputsLaunch { preconditioned, rhos, squares, rho_index, is_initial: is_initial.into() };
        let (geometry, layout) = (partitions.prepare_launch(device)?, partitions.as_arg());
        // In bounds: there is a vector and a state per system, and a partial sum per partition.
        launch!(device, geometry, update_search_direction(inputs, correction, direction, states, layout, group, float));
        self.rho_index ^= 1;
        Ok(())
    }
}
