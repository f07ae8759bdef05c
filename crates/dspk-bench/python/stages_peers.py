"""The fastest known implementations of each stage in torch, CuPy and SciPy.

Each gets float32 samples in its fastest layout, and is planned before timing.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.sparse
import torch
from numpy.typing import NDArray
from timing import CORE_COUNT

Operation = tuple[str, Any]
Calls = dict[str, Callable[[], object]]
Array = NDArray[Any]


class Peers(ABC):
    def plan_operation(self, kind: str, argument: Any) -> Calls:
        if kind == "sections":
            return self.plan_iir(np.array(argument, np.float32))
        if kind == "taps":
            return self.plan_fir(np.array(argument, np.float32))
        if kind == "resample":
            max_factor = max(argument)
            taps = scipy.signal.firwin(20 * max_factor + 1, 1 / max_factor, window=("kaiser", 5.0))
            return self.plan_resampling(taps.astype(np.float32), *argument)
        if kind == "matrix":
            return self.plan_matrix(np.array(argument, np.float32).reshape(round(len(argument) ** 0.5), -1))
        centre, lists = argument
        if centre == "median":
            return self.plan_median(lists)
        matrix = np.eye(len(lists), dtype=np.float32)
        for row, neighbours in zip(matrix, lists, strict=True):
            row[neighbours] -= 1 / len(neighbours)
        return self.plan_matrix(matrix)

    @abstractmethod
    def plan_iir(self, sections: Array) -> Calls: ...

    @abstractmethod
    def plan_fir(self, taps: Array) -> Calls: ...

    @abstractmethod
    def plan_resampling(self, taps: Array, up: int, down: int) -> Calls: ...

    @abstractmethod
    def plan_median(self, lists: list[list[int]]) -> Calls: ...

    @abstractmethod
    def plan_matrix(self, matrix: Array) -> Calls: ...


class GpuPeers(Peers):
    def __init__(self, block: Array) -> None:
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        self.cupy, self.signal = map(importlib.import_module, ["cupy", "cupyx.scipy.signal"])
        self.rows = torch.from_numpy(block).cuda()
        self.traces = self.rows.T.contiguous()
        self.cupy_view = self.cupy.from_dlpack(self.traces)
        self.fft_len = scipy.fft.next_fast_len(len(block) + 1024, real=True)

    def plan_fft(self, response: Array) -> Calls:
        """The padding is too short for a narrow notch, which would wrap around, but it favours the peer."""
        gains = torch.from_numpy(response.astype(np.float32)).cuda()
        return {
            "torch FFT": lambda: torch.fft.irfft(torch.fft.rfft(self.traces, self.fft_len).mul_(gains), self.fft_len)
        }

    def plan_iir(self, sections: Array) -> Calls:
        response = scipy.signal.sosfreqz(sections, 2 * np.pi * np.fft.rfftfreq(self.fft_len))[1]
        sos = self.cupy.asarray(sections)
        direct: Calls = {"CuPy sosfiltfilt": lambda: self.signal.sosfiltfilt(sos, self.cupy_view)}
        return self.plan_fft(np.abs(response) ** 2) | direct

    def plan_fir(self, taps: Array) -> Calls:
        kernel = self.cupy.asarray(taps)[None]
        overlap_add: Calls = {"CuPy oaconvolve": lambda: self.signal.oaconvolve(self.cupy_view, kernel, "same", axes=1)}
        return self.plan_fft(np.abs(np.fft.rfft(taps, self.fft_len))) | self.plan_convolution(taps, 1, 1) | overlap_add

    def plan_convolution(self, taps: Array, up: int, down: int) -> Calls:
        """One output channel for each phase, which are then interleaved."""
        width = (len(taps) + (up - 1) * down) // up + 1
        indices = np.arange(up)[:, None] * down + len(taps) - 1 - np.arange(width) * up
        phases = np.where((indices >= 0) & (indices < len(taps)), taps.take(indices, mode="clip"), 0)
        weights, channel_count = torch.from_numpy(phases[:, None]).cuda(), len(self.traces)
        repeated = weights.repeat(channel_count, 1, 1)

        def convolve(signal: torch.Tensor, kernel: torch.Tensor, groups: int) -> torch.Tensor:
            result = torch.conv1d(signal, kernel, stride=down, padding=width // 2, groups=groups)
            return result.view(channel_count, up, -1).mT.reshape(channel_count, -1)

        return {
            "torch conv1d": lambda: convolve(self.traces[:, None], weights, 1),
            "torch grouped conv1d": lambda: convolve(self.traces[None], repeated, channel_count),
        }

    def plan_resampling(self, taps: Array, up: int, down: int) -> Calls:
        kernel = self.cupy.asarray(taps)
        direct: Calls = {"CuPy upfirdn": lambda: self.signal.upfirdn(kernel, self.cupy_view, up, down)}
        return self.plan_convolution(taps, up, down) | direct

    def plan_median(self, lists: list[list[int]]) -> Calls:
        channel_groups = [
            [channel for channel, neighbours in enumerate(lists) if len(neighbours) == size]
            for size in {*map(len, lists)}
        ]
        groups = [
            (torch.tensor(centres).cuda(), torch.tensor([lists[i] for i in centres]).cuda().T)
            for centres in channel_groups
        ]

        def select_by_exchanges(neighbour_indices: torch.Tensor) -> torch.Tensor:
            values = [self.traces[neighbours] for neighbours in neighbour_indices]
            for end in range(len(values) - 1, (len(values) - 3) // 2, -1):
                for i in range(end):
                    values[i : i + 2] = torch.minimum(*values[i : i + 2]), torch.maximum(*values[i : i + 2])
            return values[(len(values) - 1) // 2].lerp(values[len(values) // 2], 0.5)

        def subtract_median(compute_median: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            result = self.traces.clone()
            for centres, neighbour_indices in groups:
                result.index_add_(0, centres, compute_median(neighbour_indices), alpha=-1)
            return result

        return {
            "torch median": lambda: subtract_median(lambda indices: self.traces[indices].median(0).values),
            "torch minimum and maximum": lambda: subtract_median(select_by_exchanges),
        }

    def plan_matrix(self, matrix: Array) -> Calls:
        dense = torch.from_numpy(matrix).cuda()
        sparse = dense.to_sparse_csr()
        return {
            "torch matmul": lambda: self.rows @ dense.T,
            "torch matmul, transposed": lambda: dense @ self.traces,
            "torch CSR": lambda: sparse @ self.traces,
        }


class CpuPeers(Peers):
    """SciPy releases the GIL, so one thread per core processes a partition of the block."""

    def __init__(self, block: Array) -> None:
        self.pool, self.rows = ThreadPoolExecutor(CORE_COUNT), block
        self.channel_parts = [np.ascontiguousarray(part) for part in np.array_split(block.T, CORE_COUNT)]
        self.time_parts = [np.ascontiguousarray(part.T) for part in np.array_split(block, CORE_COUNT)]

    def plan_map(self, parts: list[Array], function: Callable[[Array], object]) -> Callable[[], object]:
        return lambda: list(self.pool.map(function, parts))

    def plan_iir(self, sections: Array) -> Calls:
        return {"sosfiltfilt": self.plan_map(self.channel_parts, lambda part: scipy.signal.sosfiltfilt(sections, part))}

    def plan_fir(self, taps: Array) -> Calls:
        functions: dict[str, Callable[[Array], object]] = {
            "oaconvolve": lambda part: scipy.signal.oaconvolve(part, taps[None], "same", axes=1),
            "convolve1d": lambda part: scipy.ndimage.convolve1d(part, taps, mode="constant"),
        }
        return {name: self.plan_map(self.channel_parts, function) for name, function in functions.items()}

    def plan_resampling(self, taps: Array, up: int, down: int) -> Calls:
        def resample(part: Array) -> object:
            return scipy.signal.upfirdn(taps, part, up, down)

        return {"upfirdn": self.plan_map(self.channel_parts, resample)}

    def plan_median(self, lists: list[list[int]]) -> Calls:
        def subtract_medians(part: Array) -> object:
            return [trace - np.median(part[neighbours], axis=0) for trace, neighbours in zip(part, lists, strict=True)]

        return {"NumPy median": self.plan_map(self.time_parts, subtract_medians)}

    def plan_matrix(self, matrix: Array) -> Calls:
        sparse = scipy.sparse.csr_array(matrix)
        return {"CSR": self.plan_map(self.time_parts, lambda part: sparse @ part), "BLAS": lambda: self.rows @ matrix.T}
