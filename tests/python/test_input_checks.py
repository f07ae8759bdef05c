"""Input that is valid as an array, but would give a wrong result or destroy data if it were taken literally."""

import mmap
import os
import pickle
import warnings
from multiprocessing.shared_memory import SharedMemory

import dspk
import numpy as np
import pytest
import sklearn.base
import torch
from numpy.testing import assert_allclose, assert_array_equal
from synthetic import RATE, generate_spd


@pytest.fixture(scope="module")
def samples(synthetic):
    return synthetic.samples[:6_000]


@pytest.fixture(scope="module")
def whitener(synthetic, samples):
    return dspk.Whitener(RATE, synthetic.positions, neighbors=6).fit(samples)


def find_zero_columns(output):
    return np.flatnonzero(~output.any(axis=0)).tolist()


@pytest.mark.parametrize("convert", [list, np.uint8, np.float64, np.bool_, torch.tensor, iter])
def test_binary_mask_selects_its_nonzero_channels(synthetic, samples, convert):
    mask = [int(channel in (2, 11, 30)) for channel in range(40)]
    assert find_zero_columns(dspk.Whitener(exclude=convert(mask)).fit_transform(samples)) == [2, 11, 30]
    actual = dspk.Whitener(channels=convert(mask)).fit(samples)
    assert_array_equal(actual.components_, dspk.Whitener().fit(samples[:, [2, 11, 30]]).components_)
    pipeline = dspk.Pipeline().local_reference(synthetic.positions, exclude=convert(mask))
    assert find_zero_columns(pipeline.apply(samples)) == [2, 11, 30]
    peaks = dspk.detect_peaks(samples - samples.mean(axis=0), RATE, threshold=1, exclude=convert(mask))
    assert set(range(40)) - set(peaks.channels) == {2, 11, 30}


def test_indices_0_and_1_are_not_a_mask(samples):
    assert find_zero_columns(dspk.Whitener(exclude=[1, 0]).fit_transform(samples)) == [0, 1]
    assert dspk.Whitener(channels=[1, 0]).fit(samples[:, :2]).components_.shape == (2, 2)


def test_mask_of_another_length_is_rejected(samples):
    with pytest.raises(ValueError, match="mask in exclude must have one entry for each of the 40"):
        dspk.Whitener(exclude=np.arange(41) % 2).fit(samples)


@pytest.mark.parametrize("dtype", [bool, int])
def test_adjacency_matrix_equals_neighbor_lists(synthetic, samples, dtype):
    adjacency = (synthetic.distances < 45).astype(dtype)
    lists, covariance = [np.flatnonzero(row) for row in adjacency], generate_spd(40)
    for compute_result in (
        lambda neighbors: dspk.Whitener(neighbors=neighbors).fit(samples).components_,
        lambda neighbors: dspk.Pipeline().local_reference(neighbors=neighbors).apply(samples),
        lambda neighbors: dspk.local_whitening_matrix(covariance, neighbors),
    ):
        assert_array_equal(compute_result(adjacency), compute_result(lists))


def test_iterator_parameters_apply_to_every_fit(samples):
    lists = [[(channel + 1) % 30] for channel in range(30)]
    params = {"channels": range(5, 35), "exclude": [4, 8], "neighbors": lists, "fit_samples": [(0, 900), (2000, 5000)]}
    expected = dspk.Whitener(**params).fit(samples).components_

    def create_iterators():
        return {name: iter(value) for name, value in params.items()} | {"neighbors": [iter(row) for row in lists]}

    for whitener in (dspk.Whitener(**create_iterators()), dspk.Whitener().set_params(**create_iterators())):
        for each in (whitener, whitener, sklearn.base.clone(whitener), pickle.loads(pickle.dumps(whitener))):
            assert_array_equal(each.fit(samples).components_, expected)


def test_transposed_recording_is_rejected(synthetic, samples):
    for call in (
        dspk.Whitener(RATE).fit,
        dspk.Whitener(RATE, synthetic.positions).partial_fit,
        dspk.Pipeline(RATE).highpass(300).apply,
        lambda x: dspk.detect_peaks(x, RATE),
    ):
        for transposed in (samples.T, synthetic.samples.T):
            with pytest.raises(ValueError, match="transposed"):
                call(transposed)


def test_short_wide_block_is_accepted(synthetic, samples):
    block = samples[:30]
    for params in ({}, {"sample_rate": RATE, "skip_input_checks": True}, {"sample_rate": RATE, "shanks": [0] * 40}):
        assert dspk.Whitener(**params).fit(block).n_features_in_ == 40
    assert dspk.Pipeline(RATE).highpass(300).apply(block).shape == (30, 40)
    assert dspk.Pipeline(RATE, skip_input_checks=True).apply(samples.T).shape == (40, 6_000)


@pytest.mark.parametrize(("factor", "unit"), [(1e-3, "mm"), (1e-6, "m")])
def test_positions_in_another_unit_are_rejected(synthetic, samples, whitener, factor, unit):
    positions = synthetic.positions * factor
    for call in (
        lambda: dspk.Whitener(RATE, positions).fit(samples),
        lambda: dspk.Pipeline().local_reference(positions),
        lambda: dspk.detect_peaks(samples, RATE, positions),
        lambda: dspk.waveforms(samples, ([100], [0]), RATE, positions),
    ):
        with pytest.raises(ValueError, match=rf"must be in µm.* {unit}\b"):
            call()
    unchecked = dspk.Whitener(RATE, positions, neighbors=6, skip_input_checks=True).fit(samples)
    assert_array_equal(unchecked.components_ != 0, whitener.components_ != 0)


@pytest.mark.parametrize("gains", [0, [np.nan] * 40, [1.0] * 39])
def test_invalid_gains_are_rejected(samples, gains):
    with pytest.raises(ValueError, match="gains must"):
        dspk.Whitener(gains=gains).fit(samples)


class LazyRecording:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, rows):
        return self._array[rows]


def map_without_filename(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.int16).reshape(-1, 40)


INPUT_OPENERS = {
    "memmap view": lambda path: np.asarray(np.memmap(path, np.int16, "r")).reshape(-1, 40)[::-1],
    "copy on write": lambda path: np.memmap(path, np.int16, "c").reshape(-1, 40),
    "mmap": map_without_filename,
    "torch": lambda path: torch.from_numpy(map_without_filename(path)),
    "lazy": lambda path: LazyRecording(map_without_filename(path)),
}


@pytest.mark.parametrize("opener", INPUT_OPENERS)
def test_out_that_maps_the_input_file_is_rejected(samples, whitener, tmp_path, opener):
    samples.tofile(tmp_path / "input.bin")
    os.link(tmp_path / "input.bin", tmp_path / "link.bin")
    out = np.memmap(tmp_path / "link.bin", np.int16, "r+", offset=80 * 2_000, shape=(500, 40))
    with pytest.raises(ValueError, match="out must not overlap"):
        whitener.transform(INPUT_OPENERS[opener](tmp_path / "input.bin"), stop=500, int16_scale=100, out=out)
    assert_array_equal(out, samples[2_000:2_500])


def test_out_that_shares_memory_with_the_input_is_rejected(samples, whitener):
    array = samples.copy()
    with pytest.raises(ValueError, match="out must not overlap"):
        whitener.transform(LazyRecording(array), int16_scale=100, out=array)
    created = SharedMemory(create=True, size=samples.nbytes)
    attached = SharedMemory(created.name)
    created.unlink()
    x, out = (np.ndarray(samples.shape, np.int16, memory.buf) for memory in (created, attached))
    with pytest.raises(ValueError, match="out must not overlap"):
        dspk.Pipeline().apply(x, int16_scale=1, out=out)


def test_out_may_map_other_bytes_of_the_input_file(samples, whitener, tmp_path):
    np.vstack([samples, samples]).tofile(tmp_path / "both.bin")
    x = np.memmap(tmp_path / "both.bin", np.int16, "r").reshape(-1, 40)[: len(samples)]
    out = np.memmap(tmp_path / "both.bin", np.int16, "r+", offset=samples.nbytes, shape=samples.shape)
    assert_array_equal(whitener.transform(x, int16_scale=100, out=out), whitener.transform(samples, int16_scale=100))


# The longer recording is read in several blocks.
@pytest.mark.parametrize("repeat_count", [1, 20])
def test_saturation_warning_gives_the_count(device, samples, repeat_count):
    x = np.tile(samples, (repeat_count, 1))
    scaled = 300 * x.astype(int)
    expected = scaled.clip(-32768, 32767)
    with pytest.warns(RuntimeWarning, match=f"^{(scaled != expected).sum()} values saturated") as captured:
        assert_array_equal(dspk.Pipeline().apply(x, int16_scale=300, device=device), expected)
    assert [warning.filename for warning in captured] == [__file__]


def test_whitener_warns_only_if_values_saturate(samples, whitener):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_allclose(whitener.transform(samples, int16_scale=100), 100 * whitener.transform(samples), atol=0.51)
    with pytest.warns(RuntimeWarning, match="lower int16_scale"):
        whitener.transform(samples, int16_scale=20_000)


@pytest.mark.cuda
@pytest.mark.parametrize("start", [0, 100])
def test_saturation_is_counted_for_cuda_tensors(samples, start):
    scaled = 300 * samples[start:].astype(int)
    expected = scaled.clip(-32768, 32767)
    with pytest.warns(RuntimeWarning, match=f"^{(scaled != expected).sum()} values saturated"):
        actual = dspk.Pipeline().apply(torch.tensor(samples, device="cuda"), start=start, int16_scale=300)
    assert_array_equal(actual.cpu(), expected)
