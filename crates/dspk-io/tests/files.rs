//! Matrix Market files with known values, and outputs whose commit fails. None needs a device.

use std::{
    fs,
    path::{Path, PathBuf},
};

use dspk_io::{
    ErrorKind, mtx,
    output::{AtomicOutput, OverwritePolicy},
};

fn create_empty_directory(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("files").join(name);
    drop(fs::remove_dir_all(&directory));
    fs::create_dir_all(&directory).unwrap();
    directory
}

fn read_2_by_2(directory: &Path, text: &str) -> dspk_io::Result<[[f64; 2]; 2]> {
    fs::write(directory.join("a.mtx"), format!("\n%%MatrixMarket matrix {text}")).unwrap();
    let mut dense = [[0.0; 2]; 2];
    mtx::read(&directory.join("a.mtx"))?.triplet_iter().for_each(|(value, (row, column))| dense[row][column] += value);
    Ok(dense)
}

#[test]
fn matrix_market_reads_every_real_format() {
    let directory = create_empty_directory("forms");
    for (text, expected) in [
        ("array real general\n2 2\n1\n2\n3\n4\n", [[1.0, 3.0], [2.0, 4.0]]),
        ("array integer symmetric\n2 2\n1\n2\n3\n", [[1.0, 2.0], [2.0, 3.0]]),
        ("array real skew-symmetric\n2 2\n5\n", [[0.0, -5.0], [5.0, 0.0]]),
        ("coordinate real skew-symmetric\n2 2 1\n2 1 5\n", [[0.0, -5.0], [5.0, 0.0]]),
        ("coordinate real Hermitian\n2 2 1\n2 1 5\n", [[0.0, 5.0], [5.0, 0.0]]),
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", [[1.0, 1.0], [1.0, 0.0]]),
        ("coordinate unsigned-integer general\n2 2 2\n1 2 3\n1 2 4\n", [[0.0, 7.0], [0.0, 0.0]]),
        ("array real general\n2 2\n1.5D+02\n-.25d-1\n0.5-100\n-0.25+101\n", [[150.0, 5e-101], [-0.025, -2.5e100]]),
    ] {
        assert_eq!(read_2_by_2(&directory, text).unwrap(), expected, "{text}");
    }
}

#[test]
fn inconsistent_matrix_market_is_rejected() {
    let directory = create_empty_directory("faults");
    for (text, cause) in [
        ("coordinate real skew-symmetric\n2 2 1\n2 2 5\n", "line 4, at row 2 and column 2, is on the diagonal"),
        ("coordinate pattern general\n2 2 1\n1 1 5\n", "line 4 should be a row and a column from 1 up, and is"),
        ("coordinate real general\n2 2 1\n1 1 5 6\n", "line 4 should be"),
        ("array real general\n2 2\n1\n2\n3\n4-100\n", "line 7 should be one number"),
        ("array pattern general\n2 2\n", "`pattern`"),
    ] {
        let reason = read_2_by_2(&directory, text).unwrap_err().reason;
        assert!(reason.contains(cause), "{reason}");
    }
}

fn stage_new_files(directory: &Path, policy: OverwritePolicy) -> AtomicOutput {
    let outputs = AtomicOutput::from_directory(directory, &["samples", "report"], policy, &[]).unwrap();
    ["samples", "report"].iter().for_each(|name| outputs.write(name, "new").unwrap());
    outputs
}

fn read_contents(directory: &Path) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap()).collect()
}

#[test]
fn failed_rename_restores_old_outputs() {
    let directory = create_empty_directory("moves");
    ["samples", "report"].iter().for_each(|name| fs::write(directory.join(name), "old").unwrap());
    let outputs = stage_new_files(&directory, OverwritePolicy::Replace);
    // The old report is moved to the backup directory first. Moving the old samples then fails on this directory.
    fs::create_dir(outputs.get_staging_path(".replaced/samples")).unwrap();
    assert_eq!(outputs.finish().unwrap_err().path, directory.join("samples"));
    assert_eq!(read_contents(&directory), ["old", "old"]);

    stage_new_files(&directory, OverwritePolicy::Replace).finish().unwrap();
    assert_eq!(read_contents(&directory), ["new", "new"]);
}

#[test]
fn concurrently_created_file_is_not_replaced() {
    let directory = create_empty_directory("concurrent");
    let outputs = stage_new_files(&directory, OverwritePolicy::Keep);
    fs::write(directory.join("samples"), "other").unwrap();
    assert_eq!(outputs.finish().unwrap_err().kind, ErrorKind::OutputExists);
    assert_eq!(read_contents(&directory), ["other"]);
}
