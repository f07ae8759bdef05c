//! Robust noise levels in short windows of a block.

use std::ops::Range;

use dspk_core::{Buffer, LaunchGeometry, Result};
pub(crate) use dspk_kernels::events::noise::NOISE_WINDOW_LEN;
use dspk_kernels::{
    components::mask::MASK_ROWS,
    events::noise::{WindowNoiseArgsLaunch, estimate_window_noise, mark_crossings, scale_windows},
};

use super::block::{get_cpu_vector_width, get_row_vector_width, to_shape_arg};
use crate::launch::launch;

/// The estimate is within 2% of the median after this many passes, even if spikes occupy a third of the window.
const PASS_COUNT: u32 = 4;

/// The noise level of each channel in each window of `rows` of `block`, or 0 where its samples are invalid.
pub(crate) fn compute_window_noise(block: &Buffer<f32>, rows: Range<usize>) -> Result<Buffer<f32>> {
    let (device, row_count, channel_count) = (block.device(), rows.len(), block.shape()[1]);
    assert!(rows.end <= block.shape()[0]);
    let levels = Buffer::empty(device, &[row_count.div_ceil(NOISE_WINDOW_LEN), channel_count])?;
    let width = get_cpu_vector_width(device, channel_count);
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), levels.len() / width);
    let pitch = channel_count / width;
    let args = WindowNoiseArgsLaunch { first_row: rows.start, end_row: rows.end, pitch, pass_count: PASS_COUNT };
    // In bounds: there is a level for each window and channel of the block.
    launch!(device, geometry, estimate_window_noise(width, block.as_arg(), levels.as_arg(), args, geometry.mapping,));
    Ok(levels)
}

/// `block` with each sample multiplied by its window's entry in `scales`. Row 0 is row `window_offset` of a window.
pub(crate) fn scale_by_window(block: &Buffer<f32>, scales: &[f32], window_offset: usize) -> Result<Buffer<f32>> {
    let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
    assert_eq!(scales.len(), (window_offset + row_count).div_ceil(NOISE_WINDOW_LEN) * channel_count);
    let (scales, output) = (device.upload_vector(scales)?, Buffer::empty(device, block.shape())?);
    let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), row_count);
    let shape = to_shape_arg(block);
    // In bounds: there is a scale for each window and channel, and the output has the block's shape.
    launch!(
        device,
        geometry,
        scale_windows(block.as_arg(), scales.as_arg(), output.as_arg(), shape, window_offset, geometry.mapping)
    );
    Ok(output)
}

/// The mask words of the samples whose magnitude exceeds the local noise level times their channel's threshold.
pub(crate) fn find_crossings(block: &Buffer<f32>, thresholds: &Buffer<f32>) -> Result<Buffer<u32>> {
    let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
    assert_eq!(thresholds.len(), channel_count);
    let levels = compute_window_noise(block, 0..row_count)?;
    let words = Buffer::empty(device, &[row_count.div_ceil(MASK_ROWS), channel_count])?;
    let width = get_row_vector_width(device, channel_count);
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), words.len() / width);
    // In bounds: the levels, the thresholds and the mask are all sized from the block.
    launch!(
        device,
        geometry,
        mark_crossings(
            width,
            block.as_arg(),
            levels.as_arg(),
            thresholds.as_arg(),
            words.as_arg(),
            row_count,
            channel_count / width,
            geometry.mapping,
        )
    );
    Ok(words)
}
