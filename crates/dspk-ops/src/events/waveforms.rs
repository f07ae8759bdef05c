use std::ops::Range;

use dspk_core::{
    Buffer, Device, Error, HostView, LaunchGeometry, Result,
    checks::{check_index, check_length, check_parameter, check_shape},
};
use dspk_kernels::events::waveforms::{self, WaveformLayoutLaunch, extract_waveforms};

use super::{
    checks::{check_block, check_pipeline, convert_duration},
    neighbours::list_neighbours,
    peak_lists::{BlockPeaks, Peaks},
};
use crate::{
    Probe, Recording,
    launch::launch,
    pipeline::{Pipeline, Progress},
    signal::get_row_vector_width,
};

/// In [`Waveforms::channels`], pads the list of an event with fewer than the maximum number of neighbours.
pub const NO_CHANNEL: u32 = waveforms::NO_CHANNEL;

/// Options of a [`WaveformCutter`]. Times are rounded to whole samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WaveformOptions {
    /// Before the peak. 0.7 ms by default.
    pub before_ms: f64,
    /// From the peak on. 1.3 ms by default.
    pub after_ms: f64,
    /// Selects the channels on the peak's shank within this many µm, 50 by default. `None` selects only the peak's.
    pub radius: Option<f64>,
}

impl Default for WaveformOptions {
    fn default() -> Self {
        Self { before_ms: 0.7, after_ms: 1.3, radius: Some(50.0) }
    }
}

/// The samples around events.
#[derive(Clone, Debug)]
pub struct Waveforms {
    values: Buffer<f32>,
    channels: Buffer<u32>,
    /// Above every channel index at construction. It saves a readback, but kernels must not rely on it.
    pub(super) channel_bound: usize,
}

impl Waveforms {
    /// Waveforms of shape (events, neighbours, samples), with the channel of each or [`NO_CHANNEL`].
    pub fn new(values: Buffer<f32>, channels: &[u32]) -> Result<Self> {
        let &[event_count, neighbour_count, _] = values.shape() else {
            return Err(Error::new_shape_mismatch("waveforms", "(events, neighbours, samples)", values.shape()));
        };
        check_length("channel indices, one per waveform", event_count.saturating_mul(neighbour_count), channels.len())?;
        let channel_bound = compute_channel_bound(channels);
        Ok(Self { channels: values.device().upload(channels, &[event_count, neighbour_count])?, values, channel_bound })
    }

    /// Shape (events, neighbours, samples). Zero in padding, and beyond the ends of the recording.
    pub fn values(&self) -> &Buffer<f32> {
        &self.values
    }

    /// Shape (events, neighbours): each waveform's channel, in ascending order, or [`NO_CHANNEL`].
    pub fn channels(&self) -> &Buffer<u32> {
        &self.channels
    }

    /// The channel indices on the host. Fails unless each is padding or below `channel_count`, which is not 0.
    pub(super) fn read_checked_channels(&self, channel_count: usize) -> Result<HostView<u32>> {
        let channels = self.channels.clone().into_host()?;
        check_index("a waveform's channel", compute_channel_bound(&channels).saturating_sub(1), channel_count)?;
        Ok(channels)
    }
}

fn compute_channel_bound(channels: &[u32]) -> usize {
    // `NO_CHANNEL` wraps to 0.
    channels.iter().fold(0, |bound, channel| channel.wrapping_add(1).max(bound)) as usize
}

/// Extracts the waveforms around peaks.
pub struct WaveformCutter {
    /// Shape (channels, neighbours).
    neighbours: Buffer<u32>,
    host_neighbours: Vec<Vec<u32>>,
    peak_offset: usize,
    waveform_len: usize,
    sample_rate: f64,
}

impl WaveformCutter {
    /// A cutter for blocks with the channels of `probe`.
    pub fn new(device: &Device, probe: &Probe, sample_rate: f64, options: &WaveformOptions) -> Result<Self> {
        let count_samples = |name, ms| convert_duration(name, ms, sample_rate).map(|count| count.round() as usize);
        let peak_offset = count_samples("the time before a peak", options.before_ms)?;
        let waveform_len = peak_offset + count_samples("the time after a peak", options.after_ms)?;
        check_parameter(waveform_len > 0, "the waveform length", waveform_len, "at least one sample")?;
        let mut host_neighbours = list_neighbours(probe, options.radius)?;
        let neighbour_count = host_neighbours.iter().map(Vec::len).fold(1, usize::max);
        host_neighbours.iter_mut().for_each(|list| list.resize(neighbour_count, NO_CHANNEL));
        let neighbours = device.upload(&host_neighbours.concat(), &[host_neighbours.len(), neighbour_count])?;
        Ok(Self { neighbours, host_neighbours, peak_offset, waveform_len, sample_rate })
    }

    /// The index of the peak in each waveform.
    pub fn samples_before(&self) -> usize {
        self.peak_offset
    }

    /// The waveforms of `peaks` in their (samples, channels) block.
    pub fn cut(&self, block: &Buffer<f32>, peaks: &BlockPeaks) -> Result<Waveforms> {
        let &Self { ref neighbours, peak_offset, waveform_len, .. } = self;
        let (device, [row_count, channel_count]) = (neighbours.device(), check_block(block, neighbours)?);
        device.check_same_device(&peaks.lists)?;
        check_shape("the peaks' block", &peaks.block_shape, block.shape())?;
        let (event_count, neighbour_count) = (peaks.len(), neighbours.shape()[1]);
        let values = self.allocate_waveforms(event_count)?;
        let channels = Buffer::empty(device, &[event_count, neighbour_count])?;
        if event_count > 0 {
            let width = get_row_vector_width(device, waveform_len);
            let part_count = if device.capabilities().cpu_core_count.is_some() { 1 } else { waveform_len / width };
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), channels.len() * part_count);
            let layout = WaveformLayoutLaunch {
                row_count,
                channel_count,
                event_count,
                neighbour_count,
                waveform_len,
                peak_offset,
            };
            let (block, peaks, neighbours) = (block.as_arg(), peaks.lists.as_arg(), neighbours.as_arg());
            let (values, channels) = (values.as_arg(), channels.as_arg());
            // In bounds: `peaks` and `neighbours` are private and list channels of the block. The kernel clamps rows.
            launch!(
                device,
                geometry,
                extract_waveforms(width, block, peaks, neighbours, values, channels, layout, geometry.mapping)
            );
        }
        Ok(Waveforms { values, channels, channel_bound: channel_count })
    }

    /// The waveforms of `peaks` in a pipeline's output. Only blocks that contain peaks are read.
    /// The result is one buffer, so pass the peaks of a long recording in batches.
    pub fn stream(
        &self, pipeline: &Pipeline, recording: &dyn Recording, peaks: &Peaks, progress: Progress,
    ) -> Result<Waveforms> {
        check_pipeline(pipeline, self.host_neighbours.len(), self.sample_rate)?;
        pipeline.device().check_same_device(&self.neighbours)?;
        let sample_count = pipeline.length(recording.layout().samples);
        peaks.check_bounds(sample_count, self.host_neighbours.len())?;
        let mut values = self.allocate_waveforms(peaks.len())?;
        let mut order: Vec<_> = (0..peaks.len()).collect();
        order.sort_by_key(|&event| peaks.samples[event]);
        let cut_block = |range: &Range<u64>| {
            let find_lower_bound = |sample: u64| order.partition_point(|&event| peaks.samples[event] < sample);
            let events = &order[find_lower_bound(range.start)..find_lower_bound(range.end)];
            let (Some(&first_event), Some(&last_event)) = (events.first(), events.last()) else { return Ok(None) };
            let start = peaks.samples[first_event].saturating_sub(self.peak_offset as u64);
            let end = peaks.samples[last_event] + (self.waveform_len - self.peak_offset).max(1) as u64;
            let block = pipeline.read(recording, start..end.min(sample_count))?;
            let (samples, channels) =
                events.iter().map(|&event| (peaks.samples[event] - start, peaks.channels[event])).unzip();
            let block_peaks = BlockPeaks::new(&block, &Peaks { samples, channels, ..Peaks::default() })?;
            Ok(Some((events, self.cut(&block, &block_peaks)?.values.into_host()?)))
        };
        let (mut host_values, event_len) = (Vec::new(), self.neighbours.shape()[1] * self.waveform_len);
        host_values.try_reserve_exact(values.len()).map_err(std::io::Error::from)?;
        host_values.resize(values.len(), 0.0);
        pipeline.for_each_block(recording, &[0..sample_count; 1], progress, cut_block, |result| {
            let Some((events, block_values)) = result else { return Ok(()) };
            for (&event, event_values) in events.iter().zip(block_values.chunks(event_len)) {
                host_values[event * event_len..][..event_len].copy_from_slice(event_values);
            }
            Ok(())
        })?;
        values.write(host_values)?;
        let lists: Vec<_> = peaks.channels.iter().map(|&channel| &self.host_neighbours[channel as usize][..]).collect();
        Waveforms::new(values, &lists.concat())
    }

    fn allocate_waveforms(&self, event_count: usize) -> Result<Buffer<f32>> {
        Buffer::empty(self.neighbours.device(), &[event_count, self.neighbours.shape()[1], self.waveform_len])
    }
}
