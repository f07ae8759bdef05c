//! Mutated copies of the files in `seeds/`: no reader may panic, hang, allocate much more memory than
//! the size of its input, or accept a file and violate its invariants.
//!
//! `DSPK_TEST_MUTATIONS` sets the number of copies of each file. A copy that fails stays in the target directory.

mod memory;
mod mutation;

use std::{
    fs,
    path::{Path, PathBuf},
};

use dspk_io::{mtx, npy, probe::read_probe};
use dspk_ops::{Probe, Recording, RecordingMetadata, RecordingOptions, Whitener, inspect_recording, open_recording};
use rand::{SeedableRng, rngs::StdRng};

const MEMORY_PER_BYTE: usize = 100;
/// A few bytes of header can describe the maximum number of channels.
const FIXED_MEMORY: usize = 24 << 20;

fn read_seed(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("mutations/seeds").join(name)).unwrap()
}

/// Writes a file in this test's temporary directory.
fn write_temporary_file(relative_path: &str, contents: &[u8]) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mutations").join(relative_path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

/// Calls `is_accepted` on mutated copies of the seed that has the file name of `relative_path`.
fn fuzz_reader(relative_path: &str, is_accepted: impl Fn(&Path) -> bool) {
    let original = read_seed(relative_path.rsplit('/').next().unwrap());
    let path = write_temporary_file(relative_path, &original);
    assert!(is_accepted(&path), "the original {relative_path} is rejected");
    let copy_count = std::env::var("DSPK_TEST_MUTATIONS").map_or(1500, |count| count.parse().unwrap());
    let mut accepted_count = 0;
    for copy in 0..copy_count {
        let mutated = mutation::mutate_bytes(&original, &mut StdRng::seed_from_u64(copy));
        // File systems flush a file that is truncated and rewritten.
        fs::remove_file(&path).unwrap();
        fs::write(&path, &mutated).unwrap();
        let peak_bytes = memory::measure_peak_bytes(|| accepted_count += u64::from(is_accepted(&path)));
        let max_bytes = FIXED_MEMORY + MEMORY_PER_BYTE * mutated.len();
        assert!(peak_bytes <= max_bytes, "{} has {} bytes, and allocated {peak_bytes}", path.display(), mutated.len());
    }
    assert!(
        0 < accepted_count && accepted_count < copy_count,
        "{accepted_count} of {copy_count} copies of {relative_path} were accepted"
    );
}

fn assert_invariants(probe: &Probe) {
    assert!(!probe.channels.is_empty());
    for channel in &probe.channels {
        let mut values = channel.position.iter().flatten().chain(&channel.microvolts_per_count);
        assert!(values.all(|x| x.is_finite()) && (0.0..1.0).contains(&channel.delay), "{channel:?}");
    }
}

/// Asserts the invariants of the recording at `path`, and returns its metadata unless it is rejected.
fn check_recording(path: &Path, sample_rate: Option<f64>) -> Option<RecordingMetadata> {
    let options = RecordingOptions { sample_rate, allow_truncated: true, ..RecordingOptions::default() };
    if let Ok(recording) = open_recording(path, &options) {
        let layout = recording.layout();
        recording.read(layout.samples - 1, &mut vec![0; layout.get_row_bytes()]).expect("the last row is in the file");
    }
    let (metadata, _) = inspect_recording(path, &options).ok()?;
    assert_invariants(&metadata.probe);
    assert!(metadata.probe.channels.iter().all(|channel| channel.column < metadata.stored_channel_count));
    Some(metadata)
}

#[test]
fn mutated_spikeglx_headers_preserve_invariants() {
    for name in ["one.ap", "two.ap", "board.nidq"] {
        write_temporary_file(&format!("spikeglx/{name}.bin"), &[0; 100]);
        fuzz_reader(&format!("spikeglx/{name}.meta"), |path| check_recording(path, None).is_some());
    }
}

/// Mutates one of the two headers of a session, beside an unchanged copy of the other.
fn fuzz_open_ephys(directory: &str, header_index: usize) {
    let [structure, settings] = ["experiment1/recording1/structure.oebin", "settings.xml"];
    let header = write_temporary_file(&format!("{directory}/{structure}"), &read_seed("structure.oebin"));
    write_temporary_file(&format!("{directory}/{settings}"), &read_seed(settings));
    fuzz_reader(&format!("{directory}/{}", [structure, settings][header_index]), |_| {
        check_recording(&header, None).is_some_and(|metadata| metadata.probe.has_geometry())
    });
}

#[test]
fn mutated_open_ephys_structures_preserve_invariants() {
    fuzz_open_ephys("structures", 0);
}

#[test]
fn mutated_open_ephys_settings_preserve_invariants() {
    fuzz_open_ephys("settings", 1);
}

#[test]
fn mutated_probe_files_preserve_invariants() {
    let names =
        ["commas.csv", "semicolons.csv", "kilosort.json", "probeinterface.json", "plain.mat", "packed.mat", "rows.npy"];
    for name in names {
        fuzz_reader(&format!("probes/{name}"), |path| {
            read_probe(path, None).map(|probe| assert_invariants(&probe)).is_ok()
        });
    }
}

#[test]
fn mutated_npy_files_preserve_invariants() {
    for name in ["rows.npy", "columns.npy"] {
        fuzz_reader(&format!("recordings/{name}"), |path| check_recording(path, Some(30_000.0)).is_some());
        fuzz_reader(&format!("arrays/{name}"), |path| {
            let bytes = path.metadata().unwrap().len() as usize;
            npy::read_f64(path).map(|array| assert!(array.len() < bytes)).is_ok()
        });
    }
}

#[test]
fn mutated_matrix_market_files_preserve_invariants() {
    for name in ["coordinate.mtx", "array.mtx", "pattern.mtx"] {
        fuzz_reader(&format!("matrices/{name}"), |path| {
            let Ok(matrix) = mtx::read(path) else { return false };
            for (value, (row, column)) in &matrix {
                assert!(value.is_finite() && row < matrix.rows() && column < matrix.cols());
            }
            true
        });
    }
}

#[test]
fn mutated_whiteners_preserve_invariants() {
    fuzz_reader("whiteners/whitener.json", |path| {
        let Ok(whitener) = Whitener::from_json(&String::from_utf8_lossy(&fs::read(path).unwrap())) else {
            return false;
        };
        assert!(whitener.matrix().iter().all(|weight| weight.is_finite()));
        assert_eq!(Whitener::from_json(&whitener.to_json()).unwrap().matrix(), whitener.matrix());
        true
    });
}
