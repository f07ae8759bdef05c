//! A channel matrix on tensor cores.
//!
//! A cube processes its rows in double-buffered steps. Producer planes split a window of the inputs into f16 fragments
//! in shared memory, while consumer planes multiply the previous step's. Each run of each row is scaled separately, so
//! no bit depends on other rows. Samples too small for their run's scale are deferred to a further pass.

use cubecl::prelude::*;

use crate::components::{
    float_bits::get_magnitude,
    indexing::assume_in_bounds,
    reduction::{reduce_max_plane, reduce_max_units},
    split_f16::{
        F16Fragment, MMA_DEPTH, MMA_WIDTH, PLANE_SIZE, Quad, get_f16_inverse_scale, get_f16_scale, get_plane_index,
        make_zero_quads, multiply_fragments, split_to_f16,
    },
};

/// The factor that gives the trailing part of a sample the exponent range of the leading part.
const TRAILING_SCALE: u32 = 2048;

/// Binary exponents, from the maximum down, that keep full precision. Weights have no `TRAILING_SCALE`.
const SAMPLE_EXPONENT_RANGE: u32 = 28;
pub const WEIGHT_EXPONENT_RANGE: u32 = 18;

/// Planes per cube, and the consumers among them.
pub const PLANE_COUNT: usize = 16;
const CONSUMER_COUNT: usize = 12;

/// Groups of eight rows per step, and rows per step.
const OCTET_COUNT: usize = 6;
pub const STEP_ROWS: usize = 8 * OCTET_COUNT;

/// Runs that a plane loads before it uses any, to overlap their latencies. A longer window is a multiple of it.
pub const LOAD_UNROLL: usize = 6;

/// Shared memory per run of a window: the fragments and the scale of each row of two steps.
pub const RUN_BYTES: usize = 2 * STEP_ROWS * (4 * MMA_DEPTH + 4);

#[derive(CubeLaunch, CubeType)]
pub struct MmaArgs {
    pub row_count: usize,
    pub rows_per_cube: usize,
    pub input_pitch: usize,
    pub output_pitch: usize,
    pub window_count: usize,
}

/// One pass over one window of the rows from `first` on, in a cube whose rows end at `end`. In shared memory it has a
/// chunk for each run of each octet, from chunk `offset` on.
#[derive(CubeType, CubeTypeMut)]
struct Step {
    first: usize,
    end: usize,
    window: usize,
    pass: u32,
    offset: usize,
}

/// A window has `run_count` runs of [`MMA_DEPTH`] inputs. `entry_offsets` delimits the entries of each window of each
/// tile of [`MMA_WIDTH`] outputs. An entry has a run within its window in `run_indices`, eight fragments per unit in
/// `weights`, and the reciprocal of their scale in `inverse_scales`.
#[cube(launch, launch_unchecked)]
pub fn multiply_mma(
    input: &[Vector<f32, Const<4>>], entry_offsets: &[u32], run_indices: &[u32], inverse_scales: &[f32],
    weights: &[Vector<u32, Const<4>>], output: &mut [Vector<f32, Const<4>>], args: &MmaArgs,
    #[comptime] run_count: usize,
) {
    let chunk_count = comptime![run_count * OCTET_COUNT];
    let mut fragments = Shared::<[F16Fragment]>::new_slice(comptime![2 * chunk_count * 2 * PLANE_SIZE]);
    // The reciprocal of each row's scale in each chunk.
    let mut scales = Shared::<[f32]>::new_aligned_slice(comptime![2 * chunk_count * 8], 8usize);
    let plane = get_plane_index();
    let first = CUBE_POS * args.rows_per_cube;
    let end = min(first + args.rows_per_cube, args.row_count);
    let mut next = Step { first, end, window: 0usize, pass: 0u32, offset: 0usize };
    let mut ready = Step { first: end, end, window: 0usize, pass: 0u32, offset: 0usize };
    while min(next.first, ready.first) < end {
        // All planes are producers in the first step.
        let consumer_count = select(ready.first < end, CONSUMER_COUNT, 0usize);
        let mut is_deferred = false;
        if plane < consumer_count {
            for tile in range_stepped(plane, args.output_pitch.div_ceil(MMA_WIDTH / 4), CONSUMER_COUNT) {
                let start = entry_offsets[tile * args.window_count + ready.window] as usize;
                let stop = entry_offsets[tile * args.window_count + ready.window + 1] as usize;
                let is_first = ready.pass == 0 && start == entry_offsets[tile * args.window_count] as usize;
                if start < stop || is_first && ready.window + 1 == args.window_count {
                    let mut sums = make_zero_quads(2 * OCTET_COUNT);
                    for entry in start..stop {
                        let (run, factor) = (run_indices[entry] as usize, inverse_scales[entry]);
                        add_entry(&mut sums, weights, entry, factor, &fragments, &scales, run, &ready, run_count);
                    }
                    accumulate_output(output, &sums, tile, is_first, &ready, args);
                }
            }
        } else if next.first < end {
            let batch = comptime![run_count.min(LOAD_UNROLL)];
            let batch_count = comptime![chunk_count / batch];
            for index in range_stepped(plane - consumer_count, batch_count.runtime(), PLANE_COUNT - consumer_count) {
                is_deferred |= split_chunks(input, &mut fragments, &mut scales, index, &next, args, run_count, batch);
            }
        }
        let any_deferred = reduce_max_units::<u32>(u32::cast_from(is_deferred), PLANE_COUNT * PLANE_SIZE, PLANE_SIZE);
        let is_unfinished = plane_broadcast(any_deferred, 0u32) != 0;
        ready.first = next.first;
        ready.window = next.window;
        ready.pass = next.pass;
        ready.offset = next.offset;
        next.offset = chunk_count - next.offset;
        next.pass = select(is_unfinished, next.pass + 1, 0u32);
        next.window += usize::cast_from(!is_unfinished);
        if next.window == args.window_count {
            next.window = 0usize;
            next.first += STEP_ROWS;
        }
    }
}

/// Splits batch `index` of a step's chunks into `fragments`. Returns whether this unit deferred any sample.
#[cube]
fn split_chunks(
    input: &[Vector<f32, Const<4>>], fragments: &mut Shared<[F16Fragment]>, scales: &mut Shared<[f32]>, index: usize,
    step: &Step, args: &MmaArgs, #[comptime] run_count: usize, #[comptime] batch_len: usize,
) -> bool {
    let unit = UNIT_POS as usize % PLANE_SIZE;
    let row = min(step.first + index * batch_len / run_count * 8 + unit / 4, step.end - 1) * args.input_pitch;
    let start = row + (step.window * run_count + index * batch_len % run_count) * (MMA_DEPTH / 4) + unit % 4;
    let mut loaded = Array::<Quad>::new(comptime![2 * batch_len]);
    #[unroll]
    for half in 0..comptime![2 * batch_len] {
        loaded[half] = input[min(start + 4 * half, row + args.input_pitch - 1)];
    }
    let mut is_deferred = false;
    #[unroll]
    for run in 0..batch_len {
        let (first_four, last_four) = (loaded[2 * run], loaded[2 * run + 1]);
        let magnitudes = (get_magnitude::<f32, Const<4>>(first_four), get_magnitude::<f32, Const<4>>(last_four));
        let larger = max(magnitudes.0, magnitudes.1);
        // Zero wraps, so that it is never the minimum.
        let smaller = min(magnitudes.0 - Vector::new(1u32), magnitudes.1 - Vector::new(1u32));
        let mut max_magnitude = larger.extract(0usize);
        let mut min_magnitude = smaller.extract(0usize);
        #[unroll]
        for lane in 1..4usize {
            max_magnitude = max(max_magnitude, larger.extract(lane));
            min_magnitude = min(min_magnitude, smaller.extract(lane));
        }
        // This pass covers the biased exponents `floor..ceiling`.
        let exponent_shift = step.pass * SAMPLE_EXPONENT_RANGE;
        let ceiling = max((reduce_max_plane::<u32>(max_magnitude, 4usize) >> 23) + 1, exponent_shift) - exponent_shift;
        let floor = max(ceiling, SAMPLE_EXPONENT_RANGE) - SAMPLE_EXPONENT_RANGE;
        is_deferred |= min_magnitude < floor << 23;
        let (low, span) = (Vector::new(floor << 23), Vector::new((ceiling - floor) << 23));
        let exponent = max(ceiling, 1u32) - 1;
        let (factor, zero) = (Vector::new(get_f16_scale(exponent)), Vector::new(0.0f32));
        let (leading, trailing) = split_to_f16(
            select_many((magnitudes.0 - low).less_than(&span), first_four * factor, zero),
            select_many((magnitudes.1 - low).less_than(&span), last_four * factor, zero),
            TRAILING_SCALE,
        );
        let chunk = step.offset + index * batch_len + run;
        fragments[chunk * 2 * PLANE_SIZE + unit] = leading;
        fragments[(chunk * 2 + 1) * PLANE_SIZE + unit] = trailing;
        if unit % 4 == 0 {
            scales[chunk * 8 + unit / 4] = get_f16_inverse_scale(exponent);
        }
    }
    is_deferred
}

/// Adds one entry's products to `sums`, which has this group's four outputs for this member's two rows of each octet.
#[cube]
fn add_entry(
    sums: &mut Array<Quad>, weights: &[Vector<u32, Const<4>>], entry: usize, inverse_scale: f32,
    fragments: &Shared<[F16Fragment]>, scales: &Shared<[f32]>, run: usize, step: &Step, #[comptime] run_count: usize,
) {
    let unit = UNIT_POS as usize % PLANE_SIZE;
    let mut left = Array::<F16Fragment>::new(8usize);
    #[unroll]
    for fragment in 0..8usize {
        left[fragment] = weights[assume_in_bounds(entry * 8 * PLANE_SIZE + unit) + fragment * PLANE_SIZE];
    }
    let offset = assume_in_bounds((step.offset + run) * 2 * PLANE_SIZE + unit);
    let scale_offset = assume_in_bounds((step.offset + run) * 8 + unit % 4 * 2);
    #[unroll]
    for octet in 0..OCTET_COUNT {
        let leading = fragments[offset + 2 * octet * run_count * PLANE_SIZE];
        let trailing = fragments[offset + (2 * octet * run_count + 1) * PLANE_SIZE];
        let products = multiply_fragments(&left, leading, trailing, TRAILING_SCALE);
        #[unroll]
        for parity in 0..2usize {
            let factor = scales[scale_offset + 8 * octet * run_count + parity] * inverse_scale;
            sums[2 * octet + parity] = fma(products[parity], Vector::new(factor), sums[2 * octet + parity]);
        }
    }
}

/// Adds a step's `sums` to a `tile` of the output, or overwrites the tile if `is_first`.
#[cube]
fn accumulate_output(
    output: &mut [Vector<f32, Const<4>>], sums: &Array<Quad>, tile: usize, is_first: bool, step: &Step, args: &MmaArgs,
) {
    let unit = UNIT_POS as usize % PLANE_SIZE;
    let vector = tile * (MMA_WIDTH / 4) + unit / 4;
    let first = (step.first + unit % 4 * 2) * args.output_pitch + vector;
    let limit = select(vector < args.output_pitch, step.end * args.output_pitch, 0usize);
    #[unroll]
    for i in 0..2 * OCTET_COUNT {
        let offset = first + comptime![i / 2 * 8 + i % 2] * args.output_pitch;
        if offset < limit {
            let mut total = sums[i];
            if !is_first {
                total += output[offset];
            }
            output[offset] = total;
        }
    }
}
