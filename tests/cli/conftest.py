import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class DspkCommand:
    """The `dspk` command on one runtime."""

    def __init__(self, runtime):
        self.path = Path(os.environ.get("DSPK_BINARY", ROOT / "target/release/dspk"))
        self.env = {**os.environ, "DSPK_RUNTIME": runtime}

    def run(self, *arguments, **options):
        command = [self.path, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=False, **options)

    def __call__(self, *arguments):
        process = self.run(*arguments)
        assert process.returncode == 0, process.stderr
        return process

    def read_info(self, *arguments):
        return json.loads(self("info", "--json", *arguments).stdout)

    def assert_command_fails(self, *arguments, **options):
        """Returns standard error."""
        process = self.run(*arguments, **options)
        assert process.returncode in (1, 2), f"exit status {process.returncode}\n{process.stdout}{process.stderr}"
        assert "panicked" not in process.stderr
        return process.stderr


@pytest.fixture(scope="session")
def dspk():
    return DspkCommand("cpu")


@pytest.fixture(scope="session", params=os.environ.get("DSPK_TEST_RUNTIMES", "cpu,wgpu").split(","))
def dspk_on_each_runtime(request):
    return DspkCommand(request.param)


@pytest.fixture(scope="session")
def data_directory():
    """The public recordings, probes and matrices."""
    if "DSPK_TEST_DATA" not in os.environ:
        pytest.skip("DSPK_TEST_DATA is not set")
    return Path(os.environ["DSPK_TEST_DATA"])
