//! The device buffers of a pattern. Kernels index with their values, so no public function returns or adopts one.

use std::sync::Arc;

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::sparse::{
    Float,
    csr::{CsrPatternLaunch, CsrTriangleLaunch, TrianglePatternsLaunch, split_pattern},
    level_schedule::{LevelLaunchArgsLaunch, sort_rows_by_level},
};

use super::{
    arrays::fill_bits,
    csr::{HostPattern, Uplo},
    level_schedule::{LaunchRange, LevelSchedule},
    levels::Levels,
    long_rows::LongRows,
    ordering::Colouring,
    partition::BatchShape,
    pattern_stats::{PatternStats, RowLayout},
    sliced_ell::SlicedEll,
};
use crate::launch::launch;

/// The pattern of a strict triangle.
pub(super) struct CsrTriangle {
    pub row_offsets: Buffer<u32>,
    pub columns: Buffer<u32>,
}

/// The input row of each permuted row, and the inverse.
pub(super) struct Permutation {
    pub host_indices: Vec<u32>,
    pub indices: Buffer<u32>,
    pub inverse_indices: Buffer<u32>,
}

pub(super) struct DevicePattern {
    /// In the caller's numbering. All buffers are in elimination order.
    pub input: Arc<HostPattern>,
    pub lower: CsrTriangle,
    upper: CsrTriangle,
    /// For each upper entry, the index of its transpose in the lower triangle.
    pub transpose_indices: Buffer<u32>,
    /// The index in `input` of each lower, upper and diagonal entry.
    input_indices: Buffer<u32>,
    pub schedule: LevelSchedule,
    /// The row in each slot. It is empty if the order is the identity.
    slot_rows: Buffer<u32>,
    level_offsets: Buffer<u32>,
    pub long_rows: LongRows,
    pub slices: Option<SlicedEll>,
    pub permutation: Option<Permutation>,
}

/// The full pattern in elimination order, before it is split.
struct CsrPattern {
    row_offsets: Buffer<u32>,
    columns: Buffer<u32>,
    /// The caller's index of each entry, if the pattern is permuted.
    input_indices: Option<Buffer<u32>>,
}

impl CsrPattern {
    fn upload_natural(device: &Device, input: &HostPattern) -> Result<(Self, Levels)> {
        let mut levels = None;
        // The uploads stay on this thread, because the stream can be per thread.
        let pattern = rayon::in_place_scope(|scope| -> Result<Self> {
            scope.spawn(|_| levels = Some(Levels::from_pattern(input)));
            let (row_offsets, columns) =
                (device.upload_vector(&input.row_offsets)?, device.upload_vector(&input.columns)?);
            // Starts the copies, so that they overlap the computation of the levels.
            device.flush()?;
            Ok(Self { row_offsets, columns, input_indices: None })
        })?;
        Ok((pattern, levels.expect("the scope has ended")))
    }

    fn upload_permuted(device: &Device, input: &HostPattern, colouring: &Colouring) -> Result<(Self, Levels)> {
        let (shape, mut outputs) = ([input.columns.len()], None);
        let columns = Buffer::from_fill_fn(device, &shape, |columns| {
            let mut levels = None;
            let input_indices = Buffer::from_fill_fn(device, &shape, |input_indices| {
                levels = Some(colouring.permute_pattern(input, columns, input_indices));
                Ok(())
            });
            outputs = levels.zip(Some(input_indices));
            Ok(())
        })?;
        // The closures do not run for an empty pattern.
        let Some((levels, input_indices)) = outputs else { return Self::upload_natural(device, input) };
        let row_offsets = device.upload_vector(&colouring.row_offsets)?;
        Ok((Self { row_offsets, columns, input_indices: Some(input_indices?) }, levels))
    }
}

impl DevicePattern {
    pub fn new(device: &Device, input: &Arc<HostPattern>, colouring: Option<Colouring>) -> Result<Self> {
        let ((full_pattern, levels), row_offsets) = match &colouring {
            Some(colouring) => (CsrPattern::upload_permuted(device, input, colouring)?, &colouring.row_offsets),
            None => (CsrPattern::upload_natural(device, input)?, &input.row_offsets),
        };
        let layout = RowLayout { row_offsets, levels: &levels };
        let stats = PatternStats::from_layout(layout);
        let row_len_bound = stats.max_row_len + 1;
        device.check_loop_iterations(row_len_bound * (2 * row_len_bound.ilog2() as usize + 4))?;
        let schedule = LevelSchedule::new(device.capabilities(), &levels, stats);
        let level_offsets = device.upload_vector(&schedule.level_offsets)?;
        let lower_offsets = device.upload_vector(&levels.lower_offsets)?;
        let allocate = |len| Buffer::empty(device, &[len]);
        let triangle_len = (input.columns.len() - stats.row_count) / 2;
        let pattern = Self {
            input: input.clone(),
            lower: CsrTriangle { row_offsets: lower_offsets, columns: allocate(triangle_len)? },
            upper: CsrTriangle { row_offsets: allocate(stats.row_count + 1)?, columns: allocate(triangle_len)? },
            transpose_indices: allocate(triangle_len)?,
            input_indices: allocate(input.columns.len())?,
            slot_rows: compute_slot_rows(&levels, &schedule, &level_offsets)?,
            schedule,
            level_offsets,
            long_rows: LongRows::new(device, layout, &stats)?,
            slices: if colouring.is_some() { SlicedEll::new(device, layout, &stats)? } else { None },
            permutation: match colouring {
                Some(Colouring { permutation, inverse_permutation, .. }) => Some(Permutation {
                    indices: device.upload_vector(&permutation)?,
                    inverse_indices: device.upload_vector(&inverse_permutation)?,
                    host_indices: permutation,
                }),
                None => None,
            },
        };
        pattern.split_triangles(&full_pattern);
        pattern.input_indices.wait()?;
        Ok(pattern)
    }

    pub fn get_device(&self) -> &Device {
        self.input_indices.device()
    }

    /// The triangle `uplo` with these `values`, as an argument of a kernel whose float type is `K`.
    pub fn get_triangle_arg<K: Float>(&self, uplo: Uplo, values: &Buffer<impl Real>) -> CsrTriangleLaunch<K> {
        let CsrTriangle { row_offsets, columns } = if uplo == Uplo::Upper { &self.upper } else { &self.lower };
        CsrTriangleLaunch {
            row_offsets: row_offsets.as_arg(),
            columns: columns.as_arg(),
            values: values.as_arg(),
            row_count: row_offsets.len() - 1,
            entry_count: columns.len(),
            entry_offset: uplo as usize * columns.len(),
        }
    }

    pub fn get_levels_arg(&self, range: &LaunchRange, batch: BatchShape) -> LevelLaunchArgsLaunch {
        LevelLaunchArgsLaunch {
            slot_rows: self.slot_rows.as_arg(),
            level_offsets: self.level_offsets.as_arg(),
            system_count: batch.system_count,
            systems_per_matrix: batch.get_systems_per_matrix(),
            begin: range.slots.start,
            end: range.slots.end,
            partition_len: range.partition_len,
            first_level: range.first_level,
            extra_level_count: range.extra_level_count,
        }
    }

    pub fn get_split_arg(&self) -> TrianglePatternsLaunch {
        TrianglePatternsLaunch {
            lower_columns: self.lower.columns.as_arg(),
            upper_columns: self.upper.columns.as_arg(),
            transpose_indices: self.transpose_indices.as_arg(),
            input_indices: self.input_indices.as_arg(),
        }
    }

    fn split_triangles(&self, full_pattern: &CsrPattern) {
        let (device, row_count) = (self.get_device(), self.input.get_row_count());
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), row_count);
        let pattern = CsrPatternLaunch {
            row_offsets: full_pattern.row_offsets.as_arg(),
            columns: full_pattern.columns.as_arg(),
            input_indices: full_pattern.input_indices.as_ref().unwrap_or(&full_pattern.row_offsets).as_arg(),
            lower_offsets: self.lower.row_offsets.as_arg(),
            row_count,
        };
        let (split, upper_offsets) = (self.get_split_arg(), self.upper.row_offsets.as_arg());
        let is_permuted = full_pattern.input_indices.is_some();
        // In bounds: the pattern is symmetric with a full diagonal, so each triangle has half of the other entries.
        launch!(device, geometry, split_pattern(pattern, split, upper_offsets, is_permuted, geometry.mapping));
    }
}

/// The row in each slot, or `NONE` for padding. It is empty if the order is the identity.
fn compute_slot_rows(levels: &Levels, schedule: &LevelSchedule, level_offsets: &Buffer<u32>) -> Result<Buffer<u32>> {
    let (device, row_count) = (level_offsets.device(), levels.row_levels.len());
    if schedule.is_identity_order {
        return Buffer::empty(device, &[0]);
    }
    let slot_rows = Buffer::empty(device, &[schedule.get_slot_count()])?;
    let (row_levels, ranks) = (device.upload_vector(&levels.row_levels)?, device.upload_vector(&levels.ranks)?);
    let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), row_count);
    fill_bits(&slot_rows, true);
    let [row_levels, ranks, offsets, slots] = [&row_levels, &ranks, level_offsets, &slot_rows].map(Buffer::as_arg);
    // In bounds: each level has a slot for each of its ranks.
    launch!(device, geometry, sort_rows_by_level(row_levels, ranks, offsets, slots, row_count, geometry.mapping));
    Ok(slot_rows)
}
