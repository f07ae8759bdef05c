use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::signal::filter::{CausalArgsLaunch, filter_causal};

use super::{
    Design,
    block::{create_block, get_row_count, get_row_vector_width},
};
use crate::launch::launch;

/// A filter that runs forward only and keeps its state between blocks, as SciPy's `sosfilt`.
///
/// It starts from the steady state of its first sample.
pub struct CausalFilter {
    section_count: usize,
    table: Buffer<f32>,
    states: Buffer<f32>,
    has_started: bool,
}

impl CausalFilter {
    /// Designs the filter for `channel_count` channels sampled at `sample_rate` Hz.
    pub fn new(device: &Device, design: impl Into<Design>, sample_rate: f64, channel_count: usize) -> Result<Self> {
        let sections = design.into().to_sections(sample_rate)?;
        let states = Buffer::empty(device, &[2 * sections.len() + 1, channel_count])?;
        let table = device.upload_vector(&sections.to_table())?;
        Ok(Self { section_count: sections.len(), table, states, has_started: false })
    }

    /// Filters the next block, of any length.
    pub fn apply(&mut self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let channel_count = self.states.shape()[1];
        let row_count = get_row_count(block, self.states.device(), channel_count)?;
        block.device().check_loop_iterations(row_count + 1)?;
        create_block(block.device(), [row_count, channel_count], |output| {
            self.launch(block, output);
            Ok(())
        })
    }

    /// Both blocks have this filter's channel count and the same non-zero row count.
    pub(crate) fn launch(&mut self, input: &Buffer<f32>, output: &Buffer<f32>) {
        let (device, channel_count, section_count) = (input.device(), input.shape()[1], self.section_count);
        let width = get_row_vector_width(device, channel_count);
        let is_first = (!std::mem::replace(&mut self.has_started, true)).into();
        let args = CausalArgsLaunch { row_count: input.shape()[0], pitch: channel_count / width, is_first };
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), args.pitch);
        let (table, states) = (self.table.as_arg(), self.states.as_arg());
        // In bounds: `states` has the blocks' channel count, and a row for each state and for the baseline.
        launch!(
            device,
            geometry,
            filter_causal(width, input.as_arg(), table, states, output.as_arg(), args, section_count, geometry.mapping)
        );
    }
}
