mod mma;
mod tiled;
mod weights;

use dspk_core::{
    Buffer, Device, Result,
    checks::{check_finite, check_parameter},
};
use dspk_kernels::components::split_f16::MMA_WIDTH;

use self::{mma::MmaMatrix, tiled::TiledMatrix, weights::Weights};
use super::block::{create_block, get_row_count};
use crate::{dense::gemm::Gemm, tuning::signal::CHANNEL_MATRIX_MAX_SPARSE_INPUT_COUNT};

/// A matrix W that maps the channels of each sample x to y = W x. Blocks of zeros are skipped.
pub struct ChannelMatrix {
    device: Device,
    output_count: usize,
    input_count: usize,
    storage: Storage,
}

/// The kernel that a [`ChannelMatrix`] uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChannelMatrixSchedule {
    /// Block-sparse register tiles, on a CPU or for a sparse matrix.
    Tiled,
    /// Tensor cores.
    Mma,
    /// The general matrix product, for a dense matrix that cannot use a GPU's tensor cores.
    Gemm,
}

enum Storage {
    Tiled(TiledMatrix),
    Mma(MmaMatrix),
    /// Wᵀ.
    Gemm(Buffer<f32>),
}

impl ChannelMatrix {
    /// `matrix` is row-major, with one row of `input_count` weights for each output channel.
    pub fn new(device: &Device, matrix: &[f32], input_count: usize) -> Result<Self> {
        let expected = format_args!("a positive divisor of the number of weights, {}", matrix.len());
        let is_divisor = input_count > 0 && matrix.len().is_multiple_of(input_count);
        check_parameter(is_divisor, "input_count", input_count, expected)?;
        check_finite("the channel matrix", matrix.iter().copied())?;
        let output_count = matrix.len() / input_count;
        let weights = Weights { values: matrix, output_count, input_count };
        let (capabilities, mean_input_count) = (device.capabilities(), weights.get_mean_input_count());
        let is_compute_bound = capabilities.cpu_core_count.is_none()
            && output_count >= MMA_WIDTH
            && mean_input_count > CHANNEL_MATRIX_MAX_SPARSE_INPUT_COUNT;
        let is_dense = 2 * mean_input_count > input_count;
        let is_aligned = input_count.is_multiple_of(4) && output_count.is_multiple_of(4);
        let storage = if is_compute_bound && capabilities.has_tensor_cores && is_aligned {
            Storage::Mma(MmaMatrix::new(device, weights)?)
        } else if is_compute_bound && is_dense {
            let transposed = (0..matrix.len()).map(|i| matrix[i % output_count * input_count + i / output_count]);
            Storage::Gemm(Buffer::from_vec(device, transposed.collect(), &[input_count, output_count])?)
        } else {
            Storage::Tiled(TiledMatrix::new(device, weights, is_dense)?)
        };
        Ok(Self { device: device.clone(), output_count, input_count, storage })
    }

    /// The kernel that was selected for this matrix and device.
    pub fn get_schedule(&self) -> ChannelMatrixSchedule {
        match self.storage {
            Storage::Tiled(_) => ChannelMatrixSchedule::Tiled,
            Storage::Mma(_) => ChannelMatrixSchedule::Mma,
            Storage::Gemm(_) => ChannelMatrixSchedule::Gemm,
        }
    }

    /// Maps a block of shape (samples, inputs) to (samples, outputs).
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let row_count = get_row_count(block, &self.device, self.input_count)?;
        create_block(&self.device, [row_count, self.output_count], |output| self.launch(block, output))
    }

    /// The blocks have this matrix's channel counts and the same non-zero row count.
    pub(crate) fn launch(&self, input: &Buffer<f32>, output: &Buffer<f32>) -> Result<()> {
        match &self.storage {
            Storage::Tiled(matrix) => matrix.launch(input, output),
            Storage::Mma(matrix) => matrix.launch(input, output),
            Storage::Gemm(transposed) => Gemm::from_matrices(input, transposed).launch(output)?,
        }
        Ok(())
    }
}
