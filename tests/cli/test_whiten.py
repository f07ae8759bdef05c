"""`dspk whiten` on a real Neuropixels recording, against the same recipe in NumPy and SciPy."""

import json
import subprocess

import numpy as np
import pytest
from oracles import compute_covariance, compute_local_zca, compute_relative_error, compute_zca
from scipy import signal


@pytest.mark.parametrize("mode", ["local", "global"])
def test_neuropixels_matches_scipy(dspk_on_each_runtime, data_directory, tmp_path, mode):
    recording = next((data_directory / "neuropixels").rglob("continuous.dat"))
    positions_path = data_directory / "neuropixels/channel_positions.npy"
    flags = ["--channels", 385, "--sample-rate", 30000, "--positions", positions_path, "--mode", mode]
    process = dspk_on_each_runtime("whiten", recording, "-o", tmp_path, *flags)
    assert "first 384 channels" in process.stderr

    raw = np.fromfile(recording, np.int16).reshape(-1, 385)[:, :384].astype(np.float64)
    filtered = signal.sosfiltfilt(signal.butter(3, 300, "high", fs=30000, output="sos"), raw, axis=0)
    filtered -= np.median(filtered, axis=1, keepdims=True)
    covariance = compute_covariance(filtered)
    positions = np.load(positions_path)
    nearest = ((positions[:, None] - positions) ** 2).sum(axis=2).argsort(kind="stable")[:, :32]
    expected = compute_local_zca(covariance, nearest) if mode == "local" else compute_zca(covariance)

    matrix = np.load(tmp_path / "whitening_mat.npy")
    output = np.fromfile(tmp_path / "whitened.bin", np.float32).reshape(-1, 384)
    errors = compute_relative_error(matrix, expected), compute_relative_error(output, filtered @ expected.T)
    print(f"{mode}: W {errors[0]:.1e}, output {errors[1]:.1e}")
    assert max(errors) < 1e-3
    assert np.abs(np.load(tmp_path / "whitening_mat_inv.npy") @ matrix - np.eye(384)).max() < 1e-3
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["mode"], report["rank"]) == (1, mode, 384)
    assert report["runtime"] == dspk_on_each_runtime.env["DSPK_RUNTIME"]


def test_demo_removes_correlation(dspk):
    lines = [line for line in dspk("demo").stdout.splitlines() if "orrelation" in line]
    before, after = (float(word.strip(",")) for line in lines for word in line.split() if word[0].isdigit())
    assert before > 0.2
    assert after < before / 10


def test_devices_lists_the_runtime(dspk_on_each_runtime):
    assert dspk_on_each_runtime.env["DSPK_RUNTIME"] in dspk_on_each_runtime("devices").stdout


def test_explicit_runtime_without_driver_is_an_error(dspk, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2, dtype=np.float32))
    command = [dspk.path, "eigh", tmp_path / "a.npy", "-o", tmp_path / "out.npz", "--runtime"]
    env = {**dspk.env, "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run([*command, "cuda"], env=env, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "cuda" in process.stderr
    assert "panicked" not in process.stderr
    subprocess.run([*command, "auto"], env=env, check=True)
    assert np.load(tmp_path / "out.npz")["values"].tolist() == [1, 1]


def test_processes_share_one_kernel_cache(dspk_on_each_runtime, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[2, 1], [1, 2]], np.float32))
    env = {**dspk_on_each_runtime.env, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    outputs = [tmp_path / f"{index}.npz" for index in range(4)]
    command = [dspk_on_each_runtime.path, "eigh", tmp_path / "a.npy", "-o"]
    children = [subprocess.Popen([*command, output], env=env) for output in outputs]
    assert [child.wait() for child in children] == [0] * 4
    for output in outputs:
        np.testing.assert_allclose(np.load(output)["values"], [3, 1], rtol=1e-6)
