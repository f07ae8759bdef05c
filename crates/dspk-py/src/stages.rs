//! The stages of a pipeline, as Python specifies them, and the causal filter.

use std::sync::Mutex;

use dspk_ops::{
    Probe, Result,
    pipeline::{Pipeline, Stage},
    signal::{
        self, Annulus, Band, Butterworth, Centre, DelayCorrection, Filter, Fir, LocalReference, Reference, Resampler,
        Window, WindowedSinc,
    },
};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::{
    array::DeviceArray,
    context::DeviceContext,
    device::Device,
    error::from_json,
    process::{ForkSafe, lock_mutex},
};

#[derive(Deserialize)]
#[serde(remote = "Window", rename_all = "lowercase")]
enum WindowName {
    Hamming,
    Hann,
    Blackman,
    Kaiser(f64),
}

/// Pickled pipelines store these variant and field names.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageSpec {
    Butterworth(Butterworth),
    Notch {
        frequency: f64,
        quality: f64,
    },
    Sections(Vec<[f64; 6]>),
    Fir {
        taps: usize,
        band: Band,
        #[serde(with = "WindowName")]
        window: Window,
    },
    Taps(Vec<f64>),
    Resample(usize, usize),
    Reference {
        centre: Centre,
        groups: Option<Vec<Option<usize>>>,
    },
    Ring {
        centre: Centre,
        probe: Probe,
        radii: (f64, f64),
        fewest: usize,
    },
    Neighbours {
        centre: Centre,
        lists: Vec<Vec<usize>>,
    },
    Delays(Vec<f64>),
}

impl StageSpec {
    /// The stage for the output channels and sample rate of `pipeline`.
    pub fn create_stage(self, pipeline: &Pipeline) -> Result<Stage> {
        let (device, channel_count, rate) = (pipeline.device(), pipeline.channels(), pipeline.sample_rate());
        Ok(match self {
            Self::Butterworth(design) => Filter::new(device, &design, rate)?.into(),
            Self::Notch { frequency, quality } => {
                Filter::new(device, signal::Design::Notch { frequency, quality }, rate)?.into()
            }
            Self::Sections(rows) => Filter::new(device, signal::Design::Sections(rows), rate)?.into(),
            Self::Fir { taps, band, window } => Fir::new(device, &WindowedSinc { taps, band, window }, rate)?.into(),
            Self::Taps(taps) => Fir::from_taps(device, &taps)?.into(),
            Self::Resample(up, down) => Resampler::new(device, up, down)?.into(),
            Self::Reference { centre, groups } => {
                Reference::new(device, centre, &groups.unwrap_or_else(|| vec![Some(0); channel_count]))?.into()
            }
            Self::Ring { centre, probe, radii: (inner, outer), fewest } => {
                LocalReference::new(device, centre, &probe, &Annulus { inner, outer, fewest })?.into()
            }
            Self::Neighbours { centre, lists } => LocalReference::from_neighbours(device, centre, &lists)?.into(),
            Self::Delays(delays) => DelayCorrection::new(device, &delays)?.into(),
        })
    }
}

#[pyclass(frozen, module = "dspk._dspk")]
pub struct CausalFilter {
    context: &'static DeviceContext,
    filter: ForkSafe<Mutex<signal::CausalFilter>>,
}

#[pymethods]
impl CausalFilter {
    #[new]
    fn new(py: Python<'_>, device: &Device, sections: &str, channel_count: usize) -> PyResult<Self> {
        let (context, design) = (device.context, signal::Design::Sections(from_json("sections", sections)?));
        // Sections are already in units of the sample rate.
        let filter = context.run(py, || signal::CausalFilter::new(&context.device, design, 1.0, channel_count))?;
        Ok(Self { context, filter: ForkSafe::new(Mutex::new(filter)) })
    }

    fn apply(&self, py: Python<'_>, block: &DeviceArray) -> PyResult<DeviceArray> {
        self.context.run(py, || Ok(DeviceArray::from_queued(&lock_mutex(&self.filter).apply(&block.as_buffer()?)?)))
    }
}
