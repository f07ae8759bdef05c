//! Pipelines of signal operations, on blocks that are on the device and on recordings.

use std::{io, ops::Range, slice};

use dspk_core::HostView;
use dspk_ops::{
    Buffer, Layout, Recording, Result,
    pipeline::{Pipeline, Stage},
    signal::{ChannelMatrix, Quantiser},
};
use numpy::{PyReadonlyArray1, PyUntypedArray};
use pyo3::prelude::*;

use crate::{
    array::{DeviceArray, dispatch_sample},
    context::DeviceContext,
    device::Device,
    error::{from_json, parse_sample_type, to_json},
    host_array::as_output_bytes,
    process::ForkSafe,
    source::SampleSource,
    stages::StageSpec,
};

/// A range with at most this many input and output values runs without worker threads. No measurement is recorded.
const MAX_INLINE_LEN: f64 = 3e6;

#[pyclass(frozen, module = "dspk._dspk")]
pub struct DevicePipeline {
    pub context: &'static DeviceContext,
    pub pipeline: ForkSafe<Pipeline>,
}

impl DevicePipeline {
    pub fn from_pipeline(context: &'static DeviceContext, pipeline: Pipeline) -> Self {
        Self { context, pipeline: ForkSafe::new(pipeline) }
    }

    fn append_stage(
        &self, py: Python<'_>, create_stage: impl FnOnce(&Pipeline) -> Result<Stage> + Send,
    ) -> PyResult<Self> {
        let extend = || self.pipeline.clone().then(create_stage(&self.pipeline)?);
        Ok(Self::from_pipeline(self.context, self.context.run(py, extend)?))
    }
}

/// The number of saturated values, from a [`Quantiser`]'s partial counts.
fn sum_counts(counts: &[u32]) -> u64 {
    counts.iter().copied().map(u64::from).sum()
}

#[pymethods]
impl DevicePipeline {
    /// A pipeline without stages, which reads `columns` of rows of `stored_count` samples.
    #[new]
    fn new(
        py: Python<'_>, device: &Device, sample_type: &str, stored_count: usize, sample_rate: f64,
        columns: Vec<Option<usize>>,
    ) -> PyResult<Self> {
        let (context, sample_type) = (device.context, parse_sample_type(sample_type)?);
        let layout = Layout { sample_type, channels: stored_count, samples: 0, sample_rate };
        Ok(Self::from_pipeline(context, context.run(py, || Pipeline::new(&context.device, &layout, &columns))?))
    }

    fn with_stage(&self, py: Python<'_>, json: &str) -> PyResult<Self> {
        let spec: StageSpec = from_json("stage", json)?;
        self.append_stage(py, |pipeline| spec.create_stage(pipeline))
    }

    fn with_matrix(&self, py: Python<'_>, weights: PyReadonlyArray1<'_, f32>, input_count: usize) -> PyResult<Self> {
        let weights = weights.as_slice()?;
        self.append_stage(py, |pipeline| Ok(ChannelMatrix::new(pipeline.device(), weights, input_count)?.into()))
    }

    #[getter]
    fn get_channel_count(&self) -> usize {
        self.pipeline.channels()
    }

    fn get_output_len(&self, input_len: u64) -> u64 {
        self.pipeline.length(input_len)
    }

    /// The output for a block, treated as a complete recording, and the number of saturated values. With a `scale`,
    /// the output is int16.
    fn apply(&self, py: Python<'_>, block: &DeviceArray, scale: Option<f32>) -> PyResult<(DeviceArray, u64)> {
        let mut saturated_counts = None;
        let mut results = block.run(py, || {
            let samples = dispatch_sample!(block, |input| self.pipeline.apply(&input)?);
            let Some(scale) = scale else { return Ok(vec![DeviceArray::from_queued(&samples)]) };
            let (integers, counts) = Quantiser::new(scale)?.apply(&samples)?;
            saturated_counts = Some(counts);
            Ok(vec![DeviceArray::from_queued(&integers)])
        })?;
        let read_count = |counts: Buffer<u32>| self.context.run(py, || Ok(sum_counts(&counts.into_host()?)));
        Ok((results.remove(0), saturated_counts.map_or(Ok(0), read_count)?))
    }

    /// The invalid samples of a recording, as JSON.
    fn find_invalid_samples(&self, py: Python<'_>, source: &SampleSource) -> PyResult<String> {
        let find_invalid = |recording: &dyn Recording| self.pipeline.find_invalid_samples(recording, &mut |_, _| ());
        Ok(to_json(&source.run_interruptible(py, find_invalid)?))
    }

    /// Samples `start..end` of the output for a recording, left on the device, and the number of saturated values.
    fn read_range(
        &self, py: Python<'_>, source: &SampleSource, start: u64, end: u64, scale: Option<f32>,
    ) -> PyResult<(DeviceArray, u64)> {
        source.run_uninterruptible(py, |recording| {
            let samples = self.pipeline.read(recording, start..end)?;
            let quantised = scale.map(|scale| Quantiser::new(scale)?.apply(&samples)).transpose()?;
            samples.wait()?;
            Ok(match quantised {
                Some((integers, counts)) => (DeviceArray::from_finished(&integers), sum_counts(&counts.into_host()?)),
                None => (DeviceArray::from_finished(&samples), 0),
            })
        })
    }

    /// Fills `out` with samples `start..end` of the output for a recording. Returns the number of saturated values.
    fn stream_into(
        &self, source: &SampleSource, start: u64, end: u64, scale: Option<f32>, mut out: Bound<'_, PyUntypedArray>,
    ) -> PyResult<u64> {
        let (py, value_count) = (out.py(), end.saturating_sub(start).saturating_mul(self.get_channel_count() as u64));
        let value_bytes = if scale.is_some() { size_of::<i16>() } else { size_of::<f32>() };
        let mut unfilled = as_output_bytes(&mut out, (value_count as usize).saturating_mul(value_bytes))?;
        let download_range = |recording: &dyn Recording, block: &Range<u64>| {
            let samples = self.pipeline.read(recording, block.clone())?;
            let Some(scale) = scale else { return Ok((samples.into_bytes()?.into_host()?, 0)) };
            let (integers, counts) = Quantiser::new(scale)?.apply(&samples)?;
            let (bytes, counts) = integers.into_bytes()?.into_host_with(counts)?;
            Ok((bytes, sum_counts(&counts)))
        };
        let mut saturated_count = 0;
        let mut write_block = |(bytes, count): (HostView<u8>, u64)| {
            saturated_count += count;
            let output = unfilled.split_off_mut(..bytes.len()).ok_or(io::Error::from(io::ErrorKind::WriteZero))?;
            dspk_core::copy_parallel(&bytes, output);
            Ok(())
        };
        let (range, layout) = (start..end, source.layout);
        let fraction = end.saturating_sub(start) as f64 / self.get_output_len(layout.samples).max(1) as f64;
        if (value_count as f64).max(fraction * layout.samples as f64 * layout.channels as f64) <= MAX_INLINE_LEN {
            source.run_uninterruptible(py, |recording| write_block(download_range(recording, &range)?))?;
        } else {
            source.run_interruptible(py, |recording| {
                let download = |block: &Range<u64>| download_range(recording, block);
                self.pipeline.for_each_block(recording, slice::from_ref(&range), &mut |_, _| (), download, write_block)
            })?;
        }
        Ok(saturated_count)
    }
}
