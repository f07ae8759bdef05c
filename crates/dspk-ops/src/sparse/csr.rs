//! Square CSR patterns on the host.

use std::ops::Range;

use dspk_core::Real;
use rayon::prelude::*;

use super::host_vectors::compute_prefix_sum;
use crate::tuning::sparse::HOST_CHUNK_ROW_COUNT;

/// Selects a strict triangle, as in BLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Uplo {
    Lower,
    Upper,
}

impl Uplo {
    /// The levels in the order in which a solve with this triangle visits them.
    pub fn iterate_levels(self, level_count: usize) -> impl Iterator<Item = usize> {
        (0..level_count).map(move |level| if self == Self::Upper { level_count - 1 - level } else { level })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct HostPattern {
    pub row_offsets: Vec<u32>,
    pub columns: Vec<u32>,
}

impl HostPattern {
    pub fn get_row_count(&self) -> usize {
        self.row_offsets.len() - 1
    }

    pub fn iterate_rows_parallel(&self) -> impl IndexedParallelIterator<Item = usize> + use<> {
        (0..self.get_row_count()).into_par_iter().with_min_len(HOST_CHUNK_ROW_COUNT)
    }

    pub fn get_entry_range(&self, row: usize) -> Range<usize> {
        self.row_offsets[row] as usize..self.row_offsets[row + 1] as usize
    }

    pub fn get_columns(&self, row: usize) -> &[u32] {
        &self.columns[self.get_entry_range(row)]
    }

    /// The index and the column of each entry of `row`.
    pub fn iterate_entries(&self, row: usize) -> impl Iterator<Item = (usize, usize)> {
        self.get_entry_range(row).map(|entry| (entry, self.columns[entry] as usize))
    }

    /// The index of the entry at (`row`, `column`) of a canonical pattern.
    pub fn find_entry(&self, row: usize, column: usize) -> Option<usize> {
        Some(self.row_offsets[row] as usize + self.get_columns(row).binary_search(&(column as u32)).ok()?)
    }

    /// The row and column of `entry`.
    pub fn get_coordinates(&self, entry: usize) -> (usize, usize) {
        (self.row_offsets.partition_point(|&offset| offset as usize <= entry) - 1, self.columns[entry] as usize)
    }

    /// Whether the columns of each row are sorted and distinct.
    pub fn is_canonical(&self) -> bool {
        self.iterate_rows_parallel().all(|row| self.get_columns(row).is_sorted_by(|a, b| a < b))
    }
}

/// Converts (row, column, value) `triplets` to canonical CSR. Duplicates are summed in input order.
pub(super) fn assemble_csr<F: Real>(row_count: usize, triplets: &[(u32, u32, F)]) -> (HostPattern, Vec<F>) {
    let mut row_lengths = vec![0; row_count];
    triplets.iter().for_each(|triplet| row_lengths[triplet.0 as usize] += 1);
    let row_offsets = compute_prefix_sum(row_lengths.into_iter());
    let (mut cursors, mut entries) = (row_offsets.clone(), vec![(0, F::zero()); triplets.len()]);
    for &(row, column, value) in triplets {
        entries[cursors[row as usize] as usize] = (column, value);
        cursors[row as usize] += 1;
    }
    drop(cursors);
    let mut pattern = HostPattern { row_offsets: vec![0], columns: Vec::with_capacity(entries.len()) };
    let mut values = Vec::with_capacity(entries.len());
    for bounds in row_offsets.windows(2) {
        let row = &mut entries[bounds[0] as usize..bounds[1] as usize];
        row.sort_by_key(|entry| entry.0);
        for duplicates in row.chunk_by(|a, b| a.0 == b.0) {
            pattern.columns.push(duplicates[0].0);
            values.push(F::from_f64(duplicates.iter().map(|entry| entry.1.into()).sum()));
        }
        pattern.row_offsets.push(values.len() as u32);
    }
    (pattern, values)
}
