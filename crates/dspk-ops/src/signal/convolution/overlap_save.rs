use std::f64::consts::TAU;

use dspk_core::{Buffer, Capabilities, Device, LaunchGeometry, Result};
use dspk_kernels::signal::overlap_save::{FFT_SIZE, FftLayout, PartitionsLaunch, convolve_overlap_save};
use num_complex::Complex64;

use super::layout::{ConvolutionArgs, GroupLayout};
use crate::{launch::launch, tuning::signal::*};

/// The shared memory of one channel's FFT, and its units on a GPU: one for each radix-16 butterfly.
const FFT_BYTES: usize = 2 * FFT_SIZE * size_of::<f32>();
const UNITS_PER_FFT: usize = FFT_SIZE / 16;

/// Partitioned FFT convolution.
#[derive(Clone)]
pub(super) struct OverlapSave {
    /// Taps per partition.
    tap_count: usize,
    twiddles: Buffer<f32>,
    spectra: Buffer<f32>,
    gains: Buffer<f32>,
}

impl OverlapSave {
    pub fn is_supported(capabilities: &Capabilities) -> bool {
        capabilities.cpu_core_count.is_some()
            || (capabilities.shared_bytes >= FFT_BYTES && capabilities.max_unit_count >= UNITS_PER_FFT)
    }

    pub fn new(device: &Device, taps: &[f64]) -> Result<(Self, GroupLayout)> {
        // Up to this length, one partition with a short hop needs fewer FFTs than two with a longer hop.
        let partition_count = if taps.len() <= 2 * FFT_SIZE / 3 { 1 } else { taps.len().div_ceil(FFT_SIZE / 2) };
        let (tap_count, radix) = (taps.len().div_ceil(partition_count), select_layout(device.capabilities(), 1).radix);
        let hop = FFT_SIZE + 1 - tap_count;
        let window = (partition_count - 1) * tap_count + hop + FFT_SIZE;
        let tail_len = partition_count * tap_count - 1 - (taps.len() - 1) / 2;

        let mut twiddles = vec![Complex64::ZERO; 2 * FFT_SIZE];
        for span in std::iter::successors(Some(FFT_SIZE), |span| Some(span / radix)).take_while(|&span| span > radix) {
            for (index, twiddle) in twiddles[span..2 * span].iter_mut().enumerate() {
                let frequency = (index / (span / radix)).reverse_bits() >> (usize::BITS - radix.ilog2());
                *twiddle = compute_twiddle(frequency * (index % (span / radix)), span);
            }
        }
        let to_spectrum = |partition: &[f64]| {
            let (spectrum, stride) = (compute_bit_reversed_fft(partition), FFT_SIZE / radix);
            (0..FFT_SIZE).map(move |index| spectrum[index % stride * radix + index / stride] / FFT_SIZE as f64)
        };
        let upload_complex = |values: Vec<Complex64>| {
            device.upload_vector(&values.iter().flat_map(|z| [z.re as f32, z.im as f32]).collect::<Vec<_>>())
        };
        let twiddles = upload_complex(twiddles)?;
        let spectra = upload_complex(taps.chunks(tap_count).flat_map(to_spectrum).collect())?;
        let gains: Vec<_> = taps.chunks(tap_count).map(|partition| partition.iter().sum::<f64>() as f32).collect();
        assert_eq!(gains.len(), partition_count);
        let plan = Self { tap_count, twiddles, spectra, gains: device.upload_vector(&gains)? };
        Ok((plan, GroupLayout { up: 1, down: 1, window_len: window, group_len: 2 * hop, phase_count: 1, tail_len }))
    }

    pub fn launch(&self, args: ConvolutionArgs) -> Result<()> {
        let (device, capabilities) = (args.input.device(), args.input.device().capabilities());
        let layout = select_layout(capabilities, args.view.pitch);
        let item_count = args.group_count * args.view.pitch.div_ceil(layout.batch_len);
        let (geometry, core_count) = match capabilities.cpu_core_count {
            Some(core_count) => (LaunchGeometry::with_unit_per_item(capabilities, item_count), core_count),
            None => (LaunchGeometry::from_cube_count(capabilities, item_count, layout.unit_count), 0),
        };
        let scratch = Buffer::<f32>::empty(device, &[core_count, 2 * FFT_SIZE, args.width])?;
        // In bounds: the kernel clamps its rows to the block, the tables are for this radix, and each core has scratch.
        launch!(
            device,
            geometry,
            convolve_overlap_save(
                args.width,
                args.input.as_arg(),
                self.twiddles.as_arg(),
                self.spectra.as_arg(),
                self.gains.as_arg(),
                args.output.as_arg(),
                scratch.as_arg(),
                args.view,
                PartitionsLaunch { count: self.gains.len(), tap_count: self.tap_count },
                layout,
                geometry.mapping,
            )
        );
        Ok(())
    }
}

fn select_layout(capabilities: &Capabilities, pitch: usize) -> FftLayout {
    if capabilities.cpu_core_count.is_some() {
        return FftLayout { radix: 8, batch_len: 1, unit_count: 1 };
    }
    // A cube with more channels uses more of each cache line that it loads.
    let capacity = 1 << (capabilities.shared_bytes / FFT_BYTES).ilog2();
    let batch_len = pitch.next_power_of_two().min(capacity).min(FFT_MAX_BATCH_LEN);
    let unit_count = (UNITS_PER_FFT * batch_len).min(FFT_MAX_UNIT_COUNT).min(1 << capabilities.max_unit_count.ilog2());
    FftLayout { radix: 16, batch_len, unit_count }
}

/// exp(−2πi `k` / `n`).
fn compute_twiddle(k: usize, n: usize) -> Complex64 {
    Complex64::cis(-TAU * k as f64 / n as f64)
}

/// The FFT of the zero-padded `taps`, in bit-reversed order.
fn compute_bit_reversed_fft(taps: &[f64]) -> Vec<Complex64> {
    let mut points: Vec<_> = (0..FFT_SIZE).map(|index| Complex64::from(taps.get(index).unwrap_or(&0.0))).collect();
    for span in (1..=FFT_SIZE.ilog2()).rev().map(|level| 1 << level) {
        for (lows, highs) in points.chunks_mut(span).map(|chunk| chunk.split_at_mut(span / 2)) {
            for (k, (low, high)) in lows.iter_mut().zip(highs).enumerate() {
                (*low, *high) = (*low + *high, (*low - *high) * compute_twiddle(k, span));
            }
        }
    }
    points
}
