//! Removal of all harmonics of the mains frequency, with the period measured in each segment of a recording.

use std::ops::Range;

use dspk_core::{Buffer, Device, LaunchGeometry, Result};
use dspk_kernels::signal::line_noise::{SegmentLaunch, TAP_COUNT, fold_periods, subtract_template};
use rayon::prelude::*;

use super::{ChannelMatrix, get_row_vector_width};
use crate::launch::launch;

/// A segment has 25 or 30 periods, so subtracting their mean removes 4% or less of the noise's variance.
const SEGMENT_SECONDS: f64 = 0.5;

/// The relative deviation from the nominal frequency that is searched.
const FREQUENCY_TOLERANCE: f64 = 0.005;

/// The period is measured at a lag of up to this many periods, which divides its error by the same factor.
const MAX_LAG_PERIOD_COUNT: usize = 16;

/// Channels on which the period is measured.
pub(crate) const PROBE_CHANNEL_COUNT: usize = 8;

pub(crate) struct LineNoiseRemoval {
    /// In samples.
    nominal_period: f64,
    segment_len: usize,
    selection: ChannelMatrix,
}

impl LineNoiseRemoval {
    /// The period is measured on the first `PROBE_CHANNEL_COUNT` of `probe_channels`, each below `channel_count`.
    pub fn new(
        device: &Device, frequency: f64, sample_rate: f64, probe_channels: &[usize], channel_count: usize,
    ) -> Result<Self> {
        let mut weights = vec![0.0; PROBE_CHANNEL_COUNT * channel_count];
        weights.chunks_mut(channel_count).zip(probe_channels).for_each(|(row, &channel)| row[channel] = 1.0);
        Ok(Self {
            nominal_period: sample_rate / frequency,
            segment_len: (SEGMENT_SECONDS * sample_rate).ceil() as usize,
            selection: ChannelMatrix::new(device, &weights, channel_count)?,
        })
    }

    pub fn get_segment_len(&self) -> usize {
        self.segment_len
    }

    /// The segments that overlap `samples` in a signal of `sample_count`. The last one includes the remainder.
    pub fn list_segments(&self, samples: &Range<u64>, sample_count: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let len = self.segment_len as u64;
        let last = (sample_count / len).saturating_sub(1);
        let indices = (samples.start / len).min(last)..samples.end.div_ceil(len).min(last + 1);
        indices.map(move |index| index * len..if index == last { sample_count } else { (index + 1) * len })
    }

    /// Subtracts the periodic part of each of `segments`, which are rows of `block`.
    pub fn apply_in_place(&self, block: &Buffer<f32>, segments: impl Iterator<Item = Range<usize>>) -> Result<()> {
        let (device, channel_count) = (block.device(), block.shape()[1]);
        let selected = self.selection.apply(block)?.into_host()?;
        let selected = selected.as_chunks().0;
        let width = get_row_vector_width(device, channel_count);
        let pitch = channel_count / width;
        for rows in segments {
            let Some(period) = measure_period(&selected[rows.clone()], self.nominal_period) else { continue };
            let template_len = period as usize + TAP_COUNT;
            let template = Buffer::<f32>::empty(device, &[template_len, channel_count])?;
            let (first_row, row_count) = (rows.start, rows.len());
            let segment = || SegmentLaunch { first_row, row_count, pitch, period, template_len };
            let by_phase = LaunchGeometry::with_unit_per_item(device.capabilities(), template_len * pitch);
            let by_row = LaunchGeometry::with_unit_per_item(device.capabilities(), row_count * pitch);
            let mapping = by_row.mapping;
            // In bounds: slicing `selected` has checked the rows, and the template covers every tap of every phase.
            launch!(device, by_phase, fold_periods(width, block.as_arg(), template.as_arg(), segment(), mapping));
            launch!(device, by_row, subtract_template(width, block.as_arg(), template.as_arg(), segment(), mapping));
            device.throttle_launches()?;
        }
        Ok(())
    }
}

/// The period in samples at the maximum of the autocorrelation, or `None` for under three periods.
fn measure_period(rows: &[[f32; PROBE_CHANNEL_COUNT]], nominal_period: f64) -> Option<f32> {
    let period_count = ((rows.len() as f64 / nominal_period * 2.0 / 3.0) as usize).min(MAX_LAG_PERIOD_COUNT);
    if period_count < 2 {
        return None;
    }
    let nominal_lag = period_count as f64 * nominal_period;
    let radius = (FREQUENCY_TOLERANCE * nominal_lag) as usize + 2;
    let lags = nominal_lag as usize - radius..nominal_lag as usize + radius + 1;
    let leading = rows[..rows.len() - lags.end].as_flattened();
    let correlate = |lag: usize| f64::from(compute_correlation(leading, rows[lag..].as_flattened()));
    let correlations: Vec<_> = lags.clone().into_par_iter().with_min_len(8).map(correlate).collect();
    let argmax = (1..lags.len() - 1).max_by(|&a, &b| correlations[a].total_cmp(&correlations[b]))?;
    let [before, peak, after] = [argmax - 1, argmax, argmax + 1].map(|index| correlations[index]);
    let vertex = 0.5 * (after - before) / (2.0 * peak - before - after);
    let lag = (lags.start + argmax) as f64 + if vertex.abs() <= 1.0 { vertex } else { 0.0 };
    Some((lag / period_count as f64) as f32)
}

/// Σ aᵢ bᵢ in f32, over the complete chunks of 32 values in both. Independent sums let the compiler vectorise it.
fn compute_correlation(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 32];
    for (a, b) in a.as_chunks::<32>().0.iter().zip(b.as_chunks::<32>().0) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
    }
    sums.into_iter().sum()
}
