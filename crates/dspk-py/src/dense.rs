//! Batches of dense matrices. Python splits a batch into chunks, and `offset` is the index of a chunk's first matrix.

use dspk_ops::{
    EigenOptions, Error, Result, WhiteningOptions,
    dense::{self, LocalZca, Matrices, MatrixFunction, Method, NullSpace, Uncertainty},
    eigen::{Compute, Order, Triangle},
    signal::Sample,
    symmetric_eigen_batched,
};
use pyo3::prelude::*;

use crate::{
    array::{DeviceArray, dispatch_real},
    error::parse_choice,
};

/// Converts the index of a failed matrix from the chunk to the batch.
pub fn offset_matrix_index<T>(offset: usize, result: Result<T>) -> Result<T> {
    match result {
        Err(Error::Matrix { index, status, failed }) => Err(Error::Matrix { index: offset + index, status, failed }),
        result => result,
    }
}

/// Runs `function` on a chunk of a batch.
pub fn solve_chunk(
    py: Python<'_>, chunk: &DeviceArray, offset: usize, function: impl FnOnce() -> Result<Vec<DeviceArray>> + Send,
) -> PyResult<Vec<DeviceArray>> {
    chunk.run(py, || offset_matrix_index(offset, function()))
}

pub fn parse_triangle(uplo: Option<&str>) -> PyResult<Triangle> {
    uplo.map_or(Ok(Triangle::Both), |name| {
        parse_choice("UPLO", name, &[("L", Triangle::Lower), ("U", Triangle::Upper)])
    })
}

#[pyfunction]
pub fn compute_eigh(
    py: Python<'_>, a: &DeviceArray, offset: usize, triangle: Option<&str>, with_vectors: bool, tolerance: f64,
    max_sweeps: u32,
) -> PyResult<Vec<DeviceArray>> {
    let options = EigenOptions {
        order: Order::Ascending,
        compute: if with_vectors { Compute::ValuesAndVectors } else { Compute::ValuesOnly },
        triangle: parse_triangle(triangle)?,
        tolerance,
        max_sweeps,
    };
    solve_chunk(py, a, offset, || {
        dispatch_real!(a, |matrices| {
            let eigen = symmetric_eigen_batched(&matrices, &options)?;
            Ok([&eigen.values].into_iter().chain(&eigen.vectors).map(DeviceArray::from_finished).collect())
        })
    })
}

fn to_checked_arrays<F: Sample>(solved: &Matrices<F>) -> Result<Vec<DeviceArray>> {
    solved.check()?;
    Ok(vec![DeviceArray::from_queued(&solved.matrices)])
}

#[pyfunction]
pub fn apply_matrix_function(
    py: Python<'_>, a: &DeviceArray, offset: usize, name: &str, power: f64, uncertainty: (Option<f64>, f64),
) -> PyResult<Vec<DeviceArray>> {
    let functions = [
        ("sqrt", MatrixFunction::SquareRoot),
        ("inverse sqrt", MatrixFunction::InverseSquareRoot),
        ("log", MatrixFunction::Logarithm),
        ("power", MatrixFunction::Power(power)),
        ("pseudo-inverse", MatrixFunction::PseudoInverse),
    ];
    let function = parse_choice("function", name, &functions)?;
    let uncertainty = Uncertainty { relative_error: uncertainty.0, noise_floor: uncertainty.1 };
    solve_chunk(py, a, offset, || {
        dispatch_real!(a, |input| to_checked_arrays(&dense::matrix_function(&input, function, uncertainty)?))
    })
}

/// The method, rank, epsilon, null space, relative error and noise floor.
type WhiteningArgs = (String, Option<usize>, f64, String, Option<f64>, f64);

/// With `neighbours`, the result is the local ZCA matrix.
#[pyfunction]
pub fn compute_whitening_matrices(
    py: Python<'_>, a: &DeviceArray, offset: usize, arguments: WhiteningArgs, neighbours: Option<Vec<Vec<usize>>>,
) -> PyResult<Vec<DeviceArray>> {
    let (method, rank, epsilon, null_space, relative_error, noise_floor) = arguments;
    let methods = [("zca", Method::Zca), ("pca", Method::Pca { rank }), ("cholesky", Method::Cholesky)];
    let null_spaces = [("zero", NullSpace::Zero), ("amplify", NullSpace::Amplify)];
    let options = WhiteningOptions {
        method: parse_choice("method", &method, &methods)?,
        epsilon,
        null_space: parse_choice("null_space", &null_space, &null_spaces)?,
        uncertainty: Uncertainty { relative_error, noise_floor },
    };
    solve_chunk(py, a, offset, || {
        dispatch_real!(a, |input| to_checked_arrays(&match &neighbours {
            Some(lists) => LocalZca::new(input.device(), lists, &options)?.fit(&input)?,
            None => dspk_ops::whitening_matrices(&input, &options)?,
        }))
    })
}
