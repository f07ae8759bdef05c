//! Local ZCA by tridiagonalisation, which computes one row per neighbourhood faster than an eigendecomposition.

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::dense::{
    local_zca::NeighbourhoodShapeLaunch,
    tridiagonal::{
        EPSILON, MIN_TRACE_FRACTION, NOISE_FLOOR, NeighbourhoodInputLaunch, RELATIVE_FLOOR, SHIFT_COUNT,
        TridiagonalLayout, compute_centre_rows_cpu, compute_centre_rows_gpu,
    },
};

use super::options::WhiteningOptions;
use crate::{
    launch::launch,
    tuning::dense::{MAX_TRIDIAGONAL_ORDER, TRIDIAGONAL_UNIT_COUNT},
};

pub(super) struct TridiagonalPlan {
    layout: TridiagonalLayout,
    sizes: Buffer<u32>,
    parameters: Buffer<f64>,
    is_valid: Buffer<u32>,
    /// On a CPU, the workspace of each core.
    scratch: Option<Buffer<f64>>,
}

impl TridiagonalPlan {
    /// `None` unless `F` is f32, the device has f64, and a neighbourhood of `k` fits in its workspace.
    pub fn new<F: Real>(
        device: &Device, matrix_count: usize, sizes: &[usize], k: usize, options: &WhiteningOptions,
    ) -> Result<Option<Self>> {
        let (capabilities, core_count) = (device.capabilities(), device.capabilities().cpu_core_count);
        let unit_count = if core_count.is_some() { 1 } else { TRIDIAGONAL_UNIT_COUNT.min(capabilities.max_unit_count) };
        let layout = TridiagonalLayout { unit_count, max_order: k.next_multiple_of(16) };
        let fits = core_count.is_some() || layout.get_workspace_len() * size_of::<f64>() <= capabilities.shared_bytes;
        if size_of::<F>() != size_of::<f32>() || !capabilities.has_float64 || k > MAX_TRIDIAGONAL_ORDER || !fits {
            return Ok(None);
        }
        let mut parameters = [0.0; RELATIVE_FLOOR + 1];
        parameters[..2 * SHIFT_COUNT].copy_from_slice(compute_quadrature(MIN_TRACE_FRACTION.into()).as_flattened());
        parameters[EPSILON] = options.epsilon;
        parameters[NOISE_FLOOR] = options.uncertainty.noise_floor;
        parameters[RELATIVE_FLOOR] = options.uncertainty.compute_relative_floor::<F>(k)?.into();
        Ok(Some(Self {
            layout,
            sizes: device.upload_vector(&sizes.iter().map(|&size| size as u32).collect::<Vec<_>>())?,
            parameters: device.upload_vector(&parameters)?,
            is_valid: Buffer::empty(device, &[matrix_count, sizes.len()])?,
            scratch: core_count.map(|count| Buffer::empty(device, &[count, layout.get_workspace_len()])).transpose()?,
        }))
    }

    /// Returns whether every row of `matrices` is valid. If not, the eigensolver finds the error or the null space.
    pub fn try_compute_rows<F: Real>(
        &self, covariances: &Buffer<F>, members: &Buffer<u32>, matrices: &Buffer<F>, shape: NeighbourhoodShapeLaunch,
    ) -> Result<bool> {
        let (device, row_count) = (matrices.device(), self.is_valid.len());
        let [covariances, matrices] = [covariances, matrices].map(Buffer::as_arg);
        let [members, sizes, is_valid] = [members, &self.sizes, &self.is_valid].map(Buffer::as_arg);
        let input =
            NeighbourhoodInputLaunch { covariances, members, sizes, parameters: self.parameters.as_arg(), shape };
        if let Some(scratch) = &self.scratch {
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), row_count);
            // In bounds: `F` is f32, both batches have `row_count` rows, members are channels, and `sizes` ≤ k.
            launch!(
                device,
                geometry,
                compute_centre_rows_cpu(input, matrices, is_valid, scratch.as_arg(), self.layout, geometry.mapping)
            );
        } else {
            let geometry = LaunchGeometry::from_cube_count(device.capabilities(), row_count, self.layout.unit_count);
            // In bounds: as above.
            launch!(device, geometry, compute_centre_rows_gpu(input, matrices, is_valid, self.layout));
        }
        Ok(!self.is_valid.clone().into_host()?.contains(&0))
    }
}

/// Pairs [s, w] for which Σ w / (x + s) approximates x^-½ from `min_x` to 1, with an error of 2e-8 for `min_x` = 1e-6.
///
/// x^-½ = (2 / π) ∫ dt / (t² + x). The nodes are evenly spaced in the elliptic integral of dt / √((t² + a²)(t² + b²)),
/// which is invariant under replacing a and b with their arithmetic and geometric means.
fn compute_quadrature(min_x: f64) -> Vec<[f64; 2]> {
    let means: Vec<_> =
        std::iter::successors(Some((1.0, min_x.sqrt())), |&(a, b)| Some(((a + b) / 2.0, f64::sqrt(a * b))))
            .take(10)
            .collect();
    let doubling_count = SHIFT_COUNT.ilog2() as usize;
    let nodes = means[..doubling_count].iter().rev().fold(vec![means[doubling_count + 1].1], |nodes, &(a, b)| {
        nodes.iter().map(|t| t + (t * t + a * b).sqrt()).flat_map(|t| [t, a * b / t]).collect()
    });
    let spacing = 1.0 / (means[9].0 * SHIFT_COUNT as f64);
    nodes.iter().map(|t| [t * t, spacing * ((t * t + 1.0) * (t * t + min_x)).sqrt()]).collect()
}
