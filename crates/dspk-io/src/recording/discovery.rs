//! Finds the header of a data file, and the streams in a directory.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    rc::Rc,
};

use super::{RecordingMetadata, open_ephys::Structure, spikeglx};
use crate::{ErrorKind, Result, WithPath, file::get_extension};

/// Open Ephys nests four levels (session, record node, experiment, recording). The rest are for the user's.
const MAX_SEARCH_DEPTH: usize = 8;

/// The metadata of a data file that SpikeGLX or Open Ephys wrote, or `None` if it has no header.
pub(super) fn read_adjacent_header(data_path: &Path) -> Result<Option<RecordingMetadata>> {
    let meta_paths = ["meta", "META"].map(|extension| data_path.with_extension(extension));
    if let Some(meta_path) = meta_paths.iter().find(|path| path.is_file()) {
        return Ok(Some(RecordingMetadata { data_path: data_path.to_owned(), ..spikeglx::read_metadata(meta_path)? }));
    }
    let absolute_path = std::path::absolute(data_path).with_path(data_path)?;
    let path = absolute_path.ancestors().nth(3).map(|recording| recording.join("structure.oebin"));
    let Some(path) = path.filter(|path| path.is_file()) else { return Ok(None) };
    let structure = Structure::read(&path)?;
    let stream = structure.continuous.iter().find(|stream| structure.get_data_path(stream) == absolute_path);
    stream.map(|stream| structure.read_metadata(stream)).transpose()
}

/// The metadata of the one stream in or under `path` whose name matches `pattern`.
pub(super) fn select_stream(path: &Path, pattern: Option<&str>) -> Result<RecordingMetadata> {
    let mut headers = Vec::new();
    find_headers(path, MAX_SEARCH_DEPTH, &mut HashSet::new(), &mut headers);
    type ReadMetadata<'a> = Box<dyn Fn() -> Result<RecordingMetadata> + 'a>;
    let mut streams: Vec<(PathBuf, ReadMetadata)> = Vec::new();
    for header in &headers {
        let relative_path = header.strip_prefix(path).unwrap_or(header);
        if get_extension(header) == "meta" {
            streams.push((relative_path.with_extension(""), Box::new(|| spikeglx::read_metadata(header))));
            continue;
        }
        let structure = Rc::new(Structure::read(header)?);
        let recording = relative_path.parent().filter(|_| headers.len() > 1).unwrap_or(Path::new(""));
        for (index, stream) in structure.continuous.iter().enumerate() {
            let (name, structure) = (recording.join(stream.get_directory_name()), structure.clone());
            streams.push((name, Box::new(move || structure.read_metadata(&structure.continuous[index]))));
        }
    }
    if streams.is_empty() {
        return ErrorKind::UnsupportedFormat.to_error(path, "it contains no SpikeGLX or Open Ephys binary recording");
    }
    let names: Vec<_> = streams.iter().map(|(name, _)| name.display().to_string()).collect();
    let query = pattern.unwrap_or_default().trim_end_matches('/').to_lowercase();
    // An exact match takes precedence over a suffix, and a suffix over a substring.
    let predicates: [&dyn Fn(&str) -> bool; 3] =
        [&|name| name == query, &|name| name.ends_with(&query), &|name| name.contains(&query)];
    let find_matches = |is_match: &dyn Fn(&str) -> bool| -> Vec<_> {
        (0..names.len()).filter(|&index| is_match(&names[index].to_lowercase())).collect()
    };
    let matches = predicates.into_iter().map(find_matches).find(|matches| !matches.is_empty()).unwrap_or_default();
    let reason = match (&matches[..], pattern) {
        (&[index], _) => return streams[index].1(),
        (_, None) => "it contains several streams".into(),
        (_, Some(pattern)) => format!("{} of its streams match {pattern:?}", matches.len()),
    };
    ErrorKind::AmbiguousStream(names).to_error(path, reason)
}

/// Appends the headers under `path`. Skips `visited` directories, to which several symbolic links can lead.
fn find_headers(path: &Path, depth: usize, visited: &mut HashSet<PathBuf>, headers: &mut Vec<PathBuf>) {
    if !path.is_dir() {
        headers.extend(matches!(get_extension(path).as_str(), "oebin" | "meta").then(|| path.to_owned()));
    } else if depth > 0 && path.canonicalize().is_ok_and(|canonical| visited.insert(canonical)) {
        // Skip unreadable directories, and hidden files such as macOS's `._` copies.
        let entries = path.read_dir().into_iter().flatten().flatten();
        let mut children: Vec<_> = entries
            .filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
            .map(|entry| entry.path())
            .collect();
        children.sort_by_cached_key(|child| (child.is_symlink(), child.clone()));
        children.iter().for_each(|child| find_headers(child, depth - 1, visited, headers));
    }
}
