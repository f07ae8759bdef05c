//! `open_recording` on files that these tests write. tests/cli covers each format's variants through the command.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use dspk_io::npy;
use dspk_ops::{
    Device, Error, FileError, Layout, PositionUnit, Probe, Recording, RecordingOptions, RecordingWarning, Samples,
    Simulation, WhitenOptions, Whitener, inspect_recording, open_recording, signal::SampleType,
};

use crate::{Suite, add_tests};

const NEURAL_COUNT: usize = 8;
const STORED_COUNT: usize = NEURAL_COUNT + 1;
const SAMPLE_COUNT: usize = 6000;
const SAMPLE_RATE: f64 = Simulation::SAMPLE_RATE;

pub fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        spikeglx_opens_from_data_header_or_directory,
        whitening_a_file_equals_whitening_its_samples_in_memory,
        open_ephys_without_settings_warns_of_missing_geometry,
        channel_major_files_read_as_interleaved_rows,
        probe_file_replaces_positions_and_retains_gains_and_delays,
        missing_files_and_options_return_matching_variants,
        several_streams_require_the_stream_option,
        truncated_data_requires_allow_truncated,
        implausible_channel_count_returns_probable_value,
        reads_outside_the_recording_fail,
    );
}

fn create_directory(device: &Device, name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("recordings/{}/{name}", device.runtime()));
    drop(fs::remove_dir_all(&directory));
    fs::create_dir_all(&directory).unwrap();
    directory
}

fn simulate_samples() -> Vec<i16> {
    Simulation::new(STORED_COUNT, SAMPLE_COUNT, 0).samples
}

/// Writes a Neuropixels 1.0 stream whose channel 2 is a reference site, and returns the path of its data.
fn write_spikeglx(directory: &Path, name: &str) -> PathBuf {
    let sites: String =
        (0..NEURAL_COUNT).map(|index| format!("(0:27:{}:{})", 20 * index, u8::from(index != 2))).collect();
    let header = format!(
        "typeThis=imec\nimSampRate=30000\nimAiRangeMax=0.6\nimMaxInt=512\nimChan0apGain=500\nimDatPrb_pn=NP1000\n\
         acqApLfSy=384,384,1\nsnsApLfSy={NEURAL_COUNT},0,1\nnSavedChans={STORED_COUNT}\nfileSizeBytes={}\n\
         ~snsGeomMap=(NP1000,1,0,70){sites}\n",
        2 * STORED_COUNT * SAMPLE_COUNT
    );
    let path = directory.join(format!("{name}.ap.bin"));
    fs::write(path.with_extension("meta"), header).unwrap();
    fs::write(&path, bytemuck::cast_slice(&simulate_samples())).unwrap();
    path
}

fn new_flat_options(channel_count: usize) -> RecordingOptions {
    RecordingOptions { channel_count: Some(channel_count), sample_rate: Some(SAMPLE_RATE), ..Default::default() }
}

/// Asserts that the rows of `recording` from row 5 on are those of [`simulate_samples`].
#[track_caller]
fn assert_simulated_rows(recording: &dyn Recording) {
    let mut actual = vec![0i16; (SAMPLE_COUNT - 5) * STORED_COUNT];
    recording.read(5, bytemuck::cast_slice_mut(&mut actual)).unwrap();
    assert!(actual == simulate_samples()[5 * STORED_COUNT..]);
}

#[track_caller]
fn get_open_error(path: &Path, options: &RecordingOptions) -> FileError {
    match open_recording(path, options) {
        Err(Error::File(error)) => error,
        result => panic!("expected a file error, got {result:?}"),
    }
}

fn spikeglx_opens_from_data_header_or_directory(device: &Device) {
    let directory = create_directory(device, "spikeglx");
    let data_path = write_spikeglx(&directory, "run");
    for path in [&data_path, &data_path.with_extension("meta"), &directory] {
        let recording = open_recording(path, &RecordingOptions::default()).unwrap();
        let (metadata, channels) = (recording.get_metadata(), &recording.get_probe().channels);
        let (samples, sample_type) = (SAMPLE_COUNT as u64, SampleType::Int16);
        assert_eq!(recording.layout(), Layout { sample_type, channels: STORED_COUNT, samples, sample_rate: 30_000.0 });
        assert_eq!((metadata.format, &metadata.data_path, metadata.has_delays), ("SpikeGLX", &data_path, true));
        assert_eq!((channels.len(), recording.get_warnings()), (NEURAL_COUNT, &[][..]));
        for (index, channel) in channels.iter().enumerate() {
            assert_eq!((channel.column, channel.excluded), (index, index == 2));
            assert_eq!(channel.position, Some([27.0, 20.0 * index as f64, 0.0]));
            assert_eq!((channel.microvolts_per_count, channel.delay), (Some(2.34375), (index / 2) as f64 / 13.0));
        }
        assert_simulated_rows(&recording);
    }
}

fn whitening_a_file_equals_whitening_its_samples_in_memory(device: &Device) {
    let path = write_spikeglx(&create_directory(device, "whitening"), "run");
    let (file, samples) = (open_recording(path, &RecordingOptions::default()).unwrap(), simulate_samples());
    let whiten = |recording: &dyn Recording| {
        let whitener = Whitener::fit(device, recording, file.get_probe(), &WhitenOptions::default()).unwrap();
        whitener.apply(device, recording).unwrap()
    };
    let actual = whiten(&file);
    assert!(actual == whiten(&Samples::new(&samples, STORED_COUNT, SAMPLE_RATE).unwrap()));
    assert_eq!(actual.len(), SAMPLE_COUNT * NEURAL_COUNT);
    assert!(actual.chunks(NEURAL_COUNT).all(|row| row[2] == 0.0) && actual.iter().any(|&value| value > 1.0));
}

fn open_ephys_without_settings_warns_of_missing_geometry(device: &Device) {
    let directory = create_directory(device, "open_ephys");
    let stream_directory = directory.join("experiment1/recording1/continuous/Board");
    fs::create_dir_all(&stream_directory).unwrap();
    fs::write(stream_directory.join("continuous.dat"), bytemuck::cast_slice(&simulate_samples())).unwrap();
    let names = (1..=NEURAL_COUNT).map(|number| format!("CH{number}")).chain(["ADC1".into()]);
    let channels: Vec<_> = names.map(|name| serde_json::json!({"channel_name": name, "bit_volts": 0.195})).collect();
    let structure = serde_json::json!({"continuous": [
        {"folder_name": "Board/", "sample_rate": SAMPLE_RATE, "num_channels": STORED_COUNT, "channels": channels}
    ]});
    fs::write(directory.join("experiment1/recording1/structure.oebin"), structure.to_string()).unwrap();

    let recording = open_recording(directory, &RecordingOptions::default()).unwrap();
    let gains: Vec<_> = recording.get_probe().channels.iter().map(|channel| channel.microvolts_per_count).collect();
    assert_eq!((gains, recording.get_metadata().has_delays), (vec![Some(0.195); NEURAL_COUNT], false));
    let [warning @ RecordingWarning::MissingGeometry { .. }] = recording.get_warnings() else {
        panic!("{recording:?}")
    };
    assert!(warning.to_string().ends_with("give `probe_file`"), "{warning}");
    assert_simulated_rows(&recording);
}

fn channel_major_files_read_as_interleaved_rows(device: &Device) {
    let (directory, samples) = (create_directory(device, "channel_major"), simulate_samples());
    let transposed: Vec<_> =
        (0..STORED_COUNT).flat_map(|column| samples[column..].iter().step_by(STORED_COUNT).copied()).collect();
    npy::write(&directory.join("a.npy"), &transposed, &[STORED_COUNT, SAMPLE_COUNT]).unwrap();
    fs::write(directory.join("a.dat"), [&[0; 10], bytemuck::cast_slice(&transposed)].concat()).unwrap();
    let flat_options =
        RecordingOptions { is_channel_major: true, header_bytes: Some(10), ..new_flat_options(STORED_COUNT) };
    for (name, options) in [("a.npy", new_flat_options(STORED_COUNT)), ("a.dat", flat_options)] {
        let recording = open_recording(directory.join(name), &options).unwrap();
        assert_eq!(recording.get_probe(), &Probe::from_channel_count(STORED_COUNT));
        assert_simulated_rows(&recording);
    }
}

fn probe_file_replaces_positions_and_retains_gains_and_delays(device: &Device) {
    let directory = create_directory(device, "probe_file");
    let (path, probe_file) = (write_spikeglx(&directory, "run"), directory.join("probe.csv"));
    fs::write(&probe_file, "channel,x,y\n0,0,0\n2,0,0.25\n5,0,0.5\n").unwrap();
    let mut options =
        RecordingOptions { probe_file: Some(probe_file), excluded_columns: vec![0], ..Default::default() };
    assert!(matches!(get_open_error(&path, &options), FileError::Implausible { option: Some("position_unit"), .. }));

    options.position_unit = Some(PositionUnit::Millimetre);
    let recording = open_recording(&path, &options).unwrap();
    let channels = &recording.get_probe().channels;
    let actual: Vec<_> = channels.iter().map(|channel| (channel.column, channel.excluded)).collect();
    assert_eq!(actual, [(0, true), (2, true), (5, false)]);
    assert_eq!(channels[2].position, Some([0.0, 500.0, 0.0]));
    assert_eq!((channels[2].microvolts_per_count, channels[2].delay), (Some(2.34375), 2.0 / 13.0));
    let warning = RecordingWarning::PartialProbe { listed_count: 3, neural_count: NEURAL_COUNT, is_prefix: false };
    assert_eq!(recording.get_warnings(), [warning]);
}

fn missing_files_and_options_return_matching_variants(device: &Device) {
    let (directory, defaults) = (create_directory(device, "errors"), RecordingOptions::default());
    let data_path = write_spikeglx(&directory, "run");
    let meta_path = data_path.with_extension("meta");
    let options = RecordingOptions { sample_type: Some(SampleType::Float32), ..Default::default() };
    assert!(matches!(get_open_error(&data_path, &options), FileError::InvalidOption { option: "sample_type", .. }));

    let flat_path = directory.join("flat.dat");
    fs::rename(&data_path, &flat_path).unwrap();
    assert!(matches!(get_open_error(&meta_path, &defaults), FileError::NotFound { path, .. } if path == data_path));
    let (metadata, sample_count) = inspect_recording(&meta_path, &defaults).unwrap();
    assert_eq!((metadata.warnings, sample_count), (vec![RecordingWarning::MissingData], Some(SAMPLE_COUNT as u64)));

    let error = get_open_error(&flat_path, &defaults);
    assert!(matches!(error, FileError::MissingOptions { options: ["channel_count", "sample_rate"], .. }));
    assert!(error.to_string().ends_with("give `channel_count` and `sample_rate`"), "{error}");
    let error = get_open_error(&flat_path, &new_flat_options(0));
    assert!(matches!(error, FileError::InvalidOption { option: "channel_count", .. }));

    fs::rename(&flat_path, directory.join("flat.nwb")).unwrap();
    assert!(matches!(get_open_error(&directory.join("flat.nwb"), &defaults), FileError::UnsupportedFormat { .. }));
    fs::write(&meta_path, "typeThis=imec\n").unwrap();
    assert!(matches!(get_open_error(&meta_path, &defaults), FileError::Malformed { path, .. } if path == meta_path));
}

fn several_streams_require_the_stream_option(device: &Device) {
    let directory = create_directory(device, "streams");
    let paths = ["imec0", "imec1"].map(|name| write_spikeglx(&directory, name));
    let error = get_open_error(&directory, &RecordingOptions::default());
    assert!(matches!(error, FileError::AmbiguousStream { streams, .. } if streams == ["imec0.ap", "imec1.ap"]));
    let options = RecordingOptions { stream: Some("IMEC1".into()), ..Default::default() };
    assert_eq!(open_recording(directory, &options).unwrap().get_metadata().data_path, paths[1]);
}

fn truncated_data_requires_allow_truncated(device: &Device) {
    let path = write_spikeglx(&create_directory(device, "truncated"), "run");
    fs::File::options().write(true).open(&path).unwrap().set_len(1801).unwrap();
    assert!(matches!(
        get_open_error(&path, &RecordingOptions::default()),
        FileError::Truncated { expected_bytes: 108_000, actual_bytes: 1801, is_recoverable: true, .. }
    ));
    assert!(matches!(get_open_error(&path, &new_flat_options(STORED_COUNT)), FileError::PartialRow { .. }));
    let recording = open_recording(path, &RecordingOptions { allow_truncated: true, ..Default::default() }).unwrap();
    assert_eq!(recording.layout().samples, 100);
    assert_eq!(recording.get_warnings(), [RecordingWarning::Truncated { sample_count: 100 }]);
}

fn implausible_channel_count_returns_probable_value(device: &Device) {
    let path = create_directory(device, "implausible").join("a.dat");
    fs::write(&path, bytemuck::cast_slice(&simulate_samples())).unwrap();
    let options = new_flat_options(NEURAL_COUNT);
    let FileError::Implausible { option, value, .. } = get_open_error(&path, &options) else { panic!("other variant") };
    assert_eq!((option, value), (Some("channel_count"), Some(STORED_COUNT.to_string())));
    let recording = open_recording(path, &RecordingOptions { skip_input_checks: true, ..options }).unwrap();
    assert_eq!(recording.layout().channels, NEURAL_COUNT);
}

fn reads_outside_the_recording_fail(device: &Device) {
    let path = write_spikeglx(&create_directory(device, "bounds"), "run");
    let (file, samples) = (open_recording(path, &RecordingOptions::default()).unwrap(), simulate_samples());
    let mut rows = [0; 4 * STORED_COUNT];
    // The byte offset of row 2⁶³ overflows to 0.
    for first_row in [SAMPLE_COUNT as u64 - 1, 1 << 63, u64::MAX] {
        assert_eq!(file.read(first_row, &mut rows).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        assert!(Samples::new(&samples, STORED_COUNT, SAMPLE_RATE).unwrap().read(first_row, &mut rows).is_err());
    }
    assert_eq!(file.read(0, &mut rows[1..]).unwrap_err().kind(), io::ErrorKind::InvalidInput);
}
