//! ZCA of one large covariance by coupled Newton–Schulz iteration, whose matrix products occupy a GPU better than
//! Jacobi's sequence of rounds.
//!
//! From Y = C / c and Z = I, each step forms T = a I − b Z Y and sets Y ← Y T and Z ← T Z, so that Z converges to (C /
//! c)^-½. The coefficients are scaled for `MIN_EIGENVALUE`. The result is accepted only if it whitens C and amplifies
//! no direction without signal.

use std::{iter::repeat, mem::swap};

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::dense::{
    newton_schulz::{
        ABSOLUTE_SUM, DIAGONAL, MAX_ABS, ROW_STAT_COUNT, SKEW, SUM_SQUARES, SymmetriseArgsLaunch, compute_row_stats,
        symmetrise_matrix,
    },
    report::RANK_SHIFT,
};

use super::{
    gemm::Gemm,
    options::WhiteningOptions,
    results::{Algorithm, Matrices},
};
use crate::{
    batch::{MAX_MATRIX_ORDER, get_batch_dimensions},
    launch::launch,
    tuning::dense::MIN_NEWTON_SCHULZ_ORDER,
};

/// The iteration converges for eigenvalues down to this fraction of the matrix's norm.
const MIN_EIGENVALUE: f64 = 1e-5;

/// Scaling for a smaller lower bound would map the largest eigenvalues so near zero that they lost accuracy.
const MIN_SCALING_BOUND: f64 = 0.1;

/// Matrices are padded to a multiple of this order, so that they and their rows are aligned for vector loads.
const ORDER_MULTIPLE: usize = 16;

/// Y, T and Z are consecutive in one buffer, so that one launch computes both Y T and T Z.
struct Iterates<F> {
    all: Buffer<F>,
    y: Buffer<F>,
    t: Buffer<F>,
    z: Buffer<F>,
}

impl<F: Real> Iterates<F> {
    fn new(device: &Device, order: usize) -> Result<Self> {
        let all = Buffer::empty(device, &[3, order, order])?;
        Ok(Self { y: all.slice_rows(0..1)?, t: all.slice_rows(1..2)?, z: all.slice_rows(2..3)?, all })
    }
}

/// `None` if the eigensolver is faster or is needed, as it is to diagnose an invalid covariance.
pub(super) fn try_compute_zca<F: Real>(
    covariance: &Buffer<F>, options: &WhiteningOptions,
) -> Result<Option<Matrices<F>>> {
    let device = covariance.device();
    let (matrix_count, n) = get_batch_dimensions(covariance.shape())?;
    let epsilon = options.epsilon as f32;
    let is_epsilon_f32 = epsilon >= 0.0 && F::from_f64(epsilon.into()) == F::from_f64(options.epsilon);
    let is_faster = matrix_count == 1 && n >= MIN_NEWTON_SCHULZ_ORDER && device.capabilities().cpu_core_count.is_none();
    if !is_faster || n > MAX_MATRIX_ORDER || !is_epsilon_f32 {
        return Ok(None);
    }
    let machine_epsilon = F::epsilon().into();
    let input = RowStats::new(&launch_row_stats(covariance)?.into_host()?);
    let norm = input.compute_norm_bound() + options.epsilon;
    let is_suitable = (1e-15..1e15).contains(&norm)
        && input.iterate_column(DIAGONAL).all(|variance| variance > MIN_EIGENVALUE * norm)
        && input.find_max(SKEW) <= 8.0 * machine_epsilon * input.find_max(MAX_ABS);
    if !is_suitable {
        return Ok(None);
    }

    // A direction whose variance is within ε of its floor would give W diag(floors + ε) W a norm of 1.
    let relative_floor = f64::from(options.uncertainty.compute_relative_floor::<F>(n)?);
    let get_floor =
        |variance| F::from_f64(relative_floor * variance + options.uncertainty.noise_floor + options.epsilon);
    let order = n.next_multiple_of(ORDER_MULTIPLE);
    let floors = input.iterate_column(DIAGONAL).map(get_floor).chain(repeat(F::zero())).take(order).collect();
    let floors = Buffer::from_vec(device, floors, &[order])?;

    // A power of two in f32, so that the scales of Y and of the result agree exactly.
    let root = 2f32.powi((norm.log2() / 2.0).ceil() as i32);
    let scale = 1.0 / (root * root);
    let shape = [order; 2];
    let (target, padded) = (Buffer::empty(device, &shape)?, Buffer::empty(device, &shape)?);
    let whitening = Buffer::empty(device, covariance.shape())?;
    let (mut current, mut next) = (Iterates::new(device, order)?, Iterates::new(device, order)?);
    write_symmetric_part(covariance, &target, scale, epsilon * scale);
    let steps = compute_coefficients(MIN_EIGENVALUE * norm * f64::from(scale), machine_epsilon);
    write_symmetric_part(&target, &current.z, -steps[0].1, steps[0].0);
    Gemm::from_transposed(&target, &current.z).launch(&current.y)?;
    for &(a, b) in &steps[1..] {
        Gemm { alpha: -b, beta: a, ..Gemm::from_matrices(&current.z, &current.y) }.launch(&current.t)?;
        let (y_and_t, t_and_z) = (current.all.slice_rows(0..2)?, current.all.slice_rows(1..3)?);
        Gemm { output_step: 2, ..Gemm::from_matrices(&y_and_t, &t_and_z) }.launch(&next.all)?;
        swap(&mut current, &mut next);
    }
    write_symmetric_part(&current.z, &padded, 1.0 / root, 0.0);
    write_symmetric_part(&current.z, &whitening, 1.0 / root, 0.0);

    let Iterates { y: residual, t: half_whitened, z: amplified, .. } = next;
    Gemm::from_transposed(&target, &padded).launch(&half_whitened)?;
    Gemm { alpha: root * root, beta: -1.0, ..Gemm::from_transposed(&padded, &half_whitened) }.launch(&residual)?;
    Gemm { weights: Some(&floors), ..Gemm::from_transposed(&padded, &padded) }.launch(&amplified)?;

    let (residual, amplified) = launch_row_stats(&residual)?.into_host_with(launch_row_stats(&amplified)?)?;
    let residual = RowStats::new(&residual);
    let is_white =
        residual.compute_norm_bound().is_finite() && residual.find_max(MAX_ABS) <= n as f64 * machine_epsilon;
    let is_accepted = is_white && RowStats::new(&amplified).compute_norm_bound() < 0.9;
    let reports = vec![(n as u32) << RANK_SHIFT];
    Ok(is_accepted.then_some(Matrices { matrices: whitening, reports, algorithm: Algorithm::NewtonSchulz }))
}

/// (a, b) for each step, to map eigenvalues from `min_eigenvalue` to 1 to within `machine_epsilon` of 1.
fn compute_coefficients(min_eigenvalue: f64, machine_epsilon: f64) -> Vec<(f32, f32)> {
    let mut lower_bound = min_eigenvalue.sqrt();
    let mut steps = Vec::new();
    while 1.0 - lower_bound > machine_epsilon {
        // Near convergence, scaled coefficients would move the fixed point, because they are rounded to f32.
        let scaling_bound = if lower_bound > 0.99 { 1.0 } else { lower_bound.max(MIN_SCALING_BOUND) };
        let step_scale = (3.0 / (1.0 + scaling_bound + scaling_bound * scaling_bound)).sqrt();
        let (a, b) = (1.5 * step_scale, 0.5 * step_scale.powi(3));
        steps.push((a as f32, b as f32));
        lower_bound = (lower_bound * (a - b * lower_bound * lower_bound)).min(a - b);
    }
    steps
}

fn write_symmetric_part<F: Real>(matrix: &Buffer<F>, output: &Buffer<F>, alpha: f32, beta: f32) {
    let device = matrix.device();
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), output.len());
    let args =
        SymmetriseArgsLaunch { input_order: matrix.len().isqrt(), output_order: output.len().isqrt(), alpha, beta };
    // In bounds: both buffers are square, and `args` has their orders.
    launch!(
        device,
        geometry,
        symmetrise_matrix(matrix.as_arg(), output.as_arg(), args, geometry.mapping, F::elem_type())
    );
}

fn launch_row_stats<F: Real>(matrix: &Buffer<F>) -> Result<Buffer<F>> {
    let (device, n) = (matrix.device(), matrix.len().isqrt());
    let stats = Buffer::<F>::empty(device, &[n, ROW_STAT_COUNT])?;
    let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), n);
    // In bounds: the matrix is n × n, and there is a row of `stats` for each of its rows.
    launch!(device, geometry, compute_row_stats(matrix.as_arg(), stats.as_arg(), n, geometry.mapping, F::elem_type()));
    Ok(stats)
}

struct RowStats(Vec<f64>);

impl RowStats {
    fn new<F: Real>(stats: &[F]) -> Self {
        Self(stats.iter().map(|&statistic| statistic.into()).collect())
    }

    fn iterate_column(&self, statistic: usize) -> impl Iterator<Item = f64> {
        self.0.chunks(ROW_STAT_COUNT).map(move |row| row[statistic])
    }

    fn find_max(&self, statistic: usize) -> f64 {
        self.iterate_column(statistic).fold(0.0, f64::max)
    }

    /// A bound on the 2-norm of a symmetric matrix, or NaN if it contains NaN.
    fn compute_norm_bound(&self) -> f64 {
        let frobenius = self.iterate_column(SUM_SQUARES).sum::<f64>().sqrt();
        if frobenius.is_nan() { frobenius } else { frobenius.min(self.find_max(ABSOLUTE_SUM)) }
    }
}
