//! Sparse positive definite matrices, and reference implementations of IC(0) and PCG.

use std::collections::BTreeMap;

use rand::{RngExt, rngs::StdRng};
use sprs::{
    CsMat, TriMat,
    linalg::trisolve::{lsolve_csr_dense_rhs, usolve_csc_dense_rhs},
    prod::mul_acc_mat_vec_csr,
};

/// The weighted Laplacian of a graph, plus `diagonal_shift` on the diagonal.
pub fn build_laplacian(
    n: usize, edges: impl IntoIterator<Item = (usize, usize, f64)>, diagonal_shift: f64,
) -> CsMat<f64> {
    let mut matrix = TriMat::new((n, n));
    (0..n).for_each(|i| matrix.add_triplet(i, i, diagonal_shift));
    for (i, j, weight) in edges.into_iter().filter(|edge| edge.0 != edge.1) {
        matrix.add_triplet(i, j, -weight);
        matrix.add_triplet(j, i, -weight);
        matrix.add_triplet(i, i, weight.abs());
        matrix.add_triplet(j, j, weight.abs());
    }
    matrix.to_csr()
}

/// A grid Laplacian with random weights: a 7-point stencil, or 27-point with `has_corner_neighbours`.
pub fn generate_grid(dimensions: [usize; 3], has_corner_neighbours: bool, rng: &mut StdRng) -> CsMat<f64> {
    let n = dimensions.iter().product();
    let mut edges = Vec::new();
    for cell in 0..n {
        let coordinates =
            [cell % dimensions[0], cell / dimensions[0] % dimensions[1], cell / dimensions[0] / dimensions[1]];
        for offsets in (0..13).map(|step| [step % 3, step / 3 % 3, step / 9]) {
            let [x, y, z] = [0, 1, 2].map(|axis| (coordinates[axis] + offsets[axis]).wrapping_sub(1));
            let is_neighbour = has_corner_neighbours || offsets.iter().filter(|&&offset| offset != 1).count() == 1;
            if is_neighbour && x < dimensions[0] && y < dimensions[1] && z < dimensions[2] {
                edges.push((cell, x + dimensions[0] * (y + dimensions[1] * z), rng.random_range(0.5..2.0)));
            }
        }
    }
    build_laplacian(n, edges, 0.01)
}

/// A matrix with all entries within `width` of the diagonal. Its Cholesky factor has no fill.
pub fn generate_banded(n: usize, width: usize, rng: &mut StdRng) -> CsMat<f64> {
    let edges = (0..n).flat_map(|i| (i.saturating_sub(width)..i).map(move |j| (i, j)));
    build_laplacian(n, edges.map(|(i, j)| (i, j, rng.random_range(-1.0..1.0))), 0.1)
}

/// A diagonal matrix with one dense row and column, at index `dense_row`.
pub fn generate_arrow(n: usize, dense_row: usize, rng: &mut StdRng) -> CsMat<f64> {
    build_laplacian(n, (0..n).map(|i| (i, dense_row, rng.random_range(0.5..2.0))), 0.5)
}

/// A random graph with weights of either sign. Edges are biased to low indices, so row lengths vary widely.
pub fn generate_irregular(n: usize, edge_count: usize, rng: &mut StdRng) -> CsMat<f64> {
    let generate_edge = |_| {
        let i = rng.random_range(0..n);
        (i, (rng.random::<f64>().powi(2) * n as f64) as usize, rng.random_range(-1.0..1.0))
    };
    build_laplacian(n, (0..edge_count).map(generate_edge), 0.1)
}

/// Kershaw's positive definite matrix, on which IC(0) breaks down in the last row.
pub fn build_kershaw() -> CsMat<f64> {
    let columns = vec![0, 1, 3, 0, 1, 2, 1, 2, 3, 0, 2, 3];
    let values = vec![3.0, -2.0, 2.0, -2.0, 3.0, -2.0, -2.0, 3.0, -2.0, 2.0, -2.0, 3.0];
    CsMat::new((4, 4), vec![0, 3, 6, 9, 12], columns, values)
}

/// P A Pᵀ, whose row i is row `permutation[i]` of A.
pub fn permute_symmetric(a: &CsMat<f64>, permutation: &[u32]) -> CsMat<f64> {
    let order = sprs::PermOwned::new(permutation.iter().map(|&row| row as usize).collect());
    sprs::transform_mat_papt(a.view(), order.view())
}

/// Right-looking (outer-product) IC(0), or the row at which it breaks down.
pub fn compute_reference_ic0(a: &CsMat<f64>, drop_tolerance: f64) -> Result<CsMat<f64>, usize> {
    let mut columns: Vec<BTreeMap<usize, f64>> = vec![BTreeMap::new(); a.rows()];
    a.iter().filter(|(_, (i, j))| i >= j).for_each(|(&value, (i, j))| columns[j].extend([(i, value)]));
    let mut factor = TriMat::new(a.shape());
    for k in 0..a.rows() {
        let root = Some(columns[k][&k]).filter(|&pivot| pivot > 0.0).ok_or(k)?.sqrt();
        let mut column: BTreeMap<_, _> = columns[k].iter().map(|(&i, value)| (i, value / root)).collect();
        column.retain(|&i, value| i == k || value.abs() >= drop_tolerance * a[[i, i]].sqrt());
        for (&j, &l_jk) in &column {
            factor.add_triplet(j, k, l_jk);
            for (i, value) in &mut columns[j] {
                *value -= column.get(i).map_or(0.0, |l_ik| l_ik * l_jk);
            }
        }
    }
    Ok(factor.to_csr())
}

/// The iteration count of textbook PCG with IC(0) for ‖r‖ ≤ `tolerance` ‖b‖.
pub fn count_reference_iterations(a: &CsMat<f64>, b: &[f64], tolerance: f64) -> usize {
    let l = compute_reference_ic0(a, 0.0).expect("the matrix has a factor");
    let dot = |x: &[f64], y: &[f64]| compute_compensated_dot(x.iter().copied().zip(y.iter().copied()));
    let (mut r, mut p, mut rho, mut iteration_count) = (b.to_vec(), vec![0.0; b.len()], 1.0, 0);
    while dot(&r, &r) > tolerance * tolerance * dot(b, b) {
        let mut z = r.clone();
        lsolve_csr_dense_rhs(l.view(), &mut z).and(usolve_csc_dense_rhs(l.transpose_view(), &mut z)).unwrap();
        let previous_rho = std::mem::replace(&mut rho, dot(&r, &z));
        p.iter_mut().zip(z).for_each(|(p_i, z_i)| *p_i = z_i + rho / previous_rho * *p_i);
        let mut q = vec![0.0; b.len()];
        mul_acc_mat_vec_csr(a.view(), &p, &mut q);
        let step = rho / dot(&p, &q);
        r.iter_mut().zip(q).for_each(|(r_i, q_i)| *r_i -= step * q_i);
        iteration_count += 1;
    }
    iteration_count
}

/// Σ a b, compensated for the rounding errors of the products and of the sum.
fn compute_compensated_dot(pairs: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (mut sum, mut compensation) = (0.0f64, 0.0);
    for (a, b) in pairs {
        let (product, next) = (a * b, sum + a * b);
        compensation += a.mul_add(b, -product);
        compensation += if sum.abs() >= product.abs() { (sum - next) + product } else { (product - next) + sum };
        sum = next;
    }
    sum + compensation
}

/// |L Lᵀ − A| / √(a_ii a_jj) for each entry of the lower triangle of A.
pub fn compute_factor_errors(a: &CsMat<f64>, l: &CsMat<f64>) -> Vec<((usize, usize), f64)> {
    (0..a.rows()).flat_map(|i| compute_row_errors(a, l, i)).collect()
}

/// [`compute_factor_errors`] for row `i`.
pub fn compute_row_errors(a: &CsMat<f64>, l: &CsMat<f64>, i: usize) -> Vec<((usize, usize), f64)> {
    let compute_error = |(j, &a_ij): (usize, &f64)| {
        let mut rows = [i, j].map(|row| l.outer_view(row).unwrap());
        rows.sort_by_key(|row| row.nnz());
        let pairs = rows[0].iter().filter_map(|(k, &l_ik)| Some((l_ik, *rows[1].get(k)?)));
        ((i, j), compute_compensated_dot(pairs.chain([(a_ij, -1.0)])).abs() / a[[i, i]].sqrt() / a[[j, j]].sqrt())
    };
    a.outer_view(i).unwrap().iter().filter(|entry| entry.0 <= i).map(compute_error).collect()
}

/// The maximum absolute value, or NaN if any value is NaN.
pub fn compute_max_abs(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// b − A x, and |b| + |A| |x|, for A in CSR.
pub fn compute_residual(a: &CsMat<f64>, x: &[f64], b: &[f64]) -> Vec<(f64, f64)> {
    let compute_row = |(row, &b_i): (sprs::CsVecView<'_, f64>, &f64)| {
        let pairs = || row.iter().map(|(j, &a_ij)| (-a_ij, x[j])).chain([(b_i, 1.0)]);
        (compute_compensated_dot(pairs()), pairs().map(|(a, x)| (a * x).abs()).sum())
    };
    a.outer_iterator().zip(b).map(compute_row).collect()
}

/// ‖b − A x‖ / ‖b‖.
pub fn compute_relative_residual(a: &CsMat<f64>, x: &[f64], b: &[f64]) -> f64 {
    compute_residual(a, x, b).iter().map(|row| row.0).fold(0.0, f64::hypot) / b.iter().copied().fold(0.0, f64::hypot)
}
