//! FIR filters, and their design by the window method.

use std::f64::consts::PI;

use dspk_core::{
    Buffer, Device, Result,
    checks::{check_parameter, check_range},
};

use super::{Band, Convolution};

const MAX_TAP_COUNT: usize = 1 << 18;
const MAX_BETA: f64 = 100.0;

/// The window function that tapers an ideal impulse response to a finite length.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Window {
    /// 53 dB of stop-band attenuation.
    #[default]
    Hamming,
    /// 44 dB, and far more away from the cut-off.
    Hann,
    /// 74 dB, with a wider transition band.
    Blackman,
    /// With this β, from 0 to 100. A larger one gives more attenuation and a wider transition band.
    Kaiser(f64),
}

impl Window {
    /// The unnormalised value at a `position` from −1 to 1.
    pub(super) fn evaluate_at(self, position: f64) -> f64 {
        let cosine = (PI * position).cos();
        match self {
            Self::Hamming => 0.54 + 0.46 * cosine,
            Self::Hann => 0.5 + 0.5 * cosine,
            Self::Blackman => 0.42 + 0.5 * cosine + 0.08 * (2.0 * PI * position).cos(),
            Self::Kaiser(beta) => {
                let quarter_square = beta * beta * (1.0 - position * position) / 4.0;
                (1..20 + beta as u32).rev().fold(1.0, |sum, k| 1.0 + sum * quarter_square / f64::from(k * k))
            }
        }
    }
}

pub(super) fn compute_sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) }
}

/// A linear-phase filter, as SciPy's `firwin` designs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WindowedSinc {
    /// The number of taps, up to 262,144. It must be odd for a high-pass or band-stop.
    pub taps: usize,
    /// The pass band. The gain is 0.5 at each cut-off.
    pub band: Band,
    /// The window function.
    pub window: Window,
}

impl WindowedSinc {
    /// The taps for a `sample_rate` in Hz, scaled to a gain of 1 in the pass band.
    pub fn compute_taps(&self, sample_rate: f64) -> Result<Vec<f64>> {
        check_range("the number of taps", self.taps, 1, MAX_TAP_COUNT)?;
        if let Window::Kaiser(beta) = self.window {
            check_range("the Kaiser window's beta", beta, 0.0, MAX_BETA)?;
        }
        let (bands, unit_gain_frequency) = match self.band.normalise_cutoffs(sample_rate)? {
            Band::LowPass(cutoff) => (vec![(0.0, cutoff)], 0.0),
            Band::HighPass(cutoff) => (vec![(cutoff, 1.0)], 1.0),
            Band::BandPass(lower, upper) => (vec![(lower, upper)], (lower + upper) / 2.0),
            Band::BandStop(lower, upper) => (vec![(0.0, lower), (upper, 1.0)], 0.0),
        };
        let is_realisable = self.taps % 2 == 1 || bands.iter().all(|&(_, upper)| upper < 1.0);
        check_parameter(is_realisable, "the number of taps", self.taps, "odd for a high-pass or band-stop")?;
        let centre = (self.taps - 1) as f64 / 2.0;
        let lags = (0..self.taps).map(|tap| tap as f64 - centre);
        let compute_tap = |lag: f64| {
            let compute_low_pass = |cutoff: f64| cutoff * compute_sinc(cutoff * lag);
            let sum: f64 = bands.iter().map(|&(lower, upper)| compute_low_pass(upper) - compute_low_pass(lower)).sum();
            sum * self.window.evaluate_at(lag / centre.max(0.5))
        };
        let taps: Vec<_> = lags.clone().map(compute_tap).collect();
        let gain: f64 = taps.iter().zip(lags).map(|(tap, lag)| tap * (PI * lag * unit_gain_frequency).cos()).sum();
        check_parameter(gain.is_normal(), "the number of taps", self.taps, "enough for a non-zero gain")?;
        Ok(taps.iter().map(|tap| tap / gain).collect())
    }
}

/// A centred convolution with zeros beyond the signal's ends, as SciPy's `convolve(mode="same")`.
///
/// An odd number of symmetric taps gives zero phase. An even number delays by half a sample.
#[derive(Clone)]
pub struct Fir(pub(crate) Convolution);

impl Fir {
    /// Designs the filter for a `sample_rate` in Hz.
    pub fn new(device: &Device, design: &WindowedSinc, sample_rate: f64) -> Result<Self> {
        let mut filter = Self::from_taps(device, &design.compute_taps(sample_rate)?)?;
        filter.0.designed_rate = Some(sample_rate);
        Ok(filter)
    }

    /// A filter with from 1 to 262,144 `taps`.
    pub fn from_taps(device: &Device, taps: &[f64]) -> Result<Self> {
        check_range("the number of taps", taps.len(), 1, MAX_TAP_COUNT)?;
        Convolution::new(device, taps, 1, 1).map(Self)
    }

    /// Whether it uses overlap-save, and not direct convolution.
    pub fn uses_fft(&self) -> bool {
        self.0.uses_fft()
    }

    /// Filters a complete signal.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        self.0.apply(block)
    }
}
