use std::{io, ops::Range};

use dspk_core::Result;

use super::{Pipeline, Progress};
use crate::{Recording, invalid::InvalidSamples, signal::Quantiser};

/// The output format. Both are little-endian, samples × channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    /// Unscaled. Whitened samples have a standard deviation near 1.
    Float32,
    /// Multiplied by `scale`, rounded and saturated.
    Int16 {
        /// Kilosort uses 200.
        scale: f32,
    },
}

/// The values that streaming clipped or zeroed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StreamSummary {
    /// The number of values that were saturated to int16.
    pub clipped_count: u64,
    /// The samples that are invalid, and so zero in the output.
    pub invalid_samples: InvalidSamples,
}

impl Pipeline {
    /// Passes the bytes of the entire output to `sink`, in order. Returns the number of saturated values.
    pub fn stream(
        &self, recording: &dyn Recording, output: Output, sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
        progress: Progress,
    ) -> Result<u64> {
        Ok(self.stream_with_summary(recording, output, sink, progress)?.clipped_count)
    }

    /// As [`stream`](Self::stream), and also lists the invalid samples.
    pub fn stream_with_summary(
        &self, recording: &dyn Recording, output: Output, sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
        progress: Progress,
    ) -> Result<StreamSummary> {
        let quantiser = match output {
            Output::Float32 => None,
            Output::Int16 { scale } => Some(Quantiser::new(scale)?),
        };
        let download_block = |block: &Range<u64>| {
            let (samples, mask) = self.read_masked(recording, block.clone())?;
            let invalid_runs = self.list_invalid_runs(mask.as_ref(), block)?;
            let Some(quantiser) = quantiser else {
                return Ok((samples.into_bytes()?.into_host()?, 0, invalid_runs));
            };
            let (rounded, clipped_counts) = quantiser.apply(&samples)?;
            // In a separate read, the counts would queue on the bus behind another block's samples.
            let (bytes, clipped_counts) = rounded.into_bytes()?.into_host_with(clipped_counts)?;
            Ok((bytes, clipped_counts.iter().sum::<u32>(), invalid_runs))
        };
        let (output_range, mut clipped_count) = (0..self.length(recording.layout().samples), 0);
        let mut collector = self.create_invalid_collector();
        self.for_each_block(recording, &[output_range], progress, download_block, |(bytes, count, invalid_runs)| {
            clipped_count += u64::from(count);
            collector.add_runs(invalid_runs);
            Ok(sink(&bytes)?)
        })?;
        Ok(StreamSummary { clipped_count, invalid_samples: collector.finish() })
    }
}
