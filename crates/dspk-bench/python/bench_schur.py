"""The Schur decomposition against LAPACK and faer on all cores."""

import gees
import numpy as np
from numpy.typing import NDArray
from result_file import Labels
from server import Context
from timing import CORE_COUNT

# As (batch size, matrix order).
SHAPES = [(10_000, 8), (10_000, 16), (1000, 32), (1000, 64), (64, 128), (1, 384)]


def generate_batches() -> dict[str, NDArray[np.float32]]:
    rng = np.random.default_rng(0)
    return {f"{batch_size} × {n}": rng.standard_normal((batch_size, n, n), np.float32) for batch_size, n in SHAPES}


def time_schur_forms(context: Context) -> None:
    per_core = gees.WorkerPool(CORE_COUNT, 1, context.scratch_directory)
    threaded = gees.WorkerPool(1, CORE_COUNT, context.scratch_directory)
    for shape, matrices in generate_batches().items():
        pools = [per_core, threaded] if len(matrices) < CORE_COUNT else [per_core]
        peer_ms = {"LAPACK": min(pool.time_batch(matrices) for pool in pools)}
        peer_ms["faer"] = context.servers[0].time_array("schur faer vectors", matrices)["ms"]
        for server in context.servers:
            reply = server.time_array("schur form", matrices)
            metrics = {"residual_n_eps": reply["residual"]}
            context.recorder.add_row("schur", server.runtime, {"shape": shape}, reply["ms"], peer_ms, **metrics)


def time_variants(context: Context) -> None:
    """Eigenvalues only, eigenvectors, reordering and float64, on the first runtime."""
    server = context.servers[0]
    for shape, matrices in generate_batches().items():
        for variant in ["values", "vectors", "sorted", "float64"]:
            work, dtype = ("schur form", "float64") if variant == "float64" else (f"schur {variant}", "float32")
            dspk_ms = server.time_array(work, matrices.astype(dtype))["ms"]
            peer_ms = {"faer": server.time_array("schur faer values", matrices)["ms"]} if variant == "values" else {}
            labels: Labels = {"shape": shape, "variant": variant}
            context.recorder.add_row("schur_variants", server.runtime, labels, dspk_ms, peer_ms)
