"""The symmetric eigensolver against cuSOLVER, LAPACK and faer."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import cusolver
import inputs
import torch
from numpy.typing import NDArray
from result_file import Labels
from server import Context, Server
from timing import CORE_COUNT, time_median

# As (batch size, matrix order).
SMALL_SHAPES = [(384, 32), (10_000, 8), (10_000, 16), (10_000, 32), (384, 48)]
GPU_SHAPES = [*SMALL_SHAPES, (10_000, 64), (384, 96), (64, 128), (16, 384), (1, 384), (1, 1024)]
CPU_SHAPES = [*SMALL_SHAPES, (64, 128), (1, 384)]
DTYPES = ["float32", "float64"]


def time_lapack(matrices: NDArray[Any]) -> float:
    """MKL's `syevd` through torch: the faster of one partition of the batch per core, and MKL's threading."""
    batch = torch.from_numpy(matrices)
    torch.set_num_threads(1)
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        times = [time_median(lambda: list(pool.map(torch.linalg.eigh, batch.chunk(CORE_COUNT))))]
    torch.set_num_threads(CORE_COUNT)
    if len(batch) < CORE_COUNT:
        times.append(time_median(lambda: torch.linalg.eigh(batch)))
    return min(times)


def time_batches(
    context: Context, name: str, servers: list[Server], shapes: list[tuple[int, int]], kinds: Iterable[str]
) -> None:
    """`servers` are either GPU runtimes or the CPU runtime."""
    for dtype, (batch_size, n), kind in product(DTYPES, shapes, kinds):
        dtype_servers = [server for server in servers if server.runtime != "wgpu" or dtype == "float32"]
        if not dtype_servers:
            continue
        matrices = inputs.generate_matrices(kind, batch_size, n, dtype)
        if servers[0].runtime == "cpu":
            peer_ms = {"LAPACK": time_lapack(matrices), "faer": servers[0].time_array("faer", matrices)["ms"]}
        else:
            peer_ms = {"cuSOLVER": cusolver.time_fastest_solver(torch.from_numpy(matrices).cuda())}
        labels: Labels = {"shape": f"{batch_size} × {n}", "dtype": dtype, "kind": kind}
        for server in dtype_servers:
            reply = server.time_array("eigen", matrices)
            metrics = {"sweep_count": reply["sweeps"], "residual_n_eps": reply["residual"]}
            context.recorder.add_row(name, server.runtime, labels, reply["ms"], peer_ms, **metrics)


def time_gpu_batches(context: Context) -> None:
    time_batches(context, "eigen", context.select_servers("cuda", "wgpu"), GPU_SHAPES, ["definite"])


def time_large_matrices(context: Context) -> None:
    shapes = [(1, 1536), (1, 2048), (1, 4096)]
    time_batches(context, "eigen_large", context.select_servers("cuda"), shapes, ["definite"])


def time_hard_inputs(context: Context) -> None:
    kinds = ["indefinite", "singular", "ill-conditioned", "neighbourhoods"]
    time_batches(context, "eigen_hard", context.select_servers("cuda"), GPU_SHAPES, kinds)


def time_cpu_batches(context: Context) -> None:
    time_batches(context, "eigen", context.select_servers("cpu"), CPU_SHAPES, ["definite"])
