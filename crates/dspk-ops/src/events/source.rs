//! Samples that can be iterated more than once.

use std::ops::Range;

use dspk_core::{Buffer, Device, Error, Result};

use super::checks::check_finite_samples;
use crate::{Recording, pipeline::Pipeline, signal::get_block_shape, tuning::events::MAX_CACHED_VALUE_COUNT};

/// The input of a statistic. A `&Buffer<f32>` converts into one.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A block of shape (samples, channels).
    Block(&'a Buffer<f32>),
    /// The concatenation of sample ranges of a recording.
    Stretches {
        /// The preprocessing.
        pipeline: &'a Pipeline,
        /// The stored samples.
        recording: &'a dyn Recording,
        /// The ranges, in samples of the pipeline's output.
        stretches: &'a [Range<u64>],
    },
}

impl<'a> From<&'a Buffer<f32>> for Source<'a> {
    fn from(block: &'a Buffer<f32>) -> Self {
        Self::Block(block)
    }
}

/// Iterates over a source any number of times.
pub(super) struct CachedSource<'a> {
    source: Source<'a>,
    pub device: Device,
    pub channel_count: usize,
    pub sample_count: u64,
    /// All blocks, each with its first sample, if they are on the device.
    cache: Option<Vec<(u64, Buffer<f32>)>>,
}

impl<'a> CachedSource<'a> {
    pub fn new(source: Source<'a>) -> Result<Self> {
        let (device, channel_count, sample_count, cache) = match source {
            Source::Block(block) => {
                let [row_count, channel_count] = get_block_shape(block, block.device())?;
                (block.device(), channel_count, row_count as u64, Some(vec![(0, block.clone())]))
            }
            Source::Stretches { pipeline, stretches, .. } => {
                let lengths = stretches.iter().map(|range| range.end.saturating_sub(range.start));
                (pipeline.device(), pipeline.channels(), lengths.fold(0, u64::saturating_add), None)
            }
        };
        if sample_count == 0 || channel_count == 0 {
            return Err(Error::InsufficientData { operation: "a statistic", reason: "there are no samples".into() });
        }
        Ok(Self { source, device: device.clone(), channel_count, sample_count, cache })
    }

    pub fn cache_if_small(&mut self) -> Result<()> {
        let value_count = self.sample_count.saturating_mul(self.channel_count as u64);
        if self.cache.is_none() && value_count <= MAX_CACHED_VALUE_COUNT {
            let mut cache = Vec::new();
            self.visit_blocks(|first_sample, block| {
                cache.push((first_sample, block.clone()));
                Ok(())
            })?;
            self.cache = Some(cache);
        }
        Ok(())
    }

    /// Calls `visit` with each block and its first sample, in order and on the caller's stream.
    pub fn visit_blocks(&self, mut visit: impl FnMut(u64, &Buffer<f32>) -> Result<()>) -> Result<()> {
        let (None, Source::Stretches { pipeline, recording, stretches }) = (&self.cache, self.source) else {
            return self.cache.iter().flatten().try_for_each(|(first_sample, block)| visit(*first_sample, block));
        };
        let read_block = |samples: &Range<u64>| {
            let block = pipeline.read(recording, samples.clone())?;
            block.wait()?;
            Ok((samples.start, block))
        };
        pipeline.for_each_block(recording, stretches, &mut |_, _| (), read_block, |(first_sample, block)| {
            visit(first_sample, &block)?;
            // The block returns to another stream's pool, which must not reuse it while it is being read.
            block.wait()
        })
    }

    /// The cause of a non-finite result on `channel`.
    pub fn diagnose_non_finite(&self, channel: usize) -> Error {
        let overflow = Error::Overflow { name: format!("a statistic of channel {channel}"), float_type: "float32" };
        self.visit_blocks(check_finite_samples).err().unwrap_or(overflow)
    }
}
