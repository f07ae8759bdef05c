//! Argument checks that the operations on events share.

use dspk_core::{
    Buffer, Element, Error, Result,
    checks::{check_length, check_parameter, check_positive},
};

use crate::{pipeline::Pipeline, signal::get_block_shape};

const MAX_DURATION_SAMPLES: f64 = 65_536.0;

/// The shape of `block`, which must be on the device of `table` and have a channel for each of its rows.
pub(super) fn check_block<T: Element>(block: &Buffer<f32>, table: &Buffer<T>) -> Result<[usize; 2]> {
    let shape = get_block_shape(block, table.device())?;
    check_length("channels in the block", table.shape()[0], shape[1]).map(|()| shape)
}

/// Searches on the host for the first NaN or infinity of a block that starts at `first_sample`.
pub(super) fn check_finite_samples(first_sample: u64, block: &Buffer<f32>) -> Result<()> {
    let pitch = block.shape()[1];
    match block.clone().into_host()?.iter().position(|value| !value.is_finite()) {
        Some(index) => Err(Error::Sample { channel: index % pitch, sample: first_sample + (index / pitch) as u64 }),
        None => Ok(()),
    }
}

/// Fails unless the output of `pipeline` has this `channel_count` and `sample_rate`.
pub(super) fn check_pipeline(pipeline: &Pipeline, channel_count: usize, sample_rate: f64) -> Result<()> {
    check_length("channels in the pipeline's output", channel_count, pipeline.channels())?;
    let is_equal = (pipeline.sample_rate() / sample_rate - 1.0).abs() < 1e-3;
    let new_error = || Error::new_mismatch("the pipeline's sample rate in Hz", sample_rate, pipeline.sample_rate());
    is_equal.then_some(()).ok_or_else(new_error)
}

/// The unrounded sample count of the duration `name`.
pub(super) fn convert_duration(name: &str, milliseconds: f64, sample_rate: f64) -> Result<f64> {
    check_positive("the sample rate", sample_rate)?;
    let sample_count = milliseconds * sample_rate / 1000.0;
    let expected = format_args!("from 0 to {MAX_DURATION_SAMPLES} samples long");
    let is_valid = (0.0..=MAX_DURATION_SAMPLES).contains(&sample_count);
    check_parameter(is_valid, name, format_args!("{milliseconds} ms"), expected).map(|()| sample_count)
}
