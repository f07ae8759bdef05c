//! Statistics of a pipeline's input and output in short windows.

use std::ops::Range;

use dspk_core::Result;

use super::{Pipeline, Progress, select_excerpts, split_range};
use crate::{
    Recording,
    invalid::{ChannelCriteria, InvalidSamples},
    signal::windows::{BlockPair, Window, compute_window_stats, get_window_len},
};

/// A pilot sample has this many evenly spaced ranges, of this many windows each.
const PILOT_RANGE_COUNT: u64 = 12;
const PILOT_WINDOWS_PER_RANGE: usize = 2;

impl Pipeline {
    /// Without stages, if f32 cannot represent the samples, subtracts each channel's typical sample in `ranges`.
    pub(crate) fn with_raw_offsets(self, recording: &dyn Recording, ranges: &[Range<u64>]) -> Result<Self> {
        self.check_ranges(recording, ranges)?;
        let is_needed =
            self.stages.is_empty() && !self.decoder.has_offsets() && recording.layout().sample_type.exceeds_f32();
        let Some(excerpt) = select_excerpts(ranges, 1, get_window_len(self.sample_rate)).pop().filter(|_| is_needed)
        else {
            return Ok(self);
        };
        let decoder = self.decoder.with_offsets_from(&self.load_rows(recording, excerpt)?)?;
        // The round trip through the host completes the offsets before other streams read them.
        self.with_offsets(&decoder.download_offsets()?)
    }

    /// The same pipeline, masking the invalid samples of `recording` if it starts with a high-pass filter.
    pub(crate) fn with_estimated_masking(self, recording: &dyn Recording) -> Result<Self> {
        if self.masking.is_some() || self.segmentation.is_some() || !self.removes_offsets() {
            return Ok(self);
        }
        let criteria = self.estimate_criteria(recording, &[0..recording.layout().samples; 1])?;
        self.with_masking(&criteria, &Vec::from_iter(0..criteria.len()), criteria.len())
    }

    /// The statistics of each `window_len` samples of `ranges`. No stage may change the channel count or the rate.
    ///
    /// Samples that f32 cannot represent are relative to the pipeline's offsets, or without any to each block's.
    pub(crate) fn measure_windows(
        &self, recording: &dyn Recording, ranges: &[Range<u64>], window_len: usize, progress: Progress,
    ) -> Result<(Vec<Window>, InvalidSamples)> {
        let input_len = self.check_ranges(recording, ranges)?;
        let measure_block = |samples: &Range<u64>| {
            let mut loaded = None;
            let mut load = |rows| self.load_rows(recording, rows).inspect(|stored| loaded = Some(stored.clone()));
            let (filtered, mask) = self.evaluate_range(&mut load, input_len, samples.clone())?;
            let stored = loaded.expect("a block that is not empty loads its input");
            let raw = match stored.sample_type.exceeds_f32() && !self.decoder.has_offsets() {
                true => self.decoder.with_offsets_from(&stored)?.decode_block(&stored)?,
                false => self.decoder.decode_block(&stored)?,
            };
            let raw_offset = (samples.start - stored.first_sample) as usize;
            let blocks = BlockPair { raw, filtered, raw_offset, has_invalid: mask.is_some() };
            let stats = compute_window_stats(&blocks, window_len)?;
            let windows = split_range(samples.clone(), window_len, samples.start).into_iter().zip(stats);
            Ok((windows, self.list_invalid_runs(mask.as_ref(), samples)?))
        };
        let (mut windows, mut collector) = (Vec::new(), self.create_invalid_collector());
        let aligned = self.clone().with_block_alignment(window_len);
        aligned.for_each_block(recording, ranges, progress, measure_block, |(block_windows, invalid_runs)| {
            windows.extend(block_windows.map(|(samples, channels)| Window { samples, channels }));
            collector.add_runs(invalid_runs);
            Ok(())
        })?;
        Ok((windows, collector.finish()))
    }

    /// The raw statistics of a pilot sample: a few evenly spaced windows of `ranges`.
    pub(crate) fn measure_pilot_windows(
        &self, recording: &dyn Recording, ranges: &[Range<u64>],
    ) -> Result<Vec<Window>> {
        let window_len = get_window_len(self.layout.sample_rate);
        let excerpts = select_excerpts(ranges, PILOT_RANGE_COUNT, PILOT_WINDOWS_PER_RANGE * window_len);
        Ok(self.to_decoding_pipeline().measure_windows(recording, &excerpts, window_len, &mut |_, _| ())?.0)
    }

    /// The criteria of each input channel, from a pilot sample of `ranges`.
    pub(crate) fn estimate_criteria(
        &self, recording: &dyn Recording, ranges: &[Range<u64>],
    ) -> Result<Vec<ChannelCriteria>> {
        let (windows, channels) = (self.measure_pilot_windows(recording, ranges)?, 0..self.decoder.column_list.len());
        Ok(channels.map(|channel| ChannelCriteria::from_windows(&windows, channel)).collect())
    }
}
