use std::{io, ops::Range};

use dspk_ops::{
    Device, Layout, Probe, Recording, Samples, Simulation, WhitenOptions, Whitener, events::*, pipeline::Pipeline,
};
use dspk_tests::error_metrics::flatten_matrices;
use faer::Mat;

use super::{SAMPLE_RATE, create_two_shank_probe, generate_quantised_noise, upload_block};
use crate::{Suite, add_tests, assert_error_contains, capabilities::supports_long_loops};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        results_are_independent_of_block_size,
        quantile_rejects_too_many_samples,
        noise_ranges_exclude_gaps,
        simulated_spikes_are_detected,
    );
    // Software Vulkan would take a minute.
    add_tests!(suite, if supports_long_loops; quantile_of_uncached_source_is_exact);
}

fn create_identity_pipeline(device: &Device, recording: &dyn Recording) -> Pipeline {
    let layout = recording.layout();
    Pipeline::new(device, &layout, &(0..layout.channels).map(Some).collect::<Vec<_>>()).unwrap()
}

fn results_are_independent_of_block_size(device: &Device) {
    let (signal, probe) = (generate_quantised_noise(700, 7, 8.0), create_two_shank_probe(7));
    let (block, stored) = (upload_block(device, &signal), flatten_matrices::<f32>(std::slice::from_ref(&signal)));
    let recording = &Samples::new(&stored, 7, SAMPLE_RATE).unwrap();
    let concatenated =
        upload_block(device, &Mat::from_fn(500, 7, |i, j| signal[(if i < 100 { i } else { i + 200 }, j)]));
    let cutter = WaveformCutter::new(device, &probe, SAMPLE_RATE, &WaveformOptions::default()).unwrap();
    let download_waveforms = |cut: &Waveforms| (cut.values().to_vec().unwrap(), cut.channels().to_vec().unwrap());
    for block_len in [13, 64, 699] {
        let pipeline = &create_identity_pipeline(device, recording).with_block_samples(block_len);
        let source = Source::Stretches { pipeline, recording, stretches: &[300..700, 5..5, 0..100] };
        assert_eq!(noise_levels(source).unwrap(), noise_levels(&concatenated).unwrap());
        assert_eq!(quantiles(source, &[0.1, 1.0]).unwrap(), quantiles(&concatenated, &[0.1, 1.0]).unwrap());
        assert_eq!(levels(source).unwrap(), levels(&concatenated).unwrap());
        for exclusion in [Exclusion::ByChannel, Exclusion::Radius(50.0)] {
            let options = PeakOptions { sign: Sign::Both, exclusion, exclusion_ms: 0.2, threshold: 4.0 };
            let detector = PeakDetector::new(device, &probe, SAMPLE_RATE, &[8.0; 7], &options).unwrap();
            let mut peaks = detector.stream(pipeline, recording, &mut |_, _| ()).unwrap();
            assert!(peaks.len() > 40 && peaks == detector.detect(&block).unwrap());
            let in_order = cutter.stream(pipeline, recording, &peaks, &mut |_, _| ()).unwrap();
            assert!(
                download_waveforms(&in_order)
                    == download_waveforms(&cutter.cut(&block, &detector.locate(&block).unwrap()).unwrap())
            );
            peaks.samples.reverse();
            let streamed = cutter.stream(pipeline, recording, &peaks, &mut |_, _| ()).unwrap();
            let uploaded = BlockPeaks::new(&block, &peaks).unwrap();
            assert!(download_waveforms(&streamed) == download_waveforms(&cutter.cut(&block, &uploaded).unwrap()));
            assert_eq!(uploaded.to_host().unwrap(), peaks);
        }
    }
    let other =
        WaveformCutter::new(device, &create_two_shank_probe(8), SAMPLE_RATE, &WaveformOptions::default()).unwrap();
    let result =
        other.stream(&create_identity_pipeline(device, recording), recording, &Peaks::default(), &mut |_, _| ());
    assert_error_contains(result, "8 channels in the pipeline's output, got 7");
}

/// A recording of any length, in which every channel repeats the values 0 to 1023.
struct Sawtooth(u64);

impl Recording for Sawtooth {
    fn layout(&self) -> Layout {
        Layout { samples: self.0, ..Samples::new::<i16>(&[], 64, SAMPLE_RATE).unwrap().layout() }
    }

    fn read(&self, first: u64, bytes: &mut [u8]) -> io::Result<()> {
        for (row, sample) in bytemuck::cast_slice_mut::<u8, i16>(bytes).chunks_mut(64).zip(first..) {
            row.fill((sample % 1024) as i16);
        }
        Ok(())
    }
}

fn compute_sawtooth_median(device: &Device, range: Range<u64>) -> dspk_ops::Result<Vec<Vec<f32>>> {
    let recording = &Sawtooth(1 << 33);
    let pipeline = &create_identity_pipeline(device, recording);
    quantiles(Source::Stretches { pipeline, recording, stretches: &[range] }, &[0.5])
}

fn quantile_rejects_too_many_samples(device: &Device) {
    assert_error_contains(compute_sawtooth_median(device, 0..1 << 32), "at most 4294967295");
}

/// The range has more than 2²⁶ values, so each pass reads it again.
fn quantile_of_uncached_source_is_exact(device: &Device) {
    assert_eq!(compute_sawtooth_median(device, 1 << 32..(1 << 32) + 1025 * 1024).unwrap(), [[511.5; 64]]);
}

fn noise_ranges_exclude_gaps(device: &Device) {
    let mut simulation = Simulation::new(4, 900_000, 1);
    let probe = Probe::from_channel_count(4);
    let select_ranges =
        |samples: &[i16]| noise_stretches(device, &Samples::new(samples, 4, SAMPLE_RATE).unwrap(), &probe).unwrap();
    let count_samples = |stretches: &[Range<u64>]| stretches.iter().map(|range| range.end - range.start).sum::<u64>();
    let ranges = select_ranges(&simulation.samples);
    assert!(count_samples(&ranges) == 120_000 && ranges[0].start < 30_000 && ranges[39].end > 870_000);
    assert_eq!(count_samples(&select_ranges(&simulation.samples[..4 * 1000])), 1000);
    simulation.samples[4 * 60_000..4 * 840_000].fill(3);
    let ranges_with_gap = select_ranges(&simulation.samples);
    assert!(
        count_samples(&ranges_with_gap) >= 60_000
            && ranges_with_gap.iter().all(|range| range.end <= 60_000 || range.start >= 840_000)
    );
    assert!(select_ranges(&[3; 4000]).is_empty());
}

fn simulated_spikes_are_detected(device: &Device) {
    let simulation = Simulation::new(32, 45_000, 3);
    let (recording, probe) =
        (&Samples::new(&simulation.samples, 32, SAMPLE_RATE).unwrap(), Probe::from_positions(&simulation.positions));
    let whitener = Whitener::fit(device, recording, &probe, &WhitenOptions::default()).unwrap().on(device).unwrap();
    let (pipeline, stretches) = (whitener.pipeline(), &noise_stretches(device, recording, &probe).unwrap());
    let noise = noise_levels(Source::Stretches { pipeline, recording, stretches }).unwrap();
    let detector = PeakDetector::new(device, &probe, SAMPLE_RATE, &noise, &PeakOptions::default()).unwrap();
    let peaks = detector.stream(pipeline, recording, &mut |_, _| ()).unwrap();
    let repeated = detector.stream(&pipeline.clone().with_block_samples(1800), recording, &mut |_, _| ()).unwrap();
    assert_eq!((&repeated.samples, &repeated.channels), (&peaks.samples, &peaks.channels));
    let is_detected =
        |&&(sample, channel): &&(u64, usize)| {
            peaks.samples.iter().zip(&peaks.channels).any(|(peak_sample, &peak_channel)| {
                peak_sample.abs_diff(sample) <= 3 && peak_channel as usize == channel
            })
        };
    let detected_count = simulation.spikes.iter().filter(is_detected).count();
    assert!(10 * detected_count > 9 * simulation.spikes.len().max(peaks.len()), "{detected_count} of {}", peaks.len());
}
