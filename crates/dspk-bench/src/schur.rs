use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dspk_bench::time_median;
use dspk_io::npy::{self, Floats};
use dspk_ops::{
    Buffer, Device, Real,
    schur::{SchurOptions, eigenvalues, schur},
};
use dspk_tests::{
    error_metrics::to_matrix,
    schur::{SchurErrors, extract_eigenvalues},
};
use faer::{
    Mat, MatRef, Par,
    diag::Diag,
    dyn_stack::{MemBuffer, MemStack},
    linalg::evd::{ComputeEigenvectors, evd_real, evd_scratch},
    traits::RealField,
};
use ndarray::ArrayD;
use rayon::prelude::*;
use serde_json::Value;

pub fn run_benchmark(device: &Device, work: &str, path: &Path) -> Result<Value> {
    match npy::read_floats(path)? {
        Floats::F32(input) => run_typed_benchmark(device, work, &input),
        Floats::F64(input) => run_typed_benchmark(device, work, &input),
    }
}

fn run_typed_benchmark<F: Real + RealField>(device: &Device, work: &str, input: &ArrayD<F>) -> Result<Value> {
    let entries = input.as_slice().context("the input must be in C order")?;
    let (buffer, n) = (device.upload(entries, input.shape())?, input.shape()[1]);
    let options = SchurOptions::default();
    match work {
        "form" => time_schur_form(&buffer, entries, n),
        "values" => time_median(|| Ok(eigenvalues(&buffer)?)),
        "vectors" => time_median(|| Ok(schur(&buffer, &options)?.eigenvectors()?.wait()?)),
        "sorted" => time_median(|| Ok(schur(&buffer, &options)?.reorder(|value| value.re < 0.0)?)),
        "faer values" => time_median(|| compute_faer_eigen(entries, n, ComputeEigenvectors::No)),
        "faer vectors" => time_median(|| compute_faer_eigen(entries, n, ComputeEigenvectors::Yes)),
        _ => bail!("unknown work {work:?}"),
    }
}

/// Fails unless the results for the first and last matrix meet the accuracy bounds.
fn time_schur_form<F: Real>(buffer: &Buffer<F>, entries: &[F], n: usize) -> Result<Value> {
    let decompose = || Ok(schur(buffer, &SchurOptions::default())?);
    let mut reply = time_median(decompose)?;
    let result = decompose()?;
    reply["tier"] = format!("{:?}", result.tier()).into();
    let (t, z) = (result.t.into_host()?, result.z.into_host()?);
    for index in BTreeSet::from([0, buffer.shape()[0] - 1]) {
        let [a, t, z] = [entries, &t, &z].map(|batch| to_matrix(&batch[index * n * n..][..n * n], n));
        let errors = SchurErrors::from_factors::<F>(&a, &t, &z);
        ensure!(errors.are_acceptable(), "matrix {index} is inaccurate: {errors:?}");
        extract_eigenvalues(&t).map_err(|error| anyhow!("matrix {index}: {error}"))?;
        reply["residual"] = errors.residual.into();
        reply["orthogonality"] = errors.orthogonality.into();
    }
    Ok(reply)
}

/// Decomposes one matrix per task. faer has no public Schur form, so the nearest call also computes eigenvectors.
fn compute_faer_eigen<F: Real + RealField>(
    entries: &[F], n: usize, compute_vectors: ComputeEigenvectors,
) -> Result<()> {
    let scratch_layout = evd_scratch::<F>(n, ComputeEigenvectors::No, compute_vectors, Par::Seq, Default::default());
    let allocate_workspace =
        || (MemBuffer::new(scratch_layout), [(); 2].map(|()| Diag::<F>::zeros(n)), Mat::<F>::zeros(n, n));
    entries.par_chunks(n * n).try_for_each_init(allocate_workspace, |(memory, [real, imaginary], vectors), entries| {
        let (a, stack) = (MatRef::from_column_major_slice(entries, n, n), MemStack::new(memory));
        let right = (compute_vectors == ComputeEigenvectors::Yes).then(|| vectors.as_mut());
        evd_real(a, real.as_mut(), imaginary.as_mut(), None, right, Par::Seq, stack, Default::default())
            .map_err(|error| anyhow!("faer failed: {error:?}"))
    })
}
