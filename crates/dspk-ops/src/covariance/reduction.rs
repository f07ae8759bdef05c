//! Reduces windows of samples to accumulators, in f64 where f32 would lose the channels' independent variance.

use dspk_core::{Buffer, Error, LaunchGeometry, Real, Result};
use dspk_kernels::dense::covariance::widen_samples;

use super::{
    accumulator::CovarianceAccumulator,
    collinearity::{COLLINEAR_FRACTION, compute_residuals},
    moments::Moments,
};
use crate::launch::launch;

impl CovarianceAccumulator {
    /// Adds a (samples, channels) block. An error leaves the accumulator unchanged.
    pub fn add<F: Real>(&mut self, block: &Buffer<F>) -> Result<()> {
        match *block.shape() {
            [0, _] => Ok(()),
            [_, channel_count] => self.merge(&Self::from_block(block, None, channel_count)?),
            _ => Err(Error::new_shape_mismatch("a block", "(samples, channels)", block.shape())),
        }
    }

    /// The moments of the first `channel_count` columns of `block`, with one of `weights` per row.
    pub(crate) fn from_block<F: Real>(
        block: &Buffer<F>, weights: Option<&[u32]>, channel_count: usize,
    ) -> Result<Self> {
        Ok(reduce_windows(block, weights, &[channel_count])?.remove(0))
    }
}

/// The moments of (samples, channels), or of each window of (batch, samples, channels). Window `i` contributes its
/// first `channel_counts[i]` columns. `weights` is as in [`Moments::new`].
pub(super) fn reduce_windows<F: Real>(
    samples: &Buffer<F>, weights: Option<&[u32]>, channel_counts: &[usize],
) -> Result<Vec<CovarianceAccumulator>> {
    let accumulators = reduce_in_input_precision(samples, weights, channel_counts)?;
    let can_widen = size_of::<F>() == size_of::<f32>() && samples.device().capabilities().has_float64;
    if !can_widen || !accumulators.iter().any(has_collinear_channel) {
        return Ok(accumulators);
    }
    // All windows are widened, because they are later solved with one rank floor.
    let reduce_window = |(window, &channel_count)| reduce_f32_window_in_f64(samples, window, weights, channel_count);
    channel_counts.iter().enumerate().map(reduce_window).collect()
}

fn has_collinear_channel(moments: &CovarianceAccumulator) -> bool {
    let mut residuals = compute_residuals(moments.covariance(), moments.mean()).flatten();
    residuals.any(|residual| residual.fraction < COLLINEAR_FRACTION)
}

fn reduce_in_input_precision<F: Real>(
    samples: &Buffer<F>, weights: Option<&[u32]>, channel_counts: &[usize],
) -> Result<Vec<CovarianceAccumulator>> {
    let moments = Moments::new(samples, weights)?;
    let means = moments.compute_channel_means()?;
    let (covariances, means) = moments.compute_covariances(&means)?.into_host_with(means)?;
    let (matrix_len, means_len) = (covariances.len() / moments.window_count, means.len() / moments.window_count);
    let extract_window = |(window, &channel_count): (usize, &usize)| {
        let (covariance, means) = (&covariances[window * matrix_len..][..matrix_len], &means[window * means_len..]);
        CovarianceAccumulator::from_padded(moments.sample_count.into(), covariance, means, channel_count)
    };
    channel_counts.iter().enumerate().map(extract_window).collect()
}

/// Converts half of the window's rows at a time, so that the copy is no larger than the window.
fn reduce_f32_window_in_f64<F: Real>(
    samples: &Buffer<F>, window: usize, weights: Option<&[u32]>, channel_count: usize,
) -> Result<CovarianceAccumulator> {
    let (device, shape) = (samples.device(), samples.shape());
    let (row_count, pitch) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let mut moments = CovarianceAccumulator::new();
    for rows in [0..row_count / 2, row_count / 2..row_count] {
        let weights = weights.map(|weights| &weights[rows.clone()]);
        if rows.is_empty() || weights.is_some_and(|weights| weights.iter().all(|&weight| weight == 0)) {
            continue;
        }
        let widened = Buffer::<f64>::empty(device, &[rows.len(), pitch])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), widened.len());
        let offset = (window * row_count + rows.start) * pitch;
        // In bounds: `F` is f32, and `rows` is within a window of `samples`.
        launch!(
            device,
            geometry,
            widen_samples(samples.as_arg(), widened.as_arg(), offset, widened.len(), geometry.mapping)
        );
        moments.merge(&reduce_in_input_precision(&widened, weights, &[channel_count])?[0])?;
    }
    Ok(moments)
}
