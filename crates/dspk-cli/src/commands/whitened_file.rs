//! Writes `whitened.bin`, for `whiten` and `apply`.

use std::{
    fs::File,
    io::{
        Write, {self},
    },
    sync::Arc,
};

use anyhow::Result;
use clap::Args;
use dspk_io::output::AtomicOutput;
use dspk_ops::{
    Recording,
    signal::{Quantiser, SampleType},
    whiten::{DeviceWhitener, Output},
};
use serde_json::{Value, json};

use crate::{input::new_sample_type_parser, process::print_note, progress, report::record_invalid_samples};

pub const WHITENED_FILE: &str = "whitened.bin";

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct WhitenedFileArguments {
    /// Sample type of whitened.bin
    #[arg(long, ignore_case = true, default_value = "float32")]
    #[arg(value_parser = new_sample_type_parser(&["float32", "int16"]))]
    output_dtype: SampleType,
    /// Factor by which whitened values are multiplied before rounding to int16
    #[arg(long, value_name = "SCALE", default_value_t = 200.0, value_parser = parse_scale)]
    int16_scale: f32,
}

fn parse_scale(text: &str) -> Result<f32> {
    let scale = text.parse()?;
    Quantiser::new(scale)?;
    Ok(scale)
}

impl WhitenedFileArguments {
    /// Creates the file among `outputs`, and preallocates it in the background.
    pub fn create_file(&self, outputs: &AtomicOutput, sample_count: u64, channel_count: usize) -> Result<WhitenedFile> {
        let sample_type = self.output_dtype;
        let output = if sample_type.is_float() { Output::Float32 } else { Output::Int16 { scale: self.int16_scale } };
        let file = Arc::new(File::create(outputs.get_staging_path(WHITENED_FILE)).map_err(add_write_context)?);
        #[cfg(target_os = "linux")]
        preallocate_file(
            file.clone(),
            sample_count.saturating_mul((channel_count * sample_type.get_byte_count()) as u64),
        );
        Ok(WhitenedFile { file, output, sample_type, channel_count })
    }
}

/// Allocating pages or blocks is much of the cost of writing. A failure is ignored, since the writes report it.
#[cfg(target_os = "linux")]
fn preallocate_file(file: Arc<File>, bytes: u64) {
    use std::os::fd::AsRawFd;
    // SAFETY: the thread keeps the descriptor open.
    std::thread::spawn(move || unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, bytes as _) });
}

fn add_write_context(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot write {WHITENED_FILE}: {error}"))
}

pub struct WhitenedFile {
    file: Arc<File>,
    output: Output,
    sample_type: SampleType,
    channel_count: usize,
}

impl WhitenedFile {
    /// Whitens the recording into the file, and sets the `output` and the `invalid_samples` of `report`.
    pub fn write(mut self, whitener: &DeviceWhitener, recording: &dyn Recording, report: &mut Value) -> Result<()> {
        let mut sink = |bytes: &[u8]| self.file.write_all(bytes).map_err(add_write_context);
        let summary =
            whitener.stream_with_summary(recording, self.output, &mut sink, &mut progress::new_bar("Whitening"))?;
        record_invalid_samples(&summary.invalid_samples, report);
        let clipped_count = summary.clipped_count;
        if clipped_count > 0 {
            print_note(format_args!("{clipped_count} values were clipped to int16; a lower --int16-scale avoids that"));
        }
        report["output"] = json!({
            "file": WHITENED_FILE,
            "dtype": self.sample_type,
            "scale": if let Output::Int16 { scale } = self.output { scale } else { 1.0 },
            "samples": recording.layout().samples,
            "channels": self.channel_count,
            "clipped_samples": clipped_count,
        });
        Ok(())
    }
}
