use dspk_core::{
    Buffer, Device, Error, Result,
    checks::{check_length, check_parameter},
};

use super::{
    Delays, Preset,
    checks::check_supported,
    conditioning::Conditioning,
    stages::{MaskedMatrix, SparseRows},
};
use crate::{
    Layout,
    invalid::{CausalDetector, Mask},
    pipeline::check_match,
    signal::{CausalFilter, RawBlock, Reference, ReferenceInputs, Sample, SampleDecoder, SampleType},
};

/// Whitens samples as they arrive, for closed-loop use.
///
/// The filter runs forward only, so it shifts phases and its roll-off is half that of the fit.
/// Its state persists between calls, so the result is independent of the block size.
/// All device memory for valid samples is reserved at the start.
pub struct CausalWhitener {
    conditioning: Conditioning,
    decoder: SampleDecoder,
    detector: Option<CausalDetector>,
    filter: Option<CausalFilter>,
    reference: Option<Reference>,
    matrix: MaskedMatrix,
    stored: Buffer<u8>,
    /// Ping-pong buffers: each step reads one and writes the other.
    conditioned: [Buffer<f32>; 2],
    whitened: Buffer<f32>,
    unused_flag: Buffer<u32>,
    processed_count: u64,
    /// Whether the filter removes any constant, so that no mean is subtracted.
    removes_offsets: bool,
}

impl CausalWhitener {
    pub(super) fn new(
        device: &Device, conditioning: &Conditioning, rows: SparseRows, max_block_len: usize,
    ) -> Result<Self> {
        check_parameter(max_block_len > 0, "the maximum block length", max_block_len, "at least one sample")?;
        let check_causal = |is_causal: bool, step: &str, remedy: &str| {
            check_supported(is_causal, step, format_args!("it needs future samples, which is not causal: fit {remedy}"))
        };
        check_causal(conditioning.preset != Preset::Kilosort4, "Kilosort's batch centring", "with another preset")?;
        check_causal(conditioning.delays == Delays::Keep, "correcting sampling delays", "with the delays kept")?;
        check_causal(conditioning.line_noise.is_none(), "removing line noise", "with the line noise kept")?;
        device.check_loop_iterations(max_block_len.saturating_add(1))?;
        let Layout { sample_type, channels: column_count, sample_rate, .. } = conditioning.layout;
        let create_filter = |design| CausalFilter::new(device, &design, sample_rate, conditioning.get_pitch());
        let allocate_block = || Buffer::empty(device, &[max_block_len, conditioning.get_pitch()]);
        let decoder = SampleDecoder::new(device, sample_type, column_count, &conditioning.list_columns())?;
        let create_detector = || CausalDetector::new(device, &decoder, &conditioning.invalid_criteria, max_block_len);
        // The input may have either float type.
        let row_bytes =
            column_count * if sample_type.is_float() { size_of::<f64>() } else { sample_type.get_byte_count() };
        Ok(Self {
            conditioning: conditioning.clone(),
            detector: (!conditioning.invalid_criteria.is_empty()).then(create_detector).transpose()?,
            decoder: decoder.with_offsets(&conditioning.offsets)?,
            filter: conditioning.filter.map(create_filter).transpose()?,
            reference: conditioning.create_reference(device)?,
            matrix: conditioning.upload_matrix(device, rows)?,
            stored: Buffer::empty(device, &[max_block_len.saturating_mul(row_bytes)])?,
            conditioned: [allocate_block()?, allocate_block()?],
            whitened: Buffer::empty(device, &[max_block_len, conditioning.probe.channels.len()])?,
            unused_flag: Buffer::empty(device, &[1])?,
            processed_count: 0,
            removes_offsets: conditioning.create_filter(device)?.is_some_and(|filter| filter.removes_offset()),
        })
    }

    /// Whitens the next `samples`, rows of stored channels, into `output`, rows of the probe's
    /// channels. Invalid arguments leave the state unchanged.
    pub fn process<S: Sample>(&mut self, samples: &[S], output: &mut [f32]) -> Result<()> {
        let Layout { sample_type, channels: column_count, .. } = self.conditioning.layout;
        let (max_block_len, channel_count) = (self.whitened.shape()[0], self.whitened.shape()[1]);
        check_match(sample_type.accepts(S::TYPE), "the sample type", sample_type, S::TYPE)?;
        let expected = format_args!("that of complete rows of {column_count} channels");
        check_parameter(samples.len().is_multiple_of(column_count), "the input length", samples.len(), expected)?;
        check_length("output values", samples.len() / column_count * channel_count, output.len())?;
        match S::TYPE {
            SampleType::Float32 => self.check_finite::<f32>(bytemuck::cast_slice(samples))?,
            SampleType::Float64 => self.check_finite::<f64>(bytemuck::cast_slice(samples))?,
            _ => (),
        }
        let outputs = output.chunks_mut(max_block_len * channel_count);
        for (samples, output) in samples.chunks(max_block_len * column_count).zip(outputs) {
            let (bytes, row_count) = (self.upload_bytes(bytemuck::cast_slice(samples))?, samples.len() / column_count);
            let raw = RawBlock { bytes, row_count, first_sample: self.processed_count, sample_type: S::TYPE };
            self.process_block(&raw, output)?;
            self.processed_count += row_count as u64;
        }
        Ok(())
    }

    fn upload_bytes(&mut self, bytes: &[u8]) -> Result<Buffer<u8>> {
        // `write` is in place only for an allocation's sole owner, so the view replaces the buffer. A copy on write,
        // after a failed call, leaves an allocation that may be too short for this block.
        let (device, shape) = (self.whitened.device(), [bytes.len()]);
        let view = Buffer::from_handle(device, self.stored.handle().clone(), &shape);
        self.stored = view.or_else(|_| Buffer::empty(device, &shape))?;
        self.stored.write(bytes.to_vec()).map(|()| self.stored.clone())
    }

    fn check_finite<F: Copy + Into<f64>>(&self, samples: &[F]) -> Result<()> {
        let Conditioning { layout, probe, live, .. } = &self.conditioning;
        for (sample, row) in (self.processed_count..).zip(samples.chunks(layout.channels)) {
            let mut columns = live.iter().map(|&channel| probe.channels[channel].column);
            if let Some(channel) = columns.find(|&column| !(row[column].into() as f32).is_finite()) {
                return Err(Error::Sample { channel, sample });
            }
        }
        Ok(())
    }

    fn process_block(&mut self, stored: &RawBlock, output: &mut [f32]) -> Result<()> {
        let row_count = stored.row_count;
        let (mut current, mut scratch) =
            (self.conditioned[0].slice_leading_rows(row_count)?, self.conditioned[1].slice_leading_rows(row_count)?);
        if self.processed_count == 0 && self.removes_offsets && stored.sample_type.exceeds_f32() {
            self.decoder = self.decoder.with_offsets_from(&RawBlock { row_count: 1, ..stored.clone() })?;
        }
        self.decoder.launch(stored, &current, &self.unused_flag);
        let mut mask_words = None;
        if let Some(detector) = &mut self.detector {
            // Saturation limits apply to 16-bit samples as they are stored.
            let needs_raw = stored.sample_type.is_16_bit() && self.decoder.has_offsets();
            if needs_raw {
                self.decoder.with_offsets(&[])?.launch(stored, &scratch, &self.unused_flag);
            }
            mask_words = Some(detector.track_block(if needs_raw { &scratch } else { &current }, self.removes_offsets)?);
        }
        if let Some(filter) = &mut self.filter {
            filter.launch(&current, &scratch);
            std::mem::swap(&mut current, &mut scratch);
        }
        let whitened = self.whiten_filtered(&current, &scratch, None)?;
        let Some(mask_words) = mask_words else {
            output.copy_from_slice(&whitened.into_host()?);
            return Ok(());
        };
        // The steps after the filter have no state, so they are repeated for the rare block with invalid samples.
        let (values, host_mask_words) = whitened.into_host_with(mask_words.clone())?;
        output.copy_from_slice(&values);
        if host_mask_words.iter().any(|&word| word != 0) {
            let whitened = self.whiten_filtered(&current, &scratch, Some(&Mask::new(mask_words, 0, row_count)))?;
            output.copy_from_slice(&whitened.into_host()?);
        }
        Ok(())
    }

    fn whiten_filtered(
        &self, filtered: &Buffer<f32>, scratch: &Buffer<f32>, mask: Option<&Mask>,
    ) -> Result<Buffer<f32>> {
        mask.inspect(|mask| mask.zero_samples(filtered, 0));
        if let Some(reference) = &self.reference {
            let inputs = ReferenceInputs { offsets: None, mask: mask.map(|mask| mask.align_with(filtered, 0)) };
            reference.launch(filtered, inputs, scratch);
        }
        let whitened = self.whitened.slice_leading_rows(filtered.shape()[0])?;
        self.matrix.matrix.launch(if self.reference.is_some() { scratch } else { filtered }, &whitened)?;
        mask.iter().try_for_each(|mask| self.matrix.impute_invalid(&whitened, 0, mask))?;
        Ok(whitened)
    }
}
