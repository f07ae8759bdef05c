use std::path::Path;

use anyhow::{Result, bail};
use dspk_bench::time_median;
use dspk_io::npy::{self, Floats};
use dspk_ops::{Device, Probe, Simulation, events::*};
use serde_json::{Value, json};

const SAMPLE_RATE: f64 = Simulation::SAMPLE_RATE;
const COMPONENT_COUNT: usize = 5;

/// Times every operation on a float32 block, and returns a checksum of each result to validate the peers' against.
pub fn run_benchmark(device: &Device, work: &str, path: &Path) -> Result<Value> {
    let ("all", Floats::F32(input)) = (work, npy::read_floats(path)?) else { bail!("unknown work {work:?}") };
    let channel_count = input.shape()[1];
    let block = device.upload(&input.iter().copied().collect::<Vec<_>>(), input.shape())?;
    let probe = Probe::from_positions(&Simulation::new(channel_count, 0, 0).positions);
    let noise = noise_levels(&block)?;
    let create_detector = |exclusion| {
        PeakDetector::new(device, &probe, SAMPLE_RATE, &noise, &PeakOptions { exclusion, ..PeakOptions::default() })
    };
    let separate = create_detector(Exclusion::ByChannel)?;
    let exclusive = create_detector(PeakOptions::default().exclusion)?;
    let peaks = exclusive.locate(&block)?;
    let cutter = WaveformCutter::new(device, &probe, SAMPLE_RATE, &Default::default())?;
    let cut = || cutter.cut(&block, &peaks);
    let waveforms = cut()?;
    let project = || Components::fit(&waveforms, channel_count, COMPONENT_COUNT)?.project(&waveforms);
    let sum_abs = |values: &[f32]| values.iter().map(|&value| f64::from(value).abs()).sum::<f64>();
    let sum_squares = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let results = [
        ("levels", time_median(|| Ok(levels(&block)?))?, levels(&block)?.rms.iter().sum()),
        ("quantile", time_median(|| Ok(quantiles(&block, &[0.9])?))?, sum_abs(&quantiles(&block, &[0.9])?[0])),
        ("noise", time_median(|| Ok(noise_levels(&block)?))?, sum_abs(&noise)),
        ("by_channel", time_median(|| Ok(separate.detect(&block)?))?, sum_abs(&separate.detect(&block)?.amplitudes)),
        ("exclusive", time_median(|| Ok(exclusive.detect(&block)?))?, sum_abs(&peaks.to_host()?.amplitudes)),
        ("waveforms", time_median(|| Ok(cut()?.values().wait()?))?, sum_abs(&waveforms.values().to_vec()?)),
        ("components", time_median(|| Ok(project()?.wait()?))?, sum_squares(&project()?.to_vec()?)),
    ];
    let replies = results.map(|(name, timing, checksum)| (name, json!({ "ms": timing["ms"], "checksum": checksum })));
    Ok(replies.into_iter().collect())
}
