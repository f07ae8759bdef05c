//! Splitting a symmetric CSR matrix into its strict triangles and its diagonal.

use cubecl::prelude::*;
use dspk_core::WorkMapping;

use crate::components::{
    float_bits::{get_magnitude, is_finite_scalar},
    indexing::{Single, get_item_index, get_lane_index, wrap_scalar},
};

/// A strict triangle of a batch of matrices in CSR. The columns of each row ascend.
#[derive(CubeLaunch, CubeType)]
pub struct CsrTriangle<F: Float> {
    pub row_offsets: Box<[u32]>,
    pub columns: Box<[u32]>,
    /// Shape (matrices, `entry_count`).
    pub values: Box<[F]>,
    pub row_count: usize,
    pub entry_count: usize,
    /// 0 for the lower triangle and `entry_count` for the upper, whose entries are numbered after it.
    pub entry_offset: usize,
}

/// The first index in `begin..end` whose key is at least `target`, or `end`. The search is exponential, so its
/// cost is logarithmic in the distance from `begin`.
#[cube]
pub fn find_lower_bound(keys: &[u32], begin: usize, end: usize, target: u32) -> usize {
    let mut low = begin;
    let mut probe = begin;
    while probe < end {
        if keys[probe] >= target {
            break;
        }
        low = probe + 1;
        probe += probe - begin + 1;
    }
    let mut high = min(probe, end);
    while low < high {
        let middle = low + (high - low) / 2;
        if keys[middle] < target {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// A symmetric pattern with a full diagonal, in elimination order.
#[derive(CubeLaunch, CubeType)]
pub struct CsrPattern {
    pub row_offsets: Box<[u32]>,
    pub columns: Box<[u32]>,
    /// The index of each entry in the caller's matrix, if the pattern is permuted.
    pub input_indices: Box<[u32]>,
    /// The row offsets of the strict lower triangle.
    pub lower_offsets: Box<[u32]>,
    pub row_count: usize,
}

/// The strict triangles of a [`CsrPattern`].
#[derive(CubeLaunch, CubeType)]
pub struct TrianglePatterns {
    pub lower_columns: Box<[u32]>,
    pub upper_columns: Box<[u32]>,
    /// For each upper entry, the index of its transpose in the lower triangle.
    pub transpose_indices: Box<[u32]>,
    /// The index in the caller's matrix of each lower, upper and diagonal entry, in that order.
    pub input_indices: Box<[u32]>,
}

/// Writes `split` and the row offsets of the upper triangle. A work item is a row.
#[cube(launch, launch_unchecked)]
pub fn split_pattern(
    pattern: &CsrPattern, split: &mut TrianglePatterns, upper_offsets: &mut [u32], #[comptime] is_permuted: bool,
    #[comptime] mapping: WorkMapping,
) {
    let row = get_item_index(mapping);
    if row < pattern.row_count {
        let triangle_len = pattern.lower_offsets[pattern.row_count] as usize;
        let begin = pattern.row_offsets[row] as usize;
        let end = pattern.row_offsets[row + 1] as usize;
        let lower_begin = pattern.lower_offsets[row] as usize;
        let diagonal = begin + pattern.lower_offsets[row + 1] as usize - lower_begin;
        let upper_begin = begin - row - lower_begin;
        for entry in range_stepped(begin + get_lane_index(mapping.lane_count), end, mapping.lane_count) {
            let column = pattern.columns[entry];
            let input_index = if comptime![is_permuted] { pattern.input_indices[entry] } else { entry as u32 };
            if entry < diagonal {
                split.lower_columns[lower_begin + entry - begin] = column;
                split.input_indices[lower_begin + entry - begin] = input_index;
            } else if entry > diagonal {
                let upper_entry = upper_begin + entry - diagonal - 1;
                let other_begin = pattern.row_offsets[column as usize];
                let other_end = pattern.row_offsets[column as usize + 1] as usize;
                let transpose = find_lower_bound(&pattern.columns, other_begin as usize, other_end, row as u32) as u32;
                split.upper_columns[upper_entry] = column;
                split.transpose_indices[upper_entry] = pattern.lower_offsets[column as usize] + transpose - other_begin;
                split.input_indices[triangle_len + upper_entry] = input_index;
            } else {
                split.input_indices[2 * triangle_len + row] = input_index;
                upper_offsets[row + 1] = (upper_begin + end - diagonal - 1) as u32;
                if row == 0 {
                    upper_offsets[0] = 0u32;
                }
            }
        }
    }
}

/// The length of each matrix's value statistics. Each field is a minimum with the initial value `NONE`.
pub const VALUE_STATS_LEN: usize = 4;
pub const FIRST_NON_FINITE: usize = 0;
pub const FIRST_ASYMMETRIC: usize = 1;
/// The high word of the minimum |a_ii|.
pub const MIN_DIAGONAL: usize = 2;
/// The complement of the high word of the maximum |a_ii|.
pub const MAX_DIAGONAL: usize = 3;

/// Atomic minimum. It loads first, because the update rarely changes the word and loads are not serialised.
#[cube]
pub fn update_minimum(words: &mut [Atomic<u32>], index: usize, value: u32) {
    if value < words[index].load() {
        words[index].fetch_min(value);
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct SplitValuesArgs {
    pub row_count: usize,
    /// Entries per strict triangle.
    pub triangle_len: usize,
    pub matrix_count: usize,
    /// The maximum |a_ij − a_ji| / √(a_ii a_jj).
    pub symmetry_tolerance: f32,
}

/// Splits the `input` values of a batch, and writes their `stats`. A work item is a pair (a_ij, a_ji) or an a_ii.
#[cube(launch, launch_unchecked)]
pub fn split_values<F: Float>(
    input: &[F], split: &TrianglePatterns, lower: &mut [F], upper: &mut [F], diagonal: &mut [F],
    stats: &mut [Atomic<u32>], args: &SplitValuesArgs, #[comptime] mapping: WorkMapping, #[define(F)] _float: ElemType,
) {
    let triangle_len = args.triangle_len;
    let matrix = get_item_index(mapping) / (triangle_len + args.row_count);
    let item = get_item_index(mapping) % (triangle_len + args.row_count);
    if matrix < args.matrix_count {
        let input_offset = matrix * (2 * triangle_len + args.row_count);
        let stats_offset = matrix * VALUE_STATS_LEN;
        let index = split.input_indices[triangle_len + item];
        let value = input[input_offset + index as usize];
        if !is_finite_scalar::<F>(value) {
            update_minimum(stats, stats_offset + FIRST_NON_FINITE, index);
        }
        if item < triangle_len {
            let lower_entry = split.transpose_indices[item] as usize;
            let transpose_index = split.input_indices[lower_entry];
            let transpose = input[input_offset + transpose_index as usize];
            if !is_finite_scalar::<F>(transpose) {
                update_minimum(stats, stats_offset + FIRST_NON_FINITE, transpose_index);
            }
            if transpose != value {
                let index_ii = split.input_indices[2 * triangle_len + split.lower_columns[lower_entry] as usize];
                let index_jj = split.input_indices[2 * triangle_len + split.upper_columns[item] as usize];
                let root_ii = input[input_offset + index_ii as usize].abs().sqrt();
                let root_jj = input[input_offset + index_jj as usize].abs().sqrt();
                if (transpose - value).abs() > F::cast_from(args.symmetry_tolerance) * root_ii * root_jj {
                    update_minimum(stats, stats_offset + FIRST_ASYMMETRIC, min(index, transpose_index));
                }
            }
            // Both triangles take the value from the caller's lower triangle, in any ordering.
            let a_ij = select(index > transpose_index, value, transpose);
            lower[matrix * triangle_len + lower_entry] = a_ij;
            upper[matrix * triangle_len + item] = a_ij;
        } else {
            diagonal[matrix * args.row_count + item - triangle_len] = value;
            let magnitude = get_magnitude::<F, Single>(wrap_scalar::<F>(value)).extract(0usize);
            update_minimum(stats, stats_offset + MIN_DIAGONAL, magnitude);
            update_minimum(stats, stats_offset + MAX_DIAGONAL, magnitude ^ u32::MAX);
        }
    }
}
