"""The command on recordings with invalid samples and changing noise: its reports and its options."""

import json

import numpy as np
import pytest
from recording_fixtures import write_spikeglx

GAPS = [(9000, 9090, 0, 12), (40_000, 66_000, 5, 6)]


def generate_samples(seed=0):
    noise = np.random.default_rng(seed).normal(scale=15, size=(66_000, 12))
    return (noise + 0.5 * np.roll(noise, 1, axis=1) + 40 * np.arange(12) - 230).round()


def read_report(path):
    return json.loads(path.read_text())


def list_periods(report):
    periods = report["invalid_samples"]["periods"]
    return [
        (period["start"], period["end"], span["start"], span["end"])
        for period in periods
        for span in period["channels"]
    ]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Blanking on all channels, and one channel that saturates a 10-bit ADC."""
    samples = generate_samples()
    for (start, end, first_channel, end_channel), value in zip(GAPS, [0, 511], strict=True):
        samples[start:end, first_channel:end_channel] = value
    return write_spikeglx(tmp_path_factory.mktemp("invalid") / "run.ap.bin", samples)


def test_each_report_lists_invalid_samples_beyond_the_fit(dspk, recording, tmp_path):
    first_second = ["--fit-samples", "0:30000"]
    assert "27080 samples on 12 channels" in dspk("whiten", recording, *first_second, "-o", tmp_path / "a").stderr
    dspk("apply", recording, "--whitener", tmp_path / "a", "-o", tmp_path / "b")
    dspk("detect", recording, *first_second, "-o", tmp_path / "c")
    for name in ("a/report.json", "b/apply_report.json", "c/detect_report.json"):
        assert list_periods(read_report(tmp_path / name)) == GAPS
    assert list_periods(read_report(tmp_path / "c/detect_report.json")["fit"]) == GAPS[:1]
    whitened = np.fromfile(tmp_path / "b/whitened.bin", np.float32).reshape(-1, 12)
    assert np.count_nonzero(whitened == 0) == 27_080 and np.abs(whitened).max() < 6
    assert len(np.load(tmp_path / "c/spike_times.npy")) <= 2


def test_keep_invalid_filters_every_sample(dspk, recording, tmp_path):
    dspk("whiten", recording, "--keep-invalid", "-o", tmp_path)
    assert read_report(tmp_path / "report.json")["invalid_samples"]["counts"] == []
    assert np.abs(np.fromfile(tmp_path / "whitened.bin", np.float32)).max() > 10


def test_detect_reports_noise_changes(dspk, tmp_path):
    samples = generate_samples(1)
    samples[50_000:, 3] += np.random.default_rng(2).normal(scale=60, size=16_000).round()
    dspk("detect", write_spikeglx(tmp_path / "run.ap.bin", samples), "--no-whitening", "-o", tmp_path / "out")
    changes = read_report(tmp_path / "out/detect_report.json")["noise_changes"]
    assert changes[3]["max_ratio"] > 2.5 and changes[8] == {"sample_count": 0, "min_ratio": 1, "max_ratio": 1}
    assert len(np.load(tmp_path / "out/spike_times.npy")) <= 2


@pytest.mark.parametrize(("flags", "expected_frequency"), [([], 60), (["--keep-line-noise"], None)])
def test_line_noise_is_reported(dspk, tmp_path, flags, expected_frequency):
    pulses = 150 * ((np.arange(66_000)[:, None] + 41 * np.arange(12)) % 500 < 6)
    dspk(
        "whiten", write_spikeglx(tmp_path / "run.ap.bin", generate_samples(3) + pulses), *flags, "-o", tmp_path / "out"
    )
    assert read_report(tmp_path / "out/report.json")["line_frequency"] == expected_frequency
    whitened = np.fromfile(tmp_path / "out/whitened.bin", np.float32)
    assert (np.count_nonzero(whitened > 5) < 5) == (expected_frequency is not None)
