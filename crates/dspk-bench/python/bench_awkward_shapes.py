"""Each kind of operation on shapes that no schedule was tuned for, through Rust, Python and the command."""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import inputs
import numpy as np
import python_server
import scipy
from result_file import Labels
from server import Context, Reply, Server
from timing import CORE_COUNT, time_minimum, time_process

# The operation, the input's shape, and its memory order for Python and the command.
CASES = [
    ("eigh", (1, 3, 3), "C"),
    ("eigh", (10_007, 7, 7), "F"),
    ("eigh", (3, 211, 211), "C"),
    ("sqrtm", (1009, 13, 13), "C"),
    ("zca", (1, 385, 385), "C"),
    ("schur", (1009, 11, 11), "C"),
    ("schur", (1, 101, 101), "C"),
    ("ledoit_wolf", (1_000_003, 3), "C"),
    ("ledoit_wolf", (1009, 1000), "C"),
    ("cg", (211, 211), "C"),
    ("whiten", (997, 3), "C"),
    ("whiten", (3_000_017, 1), "C"),
    ("whiten", (30_011, 385), "F"),
    ("whiten", (10_007, 1000), "C"),
    ("detect", (100_003, 37), "C"),
    ("bandpass", (1_000_003, 3), "C"),
    ("convolve", (30_011, 385), "C"),
    ("resample", (100_003, 37), "F"),
]
COMMANDS = {name: [name] for name in ("eigh", "schur", "zca", "whiten", "detect")} | {
    "ledoit_wolf": ["zca", "--from-samples", "--shrinkage", "ledoit-wolf"],
    "cg": ["solve"],
}


def compute_matrix_power(a: Any, power: float) -> Any:
    values, vectors = np.linalg.eigh(a)
    return vectors * values[..., None, :] ** power @ vectors.mT


def apply_bandpass(x: Any) -> Any:
    sections = scipy.signal.butter(3, (300, 6000), "band", fs=inputs.SAMPLE_RATE, output="sos")
    return scipy.signal.sosfiltfilt(sections.astype("float32"), x.astype("float32"), axis=0)


# The operations that take one or two SciPy or NumPy calls.
PEERS: dict[str, Callable[[Any], object]] = {
    "eigh": np.linalg.eigh,
    "sqrtm": lambda a: compute_matrix_power(a, 0.5),
    "zca": lambda a: compute_matrix_power(a, -0.5),
    "schur": lambda a: [scipy.linalg.schur(matrix) for matrix in a],
    "cg": lambda a: scipy.sparse.linalg.cg(a, np.ones(a.shape[0]), rtol=1e-8),
    "bandpass": apply_bandpass,
    "convolve": lambda x: scipy.signal.oaconvolve(x.astype("float32"), np.ones((211, 1), "float32"), "same", axes=0),
    "resample": lambda x: scipy.signal.resample_poly(x.astype("float32"), 7, 11),
}


def save_input(directory: Path, index: int) -> Path:
    (operation, shape, order), path = CASES[index], directory / f"{index}.npy"
    if operation == "cg":
        grid = scipy.sparse.linalg.LaplacianNd((shape[0], shape[1]), boundary_conditions="dirichlet", dtype=np.float64)
        scipy.io.mmwrite(path := path.with_suffix(".mtx"), -grid.tosparse(), symmetry="general")
        return path
    if operation == "schur":
        array = np.random.default_rng(0).standard_normal(shape, "float32")
    elif len(shape) == 3:
        array = inputs.generate_matrices("definite", shape[0], shape[1], "float32")
    else:
        array = inputs.generate_recording(*shape).astype("float32" if operation == "ledoit_wolf" else "int16")
        np.save(directory / f"positions-{shape[1]}.npy", inputs.generate_positions(shape[1]))
    np.save(path, np.asfortranarray(array) if order == "F" else array)
    return path


def time_command(context: Context, runtime: str, index: int, path: Path) -> dict[str, float]:
    """Returns the metric `command_ms`, or no metric if the operation has no command."""
    operation, shape, _ = CASES[index]
    if operation not in COMMANDS:
        return {}
    layout = ["--sample-rate", inputs.SAMPLE_RATE, "--positions", path.with_name(f"positions-{shape[1]}.npy")]
    arguments = [*COMMANDS[operation], path, *(layout if operation in ("whiten", "detect") else [])]
    command = [context.binary_directory / "dspk", *arguments, "-o", f"{path}.{runtime}", "--runtime", runtime]
    return {"command_ms": time_process(command)[0]}


def time_awkward_shapes(context: Context) -> None:
    """First calls compile on one core each, so they run concurrently. Warm calls then run one at a time."""
    runtimes = [server.runtime for server in context.servers]
    partition_count = max(CORE_COUNT // (2 * len(runtimes) - 1), 1)
    with tempfile.TemporaryDirectory(dir=context.scratch_directory) as name, ThreadPoolExecutor(CORE_COUNT) as pool:
        directory = Path(name)
        paths = [save_input(directory, index) for index in range(len(CASES))]
        keys = list(product(runtimes, ["Rust", "Python"], range(partition_count)))
        # An empty kernel cache for Python's first calls.
        with patch.dict(os.environ, XDG_CACHE_HOME=name):
            command = [sys.executable, python_server.__file__]
            futures = {key: pool.submit(Server, command, key[0], directory) for key in keys if key[1] == "Python"}
            servers = {key: future.result() for key, future in futures.items()}
        rust_command = [context.binary_directory / "dspk-bench"]
        servers |= {key: Server(rust_command, key[0], directory) for key in keys if key[1] == "Rust"}

        def time_partition(key: tuple[str, str, int]) -> dict[int, Reply]:
            indices = range(key[2], len(CASES), partition_count)
            return {index: servers[key].time_file(f"width {CASES[index][0]}", paths[index]) for index in indices}

        first_replies = dict(zip(keys, pool.map(time_partition, keys), strict=True))
        # GPU drivers serialise process start-up, so more concurrent commands would only wait for each other.
        with ThreadPoolExecutor(len(runtimes) + 1) as command_pool:
            command_metrics = {
                (runtime, index): command_pool.submit(time_command, context, runtime, index, path)
                for (index, path), runtime in product(enumerate(paths), runtimes)
            }
        warm_replies = {key: time_partition(key) for key in keys}

        for index, (operation, shape, order) in enumerate(CASES):
            peer_ms = {}
            if operation in PEERS:
                peer_ms["SciPy"] = time_minimum(partial(PEERS[operation], python_server.load_input(paths[index])))["ms"]
            case = f"`{operation}`, {' × '.join(map(str, shape))}{', Fortran order' * (order == 'F')}"
            for key in (key for key in keys if index in warm_replies[key]):
                runtime, language, _ = key
                if language == "Python":
                    metrics = {"first_call_ms": first_replies[key][index]["first_ms"]}
                else:
                    metrics = command_metrics[runtime, index].result()
                labels: Labels = {"case": case, "language": language}
                dspk_ms = warm_replies[key][index]["ms"]
                context.recorder.add_row("awkward_shapes", runtime, labels, dspk_ms, peer_ms, **metrics)
