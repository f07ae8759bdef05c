//! Local ZCA, by tridiagonalisation where it applies, and otherwise by the eigensolver.

use std::{collections::HashSet, iter};

use dspk_core::{
    Buffer, Device, Error, LaunchGeometry, Real, Result,
    checks::{check_index, check_length, check_parameter},
};
use dspk_kernels::{
    components::status,
    dense::{
        local_zca::{NeighbourhoodShapeLaunch, fill_zeros, gather_neighbourhoods, scatter_centre_rows},
        report::RANK_SHIFT,
    },
};

use super::{
    options::{Method, WhiteningOptions},
    results::{Algorithm, Matrices},
    spectral::SpectralPlan,
    tridiagonal::TridiagonalPlan,
};
use crate::{
    batch::{check_reports, get_batch_dimensions},
    launch::launch,
};

/// Local ZCA: row c of W is channel c's row in the ZCA matrix of its neighbourhood alone.
///
/// W is sparse and not symmetric, and leaves some correlation between distant channels. The plan owns its result and
/// workspace, and reuses them for every fit of the same shape.
pub struct LocalZca<F> {
    /// Shape (channels, maximum size). Each row starts with its centre. Kernels index by it, so it must stay private.
    members: Buffer<u32>,
    sizes: Vec<usize>,
    options: WhiteningOptions,
    workspace: Option<Workspace<F>>,
}

/// The buffers for one input shape.
struct Workspace<F> {
    matrices: Buffer<F>,
    tridiagonal: Option<TridiagonalPlan>,
    /// The gathered neighbourhoods and their plan, allocated when the eigensolver is first needed.
    jacobi: Option<(Buffer<F>, SpectralPlan<F>)>,
}

impl<F: Real> LocalZca<F> {
    /// Plans for one list of neighbours per channel. A neighbourhood always includes its own channel.
    pub fn new(device: &Device, neighbours: &[Vec<usize>], options: &WhiteningOptions) -> Result<Self> {
        let (channel_count, method) = (neighbours.len(), options.method);
        check_parameter(method == Method::Zca, "the method of local whitening", format_args!("{method:?}"), "ZCA")?;
        check_parameter(channel_count > 0, "the channel count", channel_count, "at least 1")?;
        options.to_spectral_function().check_parameters()?;
        check_neighbours(neighbours)?;
        let mut lists = Vec::with_capacity(channel_count);
        for (centre, list) in neighbours.iter().enumerate() {
            let others = list.iter().copied().filter(|&other| other != centre);
            lists.push(iter::once(centre).chain(others).map(|channel| channel as u32).collect::<Vec<_>>());
        }
        let sizes: Vec<_> = lists.iter().map(Vec::len).collect();
        let k = sizes.iter().copied().max().unwrap_or(1);
        lists.iter_mut().for_each(|list| list.resize(k, list[0]));
        let members = Buffer::from_vec(device, lists.concat(), &[channel_count, k])?;
        Ok(Self { members, sizes, options: *options, workspace: None })
    }

    /// W for a (channels, channels) covariance, or for each of a (batch, channels, channels) buffer. It overwrites
    /// the previous result of that shape, and fails if any covariance does.
    ///
    /// There is a rank and a status for each channel's neighbourhood in each covariance.
    pub fn fit(&mut self, covariances: &Buffer<F>) -> Result<Matrices<F>> {
        let (device, shape, k) = (self.members.device(), covariances.shape(), self.members.shape()[1]);
        device.check_same_device(covariances)?;
        let (matrix_count, n) = get_batch_dimensions(shape)?;
        check_length("channels in the covariance (one per neighbour list)", self.sizes.len(), n)?;
        if matrix_count == 0 {
            let matrices = Buffer::empty(device, shape)?;
            return Ok(Matrices { matrices, reports: Vec::new(), algorithm: Algorithm::Jacobi });
        }
        let workspace = match self.workspace.take().filter(|workspace| workspace.matrices.shape() == shape) {
            Some(workspace) => workspace,
            None => Workspace {
                matrices: allocate_zeros(device, shape)?,
                tridiagonal: TridiagonalPlan::new::<F>(device, matrix_count, &self.sizes, k, &self.options)?,
                jacobi: None,
            },
        };
        let Workspace { matrices, tridiagonal, jacobi } = self.workspace.insert(workspace);
        if covariances.shares_memory_with(matrices) {
            return Err(Error::AliasedInput);
        }
        let to_shape_arg = || NeighbourhoodShapeLaunch { neighbourhood_count: matrix_count * n, channel_count: n, k };
        if let Some(plan) = tridiagonal
            && plan.try_compute_rows(covariances, &self.members, matrices, to_shape_arg())?
        {
            let reports = self.sizes.repeat(matrix_count).iter().map(|&size| (size as u32) << RANK_SHIFT).collect();
            return Ok(Matrices { matrices: matrices.clone(), reports, algorithm: Algorithm::Tridiagonal });
        }
        let (blocks, plan) = match jacobi {
            Some(jacobi) => &*jacobi,
            None => {
                let (shape, sizes) = ([matrix_count * n, k, k], self.sizes.repeat(matrix_count));
                let plan = SpectralPlan::new(device, &shape, Some(&sizes), self.options.to_spectral_function())?;
                &*jacobi.insert((Buffer::empty(device, &shape)?, plan))
            }
        };
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), matrix_count * n * k);
        let (mapping, members) = (geometry.mapping, &self.members);
        let [input, output] = [covariances, blocks].map(Buffer::as_arg);
        // In bounds: every member is less than n, and there is a block for each row of `covariances`.
        launch!(
            device,
            geometry,
            gather_neighbourhoods(input, members.as_arg(), output, to_shape_arg(), mapping, F::elem_type())
        );
        let result = plan.run(blocks, matrices, k, |eigen| {
            let [vectors, weights, output] = [&eigen.vectors, &plan.weights, matrices].map(Buffer::as_arg);
            let [members, sizes] = [members, &eigen.sizes].map(Buffer::as_arg);
            // In bounds: as above, and the eigenvectors have the shape of the blocks.
            launch!(
                device,
                geometry,
                scatter_centre_rows(vectors, weights, members, sizes, output, to_shape_arg(), mapping, F::elem_type())
            );
            Ok(())
        })?;
        // The error's index is that of the covariance, not of the neighbourhood.
        let find_failure = |reports: &[u32]| reports.iter().copied().find(|report| report & status::MASK != status::OK);
        let failures = result.reports.chunks(n).map(|reports| find_failure(reports).unwrap_or(status::OK));
        check_reports(&failures.collect::<Vec<_>>())?;
        Ok(result)
    }
}

fn allocate_zeros<F: Real>(device: &Device, shape: &[usize]) -> Result<Buffer<F>> {
    let zeros = Buffer::<F>::empty(device, shape)?;
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), zeros.len());
    // In bounds: the kernel writes `zeros.len()` elements.
    launch!(device, geometry, fill_zeros(zeros.as_arg(), zeros.len(), geometry.mapping, F::elem_type()));
    Ok(zeros)
}

/// Fails unless each channel's list has distinct, valid channel indices.
pub(crate) fn check_neighbours(neighbours: &[Vec<usize>]) -> Result<()> {
    for (centre, list) in neighbours.iter().enumerate() {
        let mut seen = HashSet::new();
        for &index in list {
            check_index(format_args!("a neighbour of channel {centre}"), index, neighbours.len())?;
            if !seen.insert(index) {
                return Err(Error::DuplicateIndex { name: format!("the neighbour list of channel {centre}"), index });
            }
        }
    }
    Ok(())
}
