//! Computes one range of a pipeline's output.

use std::ops::Range;

use dspk_core::{
    Buffer, CancellationToken, Result,
    checks::{check_length, check_parameter},
};

use super::{BlockRequest, Operator, Pipeline, SignalBlock, chain::Masking, check_layout, split_range};
use crate::{
    Recording,
    invalid::Mask,
    signal::{RawBlock, Sample, SampleType, concatenate_rows},
    tuning::pipeline::MIN_OVERLAPPED_VALUE_COUNT,
};

/// Returns a block that covers a range of stored rows.
type RowLoader<'a> = &'a mut dyn FnMut(Range<u64>) -> Result<RawBlock>;

/// A block, with the mask of the input's invalid samples if it may have any.
type WithMask<T> = (T, Option<Mask>);

#[derive(Clone)]
enum StageInput {
    /// 16-bit samples without offsets, which the first stage may decode itself.
    Raw(RawBlock),
    Decoded(SignalBlock),
}

type StageCall<'a> = (&'a dyn Operator, BlockRequest);

impl Pipeline {
    /// These `samples` of the output, of shape (samples, channels).
    pub fn read(&self, recording: &dyn Recording, samples: Range<u64>) -> Result<Buffer<f32>> {
        Ok(self.read_masked(recording, samples)?.0)
    }

    pub(crate) fn read_masked(&self, recording: &dyn Recording, samples: Range<u64>) -> Result<WithMask<Buffer<f32>>> {
        let input_len = self.check_ranges(recording, std::slice::from_ref(&samples))?;
        self.evaluate_range(&mut |rows| self.load_rows(recording, rows), input_len, samples)
    }

    /// The output for a (samples, stored channels) block on the device, which is treated as a complete recording.
    pub fn apply<S: Sample>(&self, stored: &Buffer<S>) -> Result<Buffer<f32>> {
        let (raw, mut pipeline) = (self.decoder.wrap_block(stored)?, self.clone());
        let input_len = raw.row_count as u64;
        // The block is a single segment.
        pipeline.segmentation.iter_mut().for_each(|segmentation| segmentation.segment_len = raw.row_count);
        Ok(pipeline.evaluate_range(&mut |_| Ok(raw.clone()), input_len, 0..self.length(input_len))?.0)
    }

    /// Checks the layout of `recording` and that `ranges` are within the output. Returns the recording's length.
    pub(super) fn check_ranges(&self, recording: &dyn Recording, ranges: &[Range<u64>]) -> Result<u64> {
        let layout = recording.layout();
        check_layout(&self.layout, &layout)?;
        let output_len = self.length(layout.samples);
        for range @ Range { start, end } in ranges {
            let expected = format_args!("within a recording of {output_len} samples");
            check_parameter(start <= end && *end <= output_len, "a range", format_args!("{range:?}"), expected)?;
        }
        Ok(layout.samples)
    }

    pub(super) fn load_rows(&self, recording: &dyn Recording, samples: Range<u64>) -> Result<RawBlock> {
        // Kernels index the block by this layout, and a `Recording` can return another one at each call.
        let (layout, row_count) = (recording.layout(), (samples.end - samples.start) as usize);
        check_layout(&self.layout, &layout)?;
        let byte_count = row_count.saturating_mul(layout.get_row_bytes());
        let bytes = recording.load(&self.device, samples.start, byte_count)?;
        self.device.check_same_device(&bytes)?;
        check_length("bytes from the recording", byte_count, bytes.len())?;
        Ok(RawBlock { bytes, row_count, first_sample: samples.start, sample_type: layout.sample_type })
    }

    pub(super) fn evaluate_range(
        &self, load: RowLoader, input_len: u64, samples: Range<u64>,
    ) -> Result<WithMask<Buffer<f32>>> {
        CancellationToken::check_current()?;
        if samples.is_empty() {
            return Ok((Buffer::empty(&self.device, &[0, self.channel_count])?, None));
        }
        let first_stage = self.segmentation.map_or(0, |segmentation| segmentation.stage_count);
        let (calls, input_range) = self.plan_stages(first_stage..self.stages.len(), input_len, &samples);
        let input = match (&self.masking, self.segmentation) {
            (Some(masking), _) => return self.evaluate_masked(masking, load, calls, input_range),
            (None, Some(segmentation)) => {
                let segments = split_range(input_range, segmentation.segment_len, 0);
                StageInput::Decoded(self.evaluate_segments(first_stage, load, input_len, &segments)?)
            }
            (None, None) => self.prepare_input(&load(input_range)?)?,
        };
        Ok((self.evaluate_stages(&calls, input)?.crop_to(&samples)?, None))
    }

    /// Propagates `final_range` backward through `stages`. Returns their calls in order, and the first's input range.
    fn plan_stages(
        &self, stages: Range<usize>, input_len: u64, final_range: &Range<u64>,
    ) -> (Vec<StageCall<'_>>, Range<u64>) {
        let (mut calls, mut range) = (Vec::new(), final_range.clone());
        for index in stages.rev() {
            let input_len = self.compute_len_after(index, input_len);
            let request = BlockRequest { output_range: range, input_len, final_range: final_range.clone(), mask: None };
            range = self.stages[index].get_input_range(&request);
            range.end = range.end.min(input_len);
            calls.insert(0, (&*self.stages[index], request));
        }
        (calls, range)
    }

    fn prepare_input(&self, raw: &RawBlock) -> Result<StageInput> {
        if raw.sample_type.is_16_bit() && !self.decoder.has_offsets() {
            return Ok(StageInput::Raw(raw.clone()));
        }
        // Where any constant may be subtracted, one from the block itself minimises the rounding error.
        let is_recentred = raw.sample_type.exceeds_f32() && self.removes_offsets();
        let recentred = is_recentred.then(|| self.decoder.with_offsets_from(raw)).transpose()?;
        SignalBlock::from_raw(recentred.as_ref().unwrap_or(&self.decoder), raw).map(StageInput::Decoded)
    }

    fn evaluate_stages(&self, calls: &[StageCall], input: StageInput) -> Result<SignalBlock> {
        let mut calls = calls.iter();
        let block = match input {
            StageInput::Decoded(block) => block,
            StageInput::Raw(raw) => match calls.next() {
                Some((stage, request)) => stage.process_raw(&self.decoder, &raw, request)?,
                None => SignalBlock::from_raw(&self.decoder, &raw)?,
            },
        };
        calls.try_fold(block, |block, (stage, request)| stage.process_block(block, request))
    }

    /// Evaluates the first `stage_count` stages for each of the consecutive `segments`, and concatenates the results.
    fn evaluate_segments(
        &self, stage_count: usize, load: RowLoader, input_len: u64, segments: &[Range<u64>],
    ) -> Result<SignalBlock> {
        let mut evaluate_segment = |segment: &Range<u64>| {
            let (calls, input_range) = self.plan_stages(0..stage_count, input_len, segment);
            let input = self.prepare_input(&load(input_range)?)?;
            self.evaluate_stages(&calls, input)
        };
        if let [segment] = segments {
            return evaluate_segment(segment);
        }
        let blocks = segments.iter().map(|segment| evaluate_segment(segment)?.crop_to(segment));
        Ok(SignalBlock::new(concatenate_rows(&blocks.collect::<Result<Vec<_>>>()?)?, segments[0].start))
    }

    /// Scans the input for invalid samples, and evaluates all `calls`, with a mask if there may be any.
    fn evaluate_masked(
        &self, masking: &Masking, load: RowLoader, mut calls: Vec<StageCall>, input_range: Range<u64>,
    ) -> Result<WithMask<Buffer<f32>>> {
        let (input_len, samples, margin) = (calls[0].1.input_len, calls[0].1.final_range.clone(), masking.extra_margin);
        let raw = load(input_range.start.saturating_sub(margin)..input_len.min(input_range.end + margin))?;
        let input = self.prepare_input(&raw)?;
        let compute_output = |calls: &[StageCall], input| self.evaluate_stages(calls, input)?.crop_to(&samples);

        // Saturation limits apply to 16-bit samples as they are stored.
        let decoded = match &input {
            StageInput::Decoded(block) if !raw.sample_type.is_16_bit() => Some(block.values.clone()),
            _ => None,
        };
        let flags = match &decoded {
            Some(values) => {
                masking.detector.scan_block(&values.clone().into_bytes()?, raw.row_count, SampleType::Float32)?
            }
            None => masking.detector.scan_block(&raw.bytes, raw.row_count, raw.sample_type)?,
        };
        let is_clean = |flags: &[u32]| flags.iter().all(|&flag| flag == 0);
        if masking.is_dilated && (input_range.start == 0 || input_range.end == input_len) {
            // The ends of the recording are masked regardless of the flags.
        } else if self.is_on_cpu() {
            if is_clean(&flags.into_host()?) {
                return Ok((compute_output(&calls, input)?, None));
            }
        } else {
            // A GPU runs speculatively without a mask. In a long block, the later stages overlap the read of the flags.
            let block = self.evaluate_stages(&calls[..1], input.clone())?;
            let is_overlapped = block.values.len() >= MIN_OVERLAPPED_VALUE_COUNT;
            let finish_read = is_overlapped.then(|| flags.start_read()).transpose()?;
            let speculative_output = compute_output(&calls[1..], StageInput::Decoded(block))?;
            let host_flags = match finish_read {
                Some(finish_read) => self.device.flush().and_then(|()| finish_read())?,
                None => flags.clone().into_host()?,
            };
            if is_clean(&host_flags) {
                return Ok((speculative_output, None));
            }
        }

        let values = decoded.map_or_else(|| self.decoder.with_offsets(&[])?.decode_block(&raw), Ok)?;
        let mask = masking.detector.classify_block(&values, raw.first_sample)?;
        let input = match self.removes_offsets() {
            true => StageInput::Decoded(SignalBlock::new(mask.bridge_gaps(&values)?, raw.first_sample)),
            false => input,
        };
        let mask = if masking.is_dilated { mask.dilate(input_len)? } else { mask };
        calls.iter_mut().for_each(|(_, request)| request.mask = Some(mask.clone()));
        Ok((compute_output(&calls, input)?, Some(mask)))
    }
}
