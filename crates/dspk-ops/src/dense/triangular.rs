//! Cholesky whitening: the inverse of the triangular factor.

use dspk_core::{Buffer, LaunchGeometry, Real, Result};
use dspk_kernels::dense::triangular::invert_factor;

use super::{
    results::{Algorithm, Matrices},
    uncertainty::Uncertainty,
};
use crate::{
    cholesky::{
        settings::{CholeskySettings, Spectrum},
        workspace::CholeskyWorkspace,
    },
    eigen::BlockSchedule,
    launch::launch,
};

/// L⁻¹ for each C = L Lᵀ.
pub(super) fn compute_inverse_factors<F: Real>(input: &Buffer<F>, uncertainty: Uncertainty) -> Result<Matrices<F>> {
    let (device, capabilities) = (input.device(), input.device().capabilities());
    let settings = CholeskySettings::new::<F>(input.shape(), Spectrum::Definite, uncertainty.relative_error)?;
    let CholeskySettings { matrix_count, n, .. } = settings;
    device.check_loop_iterations(n * (n / 2 / capabilities.plane_size + 8))?;
    // If a null direction is distributed over n channels, the last pivot is n times its eigenvalue.
    let relative_floor = uncertainty.compute_relative_floor::<F>(n)? * (n as f32).sqrt();
    let matrices = Buffer::empty(device, input.shape())?;
    if input.is_empty() {
        return Ok(Matrices { matrices, reports: vec![0; matrix_count], algorithm: Algorithm::Cholesky });
    }
    let schedule = BlockSchedule::new(capabilities, matrix_count, n, size_of::<F>());
    let shape = schedule.get_workspace_shape(capabilities, matrix_count, n, size_of::<F>());
    let workspace = CholeskyWorkspace::<F>::new(device, shape, n)?;
    let noise_floor = device.upload(&[F::from_f64(uncertainty.noise_floor)], &[1])?;
    let (sizes, reports) = (Buffer::empty(device, &[0])?, Buffer::<u32>::empty(device, &[matrix_count])?);
    for chunk in workspace.iterate_chunks(matrix_count) {
        workspace.factor_chunk(input, &sizes, &chunk, &settings)?;
        let geometry = LaunchGeometry::with_plane_per_item(capabilities, chunk.len() * n).interleave_items();
        // In bounds: `chunk` is within the workspace's capacity, and the outputs cover the batch.
        launch!(
            device,
            geometry,
            invert_factor(
                workspace.factor.as_arg(),
                workspace.diagonal.as_arg(),
                workspace.matrix_stats.as_arg(),
                workspace.progress.as_arg(),
                noise_floor.as_arg(),
                workspace.schur.as_arg(),
                matrices.as_arg(),
                reports.as_arg(),
                relative_floor,
                workspace.to_chunk_arg(&chunk),
                settings.to_params(),
                geometry.mapping,
                F::elem_type()
            )
        );
    }
    Ok(Matrices { matrices, reports: reports.to_vec()?, algorithm: Algorithm::Cholesky })
}
