//! Cancellation of the operations that read a recording in blocks.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread::{self, ThreadId},
};

use dspk_ops::{
    CancellationToken, Device, Error, Layout, Recording, Result, Samples, WhitenOptions, Whitener,
    events::{PeakOptions, detect_peaks},
    pipeline::Output,
    signal::Filter,
};
use dspk_tests::{error_metrics::to_matrix, signals::generate_noise};

use super::chains::{HIGH_PASS, create_pipeline, stream_to_matrix};
use crate::{
    Suite, add_tests,
    whiten::{SAMPLE_RATE, create_probe, round_to_i16},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        cancellation_stops_fit,
        cancellation_stops_stream,
        cancellation_stops_detection,
        sink_is_not_called_after_cancellation,
    );
}

const CHANNEL_COUNT: usize = 4;
const BLOCK_LEN: usize = 600;
const SAMPLE_COUNT: usize = 30 * BLOCK_LEN;
const MAX_WORKER_COUNT: usize = 3;

/// Counts the reads on worker threads, and cancels the worker's current token in one of them.
struct CancellingRecording<'a> {
    samples: Samples<'a>,
    calling_thread: ThreadId,
    read_count: AtomicUsize,
    cancelling_read_index: usize,
}

impl Recording for CancellingRecording<'_> {
    fn layout(&self) -> Layout {
        self.samples.layout()
    }

    fn read(&self, first_row: u64, bytes: &mut [u8]) -> io::Result<()> {
        let is_worker = thread::current().id() != self.calling_thread;
        if is_worker && self.read_count.fetch_add(1, SeqCst) == self.cancelling_read_index {
            // This reaches the caller's token only if the worker has inherited it.
            CancellationToken::get_current().cancel();
        }
        self.samples.read(first_row, bytes)
    }
}

/// Cancels `operation` at its first, middle and last read, and checks that it then still gives its original result.
fn assert_cancellable<T: PartialEq>(operation: impl Fn(&Samples, &dyn Recording) -> Result<T>) {
    let values = round_to_i16(&generate_noise(SAMPLE_COUNT, CHANNEL_COUNT, 1));
    let samples = Samples::new(&values, CHANNEL_COUNT, SAMPLE_RATE).unwrap();
    let run_operation = |cancelling_read_index: usize| {
        let calling_thread = thread::current().id();
        let recording = CancellingRecording { samples, calling_thread, read_count: 0.into(), cancelling_read_index };
        (CancellationToken::new().run(|| operation(&samples, &recording)), recording.read_count.into_inner())
    };
    let (expected, total_read_count) = run_operation(usize::MAX);
    assert!(total_read_count >= SAMPLE_COUNT / BLOCK_LEN);
    for read_index in [0, total_read_count / 2, total_read_count - 1] {
        let (result, read_count) = run_operation(read_index);
        assert!(matches!(result, Err(Error::Cancelled)), "read {read_index}");
        // The cancelling worker has not delivered its block, so each other worker can start at most two more.
        assert!(read_count <= read_index + 2 * MAX_WORKER_COUNT, "{read_count} reads after index {read_index}");
    }
    assert!(run_operation(usize::MAX).0.unwrap() == expected.unwrap());
}

fn cancellation_stops_fit(device: &Device) {
    let options = WhitenOptions { block_samples: Some(BLOCK_LEN), ..Default::default() };
    assert_cancellable(|_, recording| Whitener::fit(device, recording, &create_probe(CHANNEL_COUNT), &options));
}

fn cancellation_stops_stream(device: &Device) {
    assert_cancellable(|samples, recording| {
        let pipeline = create_pipeline(device, samples).then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE)?)?;
        let mut output = Vec::new();
        let mut sink = |bytes: &[u8]| io::Write::write_all(&mut output, bytes);
        pipeline.with_block_samples(BLOCK_LEN).stream(recording, Output::Float32, &mut sink, &mut |_, _| ())?;
        Ok(output)
    });
}

fn cancellation_stops_detection(device: &Device) {
    assert_cancellable(|samples, recording| {
        let pipeline = create_pipeline(device, samples).then(Filter::new(device, &HIGH_PASS, SAMPLE_RATE)?)?;
        let (pipeline, options) = (pipeline.with_block_samples(BLOCK_LEN), PeakOptions::default());
        let detection = detect_peaks(&pipeline, recording, &create_probe(CHANNEL_COUNT), &options, &mut |_, _| ())?;
        Ok((detection.peaks, detection.noise_levels))
    });
}

fn sink_is_not_called_after_cancellation(device: &Device) {
    let values = round_to_i16(&generate_noise(SAMPLE_COUNT, CHANNEL_COUNT, 2));
    let recording = Samples::new(&values, CHANNEL_COUNT, SAMPLE_RATE).unwrap();
    let (pipeline, token) =
        (create_pipeline(device, &recording).with_block_samples(BLOCK_LEN), CancellationToken::new());
    let mut byte_count = 0;
    let mut sink = |bytes: &[u8]| {
        byte_count += bytes.len();
        Ok(())
    };
    let result = token.run(|| pipeline.stream(&recording, Output::Float32, &mut sink, &mut |_, _| token.cancel()));
    assert!(matches!(result, Err(Error::Cancelled)));
    assert_eq!(byte_count, BLOCK_LEN * CHANNEL_COUNT * size_of::<f32>());
    assert!(matches!(token.run(|| pipeline.read(&recording, 0..10)), Err(Error::Cancelled)));
    assert_eq!(stream_to_matrix(&pipeline, &recording), to_matrix(&values, CHANNEL_COUNT));
}
