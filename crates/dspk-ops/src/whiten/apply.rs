use std::{io, ops::Range};

use dspk_core::{Buffer, Device, Result};

use super::{
    Output, Progress, StreamSummary, checks::check_sufficient_data, conditioning::Conditioning, stages::SparseRows,
};
use crate::{
    Recording,
    pipeline::{Pipeline, Stage},
    signal::Sample,
};

/// A [`Whitener`](super::Whitener) on a device.
pub struct DeviceWhitener {
    conditioning: Conditioning,
    conditioned: Pipeline,
    whitened: Pipeline,
}

impl DeviceWhitener {
    pub(super) fn new(device: &Device, conditioning: &Conditioning, rows: SparseRows) -> Result<Self> {
        let conditioned = conditioning.build_pipeline(device)?;
        let whitened = conditioned.clone().then(Stage::from_operator(conditioning.upload_matrix(device, rows)?))?;
        Ok(Self { conditioning: conditioning.clone(), conditioned, whitened })
    }

    /// Processes blocks of about `sample_count` samples. It changes the result only by rounding.
    pub fn with_block_samples(self, sample_count: usize) -> Self {
        let conditioned = self.conditioned.with_block_samples(sample_count);
        Self { conditioned, whitened: self.whitened.with_block_samples(sample_count), ..self }
    }

    /// The filter, the reference and W, over the probe's channels.
    pub fn pipeline(&self) -> &Pipeline {
        &self.whitened
    }

    /// The filter and reference without W, over the probe's channels. Those that are not live are zero.
    pub fn conditioning(&self) -> Result<Pipeline> {
        self.conditioning.expand_to_probe(self.conditioned.clone())
    }

    /// Whitens a (samples, stored channels) block that is on the device, as a complete recording.
    pub fn apply<S: Sample>(&self, stored: &Buffer<S>) -> Result<Buffer<f32>> {
        check_sufficient_data(!stored.is_empty(), "the block has no samples")?;
        self.whitened.apply(stored)
    }

    /// The conditioned and the whitened `samples` of a recording, both over the probe's channels.
    pub fn read_excerpt(&self, recording: &dyn Recording, samples: Range<u64>) -> Result<[Vec<f32>; 2]> {
        let read_values = |pipeline: &Pipeline| -> Result<Vec<f32>> {
            let mut values = Vec::new();
            let read = |block: &Range<u64>| pipeline.read(recording, block.clone())?.into_host();
            pipeline.for_each_block(recording, std::slice::from_ref(&samples), &mut |_, _| (), read, |block| {
                values.extend_from_slice(&block);
                Ok(())
            })?;
            Ok(values)
        };
        Ok([read_values(&self.conditioning()?)?, read_values(&self.whitened)?])
    }

    /// Whitens a recording of any length, and passes its bytes to `sink` in order. Returns the saturated value count.
    pub fn stream(
        &self, recording: &dyn Recording, output: Output, sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
        progress: Progress,
    ) -> Result<u64> {
        self.whitened.stream(recording, output, sink, progress)
    }

    /// As [`stream`](Self::stream), and also lists the invalid samples.
    pub fn stream_with_summary(
        &self, recording: &dyn Recording, output: Output, sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
        progress: Progress,
    ) -> Result<StreamSummary> {
        self.whitened.stream_with_summary(recording, output, sink, progress)
    }
}
