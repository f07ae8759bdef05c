//! Correlation between channels.

use dspk_ops::CovarianceAccumulator;
use ndarray::{Array2, ArrayView2};

/// The covariance matrix of `accumulator`.
pub fn get_covariance(accumulator: &CovarianceAccumulator) -> Array2<f64> {
    let n = accumulator.channels();
    Array2::from_shape_fn((n, n), |(i, j)| accumulator.covariance()[i * n + j])
}

/// The correlation matrix, with zeros for a constant channel.
pub fn compute_correlation(covariance: ArrayView2<f64>) -> Array2<f64> {
    let scales = covariance.diag().mapv(|variance| if variance > 0.0 { variance.sqrt().recip() } else { 0.0 });
    Array2::from_shape_fn(covariance.dim(), |(i, j)| covariance[(i, j)] * scales[i] * scales[j])
}

/// The mean, over channels, of the maximum absolute correlation with another channel.
pub fn compute_mean_max_correlation(correlation: &Array2<f64>) -> f64 {
    let find_max = |channel: usize| {
        let others = correlation.row(channel).into_iter().enumerate().filter(|&(other, _)| other != channel);
        others.map(|(_, value)| value.abs()).fold(0.0, f64::max)
    };
    (0..correlation.nrows()).map(find_max).sum::<f64>() / correlation.nrows() as f64
}
