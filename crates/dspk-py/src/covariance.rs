//! Covariances of windows, and the accumulator.

use dspk_ops::{CovarianceAccumulator, Error, covariance};
use numpy::PyArray1;
use pyo3::prelude::*;
use serde_json::json;

use crate::{
    array::{DeviceArray, dispatch_real},
    error::{parse_choice, to_exception},
};

#[pyfunction]
pub fn compute_covariance(py: Python<'_>, samples: &DeviceArray) -> PyResult<DeviceArray> {
    let compute = || dispatch_real!(samples, |x| Ok(vec![DeviceArray::from_finished(&covariance::covariance(&x)?)]));
    Ok(samples.run(py, compute)?.remove(0))
}

/// The shrunk covariances and the shrinkage intensity of each.
#[pyfunction]
pub fn compute_shrunk_covariance(py: Python<'_>, samples: &DeviceArray, method: &str) -> PyResult<[DeviceArray; 2]> {
    let is_oas = parse_choice("method", method, &[("ledoit-wolf", false), ("oas", true)])?;
    samples.context.run(py, || {
        dispatch_real!(samples, |input| {
            let shrunk = if is_oas {
                let covariances = covariance::covariance(&input)?;
                covariance::oracle_shrinkage(&covariances, samples.shape[samples.shape.len() - 2] as u32)?
            } else {
                covariance::ledoit_wolf(&input)?
            };
            Ok([&shrunk.covariances, &shrunk.intensities].map(DeviceArray::from_queued))
        })
    })
}

/// As [`compute_shrunk_covariance`] with "oas", from `covariances` of `sample_count` samples each.
#[pyfunction]
pub fn apply_oas(py: Python<'_>, covariances: &DeviceArray, sample_count: u32) -> PyResult<[DeviceArray; 2]> {
    covariances.context.run(py, || {
        dispatch_real!(covariances, |input| {
            let shrunk = covariance::oracle_shrinkage(&input, sample_count)?;
            Ok([&shrunk.covariances, &shrunk.intensities].map(DeviceArray::from_queued))
        })
    })
}

/// The moments of a set of samples. It is immutable, so threads can share it.
#[pyclass(frozen, module = "dspk._dspk")]
pub struct Accumulator(pub CovarianceAccumulator);

#[pymethods]
impl Accumulator {
    /// The moments are little-endian bytes, since an unpickled array could be misaligned.
    #[new]
    #[pyo3(signature = (sample_count, mean, covariance, groups = None))]
    fn new(
        sample_count: u64, mean: &[u8], covariance: &[u8], groups: Option<Vec<(Vec<usize>, PyRef<'_, Self>)>>,
    ) -> PyResult<Self> {
        let [mean, covariance] =
            [mean, covariance].map(|bytes| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes)));
        let mut stored = json!({ "version": 2, "samples": sample_count, "mean": mean, "covariance": covariance });
        stored["groups"] = groups.iter().flatten().map(|(members, moments)| json!([members, moments.0])).collect();
        let create_error = |_| to_exception(Error::NonFinite { name: "the mean or covariance".into() });
        // Merging checks that the sizes agree.
        Self(CovarianceAccumulator::new()).with_merged(&Self(serde_json::from_value(stored).map_err(create_error)?))
    }

    fn with_block(&self, py: Python<'_>, block: &DeviceArray) -> PyResult<Self> {
        block.context.run(py, || {
            let mut sum = self.0.clone();
            dispatch_real!(block, |input| sum.add(&input)?);
            Ok(Self(sum))
        })
    }

    fn with_merged(&self, other: &Self) -> PyResult<Self> {
        let mut sum = self.0.clone();
        sum.merge(&other.0).map_err(to_exception)?;
        Ok(Self(sum))
    }

    #[getter]
    fn get_sample_count(&self) -> u64 {
        self.0.samples()
    }

    #[getter]
    fn get_mean<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        PyArray1::from_slice(py, self.0.mean())
    }

    #[getter]
    fn get_covariance<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        PyArray1::from_slice(py, self.0.covariance())
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, pyo3::types::PyTuple>> {
        let (py, moments) = (this.py(), &this.get().0);
        let to_bytes = |floats: &[f64]| floats.iter().flat_map(|float| float.to_le_bytes()).collect::<Vec<_>>();
        let wrap_group = |(members, moments)| (members, Self(moments));
        let groups: Vec<_> = moments.get_groups().iter().cloned().map(wrap_group).collect();
        (this.get_type(), (moments.samples(), to_bytes(moments.mean()), to_bytes(moments.covariance()), groups))
            .into_pyobject(py)
    }
}
