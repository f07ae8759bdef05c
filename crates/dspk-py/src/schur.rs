//! The Schur form and the general eigenproblem. Complex results have a last axis of 2.

use std::collections::HashSet;

use dspk_ops::{
    Buffer, Real,
    schur::{self as ops, Complex64, Region, Schur, SchurOptions},
    signal::{Sample, SampleType},
};
use pyo3::prelude::*;

use crate::{
    array::{DeviceArray, dispatch_real},
    dense::{offset_matrix_index, solve_chunk},
    error::parse_choice,
};

#[derive(FromPyObject)]
pub enum Sort<'py> {
    Region(String),
    /// Takes the real and the imaginary part.
    Function(Bound<'py, PyAny>),
}

type Selector = Box<dyn Fn(Complex64) -> bool + Send>;

fn create_selector<F: Real>(py: Python<'_>, a: &DeviceArray, form: &Schur<F>, sort: Sort<'_>) -> PyResult<Selector> {
    let to_key = |value: Complex64| (value.re.to_bits(), value.im.to_bits());
    match sort {
        Sort::Region(name) => {
            let regions = [
                ("lhp", Region::LeftHalfPlane),
                ("rhp", Region::RightHalfPlane),
                ("iuc", Region::InsideUnitCircle),
                ("ouc", Region::OutsideUnitCircle),
            ];
            let region = parse_choice("sort", &name, &regions)?;
            Ok(Box::new(move |value| region.contains(value)))
        }
        // It is evaluated in advance, outside the stream lock, because it may call dspk.
        Sort::Function(predicate) => {
            let mut selected = HashSet::new();
            for components in a.context.run(py, || form.eigenvalues.to_vec())?.chunks(2) {
                let value = Complex64::new(components[0].into(), components[1].into());
                if predicate.call1((value.re, value.im))?.is_truthy()? {
                    selected.insert(to_key(value));
                }
            }
            Ok(Box::new(move |value| selected.contains(&to_key(value))))
        }
    }
}

fn decompose_chunk<F: Real + Sample>(
    py: Python<'_>, a: &DeviceArray, offset: usize, sort: Option<Sort<'_>>,
) -> PyResult<Vec<DeviceArray>> {
    let compute_unsorted = || ops::schur(&a.as_buffer::<F>()?, &SchurOptions::default());
    let Some(sort) = sort else {
        let to_arrays = |form: Schur<F>| [&form.t, &form.z].map(DeviceArray::from_finished).into();
        return solve_chunk(py, a, offset, || compute_unsorted().map(to_arrays));
    };
    let mut form = a.context.run(py, || offset_matrix_index(offset, compute_unsorted()))?;
    let selector = create_selector(py, a, &form, sort)?;
    solve_chunk(py, a, offset, move || {
        let counts = form.reorder(selector)?.into_iter().map(|count| count as i32).collect();
        let counts = Buffer::from_vec(&a.context.device, counts, &a.shape[..a.shape.len() - 2])?;
        Ok(vec![
            DeviceArray::from_queued(&form.t),
            DeviceArray::from_queued(&form.z),
            DeviceArray::from_queued(&counts),
        ])
    })
}

/// T and Z, and with `sort` the number of selected eigenvalues.
#[pyfunction]
pub fn compute_schur(
    py: Python<'_>, a: &DeviceArray, offset: usize, sort: Option<Sort<'_>>,
) -> PyResult<Vec<DeviceArray>> {
    let decompose = if a.dtype == SampleType::Float64 { decompose_chunk::<f64> } else { decompose_chunk::<f32> };
    decompose(py, a, offset, sort)
}

#[pyfunction]
pub fn compute_eig(py: Python<'_>, a: &DeviceArray, offset: usize, with_vectors: bool) -> PyResult<Vec<DeviceArray>> {
    solve_chunk(py, a, offset, || {
        dispatch_real!(a, |matrices| {
            if !with_vectors {
                return Ok(vec![DeviceArray::from_finished(&ops::eigenvalues(&matrices)?)]);
            }
            let pairs = ops::eigenpairs(&matrices, &SchurOptions::default())?;
            Ok(vec![
                DeviceArray::from_finished(&pairs.eigenvalues.values),
                DeviceArray::from_queued(&pairs.eigenvectors),
            ])
        })
    })
}
