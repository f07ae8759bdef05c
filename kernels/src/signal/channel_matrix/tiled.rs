//! A channel matrix in register tiles, without tensor cores.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::indexing::{assume_in_bounds, get_item_index};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Output rows per unit, which share its loads of the weights.
    pub height: usize,
    /// Vectors of outputs per tile, which share its loads of the samples.
    pub width: usize,
    /// Inputs per run, which are loaded as one vector. It divides the input count.
    pub run_len: usize,
    /// Consecutive units cover a panel of `panel_width` tiles, for `panel_height` groups of rows.
    pub panel_width: usize,
    pub panel_height: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct TiledArgs {
    pub row_count: usize,
    pub input_count: usize,
    pub output_count: usize,
    pub panel_count: usize,
    /// The maximum of `run_counts`.
    pub max_run_count: usize,
}

/// `run_indices` has shape (panels, `max_run_count`, `panel_width`), and `weights` has shape (panels, `max_run_count`,
/// `run_len`, `width`, `panel_width`). L is `run_len`. O is N, or 1 if N does not divide `output_count`.
#[cube(launch, launch_unchecked)]
pub fn multiply_tiled<N: Size, L: Size, O: Size>(
    input: &[Vector<f32, L>], run_counts: &[u32], run_indices: &[u32], weights: &[Vector<f32, N>],
    output: &mut [Vector<f32, O>], args: &TiledArgs, #[comptime] tiling: Tiling, #[comptime] mapping: WorkMapping,
) {
    let store_width = O::value().comptime();
    let (column, line) = (get_item_index(mapping) % tiling.panel_width, get_item_index(mapping) / tiling.panel_width);
    let panel = line / tiling.panel_height % args.panel_count;
    let row_group = line / tiling.panel_height / args.panel_count * tiling.panel_height + line % tiling.panel_height;
    let first_row = row_group * tiling.height;
    let tile = panel * tiling.panel_width + column;
    let entry_len = comptime![tiling.run_len * tiling.width];
    if first_row < args.row_count {
        let mut sums = Array::<Vector<f32, N>>::new(comptime![tiling.height * tiling.width]);
        let mut row_offsets = Array::<usize>::new(tiling.height);
        let mut factors = Array::<Vector<f32, N>>::new(entry_len);
        #[unroll]
        for i in 0..comptime![tiling.height * tiling.width] {
            sums[i] = Vector::new(0.0f32);
            let row = min(first_row + i / tiling.width, args.row_count - 1);
            row_offsets[i / tiling.width] = row * (args.input_count / tiling.run_len);
        }
        for entry in panel * args.max_run_count..panel * args.max_run_count + run_counts[tile] as usize {
            let run = run_indices[entry * tiling.panel_width + column] as usize;
            let base = assume_in_bounds(entry * entry_len * tiling.panel_width + column);
            #[unroll]
            for k in 0..entry_len {
                factors[k] = weights[base + k * tiling.panel_width];
            }
            #[unroll]
            for row in 0..tiling.height {
                let samples = input[row_offsets[row] + run];
                #[unroll]
                for k in 0..entry_len {
                    let i = comptime![row * tiling.width + k % tiling.width];
                    sums[i] = fma(factors[k], Vector::new(samples.extract(comptime![k / tiling.width])), sums[i]);
                }
            }
        }
        #[unroll]
        for i in 0..comptime![tiling.height * tiling.width] {
            let row = first_row + i / tiling.width;
            let channel = (tile * tiling.width + i % tiling.width) * N::value();
            if row < args.row_count && channel < args.output_count {
                if comptime![store_width > 1] {
                    output[(row * args.output_count + channel) / store_width] = Vector::<f32, O>::cast_from(sums[i]);
                } else {
                    #[unroll]
                    for lane in 0..N::value() {
                        if channel + lane < args.output_count {
                            output[row * args.output_count + channel + lane] = Vector::new(sums[i].extract(lane));
                        }
                    }
                }
            }
        }
    }
}
