"""Input above a limit is rejected in bounded memory, and the error names the limit. The large files are sparse."""

import resource
import subprocess

import numpy as np
import pytest

MEMORY_LIMIT_BYTES = 1 << 30
RATE_OPTIONS = ["--sample-rate", 30_000]


def create_sparse_file(path, *shape, dtype="float32"):
    np.lib.format.open_memmap(path, "w+", dtype, shape)
    return path


@pytest.fixture
def assert_fails_in_bounded_memory(dspk, tmp_path):
    def run_command(*arguments):
        process = subprocess.run(
            [dspk.path, *map(str, arguments), "-o", tmp_path / "out"],
            env=dspk.env | {"RAYON_NUM_THREADS": "2"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES)),
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 1 and "panicked" not in process.stderr, process.stderr
        return process.stderr.replace(str(tmp_path), "").replace(",", "")

    return run_command


@pytest.mark.parametrize(
    ("command", "shape", "cause"),
    [
        ("eigh", (30_000, 30_000), "8192"),
        ("zca", (30_000, 30_000), "8192"),
        ("schur", (30_000, 30_000), "4096"),
        ("eigh", (10**8, 4, 4), "memory"),
        ("schur", (10**8, 4, 4), "memory"),
    ],
)
def test_oversized_dense_matrix_is_rejected(assert_fails_in_bounded_memory, tmp_path, command, shape, cause):
    assert cause in assert_fails_in_bounded_memory(command, create_sparse_file(tmp_path / "a.npy", *shape))


@pytest.mark.parametrize(
    ("command", "sizes", "cause"),
    [
        ("ic0", "100000001 100000001 1", "100000000"),
        ("solve", "100000000 100000000 1", "diagonal"),
        ("solve", "5 5 3000000000", "3000000000"),
        ("schur", "100000 100000 1", "4096"),
    ],
)
def test_oversized_sparse_matrix_is_rejected(assert_fails_in_bounded_memory, tmp_path, command, sizes, cause):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real symmetric\n{sizes}\n1 1 1\n")
    assert cause in assert_fails_in_bounded_memory(command, tmp_path / "a.mtx")


@pytest.mark.parametrize(
    ("command", "shape", "options", "cause"),
    [
        ("whiten", (100_000, 8193), [], "8192"),
        ("detect", (100_000, 8193), [], "8192"),
        ("whiten", (10, 10**8), ["--channels", 10**8], "65536"),
    ],
)
def test_oversized_recording_is_rejected(assert_fails_in_bounded_memory, tmp_path, command, shape, options, cause):
    assert cause in assert_fails_in_bounded_memory(
        command, create_sparse_file(tmp_path / "a.npy", *shape, dtype="int16"), *RATE_OPTIONS, *options
    )


def test_oversized_probe_file_is_rejected(assert_fails_in_bounded_memory, tmp_path):
    with (tmp_path / "probe.json").open("wb") as probe:
        probe.truncate(4 * MEMORY_LIMIT_BYTES)
    recording = create_sparse_file(tmp_path / "a.npy", 1000, 4)
    assert "64 MiB" in assert_fails_in_bounded_memory(
        "whiten", recording, *RATE_OPTIONS, "--probe", tmp_path / "probe.json"
    )
