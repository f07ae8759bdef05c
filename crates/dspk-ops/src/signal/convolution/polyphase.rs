use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::signal::polyphase::{LOAD_UNROLL, PhaseLayoutLaunch, convolve_polyphase};
use num_integer::gcd;

use super::layout::{ConvolutionArgs, GroupLayout};
use crate::{launch::launch, tuning::signal::*};

/// Direct convolution, with a banded table of weights for each phase.
#[derive(Clone)]
pub(super) struct Polyphase {
    window_offsets: Buffer<u32>,
    weights: Buffer<f32>,
}

impl Polyphase {
    pub fn new(device: &Device, taps: &[f64], up: usize, down: usize) -> Result<(Self, GroupLayout)> {
        let is_cpu = device.capabilities().cpu_core_count.is_some();
        let group_len = if is_cpu { POLYPHASE_CPU_GROUP_LEN } else { POLYPHASE_GPU_GROUP_LEN };
        let (half, phase_count) = ((taps.len() - 1) / 2, up / gcd(up, group_len));
        let window = (((group_len - 1) * down + taps.len() - 1) / up + 1).next_multiple_of(LOAD_UNROLL);
        device.check_loop_iterations(window / LOAD_UNROLL + 1)?;
        let layout =
            GroupLayout { up, down, window_len: window, group_len, phase_count, tail_len: taps.len() - 1 - half };
        let (mut offsets, mut weights) = (Vec::new(), Vec::with_capacity(phase_count * (window + 1) * group_len));
        for phase in 0..phase_count {
            let (start, mut sums) = (layout.get_window_start(phase as u64), vec![0.0; group_len]);
            for row in (start..).take(window) {
                for (output, sum) in (phase * group_len..).zip(&mut sums) {
                    let tap = (output * down + half) as i128 - row * up as i128;
                    let weight = usize::try_from(tap).ok().and_then(|tap| taps.get(tap)).unwrap_or(&0.0);
                    *sum += weight;
                    weights.push(*weight as f32);
                }
            }
            weights.extend(sums.iter().map(|&sum| sum as f32));
            offsets.push((start - layout.get_window_start(0)) as u32);
        }
        Ok((Self { window_offsets: device.upload_vector(&offsets)?, weights: device.upload_vector(&weights)? }, layout))
    }

    pub fn launch(&self, args: ConvolutionArgs, layout: &GroupLayout) {
        let (device, capabilities) = (args.input.device(), args.input.device().capabilities());
        let &GroupLayout { up, down, window_len: window, group_len, phase_count, .. } = layout;
        let period = phase_count * group_len * down / up;
        let geometry = LaunchGeometry::with_unit_per_item(capabilities, args.group_count * args.view.pitch);
        // In bounds: the kernel clamps its rows to the block, and the tables cover every phase.
        launch!(
            device,
            geometry,
            convolve_polyphase(
                args.width,
                if capabilities.cpu_core_count.is_some() { 1 } else { capabilities.get_vector_width(size_of::<f32>()) },
                args.input.as_arg(),
                self.weights.as_arg(),
                self.window_offsets.as_arg(),
                args.output.as_arg(),
                args.view,
                PhaseLayoutLaunch { window_len: window, phase_count, first_phase: args.first_phase, period },
                group_len,
                geometry.mapping,
            )
        );
    }
}
