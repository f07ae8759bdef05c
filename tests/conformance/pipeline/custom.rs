//! Stages that the caller implements.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use cubecl::{calculate_cube_count_elemwise, prelude::*};
use dspk_ops::{
    Buffer, Device, Error, Runtime, Samples, WhitenOptions, Whitener,
    events::{PeakOptions, detect_peaks},
    pipeline::{BlockPosition, CustomStage, MAX_CHANNELS, Output},
    signal::{DelayCorrection, Filter, Fir, Resampler},
    whiten::Preset,
};
use dspk_tests::{error_metrics::*, signals::*};
use faer::Mat;

use super::chains::{HIGH_PASS, create_pipeline, stream_to_matrix};
use crate::{
    Suite, add_tests, assert_error_contains,
    whiten::{SAMPLE_RATE, apply_high_pass, create_probe, round_to_i16},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        custom_stage_matches_oracle_bitwise_for_any_block_size,
        custom_stage_runs_between_built_in_stages,
        custom_stage_follows_whitener_with_invalid_samples,
        detection_masks_invalid_samples_before_custom_stage,
        invalid_properties_are_rejected_when_stage_is_added,
        wrong_output_shape_returns_error,
        properties_that_change_between_calls_are_ignored,
        stage_error_and_panic_propagate_and_device_remains_usable,
    );
    add_tests!(
        suite,
        if |device: &Device| device.runtime() != Runtime::Cpu && Runtime::Cpu.is_compiled();
        output_on_other_device_returns_error
    );
}

const LAG: usize = 7;
const GAIN_PERIOD: usize = 3;

#[derive(CubeLaunch, CubeType)]
struct DifferenceArgs {
    first_row: usize,
    input_row_count: usize,
    output_channel_count: usize,
    gain_phase: usize,
}

#[cube(launch)]
fn compute_lagged_difference(input: &[f32], output: &mut [f32], args: &DifferenceArgs) {
    if ABSOLUTE_POS < output.len() {
        let output_row = ABSOLUTE_POS / args.output_channel_count;
        let channel = ABSOLUTE_POS % args.output_channel_count;
        let row = args.first_row + output_row;
        let pitch = args.output_channel_count + 1;
        let mut difference = 0.0f32;
        if row + LAG < args.input_row_count {
            difference = input[(row + LAG) * pitch + channel + 1];
        }
        if row >= LAG {
            difference -= input[(row - LAG) * pitch + channel];
        }
        output[ABSOLUTE_POS] = difference * f32::cast_from(1 + (args.gain_phase + output_row) % GAIN_PERIOD);
    }
}

/// Depends on its halo, the ends of the signal and the sample index, and has one channel fewer than its input.
struct LaggedDifference;

impl CustomStage for LaggedDifference {
    fn get_halo(&self) -> usize {
        LAG
    }

    fn get_output_channel_count(&self, input_channel_count: usize) -> dspk_ops::Result<usize> {
        Ok(input_channel_count - 1)
    }

    fn apply(&self, input: &Buffer<f32>, position: &BlockPosition) -> dspk_ops::Result<Buffer<f32>> {
        let (BlockPosition { input_range, output_range, sample_count, .. }, halo) = (position, LAG as u64);
        assert_eq!(*input_range, output_range.start.saturating_sub(halo)..(output_range.end + halo).min(*sample_count));
        assert_eq!(input.shape()[0], get_len(input_range));
        let args = DifferenceArgsLaunch {
            first_row: (output_range.start - input_range.start) as usize,
            input_row_count: input.shape()[0],
            output_channel_count: input.shape()[1] - 1,
            gain_phase: output_range.start as usize % GAIN_PERIOD,
        };
        let output = Buffer::empty(input.device(), &[get_len(output_range), input.shape()[1] - 1])?;
        let client = input.device().client();
        let cube_dim = CubeDim::new(client, 1 << 16);
        let cube_count = calculate_cube_count_elemwise(client, output.len(), cube_dim);
        compute_lagged_difference::launch(client, cube_count, cube_dim, input.as_arg(), output.as_arg(), args);
        Ok(output)
    }
}

fn compute_expected_difference(signal: &Mat<f64>) -> Mat<f64> {
    let get_sample = |row: usize, channel: usize| if row < signal.nrows() { signal[(row, channel)] } else { 0.0 };
    Mat::from_fn(signal.nrows(), signal.ncols() - 1, |i, j| {
        (get_sample(i + LAG, j + 1) - get_sample(i.wrapping_sub(LAG), j)) * (1 + i % GAIN_PERIOD) as f64
    })
}

fn get_len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// A stage without a halo, from a closure.
struct ClosureStage<F>(F);

impl<F> CustomStage for ClosureStage<F>
where
    F: Fn(&Buffer<f32>, u64) -> dspk_ops::Result<Buffer<f32>> + Send + Sync + 'static,
{
    fn apply(&self, input: &Buffer<f32>, position: &BlockPosition) -> dspk_ops::Result<Buffer<f32>> {
        self.0(input, position.output_range.start)
    }
}

/// Returns its input. The nth call for a property returns element n of its list, or the last.
struct ScriptedStage {
    halos: (AtomicUsize, Vec<usize>),
    channel_counts: (AtomicUsize, Vec<usize>),
}

impl ScriptedStage {
    fn new(halos: &[usize], channel_counts: &[usize]) -> Self {
        Self { halos: (0.into(), halos.to_vec()), channel_counts: (0.into(), channel_counts.to_vec()) }
    }
}

fn get_next_value((call_count, values): &(AtomicUsize, Vec<usize>)) -> usize {
    values[call_count.fetch_add(1, SeqCst).min(values.len() - 1)]
}

impl CustomStage for ScriptedStage {
    fn get_halo(&self) -> usize {
        get_next_value(&self.halos)
    }

    fn get_output_channel_count(&self, _: usize) -> dspk_ops::Result<usize> {
        Ok(get_next_value(&self.channel_counts))
    }

    fn apply(&self, input: &Buffer<f32>, _: &BlockPosition) -> dspk_ops::Result<Buffer<f32>> {
        Ok(input.clone())
    }
}

fn custom_stage_matches_oracle_bitwise_for_any_block_size(device: &Device) {
    let samples = round_to_i16(&generate_noise(401, 6, 1));
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    let pipeline = create_pipeline(device, &recording).then(LaggedDifference).unwrap().then(LaggedDifference).unwrap();
    // Integers of this size are exact in f32.
    let expected = compute_expected_difference(&compute_expected_difference(&to_matrix(&samples, 6)));
    assert_eq!(pipeline.channels(), 4);
    for block_len in [5, 100, usize::MAX] {
        assert_eq!(stream_to_matrix(&pipeline.clone().with_block_samples(block_len), &recording), expected);
    }
    let resident = pipeline.apply(&device.upload(&samples, &[401, 6]).unwrap()).unwrap();
    assert_eq!(download_matrices(&resident)[0], expected);
    assert_eq!(pipeline.read(&recording, 9..9).unwrap().shape(), [0, 4]);
}

fn custom_stage_runs_between_built_in_stages(device: &Device) {
    let (samples, taps) = (round_to_i16(&generate_noise(6001, 5, 2)), [0.5, -1.0, 2.0]);
    let recording = Samples::new(&samples, 5, SAMPLE_RATE).unwrap();
    // The delay correction returns more rows than are requested, and the resampler changes the sample indices.
    let build_pipeline = || {
        create_pipeline(device, &recording)
            .then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE)?)?
            .then(Resampler::new(device, 2, 5)?)?
            .then(DelayCorrection::new(device, &[0.0; 5])?)?
            .then(LaggedDifference)?
            .then(Fir::from_taps(device, &taps)?)
    };
    let resampled = map_channels(&apply_high_pass(&to_matrix(&samples, 5)), |channel| resample_signal(channel, 2, 5));
    let expected =
        map_channels(&compute_expected_difference(&resampled), |channel| convolve_signal(channel, &taps, 1, 1));
    for block_len in [333, usize::MAX] {
        let actual = stream_to_matrix(&build_pipeline().unwrap().with_block_samples(block_len), &recording);
        assert!(compute_relative_error(&actual, &expected) < 1e-4, "block length {block_len}");
    }
}

fn generate_signal_with_gap(sample_count: usize) -> Mat<f64> {
    let mut signal = generate_noise(sample_count, 6, 3) + Mat::<f64>::full(sample_count, 6, 2000.0);
    signal.get_mut(4100..4400, 2).fill(0.0);
    signal
}

fn custom_stage_follows_whitener_with_invalid_samples(device: &Device) {
    // The signal spans two of Kilosort's batches. Only the standard preset masks the gap.
    let samples = round_to_i16(&generate_signal_with_gap(61_000));
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    for preset in [Preset::Standard, Preset::Kilosort4] {
        let options = WhitenOptions { preset, ..Default::default() };
        let whitener = Whitener::fit(device, &recording, &create_probe(6), &options).unwrap();
        let whitened = to_matrix(&whitener.apply(device, &recording).unwrap(), 6);
        let pipeline = whitener.on(device).unwrap().pipeline().clone().then(LaggedDifference).unwrap();
        let actual = stream_to_matrix(&pipeline.clone().with_block_samples(4200), &recording);
        assert!(compute_relative_error(&actual, &compute_expected_difference(&whitened)) < 1e-5, "{preset:?}");
        let invalid_counts = pipeline.find_invalid_samples(&recording, &mut |_, _| ()).unwrap().counts;
        let is_masked = whitened.get(4100..4400, 2).norm_max() == 0.0 && invalid_counts[2] >= 300;
        assert_eq!(is_masked, preset == Preset::Standard);
    }
}

fn detection_masks_invalid_samples_before_custom_stage(device: &Device) {
    let mut signal = generate_signal_with_gap(12_000);
    add_spikes(&mut signal, &[2000, 9000], 3, 900.0, 1.0);
    let samples = round_to_i16(&signal);
    let recording = Samples::new(&samples, 6, SAMPLE_RATE).unwrap();
    let filtered =
        create_pipeline(device, &recording).then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE).unwrap()).unwrap();
    let extended = filtered.clone().then(ClosureStage(|input: &Buffer<f32>, _| Ok(input.clone()))).unwrap();
    let [expected, actual] = [filtered, extended].map(|pipeline| {
        detect_peaks(&pipeline, &recording, &create_probe(6), &PeakOptions::default(), &mut |_, _| ()).unwrap()
    });
    assert!(actual.invalid_samples.counts[2] >= 300 && !actual.peaks.is_empty());
    assert_eq!((actual.peaks, actual.invalid_samples), (expected.peaks, expected.invalid_samples));
}

fn invalid_properties_are_rejected_when_stage_is_added(device: &Device) {
    let pipeline = create_pipeline(device, &Samples::new(&[0i16; 4], 4, SAMPLE_RATE).unwrap());
    for channel_count in [0, MAX_CHANNELS + 1, usize::MAX] {
        let result = pipeline.clone().then(ScriptedStage::new(&[0], &[channel_count]));
        assert!(matches!(result, Err(Error::InvalidParameter { value, .. }) if value == channel_count.to_string()));
    }
    let result = pipeline.then(ScriptedStage::new(&[usize::MAX], &[4]));
    assert!(matches!(result, Err(Error::LimitExceeded { actual: u64::MAX, limit, .. }) if limit == 1 << 25));
}

fn wrong_output_shape_returns_error(device: &Device) {
    let recording = Samples::new(&[1i16; 400], 4, SAMPLE_RATE).unwrap();
    for shape in [&[9, 4][..], &[11, 4], &[10, 3], &[4, 10], &[40], &[10, 4, 1], &[0, 4]] {
        // Only the blocks from sample 50 on have the wrong shape.
        let stage = ClosureStage(move |input: &Buffer<f32>, first_sample| match first_sample {
            ..50 => Ok(input.clone()),
            _ => Buffer::empty(input.device(), shape),
        });
        let pipeline = create_pipeline(device, &recording).then(stage).unwrap().with_block_samples(10);
        let result = pipeline.stream(&recording, Output::Int16 { scale: 1.0 }, &mut |_| Ok(()), &mut |_, _| ());
        assert!(matches!(&result, Err(Error::ShapeMismatch { actual, .. }) if actual == shape), "{result:?}");
        assert_error_contains(result, "a custom stage's output of shape [10, 4]");
    }
}

fn output_on_other_device_returns_error(device: &Device) {
    let (recording, other_device) =
        (Samples::new(&[1i16; 400], 4, SAMPLE_RATE).unwrap(), Device::open(Runtime::Cpu).unwrap());
    let other_name = other_device.to_string();
    let stage = ClosureStage(move |input: &Buffer<f32>, _| Buffer::empty(&other_device, input.shape()));
    assert_error_contains(
        create_pipeline(device, &recording).then(stage).unwrap().read(&recording, 0..10),
        &other_name,
    );
}

fn properties_that_change_between_calls_are_ignored(device: &Device) {
    let samples = round_to_i16(&generate_noise(100, 4, 4));
    let recording = Samples::new(&samples, 4, SAMPLE_RATE).unwrap();
    let pipeline = create_pipeline(device, &recording).then(ScriptedStage::new(&[0, 1000], &[4, 9])).unwrap();
    assert_eq!(stream_to_matrix(&pipeline.with_block_samples(30), &recording), to_matrix(&samples, 4));
    // The stage's output matches only its later channel count.
    let pipeline = create_pipeline(device, &recording).then(ScriptedStage::new(&[0], &[9, 4])).unwrap();
    assert!(matches!(pipeline.read(&recording, 0..10), Err(Error::ShapeMismatch { actual, .. }) if actual == [10, 4]));
}

fn stage_error_and_panic_propagate_and_device_remains_usable(device: &Device) {
    let samples = round_to_i16(&generate_noise(100, 4, 5));
    let recording = Samples::new(&samples, 4, SAMPLE_RATE).unwrap();
    let stream_with_failure = |fail: fn() -> Error| {
        let stage = ClosureStage(move |input: &Buffer<f32>, first_sample| match first_sample {
            40 => Err(fail()),
            _ => Ok(input.clone()),
        });
        let pipeline = create_pipeline(device, &recording).then(stage).unwrap().with_block_samples(10);
        pipeline.stream(&recording, Output::Float32, &mut |_| Ok(()), &mut |_, _| ())
    };
    assert!(matches!(stream_with_failure(|| Error::AliasedInput), Err(Error::AliasedInput)));
    let payload = catch_unwind(AssertUnwindSafe(|| stream_with_failure(|| panic!("expected panic")))).unwrap_err();
    assert_eq!(payload.downcast_ref::<&str>(), Some(&"expected panic"));
    assert_eq!(stream_to_matrix(&create_pipeline(device, &recording), &recording), to_matrix(&samples, 4));
}
