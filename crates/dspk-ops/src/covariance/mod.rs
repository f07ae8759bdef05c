//! Covariances of samples: of many short windows at once, or of one long recording block by block.
//!
//! All are centred and divided by the number of samples.

mod accumulator;
pub(crate) mod collinearity;
pub(crate) mod groups;
pub(crate) mod moments;
mod reduction;
mod shrinkage;
mod validation;

pub use accumulator::CovarianceAccumulator;
use dspk_core::{Buffer, Real, Result};
pub use shrinkage::{Shrunk, ledoit_wolf, oracle_shrinkage};

/// The covariance of (samples, channels), or of each window of (batch, samples, channels).
///
/// It waits for the result, and fails if a sample is NaN or infinite.
pub fn covariance<F: Real>(samples: &Buffer<F>) -> Result<Buffer<F>> {
    let moments = moments::Moments::new(samples, None)?;
    let covariances = moments.compute_covariances(&moments.compute_channel_means()?)?;
    validation::check_samples_finite(&covariances)?;
    Ok(covariances)
}
