//! SpikeGLX: a `.bin` of int16 samples, and a `.meta` header.

mod channels;
mod meta;

use std::{collections::HashSet, path::Path};

use channels::{set_imec_channels, set_nidq_channels};
use meta::Meta;

use super::{RecordingMetadata, RecordingWarning, metadata::DeclaredSize};
use crate::{ErrorKind, Result, SampleType, WithPath, file};

pub(super) fn read_metadata(path: &Path) -> Result<RecordingMetadata> {
    let text = file::read_text(path, file::MAX_TABLE_MIB)?;
    let meta = Meta::from_text(&text);
    let reject_stream = |kind: &str| {
        let reason = format!("this {kind} stream has no neural channels, so only its .bin opens, as a flat file");
        ErrorKind::MissingOptions(&["channel_count", "sample_rate"]).to_error(path, reason)
    };
    let is_imec = match meta.get_text("typeThis").map(str::to_lowercase).as_deref() {
        None | Some("imec") => true,
        Some("nidq") => false,
        Some("obx") => return reject_stream("obx"),
        Some(kind) => return Err(format!("typeThis is {kind:?}, not imec, nidq or obx")).with_path(path),
    };
    let sample_rate = meta.parse_required(if is_imec { "imSampRate" } else { "niSampRate" }).with_path(path)?;
    let (stored_count, data_path) = (meta.parse_required("nSavedChans").with_path(path)?, path.with_extension("bin"));
    let mut metadata = RecordingMetadata::new("SpikeGLX", &data_path, SampleType::Int16, stored_count, sample_rate)?;
    let declared_bytes = meta.parse_optional("fileSizeBytes").with_path(path)?;
    metadata.set_declared_size(declared_bytes.map_or(DeclaredSize::Unfinished, DeclaredSize::Bytes));
    let set_channels = if is_imec { set_imec_channels } else { set_nidq_channels };
    set_channels(&meta, &mut metadata).with_path(path)?;
    if metadata.probe.channels.is_empty() {
        return reject_stream("nidq");
    }
    if is_imec && let Some(warning) = detect_catgt_correction(&meta) {
        metadata.probe.channels.iter_mut().for_each(|channel| channel.delay = 0.0);
        metadata.has_delays = warning == RecordingWarning::DelaysCorrected;
        metadata.warnings.push(warning);
    }
    if meta.get_text("imIsSvyRun").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        metadata.warnings.push(RecordingWarning::Survey);
    }
    if !metadata.probe.has_geometry() {
        let reason = "the header gives no geometry that dspk supports".into();
        metadata.warnings.push(RecordingWarning::MissingGeometry { reason });
    }
    Ok(metadata)
}

/// A warning if CatGT has or may have corrected the sampling delays.
fn detect_catgt_correction(meta: &Meta) -> Option<RecordingWarning> {
    // Each pass stores its command line under a numbered key. Concatenating runs replaces them by one unnumbered key.
    if meta.get_text("catGTCmdline").is_some() {
        return Some(RecordingWarning::DelaysUnknown);
    }
    let corrects_delays = |command: &str| {
        // The name of each option, without the value after `=`, which can be a path.
        let arguments = command.trim_matches(['<', '>']).split_whitespace();
        let options: HashSet<_> = arguments.filter_map(|argument| argument.split('=').next()).collect();
        // Up to version 2.1, which had these filter options, CatGT corrected the delays only with -tshift.
        let is_old = ["-aphipass", "-aplopass", "-lfhipass", "-lflopass"].iter().any(|name| options.contains(name));
        options.contains("-tshift") || !options.contains("-no_tshift") && !is_old
    };
    let is_corrected = meta.0.iter().any(|(key, command)| key.starts_with("catgtcmdline") && corrects_delays(command));
    is_corrected.then_some(RecordingWarning::DelaysCorrected)
}
