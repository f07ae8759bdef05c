//! Seeded families of symmetric matrices.

use faer::{Mat, Scale};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use rand_distr::StandardNormal;

/// A deterministic random number generator.
pub fn create_rng(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

/// Independent standard normal entries.
pub fn generate_gaussian(row_count: usize, column_count: usize, rng: &mut StdRng) -> Mat<f64> {
    Mat::from_fn(row_count, column_count, |_, _| rng.sample(StandardNormal))
}

/// The mean of `a` and its transpose.
pub fn symmetrise_matrix(a: &Mat<f64>) -> Mat<f64> {
    Mat::from_fn(a.nrows(), a.nrows(), |i, j| a[(i, j)] / 2.0 + a[(j, i)] / 2.0)
}

/// X Xᵀ / `sample_count` for a Gaussian X, which is singular when `sample_count` < `n`.
pub fn generate_wishart(n: usize, sample_count: usize, rng: &mut StdRng) -> Mat<f64> {
    let x = generate_gaussian(n, sample_count, rng);
    symmetrise_matrix(&(&x * x.transpose() * Scale(1.0 / sample_count as f64)))
}

/// Q diag(`spectrum`) Qᵀ for a random orthogonal Q.
pub fn generate_with_spectrum(spectrum: &[f64], rng: &mut StdRng) -> Mat<f64> {
    let n = spectrum.len();
    let q = generate_gaussian(n, n, rng).qr().compute_Q();
    symmetrise_matrix(&(Mat::from_fn(n, n, |i, j| q[(i, j)] * spectrum[j]) * q.transpose()))
}

/// D `b` D, where D is diagonal and its entries span `decades` powers of ten around 1, in random order.
pub fn apply_grading(b: &Mat<f64>, decades: f64, rng: &mut StdRng) -> Mat<f64> {
    let n = b.nrows();
    let mut d: Vec<_> = (0..n).map(|i| 10f64.powf(decades * (get_fraction(i, n) - 0.5))).collect();
    d.shuffle(rng);
    Mat::from_fn(n, n, |i, j| b[(i, j)] * (d[i] * d[j]))
}

/// `a` scaled to a unit diagonal.
pub fn compute_correlation(a: &Mat<f64>) -> Mat<f64> {
    Mat::from_fn(a.nrows(), a.nrows(), |i, j| a[(i, j)] / a[(i, i)].sqrt() / a[(j, j)].sqrt())
}

fn get_fraction(i: usize, n: usize) -> f64 {
    i as f64 / (n.max(2) - 1) as f64
}

fn make_tridiagonal(n: usize, diagonal: impl Fn(usize) -> f64, off_diagonal: impl Fn(usize) -> f64) -> Mat<f64> {
    Mat::from_fn(n, n, |i, j| match i.abs_diff(j) {
        0 => diagonal(i),
        1 => off_diagonal(i.min(j)),
        _ => 0.0,
    })
}

/// One named n × n matrix of each family that is hard for some eigensolver, for a float type with this `epsilon` and
/// `max_value`.
pub fn generate_hard_matrices(
    n: usize, epsilon: f64, max_value: f64, rng: &mut StdRng,
) -> Vec<(&'static str, Mat<f64>)> {
    let signs: Vec<f64> = (0..n).map(|_| if rng.random() { 1.0 } else { -1.0 }).collect();
    let spectra: [(_, &dyn Fn(usize) -> f64); 12] = [
        ("evenly spaced", &|i| 1.0 - get_fraction(i, n) * (1.0 - epsilon)),
        ("evenly spaced, random signs", &|i| signs[i] * (1.0 - get_fraction(i, n) * (1.0 - epsilon))),
        ("geometric", &|i| epsilon.powf(get_fraction(i, n))),
        ("geometric, random signs", &|i| signs[i] * epsilon.powf(get_fraction(i, n))),
        ("geometric to √ε", &|i| epsilon.powf(get_fraction(i, n) / 2.0)),
        ("clustered at ε", &|i| if i == 0 { 1.0 } else { epsilon }),
        ("clustered at 1", &|i| if i == 0 { epsilon } else { 1.0 }),
        ("tight cluster", &|i| 1.0 + 30.0 * epsilon * i as f64),
        ("repeated", &|i| (1 + i % 3) as f64),
        ("± pairs", &|i| (1 + i / 2) as f64 * if i % 2 == 0 { 1.0 } else { -1.0 }),
        ("reflection", &|i| signs[i]),
        ("negative definite", &|i| -1.0 - get_fraction(i, n)),
    ];
    let mut families: Vec<_> = spectra
        .into_iter()
        .map(|(name, value)| (name, generate_with_spectrum(&(0..n).map(value).collect::<Vec<_>>(), rng)))
        .collect();

    let random = symmetrise_matrix(&generate_gaussian(n, n, rng));
    let definite = generate_wishart(n, 2 * n, rng);
    let identity = Mat::<f64>::identity(n, n);
    let get_distance_from_middle = |i: usize, len: usize| (i as f64 - (len - 1) as f64 / 2.0).abs();
    let (huge, tiny) = (max_value / (16.0 * n as f64), 1e3 / max_value / epsilon);
    families.extend([
        ("Wilkinson", make_tridiagonal(n, |i| get_distance_from_middle(i, n), |_| 1.0)),
        (
            "glued Wilkinson",
            make_tridiagonal(
                n,
                |i| get_distance_from_middle(i % 7, 7),
                |i| if i % 7 == 6 { epsilon.sqrt() } else { 1.0 },
            ),
        ),
        ("zero diagonal", make_tridiagonal(n, |_| 0.0, |i| ((i + 1) as f64 * (n - 1 - i) as f64).sqrt())),
        ("Hilbert", Mat::from_fn(n, n, |i, j| 1.0 / (i + j + 1) as f64)),
        ("zero", Mat::zeros(n, n)),
        ("all ones", Mat::ones(n, n)),
        ("rank 1", generate_wishart(n, 1, rng)),
        ("half rank", generate_wishart(n, n.div_ceil(2), rng)),
        ("nearly diagonal", make_tridiagonal(n, |i| (i + 1) as f64, |_| 0.0) + &random * Scale(epsilon.sqrt())),
        ("nearly the identity", &identity + &random * Scale(epsilon)),
        ("graded", apply_grading(&definite, 12.0, rng)),
        ("graded indefinite", apply_grading(&random, 12.0, rng)),
        ("near overflow", &definite * Scale(huge)),
        ("near underflow", &definite * Scale(tiny)),
        ("indefinite near overflow", &random * Scale(huge)),
        ("indefinite near underflow", &random * Scale(tiny)),
        ("identity", identity),
        ("positive definite", definite),
        ("indefinite", random),
    ]);
    families
}
