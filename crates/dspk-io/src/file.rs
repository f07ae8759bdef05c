//! Bounded and positional reads.

use std::{
    fs::File,
    io::{
        Read, {self},
    },
    path::Path,
};

use crate::{Result, WithPath};

/// The size limit of JSON, XML and `.mat` files. A larger file is probably a recording passed by mistake.
pub(crate) const MAX_DOCUMENT_MIB: usize = 64;
/// The size limit of tables and SpikeGLX headers, which have a few dozen bytes per channel.
pub(crate) const MAX_TABLE_MIB: usize = 4;

pub(crate) fn read_bytes(path: &Path, max_mib: usize) -> Result<Vec<u8>> {
    let (max_len, mut bytes) = (max_mib << 20, Vec::new());
    File::open(path).and_then(|file| file.take(max_len as u64 + 1).read_to_end(&mut bytes)).with_path(path)?;
    if bytes.len() > max_len {
        return Err(format!("its size is over the limit of {max_mib} MiB for this file type")).with_path(path);
    }
    Ok(bytes)
}

/// Replaces invalid UTF-8, which occurs only in the free-form notes of these files.
pub(crate) fn read_text(path: &Path, max_mib: usize) -> Result<String> {
    let bytes = read_bytes(path, max_mib)?;
    if bytes.contains(&0) {
        return Err("it is not UTF-8 text: save it as plain text in UTF-8").with_path(path);
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// Opens a regular file, and returns it with its size in bytes.
pub(crate) fn open_regular_file(path: &Path) -> Result<(File, u64)> {
    let file = File::open(path).with_path(path)?;
    let metadata = file.metadata().with_path(path)?;
    if metadata.is_file() { Ok((file, metadata.len())) } else { Err("it is not a regular file").with_path(path) }
}

/// The extension of `path`, in lower case.
pub(crate) fn get_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[cfg(unix)]
pub(crate) fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
pub(crate) fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let mut read_len = 0;
    while read_len < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[read_len..], offset + read_len as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => read_len += count,
        }
    }
    Ok(())
}
