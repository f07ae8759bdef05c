//! Rejects NaN and infinity. A non-finite sample makes its channel's variance non-finite, so only diagonals are read.

use dspk_core::{Buffer, Error, LaunchGeometry, Real, Result};
use dspk_kernels::dense::covariance::find_non_finite_variances;

use crate::{batch::get_batch_dimensions, launch::launch};

/// The error for a `channel` whose variance is not finite, in the `window` of a batch if there is one.
pub(super) fn new_non_finite_error(channel: usize, window: Option<usize>) -> Error {
    let window = window.map(|index| format!(" of window {index}")).unwrap_or_default();
    Error::NonFinite { name: format!("channel {channel}{window} (or its square)") }
}

/// Waits for `covariances`, and returns the matrix index and channel of a variance that is not finite.
pub(super) fn find_non_finite_variance<F: Real>(covariances: &Buffer<F>) -> Result<Option<(usize, usize)>> {
    if covariances.is_empty() {
        return Ok(None);
    }
    let (device, (matrix_count, n)) = (covariances.device(), get_batch_dimensions(covariances.shape())?);
    let channel_numbers = Buffer::<u32>::empty(device, &[matrix_count])?;
    let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), matrix_count);
    let (input, output) = (covariances.as_arg(), channel_numbers.as_arg());
    // In bounds: `input` has `matrix_count` n × n matrices, and `output` has one word for each.
    launch!(
        device,
        geometry,
        find_non_finite_variances(input, output, matrix_count, n, geometry.mapping, F::elem_type())
    );
    let numbers = channel_numbers.into_host()?;
    Ok(numbers.iter().position(|&number| number != 0).map(|index| (index, numbers[index] as usize - 1)))
}

/// Waits for `covariances`, and fails if the samples that they were computed from are not finite.
pub(super) fn check_samples_finite<F: Real>(covariances: &Buffer<F>) -> Result<()> {
    let is_batch = covariances.shape().len() == 3 && covariances.shape()[0] > 1;
    find_non_finite_variance(covariances)?
        .map_or(Ok(()), |(window, channel)| Err(new_non_finite_error(channel, is_batch.then_some(window))))
}
