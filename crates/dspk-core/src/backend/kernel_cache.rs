//! A persistent cache of compiled CUDA and HIP kernels.
//!
//! CubeCL's own database returns corrupt kernels, can panic on them, and does not open on a network
//! file system. So CubeCL keeps its kernels in memory, and each is copied to a file that is named
//! after its checksum. A file that cannot be read or written only costs a compilation.

use std::{
    cmp::Reverse,
    collections::HashSet,
    fs::{
        DirEntry, {self},
    },
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use cubecl::{bytes::Bytes, hash::StableHasher};
use cubecl_environment::persistence::{
    MemoryStorage, Origin, {self},
};

/// The number of dspk builds whose kernels are retained, and the size limit for each.
const MAX_BUILD_COUNT: usize = 8;
const MAX_BUILD_BYTES: u64 = 128 << 20;

/// The minimum time to compile a kernel. Scanning for new ones more often would find none.
const SCAN_INTERVAL: Duration = Duration::from_millis(5);

static CACHE: OnceLock<Mutex<Cache>> = OnceLock::new();

struct Cache {
    directory: PathBuf,
    /// The namespace and key of each kernel that needs no saving.
    saved_keys: HashSet<(String, Vec<u8>)>,
    last_scan: Instant,
}

/// Loads the kernels of earlier runs into CubeCL's in-memory store.
pub(crate) fn load_kernels() {
    let Some(directory) = get_cache_directory() else { return };
    let (mut saved_keys, mut total_bytes) = (HashSet::new(), 0);
    for file in list_newest_first(&directory) {
        total_bytes += file.metadata().map_or(0, |metadata| metadata.len());
        if total_bytes > MAX_BUILD_BYTES {
            let _ = fs::remove_file(file.path());
            continue;
        }
        let contents = fs::read(file.path()).ok().filter(|contents| file.file_name() == *compute_checksum(contents));
        if let Some((namespace, key, kernel)) = contents.as_deref().and_then(parse_entry) {
            persistence::open(namespace).insert(key, Bytes::from_bytes_vec(kernel.to_vec()), Origin::Local);
            saved_keys.insert((namespace.into(), key.to_vec()));
        }
    }
    CACHE.get_or_init(|| Mutex::new(Cache { directory, saved_keys, last_scan: Instant::now() }));
}

/// Saves the kernels that have been compiled since the last call.
pub(crate) fn save_kernels() {
    let Some(mut cache) = CACHE.get().and_then(|cache| cache.try_lock().ok()) else { return };
    if cache.last_scan.elapsed() < SCAN_INTERVAL {
        return;
    }
    cache.last_scan = Instant::now();
    let stores = MemoryStorage::namespaces();
    if stores.iter().map(|store| store.entries).sum::<u64>() == cache.saved_keys.len() as u64 {
        return;
    }
    for namespace in stores.iter().map(|store| &store.namespace) {
        persistence::open(namespace).scan(&mut |key, kernel| {
            if cache.saved_keys.insert((namespace.clone(), key.to_vec())) {
                write_entry(
                    &cache.directory,
                    &[encode_field(namespace.as_bytes()), encode_field(key), kernel.to_vec()].concat(),
                );
            }
        });
    }
}

/// Only the linker's build ID distinguishes kernels of the same name in different builds, so
/// without one there is no cache. CubeCL's namespace names the GPU's architecture and PTX version.
fn get_cache_directory() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("dspk").join(compute_checksum(buildid::build_id()?)))
}

fn write_entry(directory: &Path, contents: &[u8]) {
    if let Some(root) = directory.parent().filter(|_| !directory.exists()) {
        for build in list_newest_first(root).iter().skip(MAX_BUILD_COUNT - 1) {
            let _ = fs::remove_dir_all(build.path());
        }
    }
    let _ =
        fs::create_dir_all(directory).and_then(|()| fs::write(directory.join(compute_checksum(contents)), contents));
}

/// The cache entries in `directory`.
fn list_newest_first(directory: &Path) -> Vec<DirEntry> {
    let is_cache_entry = |entry: &DirEntry| {
        entry.file_name().to_str().is_some_and(|name| name.len() == 32 && u128::from_str_radix(name, 16).is_ok())
    };
    let mut entries: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().filter(is_cache_entry).collect();
    entries.sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|metadata| metadata.modified()).ok()));
    entries
}

fn compute_checksum(bytes: &[u8]) -> String {
    format!("{:032x}", StableHasher::hash_one(&bytes))
}

fn encode_field(field: &[u8]) -> Vec<u8> {
    [&field.len().to_le_bytes(), field].concat()
}

/// The namespace, key and kernel in a file.
fn parse_entry(contents: &[u8]) -> Option<(&str, &[u8], &[u8])> {
    fn split_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (len, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(usize::from_le_bytes(*len))
    }
    let (namespace, rest) = split_field(contents)?;
    let (key, kernel) = split_field(rest)?;
    Some((str::from_utf8(namespace).ok()?, key, kernel))
}
