//! Fractional delay: a short centred FIR filter with separate taps for each channel.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::get_item_index;

/// Output rows per item, which share each load of a tap.
pub const ROWS_PER_ITEM: usize = 8;

#[derive(CubeLaunch, CubeType)]
pub struct DelayArgs {
    pub row_count: usize,
    pub pitch: usize,
    pub radius: usize,
}

/// y(t) = x₀ + Σₖ tapsₖ (x(t + k − `radius`) − x₀), with rows clamped to the block. The taps sum to 1, so subtracting
/// the item's first sample x₀ only keeps a DC offset out of the rounding error.
#[cube(launch, launch_unchecked)]
pub fn apply_delays<N: Size>(
    input: &[Vector<f32, N>], taps: &[Vector<f32, N>], output: &mut [Vector<f32, N>], args: &DelayArgs,
    #[comptime] mapping: WorkMapping,
) {
    let vector = get_item_index(mapping) % args.pitch;
    let first_row = get_item_index(mapping) / args.pitch * ROWS_PER_ITEM;
    if first_row < args.row_count {
        let baseline = input[first_row * args.pitch + vector];
        let mut sums = Array::<Vector<f32, N>>::new(ROWS_PER_ITEM);
        #[unroll]
        for i in 0..ROWS_PER_ITEM {
            sums[i] = Vector::new(0.0f32);
        }
        for tap in 0..2 * args.radius + 1 {
            let weight = taps[tap * args.pitch + vector];
            #[unroll]
            for i in 0..ROWS_PER_ITEM {
                let row = min(max(first_row + i + tap, args.radius) - args.radius, args.row_count - 1);
                sums[i] = fma(weight, input[row * args.pitch + vector] - baseline, sums[i]);
            }
        }
        #[unroll]
        for i in 0..ROWS_PER_ITEM {
            if first_row + i < args.row_count {
                output[(first_row + i) * args.pitch + vector] = baseline + sums[i];
            }
        }
    }
}
