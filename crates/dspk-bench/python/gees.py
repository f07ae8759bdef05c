"""LAPACK's `gees` through SciPy, in worker processes so that the GIL does not serialise it.

As a script, it is one worker: for each line `[path, first, step]` it prints the time for those matrices of the file.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import get_lapack_funcs
from timing import time_median


class WorkerPool:
    """`process_count` processes that each give LAPACK `thread_count` threads."""

    def __init__(self, process_count: int, thread_count: int, scratch_directory: Path) -> None:
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": str(thread_count), "MKL_NUM_THREADS": str(thread_count)}
        self._path = scratch_directory / "gees.npy"
        self._processes = [
            subprocess.Popen(
                [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
            for _ in range(process_count)
        ]

    def time_batch(self, matrices: NDArray[Any]) -> float:
        """The median time of the equal partitions of `matrices`, which run concurrently."""
        np.save(self._path, matrices)
        active_processes = self._processes[: len(matrices)]
        for index, process in enumerate(active_processes):
            print(json.dumps([str(self._path), index, len(active_processes)]), file=process.stdin, flush=True)
        return statistics.median(float(process.stdout.readline()) for process in active_processes if process.stdout)


def _time_calls(matrices: NDArray[Any]) -> float:
    column_major = [np.asfortranarray(matrix) for matrix in matrices]
    gees: Any = get_lapack_funcs("gees", column_major[:1])
    workspace_len = int(gees(bool, column_major[0], lwork=-1)[-2][0])
    return time_median(lambda: [gees(bool, matrix, lwork=workspace_len)[-1] for matrix in column_major])


if __name__ == "__main__":
    for line in sys.stdin:
        path, first, step = json.loads(line)
        partition = np.load(path)[first::step]
        # Subtracts Python's overhead, measured by the same number of calls on 1 × 1 matrices.
        print(_time_calls(partition) - _time_calls(partition[:, :1, :1]), flush=True)
