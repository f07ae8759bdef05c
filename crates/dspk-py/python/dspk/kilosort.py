"""Kilosort4 with dspk's whitening matrix."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from kilosort import preprocessing

from ._covariance import CovarianceAccumulator
from ._kilosort_input import FilteredBatches, adapt_matrix, select_device
from ._whitener import Whitener

__all__ = ["get_whitening_matrix", "whitening"]

Covariance = Literal["total", "spike-free"]


def _check_covariance(covariance: str) -> None:
    if covariance not in ("total", "spike-free"):
        raise ValueError(f"covariance must be 'total' or 'spike-free', not {covariance!r}")


def get_whitening_matrix(
    f: Any, xc: Any, yc: Any, nskip: int = 25, nrange: int = 32, *, covariance: Covariance = "total"
) -> torch.Tensor:
    """Replaces `kilosort.preprocessing.get_whitening_matrix`.

    Kilosort's reader `f` filters the batches, so all of its settings apply. dspk computes their covariance, on
    the GPU if they are there, and solves all neighbourhoods in one batch. `covariance` is as in `whitening`.
    """
    _check_covariance(covariance)
    batches = FilteredBatches(f, range(0, max(f.n_batches - 1, 1), nskip))
    whitener = Whitener(
        f.fs,
        np.column_stack([xc, yc]),
        preset="kilosort4",
        highpass=None,
        reference=None,
        covariance=covariance,
        neighbors=nrange,
        fit_samples=[(0, batches.shape[0])],
        skip_input_checks=True,
        device=select_device(f),
    )
    if covariance == "spike-free":
        whitener.fit(batches)
    else:
        # The total covariance needs one pass, so the batches need not leave the GPU.
        plan, moments = whitener.plan(batches), CovarianceAccumulator()
        for batch_index in batches.batch_indices:
            moments.add(batches.read_batch(batch_index)[:, plan.live_channels])
        whitener.finish(plan, moments)
    return torch.from_numpy(whitener.components_).to(f.device)


@contextmanager
def whitening(whitener: Whitener | None = None, *, covariance: Covariance | None = None) -> Iterator[None]:
    """Within this block, `kilosort.run_kilosort` whitens with dspk's matrix.

    Without a `whitener`, that is Kilosort's recipe. Its `covariance` is "total" by default, as in Kilosort.
    "spike-free" omits the samples around spikes, so that W does not suppress large, fast units.

    With a fitted `whitener`, it is that W in Kilosort's channel order and `scale`, if it whitens the batches that
    Kilosort filters. Otherwise W is fitted to those batches, with the whitener's neighbourhoods, live channels and
    kind of covariance. Kilosort's log reports which.
    """
    if whitener is None:
        _check_covariance(covariance or "total")
        replacement: Any = functools.partial(get_whitening_matrix, covariance=covariance or "total")
    elif covariance is not None:
        raise ValueError("covariance is an option of a fit: with a whitener, pass it to dspk.Whitener")
    else:

        def replacement(f: Any, xc: Any, yc: Any, nskip: int = 25, nrange: int = 32) -> torch.Tensor:
            return torch.from_numpy(adapt_matrix(whitener, f, np.column_stack([xc, yc]))).to(f.device)

    original = preprocessing.get_whitening_matrix
    preprocessing.get_whitening_matrix = replacement
    try:
        yield
    finally:
        preprocessing.get_whitening_matrix = original
