//! Iterative refinement around PCG. All scalars stay on the device between readbacks.

use dspk_core::{Buffer, Real, Result};
use dspk_kernels::sparse::{
    pcg::{
        ALPHA, CONVERGED, ITERATION_COUNT, MATRIX_SCALE, NORM_SQUARED, RUNNING, STATE_LEN, STATUS, TARGET_NORM_SQUARED,
    },
    refinement::{NORMS_LEN, add_correction, reduce_norms, scale_residual},
};

use super::{
    arrays::fill_bits,
    convergence::{ResidualNorms, ScaledNorm},
    device_matrix::DeviceMatrix,
    flags::DeviceFlags,
    fused_pcg::{FusedPcg, select_slices},
    ic0::Factor,
    partition::BatchShape,
    pcg::{PcgIteration, RefinementStep, UnfusedPcg},
    spmv::SpmvPlan,
};
use crate::{launch::launch, tuning::sparse as tuning};

/// The vectors of a solve, in elimination order.
pub(super) struct PcgWorkspace<'a, F> {
    spmv: SpmvPlan<'a, F>,
    iteration: Box<dyn PcgIteration<F> + 'a>,
    /// A fused iteration costs almost nothing once all systems have stopped.
    is_fused: bool,
    step: RefinementStep<F>,
    rhs: Buffer<F>,
    pub x: Buffer<F>,
    is_x_zero: bool,
    /// The recent decrease per iteration of the logarithm of each system's squared residual norm.
    convergence_rates: Vec<f64>,
    maxima: Buffer<u32>,
    squares: Buffer<F>,
    matrix_scales: Buffer<F>,
}

impl<'a, F: Real> PcgWorkspace<'a, F> {
    /// Starts from x = 0.
    pub fn new(matrix: &'a DeviceMatrix<F>, factor: &'a Factor<F>, rhs: &Buffer<F>, batch: BatchShape) -> Result<Self> {
        let (analysis, device) = (&matrix.analysis, matrix.analysis.device());
        let spmv = SpmvPlan::new(matrix, batch, tuning::MAX_PCG_PARTITION_COUNT)?;
        let slices = select_slices(matrix, factor, batch.system_count);
        let iteration: Box<dyn PcgIteration<F>> = match slices {
            Some(slices) => Box::new(FusedPcg::new(matrix, factor, slices, batch)?),
            None => Box::new(UnfusedPcg::new(spmv.clone(), factor)?),
        };
        let allocate_vectors = || Buffer::empty(device, rhs.shape());
        let matrix_scales = matrix.scales.iter().copied().map(F::from_f64).collect();
        let x = allocate_vectors()?;
        fill_bits(&x, false);
        Ok(Self {
            iteration,
            is_fused: slices.is_some(),
            rhs: analysis.permute_vectors(rhs)?,
            step: RefinementStep {
                residual: allocate_vectors()?,
                correction: allocate_vectors()?,
                scratch: allocate_vectors()?,
                states: Buffer::empty(device, &[batch.system_count, STATE_LEN])?,
                flags: DeviceFlags::new(device)?,
            },
            x,
            is_x_zero: true,
            convergence_rates: vec![0.0; batch.system_count],
            maxima: spmv.partitions.allocate_partials(device, 2)?,
            squares: spmv.partitions.allocate_partials(device, 2)?,
            matrix_scales: Buffer::from_vec(device, matrix_scales, &[batch.matrix_count])?,
            spmv,
        })
    }

    /// Computes the true residual, scales it for the next refinement step, and returns its norms.
    pub fn compute_residual(&self) -> Result<Vec<ResidualNorms>> {
        let (device, partitions, float) = (self.x.device(), self.spmv.partitions, F::elem_type());
        let norms = Buffer::<F>::empty(device, &[partitions.batch.system_count, NORMS_LEN])?;
        let outputs = [&self.step.residual, &self.step.scratch];
        self.spmv.launch_residual(&self.x, self.is_x_zero, &self.rhs, outputs, &self.maxima)?;
        let ([residual, abs_sums], maxima) = (outputs.map(Buffer::as_arg), self.maxima.as_arg());
        let [scales, squares, output] = [&self.matrix_scales, &self.squares, &norms].map(Buffer::as_arg);
        let (geometry, layout, group) = (partitions.prepare_launch(device)?, partitions.as_arg(), partitions.group);
        // In bounds: there are vectors and norms per system, a scale per matrix, and two partials per partition.
        launch!(
            device,
            geometry,
            scale_residual(residual, abs_sums, maxima, scales, squares, output, layout, group, float)
        );
        let (geometry, layout) = (partitions.prepare_launch(device)?, partitions.as_arg());
        // In bounds: there are norms per system, and two partial sums per partition.
        launch!(device, geometry, reduce_norms(self.squares.as_arg(), norms.as_arg(), layout, group, float));
        let to_norm = |fields: &[F]| ScaledNorm { scale: fields[0].into(), value: fields[1].into().sqrt() };
        let to_norms = |fields: &[F]| ResidualNorms { residual: to_norm(fields), abs_sum: to_norm(&fields[2..]) };
        Ok(norms.to_vec()?.chunks(NORMS_LEN).map(to_norms).collect())
    }

    /// x += weight × vector, for each system's element of `weights` and row of `vectors`.
    pub fn update_solution(&mut self, vectors: &Buffer<F>, weights: impl Iterator<Item = f64>) -> Result<()> {
        let (device, partitions) = (self.x.device(), self.spmv.partitions);
        let weights = Buffer::from_vec(device, weights.map(F::from_f64).collect(), &[partitions.batch.system_count])?;
        let [x, vectors, weights] = [&self.x, vectors, &weights].map(Buffer::as_arg);
        let (geometry, layout) = (partitions.prepare_launch(device)?, partitions.as_arg());
        // In bounds: there are two vectors and a weight per system.
        launch!(device, geometry, add_correction(x, vectors, weights, layout, partitions.group, F::elem_type()));
        self.is_x_zero = false;
        Ok(())
    }

    /// Runs PCG on each system that has a factor in `reductions`, until its residual has decreased by that factor or
    /// for `max_iterations`, and adds the correction to x. Returns each system's status and iteration count.
    pub fn run_refinement_step(
        &mut self, norms: &[ResidualNorms], reductions: &[Option<f64>], max_iterations: usize,
    ) -> Result<Vec<(f32, usize)>> {
        let (matrix, batch) = (self.spmv.matrix, self.spmv.partitions.batch);
        let get_matrix_scale = |system: usize| matrix.scales[system / batch.get_systems_per_matrix()];
        let mut states = vec![F::zero(); batch.system_count * STATE_LEN];
        for (system, state) in states.chunks_mut(STATE_LEN).enumerate() {
            let (norm, reduction) = (norms[system].residual.value, reductions[system]);
            state[STATUS] = F::from_f64(f64::from(if reduction.is_some() { RUNNING } else { CONVERGED }));
            state[NORM_SQUARED] = F::from_f64(norm.powi(2));
            state[TARGET_NORM_SQUARED] = F::from_f64((norm * reduction.unwrap_or(1.0)).powi(2));
            state[ALPHA] = F::from_f64(f64::from(reduction.is_some()));
            state[MATRIX_SCALE] = F::from_f64(get_matrix_scale(system));
        }
        self.step.states.write(states.clone())?;
        self.iteration.enqueue_iteration(&self.step, true)?;
        let (mut completed_count, mut queue_depth) = (0, self.select_queue_depth(&states, 0).min(max_iterations));
        while queue_depth > 0 {
            for index in 0..queue_depth {
                self.iteration.enqueue_iteration(&self.step, false)?;
                if index % tuning::ITERATIONS_PER_FLUSH == 0 {
                    self.x.device().flush()?;
                }
            }
            completed_count += queue_depth;
            let previous_states = std::mem::replace(&mut states, self.step.flags.read_results(&self.step.states)?);
            let state_pairs = previous_states.chunks(STATE_LEN).zip(states.chunks(STATE_LEN));
            for (rate, (previous, state)) in self.convergence_rates.iter_mut().zip(state_pairs) {
                let iteration_count: f64 = (state[ITERATION_COUNT] - previous[ITERATION_COUNT]).into();
                if iteration_count > 0.0 {
                    *rate = (previous[NORM_SQUARED] / state[NORM_SQUARED]).into().ln() / iteration_count;
                }
            }
            queue_depth = self.select_queue_depth(&states, completed_count).min(max_iterations - completed_count);
        }

        let get_weight = |i: usize| reductions[i].map_or(0.0, |_| get_matrix_scale(i) / norms[i].residual.scale);
        self.update_solution(&self.step.correction.clone(), (0..batch.system_count).map(get_weight))?;
        let to_result = |state: &[F]| (state[STATUS].into() as f32, state[ITERATION_COUNT].into() as usize);
        Ok(states.chunks(STATE_LEN).map(to_result).collect())
    }

    /// The iterations to queue before the next readback, after `completed_count` in this step. A readback drains the
    /// queue, but iterations after convergence are wasted.
    fn select_queue_depth(&self, states: &[F], completed_count: usize) -> usize {
        let (fraction, margin, limit) = if self.x.device().capabilities().cpu_core_count.is_some() {
            (1.0, 1, 1)
        } else if self.is_fused {
            let limit = tuning::INITIAL_FUSED_QUEUE_DEPTH + completed_count;
            (1.0, tuning::FUSED_ITERATION_MARGIN, limit.min(tuning::MAX_FUSED_QUEUE_DEPTH))
        } else {
            let limit = 1 + tuning::UNFUSED_QUEUE_GROWTH * completed_count;
            (tuning::UNFUSED_QUEUE_FRACTION, 1, limit.min(tuning::MAX_UNFUSED_QUEUE_DEPTH))
        };
        let estimate_depth = |(state, &rate): (&[F], &f64)| {
            let log_ratio = (state[NORM_SQUARED] / state[TARGET_NORM_SQUARED]).into().ln();
            let predicted_count = if rate > 0.0 { log_ratio / rate } else { f64::INFINITY };
            ((fraction * predicted_count) as usize).saturating_add(margin).min(limit)
        };
        let systems = states.chunks(STATE_LEN).zip(&self.convergence_rates);
        systems.filter(|(state, _)| state[STATUS].into() == f64::from(RUNNING)).map(estimate_depth).max().unwrap_or(0)
    }
}
