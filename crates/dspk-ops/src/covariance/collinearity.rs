//! Detects channels that are almost linear combinations of nearby channels, as under a large common mode.
//!
//! An f32 covariance has errors relative to the channels' total variance, which then hide their independent part.

/// A channel is collinear if less than this fraction of its variance is independent of the channels before it.
pub(crate) const COLLINEAR_FRACTION: f64 = 1e-2;

/// A residual under this fraction of a channel's mean square can be the rounding error of f32 samples.
const ROUNDING_FRACTION: f64 = 1e-11;

/// Channels are examined in windows of this many, which keeps the cost linear in the channel count.
const WINDOW_LEN: usize = 32;

/// The part of a channel that the earlier channels of its window do not explain.
#[derive(Clone, Copy)]
pub(crate) struct Residual {
    pub channel: usize,
    pub variance: f64,
    /// `variance` divided by the channel's total variance.
    pub fraction: f64,
    /// Whether `variance` exceeds the rounding error of the samples.
    pub is_signal: bool,
}

/// The residuals in each window: the pivots of its L D Lᵀ factorisation. `covariance` is row-major, with a row for
/// each of `means`. Constant channels are omitted.
pub(crate) fn compute_residuals(covariance: &[f64], means: &[f64]) -> impl Iterator<Item = Vec<Residual>> {
    let n = means.len();
    let window_len = WINDOW_LEN.min(n);
    (0..n).step_by(WINDOW_LEN).map(move |start| {
        let first = start.min(n - window_len);
        let mut schur_complement = [[0.0; WINDOW_LEN]; WINDOW_LEN];
        for (channel, row) in (first..first + window_len).zip(&mut schur_complement) {
            row[..window_len].copy_from_slice(&covariance[channel * n + first..][..window_len]);
        }
        let mut residuals = Vec::with_capacity(window_len);
        for (index, channel) in (first..first + window_len).enumerate() {
            let (pivot_row, total) = (schur_complement[index], covariance[channel * (n + 1)]);
            let variance = pivot_row[index];
            let is_signal = variance > ROUNDING_FRACTION * (total + means[channel].powi(2));
            if total > 0.0 {
                residuals.push(Residual { channel, variance, fraction: variance / total, is_signal });
            }
            for other in (index + 1..window_len).filter(|_| is_signal) {
                let factor = pivot_row[other] / variance;
                let entries = schur_complement[other][other..].iter_mut().zip(&pivot_row[other..]);
                entries.for_each(|(entry, pivot_entry)| *entry -= factor * pivot_entry);
            }
        }
        residuals
    })
}
