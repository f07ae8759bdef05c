"""Whitening, filters and batched linear algebra for spike sorting, on CUDA, wgpu and the CPU.

Functions take NumPy arrays, torch tensors and CuPy arrays, and return results of the same type. An array on a CUDA
GPU is processed there. For others, `device` names a `Device`, by default the best available. Every function that takes
samples also takes a file from `open_recording`.

`dspk.spikeinterface`, `dspk.kilosort` and `dspk.dask` integrate with those packages, and are imported when first used.
So are `ic0` and `cg`, which need SciPy.
"""

import importlib
from typing import TYPE_CHECKING

from ._covariance import CovarianceAccumulator, Shrunk, covariance, ledoit_wolf, oas
from ._dspk import VERSION as __version__
from ._dspk import Device, devices
from ._events import (
    Levels,
    Peaks,
    WaveformComponents,
    Waveforms,
    detect_peaks,
    levels,
    noise_levels,
    quantiles,
    waveforms,
)
from ._fit_plan import FitPlan
from ._linalg import (
    EighResult,
    eigh,
    eigvalsh,
    invsqrtm,
    local_whitening_matrix,
    logm,
    pinvh,
    powm,
    sqrtm,
    whitening_matrix,
)
from ._pipeline import CausalFilter, Pipeline
from ._recording import Recording, open_recording
from ._schur import EigResult, eig, eigvals, schur
from ._whitener import CausalWhitener, Whitener

if TYPE_CHECKING:
    from . import dask as dask
    from . import kilosort as kilosort
    from . import spikeinterface as spikeinterface
    from ._sparse import IC0 as IC0
    from ._sparse import CgResult as CgResult
    from ._sparse import cg as cg
    from ._sparse import ic0 as ic0

__all__ = [
    "CausalFilter",
    "CausalWhitener",
    "CovarianceAccumulator",
    "Device",
    "EigResult",
    "EighResult",
    "FitPlan",
    "Levels",
    "Peaks",
    "Pipeline",
    "Recording",
    "Shrunk",
    "WaveformComponents",
    "Waveforms",
    "Whitener",
    "__version__",
    "covariance",
    "detect_peaks",
    "devices",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "invsqrtm",
    "ledoit_wolf",
    "levels",
    "local_whitening_matrix",
    "logm",
    "noise_levels",
    "oas",
    "open_recording",
    "pinvh",
    "powm",
    "quantiles",
    "schur",
    "sqrtm",
    "waveforms",
    "whitening_matrix",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("dask", "kilosort", "spikeinterface"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in ("IC0", "CgResult", "cg", "ic0"):
            return getattr(importlib.import_module(f"{__name__}._sparse"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
