"""cuSOLVER's batched symmetric eigensolvers, with handles and workspaces allocated before timing."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from timing import MAX_RUN_COUNT, time_median_cuda

WITH_VECTORS, LOWER = 1, 0


@cache
def _load_library() -> ctypes.CDLL:
    """The copy that torch loads, which matches its CUDA runtime."""
    torch.linalg.eigh(torch.eye(2, device="cuda"))
    mapped = Path("/proc/self/maps").read_text().split()
    return ctypes.CDLL(next(word for word in mapped if "/libcusolver.so" in word))


def _call_function(name: str, *arguments: object) -> None:
    raw = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    if status := getattr(_load_library(), f"cusolverDn{name}")(*raw):
        raise RuntimeError(f"cusolverDn{name} returned {status}")


@cache
def _get_handle(kind: str = "") -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call_function(f"Create{kind}", ctypes.byref(handle))
    return handle


def _allocate_outputs(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.new_empty(a.shape[:2]), a.new_zeros(len(a), dtype=torch.int32)


def plan_jacobi(a: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`syevjBatched`. Each call overwrites `a` with its eigenvectors, in rows, and returns the values."""
    values, info = _allocate_outputs(a)
    name = {torch.float32: "S", torch.float64: "D"}[a.dtype] + "syevjBatched"
    problem = (_get_handle(), WITH_VECTORS, LOWER, a.shape[1], a, a.shape[1], values)
    workspace_len = ctypes.c_int()
    _call_function(f"{name}_bufferSize", *problem, ctypes.byref(workspace_len), _get_handle("SyevjInfo"), len(a))
    workspace = a.new_empty(workspace_len.value + 1)

    def run() -> torch.Tensor:
        _call_function(name, *problem, workspace, workspace_len, info, _get_handle("SyevjInfo"), len(a))
        return values

    return run


def plan_divide_and_conquer(a: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`XsyevBatched`, with the same interface as `plan_jacobi`."""
    values, info = _allocate_outputs(a)
    n, batch_size, kind = ctypes.c_int64(a.shape[1]), ctypes.c_int64(len(a)), int(a.dtype == torch.float64)
    problem = (_get_handle(), _get_handle("Params"), WITH_VECTORS, LOWER, n, kind, a, n, kind, values, kind)
    device_bytes, host_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    _call_function(
        "XsyevBatched_bufferSize", *problem, ctypes.byref(device_bytes), ctypes.byref(host_bytes), batch_size
    )
    device_workspace = a.new_empty(device_bytes.value + 1, dtype=torch.uint8)
    host_workspace = ctypes.create_string_buffer(host_bytes.value + 1)

    def run() -> torch.Tensor:
        _call_function(
            "XsyevBatched", *problem, device_workspace, device_bytes, host_workspace, host_bytes, info, batch_size
        )
        return values

    return run


def time_fastest_solver(matrices: torch.Tensor, max_run_count: int = MAX_RUN_COUNT) -> float:
    """The time of the faster solver. Restoring the input, which both overwrite, is not timed."""
    a = matrices.clone()

    # Above these sizes `syevjBatched` is many times slower.
    should_time_jacobi = a.shape[1] <= 32 or (a.shape[1] <= 128 and len(a) <= 384)
    planners = [plan_divide_and_conquer] + [plan_jacobi] * should_time_jacobi
    return min(time_median_cuda(plan(a), lambda: a.copy_(matrices), max_run_count) for plan in planners)
