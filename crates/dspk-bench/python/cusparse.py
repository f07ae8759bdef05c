"""cuSPARSE in float64, with handles, descriptors and workspaces allocated before timing."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from scipy import sparse
from timing import Call, time_median_cuda

INT32, FLOAT64, USE_LEVELS = 2, 1, 1
LOWER, UPPER = 0, 1
ONE, ZERO = ctypes.c_double(1), ctypes.c_double(0)


@cache
def _load_library() -> ctypes.CDLL:
    """The copy that torch loads, which matches its CUDA runtime."""
    torch.eye(2, device="cuda").to_sparse_csr() @ torch.ones(2, 1, device="cuda")
    return ctypes.CDLL(next(word for word in Path("/proc/self/maps").read_text().split() if "/libcusparse.so" in word))


def _bind_call(name: str, *arguments: object) -> Call:
    function = getattr(_load_library(), f"cusparse{name}")
    raw = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]

    def call_function(_keep_alive: object = arguments) -> None:
        if status := function(*raw):
            raise RuntimeError(f"cusparse{name} returned {status}")

    return call_function


def _create_object(name: str, *arguments: object) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _bind_call(name, ctypes.byref(handle), *arguments)()
    return handle


def _allocate_workspace(name: str, *arguments: object) -> torch.Tensor:
    size = ctypes.c_size_t()
    _bind_call(name, *arguments, ctypes.byref(size))()
    return torch.empty(size.value + 256, dtype=torch.uint8, device="cuda")


@cache
def _get_handle() -> ctypes.c_void_p:
    return _create_object("Create")


def _wrap_vector(values: torch.Tensor) -> ctypes.c_void_p:
    return _create_object("CreateDnVec", ctypes.c_int64(len(values)), values, FLOAT64)


class Csr:
    """A matrix on the device. Its `plan_*` methods return calls with all arguments bound."""

    def __init__(self, matrix: Any) -> None:
        self.host = sparse.csr_array(matrix).sorted_indices()
        self.offsets, self.columns = (torch.from_numpy(a).int().cuda() for a in (self.host.indptr, self.host.indices))
        self.values = torch.from_numpy(self.host.data).cuda()
        sizes = map(ctypes.c_int64, (*self.host.shape, self.host.nnz))
        self.raw = _create_object(
            "CreateCsr", *sizes, self.offsets, self.columns, self.values, INT32, INT32, 0, FLOAT64
        )

    def create_ones(self) -> torch.Tensor:
        return self.values.new_ones(self.host.shape[0])

    def plan_ic0(self) -> tuple[Call, Call]:
        """The analysis, and `csric02`, which overwrites this lower triangle with its factor."""
        arrays = (self.values, self.offsets, self.columns)
        sizes = (self.host.shape[0], self.host.nnz)
        descriptor, info = _create_object("CreateMatDescr"), _create_object("CreateCsric02Info")
        problem = (_get_handle(), *sizes, descriptor, *arrays, info)
        arguments = (*problem, USE_LEVELS, _allocate_workspace("Dcsric02_bufferSize", *problem))
        return _bind_call("Dcsric02_analysis", *arguments), _bind_call("Dcsric02", *arguments)

    def plan_solve(self, fill: int, rhs: torch.Tensor, x: torch.Tensor) -> tuple[Call, Call]:
        """The analysis and the solve of `SpSV`. The analysis call owns the workspace."""
        _bind_call("SpMatSetAttribute", self.raw, 0, ctypes.byref(ctypes.c_int(fill)), ctypes.c_size_t(4))()
        plan = _create_object("SpSV_createDescr")
        problem = (_get_handle(), 0, ctypes.byref(ONE), self.raw, _wrap_vector(rhs), _wrap_vector(x), FLOAT64, 0, plan)
        workspace = _allocate_workspace("SpSV_bufferSize", *problem)
        return _bind_call("SpSV_analysis", *problem, workspace), _bind_call("SpSV_solve", *problem)

    def plan_multiply(self, x: torch.Tensor, product: torch.Tensor) -> Call:
        scaled = (ctypes.byref(ONE), self.raw, _wrap_vector(x), ctypes.byref(ZERO), _wrap_vector(product))
        problem = (_get_handle(), 0, *scaled, FLOAT64, 0)
        workspace = _allocate_workspace("SpMV_bufferSize", *problem)
        _bind_call("SpMV_preprocess", *problem, workspace)()
        return _bind_call("SpMV", *problem, workspace)

    def copy_transpose(self) -> "Csr":
        """`SpSV` is faster on an explicit transpose than with its transpose option."""
        host = sparse.csr_array((self.values.cpu().numpy(), self.host.indices, self.host.indptr), self.host.shape)
        return Csr(host.T)


def time_steps(matrix: Any) -> dict[str, float]:
    lower = Csr(sparse.tril(matrix))
    analyse, factor = lower.plan_ic0()
    values, rhs, x = lower.values.clone(), lower.create_ones(), lower.create_ones()
    times = {
        "analysis": time_median_cuda(analyse),
        "factor": time_median_cuda(factor, lambda: lower.values.copy_(values)),
    }
    for name, triangle, fill in [("forward", lower, LOWER), ("backward", lower.copy_transpose(), UPPER)]:
        analyse, solve = triangle.plan_solve(fill, rhs, x)
        times["analysis"] += time_median_cuda(analyse)
        times[name] = time_median_cuda(solve)
    full = Csr(matrix)
    return {**times, "multiply": time_median_cuda(full.plan_multiply(rhs, x))}


def time_cg(matrix: Any, is_preconditioned: bool) -> tuple[float, int]:
    """The time and iteration count of conjugate gradients, to a relative residual of 1e-8 for b = 1.

    Scalars stay on the device. An untimed run determines the count, so the timed runs never read the residual.
    """
    a = Csr(matrix)
    x, r, y, z, p, q = (a.create_ones() for _ in range(6))
    multiply = a.plan_multiply(p, q)
    solvers = []
    if is_preconditioned:
        lower = Csr(sparse.tril(matrix))
        for step in lower.plan_ic0():
            step()
        upper = lower.copy_transpose()
        solvers = [lower.plan_solve(LOWER, r, y), upper.plan_solve(UPPER, y, z)]
        for analyse, _ in solvers:
            analyse()
    else:
        z = r

    def apply_preconditioner() -> torch.Tensor:
        for _, solve in solvers:
            solve()
        return r.dot(z)

    def run(is_done: Callable[[int], bool]) -> int:
        x.zero_()
        r.fill_(1)
        rho, iteration = apply_preconditioner(), 0
        p.copy_(z)
        while not is_done(iteration):
            multiply()
            alpha = rho / p.dot(q)
            x.addcmul_(alpha, p)
            r.addcmul_(alpha, q, value=-1)
            previous_rho, rho = rho, apply_preconditioner()
            torch.addcmul(z, rho / previous_rho, p, out=p)
            iteration += 1
        return iteration

    iteration_count = run(lambda _: not r.norm() > 1e-8 * len(r) ** 0.5)
    if not abs(matrix @ x.cpu().numpy() - 1).mean() < 1e-7:
        raise RuntimeError("the mean residual of the peer's solution is not below 1e-7")
    return time_median_cuda(lambda: run(lambda iteration: iteration == iteration_count)), iteration_count
