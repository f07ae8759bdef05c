use std::sync::{Arc, atomic::Ordering::Relaxed};

use dspk_core::{
    Buffer, Device, Error, Real, Result, SparseError,
    checks::{check_limit, check_parameter, check_shape},
};
use dspk_kernels::sparse::pcg::{INDEFINITE, OVERFLOWED};
use num_integer::lcm;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    analysis::Analysis,
    convergence::{CgOptions, Outcome, ResidualNorms, SolveReport},
    device_matrix::DeviceMatrix,
    fused_pcg::select_slices,
    ic0::{Breakdown, Factor, Ic0Options},
    matrix::SymmetricMatrix,
    ordering::Ordering,
    partition::BatchShape,
    refinement::PcgWorkspace,
    trsv::diagnose_non_finite,
};

/// The device counts iterations in the float type, which must represent the count exactly.
const MAX_ITERATIONS: usize = 1 << 24;

/// The parameters of a [`Solver`]. The defaults are [`Ordering::Fastest`] and [`Breakdown::Shift`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SolverOptions {
    /// The elimination order.
    pub ordering: Ordering,
    /// The preconditioner. Its shifts do not change the system that is solved.
    pub factor: Ic0Options,
    /// The stopping criteria.
    pub iteration: CgOptions,
}

impl Default for SolverOptions {
    fn default() -> Self {
        let factor = Ic0Options { breakdown: Breakdown::Shift, ..Ic0Options::default() };
        Self { ordering: Ordering::Fastest, factor, iteration: CgOptions::default() }
    }
}

/// The solutions of A x = b.
#[derive(Clone, Debug)]
pub struct Solution<F> {
    /// The solutions, in the shape of the right-hand sides.
    pub x: Buffer<F>,
    /// One report per right-hand side.
    pub reports: Vec<SolveReport>,
}

/// A matrix and its preconditioner, for repeated solves.
#[derive(Clone, Debug)]
pub struct Solver<F> {
    /// A.
    pub matrix: DeviceMatrix<F>,
    /// The incomplete Cholesky factor of A.
    pub factor: Factor<F>,
    /// The stopping criteria.
    pub options: CgOptions,
}

impl<F: Real> Solver<F> {
    /// Analyses, uploads and factors `matrix`.
    pub fn new(device: &Device, matrix: &SymmetricMatrix<F>, options: &SolverOptions) -> Result<Self> {
        let matrix = Analysis::new(device, matrix, options.ordering)?.upload(&[matrix])?;
        Ok(Self { factor: matrix.factor(&options.factor)?, matrix, options: options.iteration })
    }

    /// Solves A x = b for each vector b in `rhs`.
    pub fn solve(&self, rhs: &Buffer<F>) -> Result<Solution<F>> {
        conjugate_gradients(&self.matrix, &self.factor, rhs, None, &self.options)
    }

    /// [`solve`](Self::solve), starting from `guess` instead of 0.
    pub fn solve_from(&self, rhs: &Buffer<F>, guess: &Buffer<F>) -> Result<Solution<F>> {
        conjugate_gradients(&self.matrix, &self.factor, rhs, Some(guess), &self.options)
    }

    /// Whether a solve for `system_count` right-hand sides uses the fused iteration, on a packed copy of A and L.
    pub fn uses_fused_iteration(&self, system_count: usize) -> bool {
        select_slices(&self.matrix, &self.factor, system_count).is_some()
    }
}

/// Solves A x = b for each vector b in `rhs`, on its device.
pub fn solve<F: Real>(matrix: &SymmetricMatrix<F>, rhs: &Buffer<F>, options: &SolverOptions) -> Result<Solution<F>> {
    Solver::new(rhs.device(), matrix, options)?.solve(rhs)
}

/// Solves A x = b for each vector b in `rhs`, starting from a `guess` of the same shape or from 0.
/// The `factor` may be of other values on the same analysis.
///
/// The recurrence residual drifts from the true residual. So the iteration restarts from the true residual
/// (iterative refinement), and only the true residual decides convergence.
pub fn conjugate_gradients<F: Real>(
    matrix: &DeviceMatrix<F>, factor: &Factor<F>, rhs: &Buffer<F>, guess: Option<&Buffer<F>>, options: &CgOptions,
) -> Result<Solution<F>> {
    let (analysis, tolerance) = (&matrix.analysis, options.get_tolerance::<F>());
    check_parameter((0.0..1.0).contains(&tolerance), "tolerance", tolerance, "at least 0 and less than 1")?;
    check_limit("max_iterations", options.max_iterations, MAX_ITERATIONS)?;
    if !Arc::ptr_eq(&analysis.0, &factor.analysis.0) {
        return Err(SparseError::AnalysisMismatch.into());
    }
    factor.check_batch()?;
    let batch = analysis.validate_vectors(rhs, matrix.get_matrix_count())?;
    analysis.validate_vectors(rhs, factor.reports().len())?;
    if let Some(guess) = guess {
        analysis.device().check_same_device(guess)?;
        check_shape("a guess", rhs.shape(), guess.shape())?;
    }
    check_definiteness(matrix, factor, options.max_iterations)?;
    run_refinement(matrix, factor, rhs, guess, batch, options)
}

/// After a breakdown, solves once for a random x. The caller's b can be orthogonal to every negative eigenvector, but
/// this system cannot be solved without detecting their negative curvature.
fn check_definiteness<F: Real>(matrix: &DeviceMatrix<F>, factor: &Factor<F>, max_iterations: usize) -> Result<()> {
    let has_breakdown = factor.reports().iter().any(|report| report.breakdown_row.is_some());
    if !has_breakdown || matrix.is_definiteness_checked.load(Relaxed) {
        return Ok(());
    }
    let (row_count, matrix_count) = (matrix.analysis.get_row_count(), matrix.get_matrix_count());
    let batch = BatchShape { system_count: lcm(matrix_count, factor.reports().len()), matrix_count };
    matrix.analysis.check_system_count(batch.system_count)?;
    let mut rng = SmallRng::seed_from_u64(0);
    let scales =
        (0..batch.system_count * row_count).map(|i| matrix.scales[i / row_count / batch.get_systems_per_matrix()]);
    let x = scales.map(|scale| F::from_f64(rng.random_range(-1.0..1.0) * scale)).collect();
    let rhs = matrix.multiply(&Buffer::from_vec(matrix.analysis.device(), x, &[batch.system_count, row_count])?)?;
    // Well below the relative component of b along one eigenvector.
    let options = CgOptions { tolerance: Some(0.01 / (row_count as f64).sqrt()), max_iterations };
    match run_refinement(matrix, factor, &rhs, None, batch, &options) {
        Err(Error::Indefinite(_)) => Err(Error::Indefinite("a trial solve found a direction p with pᵀ A p ≤ 0".into())),
        Ok(_) | Err(Error::NotConverged { .. }) => {
            matrix.is_definiteness_checked.store(true, Relaxed);
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// [`conjugate_gradients`] on validated arguments.
fn run_refinement<F: Real>(
    matrix: &DeviceMatrix<F>, factor: &Factor<F>, rhs: &Buffer<F>, guess: Option<&Buffer<F>>, batch: BatchShape,
    options: &CgOptions,
) -> Result<Solution<F>> {
    let (analysis, system_count) = (&matrix.analysis, batch.system_count);
    let new_report = |system: usize| {
        let relative_shift = factor.reports()[system / (system_count / factor.reports().len())].relative_shift;
        SolveReport { outcome: Outcome::Converged, iterations: 0, residual: 0.0, backward_error: 0.0, relative_shift }
    };
    let mut reports: Vec<_> = (0..system_count).map(new_report).collect();
    if rhs.is_empty() {
        return Ok(Solution { x: Buffer::empty(analysis.device(), rhs.shape())?, reports });
    }

    let mut workspace = PcgWorkspace::new(matrix, factor, rhs, batch)?;
    let mut norms = workspace.compute_residual()?;
    let rhs_norms: Vec<_> = norms.iter().map(|norms| norms.residual).collect();
    if let Some(guess) = guess.filter(|_| norms.iter().all(ResidualNorms::is_finite)) {
        // The guess is ignored for b = 0, where only x = 0 has a small relative residual.
        let weights = rhs_norms.iter().map(|norm| f64::from(norm.value > 0.0));
        workspace.update_solution(&analysis.permute_vectors(guess)?, weights)?;
        norms = workspace.compute_residual()?;
        if !norms.iter().all(ResidualNorms::is_finite) {
            return Err(diagnose_non_finite(guess, "guess"));
        }
    }
    let mut reductions = vec![Some(0.0); system_count];
    while norms.iter().all(ResidualNorms::is_finite) {
        for (system, reduction) in reductions.iter_mut().enumerate().filter(|(_, reduction)| reduction.is_some()) {
            *reduction = reports[system].check_convergence::<F>(system, rhs_norms[system], norms[system], options)?;
        }
        let running = reports.iter().zip(&reductions).filter(|(_, reduction)| reduction.is_some());
        let Some(max_iterations) = running.map(|(report, _)| options.max_iterations - report.iterations).max() else {
            return Ok(Solution { x: analysis.restore_order(workspace.x)?, reports });
        };
        let results = workspace.run_refinement_step(&norms, &reductions, max_iterations)?;
        for (system, (status, iteration_count)) in results.into_iter().enumerate() {
            reports[system].iterations += iteration_count;
            if status == INDEFINITE {
                let location = format!("iteration {} on right-hand side {system}", reports[system].iterations);
                return Err(Error::Indefinite(format!("{location} found a direction p with pᵀ A p ≤ 0")));
            }
            if status == OVERFLOWED {
                return Err(reports[system].to_error(system));
            }
        }
        norms = workspace.compute_residual()?;
    }
    Err(diagnose_non_finite(rhs, "right-hand side"))
}
