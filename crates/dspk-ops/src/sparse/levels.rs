//! The level sets of a pattern's dependency graph.

use super::{csr::HostPattern, host_vectors::reserve_vector};

/// A row's level is one more than the maximum level of the rows that it depends on.
pub(super) struct Levels {
    pub row_levels: Vec<u32>,
    /// The index of each row within its level.
    pub ranks: Vec<u32>,
    /// The row count of each level.
    pub widths: Vec<u32>,
    /// The row offsets of the strict lower triangle.
    pub lower_offsets: Vec<u32>,
    /// Whether a row depends on a level before the previous one. If not, no three rows are pairwise coupled.
    pub has_overlap: bool,
}

impl Levels {
    pub fn from_pattern(pattern: &HostPattern) -> Self {
        let row_count = pattern.get_row_count();
        let [mut row_levels, mut ranks, mut lower_offsets] = [row_count + 1; 3].map(reserve_vector::<u32>);
        let (mut widths, mut lower_entry_count, mut has_overlap) = (Vec::new(), 0, false);
        lower_offsets.push(0);
        for &row_offset in &pattern.row_offsets[..row_count] {
            let (mut level, mut min_level) = (0, u32::MAX);
            // The loop ends at the diagonal, which has no level yet.
            let columns = pattern.columns[row_offset as usize..].iter();
            for &dependency_level in columns.map_while(|&column| row_levels.get(column as usize)) {
                (level, min_level) = (level.max(dependency_level + 1), min_level.min(dependency_level + 1));
                lower_entry_count += 1;
            }
            if level as usize == widths.len() {
                widths.push(0);
            }
            row_levels.push(level);
            ranks.push(widths[level as usize]);
            lower_offsets.push(lower_entry_count);
            widths[level as usize] += 1;
            has_overlap |= min_level < level;
        }
        Self { row_levels, ranks, widths, lower_offsets, has_overlap }
    }

    /// For rows that are already sorted by level.
    pub fn from_widths(widths: Vec<u32>, lower_offsets: Vec<u32>) -> Self {
        let [mut row_levels, mut ranks] = [lower_offsets.len(); 2].map(reserve_vector);
        for (&width, level) in widths.iter().zip(0..) {
            ranks.extend(0..width);
            row_levels.resize(ranks.len(), level);
        }
        Self { row_levels, ranks, has_overlap: widths.len() > 2, widths, lower_offsets }
    }
}
