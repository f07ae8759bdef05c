//! The statistics of a pattern from which schedules are selected.

use std::ops::Range;

use dspk_kernels::sparse::long_rows::MAX_SHORT_ROW_LEN;
use rayon::prelude::*;

use super::levels::Levels;
use crate::tuning::sparse::HOST_STATS_CHUNK_ROW_COUNT;

/// The rows of a pattern in elimination order.
#[derive(Clone, Copy)]
pub(super) struct RowLayout<'a> {
    /// The row offsets of the full pattern.
    pub row_offsets: &'a [u32],
    pub levels: &'a Levels,
}

impl RowLayout<'_> {
    /// The entries of `row` in the strict lower triangle and in the strict upper triangle.
    pub fn get_entry_ranges(&self, row: usize) -> [Range<usize>; 2] {
        let lower_offset = |row: usize| self.levels.lower_offsets[row] as usize;
        let upper_offset = |row: usize| self.row_offsets[row] as usize - row - lower_offset(row);
        [lower_offset(row)..lower_offset(row + 1), upper_offset(row)..upper_offset(row + 1)]
    }
}

#[derive(Clone, Copy, Default)]
struct RowLengthStats {
    sum: usize,
    sum_of_squares: usize,
    max: usize,
}

impl RowLengthStats {
    fn merge_with(self, other: Self) -> Self {
        let sum_of_squares = self.sum_of_squares + other.sum_of_squares;
        Self { sum: self.sum + other.sum, sum_of_squares, max: self.max.max(other.max) }
    }

    /// The mean row length, with each row weighted by its length.
    fn compute_weighted_mean(self) -> usize {
        self.sum_of_squares.div_ceil(self.sum.max(1))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PatternStats {
    pub row_count: usize,
    pub level_count: usize,
    pub mean_level_width: usize,
    pub has_overlap: bool,
    /// The length-weighted mean row length of the strict lower triangle.
    pub mean_lower_len: usize,
    /// The maximum of that mean over both strict triangles, with and without the long rows.
    pub mean_row_len: usize,
    pub mean_short_row_len: usize,
    pub has_long_rows: bool,
    pub max_lower_len: usize,
    /// An upper bound on the length of a full row.
    pub max_row_len: usize,
}

impl PatternStats {
    pub fn from_layout(layout: RowLayout) -> Self {
        /// Indexed by triangle, and then by whether the row is long.
        type Table = [[RowLengthStats; 2]; 2];
        let add_row = |mut table: Table, row: usize| {
            for (triangle, len) in table.iter_mut().zip(layout.get_entry_ranges(row).map(|range| range.len())) {
                let stats = &mut triangle[usize::from(len > MAX_SHORT_ROW_LEN)];
                *stats = stats.merge_with(RowLengthStats { sum: len, sum_of_squares: len * len, max: len });
            }
            table
        };
        let merge_tables = |a: Table, b: Table| [0, 1].map(|i| [0, 1].map(|j| a[i][j].merge_with(b[i][j])));
        let (row_count, level_count) = (layout.row_offsets.len() - 1, layout.levels.widths.len());
        let rows = (0..row_count).into_par_iter().with_min_len(HOST_STATS_CHUNK_ROW_COUNT);
        let table = rows.fold(Table::default, add_row).reduce(Table::default, merge_tables);
        let [lower, upper] = table.map(|[short, long]| short.merge_with(long));
        Self {
            row_count,
            level_count,
            mean_level_width: (row_count / level_count.max(1)).max(1),
            has_overlap: layout.levels.has_overlap,
            mean_lower_len: lower.compute_weighted_mean(),
            mean_row_len: lower.compute_weighted_mean().max(upper.compute_weighted_mean()),
            mean_short_row_len: table[0][0].compute_weighted_mean().max(table[1][0].compute_weighted_mean()),
            has_long_rows: lower.max.max(upper.max) > MAX_SHORT_ROW_LEN,
            max_lower_len: lower.max,
            max_row_len: (lower.max + upper.max + 1).min(row_count),
        }
    }
}
