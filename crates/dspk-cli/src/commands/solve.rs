use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use dspk_io::npy::{
    WritableElement, {self},
};
use dspk_ops::{
    Buffer, Device, Real,
    sparse::{CgOptions, Outcome, Solver, SolverOptions, SymmetricMatrix},
};
use ndarray::{ArrayD, ArrayViewD};

use super::{
    common::{OpenDevice, OverwriteArguments},
    ic0::{MatrixArguments, print_factor_summary},
};
use crate::process::{print_diagnostic, print_line};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    matrix: MatrixArguments,
    /// Shape (n), or (n, k) for k right-hand sides [default: all ones]
    #[arg(long, value_name = "B.npy")]
    rhs: Option<PathBuf>,
    /// Output file for the solution, in the shape of the right-hand side
    #[arg(short, long, value_name = "X.npy")]
    output: PathBuf,
    /// Target for ‖b − A x‖ / ‖b‖ [default: 1e-8, or 1e-5 on a device without float64]
    #[arg(long)]
    tolerance: Option<f64>,
    /// A system that needs more iterations is an error
    #[arg(long, default_value_t = CgOptions::default().max_iterations)]
    max_iterations: usize,
    #[command(flatten)]
    overwrite: OverwriteArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let matrix = arguments.matrix.read_matrix()?;
    let n = matrix.get_row_count();
    let rhs = arguments.rhs.as_deref().map_or_else(|| Ok(ArrayD::ones(&[n][..])), npy::read_f64)?;
    ensure!(
        matches!(*rhs.shape(), [row_count] | [row_count, _] if row_count == n),
        "--rhs has shape {:?}, and the matrix needs ({n}) or ({n}, k)",
        rhs.shape()
    );
    let inputs: Vec<_> = arguments.rhs.iter().chain([&arguments.matrix.input]).map(PathBuf::as_path).collect();
    let (outputs, staging_path) = arguments.overwrite.stage_file(&arguments.output, &inputs)?;
    let device = open_device()?;
    let write = if device.capabilities().has_float64 { write_solution::<f64> } else { write_solution::<f32> };
    write(&device, &matrix, &rhs, arguments, &staging_path)?;
    Ok(outputs.finish()?)
}

fn write_solution<F: Real + WritableElement>(
    device: &Device, matrix: &SymmetricMatrix<f64>, rhs: &ArrayD<f64>, arguments: &Arguments, output: &Path,
) -> Result<()> {
    let (matrix_arguments, defaults) = (&arguments.matrix, SolverOptions::default());
    let options = SolverOptions {
        ordering: matrix_arguments.get_ordering_or(defaults.ordering),
        factor: matrix_arguments.get_options_or(defaults.factor.breakdown),
        iteration: CgOptions { tolerance: arguments.tolerance, max_iterations: arguments.max_iterations },
    };
    let solver =
        matrix_arguments.add_context(matrix.cast::<F>().and_then(|matrix| Solver::new(device, &matrix, &options)))?;
    print_factor_summary(&solver.factor)?;
    let columns = rhs.t();
    let vectors = Buffer::from_vec(device, columns.iter().copied().map(F::from_f64).collect(), columns.shape())?;
    let solution = matrix_arguments.add_context(solver.solve(&vectors))?;
    for (index, report) in solution.reports.iter().enumerate() {
        let column = if rhs.ndim() == 2 { format!("column {index}: ") } else { String::new() };
        let outcome = if report.outcome == Outcome::Converged { "converged" } else { "stalled" };
        print_line(format!(
            "{column}{outcome}, iterations {}, true residual {:.2e}, backward error {:.2e}",
            report.iterations, report.residual, report.backward_error
        ))?;
    }
    if solution.reports.iter().any(|report| report.outcome == Outcome::Stalled) {
        let tolerance = options.iteration.get_tolerance::<F>();
        print_diagnostic(format_args!(
            "dspk: warning: the residual stalled at the rounding floor, above the tolerance of {tolerance:e}"
        ));
    }
    let x = solution.x.into_host()?;
    let rows: Vec<F> = ArrayViewD::from_shape(columns.shape(), &x)?.t().iter().copied().collect();
    Ok(npy::write(output, &rows, rhs.shape())?)
}
