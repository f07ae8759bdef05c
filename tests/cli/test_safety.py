"""After any failure, the input is unchanged and no partial output appears as a complete result."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

FLAT_OPTIONS = ("--channels", 4, "--sample-rate", 30000)
NOBODY_ID = 65534
FIT_FILES = {
    "whitening_mat.npy",
    "whitening_mat_inv.npy",
    "channel_map.npy",
    "whitener.json",
    "report.html",
    "report.json",
}
ALL_FILES = FIT_FILES | {"whitened.bin"}


def generate_noise(sample_count, seed=0):
    return np.random.default_rng(seed).normal(0, 50, (sample_count, 4)).astype(np.int16)


def read_directory(directory):
    """Maps each entry under `directory`, hidden ones included, to its bytes, or to False if it is not a file."""
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "a.bin"
    generate_noise(3000).tofile(path)
    return path


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "long.bin"
    np.tile(generate_noise(100_000, seed=1), (40, 1)).tofile(path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def fitted_directory(dspk, recording, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("fitted")
    dspk("whiten", recording, *FLAT_OPTIONS, "-o", output_directory)
    assert set(read_directory(output_directory)) == ALL_FILES
    return output_directory


@pytest.fixture
def result_directory(fitted_directory, tmp_path):
    """A directory with complete results."""
    return shutil.copytree(fitted_directory, tmp_path / "out")


@contextlib.contextmanager
def pause_during_write(dspk, output_directory, *arguments, ignored_signal=None):
    """Yields a dspk process that is stopped by SIGSTOP while it writes whitened.bin."""
    command = [dspk.path, *map(str, arguments), "-o", output_directory]

    def set_dispositions():
        # A background job inherits an ignored SIGINT, which dspk would leave ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if ignored_signal is not None:
            signal.signal(ignored_signal, signal.SIG_IGN)

    options = {"env": dspk.env, "preexec_fn": set_dispositions}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            while not any(output_directory.glob(".*.partial/whitened.bin")):
                assert process.poll() is None, "dspk ended before it could be interrupted"
                time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--channels and --sample-rate"),
        (["--channels", 7, "--sample-rate", 30000], "not a whole number of rows"),
        (["--channels", 0, "--sample-rate", 30000], "channels, not 0"),
        (["--channels", 4, "--sample-rate", 0], "sample rate"),
        (["--channels", 4, "--sample-rate", "nan"], "sample rate"),
        (["--channels", 4, "--sample-rate", 2500], "high-pass"),
        ([*FLAT_OPTIONS, "--highpass", 20000], "20000"),
        ([*FLAT_OPTIONS, "--exclude", 4], "channel 4"),
        ([*FLAT_OPTIONS, "--exclude", "3-1"], "backwards"),
        ([*FLAT_OPTIONS, "--probe", "absent.csv"], "absent.csv"),
        ([*FLAT_OPTIONS, "--correct-delays"], "Neuropixels"),
        ([*FLAT_OPTIONS, "--int16-scale", 0], "--int16-scale"),
        ([*FLAT_OPTIONS, "--runtime", "abacus"], "abacus"),
    ],
)
def test_invalid_option_is_named(dspk, recording, tmp_path, options, cause):
    assert cause in dspk.assert_command_fails("whiten", recording, *options, "-o", tmp_path)
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.bin", None, "No such file"),
        ("empty.bin", b"", "no samples"),
        ("text.npy", b"1,2,3,4\n5,6,7,8\n", "not a .npy file"),
        ("empty.meta", b"", "not a complete SpikeGLX header"),
        ("structure.oebin", b'{"continuous": [', "not a complete Open Ephys header"),
    ],
)
def test_invalid_recording_is_named(dspk, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = dspk.assert_command_fails("whiten", tmp_path / name, *FLAT_OPTIONS, "-o", tmp_path / "out")
    assert name in message
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_directory_without_recording_is_rejected(dspk, tmp_path):
    assert "no SpikeGLX or Open Ephys" in dspk.assert_command_fails("whiten", tmp_path, "-o", tmp_path / "out")


def test_results_are_replaced_only_with_force(dspk, recording, result_directory):
    (result_directory / "notes.txt").write_text("existing")
    before = read_directory(result_directory)
    assert "--force" in dspk.assert_command_fails("whiten", recording, *FLAT_OPTIONS, "-o", result_directory)
    assert "--force" in dspk.assert_command_fails(
        "apply", recording, *FLAT_OPTIONS, "-w", result_directory, "-o", result_directory
    )
    assert read_directory(result_directory) == before

    # The old samples would not belong to the new matrix.
    dspk("whiten", recording, *FLAT_OPTIONS, "-o", result_directory, "--force", "--fit-only", "--exclude", 0)
    after = read_directory(result_directory)
    assert set(after) == FIT_FILES | {"notes.txt"}
    assert after["whitening_mat.npy"] != before["whitening_mat.npy"]
    assert after["notes.txt"] == b"existing"


def test_non_finite_sample_preserves_existing_results(dspk, tmp_path, result_directory):
    samples, before = generate_noise(3000).astype(np.float32), read_directory(result_directory)
    samples[2500, 2] = np.nan
    np.save(tmp_path / "a.npy", samples)
    message = dspk.assert_command_fails("whiten", tmp_path / "a.npy", *FLAT_OPTIONS, "-o", result_directory, "--force")
    assert "channel 2" in message
    assert "2500" in message
    assert read_directory(result_directory) == before


def test_output_in_input_directory_does_not_modify_input(dspk, recording, tmp_path):
    path = tmp_path / "a.bin"
    shutil.copy(recording, path)
    modified = path.stat().st_mtime_ns
    dspk("whiten", path, *FLAT_OPTIONS, "-o", tmp_path, "--force")
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (generate_noise(3000).tobytes(), modified)
    assert set(read_directory(tmp_path)) == ALL_FILES | {"a.bin"}


@pytest.mark.parametrize("name", ["whitened.bin", "link.bin"])
def test_force_never_replaces_the_input(dspk, recording, fitted_directory, tmp_path, name):
    shutil.copy(recording, tmp_path / "whitened.bin")
    (tmp_path / "link.bin").symlink_to("whitened.bin")
    before = read_directory(tmp_path)
    for command in (["whiten"], ["apply", "-w", fitted_directory]):
        assert "it is an input" in dspk.assert_command_fails(
            *command, tmp_path / name, *FLAT_OPTIONS, "-o", tmp_path, "--force"
        )
    assert read_directory(tmp_path) == before


def test_unsupported_whitener_version_is_rejected(dspk, recording, fitted_directory, tmp_path):
    whitener = json.loads((fitted_directory / "whitener.json").read_text())
    (tmp_path / "next.json").write_text(json.dumps(whitener | {"version": 3}))
    assert "version 3" in dspk.assert_command_fails(
        "apply", recording, *FLAT_OPTIONS, "-w", tmp_path / "next.json", "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_output_directory_below_a_file_is_rejected(dspk, recording, tmp_path):
    (tmp_path / "file").write_text("existing")
    assert "cannot write in this directory" in dspk.assert_command_fails(
        "whiten", recording, *FLAT_OPTIONS, "-o", tmp_path / "file/out"
    )
    assert read_directory(tmp_path) == {"file": b"existing"}


@pytest.fixture
def assert_unprivileged_command_fails(dspk, recording, tmp_path):
    """Runs dspk as an unprivileged user, in a directory that contains a.bin."""
    shutil.copy(recording, tmp_path)
    tmp_path.chmod(0o755)
    user = {"user": NOBODY_ID, "group": NOBODY_ID, "extra_groups": []} if os.geteuid() == 0 else {}
    # That user may lack search permission on the parents of the program or of `tmp_path`.
    with open(dspk.path, "rb") as program:
        options = {"executable": f"/dev/fd/{program.fileno()}", "pass_fds": [program.fileno()]} if user else {}
        yield lambda *arguments: dspk.assert_command_fails(*arguments, cwd=tmp_path, **user, **options)


def test_unreadable_recording_reports_permission_error(assert_unprivileged_command_fails, tmp_path):
    (tmp_path / "a.bin").chmod(0)
    assert "a.bin: Permission denied" in assert_unprivileged_command_fails(
        "whiten", "a.bin", *FLAT_OPTIONS, "-o", "out"
    )
    assert not (tmp_path / "out").exists()


def test_unwritable_directory_reports_permission_error(assert_unprivileged_command_fails, result_directory):
    before = read_directory(result_directory)
    result_directory.chmod(0o555)
    message = assert_unprivileged_command_fails("whiten", "a.bin", *FLAT_OPTIONS, "-o", "out", "--force")
    result_directory.chmod(0o755)
    assert "out: cannot write in this directory: Permission denied" in message
    assert read_directory(result_directory) == before


def test_write_failure_preserves_existing_results(dspk, long_recording, result_directory):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    before = read_directory(result_directory)
    arguments = ["apply", long_recording, *FLAT_OPTIONS, "-w", result_directory, "-o", result_directory, "--force"]
    assert "cannot write whitened.bin" in dspk.assert_command_fails(*arguments, preexec_fn=limit_file_size)
    assert read_directory(result_directory) == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_interruption_preserves_existing_results(dspk, long_recording, result_directory, signal_number):
    before = read_directory(result_directory)
    with pause_during_write(
        dspk, result_directory, "apply", long_recording, *FLAT_OPTIONS, "-w", result_directory, "--force"
    ) as process:
        process.send_signal(signal_number)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 130
    assert read_directory(result_directory) == before


def test_sigkill_leaves_only_staging_directory_and_next_run_removes_it(dspk, recording, long_recording, tmp_path):
    with pause_during_write(
        dspk, tmp_path, "whiten", long_recording, *FLAT_OPTIONS, "--fit-samples", "0:3000"
    ) as process:
        assert "another dspk" in dspk.assert_command_fails("whiten", recording, *FLAT_OPTIONS, "-o", tmp_path)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert [path.name for path in tmp_path.iterdir()] == [".report.json.partial"]
    dspk("whiten", recording, *FLAT_OPTIONS, "-o", tmp_path, "--fit-only")
    assert set(read_directory(tmp_path)) == FIT_FILES
