//! Fitting and applying a whitener.

use std::sync::Mutex;

use dspk_io::recording::plausibility;
use dspk_ops::{
    Probe, WhitenOptions,
    signal::Sample,
    whiten::{self, Covariance, Delays, Filtering, Neighbourhood, Preset, Referencing},
};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyType};
use serde::Deserialize;

use crate::{
    context::DeviceContext,
    covariance::Accumulator,
    device::Device,
    error::{catch_panic, from_json, parse_choice, parse_sample_type, to_exception, to_json},
    pipeline::DevicePipeline,
    process::{ForkSafe, lock_mutex},
    recording_file::RecordingFile,
    source::{SampleSource, to_ranges},
};

#[derive(Deserialize)]
#[serde(remote = "Filtering", rename_all = "lowercase")]
enum FilterName {
    Auto,
    HighPass(f64),
    None,
}

#[derive(Deserialize)]
struct Options {
    probe: Probe,
    preset: Preset,
    #[serde(with = "FilterName")]
    filter: Filtering,
    reference: String,
    neighbourhood: Neighbourhood,
    epsilon: Option<f64>,
    delays: Delays,
    covariance: Covariance,
    keeps_invalid: bool,
    keeps_line_noise: bool,
    sample_ranges: Option<Vec<(u64, u64)>>,
}

impl Options {
    fn into_probe_and_options(self) -> PyResult<(Probe, WhitenOptions)> {
        let references = [
            ("auto", Referencing::Auto),
            ("median", Referencing::Median),
            ("mean", Referencing::Mean),
            ("none", Referencing::None),
        ];
        let options = WhitenOptions {
            preset: self.preset,
            filter: self.filter,
            reference: parse_choice("reference", &self.reference, &references)?,
            neighbourhood: self.neighbourhood,
            epsilon: self.epsilon,
            delays: self.delays,
            covariance: self.covariance,
            keeps_invalid: self.keeps_invalid,
            keeps_line_noise: self.keeps_line_noise,
            stretches: self.sample_ranges.map(to_ranges),
            ..WhitenOptions::default()
        };
        Ok((self.probe, options))
    }
}

/// Raises `ValueError` if `positions` are in mm or m instead of µm.
#[pyfunction]
pub fn check_position_unit(positions: Vec<[f64; 3]>) -> PyResult<()> {
    let hint = "Convert them to µm. A Whitener or Pipeline accepts them as they are with skip_input_checks=True";
    plausibility::check_position_unit(&positions).map_err(|cause| PyValueError::new_err(format!("{cause}. {hint}")))
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct FitPlan(whiten::FitPlan);

#[pymethods]
impl FitPlan {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        from_json("plan", json).map(Self)
    }

    #[staticmethod]
    fn screen_recording(py: Python<'_>, device: &Device, source: &SampleSource, options: &str) -> PyResult<Self> {
        let (probe, options) = from_json::<Options>("option", options)?.into_probe_and_options()?;
        source.run_interruptible(py, |recording| {
            whiten::FitPlan::new(&device.context.device, recording, &probe, &options, &mut |_, _| ()).map(Self)
        })
    }

    #[getter]
    fn get_sample_ranges(&self) -> Vec<(u64, u64)> {
        self.0.stretches().iter().map(|range| (range.start, range.end)).collect()
    }

    #[getter]
    fn get_live_channels(&self) -> Vec<usize> {
        self.0.get_live_channels().to_vec()
    }

    fn accumulate_ranges(
        &self, py: Python<'_>, device: &Device, source: &SampleSource, ranges: Vec<(u64, u64)>,
    ) -> PyResult<Accumulator> {
        source.run_interruptible(py, |recording| {
            self.0.accumulate(&device.context.device, recording, &to_ranges(ranges), &mut |_, _| ()).map(Accumulator)
        })
    }

    fn finish_fit(&self, py: Python<'_>, device: &Device, moments: &Accumulator) -> PyResult<Whitener> {
        device.context.run(py, || self.0.finish(&device.context.device, &moments.0).map(Whitener))
    }

    fn to_json(&self) -> String {
        to_json(&self.0)
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (String,)) {
        (this.get_type(), (this.get().to_json(),))
    }
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct Whitener(whiten::Whitener);

impl Whitener {
    /// The same whitener for samples that are stored as another type.
    fn with_sample_type(&self, sample_type: &str) -> PyResult<whiten::Whitener> {
        if parse_sample_type(sample_type)? == self.0.layout().sample_type {
            return Ok(self.0.clone());
        }
        let mut stored: serde_json::Value = from_json("whitener", &self.0.to_json())?;
        stored["conditioning"]["layout"]["sample_type"] = sample_type.into();
        whiten::Whitener::from_json(&stored.to_string()).map_err(to_exception)
    }
}

#[pymethods]
impl Whitener {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        whiten::Whitener::from_json(json).map(Self).map_err(to_exception)
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn get_report(&self) -> String {
        to_json(self.0.report())
    }

    #[getter]
    fn get_stored_channel_count(&self) -> usize {
        self.0.layout().channels
    }

    /// The stored column of each whitened channel.
    #[getter]
    fn get_columns(&self) -> Vec<usize> {
        self.0.probe().channels.iter().map(|channel| channel.column).collect()
    }

    #[getter]
    fn get_sample_rate(&self) -> f64 {
        self.0.layout().sample_rate
    }

    /// Fails if the layout of `file`, or a position or gain in its `probe`, differs from the fit's.
    fn check_file(&self, file: &RecordingFile, probe: &str) -> PyResult<()> {
        self.0.check_recording(&file.0.get_layout(), &from_json("probe", probe)?).map_err(to_exception)
    }

    fn get_matrix<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        PyArray1::from_vec(py, self.0.matrix())
    }

    fn get_offsets(&self) -> Vec<f64> {
        self.0.get_offsets()
    }

    fn compute_inverse<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let invert = || Ok(dspk_io::compute_pseudo_inverse(&self.0.matrix(), self.0.probe().channels.len()));
        Ok(PyArray1::from_vec(py, py.detach(|| catch_panic(invert))?))
    }

    /// The whitener on a device, or with `includes_matrix` false only its filter and reference.
    fn create_pipeline(
        &self, py: Python<'_>, device: &Device, sample_type: &str, includes_matrix: bool,
    ) -> PyResult<DevicePipeline> {
        let (context, whitener) = (device.context, self.with_sample_type(sample_type)?);
        let pipeline = context.run(py, || {
            let on_device = whitener.on(&context.device)?;
            if includes_matrix { Ok(on_device.pipeline().clone()) } else { on_device.conditioning() }
        })?;
        Ok(DevicePipeline::from_pipeline(context, pipeline))
    }

    fn create_causal(
        &self, py: Python<'_>, device: &Device, sample_type: &str, max_block_len: usize,
    ) -> PyResult<CausalWhitener> {
        let (context, whitener) = (device.context, self.with_sample_type(sample_type)?);
        let causal = context.run(py, || whitener.causal(&context.device, max_block_len))?;
        Ok(CausalWhitener { context, whitener: ForkSafe::new(Mutex::new(causal)) })
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (String,)) {
        (this.get_type(), (this.get().to_json(),))
    }
}

#[derive(FromPyObject)]
enum Samples<'py> {
    Int16(PyReadonlyArray1<'py, i16>),
    Uint16(PyReadonlyArray1<'py, u16>),
    Int32(PyReadonlyArray1<'py, i32>),
    Float32(PyReadonlyArray1<'py, f32>),
    Float64(PyReadonlyArray1<'py, f64>),
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct CausalWhitener {
    context: &'static DeviceContext,
    whitener: ForkSafe<Mutex<whiten::CausalWhitener>>,
}

impl CausalWhitener {
    fn run<'py, S: Sample>(
        &self, py: Python<'py>, samples: &[S], output_len: usize,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let mut output = vec![0.0; output_len];
        self.context.run(py, || lock_mutex(&self.whitener).process(samples, &mut output))?;
        Ok(PyArray1::from_vec(py, output))
    }
}

#[pymethods]
impl CausalWhitener {
    /// Whitens the next samples into `output_len` values.
    fn process_block<'py>(
        &self, py: Python<'py>, samples: Samples<'py>, output_len: usize,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        match samples {
            Samples::Int16(samples) => self.run(py, samples.as_slice()?, output_len),
            Samples::Uint16(samples) => self.run(py, samples.as_slice()?, output_len),
            Samples::Int32(samples) => self.run(py, samples.as_slice()?, output_len),
            Samples::Float32(samples) => self.run(py, samples.as_slice()?, output_len),
            Samples::Float64(samples) => self.run(py, samples.as_slice()?, output_len),
        }
    }
}
