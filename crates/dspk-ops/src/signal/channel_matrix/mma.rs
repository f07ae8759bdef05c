use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::{
    components::split_f16::{MIN_EXPONENT, MMA_DEPTH, MMA_WIDTH, PLANE_SIZE, TARGET_EXPONENT},
    signal::channel_matrix::mma::*,
};
use half::f16;

use super::weights::Weights;
use crate::launch::launch;

/// f16 values per entry: the leading and the trailing part of each weight.
const ENTRY_LEN: usize = 2 * MMA_WIDTH * MMA_DEPTH;

/// A matrix in the format of [`multiply_mma`].
pub(super) struct MmaMatrix {
    run_count: usize,
    window_count: usize,
    entry_offsets: Buffer<u32>,
    run_indices: Buffer<u32>,
    inverse_scales: Buffer<f32>,
    weights: Buffer<u16>,
}

impl MmaMatrix {
    pub fn new(device: &Device, matrix: Weights) -> Result<Self> {
        let capacity = device.capabilities().shared_bytes / (LOAD_UNROLL * RUN_BYTES + 4 * PLANE_COUNT) * LOAD_UNROLL;
        let window_count = matrix.input_count.div_ceil(MMA_DEPTH * capacity.min(2 * LOAD_UNROLL));
        let min_run_count = matrix.input_count.div_ceil(MMA_DEPTH * window_count);
        let run_count = min_run_count.next_multiple_of(min_run_count.min(LOAD_UNROLL));
        let (mut offsets, mut runs, mut inverse_scales, mut weights) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for tile in 0..matrix.output_count.div_ceil(MMA_WIDTH) {
            for run in 0..window_count * run_count {
                if run % run_count == 0 {
                    offsets.push(runs.len() as u32);
                }
                // Weights that would lose precision at the scale of the maximum get a separate entry.
                let get_rows = || matrix.get_block([tile, run], [MMA_WIDTH, MMA_DEPTH]);
                let mut ceiling = u32::MAX;
                while let Some(max) = get_rows().flatten().filter_map(get_exponent).filter(|&e| e < ceiling).max() {
                    let exponents = (max + 1).saturating_sub(WEIGHT_EXPONENT_RANGE)..ceiling;
                    let inverse_scale = f32::from_bits((max.max(MIN_EXPONENT) - TARGET_EXPONENT) << 23);
                    let is_in_range = |weight: &f32| get_exponent(weight).is_some_and(|e| exponents.contains(&e));
                    let scale_weight = |weight: &f32| if is_in_range(weight) { weight / inverse_scale } else { 0.0 };
                    weights.extend(split_block(get_rows().map(|row| row.iter().map(scale_weight))));
                    runs.push((run % run_count) as u32);
                    inverse_scales.push(inverse_scale);
                    ceiling = exponents.start;
                }
            }
        }
        offsets.push(runs.len() as u32);
        Ok(Self {
            run_count,
            window_count,
            entry_offsets: device.upload_vector(&offsets)?,
            run_indices: device.upload_vector(&runs)?,
            inverse_scales: device.upload_vector(&inverse_scales)?,
            weights: device.upload_vector(&weights)?,
        })
    }

    pub fn launch(&self, input: &Buffer<f32>, output: &Buffer<f32>) {
        let (device, row_count) = (input.device(), input.shape()[0]);
        let (input_pitch, output_pitch) = (input.shape()[1] / 4, output.shape()[1] / 4);
        // One cube fully occupies a multiprocessor.
        let rows_per_cube = row_count.div_ceil(device.capabilities().multiprocessor_count).max(STEP_ROWS);
        let cube_count = row_count.div_ceil(rows_per_cube);
        let geometry = LaunchGeometry::from_cube_count(device.capabilities(), cube_count, PLANE_COUNT * PLANE_SIZE);
        // In bounds: 4 divides both channel counts, the kernel clamps its loads, and every run is within a window.
        launch!(
            device,
            geometry,
            multiply_mma(
                input.as_arg(),
                self.entry_offsets.as_arg(),
                self.run_indices.as_arg(),
                self.inverse_scales.as_arg(),
                self.weights.as_arg(),
                output.as_arg(),
                MmaArgsLaunch { row_count, rows_per_cube, input_pitch, output_pitch, window_count: self.window_count },
                self.run_count,
            )
        );
    }
}

/// The biased exponent of a non-zero weight.
fn get_exponent(weight: &f32) -> Option<u32> {
    (*weight != 0.0).then(|| weight.abs().to_bits() >> 23)
}

/// Both f16 parts of a scaled block, in the order (a group's pairs of outputs, halves, parts, groups, members, pairs
/// of terms, outputs, terms).
fn split_block(block: impl Iterator<Item = impl Iterator<Item = f32>>) -> [u16; ENTRY_LEN] {
    let mut parts = [0; ENTRY_LEN];
    for (output, row) in block.enumerate() {
        for (term, weight) in row.enumerate() {
            let unit = output / 4 * 4 + term / 4 % 4;
            let fragment = output / 2 % 2 * 4 + term / 16 * 2;
            let index = (fragment * PLANE_SIZE + unit) * 8 + term / 2 % 2 * 4 + output % 2 * 2 + term % 2;
            let leading = f16::from_f32(weight);
            parts[index] = leading.to_bits();
            parts[index + 8 * PLANE_SIZE] = f16::from_f32(weight - leading.to_f32()).to_bits();
        }
    }
    parts
}
