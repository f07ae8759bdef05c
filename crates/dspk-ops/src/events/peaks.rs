use std::ops::Range;

use dspk_core::{
    Buffer, Device, LaunchGeometry, Result,
    checks::{check_length, check_non_negative, check_parameter, check_positive},
};
use dspk_kernels::{
    components::mask::BlockShapeLaunch,
    events::{peaks::*, traversal::RUN_LEN},
};
use serde::{Deserialize, Serialize};

use super::{
    checks::{check_block, check_finite_samples, check_pipeline, convert_duration},
    neighbours::list_neighbours,
    peak_lists::{BlockPeaks, Peaks},
    traversal::plan_traversal,
};
use crate::{
    Probe, Recording,
    launch::launch,
    pipeline::{Pipeline, Progress},
    signal::get_row_vector_width,
};

/// The polarity of peaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// Minima, as in most extracellular spikes.
    #[default]
    Negative,
    /// Maxima.
    Positive,
    /// Minima and maxima.
    Both,
}

/// What a peak must exceed within the exclusion time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    /// Every sample of its channel, as in SpikeInterface's `by_channel`. A spike is then detected
    /// on each channel where it crosses the threshold.
    ByChannel,
    /// Every peak on its shank within this many µm, each relative to its channel's threshold,
    /// as in SpikeInterface's `locally_exclusive`.
    Radius(f64),
}

/// Options of a [`PeakDetector`]. The defaults are SpikeInterface's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeakOptions {
    /// In noise levels. 5 by default.
    pub threshold: f64,
    /// The polarity of the peaks to detect.
    pub sign: Sign,
    /// What a peak must exceed. A radius of 50 µm by default.
    pub exclusion: Exclusion,
    /// The exclusion time before and after a peak, rounded down to whole samples. 1 ms by default.
    pub exclusion_ms: f64,
}

impl Default for PeakOptions {
    fn default() -> Self {
        Self { threshold: 5.0, sign: Sign::default(), exclusion: Exclusion::Radius(50.0), exclusion_ms: 1.0 }
    }
}

impl PeakOptions {
    /// Fails as [`PeakDetector::new`] would, before the noise levels are known.
    pub fn check(&self, probe: &Probe, sample_rate: f64) -> Result<()> {
        self.resolve_exclusion(probe, sample_rate).map(drop)
    }

    /// The exclusion time in samples, and each channel's neighbours.
    fn resolve_exclusion(&self, probe: &Probe, sample_rate: f64) -> Result<(usize, Vec<Vec<u32>>)> {
        let Self { threshold, exclusion_ms, .. } = *self;
        check_positive("the threshold", threshold)?;
        let exclusion_len = convert_duration("the exclusion time", exclusion_ms, sample_rate)? as usize;
        let radius = match self.exclusion {
            Exclusion::ByChannel => None,
            Exclusion::Radius(radius) => Some(radius),
        };
        let (value, expected) =
            (format_args!("{exclusion_ms} ms"), format_args!("at least one sample at {sample_rate} Hz"));
        check_parameter(exclusion_len > 0 || radius.is_some(), "the exclusion time", value, expected)?;
        Ok((exclusion_len, list_neighbours(probe, radius)?))
    }
}

/// Detects peaks beyond fixed thresholds, with no limit on their number.
///
/// [`detect_peaks`](super::detect_peaks) measures the noise levels itself, and tracks their changes.
pub struct PeakDetector {
    thresholds: Buffer<f32>,
    /// In the layout of [`ChannelTables`].
    neighbours: Buffer<u32>,
    exclusion_len: usize,
    options: PeakOptions,
    sample_rate: f64,
}

impl PeakDetector {
    /// `noise` has a level for each channel of `probe`. A channel that is excluded, or whose level
    /// is 0, has no peaks.
    pub fn new(device: &Device, probe: &Probe, sample_rate: f64, noise: &[f32], options: &PeakOptions) -> Result<Self> {
        let (exclusion_len, lists) = options.resolve_exclusion(probe, sample_rate)?;
        let channel_count = lists.len();
        check_length("noise levels, one per channel", channel_count, noise.len())?;
        let mut thresholds = Vec::new();
        for (channel, &level) in noise.iter().enumerate() {
            check_non_negative(format_args!("the noise level of channel {channel}"), level.into())?;
            let is_live = level > 0.0 && !probe.channels[channel].excluded;
            thresholds.push(if is_live { level * options.threshold as f32 } else { f32::INFINITY });
        }
        let max_neighbour_count = lists.iter().map(Vec::len).max().unwrap_or(0);
        let comparison_count = RUN_LEN * max_neighbour_count * (2 * exclusion_len + 3 * RUN_LEN);
        device.check_loop_iterations(comparison_count.max(2 * channel_count))?;
        let mut neighbours = vec![channel_count as u32 + 1];
        lists.iter().enumerate().for_each(|(channel, list)| neighbours.push(neighbours[channel] + list.len() as u32));
        neighbours.extend(lists.into_iter().flatten());
        let thresholds = Buffer::from_vec(device, thresholds, &[channel_count])?;
        let neighbours = device.upload_vector(&neighbours)?;
        Ok(Self { thresholds, neighbours, exclusion_len, options: *options, sample_rate })
    }

    /// The peaks of a (samples, channels) block. Samples outside it count as 0.
    pub fn detect(&self, block: &Buffer<f32>) -> Result<Peaks> {
        self.locate(block)?.to_host()
    }

    /// The same peaks on the device, for waveform extraction.
    pub fn locate(&self, block: &Buffer<f32>) -> Result<BlockPeaks> {
        self.locate_in_rows(block, block, 0, 0..check_block(block, &self.thresholds)?[0])
    }

    /// The peaks of a pipeline's entire output. Only the peaks are read back from the device.
    pub fn stream(&self, pipeline: &Pipeline, recording: &dyn Recording, progress: Progress) -> Result<Peaks> {
        check_pipeline(pipeline, self.thresholds.len(), self.sample_rate)?;
        pipeline.device().check_same_device(&self.thresholds)?;
        let sample_count = pipeline.length(recording.layout().samples);
        let search_block = |samples: &Range<u64>| {
            let read_range = self.get_read_range(samples, sample_count);
            let block = pipeline.read(recording, read_range.clone())?;
            self.find_peaks(&block, &block, read_range.start, samples)
        };
        let mut peaks = Peaks::default();
        pipeline.for_each_block(recording, &[0..sample_count; 1], progress, search_block, |block_peaks| {
            peaks.append(block_peaks);
            Ok(())
        })?;
        Ok(peaks)
    }

    /// The range that the peaks among `samples` depend on, in a signal of `sample_count` samples.
    pub(super) fn get_read_range(&self, samples: &Range<u64>, sample_count: u64) -> Range<u64> {
        // The extremum test of the furthest neighbour reads one more sample.
        let halo = self.exclusion_len as u64 + 1;
        samples.start.saturating_sub(halo)..sample_count.min(samples.end + halo)
    }

    /// The peaks of `scaled` among `samples`, with their amplitudes in `block`. Both start at `first_sample`.
    pub(super) fn find_peaks(
        &self, scaled: &Buffer<f32>, block: &Buffer<f32>, first_sample: u64, samples: &Range<u64>,
    ) -> Result<Peaks> {
        let rows = (samples.start - first_sample) as usize..(samples.end - first_sample) as usize;
        let mut peaks = self.locate_in_rows(scaled, block, first_sample, rows)?.to_host()?;
        peaks.samples.iter_mut().for_each(|sample| *sample += first_sample);
        Ok(peaks)
    }

    fn locate_in_rows(
        &self, scaled: &Buffer<f32>, block: &Buffer<f32>, first_sample: u64, rows: Range<usize>,
    ) -> Result<BlockPeaks> {
        assert_eq!(scaled.shape(), block.shape());
        let (device, [row_count, channel_count]) = (block.device(), check_block(block, &self.thresholds)?);
        if rows.is_empty() {
            return BlockPeaks::allocate_lists(device, [row_count, channel_count], 0);
        }
        let (peak_mask, summaries) = self.compute_peak_mask(scaled, rows)?;
        let (mut offsets, mut peak_count) = (Vec::with_capacity(peak_mask.shape()[0]), 0);
        for summary in summaries.clone().into_host()?.chunks(SUMMARY_LEN) {
            if summary[PEAK_COUNT] >= NON_FINITE_FLAG {
                check_finite_samples(first_sample, block)?;
            }
            offsets.push(peak_count as u32);
            peak_count += (summary[PEAK_COUNT] % NON_FINITE_FLAG) as usize;
        }
        let peaks = BlockPeaks::allocate_lists(device, [row_count, channel_count], peak_count)?;
        if peak_count == 0 {
            return Ok(peaks);
        }
        let offsets = device.upload_vector(&offsets)?;
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), row_count);
        // In bounds: `offsets` and the length of the lists come from the counts of this same private mask.
        launch!(
            device,
            geometry,
            compact_peaks(
                get_row_vector_width(device, channel_count),
                block.as_arg(),
                peak_mask.as_arg(),
                summaries.as_arg(),
                offsets.as_arg(),
                peaks.lists.as_arg(),
                BlockShapeLaunch { row_count, channel_count },
                peak_count,
                geometry.mapping,
            )
        );
        Ok(peaks)
    }

    /// The mask of the peaks in `rows`, and the summary of each of its runs.
    fn compute_peak_mask(&self, block: &Buffer<f32>, rows: Range<usize>) -> Result<(Buffer<u32>, Buffer<u32>)> {
        let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
        let (run_count, width) = (row_count.div_ceil(RUN_LEN), get_row_vector_width(device, channel_count));
        let candidates = Buffer::<u32>::empty(device, &[run_count, channel_count])?;
        let peak_mask = Buffer::empty(device, &[run_count, channel_count])?;
        let summaries = Buffer::empty(device, &[run_count, SUMMARY_LEN])?;
        let new_search = || PeakSearchLaunch {
            row_count,
            channel_count,
            start_row: rows.start,
            end_row: rows.end,
            exclusion_len: self.exclusion_len,
            finds_positive: u32::from(self.options.sign != Sign::Negative),
            finds_negative: u32::from(self.options.sign != Sign::Positive),
        };
        let is_by_channel = self.options.exclusion == Exclusion::ByChannel;
        let (geometry, traversal) = plan_traversal(device, row_count, channel_count / width);
        // In bounds: `candidates` and `summaries` cover the block, which has a channel for each threshold.
        launch!(
            device,
            geometry,
            mark_candidates(
                width,
                block.as_arg(),
                self.thresholds.as_arg(),
                candidates.as_arg(),
                summaries.as_arg(),
                new_search(),
                is_by_channel.into(),
                traversal,
            )
        );
        device.throttle_launches()?;
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), run_count * channel_count);
        // In bounds: `candidates` marks only rows of the block, and the private neighbour lists only its channels.
        launch!(
            device,
            geometry,
            suppress_non_maxima(
                block.as_arg(),
                ChannelTablesLaunch { thresholds: self.thresholds.as_arg(), neighbours: self.neighbours.as_arg() },
                candidates.as_arg(),
                peak_mask.as_arg(),
                summaries.as_arg(),
                new_search(),
                !is_by_channel,
                geometry.mapping,
            )
        );
        Ok((peak_mask, summaries))
    }
}
