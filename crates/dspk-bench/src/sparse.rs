//! The input is one array: n, then the row pointers, columns and values of a full CSR matrix.

use std::{hint::black_box, path::Path};

use anyhow::{Context, Result, bail, ensure};
use dspk_bench::time_median_of;
use dspk_io::npy;
use dspk_ops::{
    Device, Real,
    sparse::{Analysis, Ic0Options, Ordering, Solver, SolverOptions, SymmetricMatrix, Triangle},
};
use dspk_tests::sparse::{compute_max_abs, compute_relative_residual, compute_residual, compute_row_errors};
use rayon::prelude::*;
use serde_json::{Value, json};

/// Uses 11 runs, because a request times many steps.
fn time_step<T>(run: impl FnMut() -> Result<T>) -> Result<Value> {
    time_median_of(11, run)
}

/// Runs each benchmark of the comma-separated `names`, and returns the replies by name.
pub fn run_benchmark(device: &Device, names: &str, path: &Path) -> Result<Value> {
    let input = npy::read_f64(path)?;
    let (&n, rest) = input.as_slice().and_then(<[f64]>::split_first).context("the input must be a non-empty vector")?;
    let (n, to_indices) = (n as usize, |list: &[f64]| list.iter().map(|&index| index as i32).collect::<Vec<_>>());
    let (row_offsets, rest) = rest.split_at(n + 1);
    let (columns, values) = rest.split_at(rest.len() / 2);
    let (row_offsets, columns) = (to_indices(row_offsets), to_indices(columns));
    let validate_matrix = || Ok(SymmetricMatrix::from_csr((n, n), &row_offsets, &columns, values, Triangle::Both)?);
    let matrix = validate_matrix()?;
    let run_named = |work| match work {
        "check" => time_step(validate_matrix),
        "plain" => time_sequential_peer(&matrix),
        "steps float64" => time_steps(device, &matrix),
        "steps float32" => time_steps(device, &matrix.cast::<f32>()?),
        "solve float64" => time_solver(device, &matrix, path),
        "solve float32" => time_solver(device, &matrix.cast::<f32>()?, path),
        _ => bail!("unknown work {work:?}"),
    };
    names.split(',').map(|work| Ok((work, run_named(work)?))).collect()
}

fn to_f64<F: Real>(values: Vec<F>) -> Vec<f64> {
    values.into_iter().map(Into::into).collect()
}

/// Times each step in natural order. Fails if the error of the factor or of the forward solve exceeds 100 ε.
fn time_steps<F: Real>(device: &Device, matrix: &SymmetricMatrix<F>) -> Result<Value> {
    let (n, options) = (matrix.get_row_count(), Ic0Options::default());
    let analyse_pattern = || Ok(Analysis::new(device, matrix, Ordering::Natural)?);
    let analysis: Analysis = analyse_pattern()?;
    let values = analysis.upload(&[matrix])?;
    let factor = values.factor(&options)?;
    let b = device.upload(&vec![F::one(); n], &[n])?;
    let (a, l) = (matrix.to_sprs().map(|&value| value.into()), factor.lower(0)?.map(|&value| value.into()));
    let compute_row_error = |row| compute_max_abs(compute_row_errors(&a, &l, row).iter().map(|error| error.1));
    let factor_error =
        compute_max_abs((0..n).into_par_iter().map(compute_row_error).collect::<Vec<_>>()) / F::epsilon().into();
    let row_residuals = compute_residual(&l, &to_f64(factor.forward(&b)?.to_vec()?), &vec![1.0; n]);
    let solve_error =
        compute_max_abs(row_residuals.iter().map(|(residual, size)| residual / size)) / F::epsilon().into();
    ensure!(
        compute_max_abs([factor_error, solve_error]) <= 100.0,
        "errors of {factor_error} ε and {solve_error} ε exceed 100 ε"
    );
    Ok(json!({
        "levels": analysis.get_level_count(),
        "analysis": time_step(analyse_pattern)?["ms"],
        "upload": time_step(|| Ok(analysis.upload(&[matrix])?))?["ms"],
        "factor": time_step(|| Ok(values.factor(&options)?))?["ms"],
        "forward": time_step(|| Ok(factor.forward(&b)?))?["ms"],
        "backward": time_step(|| Ok(factor.backward(&b)?))?["ms"],
        "multiply": time_step(|| Ok(values.multiply(&b)?.wait()?))?["ms"],
    }))
}

/// Times conjugate gradients with default options, and saves the row permutation as `order.npy` for the peer.
fn time_solver<F: Real>(device: &Device, matrix: &SymmetricMatrix<F>, path: &Path) -> Result<Value> {
    let n = matrix.get_row_count();
    let create_solver = || Ok(Solver::new(device, matrix, &SolverOptions::default())?);
    let solver: Solver<F> = create_solver()?;
    let natural: Vec<_> = (0..n as u32).collect();
    npy::write(&path.with_file_name("order.npy"), solver.matrix.analysis().permutation().unwrap_or(&natural), &[n])?;
    let b = device.upload(&vec![F::one(); n], &[n])?;
    let mut reply = time_step(|| Ok(solver.solve(&b)?.x.wait()?))?;
    let solution = solver.solve(&b)?;
    let a = matrix.to_sprs().map(|&value| value.into());
    reply["residual"] = compute_relative_residual(&a, &to_f64(solution.x.to_vec()?), &vec![1.0; n]).into();
    reply["iterations"] = solution.reports[0].iterations.into();
    reply["set-up"] = time_step(create_solver)?["ms"].take();
    Ok(reply)
}

/// Times the CPU peer: sequential loops over the lower triangle, with the diagonal last in each row.
fn time_sequential_peer(matrix: &SymmetricMatrix<f64>) -> Result<Value> {
    let (n, mut row_offsets, mut columns, mut a) = (matrix.get_row_count(), vec![0u32], Vec::new(), Vec::new());
    for row in matrix.to_sprs().outer_iterator() {
        for (column, &value) in row.iter().filter(|entry| entry.0 < row_offsets.len()) {
            columns.push(column as u32);
            a.push(value);
        }
        row_offsets.push(a.len() as u32);
    }
    let get_row_bounds = |row: usize| (row_offsets[row] as usize, row_offsets[row + 1] as usize - 1);
    let (mut l, b, mut x) = (a.clone(), vec![1.0; n], vec![0.0; n]);
    let factor = time_step(|| {
        for (first, diagonal) in (0..n).map(get_row_bounds) {
            let mut pivot = a[diagonal];
            for entry in first..diagonal {
                let ((mut other_entry, other_diagonal), mut row_entry, mut sum) =
                    (get_row_bounds(columns[entry] as usize), first, a[entry]);
                while row_entry < entry && other_entry < other_diagonal {
                    match columns[row_entry].cmp(&columns[other_entry]) {
                        std::cmp::Ordering::Less => row_entry += 1,
                        std::cmp::Ordering::Greater => other_entry += 1,
                        std::cmp::Ordering::Equal => {
                            sum -= l[row_entry] * l[other_entry];
                            (row_entry, other_entry) = (row_entry + 1, other_entry + 1);
                        }
                    }
                }
                l[entry] = sum / l[other_diagonal];
                pivot -= l[entry] * l[entry];
            }
            l[diagonal] = pivot.sqrt();
        }
        Ok(black_box(&l).len())
    })?;
    let forward = time_step(|| {
        for (row, (first, diagonal)) in (0..n).map(get_row_bounds).enumerate() {
            let terms = l[first..diagonal].iter().zip(&columns[first..diagonal]);
            x[row] = terms.fold(b[row], |sum, (l_ij, &j)| sum - l_ij * x[j as usize]) / l[diagonal];
        }
        Ok(black_box(&x).len())
    })?;
    let backward = time_step(|| {
        x.copy_from_slice(&b);
        for (row, (first, diagonal)) in (0..n).map(get_row_bounds).enumerate().rev() {
            let x_i = x[row] / l[diagonal];
            x[row] = x_i;
            l[first..diagonal].iter().zip(&columns[first..diagonal]).for_each(|(l_ij, &j)| x[j as usize] -= l_ij * x_i);
        }
        Ok(black_box(&x).len())
    })?;
    Ok(json!({ "factor": factor["ms"], "forward": forward["ms"], "backward": backward["ms"] }))
}
