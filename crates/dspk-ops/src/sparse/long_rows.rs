//! The long rows of a pattern, divided into chunks for a GPU.

use std::collections::BTreeSet;

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::sparse::{
    Float, NONE,
    long_rows::{CHUNK_LEN, CHUNK_SUM_LEN, ChunkSelectionLaunch, LongRowsLaunch, MAX_SHORT_ROW_LEN},
};

use super::{
    csr::Uplo,
    partition::{BatchShape, select_reduction_group},
    pattern_stats::{PatternStats, RowLayout},
};

pub(super) struct LongRows {
    /// Shape (3, chunks), as the kernels' `LongRows` describes.
    table: Buffer<u32>,
    /// The first chunk of each triangle, followed by the chunk count.
    chunk_offsets: [usize; 3],
    /// For each triangle, the levels that have chunks.
    levels: [BTreeSet<u32>; 2],
}

impl LongRows {
    pub fn new(device: &Device, layout: RowLayout, stats: &PatternStats) -> Result<Self> {
        let (mut first_entries, mut rows, mut chunk_offsets) = (Vec::new(), Vec::new(), [0; 3]);
        if stats.has_long_rows && device.capabilities().cpu_core_count.is_none() {
            for (uplo, entry_offset) in [0, layout.levels.lower_offsets[stats.row_count]].into_iter().enumerate() {
                let ranges = (0..stats.row_count).map(|row| (row, layout.get_entry_ranges(row)[uplo].clone()));
                for (row, entries) in ranges.filter(|(_, entries)| entries.len() > MAX_SHORT_ROW_LEN) {
                    first_entries.extend(entries.step_by(CHUNK_LEN).map(|entry| entry_offset + entry as u32));
                    rows.resize(first_entries.len(), row as u32);
                }
                chunk_offsets[uplo + 1] = first_entries.len();
            }
        }
        let chunk_levels: Vec<_> = rows.iter().map(|&row| layout.levels.row_levels[row as usize]).collect();
        let levels = [0, 1].map(|i| chunk_levels[chunk_offsets[i]..chunk_offsets[i + 1]].iter().copied().collect());
        Ok(Self { table: device.upload_vector(&[first_entries, rows, chunk_levels].concat())?, chunk_offsets, levels })
    }

    pub fn get_chunk_count(&self) -> usize {
        self.chunk_offsets[2]
    }

    pub fn allocate_sums<F: Real>(&self, system_count: usize) -> Result<Buffer<F>> {
        Buffer::empty(self.table.device(), &[system_count, self.get_chunk_count(), CHUNK_SUM_LEN])
    }

    pub fn as_arg<K: Float>(&self, sums: &Buffer<impl Real>) -> LongRowsLaunch<K> {
        LongRowsLaunch { table: self.table.as_arg(), chunk_count: self.get_chunk_count(), chunk_sums: sums.as_arg() }
    }

    /// The launch for the chunks of `level`, or of all levels, in the triangle `uplo`. `None` if there are none.
    pub fn select_chunks(
        &self, uplo: Uplo, level: Option<usize>, batch: BatchShape,
    ) -> Option<(LaunchGeometry, ChunkSelectionLaunch)> {
        let (begin, end) = (self.chunk_offsets[uplo as usize], self.chunk_offsets[uplo as usize + 1]);
        let (capabilities, level) = (self.table.device().capabilities(), level.map(|level| level as u32));
        (begin < end && level.is_none_or(|level| self.levels[uplo as usize].contains(&level))).then(|| {
            let selection = ChunkSelectionLaunch {
                table: self.table.as_arg(),
                chunk_count: self.get_chunk_count(),
                begin,
                end,
                level: level.unwrap_or(NONE),
                system_count: batch.system_count,
                systems_per_matrix: batch.get_systems_per_matrix(),
            };
            let unit_count = select_reduction_group(capabilities).unit_count;
            (LaunchGeometry::from_cube_count(capabilities, (end - begin) * batch.system_count, unit_count), selection)
        })
    }
}
