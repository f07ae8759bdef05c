//! Creates a plan: selects a fit's channels, samples and conditioning.

use dspk_core::{Device, Result};
use rayon::prelude::*;

use super::{
    Covariance, FitPlan, Neighbourhood, Preset, Progress, Report, WhitenOptions,
    accumulation::MAX_OVERVIEW_CHANNEL_COUNT,
    checks::check_sufficient_data,
    conditioning::Conditioning,
    fit_ranges::{select_fit_ranges, subtract_ranges},
    groups::create_groups,
    line_noise::detect_line_noise,
    neighbours::{compute_reference_gains, select_reference_groups},
    screening::{ScreeningResult, screen_windows},
    window_stats::find_extremes,
};
use crate::{
    Probe, Recording,
    invalid::{ChannelCriteria, InvalidSamples},
    pipeline::{count_samples, select_excerpts},
    signal::windows::{MIN_WINDOW_LEN, Window, compute_quantile, get_window_len},
};

/// Line noise and the density of spikes are estimated on excerpts of this many windows.
const EXCERPT_WINDOW_COUNT: usize = 10;

/// There is an excerpt for each second that is fitted, up to this many.
const MAX_EXCERPT_COUNT: u64 = 6;

impl FitPlan {
    /// Checks the options and screens the recording.
    pub fn new(
        device: &Device, recording: &dyn Recording, probe: &Probe, options: &WhitenOptions, progress: Progress,
    ) -> Result<Self> {
        let layout = recording.layout();
        let (excluded, included) = (0..probe.channels.len()).partition(|&index| probe.channels[index].excluded);
        let mut conditioning = Conditioning {
            preset: options.preset,
            layout,
            probe: probe.clone(),
            live: included,
            delays: Default::default(),
            filter: None,
            reference: None,
            offsets: Vec::new(),
            invalid_criteria: Vec::new(),
            reference_gains: Vec::new(),
            line_noise: None,
        };
        conditioning.validate()?;
        conditioning.filter = options.resolve_filter(layout.sample_rate)?;
        // Without a filter, a fit accepts fewer samples than screening needs.
        let min_len = if conditioning.filter.is_some() { MIN_WINDOW_LEN as u64 } else { 2 };
        let reason = format_args!("the recording has {} samples, and a fit needs at least {min_len}", layout.samples);
        check_sufficient_data(layout.samples >= min_len, reason)?;
        let report = Report {
            preset: options.preset,
            channels: probe.channels.len(),
            excluded_channels: excluded,
            delays: options.delays,
            filter: conditioning.filter,
            stretches: options.stretches.clone().map_or_else(|| select_fit_ranges(&layout, options.preset), Ok)?,
            neighbourhood: options.resolve_neighbourhood(probe.has_geometry())?,
            epsilon: options.epsilon.unwrap_or(if options.preset == Preset::Kilosort4 { 1e-6 } else { 0.0 }),
            covariance: Covariance::Total,
            ..Report::default()
        };
        let ((version, selection, neighbour_cache), block_samples) = (Default::default(), options.block_samples);
        let mut plan = Self { version, conditioning, report, block_samples, selection, neighbour_cache };
        plan.validate()?;
        plan.screen_recording(device, recording, options, progress)?;
        plan.conditioning.delays = options.delays;
        plan.select_reference(options);
        plan.select_samples(device, recording, options)?;
        if options.preset == Preset::SpikeInterface && options.epsilon.is_none() {
            plan.report.epsilon = plan.estimate_spikeinterface_epsilon(device, recording)?;
        }
        Ok(plan)
    }

    /// Finds the live channels, their offsets and their criteria for invalid samples, and the windows to exclude.
    fn screen_recording(
        &mut self, device: &Device, recording: &dyn Recording, options: &WhitenOptions, progress: Progress,
    ) -> Result<()> {
        let (layout, fit_ranges) = (self.conditioning.layout, self.report.stretches.clone());
        let (candidate_count, window_len) = (self.conditioning.live.len(), get_window_len(layout.sample_rate));
        let unscreened = self.build_pipeline(device)?;
        let is_standard = options.preset == Preset::Standard;
        let removes_mean = is_standard && !unscreened.removes_offsets();
        let mut offsets =
            unscreened.to_decoding_pipeline().with_raw_offsets(recording, &fit_ranges)?.download_offsets()?;
        offsets.truncate(candidate_count);
        self.conditioning.offsets.clone_from(&offsets);
        offsets.resize(candidate_count, 0.0);

        let mut live = Vec::from_iter(0..candidate_count);
        if layout.samples < MIN_WINDOW_LEN as u64 {
            // Too few samples to screen.
        } else if is_standard {
            if !options.keeps_invalid {
                self.conditioning.invalid_criteria = unscreened.estimate_criteria(recording, &fit_ranges)?;
                self.conditioning.invalid_criteria.truncate(candidate_count);
            }
            let (windows, invalid_samples) =
                self.build_pipeline(device)?.measure_windows(recording, &fit_ranges, window_len, progress)?;
            let result = screen_windows(&windows, &self.conditioning.list_live_channels(), options.keeps_invalid)?;
            if !options.keeps_invalid {
                let estimate_criteria = |&channel: &usize| ChannelCriteria::from_windows(&windows, channel);
                self.conditioning.invalid_criteria = result.live.par_iter().map(estimate_criteria).collect();
            }
            offsets.iter_mut().zip(&result.means).for_each(|(offset, mean)| *offset += mean);
            live.clone_from(&result.live);
            self.record_screening(result, invalid_samples);
        } else {
            let constant = self.find_constant_channels(device, recording, progress)?;
            live.retain(|channel| !constant.contains(channel));
            self.report.dead_channels = constant.iter().map(|&channel| self.conditioning.live[channel]).collect();
        }
        self.conditioning.offsets = live.iter().filter(|_| removes_mean).map(|&channel| offsets[channel]).collect();
        self.conditioning.live = live.iter().map(|&channel| self.conditioning.live[channel]).collect();
        self.conditioning.validate()?;
        let reason = "every window has a flat channel or an artefact: exclude the channels that drop out";
        check_sufficient_data(count_samples(&self.report.left_out) < count_samples(&fit_ranges), reason)
    }

    /// The channel indices of `result` refer to the channels that were live before screening.
    fn record_screening(&mut self, result: ScreeningResult, mut invalid_samples: InvalidSamples) {
        let (report, candidates) = (&mut self.report, &self.conditioning.live);
        let to_probe_indices = |channels: &[usize]| channels.iter().map(|&index| candidates[index]).collect();
        report.noise = vec![0.0; report.channels];
        candidates.iter().zip(result.noise).for_each(|(&channel, noise)| report.noise[channel] = noise);
        report.digital_channels = to_probe_indices(&result.digital);
        report.dead_channels = to_probe_indices(&result.dead);
        invalid_samples.remove_channels(&[&report.digital_channels[..], &report.dead_channels].concat());
        report.invalid_samples = invalid_samples;
        (report.flat_windows, report.artefact_windows) = (result.flat, result.artefacts);
        (report.silent_windows, report.left_out) = (result.silent, result.excluded);
        let to_live_index = |(channel, fraction)| Some((result.live.binary_search(&channel).ok()?, fraction));
        self.selection.intermittent_channels = result.intermittent.iter().copied().filter_map(to_live_index).collect();
    }

    /// The live channels that are constant while others vary, which a preset would amplify without bound.
    fn find_constant_channels(
        &self, device: &Device, recording: &dyn Recording, progress: Progress,
    ) -> Result<Vec<usize>> {
        let (raw, fit_ranges) = (self.build_pipeline(device)?.to_decoding_pipeline(), &self.report.stretches);
        let list_constant = |windows: &[Window]| {
            let is_constant = |&channel: &usize| matches!(find_extremes(windows, channel), [min, max] if min == max);
            let constant: Vec<_> = (0..self.conditioning.live.len()).filter(is_constant).collect();
            if constant.len() < self.conditioning.live.len() { constant } else { Vec::new() }
        };
        if list_constant(&raw.measure_pilot_windows(recording, fit_ranges)?).is_empty() {
            return Ok(Vec::new());
        }
        let window_len = get_window_len(raw.sample_rate());
        Ok(list_constant(&raw.measure_windows(recording, fit_ranges, window_len, progress)?.0))
    }

    /// Detects line noise, and selects the channel groups and their spike thresholds.
    fn select_samples(&mut self, device: &Device, recording: &dyn Recording, options: &WhitenOptions) -> Result<()> {
        let (sample_rate, live) = (self.conditioning.layout.sample_rate, self.conditioning.list_live_channels());
        let is_spike_band = options.is_spike_band(self.conditioning.filter, sample_rate);
        let ranges = subtract_ranges(&self.report.stretches, &self.report.left_out);
        let sample_count = count_samples(&ranges);
        let excerpt_count = ((sample_count as f64 / sample_rate) as u64).clamp(1, MAX_EXCERPT_COUNT);
        let excerpts = select_excerpts(&ranges, excerpt_count, EXCERPT_WINDOW_COUNT * get_window_len(sample_rate));
        if is_spike_band && !options.keeps_line_noise {
            let pipeline = self.conditioning.build_pipeline(device)?;
            self.conditioning.line_noise = detect_line_noise(pipeline, recording, &excerpts, live.len())?;
            self.report.line_frequency = self.conditioning.line_noise.as_ref().map(|line_noise| line_noise.frequency);
        }

        let is_spike_free =
            options.covariance == Covariance::SpikeFree || options.covariance == Covariance::Auto && is_spike_band;
        let is_wide = live.len() > MAX_OVERVIEW_CHANNEL_COUNT && self.report.neighbourhood != Neighbourhood::Global;
        if is_spike_free || is_wide {
            self.selection.groups = create_groups(&live, self.get_neighbour_lists(), &self.report.neighbourhood);
        }
        if is_spike_free {
            let pipeline = self.conditioning.build_pipeline(device)?;
            self.selection.select_thresholds(&pipeline, recording, &excerpts, sample_count, live.len())?;
        }
        if self.selection.spike_thresholds.iter().any(Option::is_some) {
            self.report.covariance = Covariance::SpikeFree;
            self.report.spike_thresholds = vec![None; self.report.channels];
            for (&channel, &threshold) in self.conditioning.live.iter().zip(&self.selection.spike_thresholds) {
                self.report.spike_thresholds[channel] = threshold;
            }
        } else if !is_wide {
            self.selection.groups.clear();
        }
        Ok(())
    }

    fn select_reference(&mut self, options: &WhitenOptions) {
        let live = self.conditioning.list_live_channels();
        self.report.live_channels = live.len();
        self.conditioning.reference = select_reference_groups(&live, options.reference, options.preset);
        if let Some((centre, groups)) = &self.conditioning.reference {
            let referenced = live.iter().zip(groups).filter(|(_, group)| group.is_some());
            self.report.reference = Some(*centre);
            self.report.referenced_shanks = referenced.map(|(channel, _)| channel.shank).collect();
            self.report.referenced_shanks.sort_unstable();
            self.report.referenced_shanks.dedup();
            if options.preset == Preset::Standard {
                self.conditioning.reference_gains = compute_reference_gains(&live, groups);
            }
        }
    }

    /// A thousandth of the median squared sample if that is below 1, estimated from the start of each fitted range.
    fn estimate_spikeinterface_epsilon(&self, device: &Device, recording: &dyn Recording) -> Result<f64> {
        let pipeline = self.build_pipeline(device)?;
        let (live_count, pitch) = (self.conditioning.live.len(), self.conditioning.get_pitch());
        let excerpt_len = ((1 << 20) / live_count / self.report.stretches.len()).max(1) as u64;
        let mut squares = Vec::new();
        for range in &self.report.stretches {
            let excerpt = range.start..range.end.min(range.start + excerpt_len);
            let samples = pipeline.read(recording, excerpt)?.into_host()?;
            squares.extend(samples.chunks(pitch).flat_map(|row| &row[..live_count]).map(|&x| f64::from(x).powi(2)));
        }
        let median = compute_quantile(squares, 0.5);
        Ok(if median < 1.0 { (1e-3 * median).max(1e-16) } else { 1e-16 })
    }
}
