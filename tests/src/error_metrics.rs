//! Moving matrices to and from a device, and measuring errors in f64.

use dspk_ops::{Buffer, Device, Real};
use faer::{Mat, Scale, Side};

/// The entries of `matrices`, row by row, rounded to `F`.
pub fn flatten_matrices<F: Real>(matrices: &[Mat<f64>]) -> Vec<F> {
    let entries = |a: &Mat<f64>| -> Vec<F> {
        (0..a.nrows() * a.ncols()).map(|index| F::from_f64(a[(index / a.ncols(), index % a.ncols())])).collect()
    };
    matrices.iter().flat_map(entries).collect()
}

/// A (batch, rows, columns) buffer of `matrices`.
pub fn upload_matrices<F: Real>(device: &Device, matrices: &[Mat<f64>]) -> Buffer<F> {
    let shape = [matrices.len(), matrices[0].nrows(), matrices[0].ncols()];
    Buffer::from_vec(device, flatten_matrices(matrices), &shape).unwrap()
}

/// A row-major slice as a matrix.
pub fn to_matrix<F: Copy + Into<f64>>(entries: &[F], column_count: usize) -> Mat<f64> {
    Mat::from_fn(entries.len() / column_count, column_count, |i, j| entries[i * column_count + j].into())
}

/// The matrices in the last two axes of `buffer`.
pub fn download_matrices<F: Real>(buffer: &Buffer<F>) -> Vec<Mat<f64>> {
    let &[.., row_count, column_count] = buffer.shape() else { panic!("{buffer:?} has fewer than two axes") };
    buffer.to_vec().unwrap().chunks(row_count * column_count).map(|entries| to_matrix(entries, column_count)).collect()
}

/// `a` rounded to `F`.
pub fn round_matrix<F: Real>(a: &Mat<f64>) -> Mat<f64> {
    Mat::from_fn(a.nrows(), a.ncols(), |i, j| F::from_f64(a[(i, j)]).into())
}

/// The largest absolute entry, or infinity if any is NaN.
pub fn compute_max_abs(a: &Mat<f64>) -> f64 {
    if a.is_all_finite() { a.norm_max() } else { f64::INFINITY }
}

/// ‖`actual` − `expected`‖_F / ‖`expected`‖_F.
pub fn compute_relative_error(actual: &Mat<f64>, expected: &Mat<f64>) -> f64 {
    (actual - expected).norm_l2() / expected.norm_l2()
}

/// ‖`a` − I‖_max.
pub fn compute_identity_error(a: &Mat<f64>) -> f64 {
    compute_max_abs(&(a - Mat::<f64>::identity(a.nrows(), a.ncols())))
}

/// The errors of an eigendecomposition, in units of n ε.
#[derive(Clone, Copy, Debug)]
pub struct EigenErrors {
    /// ‖AV − VΛ‖_F / ‖A‖_F.
    pub residual: f64,
    /// ‖VᵀV − I‖_max.
    pub orthogonality: f64,
}

impl EigenErrors {
    /// Measures `values` and `vectors` against `a`.
    pub fn from_eigenpairs<F: Real>(a: &Mat<f64>, values: &[F], vectors: &Mat<f64>) -> Self {
        let n = a.nrows();
        let unit = n as f64 * F::epsilon().into();
        let scale = if a.norm_max() > 0.0 { 1.0 / a.norm_max() } else { 1.0 };
        let a = a * Scale(scale);
        let scaled_vectors = Mat::from_fn(n, n, |i, j| vectors[(i, j)] * (values[j].into() * scale));
        Self {
            residual: (&a * vectors - scaled_vectors).norm_l2() / a.norm_l2().max(f64::MIN_POSITIVE) / unit,
            orthogonality: compute_identity_error(&(vectors.transpose() * vectors)) / unit,
        }
    }

    /// Whether both are within 10 n ε.
    pub fn are_acceptable(self) -> bool {
        self.residual <= 10.0 && self.orthogonality <= 10.0
    }
}

/// The eigenvalues of `a` by faer, descending.
pub fn compute_eigenvalues(a: &Mat<f64>) -> Vec<f64> {
    let scale = a.norm_max().max(f64::MIN_POSITIVE);
    let values = (a * Scale(1.0 / scale)).self_adjoint_eigenvalues(Side::Lower).unwrap();
    values.iter().rev().map(|value| value * scale).collect()
}

/// V `f`(Λ) Vᵀ by faer.
pub fn compute_spectral_function(a: &Mat<f64>, f: impl Fn(f64) -> f64) -> Mat<f64> {
    // faer's tolerances suit a matrix of norm 1.
    let scale = a.norm_max();
    let eigen = (a * Scale(1.0 / scale)).self_adjoint_eigen(Side::Lower).unwrap();
    let (v, n) = (eigen.U(), a.nrows());
    Mat::from_fn(n, n, |i, j| v[(i, j)] * f(eigen.S()[j] * scale)) * v.transpose()
}

/// The eigenvalues of a positive definite `a`, descending, each to high relative accuracy.
///
/// Textbook two-sided Jacobi: faer's QR iteration loses the small ones.
pub fn compute_graded_eigenvalues(a: &Mat<f64>) -> Vec<f64> {
    let (mut a, n) = (a.clone(), a.nrows());
    let mut rotated = true;
    while std::mem::take(&mut rotated) {
        for (p, q) in (0..n).flat_map(|p| (p + 1..n).map(move |q| (p, q))) {
            let (app, aqq, apq) = (a[(p, p)], a[(q, q)], a[(p, q)]);
            if apq.abs() <= f64::EPSILON * app.sqrt() * aqq.sqrt() {
                continue;
            }
            rotated = true;
            let zeta = (aqq - app) / (2.0 * apq);
            let t = zeta.signum() / (zeta.abs() + zeta.hypot(1.0));
            let c = 1.0 / t.hypot(1.0);
            for k in 0..n {
                let (x, y) = (a[(k, p)], a[(k, q)]);
                (a[(k, p)], a[(k, q)]) = (c * (x - t * y), c * (y + t * x));
                (a[(p, k)], a[(q, k)]) = (a[(k, p)], a[(k, q)]);
            }
            (a[(p, p)], a[(q, q)], a[(p, q)], a[(q, p)]) = (app - t * apq, aqq + t * apq, 0.0, 0.0);
        }
    }
    let mut values: Vec<_> = (0..n).map(|i| a[(i, i)]).collect();
    values.sort_by(|x, y| y.total_cmp(x));
    values
}
