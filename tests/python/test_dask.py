"""Fits on a local cluster of processes."""

import os
import pickle
import signal

import dask.array
import dspk
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_relative_error
from recording_fixtures import write_spikeglx
from synthetic import RATE


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def memory_map(synthetic, tmp_path):
    np.save(tmp_path / "x.npy", np.pad(synthetic.samples, ((5, 0), (1, 0))))
    return np.load(tmp_path / "x.npy", "r")[5:, 1:]


def test_fit_is_bitwise_equal_after_a_worker_is_killed(client, synthetic, tmp_path):
    samples, marker = synthetic.samples, tmp_path / "killed"

    class WorkerKillingRecording:
        """Kills the first worker that reads a late part of the covariance."""

        shape, dtype = samples.shape, samples.dtype

        def __getitem__(self, rows):
            if rows.start > 40_000 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return samples[rows]

    whitener = dspk.Whitener(RATE, synthetic.positions)
    recovered = dspk.dask.fit(whitener, WorkerKillingRecording(), parts=6).compute()
    assert marker.exists() and not hasattr(whitener, "components_")
    assert_array_equal(recovered.components_, dspk.dask.fit(whitener, samples, parts=6).compute().components_)
    assert compute_relative_error(recovered.components_, whitener.fit(samples).components_) < 1e-5
    assert recovered.n_samples_seen_ == whitener.n_samples_seen_


def test_fit_of_several_recordings_equals_partial_fits(client, synthetic, memory_map):
    parts = [memory_map[:30_000], dask.array.from_array(synthetic.samples[30_000:], chunks=(9_000, 40))]
    distributed = dspk.dask.fit(dspk.Whitener(RATE), parts, parts=3).compute()
    separate = client.gather(client.map(dspk.Whitener(RATE).fit, np.split(synthetic.samples, [30_000])))
    sequential = dspk.Whitener(RATE).partial_fit(synthetic.samples[:30_000]).partial_fit(synthetic.samples[30_000:])
    for whitener in (distributed, separate[0].merge(separate[1])):
        assert compute_relative_error(whitener.components_, sequential.components_) < 1e-5


def test_transform_reads_the_file_on_the_workers(client, synthetic, memory_map):
    whitener = dspk.Whitener(RATE, synthetic.positions, neighbors=4).fit(memory_map)
    lazy = dspk.dask.transform(whitener, memory_map, chunk_samples=16_000)
    assert len(pickle.dumps(lazy)) < memory_map.nbytes / 10
    assert_allclose(lazy.compute(), whitener.transform(synthetic.samples), atol=1e-4)


def test_opened_recording_is_reopened_on_the_workers(client, synthetic, tmp_path):
    recording = dspk.open_recording(write_spikeglx(tmp_path / "x.ap.bin", synthetic.samples))
    actual = dspk.dask.fit(dspk.Whitener(neighbors=4), recording, parts=3).compute()
    assert compute_relative_error(actual.components_, dspk.Whitener(neighbors=4).fit(recording).components_) < 1e-5
    lazy = dspk.dask.transform(actual, recording, chunk_samples=30_000)
    assert len(pickle.dumps(lazy)) < synthetic.samples.nbytes / 10
    assert_allclose(lazy.compute(), actual.transform(recording), atol=1e-4)
    assert_array_equal(dask.array.from_array(recording, (30_000, 40)).max(axis=0), synthetic.samples.max(axis=0))


def test_saturation_warning_is_forwarded_to_the_client(client, memory_map):
    whitener = dspk.Whitener().fit(memory_map)
    with pytest.warns(RuntimeWarning, match="saturated the int16 output"):
        assert dspk.dask.transform(whitener, memory_map, int16_scale=20_000).max().compute() == 32767
