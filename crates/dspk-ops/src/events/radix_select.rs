//! The passes of a radix selection, with no readback between them.

use dspk_core::{Buffer, LaunchGeometry, Result};
use dspk_kernels::events::radix_select::*;

use super::source::CachedSource;
use crate::{launch::launch, signal::get_row_vector_width, tuning::events::*};

/// Selects each channel's quantiles for all `fractions` in the same four passes. With a `centre`, they are quantiles
/// of the absolute deviation from it. With `skips_blanks`, each is the median of the non-blank samples.
pub(super) fn select_quantiles(
    source: &CachedSource, fractions: &[f64], centre: Option<&Selection>, skips_blanks: bool,
) -> Result<Vec<Selection>> {
    let create_selection = |&fraction: &f64| Selection::new(source, fraction, skips_blanks);
    let selections = fractions.iter().map(create_selection).collect::<Result<Vec<_>>>()?;
    for shift in (0..=TOP_SHIFT).rev().step_by(DIGIT_BITS as usize) {
        source
            .visit_blocks(|_, block| selections.iter().try_for_each(|each| each.count_digits(block, shift, centre)))?;
        selections.iter().try_for_each(|selection| selection.select_digit(shift))?;
    }
    Ok(selections)
}

/// One quantile of every channel.
pub(super) struct Selection {
    /// Its fractional index in the sorted samples.
    rank: f64,
    skips_blanks: bool,
    histograms: Buffer<u32>,
    state: Buffer<u32>,
}

impl Selection {
    fn get_histogram_shape(source: &CachedSource) -> [usize; 3] {
        let capabilities = source.device.capabilities();
        let core_count = capabilities.cpu_core_count.unwrap_or(1).min(capabilities.max_unit_count);
        let run_count = (source.sample_count as usize).div_ceil(MIN_HISTOGRAM_RUN_LEN);
        [core_count.min(run_count), HISTOGRAM_ROWS, source.channel_count]
    }

    /// The device memory of one selection.
    pub fn count_bytes(source: &CachedSource) -> usize {
        Self::get_histogram_shape(source).iter().product::<usize>() * size_of::<u32>()
    }

    fn new(source: &CachedSource, fraction: f64, skips_blanks: bool) -> Result<Self> {
        let device = &source.device;
        let histograms = Buffer::empty(device, &Self::get_histogram_shape(source))?;
        let width = get_row_vector_width(device, source.channel_count);
        let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), histograms.len() / width);
        // In bounds: the kernel receives the buffer's length.
        launch!(
            device,
            geometry,
            clear_histograms(width, histograms.as_arg(), histograms.len() / width, geometry.mapping)
        );
        device.throttle_launches()?;
        let state = Buffer::empty(device, &[STATE_ROWS, source.channel_count])?;
        // With blanks the kernels compute each channel's rank, and only the interpolation weight is needed here.
        let rank = if skips_blanks { 0.5 } else { fraction * (source.sample_count - 1) as f64 };
        Ok(Self { rank, skips_blanks, histograms, state })
    }

    fn count_digits(&self, block: &Buffer<f32>, shift: u32, centre: Option<&Selection>) -> Result<()> {
        let (device, row_count, channel_count) = (block.device(), block.shape()[0], block.shape()[1]);
        assert_eq!(channel_count, self.state.shape()[1]);
        let (capabilities, skips_blanks, is_centred) =
            (device.capabilities(), self.skips_blanks, centre.is_some().into());
        let prefix_mask = u32::MAX.checked_shl(shift + DIGIT_BITS).unwrap_or(0);
        let new_pass = |run_len| RadixPassLaunch { row_count, channel_count, run_len, shift, prefix_mask, is_centred };
        let (block, centres) = (block.as_arg(), centre.unwrap_or(self).state.as_arg());
        let (state, histograms) = (self.state.as_arg(), self.histograms.as_arg());
        if capabilities.cpu_core_count.is_some() {
            let (core_count, width) = (self.histograms.shape()[0], get_row_vector_width(device, channel_count));
            let geometry = LaunchGeometry::from_cube_count(capabilities, 1, core_count);
            let pass = new_pass(row_count.div_ceil(core_count));
            // In bounds: each core has a histogram, and the states are as wide as the block.
            launch!(device, geometry, count_digits_cpu(width, block, centres, state, histograms, pass, skips_blanks));
        } else {
            let max_width = 1 << (capabilities.shared_bytes / size_of::<u32>() / BIN_COUNT).clamp(1, 32).ilog2();
            let tile_width = channel_count.next_power_of_two().max(4).min(max_width);
            let tile_count = channel_count.div_ceil(tile_width);
            let run_count =
                (HISTOGRAM_CUBES_PER_MULTIPROCESSOR * capabilities.multiprocessor_count / tile_count).max(1);
            let run_len = row_count.div_ceil(run_count).clamp(MIN_HISTOGRAM_RUN_LEN, MAX_HISTOGRAM_RUN_LEN);
            let unit_count = 1 << capabilities.max_unit_count.min(HISTOGRAM_UNIT_COUNT).ilog2();
            // In bounds: the histogram and the states are as wide as the block, and a surplus cube has no rows.
            launch!(
                device,
                LaunchGeometry::from_cube_count(capabilities, tile_count * row_count.div_ceil(run_len), unit_count),
                count_digits_gpu(
                    block,
                    centres,
                    state,
                    histograms,
                    new_pass(run_len),
                    tile_width,
                    unit_count,
                    skips_blanks
                )
            );
        }
        device.throttle_launches()
    }

    fn select_digit(&self, shift: u32) -> Result<()> {
        let (device, copy_count, channel_count) =
            (self.state.device(), self.histograms.shape()[0], self.state.shape()[1]);
        if copy_count > 1 {
            let width = get_row_vector_width(device, channel_count);
            let (histograms, pitch) = (self.histograms.as_arg(), channel_count / width);
            let geometry = LaunchGeometry::with_unit_per_item(device.capabilities(), HISTOGRAM_ROWS * pitch);
            // In bounds: the kernel receives the buffer's shape.
            launch!(device, geometry, merge_histograms(width, histograms, copy_count, pitch, geometry.mapping));
            device.throttle_launches()?;
        }
        let geometry = LaunchGeometry::with_plane_per_item(device.capabilities(), channel_count);
        let (rank, rank_step) = (self.rank as u32, (self.rank.fract() > 0.0).into());
        let query = RankQueryLaunch { channel_count, shift, rank, rank_step };
        let (histogram, state) = (self.histograms.as_arg(), self.state.as_arg());
        // In bounds: the histogram and the state have a column for each channel.
        launch!(device, geometry, select_radix_digit(histogram, state, query, self.skips_blanks, geometry.mapping));
        device.throttle_launches()
    }

    /// The quantile of each channel.
    pub fn read_values(&self, source: &CachedSource) -> Result<Vec<f64>> {
        let state = self.state.clone().into_host()?;
        let get_row = |row: usize| state[row * source.channel_count..][..source.channel_count].iter();
        if let Some(channel) = get_row(HAS_NON_FINITE).position(|&flag| flag != 0) {
            return Err(source.diagnose_non_finite(channel));
        }
        let interpolate = |(&lower, &upper)| {
            let [lower, upper] = [lower, upper].map(|bits| f64::from(f32::from_bits(bits)));
            lower + (upper - lower) * self.rank.fract()
        };
        Ok(get_row(LOWER).zip(get_row(UPPER)).map(interpolate).collect())
    }
}
