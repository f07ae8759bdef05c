"""The timing loop for peers. `src/lib.rs` uses the same statistics for dspk. All times are in ms."""

import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

Call = Callable[[], object]

CORE_COUNT = len(os.sched_getaffinity(0))
MAX_RUN_COUNT = 31


def time_runs(run: Call, max_run_count: int, budget_ms: float, prepare: Call = lambda: None) -> list[float]:
    """Stops after `max_run_count` runs, or once they total `budget_ms`. `prepare` precedes each run, untimed."""
    times: list[float] = []
    while len(times) < max_run_count and sum(times) < budget_ms:
        prepare()
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def time_median(run: Call, prepare: Call = lambda: None, max_run_count: int = MAX_RUN_COUNT) -> float:
    """The median of up to `max_run_count` runs within 500 ms, after one warm-up run. `run` must be synchronous."""
    time_runs(run, 1, math.inf, prepare)
    return statistics.median_high(time_runs(run, max_run_count, 500, prepare))


def time_median_cuda(run: Call, prepare: Call = lambda: None, max_run_count: int = MAX_RUN_COUNT) -> float:
    """`time_median` with a device synchronisation after `prepare` and after `run`."""
    # Imported here, so that `python_server.py` times its first calls in a process without torch.
    from torch.cuda import synchronize

    def run_synchronously(call: Call) -> None:
        call()
        synchronize()

    return time_median(lambda: run_synchronously(run), lambda: run_synchronously(prepare), max_run_count)


def time_minimum(run: Call) -> dict[str, float]:
    """The first and the minimum of up to five runs within 50 ms, with no warm-up."""
    times = time_runs(run, 5, 50)
    return {"first_ms": times[0], "ms": min(times)}


def time_process(command: list[object]) -> tuple[float, float]:
    """The wall time of a process, and its peak resident memory in MiB."""
    start = time.perf_counter()
    child = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    peak_mib = 0.0
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak_mib = max([peak_mib] + [int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")])
        time.sleep(0.005)
    if child.returncode:
        raise RuntimeError(f"{command} exited with status {child.returncode}")
    return 1e3 * (time.perf_counter() - start), peak_mib
