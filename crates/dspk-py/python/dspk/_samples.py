"""Validation of sample arrays, and their conversion to sources that are read in blocks."""

from typing import Any

import numpy as np

from ._arrays import HostArrayAdapter, Tensor, check_real, get_sample_type, select_adapter, to_numpy
from ._devices import DeviceLike
from ._dspk import MAX_CHANNELS, SampleSource
from ._overlap import check_no_overlap
from ._recording import Recording


def _format_transpose_hint(x: Tensor) -> str:
    return f"The shape must be (samples, channels): if {tuple(x.shape)} is transposed, pass the array's .T"


def check_orientation(x: Tensor, max_channel_count: int) -> None:
    """Raises ValueError if an array has more than `max_channel_count` columns, which are then probably its samples."""
    if x.shape[1] > max_channel_count and not isinstance(x, Recording):
        raise ValueError(f"more channels than samples. {_format_transpose_hint(x)}, and else skip_input_checks=True")


def as_samples(x: Tensor, device: DeviceLike, channel_count: int | None = None) -> tuple[Tensor, HostArrayAdapter]:
    """`x` as a lazy array of shape (samples, channels), and its adapter."""
    x, adapter = select_adapter(x, device, is_lazy=True)
    check_real(x)
    if len(x.shape) != 2 or x.shape[1] == 0:
        hint = ". Reshape your data with x[:, None] if it is one channel" if len(x.shape) == 1 else ""
        raise ValueError(f"expected samples of shape (samples, channels), got {tuple(x.shape)}{hint}")
    if x.shape[1] > MAX_CHANNELS:
        raise ValueError(f"{x.shape[1]} channels are over the limit of {MAX_CHANNELS}. {_format_transpose_hint(x)}")
    if channel_count is not None and x.shape[1] != channel_count:
        raise ValueError(f"expected samples of {channel_count} channels, got shape {tuple(x.shape)}")
    return x, adapter


def create_source(x: Tensor, adapter: HostArrayAdapter, sample_rate: float) -> SampleSource:
    """The source for `x`. That of a `Recording` has the file's sample rate and all stored columns."""
    if isinstance(x, Recording):
        return SampleSource.from_file(x._file)
    dtype = get_sample_type(x)

    def read_rows(start: int, stop: int) -> Any:
        return np.asarray(to_numpy(x[start:stop]), dtype)

    host_array = x if isinstance(x, np.ndarray) and x.dtype == dtype else None
    array = adapter.upload_array(x, dtype) if adapter.is_on_device else host_array
    return SampleSource((x.shape[0], x.shape[1]), dtype, sample_rate, array, read_rows)


def resolve_range(start: int, stop: int | None, sample_count: int) -> tuple[int, int]:
    stop = sample_count if stop is None else stop
    if not 0 <= start <= stop <= sample_count:
        raise ValueError(f"samples {start} to {stop} are not within a recording of {sample_count}")
    return start, stop


def prepare_output(out: Any, shape: tuple[int, int], int16_scale: float | None, x: Tensor) -> Any:
    """The NumPy array for a result: `out` after validation, or a new one."""
    dtype = np.dtype(np.float32 if int16_scale is None else np.int16)
    if out is None:
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype:
        raise ValueError(f"out must be a NumPy array of shape {shape} and type {dtype}")
    check_no_overlap(out, x)
    return out
