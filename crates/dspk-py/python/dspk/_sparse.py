"""Sparse symmetric positive definite systems. This module needs SciPy."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from . import _dspk
from ._arrays import Tensor, check_real, get_real_type, select_adapter
from ._batches import run_interruptible
from ._devices import DeviceLike, resolve_device
from ._linalg import Triangle

T = TypeVar("T")
Ordering = Literal["natural", "multicolor", "fastest"]
Breakdown = Literal["raise", "shift", "replace"]

# Below this product of non-zeros and right-hand sides, a call is too short to need Ctrl-C. No measurement is recorded.
_MIN_INTERRUPTIBLE_COST = 1 << 20


def _run_by_cost(cost: int, function: Callable[[], T]) -> T:
    return function() if cost < _MIN_INTERRUPTIBLE_COST else run_interruptible(function)


def _as_csr(a: Any) -> Any:
    if isinstance(a, LinearOperator):
        raise TypeError("IC(0) needs the matrix's entries, which a LinearOperator does not provide")
    # CuPy's sparse matrices are analysed on the host.
    a = a.get() if type(a).__module__.startswith("cupyx") else a
    if np.ndim(a) != 2:
        raise ValueError(f"expected a square matrix, got shape {np.shape(a)}")
    return scipy.sparse.csr_array(a)


def _get_csr_arrays(a: Any, dtype: str, triangle: Triangle) -> Any:
    index_type = np.result_type(a.indptr, a.indices, np.int32)
    pattern = np.require(a.indptr, index_type, ("C", "A")), np.require(a.indices[: a.nnz], index_type, ("C", "A"))
    return a.shape, pattern, np.require(a.data[: a.nnz], dtype, ("C", "A")), triangle


class CgResult(tuple[Tensor, int]):
    """SciPy's pair of `x` and `info`, with the `iterations` and true relative `residual` of each right-hand side.

    `info` is 0 if the tolerance was reached. It is the number of iterations if rounding prevented that, and `x` is
    then as accurate as its float type allows.
    """

    x: Tensor
    info: int
    iterations: NDArray[np.int64]
    residual: NDArray[np.float64]


class IC0(LinearOperator):
    """An incomplete Cholesky factor on a device, from `ic0`: L Lᵀ is close to P A Pᵀ.

    As a `LinearOperator` it is the preconditioner (Pᵀ L Lᵀ P)⁻¹, for the `M` of SciPy's solvers. Its other methods
    take vectors of shape (n,) or (n, k), on the host or the GPU.

    `permutation[i]` is the row of A that corresponds to row i of L. `relative_shift` is the α for which
    A + α diag(A) was factored, and `replaced_pivots` counts those that were replaced.
    """

    def __init__(self, system: _dspk.SparseSystem, matrix: Any, dtype: str, device: _dspk.Device) -> None:
        super().__init__(np.dtype(dtype), matrix.shape)  # type: ignore[call-arg]
        self._system, self._nonzero_count, self._dtype_name, self._device = system, int(matrix.nnz), dtype, device
        self.relative_shift, self.replaced_pivots, permutation = system.get_report()
        self.permutation = np.arange(matrix.shape[0]) if permutation is None else permutation.astype(np.int64)

    @functools.cached_property
    def L(self) -> Any:
        """The lower-triangular factor, as a `scipy.sparse.csr_array`."""
        values, columns, row_offsets = self._system.get_lower_factor()
        return scipy.sparse.csr_array((values, columns.astype(np.int64), row_offsets.astype(np.int64)), self.shape)

    def _upload_columns(self, b: Tensor) -> tuple[_dspk.DeviceArray, Callable[[_dspk.DeviceArray], Tensor]]:
        """The columns of `b` on the device, as rows, and the function that downloads a result of that shape."""
        b, adapter = select_adapter(b, self._device)
        check_real(b)
        if b.ndim not in (1, 2) or b.shape[0] != self.shape[0]:
            raise ValueError(f"expected shape ({self.shape[0]},) or ({self.shape[0]}, k), got {tuple(b.shape)}")
        if b.ndim == 1:
            return adapter.upload_array(b, self._dtype_name), adapter.download_array
        return adapter.upload_array(b.T, self._dtype_name), lambda rows: adapter.download_array(rows).T

    def _solve_triangular(self, b: Tensor, *, forward: bool, backward: bool) -> Tensor:
        rows, download_result = self._upload_columns(b)
        return download_result(self._system.solve_triangular(rows, forward, backward))

    def solve(self, b: Tensor) -> Tensor:
        """The preconditioner: `forward`, then `backward`."""
        return self._solve_triangular(b, forward=True, backward=True)

    def forward(self, b: Tensor) -> Tensor:
        """L⁻¹ P b."""
        return self._solve_triangular(b, forward=True, backward=False)

    def backward(self, y: Tensor) -> Tensor:
        """Pᵀ L⁻ᵀ y."""
        return self._solve_triangular(y, forward=False, backward=True)

    _matvec = _rmatvec = _matmat = _rmatmat = solve

    def cg(
        self, b: Tensor, x0: Tensor | None = None, *, rtol: float | None = None, maxiter: int | None = None
    ) -> CgResult:
        """As `dspk.cg` on the matrix that was factored, which is still on the device."""
        return self._solve_pcg(self._system, b, x0, rtol, maxiter)

    def _solve_pcg(
        self, system: _dspk.SparseSystem, b: Tensor, x0: Tensor | None, rtol: float | None, maxiter: int | None
    ) -> CgResult:
        if maxiter is not None and maxiter < 0:
            raise ValueError(f"maxiter must be at least 0, not {maxiter}")
        if x0 is not None and tuple(np.shape(x0)) != tuple(np.shape(b)):
            raise ValueError(f"x0 has shape {tuple(np.shape(x0))}, and b has {tuple(np.shape(b))}")
        rows, download_result = self._upload_columns(b)
        initial_rows = None if x0 is None else self._upload_columns(x0)[0]
        cost = self._nonzero_count * (rows.shape[0] if len(rows.shape) == 2 else 1)
        solutions, reports = _run_by_cost(cost, lambda: system.solve_pcg(rows, initial_rows, rtol, maxiter))
        x = download_result(solutions)
        info = max((iterations for has_converged, iterations, _ in reports if not has_converged), default=0)
        result = CgResult((x, info))
        result.x, result.info = x, info
        result.iterations = np.array([report[1] for report in reports], np.int64).reshape(tuple(x.shape[1:]))
        result.residual = np.array([report[2] for report in reports], np.float64).reshape(tuple(x.shape[1:]))
        return result


def ic0(
    A: Any,
    *,
    ordering: Ordering = "natural",
    shift: float = 0.0,
    drop_tolerance: float = 0.0,
    breakdown: Breakdown = "raise",
    UPLO: Triangle = None,
    device: DeviceLike = None,
) -> IC0:
    """The incomplete Cholesky factor, with no fill, of a `scipy.sparse` symmetric positive definite matrix.

    A "multicolor" `ordering` suits a GPU, and "fastest" chooses. `shift` is added to the diagonal, and an entry
    of L under `drop_tolerance` √aᵢᵢ becomes 0. A pivot that is not positive raises `numpy.linalg.LinAlgError`.
    `breakdown` can instead "shift" the diagonal until there is none, or "replace" it by aᵢᵢ. `UPLO` names the
    one triangle to read. By default both are, and they must agree.
    """
    a, device = _as_csr(A), resolve_device(device)
    dtype = get_real_type(a)
    arrays = _get_csr_arrays(a, dtype, UPLO)
    system = _run_by_cost(a.nnz, lambda: _dspk.SparseSystem(device, arrays, ordering, shift, drop_tolerance, breakdown))
    return IC0(system, a, dtype, device)


def cg(
    A: Any,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    rtol: float | None = None,
    maxiter: int | None = None,
    M: IC0 | None = None,
    UPLO: Triangle = None,
    device: DeviceLike = None,
) -> CgResult:
    """Solves A x = b by conjugate gradients with IC(0), and returns `x, info` as `scipy.sparse.linalg.cg` does.

    `b` has shape (n,) or (n, k), and so has `x0`, the initial guess, which is 0 by default.
    `rtol` bounds the true ‖b − A x‖ / ‖b‖: by default 1e-8, or 1e-5 in float32.
    `M` is a factor from `ic0` on the pattern of A, and then sets the float type and the device. Without it, one is
    computed in the fastest ordering, with a shift if necessary.

    Raises `numpy.linalg.LinAlgError` if A is not positive definite, or if `maxiter` iterations are too few.
    """
    a = _as_csr(A)
    check_real(a)
    if M is None:
        rhs, adapter = select_adapter(b, device)
        a = a.astype("float64", copy=False) if get_real_type(rhs) == "float64" else a
        factor = ic0(a, ordering="fastest", breakdown="shift", UPLO=UPLO, device=adapter.device)
        return factor.cg(b, x0, rtol=rtol, maxiter=maxiter)
    if not isinstance(M, IC0):
        raise TypeError(f"M must come from dspk.ic0, not be a {type(M).__name__}")
    return M._solve_pcg(M._system.with_matrix(_get_csr_arrays(a, M._dtype_name, UPLO)), b, x0, rtol, maxiter)
