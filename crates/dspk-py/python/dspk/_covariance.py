"""Covariances: of many short windows at once, or of one long recording block by block."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _dspk
from ._arrays import HostArrayAdapter, Tensor, get_real_type, get_sample_type, select_adapter
from ._devices import DeviceLike
from ._locks import get_update_lock
from ._recording import Recording
from ._samples import as_samples

_BLOCK_ELEMENT_COUNT = 1 << 24


class Shrunk(NamedTuple):
    """Covariances (1 − s) C + s μ I, where μ is C's mean variance, and the s of each."""

    covariance: Tensor
    shrinkage: Tensor


def _upload_windows(x: Tensor, device: DeviceLike) -> tuple[_dspk.DeviceArray, HostArrayAdapter, tuple[int, ...]]:
    """`x` on the device with one batch axis, its adapter, and the shape of its covariances."""
    x, adapter = select_adapter(x, device)
    if x.ndim < 2:
        raise ValueError(f"expected samples of shape (..., samples, channels), got {tuple(x.shape)}")
    *batch_shape, sample_count, channel_count = x.shape
    # Rust repeats this check, but only after the upload.
    if channel_count > _dspk.MAX_MATRIX_ORDER:
        raise ValueError(f"{channel_count} channels are over the limit of {_dspk.MAX_MATRIX_ORDER}")
    windows = adapter.upload_array(x, get_real_type(x)).reshape((math.prod(batch_shape), sample_count, channel_count))
    return windows, adapter, (*batch_shape, channel_count, channel_count)


def _accumulate_blocks(x: Tensor, adapter: HostArrayAdapter, dtype: str) -> _dspk.Accumulator:
    block_len, moments = max(_BLOCK_ELEMENT_COUNT // x.shape[1], 1), _dspk.Accumulator(0, b"", b"")
    for start in range(0, x.shape[0], block_len):
        moments = moments.with_block(adapter.upload_array(x[start : start + block_len], dtype))
    return moments


def covariance(x: Tensor, *, device: DeviceLike = None) -> Tensor:
    """The covariances of samples of shape (..., samples, channels): centred, and divided by the sample count."""
    if isinstance(x, Recording):
        moments = _accumulate_blocks(x, HostArrayAdapter(device), get_real_type(x))
        return moments.covariance.reshape(x.shape[1], -1).astype(get_real_type(x))
    windows, adapter, shape = _upload_windows(x, device)
    return adapter.download_array(_dspk.compute_covariance(windows).reshape(shape))


def _compute_shrunk_covariance(x: Tensor, method: str, device: DeviceLike) -> Shrunk:
    windows, adapter, shape = _upload_windows(x, device)
    covariances, intensities = _dspk.compute_shrunk_covariance(windows, method)
    return Shrunk(*map(adapter.download_array, (covariances.reshape(shape), intensities.reshape(shape[:-2]))))


def ledoit_wolf(x: Tensor, *, device: DeviceLike = None) -> Shrunk:
    """As scikit-learn's `ledoit_wolf`, for samples of shape (..., samples, channels). A `Recording` is loaded."""
    return _compute_shrunk_covariance(x, "ledoit-wolf", device)


def oas(x: Tensor, *, device: DeviceLike = None) -> Shrunk:
    """Oracle approximating shrinkage, as scikit-learn's `oas`, for samples of shape (..., samples, channels)."""
    if isinstance(x, Recording):
        adapter = HostArrayAdapter(device)
        matrix = adapter.upload_array(covariance(x, device=device)[None], get_real_type(x))
        return Shrunk(*(adapter.download_array(result)[0, ...] for result in _dspk.apply_oas(matrix, len(x))))
    return _compute_shrunk_covariance(x, "oas", device)


class CovarianceAccumulator:
    """The mean and covariance of any number of samples, added block by block.

    Blocks are reduced on the device and merged in float64. An accumulator references no device: it pickles, and
    `a + b` or `sum` gives the moments of the samples of both.
    """

    def __init__(self) -> None:
        self._moments = _dspk.Accumulator(0, b"", b"")

    @classmethod
    def _holding(cls, moments: _dspk.Accumulator) -> "CovarianceAccumulator":
        """Wraps `moments`. Pickles refer to this method by name."""
        accumulator = cls()
        accumulator._moments = moments
        return accumulator

    def add(self, x: Tensor, *, device: DeviceLike = None) -> "CovarianceAccumulator":
        """Adds samples of shape (samples, channels), and returns self. An error leaves it unchanged."""
        x, adapter = as_samples(x, device)
        # float32 represents 16-bit integers exactly.
        dtype = "float32" if get_sample_type(x) in ("int16", "uint16") else get_real_type(x)
        return self.merge(self._holding(_accumulate_blocks(x, adapter, dtype)))

    def merge(self, other: "CovarianceAccumulator") -> "CovarianceAccumulator":
        """Adds the samples of `other`, and returns self."""
        with get_update_lock():
            self._moments = self._moments.with_merged(other._moments)
        return self

    def __add__(self, other: "CovarianceAccumulator") -> "CovarianceAccumulator":
        if not isinstance(other, CovarianceAccumulator):
            return NotImplemented
        return self._holding(self._moments).merge(other)

    def __radd__(self, zero: int) -> "CovarianceAccumulator":
        return self._holding(self._moments) if zero == 0 else NotImplemented

    @property
    def n_samples(self) -> int:
        """The number of samples so far."""
        return self._moments.sample_count

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean of each channel."""
        return self._moments.mean

    @property
    def covariance(self) -> NDArray[np.float64]:
        """The covariance: centred, and divided by the sample count."""
        entries = self._moments.covariance
        return entries.reshape(2 * (math.isqrt(entries.size),))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._holding, (self._moments,)

    def __repr__(self) -> str:
        return f"<dspk.CovarianceAccumulator of {self.n_samples} samples of {self.mean.size} channels>"
