use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use dspk_io::{
    mtx,
    npy::{
        Floats, WritableElement, {self},
    },
};
use dspk_ops::{
    Buffer, Real,
    schur::{Complex64, MAX_MATRIX_ORDER, Region, SchurOptions, eigenpairs, eigenvalues_each, schur},
};
use ndarray::Array2;

use super::common::{OpenDevice, OverwriteArguments, read_matrices, upload_array};

#[derive(Clone, Copy, ValueEnum)]
enum RegionName {
    /// Inside the unit circle, or on it
    Iuc,
    /// Outside the unit circle
    Ouc,
    /// The left half-plane
    Lhp,
    /// The right half-plane, or the imaginary axis
    Rhp,
}

impl From<RegionName> for Region {
    fn from(name: RegionName) -> Self {
        match name {
            RegionName::Iuc => Self::InsideUnitCircle,
            RegionName::Ouc => Self::OutsideUnitCircle,
            RegionName::Lhp => Self::LeftHalfPlane,
            RegionName::Rhp => Self::RightHalfPlane,
        }
    }
}

#[derive(Args)]
pub struct Arguments {
    /// Shape (n, n) or (batch, n, n), or a Matrix Market file. Float32 is solved in float32, and anything else in float64
    #[arg(value_name = "A.npy|A.mtx")]
    input: PathBuf,
    /// Output file for the arrays `t`, `z` and the complex `eigenvalues`
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Put the eigenvalues in this region first. The array `selected` counts them
    #[arg(long, ignore_case = true, value_name = "REGION")]
    sort: Option<RegionName>,
    /// Add the complex array `eigenvectors`, with the right eigenvectors in columns. They and `eigenvalues` are then
    /// computed after balancing
    #[arg(long)]
    eigenvectors: bool,
    /// Balance each matrix, and write only its eigenvalues
    #[arg(long, conflicts_with_all = ["sort", "eigenvectors"])]
    values_only: bool,
    /// A matrix that needs more QR sweeps for each of its rows is an error
    #[arg(long, value_name = "SWEEPS", default_value_t = SchurOptions::default().max_sweeps_per_row)]
    max_sweeps_per_row: u32,
    #[command(flatten)]
    overwrite: OverwriteArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let matrices = read_input(&arguments.input)?;
    let (outputs, staging_path) = arguments.overwrite.stage_file(&arguments.output, &[&arguments.input])?;
    match matrices {
        Floats::F32(matrices) => {
            write_decomposition(&upload_array(&open_device()?, matrices)?, arguments, &staging_path)?
        }
        Floats::F64(matrices) => {
            write_decomposition(&upload_array(&open_device()?, matrices)?, arguments, &staging_path)?
        }
    }
    Ok(outputs.finish()?)
}

fn read_input(path: &Path) -> Result<Floats> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mtx")) {
        return read_matrices(path, dspk_ops::schur::MAX_MATRIX_ORDER);
    }
    let triplets = mtx::read(path)?;
    let (row_count, column_count) = triplets.shape();
    ensure!(
        row_count == column_count && row_count <= MAX_MATRIX_ORDER,
        "{}: expected a square matrix of up to {MAX_MATRIX_ORDER} rows, got {row_count} × {column_count}",
        path.display()
    );
    let mut dense = Array2::zeros((row_count, column_count));
    triplets.triplet_iter().for_each(|(&value, index)| dense[index] += value);
    Ok(Floats::F64(dense.into_dyn()))
}

fn write_decomposition<F: Real + WritableElement>(
    matrices: &Buffer<F>, arguments: &Arguments, output: &Path,
) -> Result<()> {
    let options = SchurOptions { max_sweeps_per_row: arguments.max_sweeps_per_row };
    let format_path = || arguments.input.display().to_string();
    let shape = matrices.shape();
    let mut archive = npy::Archive::create(output)?;
    if arguments.values_only {
        let eigenvalues = eigenvalues_each(matrices, &options).with_context(format_path)?;
        eigenvalues.check().with_context(format_path)?;
        archive.add_complex("eigenvalues", &eigenvalues.values.into_host()?, &shape[..shape.len() - 1])?;
        return Ok(archive.finish()?);
    }
    let mut form = schur(matrices, &options).with_context(format_path)?;
    let sorted = arguments.sort.map(|name| form.reorder(|value| Region::from(name).contains(value)));
    let counts = sorted.transpose().with_context(format_path)?;
    let counts: Option<Vec<_>> = counts.map(|counts| counts.into_iter().map(|count| count as i64).collect());
    let mut values = form.eigenvalues.to_vec()?;
    let mut vectors = None;
    if arguments.eigenvectors {
        let pairs = eigenpairs(matrices, &options).with_context(format_path)?;
        let (balanced_values, mut columns) = (pairs.eigenvalues.values.to_vec()?, pairs.eigenvectors.to_vec()?);
        let n = shape[shape.len() - 1].max(1);
        let spectra = values.chunks_mut(2 * n).zip(balanced_values.chunks(2 * n));
        for ((spectrum, balanced), matrix) in spectra.zip(columns.chunks_mut(2 * n * n)) {
            let order = match_eigenvalues(balanced, spectrum);
            spectrum.copy_from_slice(&permute_complex(balanced, &order));
            matrix.chunks_mut(2 * n).for_each(|row| row.copy_from_slice(&permute_complex(row, &order)));
        }
        vectors = Some(columns);
    }

    archive.add("t", &form.t.into_host()?, shape)?;
    archive.add("z", &form.z.into_host()?, shape)?;
    archive.add_complex("eigenvalues", &values, &shape[..shape.len() - 1])?;
    if let Some(vectors) = vectors {
        archive.add_complex("eigenvectors", &vectors, shape)?;
    }
    if let Some(counts) = counts {
        archive.add("selected", &counts, &shape[..shape.len() - 2])?;
    }
    Ok(archive.finish()?)
}

/// The order of `values` that follows `targets` most closely and keeps conjugate pairs adjacent. Both contain
/// (real, imaginary) pairs.
fn match_eigenvalues<F: Real>(values: &[F], targets: &[F]) -> Vec<usize> {
    let get_value = |parts: &[F], index: usize| Complex64::new(parts[2 * index].into(), parts[2 * index + 1].into());
    let mut unused: Vec<_> = (0..values.len() / 2).filter(|&index| get_value(values, index).im >= 0.0).collect();
    let mut order = Vec::new();
    while !unused.is_empty() {
        let target = get_value(targets, order.len());
        // The bits of non-negative floats order as the floats do.
        let get_distance = |&slot: &usize| (get_value(values, unused[slot]) - target).l1_norm().to_bits();
        let index = unused.remove((0..unused.len()).min_by_key(get_distance).unwrap_or(0));
        order.extend(index..=index + usize::from(get_value(values, index).im > 0.0));
    }
    order
}

fn permute_complex<F: Real>(parts: &[F], order: &[usize]) -> Vec<F> {
    order.iter().flat_map(|&index| [parts[2 * index], parts[2 * index + 1]]).collect()
}
