//! Computing T, Z, the eigenvalues and a status after the iteration.

use cubecl::prelude::*;

use super::{
    layout::*,
    rotation::{StandardBlock, compute_imaginary_part},
    scaling::{compute_original_scale, is_nonzero},
};
use crate::components::{
    float_bits::{from_high_word, get_magnitude, is_finite, set_nan_where, splat_constant},
    indexing::scatter_lanes,
    status,
};

#[derive(CubeType, CubeLaunch)]
pub struct SchurOutputs<F: Float> {
    pub t: Box<[F]>,
    pub z: Box<[F]>,
    pub eigenvalues: Box<[F]>,
    /// The status of each matrix.
    pub reports: Box<[u32]>,
}

/// Puts every 2 × 2 block in standard form.
#[cube]
fn standardise_blocks<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, #[comptime] group: SchurGroupLayout,
) {
    for k in 0..view.n - 1 {
        if reduce_max_lockstep::<N>(to_flags::<N>(is_nonzero::<F, N>(h[view.get_index(k + 1, k)])), group) != 0 {
            let standard = StandardBlock::<F, N>::from_block(&*h, view.get_index(k, k), view.pitch);
            sync_group(group);
            if view.unit == 0 {
                standard.block.write(h, view.get_index(k, k), view.pitch);
            }
            if comptime![group.computes_form] {
                for line in range_stepped(view.unit, view.n, group.unit_count) {
                    if line < k {
                        standard.rotation.apply(h, view.get_index(line, k), 1usize);
                    } else if line > k + 1 {
                        standard.rotation.apply(h, view.get_index(k, line), view.pitch);
                    }
                    standard.rotation.apply(z, view.get_z_index(line, k, group), view.get_z_stride(group));
                }
            }
            sync_group(group);
        }
    }
}

/// The imaginary part of eigenvalue `k` of a Schur form. The first of a pair has the positive one.
#[cube]
pub(super) fn get_imaginary_part<F: Float, N: Size>(h: &[Vector<F, N>], view: &MatrixView, k: usize) -> Vector<F, N> {
    let mut imaginary = splat_constant::<F, N>(0.0f32);
    if k + 1 < view.n {
        imaginary = compute_imaginary_part::<F, N>(h[view.get_index(k, k + 1)], h[view.get_index(k + 1, k)]);
    }
    if k > 0 {
        imaginary -= compute_imaginary_part::<F, N>(h[view.get_index(k - 1, k)], h[view.get_index(k, k - 1)]);
    }
    imaginary
}

/// Writes the status and the results of `matrix`, which are NaN if it failed. `max_abs` is from its preparation, and
/// `bottom` from its iteration.
#[cube]
pub(super) fn finish_matrix<F: Float, N: Size>(
    h: &mut [Vector<F, N>], z: &mut [Vector<F, N>], view: &MatrixView, matrix: Vector<u32, N>, max_abs: Vector<u32, N>,
    bottom: Vector<u32, N>, outputs: &mut SchurOutputs<F>, #[comptime] group: SchurGroupLayout,
) {
    let n = view.n;
    sync_group(group);
    standardise_blocks::<F, N>(h, z, view, group);
    let mut max_result = Vector::<u32, N>::new(0u32);
    if comptime![group.computes_form] {
        max_result = find_max_abs::<F, N>(&*h, view, group);
    } else {
        for k in range_stepped(view.unit, n, group.unit_count) {
            let modulus = max(h[view.get_index(k, k)].abs(), get_imaginary_part::<F, N>(&*h, view, k).abs());
            max_result = max(max_result, get_magnitude::<F, N>(modulus));
        }
        max_result = reduce_max_matrix::<N>(max_result, group);
    }
    let scale = compute_original_scale::<F, N>(max_abs);
    let fits = is_finite::<F, N>(get_magnitude::<F, N>(scale.apply(from_high_word::<F, N>(max_result))));
    let mut report = select_many(fits, Vector::<u32, N>::new(status::OK), Vector::new(status::OVERFLOW));
    report = select_many(bottom.equal(&Vector::new(0u32)), report, Vector::new(status::NOT_CONVERGED));
    report = select_many(is_finite::<F, N>(max_abs), report, Vector::new(status::NOT_FINITE));
    let has_failed = report.not_equal(&Vector::new(status::OK));

    for k in range_stepped(view.unit, n, group.unit_count) {
        let index = matrix * splat_index::<N>(2 * n) + splat_index::<N>(2 * k);
        let real = set_nan_where::<F, N>(has_failed, scale.apply(h[view.get_index(k, k)]));
        let imaginary = set_nan_where::<F, N>(has_failed, scale.apply(get_imaginary_part::<F, N>(&*h, view, k)));
        scatter_lanes::<F, N>(&mut outputs.eigenvalues, index, real);
        scatter_lanes::<F, N>(&mut outputs.eigenvalues, index + Vector::new(1u32), imaginary);
    }
    if comptime![group.computes_form] {
        let start = matrix * splat_index::<N>(n * n);
        for i in 0..n {
            for j in range_stepped(view.unit, n, group.unit_count) {
                let t_entry = set_nan_where::<F, N>(has_failed, scale.apply(h[view.get_index(i, j)]));
                let z_entry = set_nan_where::<F, N>(has_failed, z[view.get_z_index(j, i, group)]);
                scatter_lanes::<F, N>(&mut outputs.t, start + splat_index::<N>(i * n + j), t_entry);
                scatter_lanes::<F, N>(&mut outputs.z, start + splat_index::<N>(j * n + i), z_entry);
            }
        }
    }
    if view.unit == 0 {
        scatter_lanes::<u32, N>(&mut outputs.reports, matrix, report);
    }
}
