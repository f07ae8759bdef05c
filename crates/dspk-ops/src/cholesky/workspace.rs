//! Launches the blocked factorisation, on one chunk of a batch at a time.

use std::ops::Range;

use dspk_core::{Buffer, Device, LaunchGeometry, Real, Result};
use dspk_kernels::dense::cholesky::{
    ATTEMPT, ChunkLaunch, PANEL_WIDTH, PROGRESS_WORD_COUNT, STAT_WORD_COUNT, compute_column_stats, eliminate_panel_cpu,
    eliminate_panel_gpu, load_shifted, reduce_column_stats,
};

use super::settings::CholeskySettings;
use crate::{launch::launch, tuning::dense::MAX_WIDE_CUBE_COLUMN_COUNT};

/// The kernels' `workspace` module describes the buffers.
pub(crate) struct CholeskyWorkspace<F> {
    /// Matrices per chunk.
    pub capacity: usize,
    pub column_count: usize,
    pub pitch: usize,
    pub schur: Buffer<F>,
    pub factor: Buffer<F>,
    pub deferred_scales: Buffer<F>,
    pub diagonal: Buffer<F>,
    pub permutation: Buffer<u32>,
    pub column_stats: Buffer<u32>,
    pub matrix_stats: Buffer<u32>,
    pub progress: Buffer<u32>,
    pub counters: Buffer<u32>,
}

impl<F: Real> CholeskyWorkspace<F> {
    /// `shape` is (capacity, columns, pitch). The last two are multiples of [`PANEL_WIDTH`], and at least `n`.
    pub fn new(device: &Device, shape: [usize; 3], n: usize) -> Result<Self> {
        let [capacity, column_count, pitch] = shape;
        Ok(Self {
            capacity,
            column_count,
            pitch,
            schur: Buffer::empty(device, &shape)?,
            factor: Buffer::empty(device, &shape)?,
            deferred_scales: Buffer::empty(device, &[capacity, column_count])?,
            diagonal: Buffer::empty(device, &[capacity, n])?,
            permutation: Buffer::empty(device, &[capacity, n])?,
            column_stats: Buffer::empty(device, &[capacity, column_count, STAT_WORD_COUNT])?,
            matrix_stats: Buffer::empty(device, &[capacity, STAT_WORD_COUNT])?,
            progress: Buffer::empty(device, &[capacity, PROGRESS_WORD_COUNT])?,
            counters: Buffer::empty(device, &[1 + capacity * column_count])?,
        })
    }

    /// The batch indices of each chunk.
    pub fn iterate_chunks(&self, matrix_count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..matrix_count).step_by(self.capacity).map(move |start| start..matrix_count.min(start + self.capacity))
    }

    pub fn to_chunk_arg(&self, chunk: &Range<usize>) -> ChunkLaunch {
        let Self { column_count, pitch, .. } = *self;
        ChunkLaunch { offset: chunk.start as u32, matrix_count: chunk.len(), column_count, pitch }
    }

    /// Waits for the device, and applies `extract` to the progress words of each matrix of `chunk`.
    pub fn read_progress(&self, chunk: &Range<usize>, extract: fn(&[u32]) -> u32) -> Result<Vec<u32>> {
        let progress = self.progress.clone().into_host()?;
        Ok(progress.chunks(PROGRESS_WORD_COUNT).take(chunk.len()).map(extract).collect())
    }

    /// Factors each matrix of `chunk` with the first shift that succeeds. `input` has the shape of `settings`.
    pub fn factor_chunk(
        &self, input: &Buffer<F>, sizes: &Buffer<u32>, chunk: &Range<usize>, settings: &CholeskySettings,
    ) -> Result<()> {
        let (device, capabilities) = (input.device(), input.device().capabilities());
        let geometry = LaunchGeometry::with_plane_per_item(capabilities, chunk.len() * settings.n);
        // In bounds: `sizes` and ranks are at most n and n − 1, and `chunk` is within the batch and the capacity.
        launch!(
            device,
            geometry,
            compute_column_stats(
                input.as_arg(),
                sizes.as_arg(),
                self.permutation.as_arg(),
                self.diagonal.as_arg(),
                self.column_stats.as_arg(),
                self.to_chunk_arg(chunk),
                settings.to_params(),
                geometry.mapping,
                F::elem_type()
            )
        );
        let geometry = LaunchGeometry::with_plane_per_item(capabilities, chunk.len());
        // In bounds: `chunk` is within the capacity.
        launch!(
            device,
            geometry,
            reduce_column_stats(
                self.diagonal.as_arg(),
                self.column_stats.as_arg(),
                self.matrix_stats.as_arg(),
                self.progress.as_arg(),
                self.to_chunk_arg(chunk),
                settings.to_params(),
                geometry.mapping,
                F::elem_type()
            )
        );
        let mut remaining = 0..settings.to_params().last_attempt + 1;
        loop {
            let attempts = self.read_progress(chunk, |words| words[ATTEMPT])?;
            let Some(attempt) = attempts.into_iter().filter(|attempt| remaining.contains(attempt)).min() else {
                return Ok(());
            };
            self.run_attempt(attempt, input, sizes, chunk, settings)?;
            remaining.start = attempt + 1;
        }
    }

    fn run_attempt(
        &self, attempt: u32, input: &Buffer<F>, sizes: &Buffer<u32>, chunk: &Range<usize>, settings: &CholeskySettings,
    ) -> Result<()> {
        let (device, capabilities) = (input.device(), input.device().capabilities());
        let geometry = LaunchGeometry::with_plane_per_item(capabilities, chunk.len() * self.column_count);
        // In bounds: as in `factor_chunk`, which has written a permutation of 0..n for each matrix.
        launch!(
            device,
            geometry,
            load_shifted(
                input.as_arg(),
                sizes.as_arg(),
                self.permutation.as_arg(),
                self.matrix_stats.as_arg(),
                self.progress.as_arg(),
                self.schur.as_arg(),
                self.factor.as_arg(),
                self.deferred_scales.as_arg(),
                self.counters.as_arg(),
                attempt,
                self.to_chunk_arg(chunk),
                settings.to_params(),
                geometry.mapping,
                F::elem_type()
            )
        );
        let width = capabilities.get_vector_width(size_of::<F>()).clamp(4, PANEL_WIDTH);
        let (panel_count, is_fused) = (settings.n.div_ceil(PANEL_WIDTH), capabilities.has_grid_sync);
        for panel in 0..if is_fused { 1 } else { panel_count } {
            let update_count = if is_fused { panel_count * (panel_count + 1) / 2 } else { panel_count - panel };
            let [sizes, progress, counters] = [sizes, &self.progress, &self.counters].map(Buffer::as_arg);
            let (schur, factor, params) = (self.schur.as_arg(), self.factor.as_arg(), settings.to_params());
            let (task_count, chunk_arg, float) = (chunk.len() * update_count, self.to_chunk_arg(chunk), F::elem_type());
            device.throttle_launches()?;
            if capabilities.cpu_core_count.is_some() {
                let geometry = LaunchGeometry::with_unit_per_item(capabilities, task_count).interleave_items();
                let mapping = geometry.mapping;
                // In bounds: `column_count` and `pitch` are multiples of `PANEL_WIDTH`, and at least n.
                launch!(
                    device,
                    geometry,
                    eliminate_panel_cpu(
                        width, sizes, progress, schur, factor, attempt, panel, chunk_arg, params, mapping, float
                    )
                );
            } else {
                let unit_count = if chunk.len() * settings.n > MAX_WIDE_CUBE_COLUMN_COUNT { 32 } else { 128 };
                let geometry = LaunchGeometry::from_cube_count(capabilities, task_count, unit_count);
                // In bounds: as above, and `counters` has a word for each column.
                launch!(
                    device,
                    geometry,
                    eliminate_panel_gpu(
                        width, sizes, progress, counters, schur, factor, attempt, panel, chunk_arg, params, is_fused,
                        float
                    )
                );
            }
        }
        Ok(())
    }
}
