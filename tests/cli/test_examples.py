"""The `dspk` commands in the manual, and the table and Python of docs/files.md, on small recordings and matrices."""

import re
import shlex
from pathlib import Path

import numpy as np
import probeinterface
import pytest
from recording_fixtures import write_open_ephys, write_spikeglx
from scipy import io, sparse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILES_PAGE = ROOT / "docs/files.md"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def parse_commands(block):
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [arguments[1:] for arguments in lines if arguments[:1] == ["dspk"]]


def get_option_value(arguments, *flags):
    return next((arguments[arguments.index(flag) + 1] for flag in flags if flag in arguments), None)


def write_inputs(arguments):
    """Writes the files that a command reads, in the working directory."""
    rng, channel_count = np.random.default_rng(0), int(get_option_value(arguments, "--channels") or 4)
    samples = rng.normal(0, 50, (3000, channel_count)).astype(np.int16)
    positions = np.column_stack([np.zeros(channel_count), 20 * np.arange(channel_count)])[:4]
    probe = probeinterface.Probe()
    probe.set_contacts(positions)
    matrix = sparse.diags_array([-1.0, 4.0, -1.0], offsets=[-1, 0, 1], shape=(24, 24))
    writers = {
        r".*\.ap\.bin": lambda path: write_spikeglx(path, samples),
        r"raw\.(bin|dat)": samples.tofile,
        r"session/": lambda path: write_open_ephys(path, {"ProbeA-AP": samples, "ProbeA-LFP": samples[::12]}),
        r"probe\.csv": lambda path: path.write_text(*find_code_blocks(FILES_PAGE, "csv")),
        r"probe\.json": lambda path: probeinterface.write_probeinterface(path, probe),
        r"xy\.npy": lambda path: np.save(path, positions),
        r"(A|COV|matrices)\.npy": lambda path: np.save(path, matrix.toarray()),
        r"TRIALS\.npy": lambda path: np.save(path, rng.standard_normal((2, 50, 24))),
        r"A\.mtx": lambda path: io.mmwrite(path, matrix),
        r"B\.npy": lambda path: np.save(path, np.ones(24)),
    }
    for argument in arguments:
        for pattern, write in writers.items():
            if re.fullmatch(pattern, argument):
                write(Path(argument))


EXAMPLES = [
    pytest.param(block, id=f"{page.stem} {index}")
    for page in PAGES
    for index, block in enumerate(filter(parse_commands, find_code_blocks(page, "sh")))
]


@pytest.mark.parametrize("block", EXAMPLES)
def test_manual_commands_succeed(dspk, tmp_path, monkeypatch, block):
    monkeypatch.chdir(tmp_path)
    for index, arguments in enumerate(parse_commands(block)):
        output = get_option_value(arguments, "-o", "--output")
        # Commands with the same output are alternatives.
        if output and Path(output).exists():
            Path(output).rename(f"previous {index}")
        write_inputs(arguments)
        stdout = dspk(*arguments).stdout
        assert Path(output).exists() if output else stdout


def test_manual_example_reads_whitened_output(dspk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = parse_commands(find_code_blocks(FILES_PAGE, "sh")[0])[0]
    write_inputs(arguments)
    dspk(*arguments)
    namespace = {"np": np}
    exec(*find_code_blocks(FILES_PAGE, "python"), namespace)  # noqa: S102
    assert namespace["channels"].tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(np.cov(namespace["whitened"].T), np.eye(4), atol=0.02)
