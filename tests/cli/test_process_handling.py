"""Signals, closed streams, kills during the renames, and outputs that are not regular files."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from test_safety import FLAT_OPTIONS, generate_noise, pause_during_write, read_directory

requires_strace = pytest.mark.skipif(not shutil.which("strace"), reason="fault injection requires strace")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Two recordings of different lengths. The second has a dead channel, which causes a warning."""
    directory = tmp_path_factory.mktemp("recordings")
    generate_noise(3000).tofile(directory / "old.bin")
    (generate_noise(4000, seed=1) * np.int16([1, 1, 0, 1])).tofile(directory / "new.bin")
    return directory / "old.bin", directory / "new.bin"


@pytest.fixture(scope="module")
def result_sets(dspk, recordings, tmp_path_factory):
    """The output directories of `whiten` for the first recording, and of `whiten --fit-only` for the second."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    dspk("whiten", recordings[0], *FLAT_OPTIONS, "-o", old)
    dspk("whiten", recordings[1], *FLAT_OPTIONS, "-o", new, "--fit-only")
    return old, new


@pytest.fixture
def output_directory(result_sets, tmp_path):
    return shutil.copytree(result_sets[0], tmp_path / "out")


@pytest.mark.parametrize("ignored", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_ignored_signal_stays_ignored(dspk, result_sets, tmp_path, ignored):
    np.tile(generate_noise(100_000), (40, 1)).tofile(path := tmp_path / "long.bin")
    arguments = ["apply", path, *FLAT_OPTIONS, "-w", result_sets[0]]
    with pause_during_write(dspk, tmp_path, *arguments, ignored_signal=ignored) as process:
        process.send_signal(ignored)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert (tmp_path / "whitened.bin").stat().st_size == 2 * path.stat().st_size


@pytest.mark.parametrize(("options", "exit_status"), [([], 0), (["--exclude", "9"], 1)])
def test_streams_without_a_reader_do_not_change_the_exit_status(dspk, recordings, tmp_path, options, exit_status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [dspk.path, "whiten", recordings[1], *map(str, FLAT_OPTIONS), *options, "-o", tmp_path]
    process = subprocess.run(command, env=dspk.env, stdout=writer, stderr=writer, check=False)
    os.close(writer)
    assert (process.returncode, (tmp_path / "report.json").exists()) == (exit_status, exit_status == 0)


def test_warnings_are_not_written_to_result_files_if_python_has_no_standard_streams(dspk, recordings, tmp_path):
    arguments = ["whiten", recordings[1], *map(str, FLAT_OPTIONS), "-o"]
    dspk(*arguments, tmp_path / "expected")
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "dspk", *arguments, tmp_path / "actual"]
    subprocess.run(command, env=dspk.env, check=True)
    assert read_directory(tmp_path / "actual") == read_directory(tmp_path / "expected")


def kill_at_rename(dspk, recording, output_directory, rename_number):
    calls = "rename,renameat,renameat2"
    strace = ["strace", "-o", os.devnull, "-e", f"inject={calls}:signal=KILL:when={rename_number}"]
    command = [*strace, dspk.path, "whiten", recording, *FLAT_OPTIONS, "--fit-only", "--force", "-o", output_directory]
    assert subprocess.run(list(map(str, command)), env=dspk.env, check=False).returncode == -signal.SIGKILL


@requires_strace
@pytest.mark.parametrize("rename_number", [1, 4, 7, 9, 13])
def test_next_run_completes_killed_renames(dspk, recordings, result_sets, output_directory, rename_number):
    kill_at_rename(dspk, recordings[1], output_directory, rename_number)
    assert "exists already" in dspk.assert_command_fails("whiten", recordings[0], *FLAT_OPTIONS, "-o", output_directory)
    assert read_directory(output_directory) == read_directory(result_sets[1])


@requires_strace
def test_recovery_replaces_neither_an_input_nor_a_newer_file(dspk, recordings, output_directory):
    kill_at_rename(dspk, recordings[1], output_directory, 3)
    samples, options = output_directory / "whitened.bin", [*FLAT_OPTIONS, "-o", output_directory]
    assert "it is an input" in dspk.assert_command_fails("detect", samples, "--dtype", "float32", *options)
    (output_directory / "channel_map.npy").write_text("newer")
    before = read_directory(output_directory)
    assert "modified after a killed run" in dspk.assert_command_fails("whiten", recordings[0], *options, "--force")
    assert read_directory(output_directory) == before


@pytest.mark.parametrize("kind", ["fifo", "socket", "link to a fifo", "link to a descriptor"])
def test_force_does_not_replace_a_special_file(dspk, recordings, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "report.html"
    if kind == "socket":
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(path.name)
    else:
        os.mkfifo(path if kind == "fifo" else "fifo")
    if kind.startswith("link"):
        path.symlink_to("fifo" if kind.endswith("fifo") else "/proc/self/fd/0")
    inode = path.lstat().st_ino
    with open(recordings[1], "rb") as stdin:
        message = dspk.assert_command_fails(
            "whiten", recordings[0], *FLAT_OPTIONS, "-o", tmp_path, "--force", stdin=stdin
        )
    assert "report.html: it is not a regular file" in message
    assert path.lstat().st_ino == inode


@pytest.mark.parametrize("is_forced", [True, False])
def test_apply_removes_the_old_output_from_the_fit_report(dspk, recordings, output_directory, is_forced):
    expected = json.loads((output_directory / "report.json").read_text()) | {"output": None}
    if not is_forced:
        (output_directory / "whitened.bin").unlink()
    dspk(
        "apply", recordings[1], *FLAT_OPTIONS, "-w", output_directory, "-o", output_directory, *["--force"] * is_forced
    )
    assert json.loads((output_directory / "report.json").read_text()) == expected
    assert json.loads((output_directory / "apply_report.json").read_text())["output"]["samples"] == 4000


def test_apply_rejects_the_directory_of_another_fit(dspk, recordings, result_sets, output_directory):
    message = dspk.assert_command_fails(
        "apply", recordings[1], *FLAT_OPTIONS, "-w", result_sets[1], "-o", output_directory, "--force"
    )
    assert "another whitener" in message
    assert read_directory(output_directory) == read_directory(result_sets[0])


def test_listing_devices_without_a_display_prints_no_error(dspk):
    environment = {name: value for name, value in dspk.env.items() if not name.startswith(("XDG_RUNTIME", "WAYLAND"))}
    process = subprocess.run([dspk.path, "devices"], env=environment, capture_output=True, text=True, check=True)
    assert "error" not in process.stderr
