//! The timing loop of the benchmark binaries. `timing.py` uses the same statistics for the peers.

use std::{hint::black_box, time::Instant};

use anyhow::Result;
use serde_json::{Value, json};

/// Returns the time of each run in ms. Stops after `max_run_count` runs, or once they total `budget_ms`.
fn time_runs<T>(max_run_count: usize, budget_ms: f64, mut run: impl FnMut() -> Result<T>) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    while times.len() < max_run_count && times.iter().sum::<f64>() < budget_ms {
        let start = Instant::now();
        black_box(run()?);
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(times)
}

/// Returns `first_ms`, the time of one warm-up run, and `ms`, the median of up to `max_run_count` more within 500 ms.
pub fn time_median_of<T>(max_run_count: usize, mut run: impl FnMut() -> Result<T>) -> Result<Value> {
    let first_ms = time_runs(1, f64::INFINITY, &mut run)?[0];
    let mut times = time_runs(max_run_count, 500.0, run)?;
    times.sort_by(f64::total_cmp);
    Ok(json!({ "ms": times[times.len() / 2], "first_ms": first_ms }))
}

/// The default `max_run_count`.
pub const MAX_RUN_COUNT: usize = 31;

/// [`time_median_of`] with [`MAX_RUN_COUNT`] runs.
pub fn time_median<T>(run: impl FnMut() -> Result<T>) -> Result<Value> {
    time_median_of(MAX_RUN_COUNT, run)
}

/// Returns `ms`, the minimum of up to five runs within 50 ms, with no warm-up.
pub fn time_minimum<T>(run: impl FnMut() -> Result<T>) -> Result<Value> {
    Ok(json!({ "ms": time_runs(5, 50.0, run)?.into_iter().reduce(f64::min) }))
}
