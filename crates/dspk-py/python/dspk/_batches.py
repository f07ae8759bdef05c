"""Operations on matrices with any leading axes, in chunks that keep Ctrl-C responsive."""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from numpy.linalg import LinAlgError

from ._arrays import Tensor, get_real_type, select_adapter
from ._devices import DeviceLike
from ._dspk import MAX_MATRIX_ORDER, CancellationToken, DeviceArray

T = TypeVar("T")

# The cost of a chunk, at n³ for each matrix: about 0.25 s. No measurement is recorded.
_MAX_COST_PER_CORE = 1 << 29
_MAX_COST_ON_GPU = 1 << 35
_MAX_CHUNK_ELEMENT_COUNT = 1 << 27


def run_interruptible(function: Callable[[], T]) -> T:
    """Calls `function` on a worker thread. Ctrl-C raises immediately, and cancels it at its next sweep or iteration."""
    future: Future[T] = Future()
    token = CancellationToken()

    def run_worker() -> None:
        try:
            future.set_result(token.run(function))
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            future.set_exception(error)

    try:
        threading.Thread(target=run_worker, name="dspk", daemon=True).start()
        return future.result()
    finally:
        token.cancel()


def map_matrices(
    function: Callable[..., list[DeviceArray]],
    a: Tensor,
    device: DeviceLike,
    *arguments: object,
    cost: int = 1,
    max_order: int = MAX_MATRIX_ORDER,
) -> list[Tensor]:
    """Calls `function(chunk, flat_offset, *arguments)` on (batch, n, n) chunks of `a`. A matrix costs `cost` n³."""
    a, adapter = select_adapter(a, device)
    shape, dtype = tuple(a.shape), get_real_type(a)
    # Rust repeats these checks, but only after the upload.
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise LinAlgError(f"expected square matrices of shape (..., n, n), got {shape}")
    batch_shape, n = shape[:-2], shape[-1]
    if n > max_order:
        raise ValueError(f"matrix order {n} is over the limit of {max_order}")
    matrix_count, core_count = math.prod(batch_shape), adapter.device.cores
    max_cost = _MAX_COST_ON_GPU if core_count is None else core_count * _MAX_COST_PER_CORE
    max_count = min(max_cost // (cost * max(n, 1) ** 3), _MAX_CHUNK_ELEMENT_COUNT // max(n, 1) ** 2)
    if len(batch_shape) <= 1 and matrix_count <= max_count:
        return [adapter.download_array(result) for result in function(adapter.upload_array(a, dtype), 0, *arguments)]
    # Each core gets at least one matrix, whatever its cost.
    matrices, chunk_len = a.reshape(matrix_count, n, n), max(max_count, core_count or 1)

    def solve_chunk(offset: int) -> list[Tensor]:
        chunk = adapter.upload_array(matrices[offset : offset + chunk_len], dtype)
        solve = functools.partial(function, chunk, offset, *arguments)
        results = solve() if max_count >= chunk_len else run_interruptible(solve)
        return [adapter.download_array(result) for result in results]

    chunks = [solve_chunk(offset) for offset in range(0, max(matrix_count, 1), chunk_len)]
    results = chunks[0] if len(chunks) == 1 else map(adapter.concatenate_arrays, zip(*chunks, strict=True))
    return [result.reshape(batch_shape + tuple(result.shape[1:])) for result in results]
