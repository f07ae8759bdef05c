//! Peak detection on a recording, with thresholds that track its noise levels.

use std::{collections::VecDeque, ops::Range};

use dspk_core::{Buffer, Result};

use super::{
    checks::check_pipeline,
    noise_ranges::select_noise_ranges,
    peak_lists::Peaks,
    peaks::{PeakDetector, PeakOptions},
    quantiles::measure_noise_levels,
    source::Source,
    tracking::{NoiseChange, NoiseTracker, TRACKING_RADIUS},
};
use crate::{
    Probe, Recording,
    invalid::InvalidSamples,
    pipeline::{Pipeline, Progress},
    signal::noise::{NOISE_WINDOW_LEN, compute_window_noise, scale_by_window},
};

/// The result of [`detect_peaks`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Detection {
    /// In order of time, and then of channel.
    pub peaks: Peaks,
    /// Each channel's level over the `noise_stretches`.
    pub noise_levels: Vec<f32>,
    /// In samples of the pipeline's output. Empty if every examined window is flat.
    pub noise_stretches: Vec<Range<u64>>,
    /// How far each channel's tracked noise level deviated from that level.
    pub noise_changes: Vec<NoiseChange>,
    /// These are excluded from the noise levels, and have no peaks.
    pub invalid_samples: InvalidSamples,
}

/// A block whose thresholds depend on the noise levels of later windows.
struct PendingBlock {
    block: Buffer<f32>,
    read_range: Range<u64>,
    samples: Range<u64>,
}

/// The peaks of a pipeline's entire output, beyond `options.threshold` times the local noise level.
///
/// A pipeline that starts with a high-pass filter masks [invalid samples](crate::invalid), as a whitener's does.
pub fn detect_peaks(
    pipeline: &Pipeline, recording: &dyn Recording, probe: &Probe, options: &PeakOptions, progress: Progress,
) -> Result<Detection> {
    let (sample_rate, output_len) = (pipeline.sample_rate(), pipeline.length(recording.layout().samples));
    options.check(probe, sample_rate)?;
    check_pipeline(pipeline, probe.channels.len(), sample_rate)?;
    let pipeline = &pipeline.clone().with_estimated_masking(recording)?.with_block_alignment(NOISE_WINDOW_LEN);

    let stored_ranges = select_noise_ranges(&pipeline.to_decoding_pipeline(), recording)?;
    let to_output = |range: Range<u64>| pipeline.length(range.start)..pipeline.length(range.end);
    let noise_stretches: Vec<_> = stored_ranges.into_iter().map(to_output).collect();
    let stretches = if noise_stretches.is_empty() { &[0..output_len; 1][..] } else { &noise_stretches };
    let mut noise_levels = measure_noise_levels(Source::Stretches { pipeline, recording, stretches }, true)?;
    let rounding_levels = pipeline.compute_rounding_levels();
    for (level, &rounding_level) in noise_levels.iter_mut().zip(&rounding_levels).filter(|(level, _)| **level > 0.0) {
        *level = level.max(rounding_level);
    }
    let detector = PeakDetector::new(pipeline.device(), probe, sample_rate, &noise_levels, options)?;

    let read_block = |samples: &Range<u64>| {
        let read_range = detector.get_read_range(samples, output_len);
        let (block, mask) = pipeline.read_masked(recording, read_range.clone())?;
        let rows = (samples.start - read_range.start) as usize..(samples.end - read_range.start) as usize;
        // Reading the levels also completes the block, which another stream uses next.
        let levels = compute_window_noise(&block, rows)?.to_vec()?;
        let invalid_runs = pipeline.list_invalid_runs(mask.as_ref(), samples)?;
        Ok((PendingBlock { block, read_range, samples: samples.clone() }, levels, invalid_runs))
    };
    let mut tracker = NoiseTracker::new(&noise_levels, &rounding_levels);
    let (mut peaks, mut pending, mut collector) =
        (Peaks::default(), VecDeque::new(), pipeline.create_invalid_collector());
    let count_windows = |sample_count: u64| sample_count.div_ceil(NOISE_WINDOW_LEN as u64) as usize;
    pipeline.for_each_block(
        recording,
        &[0..output_len; 1],
        progress,
        read_block,
        |(block, levels, invalid_runs)| {
            pending.push_back(block);
            tracker.push_windows(&levels);
            collector.add_runs(invalid_runs);
            let known_count = tracker.count_windows();
            let is_ready = |oldest: &mut PendingBlock| {
                known_count >= (count_windows(oldest.read_range.end) + TRACKING_RADIUS).min(count_windows(output_len))
            };
            while let Some(PendingBlock { block, read_range, samples }) = pending.pop_front_if(is_ready) {
                let window_offset = (read_range.start % NOISE_WINDOW_LEN as u64) as usize;
                let scales = tracker.compute_scales(&read_range, &samples);
                let scaled = scales.map(|scales| scale_by_window(&block, &scales, window_offset)).transpose()?;
                peaks.append(detector.find_peaks(
                    scaled.as_ref().unwrap_or(&block),
                    &block,
                    read_range.start,
                    &samples,
                )?);
            }
            Ok(())
        },
    )?;
    Ok(Detection {
        peaks,
        noise_levels,
        noise_stretches,
        noise_changes: tracker.changes,
        invalid_samples: collector.finish(),
    })
}
