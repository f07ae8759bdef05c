//! Checking, allocating and copying blocks of shape (samples, channels).

use std::ops::Range;

use dspk_core::{Buffer, Device, Element, Error, LaunchGeometry, Result};
use dspk_kernels::{components::mask::BlockShapeLaunch, signal::gather::copy_rows};

use crate::launch::launch;

/// Fails unless `block` is on `device` and has `channel_count` columns.
pub(super) fn get_row_count<T: Element>(block: &Buffer<T>, device: &Device, channel_count: usize) -> Result<usize> {
    device.check_same_device(block)?;
    match *block.shape() {
        [row_count, column_count] if column_count == channel_count => Ok(row_count),
        _ => Err(Error::new_shape_mismatch("a block", format_args!("(samples, {channel_count})"), block.shape())),
    }
}

/// Fails unless `block` is on `device` and has two axes.
pub(crate) fn get_block_shape(block: &Buffer<f32>, device: &Device) -> Result<[usize; 2]> {
    device.check_same_device(block)?;
    block.shape().try_into().map_err(|_| Error::new_shape_mismatch("a block", "(samples, channels)", block.shape()))
}

pub(crate) fn to_shape_arg(block: &Buffer<f32>) -> BlockShapeLaunch {
    BlockShapeLaunch { row_count: block.shape()[0], channel_count: block.shape()[1] }
}

/// The maximum vector width that divides `channel_count`.
pub(crate) fn get_row_vector_width(device: &Device, channel_count: usize) -> usize {
    device.capabilities().get_dividing_vector_width(size_of::<f32>(), channel_count)
}

/// [`get_row_vector_width`] on a CPU, and 1 on a GPU, for kernels that need a unit per channel there.
pub(super) fn get_cpu_vector_width(device: &Device, channel_count: usize) -> usize {
    if device.capabilities().cpu_core_count.is_some() { get_row_vector_width(device, channel_count) } else { 1 }
}

/// Allocates a block of `shape`, and calls `fill` on it unless it is empty.
pub(super) fn create_block(
    device: &Device, shape: [usize; 2], fill: impl FnOnce(&Buffer<f32>) -> Result<()>,
) -> Result<Buffer<f32>> {
    let output = Buffer::empty(device, &shape)?;
    if !output.is_empty() {
        fill(&output)?;
    }
    Ok(output)
}

/// These `rows` of `block`, which are not copied if they start at 0.
pub(crate) fn crop_rows(block: &Buffer<f32>, rows: Range<usize>) -> Result<Buffer<f32>> {
    let leading = block.slice_leading_rows(rows.end)?;
    if rows.start == 0 { Ok(leading) } else { copy_blocks(&[leading], rows.start) }
}

/// The concatenation of one or more `blocks` with the same channel count.
pub(crate) fn concatenate_rows(blocks: &[Buffer<f32>]) -> Result<Buffer<f32>> {
    copy_blocks(blocks, 0)
}

/// Concatenates the rows from `first_row` on of each of `blocks`.
fn copy_blocks(blocks: &[Buffer<f32>], first_row: usize) -> Result<Buffer<f32>> {
    let (device, channel_count) = (blocks[0].device(), blocks[0].shape()[1]);
    let count_rows = |block: &Buffer<f32>| block.shape()[0].saturating_sub(first_row);
    create_block(device, [blocks.iter().map(count_rows).sum(), channel_count], |output| {
        let mut offset = 0;
        for block in blocks {
            assert_eq!(block.shape()[1], channel_count);
            let shape = BlockShapeLaunch { row_count: count_rows(block), channel_count };
            let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), shape.row_count);
            let mapping = geometry.mapping;
            // In bounds: the output has the copied rows of all blocks, and their channel count.
            launch!(device, geometry, copy_rows(block.as_arg(), output.as_arg(), shape, first_row, offset, mapping));
            offset += count_rows(block);
        }
        Ok(())
    })
}
