//! Sparse symmetric matrix–vector products (SpMV) and residuals.

use cubecl::prelude::*;

use super::{
    csr::CsrTriangle,
    long_rows::{LongRows, MAX_SHORT_ROW_LEN, sum_chunks},
    partition::{Partition, ReductionGroup, VectorLayout},
    refinement::{ABS_SUM, RESIDUAL},
};
use crate::components::{
    compensated_sum::CompensatedSum,
    float_bits::get_magnitude,
    indexing::{Single, get_lane_index, wrap_scalar},
    reduction::reduce_sum_plane,
};

/// The compile-time parameters of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpmvConfig {
    pub group: ReductionGroup,
    /// Consecutive units per row.
    pub lane_count: usize,
    /// Entries that a lane loads together, so that their latencies overlap.
    pub load_unroll: usize,
    /// Whether a preceding launch sums the chunks of long rows.
    pub splits_long_rows: bool,
}

/// A batch of symmetric matrices A and the vectors `x` that they multiply.
#[derive(CubeLaunch, CubeType)]
pub struct SpmvInputs<F: Float> {
    pub lower: CsrTriangle<F>,
    pub upper: CsrTriangle<F>,
    pub diagonal: Box<[F]>,
    pub long_rows: LongRows<F>,
    pub x: Box<[F]>,
    pub layout: VectorLayout,
}

/// Adds this lane's terms of the dot product of x and the entries `begin..end` of `triangle`.
#[cube]
fn add_entries<F: Float>(
    inputs: &SpmvInputs<F>, triangle: &CsrTriangle<F>, partition: &Partition, begin: usize, end: usize,
    sum: &mut CompensatedSum<F>, #[comptime] config: SpmvConfig,
) {
    if comptime![config.splits_long_rows].runtime() && end - begin > MAX_SHORT_ROW_LEN {
        if get_lane_index(config.lane_count) == 0 {
            let row_sum = sum_chunks::<F>(triangle, &inputs.long_rows, partition.system, begin, end - begin);
            sum.add_parts(row_sum.high, row_sum.low);
        }
    } else {
        let stride = comptime![config.lane_count * config.load_unroll];
        for first_entry in range_stepped(begin + get_lane_index(config.lane_count), end, stride) {
            #[unroll]
            for i in 0..config.load_unroll {
                let unclamped = first_entry + i * config.lane_count;
                let entry = select(unclamped < end, unclamped, first_entry);
                let value = triangle.values[partition.matrix * triangle.entry_count + entry];
                let a_ij = select(unclamped < end, value, F::new(0.0f32));
                sum.add_uncounted(a_ij, inputs.x[partition.vector_offset + triangle.columns[entry] as usize]);
            }
            sum.count_terms(config.load_unroll);
        }
    }
}

/// [`add_entries()`] for `row`, in twice the working precision. It adds the terms' absolute values to `abs_sum`.
#[cube]
fn add_row_exactly<F: Float>(
    inputs: &SpmvInputs<F>, triangle: &CsrTriangle<F>, partition: &Partition, row: usize, sum: &mut CompensatedSum<F>,
    abs_sum: &mut CompensatedSum<F>, #[comptime] config: SpmvConfig,
) {
    let begin = triangle.row_offsets[row] as usize;
    let end = triangle.row_offsets[row + 1] as usize;
    if comptime![config.splits_long_rows].runtime() && end - begin > MAX_SHORT_ROW_LEN {
        if get_lane_index(config.lane_count) == 0 {
            let row_sum = sum_chunks::<F>(triangle, &inputs.long_rows, partition.system, begin, end - begin);
            sum.add_parts(row_sum.high, row_sum.low);
            abs_sum.add_exactly(row_sum.abs_sum);
        }
    } else {
        for entry in range_stepped(begin + get_lane_index(config.lane_count), end, config.lane_count) {
            let a_ij = triangle.values[partition.matrix * triangle.entry_count + entry];
            let x_j = inputs.x[partition.vector_offset + triangle.columns[entry] as usize];
            sum.add_product_exactly(a_ij, x_j);
            abs_sum.add_product(a_ij.abs(), x_j.abs());
        }
    }
}

/// `product` = A x. With `writes_curvatures`, the partial sums of xᵀ A x go to `curvatures`.
#[cube(launch, launch_unchecked)]
pub fn compute_spmv<F: Float>(
    inputs: &SpmvInputs<F>, product: &mut [F], curvatures: &mut [F], #[comptime] config: SpmvConfig,
    #[comptime] writes_curvatures: bool, #[define(F)] _float: ElemType,
) {
    let lane_count = comptime![config.lane_count];
    let group = comptime![config.group];
    let partition = Partition::from_position(&inputs.layout, group);
    if partition.is_valid {
        let mut curvature = CompensatedSum::<F>::new(F::new(0.0f32));
        for first_row in range_stepped(partition.begin, partition.end, comptime![group.unit_count / lane_count]) {
            let row = min(first_row + partition.unit / lane_count, partition.end - 1);
            let has_row = row == first_row + partition.unit / lane_count;
            let x_i = inputs.x[partition.vector_offset + row];
            let a_ii = inputs.diagonal[partition.matrix * inputs.layout.row_count + row];
            let mut sum = CompensatedSum::<F>::new(F::new(0.0f32));
            let lower_begin = inputs.lower.row_offsets[row] as usize;
            let lower_end = inputs.lower.row_offsets[row + 1] as usize;
            let upper_begin = inputs.upper.row_offsets[row] as usize;
            let upper_end = inputs.upper.row_offsets[row + 1] as usize;
            if has_row {
                add_entries::<F>(inputs, &inputs.lower, &partition, lower_begin, lower_end, &mut sum, config);
                add_entries::<F>(inputs, &inputs.upper, &partition, upper_begin, upper_end, &mut sum, config);
            }
            let y_i = fma(a_ii, x_i, reduce_sum_plane::<F>(sum.get_total(), lane_count));
            if has_row && get_lane_index(lane_count) == 0 {
                product[partition.vector_offset + row] = y_i;
                curvature.add_product(x_i, y_i);
            }
        }
        if comptime![writes_curvatures] {
            partition.write_partial_sum::<F>(curvatures, 0usize, curvature.get_total(), group);
        }
    }
}

/// `residual` = b − A x, rounded once, and `abs_sums` = |b| + |A| |x|, for b = `rhs`. The partial maxima of their
/// magnitudes go to `maxima`. With `is_x_zero`, the triangles are not read.
#[cube(launch, launch_unchecked)]
pub fn compute_residual<F: Float>(
    inputs: &SpmvInputs<F>, rhs: &[F], residual: &mut [F], abs_sums: &mut [F], maxima: &mut [u32], is_x_zero: u32,
    #[comptime] config: SpmvConfig, #[define(F)] _float: ElemType,
) {
    let lane_count = comptime![config.lane_count];
    let group = comptime![config.group];
    let partition = Partition::from_position(&inputs.layout, group);
    if partition.is_valid {
        let mut max_residual = 0u32.runtime();
        let mut max_abs_sum = 0u32.runtime();
        for first_row in range_stepped(partition.begin, partition.end, comptime![group.unit_count / lane_count]) {
            let row = min(first_row + partition.unit / lane_count, partition.end - 1);
            let has_row = row == first_row + partition.unit / lane_count;
            let x_i = select(get_lane_index(lane_count) == 0, inputs.x[partition.vector_offset + row], F::new(0.0f32));
            let b_i = select(get_lane_index(lane_count) == 0, rhs[partition.vector_offset + row], F::new(0.0f32));
            let a_ii = inputs.diagonal[partition.matrix * inputs.layout.row_count + row];
            let mut sum = CompensatedSum::<F>::new(-b_i);
            let mut abs_sum = CompensatedSum::<F>::new(b_i.abs() + (a_ii * x_i).abs());
            sum.add_product_exactly(a_ii, x_i);
            if has_row && is_x_zero == 0 {
                add_row_exactly::<F>(inputs, &inputs.lower, &partition, row, &mut sum, &mut abs_sum, config);
                add_row_exactly::<F>(inputs, &inputs.upper, &partition, row, &mut sum, &mut abs_sum, config);
            }
            sum.reduce_plane(lane_count);
            let r_i = -sum.get_total();
            let s_i = reduce_sum_plane::<F>(abs_sum.get_total(), lane_count);
            if has_row && get_lane_index(lane_count) == 0 {
                residual[partition.vector_offset + row] = r_i;
                abs_sums[partition.vector_offset + row] = s_i;
                max_residual = max(max_residual, get_magnitude::<F, Single>(wrap_scalar::<F>(r_i)).extract(0usize));
                max_abs_sum = max(max_abs_sum, get_magnitude::<F, Single>(wrap_scalar::<F>(s_i)).extract(0usize));
            }
        }
        partition.write_partial_max(maxima, RESIDUAL, max_residual, group);
        partition.write_partial_max(maxima, ABS_SUM, max_abs_sum, group);
    }
}
