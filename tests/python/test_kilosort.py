"""Kilosort4 with dspk's whitening matrix."""

import importlib

import dspk
import numpy as np
import pytest
import torch
from kilosort import DEFAULT_SETTINGS, io, preprocessing
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_relative_error
from recording_fixtures import write_spikeglx
from synthetic import RATE

# The package hides this module behind the function of the same name.
sorter = importlib.import_module("kilosort.run_kilosort")


@pytest.fixture
def run_preprocessing(synthetic, tmp_path):
    """Runs the steps of `run_kilosort` up to the one that computes W. Returns W and the first whitened batch."""

    def run(samples=synthetic.samples, channel_map=range(40), do_CAR=True, invert_sign=False, **overrides):
        path, device, channel_map = tmp_path / "x.bin", torch.device("cpu"), np.array(channel_map)
        samples.tofile(path)
        x, y = synthetic.positions[channel_map].T
        probe = {"chanMap": channel_map, "xc": x, "yc": y, "kcoords": np.zeros(len(x)), "n_chan": len(x)}
        settings = DEFAULT_SETTINGS | {"n_chan_bin": 40, "filename": path, "data_dir": tmp_path} | overrides
        ops = sorter.initialize_ops(settings, probe, "int16", do_CAR, invert_sign, device, False)[0]
        ops = sorter.compute_preprocessing(ops, device)
        options = {"do_CAR": do_CAR, "invert_sign": invert_sign, "scale": settings["scale"], "tmin": settings["tmin"]}
        reader = io.BinaryFiltered(path, 40, chan_map=channel_map, hp_filter=ops["fwav"], device=device, **options)
        return ops["Wrot"].numpy(), (ops["Wrot"] @ reader.padded_batch_to_torch(0)).numpy().T[500:-500]

    return run


@pytest.fixture
def compute_matrix(run_preprocessing):
    return lambda **overrides: run_preprocessing(**overrides)[0]


@pytest.fixture(scope="module")
def noise(synthetic):
    """Correlated noise without spikes, with a fast common mode on each half of the probe."""
    generator = np.random.default_rng(4)
    factor = np.linalg.cholesky(300 * np.exp(-synthetic.distances / 60) + 150 * np.eye(40))
    common_modes = generator.normal(scale=70, size=(70_000, 2))
    return (generator.normal(size=(70_000, 40)) @ factor.T + common_modes[:, np.arange(40) // 20]).astype(np.int16)


@pytest.mark.parametrize("overrides", [{}, {"batch_size": 9_000, "nskip": 2, "whitening_range": 12, "scale": 0.5}])
def test_default_matrix_matches_kilosort_under_its_settings(compute_matrix, monkeypatch, overrides):
    reference = compute_matrix(**overrides)
    monkeypatch.setattr(preprocessing, "whitening_local", lambda *_, **__: pytest.fail("Kilosort solved it"))
    with dspk.kilosort.whitening():
        assert compute_relative_error(compute_matrix(**overrides), reference) < 1e-4


def test_fitted_whitener_replaces_the_matrix_inside_the_context(compute_matrix, synthetic):
    original, reference = preprocessing.get_whitening_matrix, compute_matrix()
    whitener = dspk.Whitener(RATE, synthetic.positions, preset="kilosort4").fit(synthetic.samples)
    with dspk.kilosort.whitening(whitener):
        assert_array_equal(compute_matrix(), whitener.components_)
    assert compute_relative_error(whitener.components_, reference) < 1e-3
    with (
        pytest.raises(ValueError, match="sorts 40"),
        dspk.kilosort.whitening(dspk.Whitener().fit(synthetic.samples[:, :3])),
    ):
        compute_matrix()
    assert preprocessing.get_whitening_matrix is original


@pytest.mark.parametrize(
    ("params", "settings"),
    [
        ({"shanks": np.arange(40) // 20, "reference": "median"}, {}),
        ({"delays": np.arange(40) % 12 / 13}, {}),
        ({"gains": 1 + np.arange(40) % 3}, {}),
        ({"highpass": 6000}, {"tmin": 0.2}),
        ({"preset": "kilosort4"}, {"highpass_cutoff": 6000}),
        ({"reference": None}, {"scale": 3.0, "invert_sign": True}),
        ({"neighbors": "all"}, {"do_CAR": False}),
        ({"radius": 90}, {"channel_map": range(39, 3, -2)}),
    ],
)
def test_kilosort_output_is_white_with_any_whitener(run_preprocessing, synthetic, noise, params, settings):
    with dspk.kilosort.whitening(dspk.Whitener(RATE, synthetic.positions, **params).fit(noise)):
        assert_allclose(run_preprocessing(noise, **settings)[1].std(axis=0), 1, atol=0.1)


def test_matching_whitener_keeps_its_matrix_in_any_order_and_scale(compute_matrix, synthetic):
    order = np.random.default_rng(1).permutation(40)
    on_file = dspk.Whitener(RATE, synthetic.positions, preset="kilosort4").fit(synthetic.samples)
    on_copy = dspk.Whitener(RATE, synthetic.positions[order], preset="kilosort4").fit(synthetic.samples[:, order])
    for whitener, expected in [(on_file, on_file.components_[np.ix_(order, order)]), (on_copy, on_copy.components_)]:
        with dspk.kilosort.whitening(whitener):
            assert_array_equal(compute_matrix(channel_map=order, scale=0.25, invert_sign=True), 4 * expected)


def test_whitener_of_an_opened_recording_keeps_its_matrix(compute_matrix, synthetic, tmp_path):
    # The fit's file has a sync channel, and Kilosort's copy does not.
    recording = dspk.open_recording(write_spikeglx(tmp_path / "x.ap.bin", synthetic.samples))
    whitener = dspk.Whitener(preset="kilosort4").fit(recording)
    with dspk.kilosort.whitening(whitener):
        assert_array_equal(compute_matrix(), whitener.components_)


@pytest.mark.parametrize("preset", [None, "kilosort4"])
def test_refit_keeps_the_neighborhoods_and_excluded_channels(run_preprocessing, synthetic, noise, preset):
    is_neighbor, order = synthetic.distances < 70, np.roll(np.arange(40), 7)
    whitener = dspk.Whitener(RATE, synthetic.positions, preset=preset, neighbors=is_neighbor, exclude=[5]).fit(noise)
    with dspk.kilosort.whitening(whitener):
        matrix, whitened = run_preprocessing(noise, channel_map=order, do_CAR=False)
    is_neighbor[5] = is_neighbor[:, 5] = False
    assert_array_equal(matrix != 0, is_neighbor[np.ix_(order, order)])
    assert_allclose(whitened.std(axis=0), order != 5, atol=0.1)


def test_refit_omits_the_samples_that_the_whitener_omitted(run_preprocessing, synthetic, noise):
    blanked = noise.copy()
    blanked[20_000:45_000] = 0
    with dspk.kilosort.whitening(dspk.Whitener(RATE, synthetic.positions).fit(blanked)):
        assert_allclose(run_preprocessing(blanked, do_CAR=False)[1][:19_000].std(axis=0), 1, atol=0.05)


def test_spike_free_covariance_ignores_a_large_fast_unit(compute_matrix, synthetic, noise):
    samples, lags = noise.copy(), np.arange(-15, 16)
    waveform = np.outer((lags**2 / 8 - 1) * np.exp(-(lags**2) / 16), 900 * np.exp(-synthetic.distances[9] / 25))
    samples[np.arange(150, 69_800, 280)[:, None] + lags] += waveform.astype(np.int16)
    expected = compute_matrix(samples=noise)[9]
    assert compute_relative_error(compute_matrix(samples=samples)[9], expected) > 0.2
    with dspk.kilosort.whitening(covariance="spike-free"):
        assert compute_relative_error(compute_matrix(samples=samples)[9], expected) < 0.05
    with dspk.kilosort.whitening(dspk.Whitener(RATE, synthetic.positions, reference=None).fit(samples)):
        assert compute_relative_error(compute_matrix(samples=samples)[9], expected) < 0.05


@pytest.mark.parametrize("arguments", [{"covariance": "auto"}, {"whitener": dspk.Whitener(), "covariance": "total"}])
def test_invalid_covariance_argument_is_rejected(arguments):
    with pytest.raises(ValueError, match="covariance"), dspk.kilosort.whitening(**arguments):
        pass
