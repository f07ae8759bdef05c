"""Fitting and applying a whitener on a Dask cluster. These functions only build graphs.

A recording is a `Recording` or a memory map of a file that every worker can open, a Dask or Zarr array, or any other
object that supports slicing and pickling. Tasks are stateless, so Dask may repeat them when a worker is lost.
"""

import mmap
import operator
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
from dask.base import is_dask_collection
from dask.delayed import Delayed, delayed

from ._arrays import Tensor
from ._covariance import CovarianceAccumulator
from ._fit_plan import FitPlan
from ._pipeline import warn_of_saturation
from ._recording import Recording
from ._samples import as_samples
from ._whitener import Whitener

__all__ = ["fit", "transform"]


class _LazyArray:
    """An array of which each task reads only its slices. Dask would load an unwrapped one completely."""

    def __init__(self, recording: Tensor) -> None:
        samples, _ = as_samples(recording, None)
        self.shape, self.dtype = tuple(samples.shape), samples.dtype
        self._samples, self._file = samples, None
        if isinstance(recording, np.memmap) and recording.filename and recording.mode != "c":
            base_array: Any = recording
            while not isinstance(base_array.base, mmap.mmap):
                base_array = base_array.base
            offset = recording.ctypes.data - base_array.ctypes.data + base_array.offset
            self._samples, self._file = None, (os.fspath(recording.filename), offset, recording.strides)

    def __getitem__(self, rows: slice) -> Any:
        if self._file is not None:
            path, offset, strides = self._file
            return np.ndarray(self.shape, self.dtype, np.memmap(path, mode="r"), offset, strides)[rows]
        block = self._samples[rows]
        return block.compute(scheduler="synchronous") if is_dask_collection(block) else block


def _to_task_input(recording: Tensor) -> Tensor:
    return recording if isinstance(recording, Recording) else _LazyArray(recording)


def _clone_whitener(whitener: Whitener) -> Whitener:
    return type(whitener)(**whitener.get_params())


def _accumulate_partition(plan: FitPlan, recording: Tensor, index: int, count: int) -> CovarianceAccumulator:
    """The moments of partition `index` among `count` equal partitions of the plan's samples."""
    sample_count = sum(stop - start for start, stop in plan.stretches)
    # The partition's bounds, relative to the start of the current range.
    lower, upper, ranges = sample_count * index // count, sample_count * (index + 1) // count, []
    for start, stop in plan.stretches:
        if (overlap_start := start + max(lower, 0)) < (overlap_stop := min(start + upper, stop)):
            ranges.append((overlap_start, overlap_stop))
        lower, upper = lower - (stop - start), upper - (stop - start)
    return plan.accumulate(recording, ranges)


def _finish_fit(whitener: Whitener, plans: list[FitPlan], moments: CovarianceAccumulator) -> Whitener:
    for plan in plans[1:]:
        plans[0]._check_same_recipe(plan)
    return _clone_whitener(whitener).finish(plans[0], moments)


def fit(whitener: Whitener, recordings: Tensor | Sequence[Tensor], *, parts: int = 8) -> Delayed:
    """A fitted copy of `whitener`, from one recording or from a list of those of one probe.

    One task screens each recording, and `parts` tasks compute its covariance. Their results are merged in a fixed
    order, so the matrix does not depend on the scheduling.
    """
    recording_list = recordings if isinstance(recordings, list | tuple) else [recordings]
    if parts < 1 or not recording_list:
        raise ValueError(f"a fit needs at least one recording and one part, not {len(recording_list)} and {parts}")
    unfitted, plans, moments = delayed(_clone_whitener(whitener)), [], []
    for recording in recording_list:
        samples = delayed(_to_task_input(recording))
        plans.append(delayed(Whitener.plan)(unfitted, samples))
        moments += [delayed(_accumulate_partition)(plans[-1], samples, index, parts) for index in range(parts)]
    while len(moments) > 1:
        pairs = [moments[index : index + 2] for index in range(0, len(moments), 2)]
        moments = [delayed(operator.add)(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    fitted: Delayed = delayed(_finish_fit)(unfitted, plans, moments[0])
    return fitted


def _transform_chunk(whitener: Whitener, recording: Tensor, start: int, stop: int, scale: float | None) -> Tensor:
    chunk, saturated_count = whitener.pipeline()._compute_output(recording, start, stop, scale, None, whitener.device)
    # On a worker, `distributed.warn` forwards the warning to the clients.
    warn_of_saturation(saturated_count, np.int16, "int16_scale", sys.modules.get("distributed", warnings).warn)
    return chunk


def transform(
    whitener: Whitener, recording: Tensor, *, chunk_samples: int = 240_000, int16_scale: float | None = None
) -> dask.array.Array:
    """The whitened recording as a lazy Dask array, in chunks of `chunk_samples`. See `Whitener.transform`."""
    if chunk_samples < 1:
        raise ValueError(f"chunk_samples must be at least 1, not {chunk_samples}")
    samples = _to_task_input(recording)
    sample_count, channel_count = samples.shape[0], len(whitener._fit.pipeline._map_columns(samples))
    inputs, dtype = (delayed(whitener), delayed(samples)), "float32" if int16_scale is None else "int16"
    chunks = []
    for start in range(0, max(sample_count, 1), chunk_samples):
        stop = min(start + chunk_samples, sample_count)
        task = delayed(_transform_chunk)(*inputs, start, stop, int16_scale)
        chunks.append(dask.array.from_delayed(task, (stop - start, channel_count), dtype))
    result: dask.array.Array = dask.array.concatenate(chunks)
    return result
