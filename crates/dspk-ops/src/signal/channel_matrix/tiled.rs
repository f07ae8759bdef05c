use dspk_core::{Buffer, Capabilities, Device, LaunchGeometry, Result};
use dspk_kernels::signal::channel_matrix::tiled::{TiledArgsLaunch, Tiling, multiply_tiled};

use super::weights::Weights;
use crate::{launch::launch, tuning::signal::*};

/// A matrix in the format of [`multiply_tiled`].
pub(super) struct TiledMatrix {
    lane_count: usize,
    tiling: Tiling,
    run_counts: Buffer<u32>,
    run_indices: Buffer<u32>,
    weights: Buffer<f32>,
}

fn select_tiling(capabilities: &Capabilities, matrix: Weights, lane_count: usize, is_dense: bool) -> Tiling {
    let base = Tiling { height: CHANNEL_MATRIX_TILE_HEIGHT, width: 1, run_len: 1, panel_width: 1, panel_height: 1 };
    match capabilities.cpu_core_count {
        // A tile of two vectors halves the sample loads, but a sparse one uses more inputs.
        Some(_) if is_dense && matrix.output_count > lane_count => {
            // With 10 rows, the sums, the samples and the weights fill AVX-512's 32 registers.
            let height = if lane_count == 16 { 10 } else { base.height };
            Tiling { height, width: 2, panel_height: CHANNEL_MATRIX_PANEL_HEIGHT, ..base }
        }
        Some(_) => base,
        None => {
            let panel_width =
                matrix.output_count.div_ceil(lane_count).next_power_of_two().min(CHANNEL_MATRIX_PANEL_WIDTH);
            Tiling { run_len: if matrix.input_count.is_multiple_of(4) { 4 } else { 1 }, panel_width, ..base }
        }
    }
}

impl TiledMatrix {
    pub fn new(device: &Device, matrix: Weights, is_dense: bool) -> Result<Self> {
        let capabilities = device.capabilities();
        let lane_count = capabilities.get_vector_width(size_of::<f32>()).min(matrix.output_count.next_power_of_two());
        let tiling = select_tiling(capabilities, matrix, lane_count, is_dense);
        let Tiling { width, run_len, panel_width, .. } = tiling;
        let shape = [width * lane_count, run_len];
        let panel_count = matrix.output_count.div_ceil(shape[0] * panel_width);
        let lists: Vec<Vec<_>> =
            (0..panel_count * panel_width).map(|tile| matrix.find_used_runs(tile, shape).collect()).collect();
        let max_run_count = lists.iter().map(Vec::len).max().unwrap_or(0);
        let mut run_indices = vec![0; panel_count * max_run_count * panel_width];
        let mut weights = vec![0.0; run_indices.len() * run_len * width * lane_count];
        for (tile, runs) in lists.iter().enumerate() {
            for (entry, &run) in (tile / panel_width * max_run_count..).zip(runs) {
                run_indices[entry * panel_width + tile % panel_width] = run as u32;
                for (output, row) in matrix.get_block([tile, run], shape).enumerate() {
                    for (input, &weight) in (entry * run_len..).zip(row) {
                        let vector = (input * width + output / lane_count) * panel_width + tile % panel_width;
                        weights[vector * lane_count + output % lane_count] = weight;
                    }
                }
            }
        }
        let run_counts = device.upload_vector(&lists.iter().map(|runs| runs.len() as u32).collect::<Vec<_>>())?;
        let run_indices = Buffer::from_vec(device, run_indices, &[panel_count, max_run_count, panel_width])?;
        Ok(Self { lane_count, tiling, run_counts, run_indices, weights: device.upload_vector(&weights)? })
    }

    pub fn launch(&self, input: &Buffer<f32>, output: &Buffer<f32>) {
        let (row_count, input_count, output_count) = (input.shape()[0], input.shape()[1], output.shape()[1]);
        let (panel_count, max_run_count) = (self.run_indices.shape()[0], self.run_indices.shape()[1]);
        let group_count = row_count.div_ceil(self.tiling.height).next_multiple_of(self.tiling.panel_height);
        let item_count = group_count * self.run_counts.len();
        let geometry = LaunchGeometry::with_unit_per_item(input.device().capabilities(), item_count);
        // In bounds: every run is within a row, and no run count exceeds `max_run_count`.
        launch!(
            input.device(),
            geometry,
            multiply_tiled(
                self.lane_count,
                self.tiling.run_len,
                if output_count.is_multiple_of(self.lane_count) { self.lane_count } else { 1 },
                input.as_arg(),
                self.run_counts.as_arg(),
                self.run_indices.as_arg(),
                self.weights.as_arg(),
                output.as_arg(),
                TiledArgsLaunch { row_count, input_count, output_count, panel_count, max_run_count },
                self.tiling,
                geometry.mapping,
            )
        );
    }
}
