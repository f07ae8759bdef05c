//! Configures the masking of invalid samples, and reports them.

use std::{ops::Range, sync::Arc};

use dspk_core::Result;

use super::{BlockRequest, Operator, Pipeline, Progress, SignalBlock, chain::Masking};
use crate::{
    Recording,
    invalid::{ChannelCriteria, ChannelRun, Detector, InvalidCollector, InvalidSamples, Mask},
};

/// The maximum rounding error, in units of the resolution. As a noise level it keeps a threshold of 5 above two counts.
const ROUNDING_LEVEL: f32 = 0.5;

/// Zeroes the invalid samples in place. Its input is a new buffer from the decoder or a built-in stage.
struct ZeroInvalid;

impl Operator for ZeroInvalid {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        request.mask.iter().for_each(|mask| mask.zero_samples(&input.values, input.first_sample));
        Ok(input)
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        Some(levels)
    }
}

impl Pipeline {
    /// Detects invalid samples by `criteria` on the first channels, whose indices in a report are `report_channels` of
    /// `report_channel_count`. They are bridged and then zeroed after the stage that removes offsets. Without such a
    /// stage they are zeroed before and after all stages so far, which must keep the channels and the rate.
    pub(crate) fn with_masking(
        mut self, criteria: &[ChannelCriteria], report_channels: &[usize], report_channel_count: usize,
    ) -> Result<Self> {
        let detector = Detector::new(&self.device, &self.decoder, criteria)?;
        let offset_removal = self.find_offset_removal();
        let end = offset_removal.map_or(self.stages.len(), |index| index + 1);
        // The far end of a filter's margin has negligible weight, so it can serve as the detector's halo.
        let margin: usize = self.stages[..end].iter().map(|stage| stage.get_margin()).sum();
        let extra_margin = detector.get_halo().saturating_sub(if offset_removal.is_some() { margin } else { 0 }) as u64;
        self.stages.insert(end, Arc::new(ZeroInvalid));
        if offset_removal.is_none() && end > 0 {
            self.stages.insert(0, Arc::new(ZeroInvalid));
        }
        let (criteria, report_channels) = (criteria.into(), report_channels.into());
        self.masking = Some(Masking {
            detector,
            criteria,
            report_channels,
            report_channel_count,
            extra_margin,
            is_dilated: false,
        });
        Ok(self)
    }

    /// Also masks the samples beside each gap and at the ends of the recording. There the filter turns strong periodic
    /// interference into a transient, which no later stage can remove.
    pub(crate) fn with_dilated_mask(mut self) -> Self {
        self.masking.iter_mut().for_each(|masking| masking.is_dilated = true);
        self
    }

    pub(crate) fn has_masking(&self) -> bool {
        self.masking.is_some()
    }

    /// The noise level of each output that is due to the rounding of the stored samples, or 0 where it is unknown.
    pub(crate) fn compute_rounding_levels(&self) -> Vec<f32> {
        let default_resolution = if self.layout.sample_type.is_float() { 0.0 } else { 1.0 };
        let criteria = self.masking.as_ref().map_or(&[][..], |masking| &masking.criteria);
        let get_level = |channel: usize| {
            ROUNDING_LEVEL * criteria.get(channel).map_or(default_resolution, |criteria| criteria.resolution)
        };
        let levels = (0..self.decoder.column_list.len()).map(get_level).collect();
        let propagated = self.stages.iter().try_fold(levels, |levels, stage| stage.propagate_noise(levels));
        propagated.unwrap_or_else(|| vec![0.0; self.channel_count])
    }

    /// The samples of `recording` that are invalid, and so zero in the output. Only a whitener's pipeline has any.
    pub fn find_invalid_samples(&self, recording: &dyn Recording, progress: Progress) -> Result<InvalidSamples> {
        let list_runs = |samples: &Range<u64>| {
            self.list_invalid_runs(self.read_masked(recording, samples.clone())?.1.as_ref(), samples)
        };
        let (output_len, mut collector) = (self.length(recording.layout().samples), self.create_invalid_collector());
        self.for_each_block(recording, &[0..output_len; 1], progress, list_runs, |runs| {
            collector.add_runs(runs);
            Ok(())
        })?;
        Ok(collector.finish())
    }

    pub(crate) fn create_invalid_collector(&self) -> InvalidCollector {
        match &self.masking {
            Some(masking) => InvalidCollector::new(masking.report_channels.to_vec(), masking.report_channel_count),
            None => InvalidCollector::new(Vec::new(), 0),
        }
    }

    /// The runs of `mask`, in stored samples, within the time span of these `samples` of the output.
    pub(crate) fn list_invalid_runs(&self, mask: Option<&Mask>, samples: &Range<u64>) -> Result<Vec<ChannelRun>> {
        let (Some(mask), Some(masking)) = (mask, &self.masking) else { return Ok(Vec::new()) };
        let [start, end] = [samples.start, samples.end]
            .map(|sample| (sample as f64 * (self.layout.sample_rate / self.sample_rate)).round() as u64);
        mask.list_runs(&(start..end), masking.criteria.len())
    }
}
