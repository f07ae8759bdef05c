use std::collections::HashMap;

use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::{components::mask::MASK_ROWS, signal::reference::*};

use super::block::{create_block, get_row_count, get_row_vector_width};
use crate::launch::launch;

/// A common reference: subtracts from each channel the mean or median of its group.
#[derive(Clone)]
pub struct Reference {
    centre: Centre,
    group_indices: Buffer<u32>,
    group_sizes: Buffer<u32>,
    /// The factor from each channel's unit to a common one, if the units differ.
    gains: Option<Buffer<f32>>,
}

/// The optional inputs of a [`Reference`].
#[derive(Clone, Copy, Default)]
pub(crate) struct ReferenceInputs<'a> {
    /// Two rows that are subtracted from each row first.
    pub offsets: Option<&'a Buffer<f32>>,
    /// A mask of the samples that are neither used nor changed, and its row that corresponds to row 0 of the block.
    pub mask: Option<(&'a Buffer<u32>, usize)>,
}

impl Reference {
    /// Channels with the same label form a group. A channel with `None` is unchanged.
    pub fn new(device: &Device, centre: Centre, labels: &[Option<usize>]) -> Result<Self> {
        let (mut indices, mut sizes) = (HashMap::new(), Vec::new());
        let mut assign_group = |label: usize| {
            let index = *indices.entry(label).or_insert(sizes.len());
            sizes.resize(indices.len(), 0u32);
            sizes[index] += 1;
            index as u32
        };
        let groups: Vec<_> = labels.iter().map(|label| label.map_or(NO_GROUP, &mut assign_group)).collect();
        let pitch = labels.len() / get_row_vector_width(device, labels.len());
        device.check_loop_iterations(MAX_MEDIAN_PASS_COUNT * sizes.len() * (pitch + 1))?;
        let (group_indices, group_sizes) = (device.upload_vector(&groups)?, device.upload_vector(&sizes)?);
        Ok(Self { centre, group_indices, group_sizes, gains: None })
    }

    /// Computes the centre on the samples times their channels' `gains`. The result stays in each channel's unit.
    pub(crate) fn with_gains(self, gains: &[f32]) -> Result<Self> {
        assert_eq!(gains.len(), self.group_indices.len());
        Ok(Self { gains: Some(self.group_sizes.device().upload_vector(gains)?), ..self })
    }

    /// References a block.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        self.apply_with(block, ReferenceInputs::default())
    }

    pub(crate) fn apply_with(&self, block: &Buffer<f32>, inputs: ReferenceInputs) -> Result<Buffer<f32>> {
        let (device, channel_count) = (self.group_sizes.device(), self.group_indices.len());
        create_block(device, [get_row_count(block, device, channel_count)?, channel_count], |output| {
            self.launch(block, inputs, output);
            Ok(())
        })
    }

    /// Both blocks have this reference's channel count and the same row count.
    pub(crate) fn launch(&self, input: &Buffer<f32>, inputs: ReferenceInputs, output: &Buffer<f32>) {
        let (device, row_count, channel_count) = (input.device(), input.shape()[0], self.group_indices.len());
        let (mask, mask_offset) = inputs.mask.unwrap_or((&self.group_indices, 0));
        assert!(inputs.mask.is_none() || (mask_offset + row_count).div_ceil(MASK_ROWS) * channel_count <= mask.len());
        assert!(inputs.offsets.is_none_or(|offsets| offsets.len() >= 2 * channel_count));
        let width = get_row_vector_width(device, channel_count);
        let (pitch, group_count) = (channel_count / width, self.group_sizes.len() as u32);
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), row_count);
        let config = ReferenceConfig {
            centre: self.centre,
            vectors_per_unit: pitch.div_ceil(geometry.mapping.lane_count),
            has_offsets: inputs.offsets.is_some(),
            has_gains: self.gains.is_some(),
            has_mask: inputs.mask.is_some(),
        };
        // In bounds: every table has `channel_count` columns, and `group_indices` is a placeholder only for those that
        // the kernel does not read.
        launch!(
            device,
            geometry,
            subtract_reference(
                width,
                input.as_arg(),
                inputs.offsets.map_or(self.group_indices.as_arg(), Buffer::as_arg),
                self.gains.as_ref().map_or(self.group_indices.as_arg(), Buffer::as_arg),
                mask.as_arg(),
                self.group_indices.as_arg(),
                self.group_sizes.as_arg(),
                output.as_arg(),
                ReferenceArgsLaunch { row_count, pitch, group_count, mask_offset },
                config,
                geometry.mapping,
            )
        );
    }
}
