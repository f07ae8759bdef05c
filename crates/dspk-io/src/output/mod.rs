//! Atomic writes of a set of output files.

mod files;
mod journal;

use std::{
    ffi::{OsStr, OsString},
    fs::{
        File, {self},
    },
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use files::{check_not_input, sync_directory, sync_file};
use journal::{BACKUP_DIRECTORY, Journal};

use crate::{ErrorKind, Result, WithPath};

const STAGING_SUFFIX: &str = ".partial";

/// The staging directories in use. It is locked while outputs are renamed.
static ACTIVE_STAGING_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_active_directories() -> MutexGuard<'static, Vec<PathBuf>> {
    ACTIVE_STAGING_DIRECTORIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes all unfinished outputs and calls `exit`, while no other output can be started or finished.
pub fn discard_all_outputs(exit: impl FnOnce()) {
    let directories = lock_active_directories();
    directories.iter().for_each(|directory| remove_staging(directory));
    exit();
}

/// Keeps a staging directory that has a journal, since it may contain the only copy of a result.
fn remove_staging(staging: &Path) {
    if Journal::read(staging).is_none() {
        drop(fs::remove_dir_all(staging));
    }
}

/// Locks a staging directory, or returns `None` if another process has locked it.
fn lock_staging(staging: &Path) -> io::Result<Option<File>> {
    let lock = File::create(staging.join(".lock"))?;
    // Some network file systems have no locks, so only contention is a failure.
    Ok((!matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock))).then_some(lock))
}

/// Completes each result set in `directory` whose process was killed while it renamed the files.
fn recover_outputs(directory: &Path, inputs: &[&Path]) -> Result<()> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for staging in paths.filter(|path| path.to_string_lossy().ends_with(STAGING_SUFFIX)) {
        let Some(journal) = Journal::read(&staging) else { continue };
        let Some(_lock) = lock_staging(&staging).with_path(&staging)? else { continue };
        journal.recover(directory, &staging, inputs)?;
        remove_staging(&staging);
    }
    Ok(())
}

/// Whether `path` is a FIFO, a socket, a device, or a link to one or to a descriptor, as /dev/stdout is.
fn is_special_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file())
        || path.read_link().is_ok_and(|target| target.starts_with("/proc"))
}

/// How to handle output files that already exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverwritePolicy {
    /// Fail with [`ErrorKind::OutputExists`].
    Keep,
    /// Replace them, once the new ones are complete.
    Replace,
}

impl OverwritePolicy {
    fn check_replacement(self, path: &Path) -> Result<()> {
        match self {
            _ if path.is_dir() => ErrorKind::OutputConflict.to_error(path, "it is a directory, not a file"),
            _ if is_special_file(path) => ErrorKind::OutputConflict
                .to_error(path, "it is not a regular file, and is never replaced: choose another output"),
            Self::Keep => ErrorKind::OutputExists.to_error(path, "it exists already"),
            Self::Replace => Ok(()),
        }
    }
}

/// A set of output files. They are written to a hidden staging directory beside their destination, and renamed
/// by [`finish`](Self::finish). Dropping this deletes them, and after a kill the next run does.
pub struct AtomicOutput {
    directory: PathBuf,
    staging: PathBuf,
    names: Vec<OsString>,
    /// Those of `names` that are replaced regardless of `policy`.
    updated_names: Vec<OsString>,
    policy: OverwritePolicy,
    _lock: File,
}

impl AtomicOutput {
    /// Prepares to write some of `names` in `directory`. The last name is the one that marks the set
    /// complete. None may be one of `inputs`.
    pub fn from_directory<N: AsRef<OsStr>>(
        directory: &Path, names: &[N], policy: OverwritePolicy, inputs: &[&Path],
    ) -> Result<Self> {
        let names: Vec<_> = names.iter().map(|name| name.as_ref().to_owned()).collect();
        let mut active_directories = lock_active_directories();
        recover_outputs(directory, inputs)?;
        for path in names.iter().map(|name| directory.join(name)).filter(|path| path.symlink_metadata().is_ok()) {
            check_not_input(&path, inputs)?;
            policy.check_replacement(&path)?;
        }
        let mut staging_name = OsString::from(".");
        staging_name.extend(names.last().map(OsString::as_os_str).into_iter().chain([OsStr::new(STAGING_SUFFIX)]));
        let staging = directory.join(staging_name);
        let add_context =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot write in this directory: {error}"));
        fs::create_dir_all(staging.join(BACKUP_DIRECTORY)).map_err(add_context).with_path(directory)?;
        let lock = lock_staging(&staging).map_err(add_context).with_path(directory)?;
        let Some(lock) = lock else {
            return ErrorKind::OutputConflict.to_error(directory, "another dspk is writing the same results here");
        };
        names.iter().for_each(|name| drop(fs::remove_file(staging.join(name))));
        active_directories.push(staging.clone());
        Ok(Self { directory: directory.to_owned(), staging, names, updated_names: Vec::new(), policy, _lock: lock })
    }

    /// Prepares to write the one file `path`, and returns its staging path.
    pub fn from_file_path(path: &Path, policy: OverwritePolicy, inputs: &[&Path]) -> Result<(Self, PathBuf)> {
        let name = path.file_name().ok_or("it does not name a file").with_path(path)?;
        let directory = path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let output = Self::from_directory(directory, &[name], policy, inputs)?;
        let staging_path = output.get_staging_path(name);
        Ok((output, staging_path))
    }

    /// The path at which to write `name` until the set is finished.
    pub fn get_staging_path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.staging.join(name.as_ref())
    }

    /// Writes all of `name`.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::write(self.get_staging_path(name), contents).with_path(&self.directory.join(name))
    }

    /// Adds a new version of a file that is not in the set but refers to it. It replaces the old one with the set.
    pub fn write_update(&mut self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.names.insert(self.names.len().saturating_sub(1), name.into());
        self.updated_names.push(name.into());
        self.write(name, contents)
    }

    /// Flushes the files to the disk, and renames them. No old file of the set ever coexists with a new one,
    /// and none is deleted until all new ones have their final names.
    pub fn finish(self) -> Result<()> {
        let get_destination = |name: &OsString| self.directory.join(name);
        let written_names: Vec<_> = self.names.iter().filter(|name| self.get_staging_path(name).exists()).collect();
        // A network file system may report a full disk only now.
        for name in &written_names {
            sync_file(&self.staging.join(name)).with_path(&get_destination(name))?;
        }

        let _guard = lock_active_directories();
        for name in self.names.iter().filter(|name| get_destination(name).symlink_metadata().is_ok()) {
            let policy = if self.updated_names.contains(name) { OverwritePolicy::Replace } else { self.policy };
            policy.check_replacement(&get_destination(name))?;
        }
        match (&self.names[..], &written_names[..]) {
            // One rename replaces it, so that its name is never missing.
            ([_], [name]) => {
                fs::rename(self.staging.join(name), get_destination(name)).with_path(&get_destination(name))?
            }
            _ => Journal::new(&self.names, &written_names).commit(&self.directory, &self.staging)?,
        }
        sync_directory(&self.directory);
        Ok(())
    }
}

impl Drop for AtomicOutput {
    fn drop(&mut self) {
        lock_active_directories().retain(|directory| *directory != self.staging);
        remove_staging(&self.staging);
    }
}
