//! Channel statistics, peaks, waveforms and their principal components.

use dspk_ops::{
    Probe, Result,
    events::{self, PeakDetector, PeakOptions, Peaks, WaveformCutter, WaveformOptions, Waveforms},
};
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::{
    array::DeviceArray,
    context::DeviceContext,
    error::from_json,
    pipeline::DevicePipeline,
    process::ForkSafe,
    source::{SampleSource, to_ranges},
};

type Vector<'py, T> = Bound<'py, PyArray1<T>>;
type Ranges = Vec<(u64, u64)>;

fn compute_statistic<T: Send>(
    pipeline: &DevicePipeline, source: &Bound<'_, SampleSource>, ranges: Ranges,
    function: impl FnOnce(events::Source<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    let (pipeline, stretches) = (&*pipeline.pipeline, &to_ranges(ranges));
    let (py, source) = (source.py(), source.get());
    source.run_interruptible(py, |recording| function(events::Source::Stretches { pipeline, recording, stretches }))
}

/// The mean and the RMS of each channel.
#[pyfunction]
pub fn compute_levels(
    pipeline: &DevicePipeline, source: &Bound<'_, SampleSource>, ranges: Ranges,
) -> PyResult<[Vec<f64>; 2]> {
    compute_statistic(pipeline, source, ranges, |input| events::levels(input).map(|levels| [levels.mean, levels.rms]))
}

#[pyfunction]
pub fn compute_noise_levels(
    pipeline: &DevicePipeline, source: &Bound<'_, SampleSource>, ranges: Ranges,
) -> PyResult<Vec<f32>> {
    compute_statistic(pipeline, source, ranges, |input| events::noise_levels(input))
}

#[pyfunction]
pub fn compute_quantiles(
    pipeline: &DevicePipeline, source: &Bound<'_, SampleSource>, ranges: Ranges, fractions: Vec<f64>,
) -> PyResult<Vec<Vec<f32>>> {
    compute_statistic(pipeline, source, ranges, |input| events::quantiles(input, &fractions))
}

/// Without `noise`, the thresholds track the recording's noise level.
#[pyfunction]
pub fn detect_peaks<'py>(
    py: Python<'py>, pipeline: &DevicePipeline, source: &SampleSource, noise: Option<Vec<f32>>, options: &str,
) -> PyResult<(Vector<'py, u64>, Vector<'py, u32>, Vector<'py, f32>)> {
    let (probe, options): (Probe, PeakOptions) = from_json("option", options)?;
    let pipeline = &pipeline.pipeline;
    let peaks = source.run_interruptible(py, |recording| {
        let Some(noise) = noise else {
            return Ok(events::detect_peaks(pipeline, recording, &probe, &options, &mut |_, _| ())?.peaks);
        };
        let detector = PeakDetector::new(pipeline.device(), &probe, pipeline.sample_rate(), &noise, &options)?;
        detector.stream(pipeline, recording, &mut |_, _| ())
    })?;
    let Peaks { samples, channels, amplitudes } = peaks;
    Ok((PyArray1::from_vec(py, samples), PyArray1::from_vec(py, channels), PyArray1::from_vec(py, amplitudes)))
}

/// The waveforms, the channel of each, and the index of the peak in them.
#[pyfunction]
pub fn extract_waveforms<'py>(
    py: Python<'py>, pipeline: &DevicePipeline, source: &SampleSource, samples: PyReadonlyArray1<'py, u64>,
    channels: PyReadonlyArray1<'py, u32>, options: &str,
) -> PyResult<(DeviceArray, Vector<'py, u32>, usize)> {
    let (probe, before_ms, after_ms, radius): (Probe, _, _, _) = from_json("option", options)?;
    let (pipeline, options) = (&pipeline.pipeline, WaveformOptions { before_ms, after_ms, radius });
    let (samples, channels) = (samples.to_vec()?, channels.to_vec()?);
    let peaks = Peaks { amplitudes: vec![0.0; samples.len()], samples, channels };
    let (values, channel_indices, samples_before) = source.run_interruptible(py, |recording| {
        let extractor = WaveformCutter::new(pipeline.device(), &probe, pipeline.sample_rate(), &options)?;
        let waveforms = extractor.stream(pipeline, recording, &peaks, &mut |_, _| ())?;
        waveforms.values().wait()?;
        Ok((waveforms.values().clone(), waveforms.channels().to_vec()?, extractor.samples_before()))
    })?;
    Ok((DeviceArray::from_finished(&values), PyArray1::from_vec(py, channel_indices), samples_before))
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct Components {
    context: &'static DeviceContext,
    fitted: ForkSafe<events::Components>,
}

#[pymethods]
impl Components {
    #[new]
    fn new(
        values: &DeviceArray, channels: PyReadonlyArray1<'_, u32>, channel_count: usize, component_count: usize,
    ) -> PyResult<Self> {
        let (py, context, channels) = (channels.py(), values.context, channels.to_vec()?);
        let create_waveforms = || Waveforms::new(values.as_buffer()?, &channels);
        let fit = || events::Components::fit(&create_waveforms()?, channel_count, component_count);
        Ok(Self { context, fitted: ForkSafe::new(context.run(py, fit)?) })
    }

    /// The means, the vectors and the variances.
    fn get_arrays(&self) -> Vec<DeviceArray> {
        [self.fitted.means(), self.fitted.vectors(), self.fitted.variances()].map(DeviceArray::from_queued).into()
    }

    fn project_waveforms(&self, values: &DeviceArray, channels: PyReadonlyArray1<'_, u32>) -> PyResult<DeviceArray> {
        let (py, channels) = (channels.py(), channels.to_vec()?);
        let project = || self.fitted.project(&Waveforms::new(values.as_buffer()?, &channels)?);
        Ok(DeviceArray::from_queued(&self.context.run(py, project)?))
    }
}
