"""The presets against Kilosort4 and SpikeInterface themselves. Run with -s to see the errors."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import spikeinterface.core as si
import spikeinterface.preprocessing as si_steps
import torch
from kilosort import data_tools, preprocessing
from kilosort.io import BinaryFiltered
from phylib.io.model import TemplateModel
from probeinterface import Probe
from scipy.signal import lfilter
from spikeinterface.core.recording_tools import get_random_sample_slices

SAMPLE_RATE = 30_000
CHANNEL_COUNT = 48
BLOCK_LEN = 60_000
PADDING_LEN = 61
# A minute, and a last block that is partial.
SAMPLE_COUNT = 30 * BLOCK_LEN + 12_345
# Kilosort's filter wraps around each block, and rings for about this many samples.
EDGE_LEN = 300
CPU = torch.device("cpu")


def write_simulation(path, positions, rng):
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    correlation = 0.6 * np.exp(-distances / 60) + 0.4 * np.eye(CHANNEL_COUNT)
    mixing = (np.linalg.cholesky(correlation).T * rng.uniform(8, 20, CHANNEL_COUNT)).astype("float32")
    offsets = rng.uniform(-500, 500, CHANNEL_COUNT)
    lags = np.arange(-20, 41)
    waveform = -np.exp(-((lags / 4) ** 2)) + 0.3 * np.exp(-(((lags - 12) / 9) ** 2))
    footprints = rng.uniform(80, 300, (12, 1)) * np.exp(-distances[rng.choice(CHANNEL_COUNT, 12)] / 35)
    drift_amplitudes = rng.uniform(20, 60, CHANNEL_COUNT)
    with open(path, "wb") as file:
        for start in range(0, SAMPLE_COUNT, BLOCK_LEN):
            seconds = np.arange(start, min(start + BLOCK_LEN, SAMPLE_COUNT))[:, None] / SAMPLE_RATE
            # The noise grows, so a fit from the wrong blocks gives a different W.
            block = rng.standard_normal((len(seconds), CHANNEL_COUNT), dtype="float32") @ mixing * (1 + seconds / 60)
            block += lfilter([5], [1, -0.9], rng.standard_normal(len(seconds)))[:, None]
            block += offsets + drift_amplitudes * np.sin(2 * np.pi * 7.3 * seconds)
            for time in rng.integers(20, len(seconds) - 41, len(seconds) // 300):
                block[time + lags] += np.outer(waveform, rng.choice(footprints))
            block.round().astype("<i2").tofile(file)


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("presets")
    rng = np.random.default_rng(4)
    grid = np.stack([32.0 * (np.arange(CHANNEL_COUNT) % 2), 20.0 * (np.arange(CHANNEL_COUNT) // 2)], axis=1)
    # Kilosort breaks ties in an unspecified order, so these positions have none.
    positions = grid + rng.uniform(-2, 2, grid.shape)
    np.save(directory / "positions.npy", positions)
    path = directory / "minute.bin"
    write_simulation(path, positions, rng)
    yield SimpleNamespace(
        directory=directory,
        path=path,
        grid=grid,
        positions=positions,
        samples=np.memmap(path, "<i2", "r").reshape(-1, CHANNEL_COUNT),
        flat_options=["--channels", CHANNEL_COUNT, "--sample-rate", SAMPLE_RATE],
        position_options=["--positions", directory / "positions.npy"],
    )
    shutil.rmtree(directory)


def report_error(label, actual, reference):
    value = np.linalg.norm(np.subtract(actual, reference, dtype="float64")) / np.linalg.norm(
        np.asarray(reference, "float64")
    )
    print(f"\n{label}: {value:.1e}", end=" ")
    return value


def load_matrix(directory):
    return np.load(directory / "whitening_mat.npy")


def load_whitened(directory):
    return np.memmap(directory / "whitened.bin", "<f4", "r").reshape(-1, len(load_matrix(directory)))


def create_kilosort_reader(path, positions, channels=range(CHANNEL_COUNT)):
    """Kilosort's reader of preprocessed data, with the matrix that Kilosort fits."""
    channels = np.array(channels)
    highpass = preprocessing.get_highpass_filter(SAMPLE_RATE, device=CPU)
    reader = BinaryFiltered(
        path, CHANNEL_COUNT, SAMPLE_RATE, chan_map=channels, hp_filter=highpass, device=CPU, dtype="int16"
    )
    reader.whiten_mat = preprocessing.get_whitening_matrix(reader, *positions[channels].T)
    return reader


@pytest.fixture(scope="module")
def kilosort(dspk, simulation):
    output_directory = simulation.directory / "kilosort"
    dspk(
        "whiten",
        simulation.path,
        *simulation.flat_options,
        *simulation.position_options,
        "--preset",
        "kilosort4",
        "-o",
        output_directory,
    )
    return SimpleNamespace(
        output_directory=output_directory, reader=create_kilosort_reader(simulation.path, simulation.positions)
    )


def test_kilosort_matrix_matches_reference(kilosort):
    reference = kilosort.reader.whiten_mat.numpy()
    assert report_error("W", load_matrix(kilosort.output_directory), reference) < 1e-3
    assert report_error("W transposed", load_matrix(kilosort.output_directory).T, reference) > 1e-2


def test_kilosort_output_matches_in_every_block(kilosort):
    output, interior_errors, block_errors = load_whitened(kilosort.output_directory), [], []
    assert len(output) == SAMPLE_COUNT
    for block, start in enumerate(range(0, SAMPLE_COUNT, BLOCK_LEN)):
        actual = output[start : start + BLOCK_LEN]
        reference = kilosort.reader.padded_batch_to_torch(block).numpy().T[PADDING_LEN : PADDING_LEN + len(actual)]
        interior_errors.append(
            np.linalg.norm((actual - reference)[EDGE_LEN:-EDGE_LEN]) / np.linalg.norm(reference[EDGE_LEN:-EDGE_LEN])
        )
        block_errors.append(np.linalg.norm(actual - reference) / np.linalg.norm(reference))
    print(f"\nmaximum over blocks: {max(interior_errors):.1e}, with its edges: {max(block_errors):.1e}", end=" ")
    assert max(interior_errors) < 1e-3


def test_kilosort_matrix_matches_with_tied_distances_and_unconnected_channels(dspk, simulation, tmp_path):
    connected = np.delete(np.arange(CHANNEL_COUNT), [5, 30])
    x, y = simulation.grid[connected].T
    np.save(tmp_path / "grid.npy", simulation.grid)
    np.save(tmp_path / "lists.npy", [np.argsort((x - x[i]) ** 2 + (y - y[i]) ** 2)[:32] for i in range(len(x))])
    options = ["--positions", tmp_path / "grid.npy", "--exclude", "5,30", "--neighbor-lists", tmp_path / "lists.npy"]
    dspk(
        "whiten",
        simulation.path,
        *simulation.flat_options,
        *options,
        "--preset",
        "kilosort4",
        "--fit-only",
        "-o",
        tmp_path,
    )
    assert np.load(tmp_path / "channel_map.npy").tolist() == connected.tolist()
    assert (
        report_error(
            "W",
            load_matrix(tmp_path),
            create_kilosort_reader(simulation.path, simulation.grid, connected).whiten_mat.numpy(),
        )
        < 1e-3
    )


@pytest.mark.parametrize("extra_sample_count", [PADDING_LEN - 1, PADDING_LEN])
def test_kilosort_fits_block_25_only_if_a_real_block_follows(dspk, simulation, tmp_path, extra_sample_count):
    path = simulation.directory / "shorter.bin"
    simulation.samples[: 26 * BLOCK_LEN + extra_sample_count].tofile(path)
    dspk(
        "whiten",
        path,
        *simulation.flat_options,
        *simulation.position_options,
        "--preset",
        "kilosort4",
        "--fit-only",
        "-o",
        tmp_path,
    )
    assert (
        report_error("W", load_matrix(tmp_path), create_kilosort_reader(path, simulation.positions).whiten_mat.numpy())
        < 1e-3
    )


def test_kilosort_unwhitens_waveforms_with_saved_inverse(kilosort, simulation):
    unwhitened_reader = create_kilosort_reader(simulation.path, simulation.positions)
    unwhitened_reader.whiten_mat = None
    times = [1000, 500_000]
    expected = np.stack([unwhitened_reader[time - 20 : time + 41].numpy() for time in times], axis=-1)
    waveforms = data_tools.get_spike_waveforms(times, kilosort.output_directory, bfile=kilosort.reader)
    assert report_error("waveforms", waveforms, expected) < 1e-3


def test_phy_reads_saved_matrices_like_kilosort_matrices(kilosort, simulation, tmp_path):
    templates = np.random.default_rng(0).standard_normal((2, 61, CHANNEL_COUNT)).astype("float32")
    sorting = {
        "spike_times": np.array([100, 200, 300], "uint64"),
        "spike_templates": np.array([0, 1, 0], "uint32"),
        "amplitudes": np.ones(3),
        "templates": templates,
        "channel_positions": simulation.positions,
    }
    for name, values in sorting.items():
        np.save(tmp_path / f"{name}.npy", values)
    for name in ["whitening_mat.npy", "whitening_mat_inv.npy", "channel_map.npy"]:
        shutil.copy(kilosort.output_directory / name, tmp_path)
    model = TemplateModel(dir_path=tmp_path, sample_rate=SAMPLE_RATE, n_channels_dat=CHANNEL_COUNT)

    reference = kilosort.reader.whiten_mat.numpy()
    assert report_error("W", model.wm, reference) < 1e-3
    assert report_error("inverse", model.wmi, np.linalg.inv(reference)) < 1e-3
    # phy multiplies from the right, whichever program wrote the files.
    template = model.get_template(0)
    reference_inverse = np.linalg.inv(reference + 1e-5 * np.eye(CHANNEL_COUNT))
    assert (
        report_error("template", template.template, (templates[0] @ reference_inverse)[:, template.channel_ids]) < 1e-2
    )


def build_spikeinterface_chain(samples, positions, dtype="float32", **options):
    """SpikeInterface's whitened recording, its W with filters in rows, and the options that select the same chunks."""
    recording = si.NumpyRecording(samples, SAMPLE_RATE)
    probe = Probe()
    probe.set_contacts(positions)
    probe.set_device_channel_indices(np.arange(CHANNEL_COUNT))
    recording.set_probe(probe)
    referenced = si_steps.common_reference(si_steps.bandpass_filter(recording, dtype=dtype))
    whitened_recording = si_steps.whiten(referenced, dtype="float32", seed=1, **options)
    chunks = ",".join(f"{start}:{end}" for _, start, end in get_random_sample_slices(referenced, seed=1))
    return (
        whitened_recording,
        np.array(whitened_recording._kwargs["W"]).T,
        ["--preset", "spikeinterface", "--fit-samples", chunks],
    )


def compute_max_output_error(directory, whitened_recording, starts):
    output = load_whitened(directory)
    return max(
        report_error(
            f"output from {start}",
            output[start : start + SAMPLE_RATE],
            whitened_recording.get_traces(start_frame=start, end_frame=start + SAMPLE_RATE),
        )
        for start in starts
    )


@pytest.mark.parametrize(
    ("flags", "reference_options"),
    [([], {}), (["--mode", "local"], {"mode": "local"}), (["--radius", 55], {"mode": "local", "radius_um": 55})],
    ids=["global", "local", "radius"],
)
def test_spikeinterface_matrix_and_output_match_reference(dspk, simulation, flags, reference_options):
    whitened_recording, expected, options = build_spikeinterface_chain(
        simulation.samples, simulation.positions, **reference_options
    )
    output_directory = simulation.directory / "spikeinterface"
    dspk(
        "whiten",
        simulation.path,
        *simulation.flat_options,
        *simulation.position_options,
        *options,
        *flags,
        "--force",
        "-o",
        output_directory,
    )
    assert report_error("W", load_matrix(output_directory), expected) < 1e-3
    assert (
        compute_max_output_error(
            output_directory, whitened_recording, [0, 250_000, 900_000, SAMPLE_COUNT - SAMPLE_RATE]
        )
        < 1e-3
    )


def test_spikeinterface_regularises_data_in_volts(dspk, simulation, tmp_path):
    volts = simulation.samples[: 12 * SAMPLE_RATE] * np.float32(1e-6)
    np.save(tmp_path / "volts.npy", volts)
    _, expected, options = build_spikeinterface_chain(volts, simulation.positions)
    dspk("whiten", tmp_path / "volts.npy", "--sample-rate", SAMPLE_RATE, *options, "--fit-only", "-o", tmp_path)
    (tmp_path / "volts.npy").unlink()
    assert json.loads((tmp_path / "report.json").read_text())["epsilon"] > 1e-14
    assert report_error("W", load_matrix(tmp_path), expected) < 1e-3


def test_spikeinterface_on_integers_differs_only_by_its_rounding(dspk, simulation):
    whitened_recording, expected, options = build_spikeinterface_chain(
        simulation.samples, simulation.positions, dtype=None
    )
    output_directory = simulation.directory / "spikeinterface"
    dspk("whiten", simulation.path, *simulation.flat_options, *options, "--force", "-o", output_directory)
    assert report_error("W", load_matrix(output_directory), expected) < 1e-2
    assert compute_max_output_error(output_directory, whitened_recording, [900_000]) < 0.1
