//! The renames that replace one result set by another, recorded so that the next run can complete them after a kill.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::files::{check_not_input, sync_directory, sync_file};
use crate::{ErrorKind, Result, WithPath};

/// The subdirectory of a staging directory that has the old files until the new ones are renamed.
pub(super) const BACKUP_DIRECTORY: &str = ".replaced";
/// It exists in a staging directory from the completion of the new files until all are renamed.
const JOURNAL_FILE: &str = ".journal";

#[derive(Deserialize, Serialize)]
pub(super) struct Journal {
    /// Each name of the set in order, and whether the new set has such a file.
    entries: Vec<(PathBuf, bool)>,
}

impl Journal {
    pub fn new(names: &[OsString], written_names: &[&OsString]) -> Self {
        Self { entries: names.iter().map(|name| (name.into(), written_names.contains(&name))).collect() }
    }

    /// An incomplete journal counts as none, since no rename precedes the end of its write.
    pub fn read(staging: &Path) -> Option<Self> {
        let journal: Self = serde_json::from_slice(&fs::read(staging.join(JOURNAL_FILE)).ok()?).ok()?;
        journal.entries.iter().all(|(name, _)| name.file_name() == Some(name.as_os_str())).then_some(journal)
    }

    /// Replaces the set in `directory` by the one in `staging`. If a rename fails, the earlier ones are undone.
    pub fn commit(&self, directory: &Path, staging: &Path) -> Result<()> {
        let path = staging.join(JOURNAL_FILE);
        fs::write(&path, serde_json::to_vec(self).map_err(std::io::Error::from).with_path(&path)?)
            .and_then(|()| sync_file(&path))
            .with_path(&path)
            .inspect_err(|_| drop(fs::remove_file(&path)))?;
        sync_directory(staging);
        let renames = self.list_renames(directory, staging);
        for (index, (name, from, to)) in renames.iter().enumerate() {
            fs::rename(from, to).with_path(&directory.join(name)).inspect_err(|_| {
                let undone = renames[..index].iter().rev().try_for_each(|(_, from, to)| fs::rename(to, from));
                drop(undone.and_then(|()| fs::remove_file(&path)));
            })?;
        }
        close_journal(directory, staging)
    }

    /// Does the renames that a killed [`commit`](Self::commit) left, unless they would replace an input or a newer file.
    pub fn recover(&self, directory: &Path, staging: &Path, inputs: &[&Path]) -> Result<()> {
        let get_modification_time =
            |path: &Path| path.symlink_metadata().and_then(|metadata| metadata.modified()).with_path(path);
        let commit_time = get_modification_time(&staging.join(JOURNAL_FILE))?;
        for name in self.list_old_names(directory, staging) {
            let path = directory.join(name);
            check_not_input(&path, inputs)?;
            if get_modification_time(&path)? > commit_time {
                let cause = "it was modified after a killed run left its results in";
                let reason = format!("{cause} {}: move or delete one of the two", staging.display());
                return ErrorKind::OutputConflict.to_error(&path, reason);
            }
        }
        for (name, from, to) in self.list_renames(directory, staging) {
            fs::rename(from, to).with_path(&directory.join(name))?;
        }
        close_journal(directory, staging)
    }

    /// The files of the old set that are still in `directory`, the last first.
    fn list_old_names(&self, directory: &Path, staging: &Path) -> impl Iterator<Item = &Path> {
        let is_old = |(name, is_written): &&(PathBuf, bool)| {
            directory.join(name).symlink_metadata().is_ok() && (!is_written || staging.join(name).exists())
        };
        self.entries.iter().rev().filter(is_old).map(|(name, _)| name.as_path())
    }

    /// The name, source and destination of each remaining rename: old files out, and then new files in.
    fn list_renames(&self, directory: &Path, staging: &Path) -> Vec<(&Path, PathBuf, PathBuf)> {
        let old = self
            .list_old_names(directory, staging)
            .map(|name| (name, directory.join(name), staging.join(BACKUP_DIRECTORY).join(name)));
        let new = self.entries.iter().map(|(name, _)| (name.as_path(), staging.join(name), directory.join(name)));
        old.chain(new.filter(|(_, from, _)| from.exists())).collect()
    }
}

fn close_journal(directory: &Path, staging: &Path) -> Result<()> {
    sync_directory(directory);
    fs::remove_file(staging.join(JOURNAL_FILE)).with_path(staging)
}
