use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use dspk_io::{mtx, npy};
use dspk_ops::{
    Device, Error, Real,
    sparse::{Breakdown, Factor, Ic0Options, Ordering, SymmetricMatrix, Triangle, ic0},
};

use super::common::{OpenDevice, OverwriteArguments};
use crate::process::print_line;

#[derive(Clone, Copy, ValueEnum)]
enum StoredTriangle {
    Lower,
    Upper,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OrderingName {
    Natural,
    /// Grouped by a colouring: faster on a GPU, and a somewhat weaker preconditioner
    #[value(alias = "multicolor")]
    Multicolour,
}

#[derive(Clone, Copy, ValueEnum)]
enum BreakdownName {
    /// Fail, and report the row
    Fail,
    /// Restart on A + α diag(A), with growing α
    Shift,
    /// Replace the pivot by the diagonal entry
    Replace,
}

/// The arguments that `ic0` and `solve` share.
#[derive(Args)]
pub(super) struct MatrixArguments {
    /// A symmetric positive definite matrix in Matrix Market format
    #[arg(value_name = "A.mtx")]
    pub input: PathBuf,
    /// Read only this triangle of a general file. Otherwise an asymmetric matrix is an error
    #[arg(long, ignore_case = true)]
    triangle: Option<StoredTriangle>,
    /// The order of elimination [default: natural for ic0, the faster for solve]
    #[arg(long, ignore_case = true)]
    ordering: Option<OrderingName>,
    /// Add this to the diagonal before factoring
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    shift: f64,
    /// Drop an entry of L that is below this times √a_ii
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    drop_tolerance: f64,
    /// How to handle a pivot that is not positive [default: fail for ic0, shift for solve]
    #[arg(long, ignore_case = true)]
    breakdown: Option<BreakdownName>,
}

impl MatrixArguments {
    pub fn read_matrix(&self) -> Result<SymmetricMatrix<f64>> {
        let triangle = self.triangle.map_or(Triangle::Both, |triangle| match triangle {
            StoredTriangle::Lower => Triangle::Lower,
            StoredTriangle::Upper => Triangle::Upper,
        });
        self.add_context(SymmetricMatrix::from_sprs_triplets(&mtx::read(&self.input)?, triangle))
    }

    pub fn get_ordering_or(&self, default: Ordering) -> Ordering {
        self.ordering.map_or(default, |ordering| match ordering {
            OrderingName::Natural => Ordering::Natural,
            OrderingName::Multicolour => Ordering::Multicolour,
        })
    }

    pub fn get_options_or(&self, default: Breakdown) -> Ic0Options {
        let breakdown = self.breakdown.map_or(default, |breakdown| match breakdown {
            BreakdownName::Fail => Breakdown::Fail,
            BreakdownName::Shift => Breakdown::Shift,
            BreakdownName::Replace => Breakdown::Replace,
        });
        Ic0Options { shift: self.shift, drop_tolerance: self.drop_tolerance, breakdown }
    }

    /// Adds the path to an error, and advice to a breakdown.
    pub fn add_context<T>(&self, result: dspk_ops::Result<T>) -> Result<T> {
        let result = result.map_err(|error| match error {
            Error::Breakdown { .. } => anyhow::anyhow!("{error}. Try --breakdown shift"),
            other => other.into(),
        });
        result.with_context(|| self.input.display().to_string())
    }
}

/// Prints the size of `factor`, and any shift or replacement of its pivots.
pub(super) fn print_factor_summary<F: Real>(factor: &Factor<F>) -> Result<()> {
    let (analysis, report) = (factor.analysis(), factor.reports()[0]);
    let (row_count, entry_count, level_count) =
        (analysis.get_row_count(), analysis.get_entry_count(), analysis.get_level_count());
    let ordering = if analysis.get_ordering() == Ordering::Natural { "natural" } else { "multicolour" };
    print_line(format!(
        "{row_count} rows, {entry_count} entries, {level_count} levels in {ordering} order, float{} on {}",
        8 * size_of::<F>(),
        analysis.device()
    ))?;
    let cause = report.breakdown_row.map(|row| format!(", after a breakdown at row {row} (counted from 0)"));
    let (shift, replaced_count) = (report.relative_shift, report.replaced_pivots);
    print_line(format!("shift {shift} × diag(A), pivots replaced {replaced_count}{}", cause.unwrap_or_default()))
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    matrix: MatrixArguments,
    /// Output file for the lower-triangular factor
    #[arg(short, long, value_name = "L.mtx")]
    output: PathBuf,
    /// Output file for the order p of the rows, for which A[p][:, p] ≈ L Lᵀ. Multicolour ordering needs it
    #[arg(long, value_name = "P.npy")]
    permutation: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    ensure!(
        arguments.permutation.is_some() || arguments.matrix.ordering != Some(OrderingName::Multicolour),
        "a multicolour factor is of the permuted matrix: give --permutation P.npy to save the order of its rows"
    );
    ensure!(arguments.permutation.as_ref() != Some(&arguments.output), "--permutation and --output are the same file");
    let matrix = arguments.matrix.read_matrix()?;
    let stage_file = |path: &PathBuf| arguments.overwrite.stage_file(path, &[&arguments.matrix.input]);
    let (outputs, staging_path) = stage_file(&arguments.output)?;
    let permutation = arguments.permutation.as_ref().map(stage_file).transpose()?;
    let device = open_device()?;
    let write = if device.capabilities().has_float64 { write_factor::<f64> } else { write_factor::<f32> };
    let order = write(&device, &matrix, &arguments.matrix, &staging_path)?;
    if let Some((outputs, staging_path)) = permutation {
        npy::write(&staging_path, &order, &[order.len()])?;
        outputs.finish()?;
    }
    Ok(outputs.finish()?)
}

/// Returns the order of the factor's rows.
fn write_factor<F: Real>(
    device: &Device, matrix: &SymmetricMatrix<f64>, arguments: &MatrixArguments, output: &Path,
) -> Result<Vec<u32>> {
    let (ordering, options) = (arguments.get_ordering_or(Ordering::Natural), arguments.get_options_or(Breakdown::Fail));
    let factor =
        arguments.add_context(matrix.cast::<F>().and_then(|matrix| ic0(device, &matrix, ordering, &options)))?;
    print_factor_summary(&factor)?;
    mtx::write(output, factor.lower(0)?.map(|&value| value.into()).view())?;
    Ok(factor.analysis().permutation().map_or_else(|| (0..matrix.get_row_count() as u32).collect(), <[u32]>::to_vec))
}
