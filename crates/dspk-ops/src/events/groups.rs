//! Waveforms sorted by channel, and each channel's mean and covariance.

use dspk_core::{Buffer, LaunchGeometry, Result};
use dspk_kernels::events::{components::*, waveforms::NO_CHANNEL};

use crate::{launch::launch, tuning::events::WAVEFORM_CHUNK_LEN};

/// The owner of the buffers of [`ChannelGroups`].
pub(super) struct Grouping<'a> {
    waveforms: &'a Buffer<f32>,
    /// The waveform count of each channel.
    pub counts: Vec<usize>,
    order: Buffer<u32>,
    chunk_offsets: Buffer<u32>,
    channel_offsets: Buffer<u32>,
    chunk_count: usize,
    waveform_len: usize,
    vector_width: usize,
    pitch: usize,
}

impl<'a> Grouping<'a> {
    /// Each of `channel_indices` must be below `channel_count`, or `NO_CHANNEL`.
    pub fn new(waveforms: &'a Buffer<f32>, channel_indices: &[u32], channel_count: usize) -> Result<Self> {
        let (device, waveform_len) = (waveforms.device(), waveforms.shape()[2]);
        let iterate_present = || (0..).zip(channel_indices).filter(|&(_, &channel)| channel != NO_CHANNEL);
        let mut counts = vec![0; channel_count];
        iterate_present().for_each(|(_, &channel)| counts[channel as usize] += 1);
        let (mut cursors, mut chunk_offsets, mut channel_offsets, mut total) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for &count in &counts {
            cursors.push(total);
            channel_offsets.push(chunk_offsets.len() as u32);
            chunk_offsets.extend((total as u32..(total + count) as u32).step_by(WAVEFORM_CHUNK_LEN.max(waveform_len)));
            total += count;
        }
        channel_offsets.push(chunk_offsets.len() as u32);
        chunk_offsets.push(total as u32);
        let order = Buffer::from_fill_fn(device, &[total], |order| {
            for (waveform, &channel) in iterate_present() {
                order[cursors[channel as usize]] = waveform;
                cursors[channel as usize] += 1;
            }
            Ok(())
        })?;
        device.check_loop_iterations(2 * chunk_offsets.len().max(waveform_len))?;
        let vector_width = device.capabilities().get_vector_width(size_of::<f32>());
        Ok(Self {
            waveforms,
            counts,
            order,
            chunk_offsets: device.upload_vector(&chunk_offsets)?,
            channel_offsets: Buffer::from_vec(device, channel_offsets, &[channel_count + 1])?,
            chunk_count: chunk_offsets.len() - 1,
            waveform_len,
            vector_width,
            pitch: waveform_len.next_multiple_of(vector_width.max(TILE_LEN)),
        })
    }

    pub fn as_arg(&self) -> ChannelGroupsLaunch {
        ChannelGroupsLaunch {
            order: self.order.as_arg(),
            chunk_offsets: self.chunk_offsets.as_arg(),
            channel_offsets: self.channel_offsets.as_arg(),
            channel_count: self.counts.len(),
            chunk_count: self.chunk_count,
            waveform_count: self.order.len(),
            waveform_len: self.waveform_len,
            pitch: self.pitch,
        }
    }

    /// Shape (channels, samples).
    pub fn compute_means(&self) -> Result<Buffer<f32>> {
        let (device, waveforms) = (self.waveforms.device(), self.waveforms.as_arg());
        let partials = Buffer::<f32>::empty(device, &[self.chunk_count, self.pitch])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), self.chunk_count * self.waveform_len);
        // In bounds: the chunks partition `order`, which lists waveforms, and each has a row of `partials`.
        launch!(device, geometry, sum_chunks(waveforms, partials.as_arg(), self.as_arg(), geometry.mapping));
        self.average_partials(&partials, 1, 0)?.reshape(&[self.counts.len(), self.waveform_len])
    }

    /// The lower triangles of the unbiased covariances, of shape (channels, samples, samples).
    pub fn compute_covariances(&self, channel_indices: &Buffer<u32>, means: &Buffer<f32>) -> Result<Buffer<f32>> {
        let (device, width, pitch) = (self.waveforms.device(), self.vector_width, self.pitch);
        let centred = Buffer::<f32>::empty(device, &[self.order.len(), pitch])?;
        let partials = Buffer::<f32>::empty(device, &[self.chunk_count, pitch, pitch])?;
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), self.order.len());
        let (waveforms, indices, mapping) = (self.waveforms.as_arg(), channel_indices.as_arg(), geometry.mapping);
        // In bounds: `order` lists waveforms, and the kernel clamps their channel indices.
        launch!(
            device,
            geometry,
            centre_waveforms(waveforms, indices, means.as_arg(), centred.as_arg(), self.as_arg(), mapping)
        );
        device.throttle_launches()?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), partials.len() / TILE_LEN / width);
        let (vectors, tiles) = (centred.as_arg(), centred.as_arg());
        // In bounds: the chunks partition the rows of `centred`, and `pitch` is a multiple of both vector widths.
        launch!(
            device,
            geometry,
            sum_outer_products(width, TILE_LEN, vectors, tiles, partials.as_arg(), self.as_arg(), geometry.mapping)
        );
        self.average_partials(&partials, self.waveform_len, 1)
    }

    fn average_partials(&self, partials: &Buffer<f32>, row_count: usize, ddof: u32) -> Result<Buffer<f32>> {
        let device = partials.device();
        let averages = Buffer::empty(device, &[self.counts.len(), row_count, self.waveform_len])?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), averages.len());
        let reduction = ChunkReductionLaunch { row_count, chunk_stride: partials.shape()[1..].iter().product(), ddof };
        device.throttle_launches()?;
        // In bounds: each chunk has at least `row_count` rows of `partials`.
        launch!(
            device,
            geometry,
            reduce_chunks(partials.as_arg(), averages.as_arg(), self.as_arg(), reduction, geometry.mapping)
        );
        device.throttle_launches()?;
        Ok(averages)
    }
}
