use dspk_core::{
    Buffer, Device, Error, LaunchGeometry, Real, Result,
    checks::{check_length, check_range, check_shape},
};
use dspk_kernels::eigen::{lanes::solve_in_lanes, parallel_jacobi::JacobiGroupLayout, registers::solve_in_registers};

use super::{
    blocked::BlockedSolver,
    options::{Compute, EigenOptions},
    results::{Eigen, EigenBuffers},
    schedule::{Schedule, select_schedule},
    settings::EigenSettings,
};
use crate::{
    cholesky::settings::{CholeskySettings, Spectrum},
    launch::launch,
};

/// A [`Schedule`] with its workspace.
enum Solver<F> {
    Lanes { max_order: usize, scratch: Buffer<F>, queue: Buffer<u32> },
    Registers(JacobiGroupLayout),
    Blocked(Box<BlockedSolver<F>>),
}

/// An eigensolver for one shape. It owns its results and workspace, so a run allocates no device memory.
pub struct EigenPlan<F> {
    shape: Vec<usize>,
    settings: EigenSettings,
    solver: Solver<F>,
    buffers: EigenBuffers<F>,
    result: Eigen<F>,
}

impl<F: Real> EigenPlan<F> {
    /// Plans for matrices of `shape`: (n, n) or (batch, n, n).
    pub fn new(device: &Device, shape: &[usize], options: &EigenOptions) -> Result<Self> {
        Self::from_settings(device, shape, CholeskySettings::new::<F>(shape, Spectrum::Any, None)?, options)
    }

    /// `cholesky` must be for the same `shape`.
    pub(crate) fn from_settings(
        device: &Device, shape: &[usize], cholesky: CholeskySettings, options: &EigenOptions,
    ) -> Result<Self> {
        let (settings, capabilities) = (EigenSettings::new(cholesky, options)?, device.capabilities());
        let CholeskySettings { matrix_count, n, .. } = cholesky;
        // The longest loops are those over the eigenvectors in `apply_spectral_function`.
        device.check_loop_iterations(n * (n / 4 + 64))?;
        let has_vectors = options.compute == Compute::ValuesAndVectors;
        let buffers = EigenBuffers {
            vectors: Buffer::empty(device, if has_vectors { shape } else { &[0] })?,
            values: Buffer::empty(device, &shape[..shape.len() - 1])?,
            sizes: Buffer::empty(device, &[0])?,
            reports: Buffer::empty(device, &[matrix_count])?,
        };
        let schedule = select_schedule(capabilities, matrix_count, n.max(1), size_of::<F>());
        let solver = match schedule {
            Schedule::Lanes { max_order, core_count } => {
                let width = capabilities.get_vector_width(size_of::<F>());
                let scratch = Buffer::empty(device, &[core_count, max_order, max_order + 1, width])?;
                Solver::Lanes { max_order, scratch, queue: device.upload(&[0], &[1])? }
            }
            Schedule::Registers(layout) => Solver::Registers(layout),
            Schedule::Blocked(blocks) => Solver::Blocked(BlockedSolver::new(device, matrix_count, n, blocks)?.into()),
        };
        let (values, vectors) = (buffers.values.clone(), has_vectors.then(|| buffers.vectors.clone()));
        let result = Eigen { values, vectors, reports: Vec::new(), tier: schedule.to_tier() };
        Ok(Self { shape: shape.to_vec(), settings, solver, buffers, result })
    }

    /// Makes matrix `i` the leading `sizes[i]` × `sizes[i]` block of its n × n storage.
    pub fn with_sizes(mut self, sizes: &[usize]) -> Result<Self> {
        check_length("sizes (one per matrix)", self.settings.cholesky.matrix_count, sizes.len())?;
        for (index, &size) in sizes.iter().enumerate() {
            check_range(format_args!("sizes[{index}]"), size, 0, self.settings.cholesky.n)?;
        }
        let sizes: Vec<_> = sizes.iter().map(|&size| size as u32).collect();
        self.buffers.sizes = self.buffers.reports.device().upload_vector(&sizes)?;
        self.settings.cholesky.is_ragged = true;
        Ok(self)
    }

    /// Solves `matrices`, overwriting the previous result. A failed matrix is not an error here: see [`Eigen::check`].
    pub fn run(&mut self, matrices: &Buffer<F>) -> Result<&Eigen<F>> {
        self.launch(matrices)?;
        self.result.reports.clear();
        if matrices.is_empty() {
            self.result.reports.resize(self.settings.cholesky.matrix_count, 0);
        } else {
            self.result.reports.extend_from_slice(&self.buffers.reports.clone().into_host()?);
        }
        Ok(&self.result)
    }

    /// The result of the last run.
    pub fn into_result(self) -> Eigen<F> {
        self.result
    }

    pub(crate) fn get_cholesky_settings(&self) -> CholeskySettings {
        self.settings.cholesky
    }

    /// Queues the solver without reading its reports.
    pub(crate) fn launch(&self, input: &Buffer<F>) -> Result<&EigenBuffers<F>> {
        let (buffers, device) = (&self.buffers, self.buffers.reports.device());
        device.check_same_device(input)?;
        check_shape("the plan's input", &self.shape, input.shape())?;
        // For n = 1, `values` can be reshaped to an input too.
        if [&buffers.values, &buffers.vectors].iter().any(|output| input.shares_memory_with(output)) {
            return Err(Error::AliasedInput);
        }
        if input.is_empty() {
            return Ok(buffers);
        }
        let (capabilities, matrix_count) = (device.capabilities(), self.settings.cholesky.matrix_count);
        let [matrices, values, vectors] = [input, &buffers.values, &buffers.vectors].map(Buffer::as_arg);
        let [sizes, reports] = [&buffers.sizes, &buffers.reports].map(Buffer::as_arg);
        let (params, float) = (self.settings.to_params::<F>(), F::elem_type());
        match &self.solver {
            Solver::Lanes { max_order, scratch, queue } => {
                let width = capabilities.get_vector_width(size_of::<F>());
                let geometry = LaunchGeometry::with_work_queue(capabilities, matrix_count.div_ceil(width));
                let (scratch, queue) = (scratch.as_arg(), queue.as_arg());
                // In bounds: the buffers have the plan's shape, `sizes` ≤ n ≤ `max_order`, and each core has scratch.
                launch!(
                    device,
                    geometry,
                    solve_in_lanes(
                        width, matrices, sizes, values, vectors, reports, scratch, queue, params, *max_order, float
                    )
                );
            }
            Solver::Registers(layout) => {
                let cube_count = matrix_count.div_ceil(layout.group_count);
                let geometry = LaunchGeometry::from_cube_count(capabilities, cube_count, layout.get_cube_unit_count());
                // In bounds: the buffers have the plan's shape, and `sizes` ≤ n ≤ `2 * layout.pair_count`.
                launch!(
                    device,
                    geometry,
                    solve_in_registers(matrices, sizes, values, vectors, reports, params, 2, *layout, float)
                );
            }
            Solver::Blocked(solver) => solver.solve_batch(input, buffers, &self.settings)?,
        }
        Ok(buffers)
    }
}
