use anyhow::{Context, Result, bail, ensure};
use dspk_bench::{MAX_RUN_COUNT, time_median, time_median_of};
use dspk_ops::{
    Buffer, Device, EigenOptions, Real, WhiteningOptions, covariance::covariance, dense::LocalZca,
    symmetric_eigen_batched, whitening_matrices,
};
use dspk_tests::{
    error_metrics::{EigenErrors, compute_identity_error, to_matrix},
    signals::find_nearest_channels,
};
use faer::{
    Mat, MatRef, Par,
    diag::Diag,
    dyn_stack::{MemBuffer, MemStack},
    linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch},
    traits::RealField,
};
use ndarray::ArrayD;
use rayon::prelude::*;
use serde_json::Value;

pub fn run_benchmark<F: Real + RealField>(device: &Device, work: &str, input: &ArrayD<F>) -> Result<Value> {
    let (entries, n) = (input.as_slice().context("the input must be in C order")?, input.shape()[input.ndim() - 1]);
    if work == "faer" {
        return time_median(|| compute_faer_eigen(entries, n));
    }
    let buffer = device.upload(entries, input.shape())?;
    let options = WhiteningOptions::default();
    match work {
        "eigen" => time_eigen(&buffer, entries, n, MAX_RUN_COUNT),
        "eigen briefly" => time_eigen(&buffer, entries, n, 5),
        "covariance" => time_median(|| Ok(covariance(&buffer)?)),
        "local fit" => {
            let positions = dspk_ops::Simulation::new(n, 0, 0).positions;
            let mut plan = LocalZca::new(device, &find_nearest_channels(&positions, 32), &options)?;
            time_median(|| Ok(plan.fit(&buffer)?))
        }
        "global fit" => {
            let mut reply = time_median(|| Ok(whitening_matrices(&buffer, &options)?.matrices.wait()?))?;
            let result = whitening_matrices(&buffer, &options)?;
            let (w, c) = (to_matrix(&result.matrices.to_vec()?[..n * n], n), to_matrix(&entries[..n * n], n));
            reply["residual"] = compute_identity_error(&(&w * c * w.transpose())).into();
            reply["route"] = format!("{:?}", result.get_algorithm()).into();
            Ok(reply)
        }
        _ => bail!("unknown work {work:?}"),
    }
}

/// Fails unless the results for the first and last matrix meet the accuracy bounds.
fn time_eigen<F: Real>(buffer: &Buffer<F>, entries: &[F], n: usize, max_run_count: usize) -> Result<Value> {
    let options = EigenOptions::default();
    let mut reply = time_median_of(max_run_count, || Ok(symmetric_eigen_batched(buffer, &options)?))?;
    let eigen = symmetric_eigen_batched(buffer, &options)?;
    let sweeps = eigen.sweeps();
    let (values, vectors) =
        (eigen.values.to_vec()?, eigen.vectors.clone().context("the result has no eigenvectors")?.into_host()?);
    for index in std::collections::BTreeSet::from([0, sweeps.len() - 1]) {
        let block = index * n * n..(index + 1) * n * n;
        let errors = EigenErrors::from_eigenpairs(
            &to_matrix(&entries[block.clone()], n),
            &values[index * n..],
            &to_matrix(&vectors[block], n),
        );
        ensure!(errors.are_acceptable(), "matrix {index} is inaccurate: {errors:?}");
        reply["residual"] = errors.residual.into();
        reply["orthogonality"] = errors.orthogonality.into();
    }
    reply["sweeps"] = sweeps.iter().max().copied().into();
    reply["tier"] = format!("{:?}", eigen.tier()).into();
    Ok(reply)
}

/// Decomposes one matrix per task. Each task reuses its workspace.
fn compute_faer_eigen<F: Real + RealField>(entries: &[F], n: usize) -> Result<()> {
    let scratch_layout = self_adjoint_evd_scratch::<F>(n, ComputeEigenvectors::Yes, Par::Seq, Default::default());
    let allocate_workspace = || (MemBuffer::new(scratch_layout), Diag::<F>::zeros(n), Mat::<F>::zeros(n, n));
    entries.par_chunks(n * n).try_for_each_init(allocate_workspace, |(memory, values, vectors), entries| {
        let a = MatRef::from_column_major_slice(entries, n, n);
        self_adjoint_evd(
            a,
            values.as_mut(),
            Some(vectors.as_mut()),
            Par::Seq,
            MemStack::new(memory),
            Default::default(),
        )
        .map_err(|error| anyhow::anyhow!("faer failed: {error:?}"))
    })
}
