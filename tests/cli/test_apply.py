"""Saved whiteners, int16 output, and the options of a fit against NumPy and SciPy."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from oracles import compute_covariance, compute_local_zca, compute_relative_error, compute_zca
from recording_fixtures import format_imro_table, format_shank_map, write_spikeglx
from scipy.signal import butter, sosfiltfilt

SAMPLE_RATE = 30_000
CHANNEL_COUNT = 12
SAMPLE_COUNT = 20_001
POSITIONS = np.stack([np.zeros(CHANNEL_COUNT), 20.0 * np.arange(CHANNEL_COUNT)], axis=1)
DISTANCES = np.abs(POSITIONS[:, 1, None] - POSITIONS[:, 1])


def generate_noise(seed, sample_count=SAMPLE_COUNT):
    mixing = np.linalg.cholesky(0.7 * np.exp(-DISTANCES / 50) + 0.3 * np.eye(CHANNEL_COUNT)).T
    white = np.random.default_rng(seed).standard_normal((sample_count, CHANNEL_COUNT))
    return (
        (white @ mixing * np.linspace(20, 60, CHANNEL_COUNT) + np.linspace(-900, 900, CHANNEL_COUNT))
        .round()
        .astype("<i2")
    )


def apply_highpass(samples):
    return sosfiltfilt(butter(3, 300, "highpass", fs=SAMPLE_RATE, output="sos"), samples.astype("float64"), axis=0)


def load_matrix(directory):
    return np.load(directory / "whitening_mat.npy").astype("float64")


def load_inverse(directory):
    return np.load(directory / "whitening_mat_inv.npy").astype("float64")


def load_whitened(directory, dtype="<f4"):
    return np.fromfile(directory / "whitened.bin", dtype).reshape(-1, CHANNEL_COUNT)


def save_array(path, values):
    np.save(path, values)
    return path


@pytest.fixture(scope="module")
def baseline(dspk, tmp_path_factory):
    """A recording, with the results of `whiten` and of `whiten --fit-only`."""
    directory = tmp_path_factory.mktemp("apply")
    samples = generate_noise(0)
    arguments = [save_array(directory / "noise.npy", samples), "--sample-rate", SAMPLE_RATE]
    probe_arguments = [*arguments, "--positions", save_array(directory / "positions.npy", POSITIONS)]
    dspk("whiten", *probe_arguments, "--neighbors", 5, "-o", directory / "plain")
    dspk("whiten", *probe_arguments, "--neighbors", 5, "--fit-only", "-o", directory / "fit")
    filtered = apply_highpass(samples)
    return SimpleNamespace(
        arguments=arguments,
        probe_arguments=probe_arguments,
        whiten_directory=directory / "plain",
        fit_directory=directory / "fit",
        samples=samples,
        filtered=filtered,
        covariance=compute_covariance(filtered),
    )


def test_fit_then_apply_equals_whiten(dspk, baseline, tmp_path):
    assert not (baseline.fit_directory / "whitened.bin").exists()
    dspk("apply", *baseline.arguments, "-w", baseline.fit_directory / "whitener.json", "-o", tmp_path)
    np.testing.assert_array_equal(load_matrix(baseline.fit_directory), load_matrix(baseline.whiten_directory))
    np.testing.assert_array_equal(load_whitened(tmp_path), load_whitened(baseline.whiten_directory))


@pytest.mark.parametrize("preset", ["kilosort4", "spikeinterface"])
def test_saved_whitener_preserves_preset_and_channels(dspk, baseline, tmp_path, preset):
    dspk("whiten", *baseline.probe_arguments, "--preset", preset, "--exclude", 3, "-o", tmp_path / "plain")
    dspk("apply", *baseline.arguments, "-w", tmp_path / "plain", "-o", tmp_path / "again")
    assert (tmp_path / "again/whitened.bin").read_bytes() == (tmp_path / "plain/whitened.bin").read_bytes()


def test_apply_to_another_recording_does_not_refit(dspk, baseline, tmp_path):
    amplified = 3 * generate_noise(1, sample_count=7_777)
    dspk(
        "apply",
        save_array(tmp_path / "louder.npy", amplified),
        "--sample-rate",
        SAMPLE_RATE + 0.4,
        "-w",
        baseline.fit_directory,
        "-o",
        tmp_path,
    )
    assert (
        compute_relative_error(
            load_whitened(tmp_path), apply_highpass(amplified) @ load_matrix(baseline.fit_directory).T
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (generate_noise(1, 500)[:, 1:], SAMPLE_RATE, "expected 12 stored channels, got 11"),
        (generate_noise(1, 500).astype("float32"), SAMPLE_RATE, "expected int16, got float32"),
        (generate_noise(1, 500), 25_000, "expected 30000 Hz, got 25000 Hz"),
    ],
    ids=["channels", "type", "rate"],
)
def test_apply_rejects_mismatched_layout(dspk, baseline, tmp_path, samples, rate, message):
    other = save_array(tmp_path / "other.npy", samples)
    assert message in dspk.assert_command_fails(
        "apply", other, "--sample-rate", rate, "-w", baseline.fit_directory, "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_apply_rejects_mismatched_gains_and_positions(dspk, baseline, tmp_path):
    dspk("whiten", write_spikeglx(tmp_path / "first.ap.bin", baseline.samples), "--fit-only", "-o", tmp_path / "fit")
    options = ["-w", tmp_path / "fit", "-o", tmp_path / "out"]
    other_gain = write_spikeglx(tmp_path / "gain.ap.bin", baseline.samples, imroTbl=format_imro_table(gain=250))
    assert "µV per count" in dspk.assert_command_fails("apply", other_gain, *options)
    rows = [192, 192, *np.arange(2, CHANNEL_COUNT) // 2]
    other_bank = write_spikeglx(tmp_path / "bank.ap.bin", baseline.samples, snsShankMap=format_shank_map(rows))
    assert "position of channel" in dspk.assert_command_fails("apply", other_bank, *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda stored: json.dumps({**stored, "version": 3}), "format version 3"),
        (lambda stored: json.dumps({"version": 3, "layers": []}), "format version 3"),
        (lambda stored: json.dumps({**stored, "rows": stored["rows"][1:]}), "does not fit"),
        (lambda stored: json.dumps(stored)[:300], "not a valid saved whitener"),
    ],
    ids=["newer", "newer with other fields", "missing row", "truncated"],
)
def test_apply_rejects_invalid_whitener_file(dspk, baseline, tmp_path, corrupt, message):
    path = tmp_path / "whitener.json"
    path.write_text(corrupt(json.loads((baseline.fit_directory / "whitener.json").read_text())))
    assert message in dspk.assert_command_fails("apply", *baseline.arguments, "-w", path, "-o", tmp_path / "out")


def test_int16_is_scaled_by_200(dspk, baseline, tmp_path):
    process = dspk(
        "apply", *baseline.arguments, "-w", baseline.fit_directory, "--output-dtype", "int16", "-o", tmp_path
    )
    assert np.abs(load_whitened(tmp_path, "<i2") - 200 * load_whitened(baseline.whiten_directory)).max() <= 0.5
    output = json.loads((tmp_path / "apply_report.json").read_text())["output"]
    assert (output["dtype"], output["scale"], output["clipped_samples"]) == ("int16", 200, 0)
    assert "clipped" not in process.stderr


def test_int16_output_saturates_and_reports_clipped_count(dspk, baseline, tmp_path):
    options = ["--neighbors", 5, "--output-dtype", "int16", "--int16-scale", 16384]
    process = dspk("whiten", *baseline.probe_arguments, *options, "-o", tmp_path)
    scaled = 16384 * load_whitened(baseline.whiten_directory)
    assert np.abs(load_whitened(tmp_path, "<i2") - scaled.clip(-32768, 32767)).max() <= 0.5
    clipped_count = np.count_nonzero((scaled >= 32767.5) | (scaled <= -32768.5))
    assert clipped_count > 1000
    assert json.loads((tmp_path / "report.json").read_text())["output"]["clipped_samples"] == clipped_count
    assert f"{clipped_count} values were clipped" in process.stderr


def test_radius_includes_its_boundary(dspk, baseline, tmp_path):
    dspk("whiten", *baseline.probe_arguments, "--radius", 40, "-o", tmp_path)
    expected = compute_local_zca(baseline.covariance, [np.flatnonzero(row <= 40) for row in DISTANCES])
    assert compute_relative_error(load_matrix(tmp_path), expected) < 1e-4
    assert compute_relative_error(load_whitened(tmp_path), baseline.filtered @ expected.T) < 1e-4


@pytest.mark.parametrize("suffix", ["json", "npy"])
def test_neighbour_lists_match_reference(dspk, baseline, tmp_path, suffix):
    # Lists of any length and order, with or without the channel itself.
    rng = np.random.default_rng(2)
    lists = [rng.permutation(CHANNEL_COUNT)[: channel % 7].tolist() for channel in range(CHANNEL_COUNT)]
    (tmp_path / "lists.json").write_text(json.dumps(lists))
    np.save(tmp_path / "lists.npy", [neighbours + [-1] * (6 - len(neighbours)) for neighbours in lists])
    dspk("whiten", *baseline.arguments, "--neighbor-lists", tmp_path / f"lists.{suffix}", "--fit-only", "-o", tmp_path)
    assert compute_relative_error(load_matrix(tmp_path), compute_local_zca(baseline.covariance, lists)) < 1e-4


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[0]] * 11, "expected 12 neighbour lists (one per channel), got 11"),
        ([[12]] * 12, "a neighbour of channel 0 is 12"),
        ([[4, 4]] * 12, "channel 0 contains index 4 twice"),
    ],
    ids=["too few", "unknown channel", "repeated channel"],
)
def test_invalid_neighbour_lists_are_rejected(dspk, baseline, tmp_path, lists, message):
    (tmp_path / "lists.json").write_text(json.dumps(lists))
    options = ["--neighbor-lists", tmp_path / "lists.json", "--exclude", 1]
    assert message in dspk.assert_command_fails("whiten", *baseline.arguments, *options, "-o", tmp_path / "out")


def test_bad_channels_are_excluded_from_fit_and_output(dspk, baseline, tmp_path):
    bad = np.isin(np.arange(CHANNEL_COUNT), [0, 7])
    options = ["--bad-channels", save_array(tmp_path / "bad.npy", bad), "--reference", "median", "--neighbors", 5]
    dspk("whiten", *baseline.probe_arguments, *options, "--covariance", "total", "-o", tmp_path)
    good = baseline.filtered[:, ~bad] - np.median(baseline.filtered[:, ~bad], axis=1, keepdims=True)
    good_block = np.ix_(~bad, ~bad)
    expected = np.zeros((CHANNEL_COUNT, CHANNEL_COUNT))
    expected[good_block] = compute_local_zca(
        compute_covariance(good), DISTANCES[good_block].argsort(kind="stable")[:, :5]
    )
    assert compute_relative_error(load_matrix(tmp_path), expected) < 1e-4
    assert compute_relative_error(load_whitened(tmp_path), good @ expected[:, ~bad].T) < 1e-4
    assert not load_whitened(tmp_path)[:, bad].any()
    assert json.loads((tmp_path / "report.json").read_text())["excluded_channels"] == [0, 7]
    assert compute_relative_error(load_inverse(tmp_path), np.linalg.pinv(expected)) < 1e-4


@pytest.mark.parametrize("radius", [20, np.inf], ids=["local", "global"])
def test_epsilon_is_in_counts_squared(dspk, baseline, tmp_path, radius):
    options = ["--mode", "global"] if radius == np.inf else ["--radius", radius]
    dspk("whiten", *baseline.probe_arguments, *options, "--epsilon", 500, "--fit-only", "-o", tmp_path)
    expected = compute_local_zca(baseline.covariance, [np.flatnonzero(row <= radius) for row in DISTANCES], epsilon=500)
    assert compute_relative_error(load_matrix(tmp_path), expected) < 1e-4


def test_fit_uses_only_fit_samples(dspk, baseline, tmp_path):
    dspk("whiten", *baseline.arguments, "--fit-samples", "100:1500,9000:11111", "--fit-only", "-o", tmp_path)
    assert (
        compute_relative_error(
            load_matrix(tmp_path), compute_zca(compute_covariance(baseline.filtered[np.r_[100:1500, 9000:11111]]))
        )
        < 1e-4
    )


def test_mean_is_removed_without_a_filter(dspk, baseline, tmp_path):
    dspk("whiten", *baseline.arguments, "--highpass", "none", "-o", tmp_path)
    expected = compute_zca(compute_covariance(baseline.samples))
    assert compute_relative_error(load_matrix(tmp_path), expected) < 1e-4
    assert (
        compute_relative_error(load_whitened(tmp_path), (baseline.samples - baseline.samples.mean(axis=0)) @ expected.T)
        < 1e-4
    )


def test_sampling_delays_are_corrected(dspk, tmp_path):
    spectrum = np.fft.rfft(10.0 * generate_noise(3), axis=0)
    frequencies = np.fft.rfftfreq(SAMPLE_COUNT)[:, None]
    spectrum *= frequencies < 0.35
    # Each ADC has 13 cycles per sample period, and each cycle samples a pair of channels.
    delays = np.arange(CHANNEL_COUNT) // 2 / 13
    aligned = apply_highpass(np.fft.irfft(spectrum, SAMPLE_COUNT, axis=0))
    delayed = np.fft.irfft(spectrum * np.exp(2j * np.pi * frequencies * delays), SAMPLE_COUNT, axis=0).round()
    path = write_spikeglx(tmp_path / "run.ap.bin", delayed)
    dspk("whiten", path, "--correct-delays", "-o", tmp_path / "out")
    expected, inner = compute_zca(compute_covariance(aligned)), slice(500, -500)
    assert compute_relative_error(load_matrix(tmp_path / "out"), expected) < 2e-3
    assert compute_relative_error(load_whitened(tmp_path / "out")[inner], aligned[inner] @ expected.T) < 5e-3
    assert compute_relative_error(apply_highpass(delayed) @ expected.T, aligned @ expected.T) > 0.1

    dspk("apply", path, "-w", tmp_path / "out", "-o", tmp_path / "again")
    np.testing.assert_array_equal(load_whitened(tmp_path / "again"), load_whitened(tmp_path / "out"))


def test_delay_correction_requires_header(dspk, baseline, tmp_path):
    assert "Neuropixels" in dspk.assert_command_fails(
        "whiten", *baseline.arguments, "--correct-delays", "-o", tmp_path / "out"
    )


def test_inverse_of_local_matrix_restores_samples(baseline):
    assert (
        compute_relative_error(load_matrix(baseline.whiten_directory).T, load_matrix(baseline.whiten_directory)) > 1e-2
    )
    assert (
        compute_relative_error(
            load_inverse(baseline.whiten_directory), np.linalg.inv(load_matrix(baseline.whiten_directory))
        )
        < 1e-5
    )
    assert (
        compute_relative_error(
            load_whitened(baseline.whiten_directory) @ load_inverse(baseline.whiten_directory).T, baseline.filtered
        )
        < 1e-4
    )


def test_singular_matrix_is_saved_with_pseudo_inverse(dspk, baseline, tmp_path):
    dspk("whiten", *baseline.arguments, "--reference", "mean", "--fit-only", "-o", tmp_path)
    assert np.linalg.matrix_rank(load_matrix(tmp_path), tol=1e-6) == CHANNEL_COUNT - 1
    assert compute_relative_error(load_inverse(tmp_path), np.linalg.pinv(load_matrix(tmp_path), rcond=1e-4)) < 1e-4
