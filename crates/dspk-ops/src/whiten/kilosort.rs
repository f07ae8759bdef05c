//! The parts of the Kilosort4 preset that depend on Kilosort's batches, each of which it centres on its own mean.

use std::ops::Range;

use dspk_core::Result;

use super::checks::check_supported;
use crate::{
    covariance::moments::Moments,
    pipeline::{BlockRequest, OffsetResponse, Operator, Pipeline, SignalBlock, Stage, check_block_count, split_range},
    signal::{Filter, Reference, ReferenceInputs},
};

const BATCH_LEN: u64 = 60_000;

/// A batch's mean includes this many samples on each side.
const PADDING_LEN: u64 = 61;
const PADDED_BATCH_LEN: u64 = BATCH_LEN + 2 * PADDING_LEN;

/// The covariance is estimated from one batch in this many.
const BATCH_STRIDE: usize = 25;

/// The batches that Kilosort estimates the covariance from.
pub(super) fn select_batches(sample_count: u64) -> Result<Vec<Range<u64>>> {
    check_block_count(sample_count, BATCH_LEN as usize)?;
    let batches = split_range(0..sample_count, BATCH_LEN as usize, 0);
    // Kilosort does not count a tail that is shorter than the padding, and omits the last batch of several.
    let batch_count = batches.iter().filter(|batch| batch.end - batch.start >= PADDING_LEN).count();
    Ok(batches.into_iter().take(batch_count.saturating_sub(1).max(1)).step_by(BATCH_STRIDE).collect())
}

/// Appends the centring, `reference` and `filter`. The filter's margins are centred on the mean of its batch.
pub(super) fn append_stages(pipeline: Pipeline, reference: Reference, filter: Option<Filter>) -> Result<Pipeline> {
    let centred = pipeline.then(Stage::from_operator(BatchCentring(reference)))?;
    Ok(filter.into_iter().try_fold(centred, Pipeline::then)?.with_segments(BATCH_LEN as usize))
}

/// Subtracts each channel's mean over the padded batch, and then the reference.
struct BatchCentring(Reference);

fn get_batch_start(request: &BlockRequest) -> u64 {
    request.final_range.start / BATCH_LEN * BATCH_LEN
}

impl Operator for BatchCentring {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        if input.values.is_empty() {
            return Ok(input);
        }
        // Only `Pipeline::apply` requests more than a batch.
        let sample_count = request.final_range.end - request.final_range.start;
        let reason = format_args!("Kilosort's preset centres each {BATCH_LEN} samples: stream a longer recording");
        check_supported(sample_count <= PADDED_BATCH_LEN, format_args!("a block of {sample_count} samples"), reason)?;
        // The first and last rows of a recording repeat to fill the padded batch.
        let first_row = get_batch_start(request) as isize - (PADDING_LEN + input.first_sample) as isize;
        let means = Moments::from_clamped_range(&input.values, first_row, PADDED_BATCH_LEN as usize)?
            .compute_channel_means()?;
        let values = self.0.apply_with(&input.values, ReferenceInputs { offsets: Some(&means), mask: None })?;
        Ok(SignalBlock::new(values, input.first_sample))
    }

    fn get_input_range(&self, request: &BlockRequest) -> Range<u64> {
        let (batch_start, Range { start, end }) = (get_batch_start(request), request.output_range.clone());
        start.min(batch_start.saturating_sub(PADDING_LEN))..end.max(batch_start + BATCH_LEN + PADDING_LEN)
    }

    fn get_offset_response(&self) -> OffsetResponse {
        OffsetResponse::Removes
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        Some(levels)
    }
}
