"""`dspk detect` against SpikeInterface, and against ground-truth spike times."""

import json

import numpy as np
import pytest
import scipy.signal
from spikeinterface.core import NumpyRecording
from spikeinterface.sortingcomponents.peak_detection import detect_peaks

SAMPLE_RATE = 30_000
OUTPUT_FILES = ["detect_report.json", "spike_amplitudes.npy", "spike_channels.npy", "spike_times.npy"]
# A preset does not subtract the mean.
NO_PREPROCESSING = ["--no-whitening", "--preset", "spikeinterface", "--highpass", "none", "--reference", "none"]


def generate_positions(channel_count):
    index = np.arange(channel_count)
    return np.column_stack([np.array([27.0, 59.0, 11.0, 43.0])[index % 4], index // 2 * 20.0])


def simulate_recording(channel_count, seconds, amplitudes=(60, 200)):
    """Noise of 20 counts correlated over 150 µm and 6 counts independent, with 5 spikes per second per channel."""
    rng, positions, sample_count = (
        np.random.default_rng(channel_count),
        generate_positions(channel_count),
        int(seconds * SAMPLE_RATE),
    )
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    correlated = rng.standard_normal((sample_count, channel_count)) @ np.linalg.cholesky(np.exp(-distances / 150)).T
    signal = 20 * scipy.signal.lfilter([0.6], [1, -0.8], correlated, axis=0) + rng.normal(0, 6, correlated.shape)
    lags, spike_count = np.arange(-10, 30), int(5 * channel_count * seconds)
    shape = 0.3 * np.exp(-(((lags - 12) / 8) ** 2)) - np.exp(-((lags / 4) ** 2))
    times, centres = rng.integers(10, sample_count - 30, spike_count), rng.integers(channel_count, size=spike_count)
    for time, centre in zip(times, centres, strict=True):
        signal[time + lags] += rng.uniform(*amplitudes) * np.outer(shape, np.exp(-distances[centre] / 25))
    return signal.round().astype(np.int16), times, centres


def write_inputs(directory, samples):
    np.save(directory / "a.npy", samples)
    np.save(directory / "xy.npy", generate_positions(samples.shape[1]))
    return [
        directory / "a.npy",
        "--sample-rate",
        SAMPLE_RATE,
        "--positions",
        directory / "xy.npy",
        "-o",
        directory / "out",
        "--force",
    ]


def load_results(directory):
    arrays = (np.load(directory / "out" / f"spike_{name}.npy") for name in ["times", "channels", "amplitudes"])
    return *arrays, json.loads((directory / "out/detect_report.json").read_text())


def detect_with_spikeinterface(samples, noise, method, **options):
    recording = NumpyRecording(samples.astype(np.float32), SAMPLE_RATE)
    recording.set_dummy_probe_from_locations(generate_positions(samples.shape[1]))
    options["noise_levels"] = np.array(noise, np.float32)
    return detect_peaks(recording, method, options, job_kwargs={"n_jobs": 1, "progress_bar": False})


@pytest.mark.parametrize("sign", ["neg", "pos", "both"])
@pytest.mark.parametrize("method", ["by_channel", "locally_exclusive"])
def test_peaks_match_spikeinterface(dspk_on_each_runtime, tmp_path, method, sign):
    # Integer samples cause ties, and peaks on the first and last samples test the boundaries.
    samples = simulate_recording(12, 1.5)[0]
    samples[[0, 1, -2, -1], [0, 11, 0, 11]] = [-300, 300, 300, -300]
    flags, options = (
        (["--by-channel"], {}) if method == "by_channel" else (["--exclusion-radius", 40], {"radius_um": 40})
    )
    flags += ["--sign", sign, "--threshold", 2.5, "--exclusion-ms", 0.45]
    dspk_on_each_runtime("detect", *write_inputs(tmp_path, samples), *NO_PREPROCESSING, *flags)
    times, channels, amplitudes, report = load_results(tmp_path)

    deviations = np.abs(samples - np.median(samples, axis=0))
    np.testing.assert_allclose(report["noise_levels"], np.median(deviations, axis=0) / 0.6744897501960817, rtol=1e-7)
    options |= {"peak_sign": sign, "detect_threshold": 2.5, "exclude_sweep_ms": 0.45}
    expected = detect_with_spikeinterface(samples, report["noise_levels"], method, **options)
    assert report["spikes"] == len(expected) > 500
    assert (times.dtype, channels.dtype, amplitudes.dtype) == (np.int64, np.int32, np.float32)
    for actual, field in [(times, "sample_index"), (channels, "channel_index"), (amplitudes, "amplitude")]:
        np.testing.assert_array_equal(actual, expected[field])


def test_detect_matches_detection_on_whiten_output(dspk, tmp_path):
    arguments = write_inputs(tmp_path, simulate_recording(32, 5)[0])
    dspk("whiten", *arguments)
    dspk("detect", *arguments)
    times, channels, amplitudes, report = load_results(tmp_path)
    whitened = np.fromfile(tmp_path / "out/whitened.bin", np.float32).reshape(-1, 32)
    expected = detect_with_spikeinterface(whitened, report["noise_levels"], "locally_exclusive")
    assert (times.tolist(), channels.tolist()) == (
        expected["sample_index"].tolist(),
        expected["channel_index"].tolist(),
    )
    np.testing.assert_allclose(amplitudes, expected["amplitude"], rtol=1e-4)
    assert (report["version"], report["whitened"]) == (1, True)


def test_whitening_increases_recall(dspk, tmp_path):
    samples, true_times, centres = simulate_recording(64, 10, amplitudes=(30, 120))
    positions, scores = generate_positions(64), {}
    for threshold in [4, 5]:
        for name, flags in [("referenced", ["--no-whitening"]), ("whitened", [])]:
            dspk("detect", *write_inputs(tmp_path, samples), "--threshold", threshold, *flags)
            times, channels, *_ = load_results(tmp_path)
            # Each spike matches at most one peak, within 0.3 ms and 50 µm.
            is_unmatched = np.ones(len(times), bool)
            for time, centre in zip(true_times, centres, strict=True):
                is_match = (
                    is_unmatched
                    & (abs(times - time) <= 9)
                    & (np.linalg.norm(positions[channels] - positions[centre], axis=1) <= 50)
                )
                is_unmatched[np.flatnonzero(is_match)[:1]] = False
            scores[name, threshold] = recall, precision = (
                (~is_unmatched).sum() / len(true_times),
                (~is_unmatched).mean(),
            )
            print(f"{name}, {threshold} sigma: recall {recall:.3f}, precision {precision:.3f} of {len(times)} peaks")
    assert scores["whitened", 5][0] > scores["referenced", 5][0] + 0.15
    assert min(scores["whitened", 5][1], scores["referenced", 5][1]) > 0.97


@pytest.mark.parametrize("flags", [[], ["--no-whitening"], ["--preset", "kilosort4"]])
def test_channel_indices_refer_to_recording(dspk, tmp_path, flags):
    samples = simulate_recording(12, 1)[0]
    samples[9000:9003, [1, 10]] -= np.array([[300], [600], [300]], np.int16)
    dspk("detect", *write_inputs(tmp_path, samples), "--exclude", "0-1", *flags)
    times, channels, _, report = load_results(tmp_path)
    assert 10 in channels[times == 9001] and channels.min() == 2
    assert report["fit"]["excluded_channels"] == [0, 1]


def test_kilosort_preset_reports_excluded_channels(dspk, tmp_path):
    dspk(
        "whiten",
        *write_inputs(tmp_path, simulate_recording(12, 1)[0]),
        "--exclude",
        "3,7",
        "--preset",
        "kilosort4",
        "--fit-only",
    )
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["channels"], report["excluded_channels"]) == (10, [3, 7])


@pytest.mark.parametrize("flags", [[], ["--no-whitening"]])
def test_gaps_and_dead_channels_do_not_lower_thresholds(dspk, tmp_path, flags):
    samples = simulate_recording(12, 3)[0]
    samples[:, 4] = 17
    dspk("detect", *write_inputs(tmp_path, samples), *flags)
    *_, expected_report = load_results(tmp_path)
    dspk("detect", *write_inputs(tmp_path, np.insert(samples, [40_000] * 300_000, 0, axis=0)), *flags)
    _, channels, _, report = load_results(tmp_path)
    assert report["noise_levels"][4] == 0 and 4 not in channels
    np.testing.assert_allclose(report["noise_levels"], expected_report["noise_levels"], rtol=0.05)
    assert abs(report["spikes"] - expected_report["spikes"]) < 0.1 * expected_report["spikes"]


def test_detect_without_spikes_or_positions_writes_empty_arrays(dspk, tmp_path):
    path = write_inputs(tmp_path, simulate_recording(4, 0.5)[0])[0]
    process = dspk("detect", path, "--sample-rate", SAMPLE_RATE, "-o", tmp_path / "out", "--threshold", 1000)
    times, channels, amplitudes, report = load_results(tmp_path)
    assert times.shape == channels.shape == amplitudes.shape == (0,)
    assert report["detection"]["exclusion"] == "by_channel" and "no positions" in process.stderr
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == OUTPUT_FILES
    assert "--force" in dspk.assert_command_fails("detect", path, "--sample-rate", SAMPLE_RATE, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--threshold", 0], "threshold must be positive"),
        (["--exclusion-ms", "nan"], "exclusion time"),
        (["--exclusion-radius", 50], "positions"),
        (["--no-whitening", "--neighbors", 3], "cannot be used with"),
        (["--fit-samples", "0:3000"], "sample 14000 of channel 2"),
    ],
)
def test_failure_names_cause_and_writes_no_output(dspk, tmp_path, flags, cause):
    samples = simulate_recording(4, 0.5)[0].astype(np.float32)
    samples[14_000, 2] = np.nan
    path = write_inputs(tmp_path, samples)[0]
    assert cause in dspk.assert_command_fails(
        "detect", path, "--sample-rate", SAMPLE_RATE, "-o", tmp_path / "out", *flags
    )
    assert not list(tmp_path.glob("out/*"))
