//! Ledoit–Wolf and oracle approximating shrinkage.

use dspk_core::{Buffer, Error, LaunchGeometry, Real, Result, Status, checks::check_parameter};
use dspk_kernels::dense::{
    covariance::SampleShapeLaunch,
    shrinkage::{apply_shrinkage, compute_row_distances, sum_fourth_powers},
};

use super::{
    moments::Moments,
    validation::{check_samples_finite, find_non_finite_variance},
};
use crate::{batch::get_batch_dimensions, launch::launch};

/// Covariances shrunk toward a multiple of I: (1 − s) C + s μ I, where μ is C's mean variance.
#[derive(Debug)]
pub struct Shrunk<F> {
    /// An input for [`whitening_matrices`](crate::whitening_matrices).
    pub covariances: Buffer<F>,
    /// The s of each covariance, from 0 to 1.
    pub intensities: Buffer<F>,
}

/// The Ledoit–Wolf covariance of (samples, channels), or of each window of (batch, samples, channels).
///
/// It takes samples because the intensity depends on their fourth moments. It fails if one is NaN or infinite.
pub fn ledoit_wolf<F: Real>(samples: &Buffer<F>) -> Result<Shrunk<F>> {
    let (device, moments) = (samples.device(), Moments::new(samples, None)?);
    let channel_means = moments.compute_channel_means()?;
    let covariances = moments.compute_covariances(&channel_means)?;
    // The square root minimises the length of both levels of the sum.
    let partition_count = (moments.sample_count as usize).isqrt();
    let fourth_powers = Buffer::<F>::empty(device, &[moments.window_count, partition_count])?;
    if !covariances.is_empty() {
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), fourth_powers.len());
        let (mapping, shape) = (geometry.mapping, moments.to_shape_arg());
        device.check_loop_iterations((partition_count + 4) * (moments.channel_count / mapping.lane_count + 4))?;
        let [samples, means, covariances, sums] =
            [samples, &channel_means, &covariances, &fourth_powers].map(Buffer::as_arg);
        // In bounds: the means and the covariances were computed from these samples.
        launch!(
            device,
            geometry,
            sum_fourth_powers(samples, means, covariances, sums, shape, partition_count, mapping, F::elem_type())
        );
    }
    let result = shrink_covariances(&covariances, moments.sample_count, Some(&fourth_powers))?;
    check_samples_finite(&covariances)?;
    Ok(result)
}

/// Oracle approximating shrinkage (OAS) of covariances that were each computed from `sample_count` samples.
pub fn oracle_shrinkage<F: Real>(covariances: &Buffer<F>, sample_count: u32) -> Result<Shrunk<F>> {
    check_parameter(sample_count > 0, "the sample count of shrinkage", sample_count, "at least 1")?;
    let result = shrink_covariances(covariances, sample_count, None)?;
    // A non-finite entry makes the intensity NaN, and therefore the entire diagonal.
    match find_non_finite_variance(&result.covariances)? {
        Some((index, _)) => Err(Error::Matrix { index, status: Status::NotFinite, failed: 1 }),
        None => Ok(result),
    }
}

fn shrink_covariances<F: Real>(
    input: &Buffer<F>, sample_count: u32, fourth_powers: Option<&Buffer<F>>,
) -> Result<Shrunk<F>> {
    let (device, (window_count, channel_count)) = (input.device(), get_batch_dimensions(input.shape())?);
    let covariances = Buffer::empty(device, input.shape())?;
    let intensities = Buffer::from_vec(device, vec![F::zero(); window_count], &[window_count])?;
    if !input.is_empty() {
        let distances = Buffer::<F>::empty(device, &[window_count, channel_count])?;
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), distances.len());
        let (mapping, float) = (geometry.mapping, F::elem_type());
        let to_shape_arg =
            || SampleShapeLaunch { window_count, row_count: 0, channel_count, reference_row: 0, sample_count };
        // In bounds: there is a distance for each row of `input`.
        launch!(
            device,
            geometry,
            compute_row_distances(input.as_arg(), distances.as_arg(), to_shape_arg(), mapping, float)
        );
        let (sum_count, sums) = fourth_powers.map_or((0, input), |sums| (sums.shape()[1], sums));
        let [input, distances, sums, output, intensities] =
            [input, &distances, sums, &covariances, &intensities].map(Buffer::as_arg);
        // In bounds: as above, and each matrix has one intensity and `sum_count` sums of fourth powers.
        launch!(
            device,
            geometry,
            apply_shrinkage(input, distances, sums, output, intensities, to_shape_arg(), sum_count, mapping, float)
        );
    }
    covariances.check()?;
    Ok(Shrunk { covariances, intensities })
}
