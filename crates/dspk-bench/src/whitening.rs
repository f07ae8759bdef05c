use std::io;

use anyhow::{Result, bail};
use dspk_bench::time_median;
use dspk_ops::{
    Buffer, Device, Layout, Probe, Recording, Samples, Simulation, WhitenOptions, Whitener,
    signal::{Band, Butterworth, Centre, ChannelMatrix, Filter, Reference, SampleDecoder, SampleType},
    whiten::{Covariance, Output, Preset},
};
use ndarray::ArrayD;
use serde_json::{Value, json};

const SAMPLE_RATE: f64 = Simulation::SAMPLE_RATE;

/// Number of blocks in a streaming run.
const STREAM_BLOCK_COUNT: u64 = 30;

/// One block, repeated `STREAM_BLOCK_COUNT` times.
struct RepeatedBlock<'a>(Samples<'a>);

/// A recording whose `read` copies nothing: the samples are already in pinned memory, as the peer's are.
struct PinnedRecording(Layout);

impl Recording for PinnedRecording {
    fn layout(&self) -> Layout {
        self.0
    }

    fn read(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Ok(())
    }
}

impl Recording for RepeatedBlock<'_> {
    fn layout(&self) -> Layout {
        Layout { samples: STREAM_BLOCK_COUNT * self.0.layout().samples, ..self.0.layout() }
    }

    fn read(&self, first_sample: u64, bytes: &mut [u8]) -> io::Result<()> {
        let layout = self.0.layout();
        let start = first_sample % layout.samples;
        let (head, tail) =
            bytes.split_at_mut(bytes.len().min((layout.samples - start) as usize * layout.get_row_bytes()));
        self.0.read(start, head)?;
        if tail.is_empty() { Ok(()) } else { self.read(0, tail) }
    }
}

/// The values of `block` are int16 samples.
pub fn run_benchmark(device: &Device, work: &str, block: &ArrayD<f64>) -> Result<Value> {
    let channel_count = block.shape()[1];
    let samples: Vec<i16> = block.iter().map(|&sample| sample as i16).collect();
    let recording = Samples::new(&samples, channel_count, SAMPLE_RATE)?;
    let probe = Probe::from_positions(&Simulation::new(channel_count, 0, 0).positions);
    let preset = if work.ends_with("kilosort4") { Preset::Kilosort4 } else { Preset::Standard };
    // Pinned memory that is not refilled contains stale data of other copies, which would count as invalid samples.
    let options = WhitenOptions { preset, keeps_invalid: work == "pinned", ..WhitenOptions::default() };
    let whitener = Whitener::fit(device, &recording, &probe, &options)?;
    let on_device = whitener.on(device)?;
    let stored = device.upload(&samples, block.shape())?;
    match work.trim_end_matches(" kilosort4") {
        "block" => time_median(|| Ok(on_device.apply(&stored)?.wait()?)),
        "robustness" => time_robustness(device, &samples, &probe),
        "stages" => time_stages(device, &stored, &whitener),
        name @ ("sustained" | "pinned") => {
            let (copied, pinned) = (RepeatedBlock(recording), PinnedRecording(RepeatedBlock(recording).layout()));
            let source: &dyn Recording = if name == "pinned" { &pinned } else { &copied };
            let output = Output::Int16 { scale: 200.0 };
            // Fills the pinned memory with valid samples.
            on_device.stream(&copied, output, &mut |_| Ok(()), &mut |_, _| ())?;
            let total = time_median(|| Ok(on_device.stream(source, output, &mut |_| Ok(()), &mut |_, _| ())?))?;
            Ok(json!({ "ms": total["ms"].as_f64().map(|ms| ms / STREAM_BLOCK_COUNT as f64) }))
        }
        "latency" => {
            let (mut causal, mut output) = (whitener.causal(device, 30)?, vec![0.0; 30 * channel_count]);
            let mut blocks = samples.chunks_exact(30 * channel_count).cycle();
            time_median(|| Ok(causal.process(blocks.next().unwrap_or_default(), &mut output)?))
        }
        _ => bail!("unknown work {work:?}"),
    }
}

/// Times whitening and fitting with and without invalid samples, line noise and the spike-free covariance.
fn time_robustness(device: &Device, samples: &[i16], probe: &Probe) -> Result<Value> {
    let channel_count = probe.channels.len();
    let fit = |samples: &[i16], options: &WhitenOptions| {
        anyhow::Ok(Whitener::fit(device, &Samples::new(samples, channel_count, SAMPLE_RATE)?, probe, options)?)
    };
    let time_block = |samples: &[i16], options: &WhitenOptions| {
        let on_device = fit(samples, options)?.on(device)?;
        let stored = device.upload(samples, &[samples.len() / channel_count, channel_count])?;
        // The minimum of three medians, because the differences are as small as the timing noise of a shared host.
        let time_once = |_| anyhow::Ok(time_median(|| Ok(on_device.apply(&stored)?.wait()?))?["ms"].as_f64());
        anyhow::Ok((0..3).map(time_once).collect::<Result<Vec<_>>>()?.into_iter().flatten().reduce(f64::min))
    };
    let map_samples = |get_value: fn(usize, usize, i16) -> i16| {
        let values = samples.iter().enumerate();
        values.map(|(index, &value)| get_value(index / channel_count, index % channel_count, value)).collect::<Vec<_>>()
    };
    let blanked =
        map_samples(|row, channel, value| if row % 3000 < 60 || (channel == 1 && row > 30_000) { 0 } else { value });
    let with_line_noise =
        map_samples(|row, channel, value| value + if (row + 37 * channel) % 600 < 9 { 300 } else { 0 });
    let default = WhitenOptions::default();
    let plain =
        WhitenOptions { keeps_invalid: true, keeps_line_noise: true, covariance: Covariance::Total, ..default.clone() };
    Ok(json!({
        "unchecked": time_block(samples, &plain)?,
        "clean": time_block(samples, &default)?,
        "blanked": time_block(&blanked, &default)?,
        "line noise": time_block(&with_line_noise, &default)?,
        "plain fit": time_median(|| fit(samples, &plain))?["ms"],
        "default fit": time_median(|| fit(samples, &default))?["ms"],
    }))
}

fn time_stages(device: &Device, stored: &Buffer<i16>, whitener: &Whitener) -> Result<Value> {
    let channel_count = stored.shape()[1];
    let columns: Vec<_> = (0..channel_count).map(Some).collect();
    let decoder = SampleDecoder::new(device, SampleType::Int16, channel_count, &columns)?;
    let filter = Filter::new(device, &Butterworth { order: 3, band: Band::HighPass(300.0) }, SAMPLE_RATE)?;
    let reference = Reference::new(device, Centre::Median, &vec![Some(0); channel_count])?;
    let matrix = ChannelMatrix::new(device, &whitener.matrix(), channel_count)?;
    let raw = decoder.apply(stored)?;
    let filtered = filter.apply(&raw)?;
    Ok(json!({
        "unpack": time_median(|| Ok(decoder.apply(stored)?.wait()?))?["ms"],
        "filter": time_median(|| Ok(filter.apply(&raw)?.wait()?))?["ms"],
        "median": time_median(|| Ok(reference.apply(&filtered)?.wait()?))?["ms"],
        "matrix": time_median(|| Ok(matrix.apply(&filtered)?.wait()?))?["ms"],
    }))
}
