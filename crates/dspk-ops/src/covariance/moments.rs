//! Launches the means and the covariances of windows of samples.

use dspk_core::{Buffer, Error, LaunchGeometry, Real, Result, checks::check_limit};
use dspk_kernels::dense::covariance::{
    ClampedRangeLaunch, MEAN_ROW_COUNT, PARTITION_LEN, SampleShapeLaunch, compute_channel_means, count_rows,
    reduce_split_k, sum_rows,
};

use crate::{batch::MAX_MATRIX_ORDER, dense::gemm::Gemm, launch::launch};

/// Samples on the device, and the integer weight of each row. See the kernels' `SampleShape` for the fields.
pub(crate) struct Moments<'a, F> {
    samples: &'a Buffer<F>,
    weights: Option<Buffer<F>>,
    pub window_count: usize,
    row_count: usize,
    pub channel_count: usize,
    reference_row: usize,
    max_weight: u32,
    pub sample_count: u32,
}

impl<'a, F: Real> Moments<'a, F> {
    /// `weights` has one entry per row, and requires a single window.
    pub fn new(samples: &'a Buffer<F>, weights: Option<&[u32]>) -> Result<Self> {
        let (device, expected_shape) = (samples.device(), "(samples, channels) or (batch, samples, channels)");
        let (window_count, row_count, channel_count) = match (samples.shape(), weights) {
            (&[row_count, channel_count], _) => (1, row_count, channel_count),
            (&[window_count, row_count, channel_count], None) => (window_count, row_count, channel_count),
            (shape, _) => return Err(Error::new_shape_mismatch("samples", expected_shape, shape)),
        };
        check_limit("channel count", channel_count, MAX_MATRIX_ORDER)?;
        device.check_loop_iterations(row_count.div_ceil(PARTITION_LEN) + 1)?;
        let sample_count = weights.map_or(row_count as u32, |weights| weights.iter().sum());
        if sample_count == 0 {
            let reason = "it needs at least one sample".into();
            return Err(Error::InsufficientData { operation: "a covariance", reason });
        }
        let reference_row = weights.and_then(|weights| weights.iter().position(|&weight| weight > 0)).unwrap_or(0);
        let max_weight = weights.and_then(|weights| weights.iter().max()).copied().unwrap_or(1);
        let weights = weights.map(|weights| weights.iter().map(|&weight| F::from_f64(weight.into())).collect());
        let weights = weights.map(|weights| Buffer::from_vec(device, weights, &[row_count])).transpose()?;
        Ok(Self { samples, weights, window_count, row_count, channel_count, reference_row, max_weight, sample_count })
    }

    /// The `len` rows of a single window from row `start`. Rows outside the window are clamped to its end rows.
    pub fn from_clamped_range(samples: &'a Buffer<F>, start: isize, len: usize) -> Result<Self> {
        let (device, all_rows) = (samples.device(), Self::new(samples, None)?);
        let range = ClampedRangeLaunch { start: start.max(0) as usize, padding: (-start).max(0) as usize, len };
        let end_padding = (start + len as isize - all_rows.row_count as isize).max(0) as usize;
        let reference_row = range.start.min(all_rows.row_count - 1);
        let max_weight = (1 + range.padding + end_padding) as u32;
        let weights = Buffer::empty(device, &[all_rows.row_count])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), weights.len());
        // In bounds: the kernel checks its index against the length of `weights`.
        launch!(device, geometry, count_rows(weights.as_arg(), range, geometry.mapping, F::elem_type()));
        Ok(Self { weights: Some(weights), reference_row, max_weight, sample_count: len as u32, ..all_rows })
    }

    pub fn to_shape_arg(&self) -> SampleShapeLaunch {
        let Self { window_count, row_count, channel_count, reference_row, sample_count, .. } = *self;
        SampleShapeLaunch { window_count, row_count, channel_count, reference_row, sample_count }
    }

    /// Shape (windows, 3, channels): a float near each mean, the mean minus that float, and the samples' range.
    pub fn compute_channel_means(&self) -> Result<Buffer<F>> {
        let Self { window_count, row_count, channel_count, max_weight, .. } = *self;
        let (device, capabilities) = (self.samples.device(), self.samples.device().capabilities());
        let channel_means = Buffer::empty(device, &[window_count, MEAN_ROW_COUNT, channel_count])?;
        if channel_means.is_empty() {
            return Ok(channel_means);
        }
        let sums = Buffer::empty(device, &[window_count, row_count.div_ceil(PARTITION_LEN), 2, channel_count])?;
        let width = capabilities.get_dividing_vector_width(size_of::<F>(), channel_count);
        let geometry = LaunchGeometry::with_unit_per_item(capabilities, sums.len() / 2 / width);
        let (is_weighted, weights) = (self.weights.is_some(), self.weights.as_ref().unwrap_or(self.samples));
        let [samples, weights, partials] = [self.samples, weights, &sums].map(Buffer::as_arg);
        let (shape, mapping) = (self.to_shape_arg(), geometry.mapping);
        // In bounds: `shape` is that of the samples, `reference_row` is a row, and the other buffers match.
        launch!(
            device,
            geometry,
            sum_rows(width, samples, weights, partials, shape, is_weighted, mapping, F::elem_type())
        );
        let geometry = LaunchGeometry::with_plane_per_item(capabilities, window_count * channel_count);
        let [samples, partials, means] = [self.samples, &sums, &channel_means].map(Buffer::as_arg);
        let (shape, mapping) = (self.to_shape_arg(), geometry.mapping);
        // In bounds: as above.
        launch!(
            device,
            geometry,
            compute_channel_means(samples, partials, means, shape, max_weight, mapping, F::elem_type())
        );
        Ok(channel_means)
    }

    /// `channel_means` is the result of [`Self::centres`].
    pub fn compute_covariances(&self, channel_means: &Buffer<F>) -> Result<Buffer<F>> {
        let (device, samples, n) = (self.samples.device(), self.samples, self.channel_count);
        let covariances = Buffer::empty(device, &[self.window_count, n, n][3 - samples.shape().len()..])?;
        if covariances.is_empty() {
            return Ok(covariances);
        }
        let weights = self.weights.as_ref();
        let gemm = Gemm { weights, channel_means: Some(channel_means), ..Gemm::from_transposed(samples, samples) };
        let (split_count, shape) = (gemm.count_splits(), self.to_shape_arg());
        let splits = Buffer::empty(device, &[self.window_count, split_count, n, n])?;
        gemm.launch(&splits)?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), covariances.len());
        let [partials, means, output] = [&splits, channel_means, &covariances].map(Buffer::as_arg);
        // In bounds: each window has `split_count` n × n partial sums, its means and one covariance.
        launch!(
            device,
            geometry,
            reduce_split_k(partials, means, output, split_count, shape, geometry.mapping, F::elem_type())
        );
        Ok(covariances)
    }
}
