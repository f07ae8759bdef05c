//! Matrix–vector products (SpMV) and residuals.

use dspk_core::{Buffer, Real, Result};
use dspk_kernels::sparse::{
    Float,
    long_rows::multiply_chunks,
    spmv::{SpmvConfig, SpmvInputsLaunch, compute_residual, compute_spmv},
};

use super::{
    csr::Uplo,
    device_matrix::DeviceMatrix,
    device_pattern::DevicePattern,
    partition::{BatchShape, VectorPartitions, select_reduction_group},
};
use crate::{launch::launch, tuning::sparse::LOAD_UNROLL};

impl<F: Real> DeviceMatrix<F> {
    /// A x, for each vector in `x`.
    pub fn multiply(&self, x: &Buffer<F>) -> Result<Buffer<F>> {
        let batch = self.analysis.validate_vectors(x, self.get_matrix_count())?;
        let product = Buffer::empty(self.analysis.device(), x.shape())?;
        if !x.is_empty() {
            SpmvPlan::new(self, batch, usize::MAX)?.launch(&self.analysis.permute_vectors(x)?, &product, None)?;
            product.check()?;
        }
        self.analysis.restore_order(product)
    }
}

/// A product with vectors in elimination order.
#[derive(Clone)]
pub(super) struct SpmvPlan<'a, F> {
    pub matrix: &'a DeviceMatrix<F>,
    pub partitions: VectorPartitions,
    config: SpmvConfig,
    chunk_sums: Buffer<F>,
}

impl<'a, F: Real> SpmvPlan<'a, F> {
    pub fn new(matrix: &'a DeviceMatrix<F>, batch: BatchShape, max_partition_count: usize) -> Result<Self> {
        let (device, DevicePattern { schedule, long_rows, .. }) = (matrix.analysis.device(), &*matrix.analysis.0);
        let lane_count = schedule.select_throughput_lanes(schedule.stats.mean_short_row_len);
        let partitions = VectorPartitions::new(device, &schedule.stats, batch, lane_count, max_partition_count)?;
        let config = SpmvConfig {
            group: partitions.group,
            lane_count,
            load_unroll: if device.capabilities().cpu_core_count.is_some() { 1 } else { LOAD_UNROLL },
            splits_long_rows: long_rows.get_chunk_count() > 0,
        };
        Ok(Self { matrix, partitions, config, chunk_sums: long_rows.allocate_sums(batch.system_count)? })
    }

    /// `product` = A `x`. The partial sums of xᵀ A x go to `curvatures`, if it is present.
    pub fn launch(&self, x: &Buffer<F>, product: &Buffer<F>, curvatures: Option<&Buffer<F>>) -> Result<()> {
        let device = self.matrix.analysis.device();
        let partials = curvatures.cloned().map_or_else(|| self.partitions.allocate_partials(device, 0), Ok)?;
        self.sum_long_rows(x);
        let (inputs, config) = (self.get_inputs_arg(x), self.config);
        // In bounds: the vectors have the partitions' shape, and `curvatures` has an element per partition.
        launch!(
            device,
            self.partitions.prepare_launch(device)?,
            compute_spmv(inputs, product.as_arg(), partials.as_arg(), config, curvatures.is_some(), F::elem_type())
        );
        Ok(())
    }

    /// Writes b − A `x` and |b| + |A| |`x`| to `outputs`, for b = `rhs`, and their partial `maxima`.
    pub fn launch_residual(
        &self, x: &Buffer<F>, is_x_zero: bool, rhs: &Buffer<F>, outputs: [&Buffer<F>; 2], maxima: &Buffer<u32>,
    ) -> Result<()> {
        if !is_x_zero {
            self.sum_long_rows(x);
        }
        let (device, inputs, maxima) = (self.matrix.analysis.device(), self.get_inputs_arg(x), maxima.as_arg());
        let [rhs, residual, abs_sums] = [rhs, outputs[0], outputs[1]].map(Buffer::as_arg);
        // In bounds: the vectors have the partitions' shape, and `maxima` has two elements per partition.
        launch!(
            device,
            self.partitions.prepare_launch(device)?,
            compute_residual(inputs, rhs, residual, abs_sums, maxima, is_x_zero.into(), self.config, F::elem_type())
        );
        Ok(())
    }

    fn get_inputs_arg<K: Float>(&self, x: &Buffer<F>) -> SpmvInputsLaunch<K> {
        let pattern = &self.matrix.analysis.0;
        SpmvInputsLaunch {
            lower: pattern.get_triangle_arg(Uplo::Lower, &self.matrix.lower),
            upper: pattern.get_triangle_arg(Uplo::Upper, &self.matrix.upper),
            diagonal: self.matrix.diagonal.as_arg(),
            long_rows: pattern.long_rows.as_arg(&self.chunk_sums),
            x: x.as_arg(),
            layout: self.partitions.as_arg(),
        }
    }

    fn sum_long_rows(&self, x: &Buffer<F>) {
        for (uplo, values) in [(Uplo::Lower, &self.matrix.lower), (Uplo::Upper, &self.matrix.upper)] {
            self.matrix.analysis.0.multiply_long_rows(uplo, None, self.partitions.batch, values, x, &self.chunk_sums);
        }
    }
}

impl DevicePattern {
    /// Writes the chunk `sums` of the triangle's `values` times `x`, for the long rows of `level` or of all levels.
    pub fn multiply_long_rows<F: Real>(
        &self, uplo: Uplo, level: Option<usize>, batch: BatchShape, values: &Buffer<F>, x: &Buffer<F>, sums: &Buffer<F>,
    ) {
        if let Some((geometry, selection)) = self.long_rows.select_chunks(uplo, level, batch) {
            let (device, triangle) = (self.get_device(), self.get_triangle_arg(uplo, values));
            let (group, float) = (select_reduction_group(device.capabilities()), F::elem_type());
            // In bounds: the buffers have the batch's matrices, vectors and chunk sums.
            launch!(device, geometry, multiply_chunks(triangle, selection, x.as_arg(), sums.as_arg(), group, float));
        }
    }
}
