"""Invalid samples, changing noise and large offsets through the Python package."""

import dspk
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_relative_error
from scipy.signal import butter, sosfilt, sosfilt_zi, sosfiltfilt
from synthetic import RATE


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(5).normal(scale=12, size=(75_000, 6)).round()


def test_find_invalid_samples_lists_what_transform_zeroes(noise):
    whitener = dspk.Whitener(RATE, exclude=[0]).fit(noise)
    corrupted = noise.copy()
    corrupted[70_000:70_040, [0, 2, 3]] = 900
    listed = whitener.find_invalid_samples(corrupted)
    assert listed["periods"] == [{"start": 70_000, "end": 70_040, "channels": [{"start": 2, "end": 4}]}]
    assert listed["counts"][1:] == np.count_nonzero(whitener.transform(corrupted) == 0, axis=0)[1:].tolist()


def test_observations_without_sample_rate_have_no_invalid_samples(noise):
    rows = noise[:5000] + 300
    rows[1000:1100] = 320
    whitener = dspk.Whitener().fit(rows)
    assert compute_relative_error(whitener.transform(rows), (rows - whitener.mean_) @ whitener.components_.T) < 1e-5
    assert compute_relative_error(whitener.inverse_transform(whitener.transform(rows)), rows) < 1e-6


def test_detect_peaks_tracks_noise_unless_it_is_explicit(noise):
    samples = noise * np.where(np.arange(len(noise)) < 55_000, 1, 3)[:, None]
    assert len(dspk.detect_peaks(samples, RATE).samples) <= 2
    assert len(dspk.detect_peaks(samples, RATE, noise=12).samples) > 1000


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "float64"])
def test_large_offset_is_removed_before_rounding(device, noise, dtype):
    samples, sos = (noise[:4000] + 1_900_000_003).astype(dtype), butter(3, 300, "highpass", fs=RATE, output="sos")
    filtered = dspk.Pipeline(RATE).sosfiltfilt(sos).apply(samples, device=device)
    assert compute_relative_error(filtered, sosfiltfilt(sos, noise[:4000], axis=0)) < 1e-5
    assert_allclose(dspk.noise_levels(samples, device=device), dspk.noise_levels(noise[:4000], device=device))
    causal = dspk.CausalFilter(sos, 6, device=device)
    expected = sosfilt(sos, noise[:4000], axis=0, zi=sosfilt_zi(sos)[:, :, None] * noise[0])[0]
    assert (
        compute_relative_error(np.vstack([causal.process(block) for block in np.split(samples, [0, 7, 900])]), expected)
        < 1e-5
    )
