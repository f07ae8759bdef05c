//! Detects line noise in a recording.

use std::ops::Range;

use dspk_core::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::options::MIN_SPIKE_SAMPLE_RATE;
use crate::{
    Recording,
    pipeline::Pipeline,
    signal::{line_noise::PROBE_CHANNEL_COUNT, windows::compute_quantile},
};

const MAINS_FREQUENCIES: [f64; 2] = [50.0, 60.0];

/// Samples by which the lag may differ from the nominal period.
const LAG_OFFSETS: [isize; 3] = [-2, 0, 2];

/// An excerpt needs this many pairs of consecutive periods.
const MIN_PAIR_COUNT: usize = 7;

/// The periodic fraction of the variance that counts as line noise: on any one channel, or on average. Aperiodic
/// noise reaches about half of each.
const MIN_CHANNEL_CORRELATION: f64 = 0.2;
const MIN_MEAN_CORRELATION: f64 = 0.1;

/// A single tone or a narrow band has at least this fraction of its correlation at lags well within the period.
/// Whitening suppresses those, and they cause no false spikes.
const TONE_FRACTION: f64 = 0.8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LineNoise {
    /// Nominal, in Hz.
    pub frequency: f64,
    /// The live channels with the strongest line noise.
    pub channels: Vec<usize>,
}

impl LineNoise {
    /// Deserialised values are untrusted.
    pub fn is_in_range(&self, live_count: usize, sample_rate: f64) -> bool {
        MAINS_FREQUENCIES.contains(&self.frequency)
            && sample_rate >= MIN_SPIKE_SAMPLE_RATE
            && self.channels.iter().all(|&channel| channel < live_count)
    }
}

/// The line noise in the first of `excerpts` of the `pipeline` that has any.
pub(super) fn detect_line_noise(
    pipeline: Pipeline, recording: &dyn Recording, excerpts: &[Range<u64>], live_count: usize,
) -> Result<Option<LineNoise>> {
    // Each excerpt is one block.
    let pipeline =
        pipeline.with_block_alignment(excerpts.first().map_or(1, |excerpt| (excerpt.end - excerpt.start) as usize));
    let detect_in_excerpt = |samples: &Range<u64>| {
        let values = pipeline.read(recording, samples.clone())?.into_host()?;
        let rows: Vec<_> = values.chunks(pipeline.channels()).map(|row| &row[..live_count]).collect();
        let candidates = MAINS_FREQUENCIES.map(|frequency| LAG_OFFSETS.map(|offset| (frequency, offset)));
        let detections = candidates.as_flattened().par_iter().filter_map(|&(frequency, offset)| {
            let lag = ((pipeline.sample_rate() / frequency).round() as usize).saturating_add_signed(offset);
            let (strength, channels) = find_periodic_channels(&rows, lag)?;
            Some((strength, LineNoise { frequency, channels }))
        });
        Ok(detections.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, line_noise)| line_noise))
    };
    let mut detected = None;
    pipeline.for_each_block(recording, excerpts, &mut |_, _| (), detect_in_excerpt, |line_noise| {
        detected = detected.take().or(line_noise);
        Ok(())
    })?;
    Ok(detected)
}

/// If `rows` are periodic in `lag`: the maximum correlation, and the channels with the highest correlations.
fn find_periodic_channels(rows: &[&[f32]], lag: usize) -> Option<(f64, Vec<usize>)> {
    let periods: Vec<_> = rows.chunks_exact(lag.max(1)).collect();
    if periods.len() <= MIN_PAIR_COUNT {
        return None;
    }
    let channel_count = rows[0].len();
    let sum_products = |first: &[&[f32]], second: &[&[f32]]| {
        let mut sums = vec![0f32; channel_count];
        for (a, b) in first.iter().zip(second) {
            sums.iter_mut().zip(a.iter().zip(*b)).for_each(|(sum, (a, b))| *sum += a * b);
        }
        sums
    };
    let energies: Vec<_> = periods.iter().map(|period| sum_products(period, period)).collect();
    let products: Vec<_> = periods.windows(2).map(|pair| sum_products(pair[0], pair[1])).collect();
    // The median over the pairs ignores two spikes that happen to be a period apart.
    let compute_correlation = |channel: usize| {
        let normalise_product = |(products, energies): (&Vec<f32>, &[Vec<f32>])| {
            let scale = (f64::from(energies[0][channel]) * f64::from(energies[1][channel])).sqrt();
            if scale > 0.0 { f64::from(products[channel]) / scale } else { 0.0 }
        };
        compute_quantile(products.iter().zip(energies.windows(2)).map(normalise_product).collect(), 0.5)
    };
    let correlations: Vec<_> = (0..channel_count).map(compute_correlation).collect();
    let mut channels = Vec::from_iter(0..channel_count);
    channels.sort_by(|&a, &b| correlations[b].total_cmp(&correlations[a]));
    channels.truncate(PROBE_CHANNEL_COUNT);
    let (max_correlation, mean) = (correlations[channels[0]], correlations.iter().sum::<f64>() / channel_count as f64);
    if max_correlation < MIN_CHANNEL_CORRELATION && mean < MIN_MEAN_CORRELATION {
        return None;
    }
    let trace: Vec<_> = rows.iter().map(|row| f64::from(row[channels[0]])).collect();
    let compute_autocorrelation = |lag: usize| trace.iter().zip(&trace[lag..]).map(|(a, b)| a * b).sum::<f64>();
    let inner_maximum = (lag / 12..lag / 4).map(compute_autocorrelation).fold(0.0, f64::max);
    (inner_maximum < TONE_FRACTION * compute_autocorrelation(lag)).then_some((max_correlation, channels))
}
