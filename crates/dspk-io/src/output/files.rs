//! File operations that the staging directory and the journal share.

use std::{fs::File, io, path::Path};

use crate::{ErrorKind, Result};

pub(super) fn check_not_input(path: &Path, inputs: &[&Path]) -> Result<()> {
    let canonical = path.canonicalize().ok();
    if canonical.is_some() && inputs.iter().any(|input| input.canonicalize().ok() == canonical) {
        return ErrorKind::OutputConflict.to_error(path, "it is an input, and would be overwritten");
    }
    Ok(())
}

/// Not every system can sync a directory, so an error is ignored.
pub(super) fn sync_directory(path: &Path) {
    drop(File::open(path).and_then(|directory| directory.sync_all()));
}

/// Flushes a file to the disk, if its file system supports that.
pub(super) fn sync_file(path: &Path) -> io::Result<()> {
    match File::options().write(true).open(path)?.sync_all() {
        Err(error) if matches!(error.kind(), io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput) => Ok(()),
        result => result,
    }
}
