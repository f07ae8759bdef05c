//! An IIR filter as second-order sections in state-variable form.

use std::f64::consts::PI;

use dspk_kernels::signal::filter::SECTION_LEN;
use num_complex::Complex64;

/// The fraction of a filter's initial state that remains after its settling length.
const DECAY_TOLERANCE: f64 = 1e-7;

/// A longer halo is expensive, so beyond this settling length only `RELAXED_DECAY_TOLERANCE` applies.
const MAX_STRICT_SETTLING_LEN: usize = 1 << 14;
const RELAXED_DECAY_TOLERANCE: f64 = 1e-5;

/// (high s² + band s + low) / (s² + damping s + 1), where s is in units of `frequency`. That is the prewarped
/// frequency tan(π f / rate), which the bilinear transform maps to f.
#[derive(Clone, Copy, Debug)]
pub(super) struct Section {
    pub frequency: f64,
    pub damping: f64,
    pub high: f64,
    pub band: f64,
    pub low: f64,
}

impl Section {
    /// The time constant of the slower pole, in samples.
    fn compute_time_constant(&self) -> f64 {
        let zeta = Complex64::from(self.damping / 2.0);
        let poles = [1.0, -1.0].map(|sign| (sign * (zeta * zeta - 1.0).sqrt() - zeta) * self.frequency);
        let radius = poles.map(|pole| ((1.0 + pole) / (1.0 - pole)).norm()).into_iter().fold(0.0, f64::max);
        radius.ln().recip().abs()
    }
}

/// A cascade of sections, for one sample rate.
#[derive(Clone, Debug)]
pub(crate) struct Sections {
    pub(super) sections: Vec<Section>,
    /// The order, as `sosfiltfilt` counts it.
    pub(super) pole_count: usize,
    /// A repeated pole decays more slowly than a single one.
    pub(super) may_repeat_poles: bool,
}

impl Sections {
    pub fn len(&self) -> usize {
        self.sections.len()
    }

    /// The kernels' coefficient table.
    pub fn to_table(&self) -> Vec<f32> {
        let to_row = |&Section { frequency: g, damping, high, band, low }: &Section| {
            [g, 1.0 / (1.0 + g * (g + damping)), high, band - damping * high, low - high]
        };
        self.sections.iter().flat_map(to_row).chain([self.get_dc_gain()]).map(|value| value as f32).collect()
    }

    /// The gain of one pass at 0 Hz.
    pub fn get_dc_gain(&self) -> f64 {
        self.sections.iter().map(|section| section.low).product()
    }

    /// The row-major state-transition matrix for `sample_count` samples of zero input.
    pub fn compute_transition(&self, sample_count: usize) -> Vec<f32> {
        let (table, state_count) = (self.to_table(), 2 * self.len());
        let mut matrix = vec![0.0; state_count * state_count];
        for column in 0..state_count {
            let mut states = vec![0.0; state_count];
            states[column] = 1.0;
            for _ in 0..sample_count {
                let mut x = 0.0;
                for (row, state) in table.chunks_exact(SECTION_LEN).zip(states.chunks_mut(2)) {
                    let [g, scale, input_weight, band_weight, low_weight] = std::array::from_fn(|i| f64::from(row[i]));
                    let band = (state[0] + g * (x - state[1])) * scale;
                    x = input_weight * x + band_weight * band + low_weight * (state[1] + g * band);
                    (state[0], state[1]) = (2.0 * band - state[0], state[1] + 2.0 * g * band);
                }
            }
            states.iter().enumerate().for_each(|(row, &state)| matrix[row * state_count + column] = state as f32);
        }
        matrix
    }

    /// The number of samples that `sosfiltfilt` reflects at each end.
    pub fn get_padding(&self) -> usize {
        3 * (self.pole_count + 1)
    }

    /// The number of samples in which the initial state decays to the tolerance.
    pub fn get_settling_length(&self) -> usize {
        let constants = self.sections.iter().map(Section::compute_time_constant);
        let slowest = constants.clone().fold(0.0, f64::max);
        let delay = if self.may_repeat_poles { 3.0 * (constants.sum::<f64>() - slowest).max(0.0) } else { 0.0 };
        let [strict, relaxed] = [DECAY_TOLERANCE, RELAXED_DECAY_TOLERANCE].map(|x| (delay - x.ln() * slowest) as usize);
        strict.min(relaxed.max(MAX_STRICT_SETTLING_LEN)).saturating_add(2 * self.pole_count)
    }

    /// The fraction of white noise's variance that passes a forward and a backward pass.
    pub fn compute_noise_gain(&self) -> f64 {
        const POINT_COUNT: usize = 4096;
        let compute_power = |point: usize| {
            let prewarped = (PI / 2.0 * (point as f64 + 0.5) / POINT_COUNT as f64).tan();
            let compute_response = |section: &Section| {
                let s = Complex64::new(0.0, prewarped / section.frequency);
                (((section.high * s + section.band) * s + section.low) / ((s + section.damping) * s + 1.0)).norm_sqr()
            };
            self.sections.iter().map(compute_response).product::<f64>().powi(2)
        };
        (0..POINT_COUNT).map(compute_power).sum::<f64>() / POINT_COUNT as f64
    }
}
