import os
import subprocess
import sys
import textwrap

import pytest
from synthetic import SyntheticRecording

RUNTIMES = os.environ.get("DSPK_TEST_RUNTIMES", "cpu,wgpu").split(",")

# For the tests that name no device, and the processes that they start.
os.environ["DSPK_RUNTIME"] = RUNTIMES[0]


@pytest.fixture(scope="session", params=RUNTIMES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def synthetic():
    return SyntheticRecording(channel_count=40, sample_count=70_000)


@pytest.fixture
def run_script(tmp_path):
    """Runs a program in a new interpreter, and returns its stdout. It must exit with `status`."""

    def run(source, *, status=0, **env):
        path = tmp_path / "program.py"
        path.write_text("import numpy as np\nimport dspk\n" + textwrap.dedent(source))
        options = {"env": os.environ | env, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 300}
        process = subprocess.run([sys.executable, path], check=False, **options)
        assert process.returncode == status, process.stdout + process.stderr
        assert "panicked" not in process.stderr
        return process.stdout

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and "cuda" not in RUNTIMES:
        pytest.skip("DSPK_TEST_RUNTIMES does not name cuda")
