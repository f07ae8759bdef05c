"""The real Schur form, and the eigenproblem of matrices that are not symmetric."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from . import _dspk
from ._arrays import Tensor
from ._batches import map_matrices
from ._devices import DeviceLike

Sort = Literal["lhp", "rhp", "iuc", "ouc"] | Callable[..., object] | None

# `cost` is relative to a symmetric matrix.
_map_matrices = functools.partial(map_matrices, cost=4, max_order=_dspk.MAX_SCHUR_ORDER)


class EigResult(NamedTuple):
    """Complex eigenvalues, and the matching right eigenvectors in columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _to_binary_predicate(predicate: Callable[..., object]) -> Callable[..., object]:
    try:
        inspect.signature(predicate).bind(0.0, 0.0)
    except TypeError:
        return lambda real, _: predicate(real)
    return predicate


def schur(
    a: Tensor,
    output: Literal["real"] = "real",
    lwork: int | None = None,
    overwrite_a: bool = False,
    sort: Sort = None,
    check_finite: bool = True,
    *,
    device: DeviceLike = None,
) -> tuple[Any, ...]:
    """T and Z with A = Z T Zᵀ, for real matrices of shape (..., n, n), as `scipy.linalg.schur`.

    `sort` moves eigenvalues to the front, and their number is then a third result. It is "lhp" or "rhp" for a
    half-plane, "iuc" or "ouc" for inside or outside the unit circle, or a function of an eigenvalue's real and
    imaginary part. As in SciPy, a function of one argument receives only the real part.

    `lwork`, `overwrite_a` and `check_finite` have no effect: `a` is never changed, and always checked.
    Raises `numpy.linalg.LinAlgError` if a matrix is not finite, does not converge or cannot be sorted.
    """
    if output not in ("real", "r"):
        raise ValueError(f"output must be 'real', not {output!r}: scipy.linalg.rsf2csf converts the result")
    if not (sort is None or isinstance(sort, str) or callable(sort)):
        raise ValueError(f"sort must be None, a name or a function, not {sort!r}")
    selector = _to_binary_predicate(sort) if callable(sort) else sort
    t, z, *counts = _map_matrices(_dspk.compute_schur, a, device, selector)
    return t, z, *(int(count) if t.ndim == 2 else count for count in counts)


def _to_complex(pairs: Tensor) -> Tensor:
    if hasattr(pairs, "is_cuda"):
        import torch

        return torch.view_as_complex(pairs)
    return pairs.view(f"complex{16 * pairs.dtype.itemsize}")[..., 0]


def eig(a: Tensor, *, device: DeviceLike = None) -> EigResult:
    """The eigenvalues and right eigenvectors of real matrices of shape (..., n, n), as `scipy.linalg.eig`.

    Each matrix is balanced first, so its rows and columns may be in very different units.
    Both results are always complex. Each vector has length 1, and its largest component is real and positive.
    """
    return EigResult(*map(_to_complex, _map_matrices(_dspk.compute_eig, a, device, True)))


def eigvals(a: Tensor, *, device: DeviceLike = None) -> Tensor:
    """The complex eigenvalues of `eig` alone, possibly in another order."""
    return _to_complex(_map_matrices(_dspk.compute_eig, a, device, False)[0])
