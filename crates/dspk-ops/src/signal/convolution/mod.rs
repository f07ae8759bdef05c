//! The convolution behind FIR filters and resampling.

mod layout;
mod overlap_save;
mod polyphase;

use std::ops::Range;

use dspk_core::{Buffer, Device, Error, Result, checks::check_finite};
use dspk_kernels::signal::polyphase::BlockViewLaunch;

use self::{
    layout::{ConvolutionArgs, GroupLayout},
    overlap_save::OverlapSave,
    polyphase::Polyphase,
};
use super::block::{create_block, get_block_shape, get_cpu_vector_width, get_row_vector_width};
use crate::tuning::signal::FIR_MAX_DIRECT_TAP_COUNT;

/// `y[m] = Σᵢ taps[m down − i up + half] x[i]`, where half is (taps − 1) / 2 and x is zero outside the signal.
///
/// Output groups are aligned to the start of the signal, so the result is bitwise independent of the block boundaries.
#[derive(Clone)]
pub(crate) struct Convolution {
    pub layout: GroupLayout,
    pub designed_rate: Option<f64>,
    device: Device,
    schedule: Schedule,
}

#[derive(Clone)]
enum Schedule {
    Polyphase(Polyphase),
    OverlapSave(OverlapSave),
}

impl Convolution {
    /// `taps` is not empty, and `up` and `down` are coprime.
    pub fn new(device: &Device, taps: &[f64], up: usize, down: usize) -> Result<Self> {
        check_finite("the list of taps", taps.iter().copied())?;
        if !(taps.iter().map(|tap| tap.abs()).sum::<f64>() as f32).is_finite() {
            return Err(Error::Overflow { name: "the sum of the taps' magnitudes".into(), float_type: "float32" });
        }
        let is_long = up == down && taps.len() > FIR_MAX_DIRECT_TAP_COUNT;
        let (schedule, layout) = if is_long && OverlapSave::is_supported(device.capabilities()) {
            OverlapSave::new(device, taps).map(|(plan, layout)| (Schedule::OverlapSave(plan), layout))?
        } else {
            Polyphase::new(device, taps, up, down).map(|(plan, layout)| (Schedule::Polyphase(plan), layout))?
        };
        Ok(Self { layout, designed_rate: None, device: device.clone(), schedule })
    }

    pub fn uses_fft(&self) -> bool {
        matches!(self.schedule, Schedule::OverlapSave(_))
    }

    /// The input range that `outputs` depend on. It may extend past the end of the signal.
    pub fn get_input_range(&self, outputs: &Range<u64>) -> Range<u64> {
        let get_start = |output: u64| self.layout.get_window_start(output / self.layout.group_len as u64);
        get_start(outputs.start).max(0) as u64..(get_start(outputs.end - 1) + self.layout.window_len as i128) as u64
    }

    /// The output for a complete signal.
    pub fn apply(&self, block: &Buffer<f32>) -> Result<Buffer<f32>> {
        let [row_count, _] = get_block_shape(block, &self.device)?;
        self.apply_within(block, 0, &(0..compute_resampled_length(row_count as u64, self.layout.up, self.layout.down)))
    }

    /// Computes `outputs` from an `input` that starts at `first_sample`, and has all samples that they depend on.
    pub fn apply_within(&self, input: &Buffer<f32>, first_sample: u64, outputs: &Range<u64>) -> Result<Buffer<f32>> {
        let (layout, output_len) = (&self.layout, (outputs.end - outputs.start) as usize);
        let [row_count, channel_count] = get_block_shape(input, &self.device)?;
        create_block(&self.device, [output_len, channel_count], |output| {
            assert!(row_count > 0);
            let first_group = outputs.start / layout.group_len as u64;
            let first_phase = (first_group % layout.phase_count as u64) as usize;
            let offset = i128::from(first_sample) - layout.get_window_start(first_group - first_phase as u64);
            let [block_start, window_start] = [offset, -offset].map(|position| position.max(0) as usize);
            let output_start = (outputs.start % layout.group_len as u64) as usize;
            let width = match &self.schedule {
                Schedule::Polyphase(_) => get_row_vector_width(&self.device, channel_count),
                Schedule::OverlapSave(_) => get_cpu_vector_width(&self.device, channel_count),
            };
            let (pitch, output_end) = (channel_count / width, output_start + output_len);
            let view = BlockViewLaunch { row_count, pitch, block_start, window_start, output_start, output_end };
            let group_count = output_end.div_ceil(layout.group_len);
            let args = ConvolutionArgs { input, output, view, width, group_count, first_phase };
            match &self.schedule {
                Schedule::Polyphase(plan) => plan.launch(args, layout),
                Schedule::OverlapSave(plan) => plan.launch(args)?,
            }
            Ok(())
        })
    }
}

/// ⌈`input_len` × `up` / `down`⌉, saturated.
pub(crate) fn compute_resampled_length(input_len: u64, up: usize, down: usize) -> u64 {
    (u128::from(input_len) * up as u128).div_ceil(down as u128).try_into().unwrap_or(u64::MAX)
}
