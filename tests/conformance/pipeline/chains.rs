use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use dspk_ops::{
    Device, Error, Layout, Probe, Recording, Samples, WhitenOptions, Whitener,
    pipeline::{Output, Pipeline},
    signal::*,
    whiten::Preset,
};
use dspk_tests::{error_metrics::*, matrices::create_rng, signals::*};
use faer::Mat;
use rand::RngExt;

use crate::{
    Suite, add_tests, assert_error_contains,
    signal::{SAMPLE_RATE, download_block, generate_counts},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        chain_matches_composed_oracles,
        fir_stages_are_bitwise_identical_for_any_range,
        first_filter_decodes_every_sample_type,
        whitener_pipeline_matches_whitener_output,
        invalid_arguments_return_matchable_errors,
        layout_that_changes_between_calls_returns_error,
        resident_block_is_limited_to_one_kilosort_batch,
    );
}

pub(super) const HIGH_PASS: Butterworth = Butterworth { order: 3, band: Band::HighPass(300.0) };

fn to_stored_samples<S>(signal: &Mat<f64>, convert: fn(f64) -> S) -> Vec<S> {
    signal.row_iter().flat_map(|row| row.iter().map(|&value| convert(value))).collect()
}

pub(super) fn create_pipeline(device: &Device, recording: &Samples) -> Pipeline {
    let layout = recording.layout();
    Pipeline::new(device, &layout, &(0..layout.channels).map(Some).collect::<Vec<_>>()).unwrap()
}

pub(super) fn stream_to_matrix(pipeline: &Pipeline, recording: &Samples) -> Mat<f64> {
    let mut values = Vec::new();
    let mut sink = |bytes: &[u8]| {
        values.extend(bytes.chunks(4).map(|word| f32::from_le_bytes(word.try_into().unwrap())));
        Ok(())
    };
    pipeline.stream(recording, Output::Float32, &mut sink, &mut |_, _| ()).unwrap();
    to_matrix(&values, pipeline.channels())
}

fn chain_matches_composed_oracles(device: &Device) {
    let signal = generate_counts(9001, 6, 500.0);
    let samples = to_stored_samples(&signal, |value| value as i16);
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    let (lists, taps) = (find_nearest_channels(&generate_two_column_positions(6), 5), [0.5, -1.0, 2.0, 0.25]);
    let low_pass = Butterworth { order: 3, band: Band::LowPass(2000.0) };
    let weights = Mat::from_fn(3, 6, |i, j| (i as f64 - j as f64) / 4.0);
    let build_pipeline = || {
        create_pipeline(device, &recording)
            .then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE)?)?
            .then(LocalReference::from_neighbours(device, Centre::Median, &lists)?)?
            .then(Resampler::new(device, 2, 5)?)?
            .then(ChannelMatrix::new(device, &flatten_matrices(std::slice::from_ref(&weights)), 6)?)?
            .then(Filter::new(device, &low_pass, 12_000.0)?)?
            .then(Fir::from_taps(device, &taps)?)
    };
    let pipeline = build_pipeline().unwrap();
    assert_eq!((pipeline.channels(), pipeline.sample_rate(), pipeline.length(9001)), (3, 12_000.0, 3601));

    let filtered =
        map_channels(&signal, |channel| PolesAndZeros::from_design(&HIGH_PASS, SAMPLE_RATE).filter_zero_phase(channel));
    let downsampled =
        map_channels(&subtract_neighbours(&filtered, &lists, compute_median), |channel| resample_signal(channel, 2, 5));
    let expected = map_channels(&(downsampled * weights.transpose()), |channel| {
        convolve_signal(&PolesAndZeros::from_design(&low_pass, 12_000.0).filter_zero_phase(channel), &taps, 1, 1)
    });
    assert!(
        compute_relative_error(
            &download_block(pipeline.apply(&device.upload(&samples, &[9001, 6]).unwrap())),
            &expected
        ) < 1e-4
    );
    for block_len in [97, 1200, usize::MAX] {
        assert!(
            compute_relative_error(
                &stream_to_matrix(&pipeline.clone().with_block_samples(block_len), &recording),
                &expected
            ) < 1e-4
        );
    }

    let (mut blocks, mut last_progress) = (Vec::new(), (0, 0));
    let collect_block = |block: Range<u64>| {
        blocks.push(block);
        Ok(())
    };
    let (ranges, progress) = ([10..260, 7..7, 3600..3601], &mut |done, all| last_progress = (done, all));
    pipeline
        .with_block_samples(100)
        .for_each_block(&recording, &ranges, progress, |block| Ok(block.clone()), collect_block)
        .unwrap();
    assert_eq!((blocks, last_progress), (vec![10..110, 110..210, 210..260, 3600..3601], (251, 251)));
}

fn fir_stages_are_bitwise_identical_for_any_range(device: &Device) {
    let samples = to_stored_samples(&generate_counts(17_000, 3, 500.0), |value| value as f32 / 7.0);
    let (recording, rng) = (Samples::new(&samples, 3, SAMPLE_RATE).unwrap(), &mut create_rng(5));
    for (tap_count, up, down) in [(10, 1, 1), (10, 1, 12), (3, 7, 3), (400, 147, 160), (5000, 1, 1)] {
        let smoothed =
            create_pipeline(device, &recording).then(Fir::from_taps(device, &vec![0.1; tap_count]).unwrap()).unwrap();
        let pipeline = smoothed.then(Resampler::new(device, up, down).unwrap()).unwrap();
        let length = pipeline.length(17_000) as usize;
        let expected = download_block(pipeline.read(&recording, 0..length as u64));
        let random_ranges = (0..8).map(|_| rng.random_range(0..length - 40)).map(|start| start..start + 1 + start % 40);
        for range in random_ranges.chain([0..1, length - 1..length]) {
            let actual = download_block(pipeline.read(&recording, range.start as u64..range.end as u64));
            assert_eq!(actual, expected.get(range, ..), "{up}/{down}");
        }
        assert_eq!(pipeline.read(&recording, 5..5).unwrap().shape(), [0, 3]);
    }
}

fn first_filter_decodes_every_sample_type(device: &Device) {
    fn check_sample_type<S: Sample>(device: &Device, offset: f64, convert: fn(f64) -> S, design: Butterworth) {
        let signal = generate_counts(2500, 71, offset);
        let samples = to_stored_samples(&signal, convert);
        let recording = Samples::new(&samples, 71, SAMPLE_RATE).unwrap();
        let filtered = map_channels(&signal, |channel| {
            PolesAndZeros::from_design(&design, SAMPLE_RATE).filter_zero_phase(channel)
        });
        // Vectors of contiguous columns, of permuted ones, and with a missing one.
        let columns: Vec<_> = (3..19)
            .map(Some)
            .chain((0..16).map(|i| Some(i * 23 % 71)))
            .chain((55..70).map(Some))
            .chain([None])
            .collect();
        let decoded = Pipeline::new(device, &recording.layout(), &columns).unwrap();
        let pipeline = decoded.then(Filter::new(device, &design, SAMPLE_RATE).unwrap()).unwrap();
        let expected = Mat::from_fn(1800, 48, |i, j| columns[j].map_or(0.0, |column| filtered[(i + 700, column)]));
        assert!(
            compute_relative_error(&download_block(pipeline.read(&recording, 700..2500)), &expected) < 1e-4,
            "{}",
            S::TYPE
        );
    }
    check_sample_type(device, -100.0, |value| value as i16, HIGH_PASS);
    check_sample_type(device, -100.0, |value| value as i16, Butterworth { order: 2, band: Band::HighPass(20.0) });
    check_sample_type(device, 32_768.0, |value| value as u16, HIGH_PASS);
    check_sample_type(device, -1e6, |value| value as i32, HIGH_PASS);
    check_sample_type(device, 0.0, |value| value as f32, HIGH_PASS);
}

fn whitener_pipeline_matches_whitener_output(device: &Device) {
    let samples = to_stored_samples(&generate_counts(61_000, 5, 500.0), |value| value as i16);
    let (recording, mut probe) =
        (Samples::new(&samples, 5, SAMPLE_RATE).unwrap(), Probe::from_positions(&generate_two_column_positions(5)));
    probe.channels[1].excluded = true;
    for preset in [Preset::Standard, Preset::Kilosort4] {
        let whitener =
            Whitener::fit(device, &recording, &probe, &WhitenOptions { preset, ..Default::default() }).unwrap();
        let device_whitener = whitener.on(device).unwrap();
        // This range spans two of Kilosort's batches.
        let expected = to_matrix(&whitener.apply(device, &recording).unwrap(), 5).get(59_900..60_100, ..).to_owned();
        assert!(
            compute_relative_error(
                &download_block(device_whitener.pipeline().read(&recording, 59_900..60_100)),
                &expected
            ) < 1e-5
        );
        let conditioned = download_block(device_whitener.conditioning().unwrap().read(&recording, 59_900..60_100));
        assert_eq!(conditioned.col(1).norm_max(), 0.0);
        assert!(
            compute_relative_error(&(conditioned * to_matrix(&whitener.matrix(), 5).transpose()), &expected) < 1e-5
        );
    }
}

fn invalid_arguments_return_matchable_errors(device: &Device) {
    let samples = [0.0, 0.0, 0.0, 0.0, 0.0, f32::NAN];
    let recording = Samples::new(&samples, 2, SAMPLE_RATE).unwrap();
    let (pipeline, create_filter) =
        (create_pipeline(device, &recording), || Filter::new(device, &HIGH_PASS, SAMPLE_RATE).unwrap());
    let result = pipeline.read(&recording, 1..4);
    assert!(matches!(&result, Err(Error::InvalidParameter { value, .. }) if value == "1..4"));
    assert_error_contains(result, "within a recording of 3 samples");
    let result = pipeline.read(&Samples::new(&samples, 3, SAMPLE_RATE).unwrap(), 0..1);
    assert!(matches!(&result, Err(Error::Mismatch { actual, .. }) if actual == "3"));
    assert_error_contains(result, "expected 2 stored channels");
    assert_error_contains(
        pipeline.clone().then(create_filter()).unwrap().read(&recording, 0..1),
        "sample 2 of channel 1",
    );
    assert_error_contains(
        pipeline.clone().then(Reference::new(device, Centre::Mean, &[None; 4]).unwrap()),
        "(samples, 4)",
    );
    let downsampled = pipeline.clone().then(Resampler::new(device, 1, 12).unwrap()).unwrap();
    assert_error_contains(downsampled.then(create_filter()), "expected 2500 Hz, got 30000 Hz");
    let narrow_notch = Filter::new(device, Design::Notch { frequency: 50.0, quality: 1e9 }, SAMPLE_RATE).unwrap();
    assert_error_contains(pipeline.then(narrow_notch), "cut-off is too low");
    assert_error_contains(Pipeline::new(device, &recording.layout(), &[]), "at least one channel");
    assert_error_contains(
        Pipeline::new(device, &Layout { sample_rate: 0.0, ..recording.layout() }, &[None]),
        "sample rate",
    );
}

fn layout_that_changes_between_calls_returns_error(device: &Device) {
    /// Reports a single channel from the second call on.
    struct ShrinkingRecording(Layout, AtomicUsize);

    impl Recording for ShrinkingRecording {
        fn layout(&self) -> Layout {
            if self.1.fetch_add(1, SeqCst) == 0 { self.0 } else { Layout { channels: 1, ..self.0 } }
        }

        fn read(&self, _: u64, bytes: &mut [u8]) -> io::Result<()> {
            bytes.fill(0);
            Ok(())
        }
    }

    let recording = Samples::new(&[0i16; 6400], 64, SAMPLE_RATE).unwrap();
    let pipeline =
        create_pipeline(device, &recording).then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE).unwrap()).unwrap();
    let result = pipeline.read(&ShrinkingRecording(recording.layout(), 0.into()), 0..100);
    assert!(matches!(result, Err(Error::Mismatch { actual, .. }) if actual == "1"));
}

fn resident_block_is_limited_to_one_kilosort_batch(device: &Device) {
    let samples = to_stored_samples(&generate_counts(60_123, 2, 500.0), |value| value as i16);
    let (recording, probe) =
        (Samples::new(&samples, 2, SAMPLE_RATE).unwrap(), Probe::from_positions(&[[0.0, 0.0], [0.0, 20.0]]));
    let options = WhitenOptions { preset: Preset::Kilosort4, ..Default::default() };
    let whitener = Whitener::fit(device, &recording, &probe, &options).unwrap().on(device).unwrap();
    let stored = device.upload(&samples, &[60_123, 2]).unwrap();
    assert_eq!(whitener.apply(&stored.slice_leading_rows(60_122).unwrap()).unwrap().shape(), [60_122, 2]);
    assert_error_contains(whitener.apply(&stored), "stream a longer recording");
}
