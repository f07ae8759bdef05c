"""Eigendecompositions, matrix functions and whitening matrices."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from . import _dspk
from ._arrays import Tensor
from ._batches import map_matrices
from ._devices import DeviceLike
from ._options import to_index_lists

Triangle = Literal["L", "U"] | None
NullSpace = Literal["zero", "amplify"]


class EighResult(NamedTuple):
    """Eigenvalues in ascending order, and the matching eigenvectors in columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _compute_eigh(
    a: Tensor, uplo: Triangle, with_vectors: bool, tolerance: float, max_sweeps: int, device: DeviceLike
) -> list[Tensor]:
    if max_sweeps < 0:
        raise ValueError(f"max_sweeps must be at least 1, not {max_sweeps}")
    return map_matrices(_dspk.compute_eigh, a, device, uplo and uplo.upper(), with_vectors, tolerance, max_sweeps)


def eigh(
    a: Tensor, UPLO: Triangle = "L", *, tolerance: float = 0.0, max_sweeps: int = 30, device: DeviceLike = None
) -> EighResult:
    """The eigenvalues and eigenvectors of real symmetric matrices of shape (..., n, n), as `numpy.linalg.eigh`.

    `UPLO` names the triangle that is read. With None both are, and they must agree to rounding. A pair of
    columns is rotated while its cosine is above `tolerance`, or √n ε if that is larger.

    Raises `numpy.linalg.LinAlgError`, naming the matrix by its flat index, if one contains NaN or infinity or
    needs more than `max_sweeps`.
    """
    return EighResult(*_compute_eigh(a, UPLO, True, tolerance, max_sweeps, device))


def eigvalsh(
    a: Tensor, UPLO: Triangle = "L", *, tolerance: float = 0.0, max_sweeps: int = 30, device: DeviceLike = None
) -> Tensor:
    """The eigenvalues of `eigh` alone, which saves the memory of the vectors."""
    return _compute_eigh(a, UPLO, False, tolerance, max_sweeps, device)[0]


def _apply_function(a: Tensor, name: str, power: float, errors: tuple[float | None, float], device: DeviceLike) -> Any:
    return map_matrices(_dspk.apply_matrix_function, a, device, name, power, errors)[0]


def sqrtm(
    a: Tensor, *, relative_error: float | None = None, noise_floor: float = 0.0, device: DeviceLike = None
) -> Tensor:
    """The semidefinite square root of symmetric positive semidefinite matrices of shape (..., n, n).

    A direction counts as null if its variance is under `noise_floor`, or if errors in the entries could account
    for it. Those are `relative_error` times √(aᵢᵢ aⱼⱼ), and 16 ε by default. A slightly negative eigenvalue is
    null too.
    """
    return _apply_function(a, "sqrt", 0.0, (relative_error, noise_floor), device)


def invsqrtm(
    a: Tensor, *, relative_error: float | None = None, noise_floor: float = 0.0, device: DeviceLike = None
) -> Tensor:
    """A^-½ of positive definite matrices. A null direction, as `sqrtm` defines it, raises `LinAlgError`."""
    return _apply_function(a, "inverse sqrt", 0.0, (relative_error, noise_floor), device)


def logm(
    a: Tensor, *, relative_error: float | None = None, noise_floor: float = 0.0, device: DeviceLike = None
) -> Tensor:
    """The logarithm of positive definite matrices. A null direction, as `sqrtm` defines it, raises `LinAlgError`."""
    return _apply_function(a, "log", 0.0, (relative_error, noise_floor), device)


def powm(
    a: Tensor, power: float, *, relative_error: float | None = None, noise_floor: float = 0.0, device: DeviceLike = None
) -> Tensor:
    """Semidefinite matrices to a real `power`. If it is negative, they must have no null direction (see `sqrtm`)."""
    return _apply_function(a, "power", power, (relative_error, noise_floor), device)


def pinvh(
    a: Tensor, *, relative_error: float | None = None, noise_floor: float = 0.0, device: DeviceLike = None
) -> Tensor:
    """The pseudo-inverse of semidefinite matrices, which is zero on their null directions (see `sqrtm`).

    Raises `LinAlgError` if the rank is ambiguous: a negative eigenvalue exceeds both `relative_error` and float32
    rounding, and a positive one is under twice its size.
    """
    return _apply_function(a, "pseudo-inverse", 0.0, (relative_error, noise_floor), device)


def whitening_matrix(
    covariance: Tensor,
    method: Literal["zca", "pca", "cholesky"] = "zca",
    *,
    rank: int | None = None,
    epsilon: float = 0.0,
    null_space: NullSpace = "zero",
    relative_error: float | None = None,
    noise_floor: float = 0.0,
    device: DeviceLike = None,
) -> Tensor:
    """The matrix W that makes y = W x white, for covariances of shape (..., n, n).

    "zca" gives V Λ^-½ Vᵀ, "pca" the first `rank` rows of Λ^-½ Vᵀ, and "cholesky" the inverse of the lower
    factor. `epsilon` is added to each eigenvalue. A null direction (see `sqrtm`) is zeroed, or with
    `null_space="amplify"` scaled like any other.
    """
    if rank is not None and (method != "pca" or rank < 1):
        raise ValueError(f"rank must be at least 1 and requires method 'pca', not {rank} with {method!r}")
    options = (method, rank, epsilon, null_space, relative_error, noise_floor)
    return map_matrices(_dspk.compute_whitening_matrices, covariance, device, options, None)[0]


def local_whitening_matrix(
    covariance: Tensor,
    neighbors: Iterable[Iterable[int]],
    *,
    epsilon: float = 0.0,
    null_space: NullSpace = "zero",
    relative_error: float | None = None,
    noise_floor: float = 0.0,
    device: DeviceLike = None,
) -> Tensor:
    """The W whose row c is channel c's row in the ZCA matrix of `neighbors[c]` alone.

    `covariance` has shape (..., n, n), and all its matrices share `neighbors`. A channel is always in its
    neighbourhood. The options are those of `whitening_matrix`.
    """
    lists, options = to_index_lists(neighbors), ("zca", None, epsilon, null_space, relative_error, noise_floor)
    # Each matrix needs n problems of order k. The factor 8 also bounds their workspace, of n k² entries.
    cost = 1 + 8 * max(map(len, lists), default=0) ** 3 // max(len(lists), 1) ** 2
    return map_matrices(_dspk.compute_whitening_matrices, covariance, device, options, lists, cost=cost)[0]
