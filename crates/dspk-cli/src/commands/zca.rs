use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use dspk_io::npy::{
    Floats, WritableElement, {self},
};
use dspk_ops::{
    Buffer, Real, WhiteningOptions,
    covariance::{covariance, ledoit_wolf, oracle_shrinkage},
    dense::{Method, Uncertainty},
    whitening_matrices,
};

use super::common::{OpenDevice, OverwriteArguments, read_matrices, upload_array};
use crate::process::print_note;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum MethodName {
    Zca,
    Pca,
    Cholesky,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shrinkage {
    /// Needs --from-samples
    LedoitWolf,
    /// Needs --samples or --from-samples
    Oas,
}

#[derive(Args)]
pub struct Arguments {
    /// Shape (n, n) or (batch, n, n). Float32 is solved in float32, and anything else in float64
    #[arg(value_name = "COV.npy")]
    input: PathBuf,
    /// Output file for W, such that y = W x is white
    #[arg(short, long, value_name = "W.npy")]
    output: PathBuf,
    /// Type of whitening matrix
    #[arg(long, ignore_case = true, default_value = "zca")]
    method: MethodName,
    /// Number of principal components, with --method pca
    #[arg(long)]
    rank: Option<usize>,
    /// Added to each eigenvalue
    #[arg(long, default_value_t = 0.0)]
    epsilon: f64,
    /// Relative error of the entries, which determines the rank [default: 16 ε of the file's type]
    #[arg(long, value_name = "ERROR")]
    relative_error: Option<f64>,
    /// Shrink each covariance toward a multiple of the identity first
    #[arg(long, ignore_case = true)]
    shrinkage: Option<Shrinkage>,
    /// Number of samples from which each covariance was estimated
    #[arg(long, value_name = "N", requires = "shrinkage")]
    samples: Option<u32>,
    /// The input is (samples, channels) or (batch, samples, channels), not covariances
    #[arg(long, conflicts_with = "samples")]
    from_samples: bool,
    #[command(flatten)]
    overwrite: OverwriteArguments,
}

pub fn run(arguments: &Arguments, open_device: OpenDevice) -> Result<()> {
    ensure!(arguments.rank.is_none() || arguments.method == MethodName::Pca, "--rank requires --method pca");
    let input = read_matrices(&arguments.input, dspk_ops::eigen::MAX_MATRIX_ORDER)?;
    let (outputs, staging_path) = arguments.overwrite.stage_file(&arguments.output, &[&arguments.input])?;
    let device = open_device()?;
    match input {
        Floats::F32(input) => write_whitening(&upload_array(&device, input)?, arguments, &staging_path),
        Floats::F64(input) => write_whitening(&upload_array(&device, input)?, arguments, &staging_path),
    }
    .with_context(|| arguments.input.display().to_string())?;
    Ok(outputs.finish()?)
}

fn compute_covariances<F: Real>(input: &Buffer<F>, arguments: &Arguments) -> Result<Buffer<F>> {
    Ok(match (arguments.shrinkage, arguments.from_samples, arguments.samples) {
        (None, false, _) => input.clone(),
        (None, true, _) => covariance(input)?,
        (Some(Shrinkage::LedoitWolf), true, _) => ledoit_wolf(input)?.covariances,
        (Some(Shrinkage::LedoitWolf), false, _) => {
            bail!("Ledoit–Wolf shrinkage needs the samples themselves: use --from-samples")
        }
        (Some(Shrinkage::Oas), true, _) => {
            oracle_shrinkage(&covariance(input)?, input.shape()[input.shape().len() - 2] as u32)?.covariances
        }
        (Some(Shrinkage::Oas), false, Some(samples)) => oracle_shrinkage(input, samples)?.covariances,
        (Some(Shrinkage::Oas), false, None) => {
            bail!("OAS shrinkage needs --samples or --from-samples")
        }
    })
}

fn write_whitening<F: Real + WritableElement>(input: &Buffer<F>, arguments: &Arguments, output: &Path) -> Result<()> {
    let options = WhiteningOptions {
        method: match arguments.method {
            MethodName::Zca => Method::Zca,
            MethodName::Pca => Method::Pca { rank: arguments.rank },
            MethodName::Cholesky => Method::Cholesky,
        },
        epsilon: arguments.epsilon,
        uncertainty: Uncertainty { relative_error: arguments.relative_error, noise_floor: 0.0 },
        ..WhiteningOptions::default()
    };
    let whitening = whitening_matrices(&compute_covariances(input, arguments)?, &options)?;
    let (shape, ranks) = (whitening.matrices.shape(), whitening.ranks());
    let full_rank = shape[shape.len() - 2];
    if let Some(first_index) = ranks.iter().position(|&rank| rank < full_rank) {
        let count = ranks.iter().filter(|&&rank| rank < full_rank).count();
        let suffix = if count > 1 { format!(" ({count} matrices are rank-deficient in total)") } else { String::new() };
        print_note(format_args!(
            "matrix {first_index} has rank {} of {full_rank}{suffix}; directions without signal give zero",
            ranks[first_index]
        ));
    }
    Ok(npy::write(output, &whitening.matrices.clone().into_host()?, shape)?)
}
