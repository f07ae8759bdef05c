"""The client side of the `dspk-bench` request protocol."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from recorder import Recorder

Reply = dict[str, Any]


class Server:
    """A child process that times dspk on one runtime. `command` starts `dspk-bench`, or a server with its protocol."""

    def __init__(self, command: Sequence[str | Path], runtime: str, scratch_directory: Path) -> None:
        self.runtime = runtime
        self._input_path = scratch_directory / "input.npy"
        self._process = subprocess.Popen([*command, runtime], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.device_name: str = self._read_reply()["device"]

    def _read_reply(self) -> Reply:
        assert self._process.stdout is not None
        reply: Reply = json.loads(self._process.stdout.readline() or '{"error": "the benchmark server has exited"}')
        if "error" in reply:
            raise RuntimeError(f"{self.runtime}: {reply['error']}")
        return reply

    def time_array(self, work: str, array: NDArray[Any]) -> Reply:
        np.save(self._input_path, np.ascontiguousarray(array))
        return self.time_file(work, self._input_path)

    def time_file(self, work: str, path: Path) -> Reply:
        print(json.dumps({"work": work, "path": str(path)}), file=self._process.stdin, flush=True)
        return self._read_reply()


@dataclass
class Context:
    """The arguments of each part of the benchmark."""

    servers: list[Server]
    recorder: Recorder
    binary_directory: Path
    scratch_directory: Path
    file_seconds: list[float]
    plot_path: Path

    def select_servers(self, *runtimes: str) -> list[Server]:
        return [server for server in self.servers if server.runtime in runtimes]
