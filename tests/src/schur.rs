//! Generators of general matrices, and error metrics of a Schur decomposition.

use dspk_ops::{Buffer, Real};
use faer::{Mat, Scale, c64};
use rand::{rngs::StdRng, seq::SliceRandom};

use crate::{
    error_metrics::compute_identity_error,
    matrices::{apply_grading, generate_gaussian, symmetrise_matrix},
};

/// Downloads a buffer whose last axis is the real and the imaginary part.
pub fn download_complex<F: Real>(buffer: &Buffer<F>) -> Vec<c64> {
    buffer.to_vec().unwrap().chunks(2).map(|parts| c64::new(parts[0].into(), parts[1].into())).collect()
}

/// The factor that scales the largest entry of `a` to 1.
fn compute_unit_scale(a: &Mat<f64>) -> f64 {
    if a.norm_max() > 0.0 { 1.0 / a.norm_max() } else { 1.0 }
}

/// The errors of a Schur decomposition, in units of n ε.
#[derive(Clone, Copy, Debug)]
pub struct SchurErrors {
    /// ‖AZ − ZT‖_F / ‖A‖_F.
    pub residual: f64,
    /// ‖ZᵀZ − I‖_max.
    pub orthogonality: f64,
}

impl SchurErrors {
    /// Measures `t` and `z`, which were computed in `F`, against `a`.
    pub fn from_factors<F: Real>(a: &Mat<f64>, t: &Mat<f64>, z: &Mat<f64>) -> Self {
        let unit = a.nrows() as f64 * F::epsilon().into();
        let (t, a) = (t * Scale(compute_unit_scale(a)), a * Scale(compute_unit_scale(a)));
        Self {
            residual: (&a * z - z * t).norm_l2() / a.norm_l2().max(f64::MIN_POSITIVE) / unit,
            orthogonality: compute_identity_error(&(z.transpose() * z)) / unit,
        }
    }

    /// Whether both are within 10 n ε.
    pub fn are_acceptable(self) -> bool {
        self.residual <= 10.0 && self.orthogonality <= 10.0
    }
}

/// The eigenvalues on the diagonal of `t`, or a description of how it violates the standard Schur form.
pub fn extract_eigenvalues(t: &Mat<f64>) -> Result<Vec<c64>, String> {
    let n = t.nrows();
    if let Some(index) = (0..n).flat_map(|j| (j + 2..n).map(move |i| (i, j))).find(|&index| t[index] != 0.0) {
        return Err(format!("entry {index:?} is not zero"));
    }
    let mut values: Vec<_> = (0..n).map(|k| c64::new(t[(k, k)], 0.0)).collect();
    for k in (1..n).filter(|&k| t[(k, k - 1)] != 0.0) {
        let (b, c) = (t[(k - 1, k)], t[(k, k - 1)]);
        if values[k - 1] != values[k] || b == 0.0 || b.signum() == c.signum() {
            return Err(format!(
                "the block that ends in row {k} is not standard: {:?}",
                t.submatrix(k - 1, k - 1, 2, 2)
            ));
        }
        values[k - 1].im = b.abs().sqrt() * c.abs().sqrt();
        values[k].im = -values[k - 1].im;
    }
    Ok(values)
}

/// The maximum distance in a greedy nearest-neighbour matching of `expected` to `actual`.
pub fn compute_spectral_distance(actual: &[c64], expected: &[c64]) -> f64 {
    let mut unmatched = actual.to_vec();
    let take_nearest = |&value: &c64| {
        let nearest = (0..unmatched.len())
            .min_by(|&i, &j| (unmatched[i] - value).norm().total_cmp(&(unmatched[j] - value).norm()));
        (unmatched.swap_remove(nearest.unwrap()) - value).norm()
    };
    expected.iter().map(take_nearest).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// The largest ‖A v − λ v‖ / ‖A‖_F over the columns v of `vectors`.
pub fn compute_eigenvector_residual(a: &Mat<f64>, values: &[c64], vectors: &Mat<c64>) -> f64 {
    let (n, scale) = (a.nrows(), compute_unit_scale(a));
    let a = Mat::from_fn(n, n, |i, j| c64::new(a[(i, j)] * scale, 0.0));
    let residuals = &a * vectors - Mat::from_fn(n, n, |i, j| vectors[(i, j)] * (values[j] * scale));
    let max_value = residuals.col_iter().map(|column| column.norm_l2()).max_by(f64::total_cmp);
    if residuals.is_all_finite() { max_value.unwrap() / a.norm_l2().max(f64::MIN_POSITIVE) } else { f64::INFINITY }
}

/// P `a` Pᵀ for a random permutation P.
pub fn permute_randomly(a: &Mat<f64>, rng: &mut StdRng) -> Mat<f64> {
    let mut order: Vec<_> = (0..a.nrows()).collect();
    order.shuffle(rng);
    Mat::from_fn(a.nrows(), a.nrows(), |i, j| a[(order[i], order[j])])
}

/// D `a` D⁻¹, where D's entries are powers of two from 1 to 2^`octaves`.
pub fn apply_unbalancing(a: &Mat<f64>, octaves: usize) -> Mat<f64> {
    let n = a.nrows();
    let get_exponent = |i: usize| (i * octaves / (n.max(2) - 1)) as i32;
    Mat::from_fn(n, n, |i, j| a[(i, j)] * 2f64.powi(get_exponent(i) - get_exponent(j)))
}

/// One named n × n matrix of each family that is hard for QR iteration, for a float type with this `epsilon` and
/// `max_value`.
pub fn generate_hard_matrices(
    n: usize, epsilon: f64, max_value: f64, rng: &mut StdRng,
) -> Vec<(&'static str, Mat<f64>)> {
    let random = generate_gaussian(n, n, rng);
    let q = generate_gaussian(n, n, rng).qr().compute_Q();
    let rotate = |a: &Mat<f64>| &q * a * q.transpose();
    let build = |entry: &dyn Fn(usize, usize) -> f64| Mat::from_fn(n, n, entry);
    let build_masked =
        |is_nonzero: &dyn Fn(usize, usize) -> bool| build(&|i, j| if is_nonzero(i, j) { random[(i, j)] } else { 0.0 });
    let build_pattern = |is_nonzero: &dyn Fn(usize, usize) -> bool| build(&|i, j| f64::from(is_nonzero(i, j)));
    let (identity, cycle) = (build_pattern(&|i, j| i == j), build_pattern(&|i, j| i == (j + 1) % n));
    let (above, below) = (build_pattern(&|i, j| j == i + 1), build_pattern(&|i, j| i == j + 1));
    let swaps = build_pattern(&|i, j| i ^ 1 == j);
    let links = build_pattern(&|i, j| i % 2 == 0 && i == (j + 1) % n);
    vec![
        ("symmetric", symmetrise_matrix(&random)),
        ("skew", &random - random.transpose()),
        ("skew tridiagonal", &above - &below),
        ("upper triangular", build_masked(&|i, j| i <= j)),
        ("lower triangular", build_masked(&|i, j| i >= j)),
        ("block triangular", permute_randomly(&build_masked(&|i, j| i <= j || (j >= n / 3 && i < 2 * n / 3)), rng)),
        ("sparse", build_masked(&|i, j| random[(j, i)] > 1.2)),
        ("zero", Mat::zeros(n, n)),
        ("all ones", Mat::ones(n, n)),
        ("rank 1", generate_gaussian(n, 1, rng) * generate_gaussian(1, n, rng)),
        ("nearly the identity", &identity + &random * Scale(epsilon)),
        ("cyclic permutation", cycle.clone()),
        ("cyclic permutation, transposed", cycle.transpose().to_owned()),
        ("weakly linked swaps", &swaps + &links * Scale(epsilon.sqrt())),
        ("orthogonal", q.clone()),
        ("Jordan", &identity + &below),
        ("rotated Jordan", rotate(&(&identity + &above))),
        ("rotated nilpotent", rotate(&above)),
        ("perturbed Jordan", &below + (&cycle - &below) * Scale(epsilon)),
        (
            "repeated complex pairs",
            rotate(&build(&|i, j| swaps[(i, j)] * (i as f64 - j as f64) + f64::from(j == i + 2))),
        ),
        ("companion", &below + build_masked(&|i, _| i == 0)),
        ("Grcar", build_pattern(&|i, j| (i..i + 4).contains(&j)) - &below),
        ("Frank", build(&|i, j| if j + 1 >= i { (n - i.max(j)) as f64 } else { 0.0 })),
        ("graded", apply_grading(&random, 12.0, rng)),
        ("graded downwards", build(&|i, j| random[(i, j)] * 1e-15f64.powf((i + j) as f64 / n as f64))),
        ("graded upwards", build(&|i, j| random[(i, j)] * 1e-15f64.powf(2.0 - (i + j) as f64 / n as f64))),
        ("unbalanced", apply_unbalancing(&random, 40)),
        ("near overflow", &random * Scale(max_value / (16.0 * n as f64))),
        ("near underflow", &random * Scale(1e3 / max_value / epsilon)),
        ("identity", identity),
        ("random", random),
    ]
}
