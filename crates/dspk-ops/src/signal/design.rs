//! IIR filter designs, and their conversion to state-variable sections.

use std::f64::consts::PI;

use dspk_core::{
    Error, Result,
    checks::{check_finite, check_parameter, check_positive, check_range},
};
use num_complex::Complex64;
use serde::{Deserialize, Serialize};

use super::sections::{Section, Sections};

const MAX_ORDER: usize = 12;
const MAX_SECTION_COUNT: usize = 24;

/// A pass band, by its cut-off frequencies in Hz.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Band {
    /// Above the cut-off.
    HighPass(f64),
    /// Below the cut-off.
    LowPass(f64),
    /// Between the lower and the upper cut-off.
    BandPass(f64, f64),
    /// Outside the lower and the upper cut-off.
    BandStop(f64, f64),
}

impl Band {
    /// Validates the cut-offs, and converts them to fractions of the Nyquist frequency.
    pub(super) fn normalise_cutoffs(self, sample_rate: f64) -> Result<Self> {
        let normalise_pair = |lower: f64, upper: f64, create_band: fn(f64, f64) -> Self| {
            let band = create_band(normalise_cutoff(lower, sample_rate)?, normalise_cutoff(upper, sample_rate)?);
            let expected = format_args!("less than the upper cut-off, {upper} Hz");
            check_parameter(lower < upper, "the lower cut-off", lower, expected).map(|()| band)
        };
        match self {
            Self::HighPass(cutoff) => normalise_cutoff(cutoff, sample_rate).map(Self::HighPass),
            Self::LowPass(cutoff) => normalise_cutoff(cutoff, sample_rate).map(Self::LowPass),
            Self::BandPass(lower, upper) => normalise_pair(lower, upper, Self::BandPass),
            Self::BandStop(lower, upper) => normalise_pair(lower, upper, Self::BandStop),
        }
    }
}

fn normalise_cutoff(cutoff: f64, sample_rate: f64) -> Result<f64> {
    check_sample_rate(sample_rate)?;
    let nyquist = sample_rate / 2.0;
    let expected = format_args!("between 0 and the Nyquist frequency, {nyquist} Hz");
    check_parameter(cutoff > 0.0 && cutoff < nyquist, "the cut-off", cutoff, expected)?;
    Ok(cutoff / nyquist)
}

pub(crate) fn check_sample_rate(sample_rate: f64) -> Result<()> {
    check_positive("the sample rate", sample_rate)
}

/// A Butterworth filter, as SciPy's `butter` designs it. A band-pass or band-stop has twice `order` poles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Butterworth {
    /// From 1 to 12.
    pub order: usize,
    /// The pass band.
    pub band: Band,
}

/// A recursive (IIR) filter.
#[derive(Clone, Debug, PartialEq)]
pub enum Design {
    /// A maximally flat pass band.
    Butterworth(Butterworth),
    /// A narrow stop band, as SciPy's `iirnotch`.
    Notch {
        /// The centre frequency, in Hz.
        frequency: f64,
        /// `frequency` divided by the −3 dB bandwidth. 30 is typical.
        quality: f64,
    },
    /// From 1 to 24 rows of b₀, b₁, b₂, a₀, a₁, a₂, as in SciPy's `output="sos"`.
    Sections(Vec<[f64; 6]>),
}

impl From<&Butterworth> for Design {
    fn from(design: &Butterworth) -> Self {
        Self::Butterworth(*design)
    }
}

impl Design {
    pub(super) fn to_sections(&self, sample_rate: f64) -> Result<Sections> {
        match self {
            Self::Butterworth(design) => design.to_sections(sample_rate),
            Self::Notch { frequency, quality } => design_notch(*frequency, *quality, sample_rate),
            Self::Sections(biquads) => check_sample_rate(sample_rate).and_then(|()| convert_biquads(biquads)),
        }
    }
}

impl Butterworth {
    pub(crate) fn to_sections(self, sample_rate: f64) -> Result<Sections> {
        let order = self.order;
        check_range("the filter order", order, 1, MAX_ORDER)?;
        let prewarp = |cutoff: f64| (PI / 2.0 * cutoff).tan();
        // One pole of each conjugate pair of the analogue prototype. An odd order also has a pole at −1.
        let poles = (0..order / 2).map(|k| -Complex64::cis(PI * (order - 1 - 2 * k) as f64 / (2 * order) as f64));
        let has_real_pole = order % 2 == 1;
        let design_one_sided = |frequency: f64, high: f64, low: f64| {
            let paired = poles.clone().map(|pole| Section { frequency, damping: -2.0 * pole.re, high, band: 0.0, low });
            // A first-order section is a double pole and a zero that cancels one of them.
            let first_order = Section { frequency, damping: 2.0, high, band: 1.0, low };
            (has_real_pole.then_some(first_order).into_iter().chain(paired).collect(), order)
        };
        // A band-pass and a band-stop have the same poles.
        let design_two_sided = |lower: f64, upper: f64, is_band_pass: bool| {
            let (bandwidth, centre) = (upper - lower, (lower * upper).sqrt());
            let create_section = |frequency: f64, damping: f64| match is_band_pass {
                true => Section { frequency, damping, high: 0.0, band: bandwidth / frequency, low: 0.0 },
                false => Section { frequency, damping, high: 1.0, band: 0.0, low: (centre / frequency).powi(2) },
            };
            let split_pole = |pole: Complex64| {
                let mean = pole * bandwidth / 2.0;
                let offset = (mean * mean - centre * centre).sqrt();
                [mean + offset, mean - offset].map(|pole| create_section(pole.norm(), -2.0 * pole.re / pole.norm()))
            };
            let unpaired = has_real_pole.then(|| create_section(centre, bandwidth / centre));
            (unpaired.into_iter().chain(poles.clone().flat_map(split_pole)).collect(), 2 * order)
        };
        let (sections, pole_count) = match self.band.normalise_cutoffs(sample_rate)? {
            Band::HighPass(cutoff) => design_one_sided(prewarp(cutoff), 1.0, 0.0),
            Band::LowPass(cutoff) => design_one_sided(prewarp(cutoff), 0.0, 1.0),
            Band::BandPass(lower, upper) => design_two_sided(prewarp(lower), prewarp(upper), true),
            Band::BandStop(lower, upper) => design_two_sided(prewarp(lower), prewarp(upper), false),
        };
        Ok(Sections { sections, pole_count, may_repeat_poles: false })
    }
}

/// A notch with the poles and zeros of SciPy's `iirnotch`.
fn design_notch(frequency: f64, quality: f64, sample_rate: f64) -> Result<Sections> {
    let angle = PI * normalise_cutoff(frequency, sample_rate)?;
    let expected = format_args!("finite and above {:.3} for a notch at {frequency} Hz", angle / PI);
    check_parameter(quality.is_finite() && quality > angle / PI, "quality", quality, expected)?;
    let damping = 2.0 * (angle / quality / 2.0).tan() / angle.sin();
    let section = Section { frequency: (angle / 2.0).tan(), damping, high: 1.0, band: 0.0, low: 1.0 };
    Ok(Sections { sections: vec![section], pole_count: 2, may_repeat_poles: false })
}

fn convert_biquads(biquads: &[[f64; 6]]) -> Result<Sections> {
    check_range("the number of filter sections", biquads.len(), 1, MAX_SECTION_COUNT)?;
    // The bilinear transform: a polynomial in z⁻¹ = (1 − s) / (1 + s), times (1 + s)², in descending powers of s.
    let to_analogue = |c: &[f64]| [c[0] - c[1] + c[2], 2.0 * (c[0] - c[2]), c[0] + c[1] + c[2]];
    let mut sections = Vec::new();
    for (index, biquad) in biquads.iter().enumerate() {
        let name = format_args!("section {index} of the filter");
        check_finite(name, *biquad)?;
        let ([n2, n1, n0], [d2, d1, d0]) = (to_analogue(&biquad[..3]), to_analogue(&biquad[3..]));
        let is_stable = d1 / d0 > 0.0 && d0 / d2 > 0.0 && d0 != 0.0 && d2 != 0.0;
        check_parameter(is_stable, name, format_args!("{biquad:?}"), "stable, with its poles inside the unit circle")?;
        let g = (d0 / d2).sqrt();
        sections.push(Section { frequency: g, damping: d1 * g / d0, high: n2 / d2, band: n1 * g / d0, low: n0 / d0 });
    }
    // SciPy puts all the gain in the first section, where it can underflow f32, so distribute it evenly.
    let estimate_gain = |section: &Section| {
        section.high.abs().max(section.low.abs()).max(section.band.abs() / section.damping).max(f64::MIN_POSITIVE)
    };
    let mean_gain = (sections.iter().map(estimate_gain).map(f64::ln).sum::<f64>() / biquads.len() as f64).exp();
    for section in &mut sections {
        let gain = estimate_gain(section);
        for weight in [&mut section.high, &mut section.band, &mut section.low] {
            *weight = *weight / gain * mean_gain;
        }
    }
    let count_zeros = |column: usize| biquads.iter().filter(|biquad| biquad[column] == 0.0).count();
    let pole_count = 2 * biquads.len() - count_zeros(2).min(count_zeros(5));
    let sections = Sections { sections, pole_count, may_repeat_poles: true };
    match sections.to_table().iter().all(|coefficient| coefficient.is_finite()) {
        true => Ok(sections),
        false => Err(Error::Overflow { name: "the filter's gain".into(), float_type: "float32" }),
    }
}
