//! The parts of the JSON reports that several commands write.

use dspk_ops::{Device, FileRecording, Recording, invalid::InvalidSamples};
use serde_json::{Value, json};

use crate::process::print_note;

/// Lists the invalid samples of a whole recording in `report`, and prints how many there are.
pub fn record_invalid_samples(invalid_samples: &InvalidSamples, report: &mut Value) {
    report["invalid_samples"] = json!(invalid_samples);
    let counts = &invalid_samples.counts;
    let (sample_count, channel_count) = (counts.iter().sum::<u64>(), counts.iter().filter(|&&count| count > 0).count());
    if sample_count > 0 {
        print_note(format_args!(
            "{sample_count} samples on {channel_count} channels are flat, saturated or at an offset step, \
             and count as zero; the report lists them"
        ));
    }
}

/// A report with the version, the device and the input.
pub fn new_report(device: &Device, recording: &FileRecording, notes: &[String]) -> Value {
    let metadata = recording.get_metadata();
    json!({
        "version": 1,
        "dspk": env!("CARGO_PKG_VERSION"),
        "runtime": device.runtime().name(),
        "device": device.name(),
        "input": {
            "path": metadata.data_path.display().to_string(),
            "format": metadata.format,
            "dtype": metadata.sample_type,
            "stored_channels": metadata.stored_channel_count,
            "sample_rate": metadata.sample_rate,
            "samples": recording.layout().samples,
        },
        "notes": notes,
    })
}
