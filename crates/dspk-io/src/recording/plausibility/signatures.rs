//! Other file formats and text, which would be misread as samples in a flat file.

use std::{collections::HashSet, fs::File, io::Read, path::Path};

use super::excerpt::Excerpt;
use crate::{ErrorKind, Result, WithPath, file::get_extension, recording::RecordingMetadata};

/// A format that dspk does not read: its name, its extensions, and the byte strings that its files start with.
type Format = (&'static str, &'static [&'static str], &'static [&'static [u8]]);

const FORMATS: [Format; 19] = [
    ("Intan RHD", &["rhd"], &[b"\x02\x27\x91\xc6"]),
    ("Intan RHS", &["rhs"], &[b"\xac\x27\x91\xd6"]),
    (
        "Blackrock NSx",
        &["ns1", "ns2", "ns3", "ns4", "ns5", "ns6", "ns7", "ns8", "ns9"],
        &[b"NEURALSG", b"NEURALCD", b"BRSMPGRP"],
    ),
    ("Ripple NFx", &["nf3", "nf6"], &[b"NEUCDFLT"]),
    ("Blackrock NEV", &["nev"], &[b"NEURALEV", b"BREVENTS"]),
    ("Neuralynx", &["ncs", "nrd", "nse", "ntt"], &[b"######## Neuralynx"]),
    ("legacy Open Ephys", &["continuous", "openephys"], &[b"header.format = 'Open Ephys"]),
    ("MATLAB", &["mat"], &[b"MATLAB "]),
    ("NWB or HDF5", &["nwb", "h5", "hdf5", "brw"], &[b"\x89HDF\r\n\x1a\n"]),
    ("MountainSort MDA", &["mda"], &[]),
    ("Zarr", &["zarr"], &[]),
    ("Plexon", &["plx", "pl2"], &[b"PLEX"]),
    ("SpikeGadgets", &["rec"], &[b"<Configuration>"]),
    ("Spike2", &["smr", "smrx"], &[]),
    ("Axon ABF", &["abf"], &[b"ABF ", b"ABF2"]),
    ("EDF or BDF", &["edf", "bdf"], &[b"0       ", b"\xffBIOSEMI"]),
    ("FIF", &["fif"], &[]),
    ("WAV", &["wav"], &[b"RIFF"]),
    (
        "ZIP, gzip or Zstandard",
        &["npz", "zip", "gz", "zst"],
        &[b"PK\x03\x04", b"\x1f\x8b\x08\x08", b"\x28\xb5\x2f\xfd"],
    ),
];
const MAX_SIGNATURE_BYTES: u64 = 32;
/// A shorter run of text could be the first samples.
const MIN_TEXT_BYTES: usize = 16;
/// Fewer distinct ASCII characters could be a constant sample value.
const MIN_DISTINCT_TEXT_BYTES: usize = 6;
/// How many bytes of the first samples may be taken for the end of a text header.
const MAX_TEXT_OVERRUN: usize = 7;

/// Fails if the first bytes or the extension of `path` are those of a format with headers or compression.
pub(in crate::recording) fn check_format(path: &Path) -> Result<()> {
    let mut prefix = Vec::new();
    if path.is_file() {
        File::open(path).and_then(|file| file.take(MAX_SIGNATURE_BYTES).read_to_end(&mut prefix)).with_path(path)?;
    }
    if prefix.starts_with(b"\x93NUMPY") {
        return ErrorKind::UnsupportedFormat.to_error(path, "it is a NumPy array: give it the extension .npy");
    }
    let is_zarr_chunk = path.ancestors().any(|directory| get_extension(directory) == "zarr");
    let extension = if is_zarr_chunk { "zarr".into() } else { get_extension(path) };
    let has_signature = |(.., signatures): &&Format| signatures.iter().any(|signature| prefix.starts_with(signature));
    let has_extension = |(_, extensions, _): &&Format| extensions.contains(&extension.as_str());
    let format = match (FORMATS.iter().find(has_signature), FORMATS.iter().find(has_extension)) {
        (Some((name, ..)), _) => format!("{name} files"),
        (None, Some((name, ..))) => format!(".{extension} files ({name})"),
        (None, None) if has_mda_header(&prefix, path.metadata().with_path(path)?.len()) => {
            "MountainSort MDA files".into()
        }
        (None, None) => return Ok(()),
    };
    let reason = format!("dspk does not read {format}: export the samples as flat binary or .npy");
    ErrorKind::UnsupportedFormat.to_error(path, reason)
}

/// MDA has no magic number, but its type code, value size, dimension count and shape must give the file's size.
fn has_mda_header(prefix: &[u8], file_bytes: u64) -> bool {
    let fields: Vec<_> = prefix.as_chunks().0.iter().map(|&word| i128::from(i32::from_le_bytes(word))).collect();
    match fields[..] {
        [-8..=-2, size, 2, channels, samples, ..] => 20 + size * channels * samples == file_bytes.into(),
        [-8..=-2, size, -2, channels, 0, samples, 0, ..] => 28 + size * channels * samples == file_bytes.into(),
        _ => false,
    }
}

/// Fails if the file is a table of numbers in text, or starts with far more text than occurs among its samples.
pub(super) fn check_text(excerpt: &Excerpt, metadata: &RecordingMetadata) -> Result<()> {
    let Some(first) = excerpt.windows.first().map(|window| &window.bytes[..]) else { return Ok(()) };
    let is_text = |c: char| !c.is_control() || c.is_ascii_whitespace();
    let utf8 = first.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = &first[..utf8.find(|c| !is_text(c)).unwrap_or(utf8.len())];
    if text.len() < MIN_TEXT_BYTES
        || HashSet::<&u8>::from_iter(text.iter().filter(|byte| byte.is_ascii_graphic())).len() < MIN_DISTINCT_TEXT_BYTES
    {
        return Ok(());
    }
    let remainder = || excerpt.windows[1..].iter().map(|window| &window.bytes[..]).chain([&first[text.len()..]]);
    let runs = remainder().flat_map(|bytes| bytes.split(|&byte| !byte.is_ascii() || !is_text(byte.into())));
    let max_run_len = runs.map(<[u8]>::len).max().unwrap_or(0);
    let digit_count = text.iter().filter(|byte| byte.is_ascii_digit()).count();
    if text.len() == first.len() && text.contains(&b'\n') && 3 * digit_count > text.len() {
        let kind = ErrorKind::Implausible { option: None, value: None };
        return kind.to_error(&metadata.data_path, "it is text, not flat binary: save the samples as .npy");
    }
    if 2 * max_run_len >= text.len() || text.len() as u64 + 8 > excerpt.data_bytes {
        return Ok(());
    }
    // The header ends after any padding with NULs, at an offset that leaves complete rows.
    let end = text.len() + first[text.len()..].iter().take_while(|&&byte| byte == 0).count();
    let leaves_complete_rows =
        |&size: &usize| (excerpt.data_bytes - size as u64).is_multiple_of(metadata.get_row_bytes());
    let size = (text.len() - MAX_TEXT_OVERRUN..=end).rev().find(leaves_complete_rows).unwrap_or(end);
    let prefix: String = utf8.chars().take(MIN_TEXT_BYTES).collect();
    ErrorKind::new_implausible("header_bytes", Some(&(metadata.data_offset + size as u64)))
        .to_error(&metadata.data_path, format!("it starts with the text {prefix:?}, which is probably a header"))
}
