"""The eigensolver's time against the matrix order n, for several batch sizes."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import cusolver
import inputs
import numpy as np
import torch
from server import Context, Server
from timing import CORE_COUNT, MAX_RUN_COUNT

# Every n up to 130, then primes and the boundaries of size buckets.
ORDERS = [*range(1, 131), 139, 160, 161, 179, 192, 193, 223, 256, 257, 311, 384, 385, 509, 512, 513, 769, 1021, 1024]
ORDERS += [1025, 1543, 2048]
MAX_ORDER_BY_BATCH_SIZE = {1: 2048, 16: 1025, 384: 257, 10_000: 66}

# Calls with batch size × n³ below this are so short that five runs would mostly measure noise.
SHORT_CALL_LIMIT = 1 << 25

# Time in ms, by batch size and then by n.
Curves = dict[int, dict[int, float]]


def compile_kernels(context: Context) -> tuple[dict[int, Server], Curves]:
    """Compiles on all cores. Returns the server that has the kernels for each n, and the compilation times."""
    servers = {}
    compile_ms: Curves = {batch_size: {} for batch_size in MAX_ORDER_BY_BATCH_SIZE}

    def compile_partition(core: int) -> None:
        scratch_directory = context.scratch_directory / f"sweep-{core}"
        scratch_directory.mkdir()
        server = Server([context.binary_directory / "dspk-bench"], "cuda", scratch_directory)
        # Adjacent orders use the same kernel, so they go to the same server.
        for n in (n for index, n in enumerate(ORDERS) if (index // 4 if n <= 130 else index) % CORE_COUNT == core):
            servers[n] = server
            for batch_size in (size for size, max_order in MAX_ORDER_BY_BATCH_SIZE.items() if n <= max_order):
                identities = np.broadcast_to(np.eye(n, dtype=np.float32), (batch_size, n, n))
                reply = server.time_array("eigen briefly", identities)
                compile_ms[batch_size][n] = reply["first_ms"] - reply["ms"]

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(pool.map(compile_partition, range(CORE_COUNT)))
    return servers, compile_ms


def plot_curves(dspk_curves: Curves, peer_curves: Curves, device_name: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    for panel, (batch_size, dspk_ms) in zip(panels.flat, dspk_curves.items(), strict=True):
        panel.loglog(list(dspk_ms), list(peer_curves[batch_size].values()), color="#c85a1e", label="cuSOLVER")
        panel.loglog(list(dspk_ms), list(dspk_ms.values()), color="#1e64b4", label="dspk")
        panel.set(title=f"Batch of {batch_size:,}", xlabel="n", ylabel="ms")
        panel.legend(frameon=False)
    figure.suptitle(f"Symmetric eigendecomposition, float32, {device_name}")
    figure.savefig(path, dpi=90)


def time_sweep(context: Context) -> None:
    servers, compile_ms = compile_kernels(context)
    dspk_curves: Curves = {}
    peer_curves: Curves = {}
    for batch_size in MAX_ORDER_BY_BATCH_SIZE:
        dspk_ms, peer_ms = dspk_curves.setdefault(batch_size, {}), peer_curves.setdefault(batch_size, {})
        for n in sorted(compile_ms[batch_size]):
            matrices = inputs.generate_matrices("definite", batch_size, n, "float32")
            work, run_count = ("eigen", MAX_RUN_COUNT) if batch_size * n**3 < SHORT_CALL_LIMIT else ("eigen briefly", 5)
            dspk_ms[n] = servers[n].time_array(work, matrices)["ms"]
            peer_ms[n] = cusolver.time_fastest_solver(torch.from_numpy(matrices).cuda(), run_count)
        ratio, ratio_n = min((peer_ms[n] / dspk_ms[n], n) for n in dspk_ms)
        step, step_n = max((dspk_ms[n + 1] / dspk_ms[n], n) for n in dspk_ms if n + 1 in dspk_ms)
        metrics = {"ratio": ratio, "ratio_n": ratio_n, "step_factor": step, "step_n": step_n}
        metrics["max_compile_ms"] = max(compile_ms[batch_size].values())
        context.recorder.add_row("eigen_sweep", "cuda", {"batch_size": batch_size}, **metrics)
    if find_spec("matplotlib"):
        plot_curves(dspk_curves, peer_curves, servers[1].device_name, context.plot_path)
    else:
        print(f"{context.plot_path} was not written: matplotlib is not installed")
