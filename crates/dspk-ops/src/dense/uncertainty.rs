//! The threshold below which a direction has no signal, and the rank that it implies.

use dspk_core::{
    Real, Result,
    checks::{check_non_negative, check_parameter},
};
use rayon::prelude::*;

use crate::{
    cholesky::settings::ENTRY_ERROR_EPSILONS,
    tuning::dense::{RANK_PANEL_WIDTH, RANK_ROWS_PER_TASK},
};

/// The accuracy of the entries of a semidefinite matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uncertainty {
    /// The error of entry (i, j) relative to √(aᵢᵢ aⱼⱼ). `None` means 16 ε of the float type.
    /// Whitening and the pseudo-inverse then also recognise f32 values in an f64 matrix, and allow for their rounding.
    pub relative_error: Option<f64>,
    /// A variance that does not count as signal in any direction, such as that of quantisation.
    pub noise_floor: f64,
}

impl Uncertainty {
    /// The largest eigenvalue that independent errors could cause in an n × n correlation matrix.
    pub(crate) fn compute_relative_floor<F: Real>(&self, n: usize) -> Result<f32> {
        let error = self.relative_error.unwrap_or(ENTRY_ERROR_EPSILONS * F::epsilon().into());
        check_parameter((0.0..1.0).contains(&error), "the relative error", error, "in [0, 1)")?;
        check_non_negative("the noise floor", self.noise_floor)?;
        Ok((2.0 * (n as f64).sqrt() * error) as f32)
    }

    /// Counts the directions of an n × n `covariance` whose variance exceeds this uncertainty, on the host.
    ///
    /// By Sylvester's law of inertia, that is the number of positive pivots in L D Lᵀ after the floor is subtracted
    /// from the diagonal. The floor is far above f64 rounding, so no pivoting is needed.
    pub(crate) fn compute_rank<F: Real>(&self, covariance: &[F], n: usize) -> Result<usize> {
        let diagonal_scale = 1.0 - f64::from(self.compute_relative_floor::<F>(n)?);
        let mut rows: Vec<f64> = covariance.iter().map(|&entry| entry.into()).collect();
        let mut reciprocals = Vec::with_capacity(n);
        for start in (0..n).step_by(RANK_PANEL_WIDTH) {
            let (panel, below) = rows[start * n..].split_at_mut(RANK_PANEL_WIDTH.min(n - start) * n);
            for i in start..n.min(start + RANK_PANEL_WIDTH) {
                let (above, row) = panel.split_at_mut((i - start) * n);
                eliminate_row(&mut row[..n], above, start);
                let mut pivot = row[i] * diagonal_scale - self.noise_floor;
                for (entry, reciprocal) in row.iter_mut().zip(&reciprocals) {
                    pivot -= *entry * *entry * reciprocal;
                    *entry *= reciprocal;
                }
                reciprocals.push(if pivot == 0.0 { 0.0 } else { pivot.recip() });
            }
            below.par_chunks_mut(n).with_min_len(RANK_ROWS_PER_TASK).for_each(|row| eliminate_row(row, panel, start));
        }
        Ok(reciprocals.iter().filter(|&&reciprocal| reciprocal > 0.0).count())
    }
}

/// Extends a `row` of L D by one entry for each of the `factor_rows` of L, the first of which is row `start`.
fn eliminate_row(row: &mut [f64], factor_rows: &[f64], start: usize) {
    for (j, factors) in (start..).zip(factor_rows.chunks(row.len())) {
        row[j] -= compute_dot(&row[..j], &factors[..j]);
    }
}

/// The dot product of two slices of equal length. Eight independent sums let the compiler vectorise it.
fn compute_dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = a.iter().zip(b).fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|k| sums[k] + a[k] * b[k]));
    sums.into_iter().chain(a_tail.iter().zip(b_tail).map(|(a, b)| a * b)).sum()
}
