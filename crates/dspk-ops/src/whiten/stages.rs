//! The stages of a whitener that exclude invalid samples.

use std::sync::OnceLock;

use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::invalid::output::{ImputationArgsLaunch, LIST_HEADER_LEN, impute_invalid, list_invalid_channels};

use crate::{
    invalid::Mask,
    launch::launch,
    pipeline::{BlockRequest, Operator, SignalBlock},
    signal::{ChannelMatrix, Reference, ReferenceInputs},
};

/// Sweeps of the imputation. One is exact for an isolated invalid channel, and the others refine adjacent ones.
const SWEEP_COUNT: usize = 3;

/// For each live channel, the non-zero weights of the live channels.
pub(super) type SparseRows = Vec<Vec<(usize, f32)>>;

/// A reference over the valid samples of each row.
pub(super) struct MaskedReference(pub Reference);

impl Operator for MaskedReference {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let mask = request.mask.as_ref().map(|mask| mask.align_with(&input.values, input.first_sample));
        let values = self.0.apply_with(&input.values, ReferenceInputs { offsets: None, mask })?;
        Ok(SignalBlock::new(values, input.first_sample))
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        Some(levels)
    }
}

/// A matrix from the live channels of a conditioned block to the probe's channels.
pub(super) struct MaskedMatrix {
    pub matrix: ChannelMatrix,
    rows: SparseRows,
    /// The probe's index of each live channel.
    outputs: Vec<usize>,
    output_count: usize,
    /// Uploaded for the first block with invalid samples.
    columns: OnceLock<CscMatrix>,
}

/// The matrix in CSC form, with columns of unit norm, for [`impute_invalid`].
struct CscMatrix {
    offsets: Buffer<u32>,
    row_indices: Buffer<u32>,
    weights: Buffer<f32>,
    output_indices: Buffer<u32>,
}

impl MaskedMatrix {
    /// `rows` and `outputs` have an entry for each live channel. Those are the first of the `pitch` input channels.
    pub fn new(
        device: &Device, rows: SparseRows, outputs: &[usize], output_count: usize, pitch: usize,
    ) -> Result<Self> {
        let mut dense = vec![0.0; output_count * pitch];
        for (&output, row) in outputs.iter().zip(&rows) {
            row.iter().for_each(|&(input, weight)| dense[output * pitch + input] = weight);
        }
        let matrix = ChannelMatrix::new(device, &dense, pitch)?;
        Ok(Self { matrix, rows, outputs: outputs.to_vec(), output_count, columns: OnceLock::new() })
    }

    fn upload_columns(&self, device: &Device) -> Result<CscMatrix> {
        let mut columns = vec![Vec::new(); self.rows.len()];
        for (&output, row) in self.outputs.iter().zip(&self.rows) {
            row.iter().for_each(|&(input, weight)| columns[input].push((output as u32, weight)));
        }
        let (mut offsets, mut row_indices, mut weights) = (vec![0], Vec::new(), Vec::new());
        for column in &columns {
            let norm = compute_norm(column.iter().map(|&(_, weight)| weight.into())).max(f64::MIN_POSITIVE);
            row_indices.extend(column.iter().map(|&(output, _)| output));
            weights.extend(column.iter().map(|&(_, weight)| (f64::from(weight) / norm) as f32));
            offsets.push(weights.len() as u32);
        }
        let output_indices: Vec<_> = self.outputs.iter().map(|&output| output as u32).collect();
        let columns = CscMatrix {
            offsets: device.upload_vector(&offsets)?,
            row_indices: device.upload_vector(&row_indices)?,
            weights: device.upload_vector(&weights)?,
            output_indices: device.upload_vector(&output_indices)?,
        };
        // Other streams read these buffers too.
        columns.output_indices.wait()?;
        Ok(columns)
    }

    /// Corrects the matrix's `output`, which starts at `first_sample`, for the inputs that are invalid in `mask`.
    pub fn impute_invalid(&self, output: &Buffer<f32>, first_sample: u64, mask: &Mask) -> Result<()> {
        let (device, row_count, input_count) = (output.device(), output.shape()[0], self.rows.len());
        if self.columns.get().is_none() {
            // Another thread may have set the same tables meanwhile.
            let _ = self.columns.set(self.upload_columns(device)?);
        }
        let columns = self.columns.wait();
        let (words, mask_offset) = mask.align_with(output, first_sample);
        let (mask_pitch, output_count) = (mask.get_channel_count(), self.output_count);
        assert!(output.shape()[1] == output_count && input_count <= mask_pitch);
        device.check_loop_iterations(5 * input_count + 2 * columns.weights.len())?;
        let lists = Buffer::<u32>::empty(device, &[words.shape()[0], LIST_HEADER_LEN + input_count])?;
        let create_args = || ImputationArgsLaunch { row_count, output_count, input_count, mask_pitch, mask_offset };
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), words.shape()[0]);
        // In bounds: `new` has indexed a matrix of this shape by every output and input, the mask covers the rows, and
        // each of its runs has a list with capacity for all inputs. This also applies to the sweeps.
        launch!(
            device,
            geometry,
            list_invalid_channels(words.as_arg(), lists.as_arg(), create_args(), geometry.mapping)
        );
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), row_count);
        for sweep in 1..=SWEEP_COUNT {
            launch!(
                device,
                geometry,
                impute_invalid(
                    output.as_arg(),
                    words.as_arg(),
                    lists.as_arg(),
                    columns.offsets.as_arg(),
                    columns.row_indices.as_arg(),
                    columns.weights.as_arg(),
                    columns.output_indices.as_arg(),
                    create_args(),
                    (sweep == SWEEP_COUNT).into(),
                    geometry.mapping,
                )
            );
        }
        device.throttle_launches()
    }
}

fn compute_norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

impl Operator for MaskedMatrix {
    fn process_block(&self, input: SignalBlock, request: &BlockRequest) -> Result<SignalBlock> {
        let values = self.matrix.apply(&input.values)?;
        request.mask.iter().try_for_each(|mask| self.impute_invalid(&values, input.first_sample, mask))?;
        Ok(SignalBlock::new(values, input.first_sample))
    }

    fn propagate_noise(&self, levels: Vec<f32>) -> Option<Vec<f32>> {
        let mut output_levels = vec![0.0; self.output_count];
        for (&output, row) in self.outputs.iter().zip(&self.rows) {
            output_levels[output] =
                compute_norm(row.iter().map(|&(input, weight)| (weight * levels[input]).into())) as f32;
        }
        Some(output_levels)
    }
}
