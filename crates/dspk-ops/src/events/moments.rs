use dspk_core::{Buffer, HostView, LaunchGeometry, Result};
use dspk_kernels::events::{
    moments::{reduce_runs, sum_powers},
    traversal::RUN_LEN,
};

use super::{
    source::{CachedSource, Source},
    traversal::plan_traversal,
};
use crate::{launch::launch, signal::get_row_vector_width};

/// The level of each channel.
#[derive(Clone, Debug, PartialEq)]
pub struct Levels {
    /// The mean.
    pub mean: Vec<f64>,
    /// The root mean square, about zero.
    pub rms: Vec<f64>,
}

/// The mean and RMS of each channel, in one pass. Their error is about 1e-7 of the RMS, for any sample count.
pub fn levels<'a>(source: impl Into<Source<'a>>) -> Result<Levels> {
    let source = CachedSource::new(source.into())?;
    let (channel_count, sample_count) = (source.channel_count, source.sample_count as f64);
    let mut totals = vec![0.0; 2 * channel_count];
    source.visit_blocks(|_, block| {
        for row in compute_partial_sums(block)?.chunks(2 * channel_count) {
            totals.iter_mut().zip(row).for_each(|(total, &sum)| *total += f64::from(sum));
        }
        Ok(())
    })?;
    let (sums, squares) = totals.split_at(channel_count);
    if let Some(channel) = squares.iter().position(|total| !total.is_finite()) {
        return Err(source.diagnose_non_finite(channel));
    }
    Ok(Levels {
        mean: sums.iter().map(|sum| sum / sample_count).collect(),
        rms: squares.iter().map(|sum| (sum / sample_count).sqrt()).collect(),
    })
}

/// Sums of the values and of their squares, of shape (groups of runs, 2, channels).
fn compute_partial_sums(block: &Buffer<f32>) -> Result<HostView<f32>> {
    let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
    let (capabilities, width) = (device.capabilities(), get_row_vector_width(device, channel_count));
    let (run_count, pitch) = (row_count.div_ceil(RUN_LEN), channel_count / width);
    let partials = Buffer::<f32>::empty(device, &[run_count, 2, channel_count])?;
    let totals = Buffer::empty(device, &[run_count.div_ceil(RUN_LEN * capabilities.plane_size), 2, channel_count])?;
    let (geometry, traversal) = plan_traversal(device, row_count, pitch);
    // In bounds: `partials` has a row for each run.
    launch!(device, geometry, sum_powers(width, block.as_arg(), partials.as_arg(), row_count, pitch, traversal));
    let geometry = LaunchGeometry::with_plane_per_item(capabilities, totals.len());
    let mapping = geometry.mapping;
    // In bounds: `totals` has a row for each `RUN_LEN` × `plane_size` rows of `partials`.
    launch!(device, geometry, reduce_runs(partials.as_arg(), totals.as_arg(), run_count, 2 * channel_count, mapping));
    totals.into_host()
}
