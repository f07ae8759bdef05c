//! The sliced ELLPACK layout of a multicolour pattern, for fused PCG on a GPU.

use dspk_core::{Buffer, Device, MAX_ELEMENTS, Result};
use dspk_kernels::sparse::{
    partition::ReductionGroup,
    sliced_ell::{SLICE_HEIGHT, SlicedEllLaunch},
};
use rayon::prelude::*;

use super::{
    csr::Uplo,
    partition::select_reduction_group,
    pattern_stats::{PatternStats, RowLayout},
};
use crate::tuning::sparse as tuning;

/// Rows grouped into slices, and slices into partitions. Each level starts a new partition.
pub(super) struct SlicedEll {
    tables: [Buffer<u32>; 2],
    /// The entry count of each triangle, including padding.
    pub entry_counts: [usize; 2],
    /// The maximum row length in either triangle, and at least 1.
    pub max_width: usize,
    pub group: ReductionGroup,
    pub partition_count: usize,
    pub partition_len: usize,
    /// The partition count of each level.
    pub level_task_counts: Vec<usize>,
}

impl SlicedEll {
    /// For rows that are sorted by level. `None` on a CPU, or if rows are long or need too much padding.
    pub fn new(device: &Device, layout: RowLayout, stats: &PatternStats) -> Result<Option<Self>> {
        if stats.has_long_rows || stats.row_count == 0 || device.capabilities().cpu_core_count.is_some() {
            return Ok(None);
        }
        let group = select_reduction_group(device.capabilities());
        let group = ReductionGroup { unit_count: group.unit_count.min(tuning::SWEEP_UNIT_COUNT), ..group };
        let partition_len =
            stats.row_count.div_ceil(tuning::MAX_SWEEP_PARTITION_COUNT).next_multiple_of(group.unit_count);
        let (mut first_rows, mut level_task_counts, mut begin) = (Vec::new(), Vec::new(), 0);
        for &level_width in &layout.levels.widths {
            let end = begin + level_width as usize;
            let slots = begin..begin + (level_width as usize).next_multiple_of(partition_len);
            first_rows.extend(slots.step_by(SLICE_HEIGHT).map(|slot| slot.min(end)));
            level_task_counts.push((level_width as usize).div_ceil(partition_len));
            begin = end;
        }
        first_rows.push(stats.row_count);

        let compute_width = |bounds: &[usize]| {
            let lengths = (bounds[0]..bounds[1]).map(|row| layout.get_entry_ranges(row).map(|range| range.len()));
            lengths.fold([0; 2], |max, lengths| [max[0].max(lengths[0]), max[1].max(lengths[1])])
        };
        let slices = first_rows.par_windows(2).with_min_len(tuning::HOST_STATS_CHUNK_ROW_COUNT / SLICE_HEIGHT);
        let widths: Vec<_> = slices.map(compute_width).collect();
        let entry_counts = [0, 1].map(|uplo| widths.iter().map(|width| SLICE_HEIGHT * width[uplo]).sum());
        let limit =
            tuning::MAX_PADDING_RATIO * layout.row_offsets[stats.row_count] as usize + tuning::PADDING_ALLOWANCE;
        if entry_counts[0] + entry_counts[1] > limit.min(MAX_ELEMENTS) {
            return Ok(None);
        }
        let [lower, upper] = [0, 1].map(|uplo| {
            let (mut table, mut entry) = (vec![0, 0], 0);
            for (&row, width) in first_rows[1..].iter().zip(&widths) {
                entry += SLICE_HEIGHT * width[uplo];
                table.extend([row as u32, entry as u32]);
            }
            device.upload_vector(&table)
        });
        let max_width = widths.into_iter().flatten().fold(1, usize::max);
        let (tables, partition_count) = ([lower?, upper?], level_task_counts.iter().sum());
        Ok(Some(Self { tables, entry_counts, max_width, group, partition_count, partition_len, level_task_counts }))
    }

    pub fn get_slice_count(&self) -> usize {
        self.tables[0].len() / 2 - 1
    }

    pub fn as_arg(&self, uplo: Uplo) -> SlicedEllLaunch {
        let (table, entry_count) = (self.tables[uplo as usize].as_arg(), self.entry_counts[uplo as usize]);
        SlicedEllLaunch { table, slice_count: self.get_slice_count(), entry_count }
    }
}
