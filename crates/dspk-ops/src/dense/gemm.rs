//! Launches the batched matrix product.

use dspk_core::{Buffer, Capabilities, LaunchGeometry, Real, Result};
use dspk_kernels::{
    components::split_f16::{MMA_DEPTH, PLANE_SIZE},
    dense::gemm::{
        cpu::compute_gemm_cpu,
        gpu::{
            CUBE_WIDTH, compute_gemm_gpu, {self},
        },
        mma::{
            compute_gemm_mma, {self},
        },
        tile::{GemmArgsLaunch, GemmConfig, StridesLaunch},
    },
};

use crate::{
    launch::launch,
    tuning::dense::{MIN_LARGE_TILE_COUNT, SATURATION_CUBE_COUNT, TILES_PER_CORE},
};

/// Rows and columns per output tile, without tensor cores.
const SMALL_TILE_SIZE: usize = 32;
const LARGE_TILE_SIZE: usize = 64;

/// The matrices in the last two axes of a buffer, as a function of a term k and an output index.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a, F> {
    buffer: &'a Buffer<F>,
    term_count: usize,
    index_count: usize,
    /// Whether consecutive terms are adjacent in memory.
    is_k_major: bool,
}

impl<'a, F: Real> Operand<'a, F> {
    /// Each row is a term.
    pub fn from_rows(buffer: &'a Buffer<F>) -> Self {
        let shape = buffer.shape();
        Self { buffer, term_count: shape[shape.len() - 2], index_count: shape[shape.len() - 1], is_k_major: false }
    }

    /// Each column is a term.
    pub fn from_columns(buffer: &'a Buffer<F>) -> Self {
        let Self { term_count, index_count, .. } = Self::from_rows(buffer);
        Self { buffer, term_count: index_count, index_count: term_count, is_k_major: true }
    }

    fn count_matrices(self) -> usize {
        self.buffer.len() / (self.term_count * self.index_count)
    }

    fn to_strides(self) -> StridesLaunch {
        let (term, index) = if self.is_k_major { (1, self.term_count) } else { (self.index_count, 1) };
        StridesLaunch { matrix: self.term_count * self.index_count, term, index }
    }

    fn get_load_width(self, width: usize) -> usize {
        if !self.is_k_major && self.index_count.is_multiple_of(width) { width } else { 1 }
    }
}

/// α Σₖ wₖ left(k, i) right(k, j) + β δᵢⱼ, for each pair of matrices. No operand may be empty.
pub(crate) struct Gemm<'a, F> {
    pub left: Operand<'a, F>,
    pub right: Operand<'a, F>,
    pub weights: Option<&'a Buffer<F>>,
    /// Subtracted from both operands. Only the lower triangle is then computed, in [`Self::count_splits`] splits.
    pub channel_means: Option<&'a Buffer<F>>,
    pub alpha: f32,
    pub beta: f32,
    /// The stride between results, in matrices of the output.
    pub output_step: usize,
}

impl<'a, F: Real> Gemm<'a, F> {
    pub fn new(left: Operand<'a, F>, right: Operand<'a, F>) -> Self {
        Self { left, right, weights: None, channel_means: None, alpha: 1.0, beta: 0.0, output_step: 1 }
    }

    /// The product `left` `right`.
    pub fn from_matrices(left: &'a Buffer<F>, right: &'a Buffer<F>) -> Self {
        Self::new(Operand::from_columns(left), Operand::from_rows(right))
    }

    /// The product `left`ᵀ `right`.
    pub fn from_transposed(left: &'a Buffer<F>, right: &'a Buffer<F>) -> Self {
        Self::new(Operand::from_rows(left), Operand::from_rows(right))
    }

    fn get_capabilities(&self) -> &Capabilities {
        self.left.buffer.device().capabilities()
    }

    fn count_tiles(&self, tile_size: usize) -> usize {
        let [row_count, column_count] = [self.left, self.right].map(|operand| operand.index_count.div_ceil(tile_size));
        if self.channel_means.is_some() { row_count * (row_count + 1) / 2 } else { row_count * column_count }
    }

    fn uses_tensor_cores(&self) -> bool {
        let is_supported = self.get_capabilities().has_tensor_cores && size_of::<F>() == size_of::<f32>();
        is_supported && self.channel_means.is_some() && self.left.index_count >= mma::TILE_SIZE / 2
    }

    fn select_split_len(&self) -> usize {
        let (capabilities, term_count) = (self.get_capabilities(), self.left.term_count);
        if self.channel_means.is_none() {
            return term_count;
        }
        if self.uses_tensor_cores() {
            // One cube fills a multiprocessor, so a partial wave takes as long as a full one.
            let (wave_len, tile_count) =
                (capabilities.multiprocessor_count, self.left.count_matrices() * self.count_tiles(mma::TILE_SIZE));
            let has_runs = capabilities.shared_bytes >= mma::MULTI_RUN_SHARED_BYTES;
            let max_len = if has_runs { mma::MAX_SPLIT_LEN } else { mma::RUN_LEN };
            let wave_count = (term_count.div_ceil(max_len) * tile_count).div_ceil(wave_len);
            return term_count.div_ceil(wave_count * wave_len / tile_count).next_multiple_of(2 * MMA_DEPTH);
        }
        let (task_count, max_len) = match capabilities.cpu_core_count {
            Some(core_count) => (TILES_PER_CORE * core_count, usize::MAX),
            None => (SATURATION_CUBE_COUNT, gpu::MAX_SPLIT_LEN),
        };
        let split_count = task_count.div_ceil(self.left.count_matrices() * self.count_tiles(LARGE_TILE_SIZE));
        term_count.div_ceil(split_count).next_multiple_of(64).min(max_len)
    }

    /// The split-K factor. Each split has its own matrix in the output.
    pub fn count_splits(&self) -> usize {
        self.left.term_count.div_ceil(self.select_split_len())
    }

    /// The vector width and the compile-time options, for `part_count` splits in the entire batch.
    fn select_config(&self, part_count: usize) -> (usize, GemmConfig) {
        let (capabilities, float_bytes) = (self.get_capabilities(), size_of::<F>());
        let (row_count, column_count) = (self.left.index_count, self.right.index_count);
        let is_saturated = part_count * self.count_tiles(LARGE_TILE_SIZE) >= MIN_LARGE_TILE_COUNT;
        let (width, tile_size, depth) = match capabilities.cpu_core_count {
            Some(_) => {
                // A register block is two vectors wide, and lanes past the last column cost as much as the others.
                let max_width = (column_count.next_power_of_two() / 2).max(4);
                let is_large = row_count.max(column_count) > SMALL_TILE_SIZE;
                let tile_size = if is_large { LARGE_TILE_SIZE } else { SMALL_TILE_SIZE };
                (capabilities.get_vector_width(float_bytes).min(max_width), tile_size, 64)
            }
            None if self.uses_tensor_cores() => (4, mma::TILE_SIZE, MMA_DEPTH),
            None if is_saturated && row_count.min(column_count) > SMALL_TILE_SIZE => {
                (4, LARGE_TILE_SIZE, 64 / float_bytes)
            }
            None => (4, SMALL_TILE_SIZE, 128 / float_bytes),
        };
        let can_transpose = capabilities.cpu_core_count.is_none() && tile_size * depth == (CUBE_WIDTH * width).pow(2);
        let is_left_k_major = can_transpose && self.left.is_k_major && self.left.term_count.is_multiple_of(width);
        let (is_covariance, is_weighted) = (self.channel_means.is_some(), self.weights.is_some());
        let is_chained = is_covariance && float_bytes == size_of::<f32>();
        (width, GemmConfig { tile_size, depth, is_covariance, is_chained, is_weighted, is_left_k_major })
    }

    pub fn launch(&self, output: &Buffer<F>) -> Result<()> {
        let (left, right, device, capabilities) = (self.left, self.right, output.device(), self.get_capabilities());
        let (matrix_count, split_count) = (left.count_matrices(), self.count_splits());
        let (part_count, matrix_len) = (matrix_count * split_count, left.index_count * right.index_count);
        assert_eq!((right.count_matrices(), right.term_count), (matrix_count, left.term_count));
        assert_eq!(output.len(), ((part_count - 1) * self.output_step + 1) * matrix_len);
        let (width, config) = self.select_config(part_count);
        let args = GemmArgsLaunch {
            matrix_count,
            row_count: left.index_count,
            column_count: right.index_count,
            term_count: left.term_count,
            split_count,
            split_len: self.select_split_len(),
            tile_count: self.count_tiles(config.tile_size),
            left: left.to_strides(),
            right: right.to_strides(),
            output_stride: self.output_step * matrix_len,
            alpha: self.alpha,
            beta: self.beta,
        };
        let task_count = part_count * args.tile_count;
        let lhs_width = if config.is_left_k_major { width } else { left.get_load_width(width) };
        let (rhs_width, float) = (right.get_load_width(width), F::elem_type());
        let [means, weights] = [self.channel_means, self.weights].map(|buffer| buffer.unwrap_or(left.buffer).as_arg());
        let [lhs, rhs, output] = [left.buffer, right.buffer, output].map(Buffer::as_arg);
        if let Some(core_count) = capabilities.cpu_core_count {
            let GemmConfig { tile_size, depth, .. } = config;
            let scalars = Buffer::<F>::empty(device, &[core_count, depth, tile_size])?;
            let vectors = Buffer::<F>::empty(device, &[core_count, depth + 2 * tile_size, tile_size])?;
            let geometry = LaunchGeometry::with_unit_per_item(capabilities, task_count);
            let (scalars, vectors, mapping) = (scalars.as_arg(), vectors.as_arg(), geometry.mapping);
            // In bounds: `args` is derived from the buffers' shapes, which the assertions match, and loads are clamped.
            launch!(
                device,
                geometry,
                compute_gemm_cpu(
                    width, lhs_width, rhs_width, lhs, rhs, means, weights, output, scalars, vectors, args, config,
                    mapping, float
                )
            );
        } else if self.uses_tensor_cores() {
            let geometry = LaunchGeometry::from_cube_count(capabilities, task_count, mma::PLANE_COUNT * PLANE_SIZE);
            let has_runs = args.split_len > mma::RUN_LEN;
            // In bounds: as above. Both operands of a covariance are the same f32 buffer.
            launch!(device, geometry, compute_gemm_mma(lhs_width, lhs, means, weights, output, args, config, has_runs));
        } else {
            let geometry = LaunchGeometry::from_cube_count(capabilities, task_count, CUBE_WIDTH * CUBE_WIDTH);
            // In bounds: as above.
            launch!(
                device,
                geometry,
                compute_gemm_gpu(width, lhs_width, rhs_width, lhs, rhs, means, weights, output, args, config, float)
            );
        }
        Ok(())
    }
}
