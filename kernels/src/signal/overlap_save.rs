//! Long FIR filters, by overlap-save with a fixed FFT size.
//!
//! The real and imaginary parts are two consecutive segments of one channel, so no rounding error crosses channels.
//! The spectrum stays in bit-reversed order, which is the input order of the inverse FFT. A filter that is too long for
//! one FFT is split into partitions, whose outputs are summed.

use std::f64::consts::PI;

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use super::polyphase::{BlockView, clamp_to_block, load_or_zero};
use crate::components::indexing::get_item_index;

pub const FFT_SIZE: usize = 4096;

type Pair = Const<2>;

/// The mapping of units to FFTs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FftLayout {
    /// Points per butterfly: 8 or 16.
    pub radix: usize,
    /// Vectors of channels per item.
    pub batch_len: usize,
    /// Units per item: one CPU core, or a cube that uses shared memory.
    pub unit_count: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct Partitions {
    pub count: usize,
    /// Taps per partition. A segment yields `FFT_SIZE` + 1 − `tap_count` outputs.
    pub tap_count: usize,
}

/// The `radix` points in a unit's registers.
#[derive(CubeType)]
struct Butterfly<N: Size> {
    re: Array<Vector<f32, N>>,
    im: Array<Vector<f32, N>>,
}

#[cube]
impl<N: Size> Butterfly<N> {
    fn multiply_point(&mut self, #[comptime] k: usize, factor_re: f32, factor_im: f32) {
        let re = self.re[k];
        let im = self.im[k];
        self.re[k] = fma(re, Vector::new(factor_re), im * Vector::new(-factor_im));
        self.im[k] = fma(re, Vector::new(factor_im), im * Vector::new(factor_re));
    }

    /// Multiplies point `k` by exp(−iπ `step` / `half`), or by its conjugate if `is_inverse`.
    fn apply_twiddle(
        &mut self, #[comptime] k: usize, #[comptime] step: usize, #[comptime] half: usize, #[comptime] is_inverse: bool,
    ) {
        if comptime![2 * step == half] {
            let re = self.re[k];
            let im = self.im[k];
            self.re[k] = if comptime![is_inverse] { -im } else { im };
            self.im[k] = if comptime![is_inverse] { re } else { -re };
        } else if comptime![step > 0] {
            let angle = comptime![step as f64 / half as f64 * if is_inverse { PI } else { -PI }];
            self.multiply_point(k, f32::new(comptime![angle.cos() as f32]), f32::new(comptime![angle.sin() as f32]));
        }
    }

    /// The unnormalised FFT from natural to bit-reversed order, or its inverse.
    fn compute_fft(&mut self, #[comptime] radix: usize, #[comptime] is_inverse: bool) {
        #[unroll]
        for level in 0..comptime![radix.ilog2() as usize] {
            let half = comptime![if is_inverse { 1usize << level } else { radix >> (level + 1) }];
            #[unroll]
            for pair in 0..comptime![radix / 2] {
                let step = comptime![pair % half];
                let low = comptime![2 * pair - step];
                let high = comptime![low + half];
                if comptime![is_inverse] {
                    self.apply_twiddle(high, step, half, is_inverse);
                }
                let re = self.re[high];
                let im = self.im[high];
                self.re[high] = self.re[low] - re;
                self.im[high] = self.im[low] - im;
                self.re[low] += re;
                self.im[low] += im;
                if comptime![!is_inverse] {
                    self.apply_twiddle(high, step, half, is_inverse);
                }
            }
        }
    }

    /// Multiplies each point k in `first..radix` by `factors[offset + k * stride]`, or by its conjugate.
    fn apply_factors(
        &mut self, factors: &[Vector<f32, Pair>], offset: usize, #[comptime] stride: usize, #[comptime] first: usize,
        #[comptime] radix: usize, #[comptime] is_conjugated: bool,
    ) {
        #[unroll]
        for k in first..radix {
            let factor = factors[offset + k * stride];
            let im = factor.extract(1usize);
            self.multiply_point(k, factor.extract(0usize), if comptime![is_conjugated] { -im } else { im });
        }
    }
}

/// The scratch index of the real part of `point`. In shared memory it is swizzled, to avoid bank conflicts.
#[cube]
fn get_scratch_index(point: usize, #[comptime] layout: FftLayout) -> usize {
    if comptime![layout.unit_count == 1] {
        UNIT_POS as usize * 2 * FFT_SIZE + 2 * point
    } else {
        (point ^ (point / layout.radix % layout.radix)) * layout.batch_len + UNIT_POS as usize % layout.batch_len
    }
}

/// Filters both segments of `group` for one `vector` of channels, which may be past the end of the row.
#[cube]
fn filter_group<N: Size>(
    input: &[Vector<f32, N>], twiddles: &[Vector<f32, Pair>], spectra: &[Vector<f32, Pair>], gains: &[f32],
    output: &mut [Vector<f32, N>], scratch: &mut [Vector<f32, N>], group: usize, vector: usize, view: &BlockView,
    partitions: &Partitions, #[comptime] layout: FftLayout,
) {
    let radix = comptime![layout.radix];
    let middle_pass = comptime![(FFT_SIZE.ilog2() / radix.ilog2()) as usize - 1];
    let im_offset = comptime![if layout.unit_count == 1 { 1 } else { FFT_SIZE * layout.batch_len }];
    let unit = if comptime![layout.unit_count == 1] { 0usize.runtime() } else { UNIT_POS as usize / layout.batch_len };
    let clamped = min(vector, view.pitch - 1);
    let hop = FFT_SIZE + 1 - partitions.tap_count;
    let mut points = Butterfly::<N> { re: Array::new(radix), im: Array::new(radix) };
    for partition in 0..partitions.count {
        let start = view.window_start + group * 2 * hop + (partitions.count - 1 - partition) * partitions.tap_count;
        // Subtracting each segment's first row keeps a DC offset out of the rounding error.
        let baseline_re = input[clamp_to_block(start, view) * view.pitch + clamped];
        let baseline_im = input[clamp_to_block(start + hop, view) * view.pitch + clamped];
        // The forward FFT's passes have decreasing spans. The middle pass ends it, applies the filter's spectrum and
        // starts the inverse FFT.
        #[unroll]
        for pass in 0..comptime![2 * middle_pass + 1] {
            let span = comptime![FFT_SIZE / radix.pow(pass.min(2 * middle_pass - pass) as u32)];
            let stride = comptime![span / radix];
            let butterfly_count = comptime![FFT_SIZE / radix];
            for butterfly in range_stepped(unit, butterfly_count, comptime![layout.unit_count / layout.batch_len]) {
                let first = butterfly / stride * span + butterfly % stride;
                #[unroll]
                for k in 0..radix {
                    let point = first + k * stride;
                    if comptime![pass == 0] {
                        points.re[k] = load_or_zero::<N>(input, start + point, clamped, view) - baseline_re;
                        points.im[k] = load_or_zero::<N>(input, start + hop + point, clamped, view) - baseline_im;
                    } else {
                        points.re[k] = scratch[get_scratch_index(point, layout)];
                        points.im[k] = scratch[get_scratch_index(point, layout) + im_offset];
                    }
                }
                if comptime![pass <= middle_pass] {
                    points.compute_fft(radix, false);
                }
                if comptime![pass == middle_pass] {
                    let offset = partition * FFT_SIZE + butterfly;
                    points.apply_factors(spectra, offset, butterfly_count, 0usize, radix, false);
                } else {
                    let offset = span + butterfly % stride;
                    points.apply_factors(twiddles, offset, stride, 1usize, radix, comptime![pass > middle_pass]);
                }
                if comptime![pass >= middle_pass] {
                    points.compute_fft(radix, true);
                }
                #[unroll]
                for k in 0..radix {
                    let point = first + k * stride;
                    if comptime![pass < 2 * middle_pass] {
                        scratch[get_scratch_index(point, layout)] = points.re[k];
                        scratch[get_scratch_index(point, layout) + im_offset] = points.im[k];
                    } else if point + 1 >= partitions.tap_count && vector == clamped {
                        let row = group * 2 * hop + point + 1 - partitions.tap_count;
                        let gain = Vector::<f32, N>::new(gains[partition]);
                        add_output(output, fma(gain, baseline_re, points.re[k]), row, vector, partition, view);
                        add_output(output, fma(gain, baseline_im, points.im[k]), row + hop, vector, partition, view);
                    }
                }
            }
            if comptime![layout.unit_count > 1] {
                sync_cube();
            }
        }
    }
}

/// Adds one partition's `value` to an output. This needs no atomic: the same unit has `row` in every partition.
#[cube]
fn add_output<N: Size>(
    output: &mut [Vector<f32, N>], value: Vector<f32, N>, row: usize, vector: usize, partition: usize, view: &BlockView,
) {
    if row >= view.output_start && row < view.output_end {
        let index = (row - view.output_start) * view.pitch + vector;
        let mut sum = value;
        if partition > 0 {
            sum += output[index];
        }
        output[index] = sum;
    }
}

/// An item is a group of two segments, for `batch_len` vectors of channels.
///
/// The twiddles of the pass over a span start at index span, with shape (radix, span / radix). `spectra` has shape
/// (partitions, radix, `FFT_SIZE` / radix), and `gains` has each partition's DC gain. A CPU core has 2 `FFT_SIZE`
/// vectors of `scratch`.
#[cube(launch, launch_unchecked)]
pub fn convolve_overlap_save<N: Size>(
    input: &[Vector<f32, N>], twiddles: &[Vector<f32, Pair>], spectra: &[Vector<f32, Pair>], gains: &[f32],
    output: &mut [Vector<f32, N>], scratch: &mut [Vector<f32, N>], view: &BlockView, partitions: &Partitions,
    #[comptime] layout: FftLayout, #[comptime] mapping: WorkMapping,
) {
    let item = if comptime![layout.unit_count == 1] { get_item_index(mapping) } else { CUBE_POS };
    let batch_count = view.pitch.div_ceil(layout.batch_len);
    let group = item / batch_count;
    let vector = item % batch_count * layout.batch_len + UNIT_POS as usize % layout.batch_len;
    if group * 2 * (FFT_SIZE + 1 - partitions.tap_count) < view.output_end {
        if comptime![layout.unit_count == 1] {
            filter_group(input, twiddles, spectra, gains, output, scratch, group, vector, view, partitions, layout);
        } else {
            let mut shared = Shared::<[Vector<f32, N>]>::new_slice(comptime![2 * FFT_SIZE * layout.batch_len]);
            filter_group(input, twiddles, spectra, gains, output, &mut shared, group, vector, view, partitions, layout);
        }
    }
}
