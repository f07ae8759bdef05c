"""IC(0), its triangular solves and conjugate gradients, against cuSPARSE, CuPy and sequential loops."""

from functools import reduce
from importlib import import_module
from itertools import product
from typing import Any

import cusparse
import numpy as np
from result_file import Labels
from scipy import sparse
from server import Context, Reply, Server
from timing import time_median_cuda

STEPS = ["analysis", "factor", "forward", "backward", "multiply"]
FLOAT32_REQUESTS = ["steps float32", "solve float32"]
GRID_REQUESTS = {
    "cuda": ["check", *FLOAT32_REQUESTS, "steps float64", "solve float64"],
    "wgpu": FLOAT32_REQUESTS,
    "cpu": ["plain", "steps float64"],
}


def generate_laplacian(axis_len: int, axis_count: int) -> Any:
    line: Any = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(axis_len, axis_len), format="csr")
    return reduce(lambda grid, axis: sparse.kronsum(grid, axis, "csr"), [line] * axis_count)


def generate_27_point_stencil(axis_len: int) -> Any:
    band = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(axis_len, axis_len))
    neighbours: Any = sparse.kron(band, sparse.kron(band, band, "csr"), "csr")
    return 27 * sparse.eye_array(axis_len**3, format="csr") - neighbours


def generate_graph_matrix(n: int, sources: Any, targets: Any) -> Any:
    """The Laplacian of an undirected graph, plus the identity."""
    edges = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (n, n))
    edges = edges + edges.T
    return (sparse.diags_array(edges.sum(1) + 1) - edges).tocsr()


def generate_grids() -> dict[str, Any]:
    laplacians = {"5-point, 1000²": generate_laplacian(1000, 2), "7-point, 100³": generate_laplacian(100, 3)}
    return laplacians | {"27-point, 64³": generate_27_point_stencil(64)}


def generate_patterns(n: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        # Four random edges per row, biased towards low row indices.
        "Irregular": generate_graph_matrix(n, rng.integers(n, size=4 * n), (n * rng.random(4 * n) ** 2).astype(int)),
        "Chain": generate_laplacian(n, 1),
        "Arrow": generate_graph_matrix(n, np.arange(n - 1), np.full(n - 1, n - 1)),
    }


def time_requests(server: Server, requests: list[str], matrix: Any) -> Reply:
    """Returns the reply to each of `requests`, by name."""
    matrix.sort_indices()
    packed = np.concatenate([[matrix.shape[0]], matrix.indptr, matrix.indices, matrix.data])
    return server.time_array(f"sparse {','.join(requests)}", packed)


def time_cg_peers(matrix: Any, permutation: Any) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the peers' times and iteration counts. The preconditioned peer uses dspk's row `permutation`."""
    cupy, linalg = import_module("cupy"), import_module("cupyx.scipy.sparse.linalg")
    device_matrix = import_module("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(matrix))
    rhs = cupy.ones(matrix.shape[0])
    cupy_ms = time_median_cuda(lambda: linalg.cg(device_matrix, rhs, rtol=1e-8))
    cg_ms, cg_count = cusparse.time_cg(matrix, is_preconditioned=False)
    pcg_ms, pcg_count = cusparse.time_cg(matrix[permutation][:, permutation], is_preconditioned=True)
    peer_ms = {"CuPy CG": cupy_ms, "cuSPARSE PCG": pcg_ms, "cuSPARSE CG": cg_ms}
    return peer_ms, {"pcg_iteration_count": pcg_count, "cg_iteration_count": cg_count}


def time_grid(context: Context, server: Server, name: str, matrix: Any) -> None:
    def add_step(dtype: str, step: str, dspk_ms: float, peer_ms: dict[str, float], **metrics: float) -> None:
        labels: Labels = {"matrix": name, "dtype": dtype, "step": step}
        context.recorder.add_row("sparse", server.runtime, labels, dspk_ms, peer_ms, **metrics)

    replies = time_requests(server, GRID_REQUESTS[server.runtime], matrix)
    if server.runtime != "cpu":
        for step in STEPS:
            add_step("float32", step, replies["steps float32"][step], {})
        add_step("float32", "solve", replies["solve float32"]["ms"], {})
    if server.runtime != "wgpu":
        is_cuda = server.runtime == "cuda"
        peer, step_ms = ("cuSPARSE", cusparse.time_steps(matrix)) if is_cuda else ("Rust loop", replies["plain"])
        for step in [*STEPS, "upload"]:
            add_step("float64", step, replies["steps float64"][step], {peer: step_ms[step]} if step in step_ms else {})
    if server.runtime == "cuda":
        reply = replies["solve float64"]
        add_step("float64", "check", replies["check"]["ms"], {})
        add_step("float64", "set-up", reply["set-up"], {})
        peer_ms, metrics = time_cg_peers(matrix, np.load(context.scratch_directory / "order.npy"))
        metrics |= {"iteration_count": reply["iterations"], "relative_residual": reply["residual"]}
        add_step("float64", "solve", reply["ms"], peer_ms, **metrics)


def time_grids(context: Context) -> None:
    for server, (name, matrix) in product(context.servers, generate_grids().items()):
        time_grid(context, server, name, matrix)


def time_row_scaling(context: Context) -> None:
    for row_count in [100_000, 1_000_000]:
        for server, (name, matrix) in product(
            context.select_servers("cuda", "cpu"), generate_patterns(row_count).items()
        ):
            reply = time_requests(server, ["steps float64"], matrix)["steps float64"]
            for step in STEPS:
                labels: Labels = {"matrix": name, "row_count": row_count, "step": step}
                metrics = {"level_count": reply["levels"]} if step == "analysis" else {}
                context.recorder.add_row("sparse_scaling", server.runtime, labels, reply[step], **metrics)
