//! IIR filters as cascades of second-order sections in trapezoidal state-variable form.
//!
//! A section's states are the outputs of two integrators. Unlike those of a direct-form biquad, its states and
//! coefficients stay well scaled in f32 when the cut-off is a tiny fraction of the sample rate.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// Coefficients per section: g, 1 / (1 + g (g + k)), and the weights of the input, band-pass and low-pass outputs.
/// The DC gain follows the last section.
pub const SECTION_LEN: usize = 5;

/// The coefficients and states of a filter on one vector of channels.
#[derive(CubeType)]
pub struct Cascade<N: Size> {
    coefficients: Array<f32>,
    pub states: Array<Vector<f32, N>>,
    /// Subtracted from the input. Zero states are then the steady state for this constant input, and a DC offset does
    /// not add to the rounding error.
    baseline: Vector<f32, N>,
}

#[cube]
impl<N: Size> Cascade<N> {
    pub fn init_steady_state(table: &[f32], baseline: Vector<f32, N>, #[comptime] section_count: usize) -> Cascade<N> {
        let mut coefficients = Array::<f32>::new(comptime![section_count * SECTION_LEN + 1]);
        #[unroll]
        for i in 0..comptime![section_count * SECTION_LEN + 1] {
            coefficients[i] = table[i];
        }
        let mut states = Array::<Vector<f32, N>>::new(comptime![2 * section_count]);
        #[unroll]
        for i in 0..comptime![2 * section_count] {
            states[i] = Vector::new(0.0f32);
        }
        Cascade::<N> { coefficients, states, baseline }
    }

    pub fn filter_sample(&mut self, input: Vector<f32, N>, #[comptime] section_count: usize) -> Vector<f32, N> {
        let mut x = input - self.baseline;
        #[unroll]
        for section in 0..section_count {
            let base = comptime![section * SECTION_LEN];
            let g = Vector::<f32, N>::new(self.coefficients[base]);
            let band_state = self.states[2 * section];
            let low_state = self.states[2 * section + 1];
            let band = fma(g, x - low_state, band_state) * Vector::new(self.coefficients[base + 1]);
            let low = fma(g, band, low_state);
            self.states[2 * section] = band + (band - band_state);
            self.states[2 * section + 1] = fma(g + g, band, low_state);
            let weighted_low = Vector::<f32, N>::new(self.coefficients[base + 4]) * low;
            let weighted_sum = fma(Vector::new(self.coefficients[base + 3]), band, weighted_low);
            x = fma(Vector::new(self.coefficients[base + 2]), x, weighted_sum);
        }
        fma(Vector::new(self.coefficients[comptime![section_count * SECTION_LEN]]), self.baseline, x)
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct CausalArgs {
    pub row_count: usize,
    pub pitch: usize,
    /// Non-zero for the first block, for which `saved_states` is uninitialised.
    pub is_first: u32,
}

/// Filters forward from `saved_states`, which has a row for each state and one for the baseline, and updates it.
#[cube(launch, launch_unchecked)]
pub fn filter_causal<N: Size>(
    input: &[Vector<f32, N>], table: &[f32], saved_states: &mut [Vector<f32, N>], output: &mut [Vector<f32, N>],
    args: &CausalArgs, #[comptime] section_count: usize, #[comptime] mapping: WorkMapping,
) {
    let vector = get_item_index(mapping);
    if vector < args.pitch {
        let baseline_index = 2 * section_count * args.pitch + vector;
        if args.is_first != 0 {
            saved_states[baseline_index] = input[vector];
        }
        let mut cascade = Cascade::<N>::init_steady_state(table, saved_states[baseline_index], section_count);
        if args.is_first == 0 {
            #[unroll]
            for state in 0..comptime![2 * section_count] {
                cascade.states[state] = saved_states[state * args.pitch + vector];
            }
        }
        for row in 0..args.row_count {
            output[row * args.pitch + vector] = cascade.filter_sample(input[row * args.pitch + vector], section_count);
        }
        #[unroll]
        for state in 0..comptime![2 * section_count] {
            saved_states[state * args.pitch + vector] = cascade.states[state];
        }
    }
}

/// The input and the chunks of a zero-phase filter. A position is a row index in the padded input.
#[derive(CubeLaunch, CubeType)]
pub struct ChunkLayout {
    pub row_count: usize,
    /// Samples per input row.
    pub stride: usize,
    /// Vectors per output row.
    pub pitch: usize,
    /// Rows of odd reflection at each end of the input.
    pub padding: usize,
    /// The output has the positions `start..end`.
    pub start: usize,
    pub end: usize,
    /// Positions per item.
    pub chunk_len: usize,
    /// Samples after which the initial state is negligible. It is at least `padding`.
    pub settling_len: usize,
}
