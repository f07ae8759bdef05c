use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use dspk_io::npy::{
    Floats, WritableElement, {self},
};
use dspk_ops::{
    Buffer, EigenOptions, Real,
    eigen::{Compute, Order, Triangle},
    symmetric_eigen_batched,
};

use super::common::{OpenDevice, OverwriteArguments, read_matrices, upload_array};

#[derive(Clone, Copy, ValueEnum)]
enum OrderName {
    Descending,
    Ascending,
    /// Descending by absolute value
    Magnitude,
}

#[derive(Clone, Copy, ValueEnum)]
enum TriangleName {
    Lower,
    Upper,
}

#[derive(Args)]
pub struct Arguments {
    /// Shape (n, n) or (batch, n, n). Float32 is solved in float32, and anything else in float64
    #[arg(value_name = "A.npy")]
    input: PathBuf,
    /// Output file for the arrays `values` and `vectors`, with the eigenvectors in columns
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Sort order of the eigenvalues
    #[arg(long, ignore_case = true, default_value = "descending")]
    order: OrderName,
    /// Omit the eigenvectors
    #[arg(long)]
    values_only: bool,
    /// Read only this triangle. Otherwise an asymmetric matrix is an error
    #[arg(long, ignore_case = true)]
    triangle: Option<TriangleName>,
    /// The relative size of an off-diagonal entry that counts as zero; at least √n ε
    #[arg(long, default_value_t = EigenOptions::default().tolerance)]
    tolerance: f64,
    /// A matrix that needs more sweeps is an error
    #[arg(long, default_value_t = EigenOptions::default().max_sweeps)]
    max_sweeps: u32,
    #[command(flatten)]
    overwrite: OverwriteArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    let matrices = read_matrices(&arguments.input, dspk_ops::eigen::MAX_MATRIX_ORDER)?;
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

fn write_decomposition<F: Real + WritableElement>(
    matrices: &Buffer<F>, arguments: &Arguments, output: &Path,
) -> Result<()> {
    let options = EigenOptions {
        order: match arguments.order {
            OrderName::Descending => Order::Descending,
            OrderName::Ascending => Order::Ascending,
            OrderName::Magnitude => Order::DescendingMagnitude,
        },
        compute: if arguments.values_only { Compute::ValuesOnly } else { Compute::ValuesAndVectors },
        triangle: match arguments.triangle {
            None => Triangle::Both,
            Some(TriangleName::Lower) => Triangle::Lower,
            Some(TriangleName::Upper) => Triangle::Upper,
        },
        tolerance: arguments.tolerance,
        max_sweeps: arguments.max_sweeps,
    };
    let eigen = symmetric_eigen_batched(matrices, &options).with_context(|| arguments.input.display().to_string())?;
    let values = eigen.values.clone().into_host()?;
    let vectors = eigen.vectors.map(Buffer::into_host).transpose()?;
    let mut arrays = vec![("values", &values[..], eigen.values.shape())];
    arrays.extend(vectors.as_ref().map(|vectors| ("vectors", &vectors[..], matrices.shape())));
    Ok(npy::write_archive(output, &arrays)?)
}
