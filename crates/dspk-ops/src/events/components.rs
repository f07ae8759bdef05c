use dspk_core::{
    Buffer, Error, LaunchGeometry, Result, Status,
    checks::{check_length, check_limit, check_range},
};
use dspk_kernels::events::components::{ProjectionShapeLaunch, copy_leading_eigenpairs, project_waveforms};

use super::{groups::Grouping, waveforms::Waveforms};
use crate::{
    EigenOptions,
    eigen::{MAX_MATRIX_ORDER, Triangle},
    launch::launch,
    signal::get_row_vector_width,
    symmetric_eigen_batched,
    tuning::events::PROJECTION_LANE_COUNT,
};

/// The temporal principal components of each channel's waveforms.
///
/// A channel with n waveforms has at most n − 1. The other components are zero, as are the scores on them.
#[derive(Clone, Debug)]
pub struct Components {
    means: Buffer<f32>,
    vectors: Buffer<f32>,
    variances: Buffer<f32>,
    counts: Vec<usize>,
}

impl Components {
    /// The first `component_count` components of each of `channel_count` channels, from every waveform on that
    /// channel, whichever channel its event peaked on.
    pub fn fit(waveforms: &Waveforms, channel_count: usize, component_count: usize) -> Result<Self> {
        check_range("the channel count", channel_count, 1, MAX_MATRIX_ORDER)?;
        let channel_indices = waveforms.read_checked_channels(channel_count)?;
        let waveform_len = waveforms.values().shape()[2];
        check_limit("the waveform length", waveform_len, MAX_MATRIX_ORDER)?;
        check_range(format_args!("the component count for {waveform_len} samples"), component_count, 1, waveform_len)?;
        let groups = Grouping::new(waveforms.values(), &channel_indices, channel_count)?;
        let means = groups.compute_means()?;
        let covariances = groups.compute_covariances(waveforms.channels(), &means)?;
        let options = EigenOptions { triangle: Triangle::Lower, ..EigenOptions::default() };
        let format_name = |channel: usize| format!("the covariance of the waveforms on channel {channel}");
        let eigen = symmetric_eigen_batched(&covariances, &options).map_err(|error| match error {
            Error::Matrix { index, status: Status::NotFinite, .. } => Error::NonFinite { name: format_name(index) },
            Error::Matrix { index, status: Status::Overflow, .. } => {
                Error::Overflow { name: format_name(index), float_type: "float32" }
            }
            other => other,
        })?;

        let device = means.device();
        let vectors = Buffer::empty(device, &[channel_count, component_count, waveform_len])?;
        let variances = Buffer::empty(device, &[channel_count, component_count])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), vectors.len());
        // In bounds: each channel has `waveform_len` ≥ `component_count` eigenpairs.
        launch!(
            device,
            geometry,
            copy_leading_eigenpairs(
                eigen.values.as_arg(),
                eigen.vectors.as_ref().expect("vectors are computed by default").as_arg(),
                variances.as_arg(),
                vectors.as_arg(),
                groups.as_arg(),
                component_count,
                geometry.mapping,
            )
        );
        Ok(Self { means, vectors, variances, counts: groups.counts })
    }

    /// Each channel's mean waveform, of shape (channels, samples).
    pub fn means(&self) -> &Buffer<f32> {
        &self.means
    }

    /// Unit vectors of shape (channels, components, samples), each with its largest entry positive.
    pub fn vectors(&self) -> &Buffer<f32> {
        &self.vectors
    }

    /// The variance along each vector, in descending order, of shape (channels, components). The divisor is n − 1.
    pub fn variances(&self) -> &Buffer<f32> {
        &self.variances
    }

    /// The number of waveforms that each channel was fitted from.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// Projects each waveform, minus its channel's mean, on that channel's components. The result has shape
    /// (events, neighbours, components), with zeros for padding.
    pub fn project(&self, waveforms: &Waveforms) -> Result<Buffer<f32>> {
        let (device, channel_count, component_count) =
            (self.means.device(), self.counts.len(), self.vectors.shape()[1]);
        let (values, channel_indices) = (waveforms.values(), waveforms.channels());
        let (waveform_count, waveform_len) = (channel_indices.len(), values.shape()[2]);
        device.check_same_device(values)?;
        if waveforms.channel_bound > channel_count {
            waveforms.read_checked_channels(channel_count)?;
        }
        check_length("samples per waveform, as in the fit", self.vectors.shape()[2], waveform_len)?;
        device.check_loop_iterations(component_count * (waveform_len + 1))?;
        let scores = Buffer::empty(device, &[channel_indices.shape(), &[component_count]].concat())?;
        let width = get_row_vector_width(device, waveform_len);
        let lane_count = device.capabilities().plane_size.min(PROJECTION_LANE_COUNT);
        let mut geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), waveform_count * lane_count);
        geometry.mapping.lane_count = lane_count;
        // In bounds: the waveforms are as long as the components, and the kernel checks each channel index.
        launch!(
            device,
            geometry,
            project_waveforms(
                width,
                values.as_arg(),
                channel_indices.as_arg(),
                self.means.as_arg(),
                self.vectors.as_arg(),
                scores.as_arg(),
                ProjectionShapeLaunch { waveform_count, channel_count, component_count, pitch: waveform_len / width },
                geometry.mapping,
            )
        );
        Ok(scores)
    }
}
