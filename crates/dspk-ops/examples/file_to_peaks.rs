//! Opens a recording, fits a whitener to it, and detects the peaks of the whitened signal.
//!
//! `cargo run --release --example file_to_peaks -- PATH` takes a SpikeGLX or Open Ephys recording. Without `PATH`,
//! it writes a simulated SpikeGLX recording to a temporary directory, and compares the peaks with its spikes.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use dspk_ops::{
    Device, RecordingOptions, Result, Simulation, WhitenOptions, Whitener,
    events::{Exclusion, PeakOptions, Peaks, detect_peaks},
    open_recording,
};

fn find_peaks(path: &Path) -> Result<Peaks> {
    let recording = open_recording(path, &RecordingOptions::default())?;
    recording.get_warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    let (layout, probe) = (recording.get_layout(), recording.get_probe());
    println!("{}: {} neural channels, {} samples", path.display(), probe.channels.len(), layout.samples);

    let device = Device::auto()?;
    let whitener = Whitener::fit(&device, &recording, probe, &WhitenOptions::default())?.on(&device)?;
    let mut options = PeakOptions::default();
    if !probe.has_geometry() {
        options.exclusion = Exclusion::ByChannel;
    }
    // The pipeline filters, references and whitens each block on the device.
    let peaks = detect_peaks(whitener.pipeline(), &recording, probe, &options, &mut |_, _| ())?.peaks;

    println!("{} peaks on {device}", peaks.len());
    for index in 0..peaks.len().min(10) {
        let (time, amplitude) = (peaks.samples[index] as f64 / layout.sample_rate, peaks.amplitudes[index]);
        let column = probe.channels[peaks.channels[index] as usize].column;
        println!("{time:8.4} s  channel {column:3}  amplitude {amplitude:6.1}");
    }
    Ok(peaks)
}

/// Writes `simulation` as a SpikeGLX stream in `directory`, and returns the path of its data.
fn write_spikeglx(directory: &Path, simulation: &Simulation) -> Result<PathBuf> {
    let (channel_count, bytes) = (simulation.positions.len(), bytemuck::cast_slice::<_, u8>(&simulation.samples));
    let sites: String = simulation.positions.iter().map(|[x, y]| format!("(0:{x}:{y}:1)")).collect();
    let header = [
        format!("typeThis=imec\nimSampRate={}\nfileSizeBytes={}", Simulation::SAMPLE_RATE, bytes.len()),
        format!("nSavedChans={channel_count}\nsnsApLfSy={channel_count},0,0\nacqApLfSy=384,384,1"),
        format!("imAiRangeMax=0.6\nimChan0apGain=500\n~snsGeomMap=(NP1000,1,0,70){sites}"),
    ];
    let path = directory.join("simulation_g0_t0.imec0.ap.bin");
    fs::create_dir_all(directory)?;
    fs::write(path.with_extension("meta"), header.join("\n"))?;
    fs::write(&path, bytes)?;
    Ok(path)
}

fn main() -> Result<()> {
    if let Some(path) = env::args_os().nth(1) {
        return find_peaks(Path::new(&path)).map(drop);
    }
    let simulation = Simulation::new(32, 60_000, 0);
    let directory = env::temp_dir().join(format!("dspk-file-to-peaks-{}", std::process::id()));
    let peaks = write_spikeglx(&directory, &simulation).and_then(|path| find_peaks(&path));
    fs::remove_dir_all(directory)?;
    let peaks = peaks?;

    let is_detected = |&&(sample, channel): &&(u64, usize)| {
        let mut candidates = peaks.samples.iter().zip(&peaks.channels);
        candidates.any(|(time, &index)| time.abs_diff(sample) <= 5 && channel.abs_diff(index as usize) <= 2)
    };
    let (detected_count, spike_count) = (simulation.spikes.iter().filter(is_detected).count(), simulation.spikes.len());
    println!("{detected_count} of {spike_count} simulated spikes have a peak within 5 samples and 2 channels");
    assert!(10 * detected_count >= 9 * spike_count && 10 * peaks.len() <= 12 * spike_count);
    Ok(())
}
