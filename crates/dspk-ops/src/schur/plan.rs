use dspk_core::{
    Buffer, Device, Error, LaunchGeometry, Real, Result,
    checks::{check_limit, check_range, check_shape},
};
use dspk_kernels::schur::{
    layout::{INTEGERS_PER_ROW, SchurGroupLayout, get_dense_len, get_odd_pitch},
    resident::{decompose_cpu, decompose_gpu},
};

use super::{
    global::GlobalWorkspace,
    results::{Eigenvalues, MAX_MATRIX_ORDER, Schur},
    schedule::{Output, Schedule, SchurDimensions},
};
use crate::{batch::get_batch_dimensions, launch::launch};

/// Smaller matrices have the sweep limit of this order, as in LAPACK.
const MIN_SWEEP_LIMIT_ORDER: u32 = 10;

/// Options of the Schur decomposition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SchurOptions {
    /// A matrix that needs more than this × max(n, 10) QR sweeps has not converged. 30 by default; 2 is typical.
    pub max_sweeps_per_row: u32,
}

impl Default for SchurOptions {
    fn default() -> Self {
        Self { max_sweeps_per_row: 30 }
    }
}

/// Decomposes an (n, n) or (batch, n, n) buffer, and fails if any matrix does.
pub fn schur<F: Real>(matrices: &Buffer<F>, options: &SchurOptions) -> Result<Schur<F>> {
    let schur = schur_each(matrices, options)?;
    schur.check()?;
    Ok(schur)
}

/// As [`schur`], but failures of single matrices are reported only in [`Schur::statuses`].
pub fn schur_each<F: Real>(matrices: &Buffer<F>, options: &SchurOptions) -> Result<Schur<F>> {
    SchurPlan::new(matrices.device(), matrices.shape(), options)?.run_once(matrices)
}

/// Only the eigenvalues, of shape (batch, n, 2) or (n, 2). It fails if any matrix does.
///
/// It is faster than [`schur`], and balances each matrix, so it is also more accurate for badly scaled ones.
pub fn eigenvalues<F: Real>(matrices: &Buffer<F>) -> Result<Buffer<F>> {
    let eigenvalues = eigenvalues_each(matrices, &SchurOptions::default())?;
    eigenvalues.check()?;
    Ok(eigenvalues.values)
}

/// As [`eigenvalues`], but failures of single matrices are reported only in [`Eigenvalues::statuses`].
pub fn eigenvalues_each<F: Real>(matrices: &Buffer<F>, options: &SchurOptions) -> Result<Eigenvalues<F>> {
    let plan = SchurPlan::with_output(matrices.device(), matrices.shape(), options, Output::Eigenvalues)?;
    Ok(plan.run_once(matrices)?.into_eigenvalues())
}

enum Workspace<F> {
    Lanes { group: SchurGroupLayout, h: Buffer<F>, z: Buffer<F>, integers: Buffer<u32>, queue: Buffer<u32> },
    Shared { group: SchurGroupLayout, max_order: usize },
    Global(GlobalWorkspace<F>),
}

/// A Schur decomposition for one shape. It owns its results and workspace, so a run allocates no device memory.
pub struct SchurPlan<F> {
    shape: Vec<usize>,
    dimensions: SchurDimensions,
    workspace: Workspace<F>,
    reports: Buffer<u32>,
    result: Schur<F>,
}

impl<F: Real> SchurPlan<F> {
    /// A plan for matrices of `shape`: (n, n) or (batch, n, n).
    pub fn new(device: &Device, shape: &[usize], options: &SchurOptions) -> Result<Self> {
        Self::with_output(device, shape, options, Output::SchurForm)
    }

    pub(super) fn with_output(
        device: &Device, shape: &[usize], options: &SchurOptions, output: Output,
    ) -> Result<Self> {
        let computes_form = output != Output::Eigenvalues;
        let (batch_size, n) = get_batch_dimensions(shape)?;
        check_limit("the Schur decomposition's matrix order", n, MAX_MATRIX_ORDER)?;
        check_range("max_sweeps_per_row", options.max_sweeps_per_row, 1, 1000)?;
        let max_sweeps = options.max_sweeps_per_row * (n as u32).max(MIN_SWEEP_LIMIT_ORDER);
        let dimensions = SchurDimensions { batch_size, n, max_sweeps };
        let allocate_factor = || Buffer::empty(device, if computes_form { shape } else { &[0] });
        let eigenvalues = Buffer::empty(device, &[&shape[..shape.len() - 1], &[2]].concat())?;
        let (t, z, reports) = (allocate_factor()?, allocate_factor()?, Buffer::empty(device, &[batch_size])?);

        let schedule = Schedule::select_schedule(device.capabilities(), dimensions, size_of::<F>(), output);
        let workspace = match schedule {
            Schedule::Lanes { group, width } => {
                let geometry = LaunchGeometry::with_work_queue(device.capabilities(), batch_size.div_ceil(width));
                let (core_count, view_len) = (geometry.cube_dim.x as usize, get_dense_len(n, get_odd_pitch(n)));
                Workspace::Lanes {
                    group,
                    h: Buffer::empty(device, &[core_count, view_len, width])?,
                    z: Buffer::empty(device, &[core_count * usize::from(computes_form), view_len, width])?,
                    integers: Buffer::empty(device, &[core_count, INTEGERS_PER_ROW * n, width])?,
                    queue: device.upload(&[0], &[1])?,
                }
            }
            Schedule::Shared { group, max_order } => Workspace::Shared { group, max_order },
            Schedule::Global { group, sweep } => {
                Workspace::Global(GlobalWorkspace::new(device, dimensions, group, sweep)?)
            }
        };
        let result = Schur { t, z, eigenvalues, reports: Vec::new(), schedule };
        Ok(Self { shape: shape.to_vec(), dimensions, workspace, reports, result })
    }

    /// Decomposes `matrices`, overwriting the previous result. Use [`Schur::check`] to detect matrices that failed.
    pub fn run(&mut self, matrices: &Buffer<F>) -> Result<&Schur<F>> {
        self.reports.device().check_same_device(matrices)?;
        check_shape("the plan's input", &self.shape, matrices.shape())?;
        let Schur { t, z, eigenvalues, .. } = &self.result;
        if [t, z, eigenvalues].iter().any(|result| matrices.shares_memory_with(result)) {
            return Err(Error::AliasedInput);
        }
        self.result.reports.clear();
        if matrices.is_empty() {
            self.result.reports.resize(self.dimensions.batch_size, 0);
        } else {
            self.launch(matrices)?;
            self.result.reports.extend_from_slice(&self.reports.clone().into_host()?);
        }
        Ok(&self.result)
    }

    /// Decomposes `matrices`, and consumes the plan to return an owned result, which can be reordered.
    pub fn run_once(mut self, matrices: &Buffer<F>) -> Result<Schur<F>> {
        self.run(matrices)?;
        Ok(self.result)
    }

    fn launch(&self, input: &Buffer<F>) -> Result<()> {
        let (device, float) = (self.reports.device(), F::elem_type());
        let SchurDimensions { batch_size, n, max_sweeps } = self.dimensions;
        let batch = self.dimensions.as_arg(get_odd_pitch(n), get_dense_len(n, get_odd_pitch(n)));
        match &self.workspace {
            Workspace::Lanes { group, h, z, integers, queue } => {
                let (width, outputs) = (h.shape()[2], self.result.as_outputs(&self.reports));
                let (h, z, integers, queue) = (h.as_arg(), z.as_arg(), integers.as_arg(), queue.as_arg());
                // In bounds: the results have the input's shape, and the workspace has a matrix for each core.
                launch!(
                    device,
                    LaunchGeometry::with_work_queue(device.capabilities(), batch_size.div_ceil(width)),
                    decompose_cpu(
                        width,
                        input.as_arg(),
                        outputs,
                        h,
                        z,
                        integers,
                        queue,
                        batch,
                        max_sweeps,
                        *group,
                        float
                    )
                );
            }
            &Workspace::Shared { group, max_order } => {
                let (cube_count, outputs) =
                    (batch_size.div_ceil(group.group_count), self.result.as_outputs(&self.reports));
                // In bounds: the results have the input's shape, and n ≤ `max_order` ≤ `group.unit_count`.
                launch!(
                    device,
                    LaunchGeometry::from_cube_count(
                        device.capabilities(),
                        cube_count,
                        group.group_count * group.unit_count
                    ),
                    decompose_gpu(1, input.as_arg(), outputs, batch, max_sweeps, max_order, group, float)
                );
            }
            Workspace::Global(workspace) => workspace.decompose_batch(input, &self.result, &self.reports)?,
        }
        Ok(())
    }
}
