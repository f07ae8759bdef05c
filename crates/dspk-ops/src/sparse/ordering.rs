use dspk_core::Capabilities;
use rayon::prelude::*;

use super::{
    csr::HostPattern,
    host_vectors::{allocate_indices, compute_prefix_sum, reserve_vector},
    levels::Levels,
};
use crate::tuning::sparse::{HOST_CHUNK_ROW_COUNT, MIN_MULTICOLOUR_LEVEL_WIDTH};

/// The order in which rows are eliminated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ordering {
    /// The input order. On a grid it gives the better preconditioner, but many levels.
    #[default]
    Natural,
    /// Sorted by a greedy colouring. There is one level per colour, which suits a GPU.
    Multicolour,
    /// Multicolour on a GPU, unless the levels are so narrow that the natural factor is almost exact.
    Fastest,
}

/// Rows sorted by colour. Every row has a neighbour of each lower colour, so the colours are the levels.
pub(super) struct Colouring {
    /// The input row of each permuted row, and its inverse.
    pub permutation: Vec<u32>,
    pub inverse_permutation: Vec<u32>,
    /// The row offsets of the permuted pattern.
    pub row_offsets: Vec<u32>,
    widths: Vec<u32>,
}

impl Colouring {
    /// The colouring that `ordering` selects on a device, or `None` for the natural order.
    pub fn from_ordering(pattern: &HostPattern, ordering: Ordering, capabilities: &Capabilities) -> Option<Self> {
        match ordering {
            Ordering::Multicolour => Some(Self::compute_greedy(pattern)),
            Ordering::Fastest if capabilities.cpu_core_count.is_none() => {
                let (colouring, level_count) =
                    rayon::join(|| Self::compute_greedy(pattern), || Levels::from_pattern(pattern).widths.len());
                (pattern.get_row_count() >= MIN_MULTICOLOUR_LEVEL_WIDTH * level_count.max(1)).then_some(colouring)
            }
            _ => None,
        }
    }

    fn compute_greedy(pattern: &HostPattern) -> Self {
        let row_count = pattern.get_row_count();
        // `excluded_rows[c]` is the last row that had a neighbour of colour c.
        let (mut colours, mut widths, mut excluded_rows) = (reserve_vector::<u32>(row_count), Vec::new(), Vec::new());
        for row in 0..row_count {
            for &colour in pattern.get_columns(row).iter().map_while(|&column| colours.get(column as usize)) {
                excluded_rows[colour as usize] = row;
            }
            let colour = excluded_rows.iter().take_while(|&&excluded_row| excluded_row == row).count();
            if colour == excluded_rows.len() {
                excluded_rows.push(row);
                widths.push(0);
            }
            colours.push(colour as u32);
            widths[colour] += 1;
        }
        // A counting sort, which replaces each row's colour with its new index.
        let (mut cursors, mut permutation) = (compute_prefix_sum(widths.iter().copied()), allocate_indices(row_count));
        for (colour, input_row) in colours.iter_mut().zip(0..) {
            let cursor = &mut cursors[*colour as usize];
            (permutation[*cursor as usize], *colour) = (input_row, *cursor);
            *cursor += 1;
        }
        let row_lengths = permutation.iter().map(|&row| pattern.get_entry_range(row as usize).len() as u32);
        Self { row_offsets: compute_prefix_sum(row_lengths), permutation, inverse_permutation: colours, widths }
    }

    /// Writes the `columns` of the permuted pattern and the `indices` of its entries in `input`. Returns its levels.
    pub fn permute_pattern(&self, input: &HostPattern, mut columns: &mut [u32], mut indices: &mut [u32]) -> Levels {
        let (mut lower_offsets, mut chunks) = (allocate_indices(self.row_offsets.len()), Vec::new());
        for (chunk_index, lower_lengths) in lower_offsets[1..].chunks_mut(HOST_CHUNK_ROW_COUNT).enumerate() {
            let first_row = chunk_index * HOST_CHUNK_ROW_COUNT;
            let len = (self.row_offsets[first_row + lower_lengths.len()] - self.row_offsets[first_row]) as usize;
            let (local_columns, local_indices);
            ((local_columns, columns), (local_indices, indices)) =
                (columns.split_at_mut(len), indices.split_at_mut(len));
            chunks.push((first_row, lower_lengths, local_columns.iter_mut().zip(local_indices)));
        }
        let to_sort_key =
            |(entry, column): (usize, usize)| u64::from(self.inverse_permutation[column]) << 32 | entry as u64;
        chunks.into_par_iter().for_each(|(first_row, lower_lengths, mut targets)| {
            let mut keys = Vec::new();
            for (lower_length, row) in lower_lengths.iter_mut().zip(first_row..) {
                keys.extend(input.iterate_entries(self.permutation[row] as usize).map(to_sort_key));
                keys.sort_unstable();
                *lower_length = keys.partition_point(|&key| key >> 32 < row as u64) as u32;
                for (key, (column, index)) in keys.drain(..).zip(&mut targets) {
                    (*column, *index) = ((key >> 32) as u32, key as u32);
                }
            }
        });
        (1..lower_offsets.len()).for_each(|row| lower_offsets[row] += lower_offsets[row - 1]);
        Levels::from_widths(self.widths.clone(), lower_offsets)
    }
}
