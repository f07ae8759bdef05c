"""Statistics, peaks, waveforms and components in torch, CuPy and NumPy, each tuned for speed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import inputs
import numpy as np
import scipy.linalg
import torch
from numpy.typing import NDArray
from timing import CORE_COUNT

Array = Any
Implementations = dict[str, list[Callable[[], Array]]]
NORMAL_MAD = 0.6744897501960817
EXCLUSION_LEN, PRE_PEAK_LEN, WAVEFORM_LEN, COMPONENT_COUNT, RADIUS = 30, 21, 60, 5, 50.0


class Peer:
    """The code common to the three libraries. Each implementation of an operation returns an array to checksum."""

    def __init__(self, name: str, xp: Any, upload: Callable[[Any], Array], block: NDArray[np.float32]) -> None:
        self.name, self.xp, self.x = name, xp, upload(block)
        positions = inputs.generate_positions(block.shape[1])
        is_neighbour = np.linalg.norm(positions[:, None] - positions, axis=-1) <= RADIUS
        order = (~is_neighbour).argsort(axis=1, kind="stable")[:, : is_neighbour.sum(1).max()]
        self.is_neighbour = upload(is_neighbour)
        self.neighbours = upload(np.where(np.take_along_axis(is_neighbour, order, 1), order, -1))
        self.ramp = upload(np.arange(len(block)))
        self.thresholds = upload(-5 * (compute_mad(np, block.T.copy()) / NORMAL_MAD).astype(np.float32))
        self.times, self.channels = self.detect_exclusive()
        self.channel_indices = self.neighbours[self.channels]
        self.waveforms = self.cut_waveforms(self.times, self.channels)

    def get_implementations(self) -> Implementations:
        return {
            "by_channel": [lambda: self.x[self.detect_by_channel()]],
            "exclusive": [lambda: self.x[self.detect_exclusive()]],
            "waveforms": [lambda: self.cut_waveforms(self.times, self.channels)],
            "components": [self.project_components],
        }

    def wait_for_result(self, result: Array, should_download: bool) -> None:
        if should_download:
            result.cpu() if isinstance(result, torch.Tensor) else result.get()
        else:
            torch.cuda.synchronize()

    def find_crossings(self) -> Array:
        return self.xp.where((self.x <= self.thresholds).ravel())[0]

    def find_troughs(self) -> tuple[Array, Array, Array]:
        """The block is zero at both ends, so no index is out of bounds."""
        indices, flat, channel_count = self.find_crossings(), self.x.ravel(), self.x.shape[1]
        values = flat[indices]
        indices = indices[(values < flat[indices - channel_count]) & (values <= flat[indices + channel_count])]
        return indices // channel_count, indices % channel_count, flat[indices]

    def detect_by_channel(self) -> tuple[Array, Array]:
        times, channels, values = self.find_troughs()
        windows = self.x[times[:, None] - EXCLUSION_LEN + self.ramp[: 2 * EXCLUSION_LEN + 1], channels[:, None]]
        peaks = self.xp.where((windows.argmin(1) == EXCLUSION_LEN) & (values < self.thresholds[channels]))[0]
        return times[peaks], channels[peaks]

    def detect_exclusive(self) -> tuple[Array, Array]:
        times, channels, values = self.find_troughs()
        ratios, first = values / self.thresholds[channels], self.xp.searchsorted(times, times - EXCLUSION_LEN)
        window_len = int((self.xp.searchsorted(times, times + EXCLUSION_LEN + 1) - first).max())
        competitors = (first[:, None] + self.ramp[:window_len]).clip(0, len(times) - 1)
        lags, ratio = times[competitors] - times[:, None], ratios[competitors]
        is_stronger = (ratio > ratios[:, None]) | ((ratio == ratios[:, None]) & (lags < 0))
        is_adjacent = (lags <= EXCLUSION_LEN) & self.is_neighbour[channels[:, None], channels[competitors]]
        peaks = self.xp.where(~(is_stronger & is_adjacent).any(1))[0]
        return times[peaks], channels[peaks]

    def cut_waveforms(self, times: Array, channels: Array) -> Array:
        channel_indices = self.neighbours[channels][:, :, None]
        rows = (times[:, None] - PRE_PEAK_LEN + self.ramp[:WAVEFORM_LEN])[:, None]
        return self.x[rows, channel_indices] * (channel_indices >= 0)

    def project_components(self) -> Array:
        """Pads each channel's waveforms to one length, for batched products."""
        xp, channel_indices = self.xp, self.channel_indices.ravel()
        order = channel_indices.argsort()
        starts = xp.searchsorted(channel_indices[order], self.ramp[: self.x.shape[1] + 1])
        counts = starts[1:] - starts[:-1]
        slots = self.ramp[: int(counts.max())]
        members, is_present = order[(starts[:-1, None] + slots).clip(0, len(order) - 1)], slots < counts[:, None]
        groups = self.waveforms.reshape(-1, WAVEFORM_LEN)[members] * is_present[..., None]
        means = groups.sum(1)[:, None] / is_present.sum(1, dtype=xp.float32)[:, None, None]
        groups = (groups - means) * is_present[..., None]
        return groups @ xp.linalg.eigh(groups.swapaxes(1, 2) @ groups)[1][..., -COMPONENT_COUNT:]


def compute_mad(xp: Any, rows: Array) -> Array:
    return xp.median(abs(rows - xp.median(rows, axis=1, keepdims=True)), axis=1)


class Torch(Peer):
    def __init__(self, block: NDArray[np.float32]) -> None:
        super().__init__("torch", torch, lambda array: torch.from_numpy(array).cuda(), block)

    def get_implementations(self) -> Implementations:
        x, rank = self.x, round(0.9 * len(self.x))

        def compute_rms() -> Array:
            variance, mean = torch.var_mean(x, 0, correction=0)
            return (variance + mean**2).sqrt()

        def compute_noise_levels() -> Array:
            """torch takes the lower of the two middle values, which is cheaper than their mean."""
            rows = x.T.contiguous()
            return (rows - rows.median(1, keepdim=True)[0]).abs_().median(1)[0] / NORMAL_MAD

        return super().get_implementations() | {
            "levels": [compute_rms, lambda: (x.mean(0), torch.linalg.vector_norm(x, dim=0) / len(x) ** 0.5)[1]],
            "quantile": [
                lambda: x.T.contiguous().kthvalue(rank)[0],
                lambda: x.T.contiguous().topk(len(x) - rank + 1, sorted=False)[0].amin(1),
            ],
            "noise": [compute_noise_levels],
        }


class CuPy(Peer):
    def __init__(self, block: NDArray[np.float32]) -> None:
        cupy = import_module("cupy")
        super().__init__("CuPy", cupy, cupy.asarray, block)

    def get_implementations(self) -> Implementations:
        x, xp = self.x, self.xp
        return super().get_implementations() | {
            "levels": [lambda: (x.mean(0), xp.sqrt((x * x).mean(0)))[1]],
            "quantile": [lambda: xp.quantile(x, 0.9, axis=0)],
            "noise": [lambda: compute_mad(xp, x.T.copy()) / NORMAL_MAD],
        }


class NumPy(Peer):
    """Uses one thread per core."""

    def __init__(self, block: NDArray[np.float32]) -> None:
        self.pool = ThreadPoolExecutor(CORE_COUNT)
        super().__init__(type(self).__name__, np, np.asarray, block)

    def wait_for_result(self, result: Array, should_download: bool) -> None:
        pass

    def map_partitions(self, count: int, function: Callable[[slice], Array], partition_count: int = 0) -> list[Array]:
        step = -(-count // (partition_count or CORE_COUNT))
        return list(self.pool.map(function, [slice(start, start + step) for start in range(0, count, step)]))

    def get_implementations(self) -> Implementations:
        x = self.x

        def compute_rms() -> Array:
            sums = self.map_partitions(len(x), lambda rows: [x[rows].sum(0), np.einsum("ij,ij->j", x[rows], x[rows])])
            return np.sqrt(np.sum(sums, axis=0)[1] / len(x))

        def map_strips(statistic: Callable[[Array], Array]) -> Array:
            strips = self.map_partitions(x.shape[1], lambda strip: statistic(x[:, strip].copy().T.copy()), 48)
            return np.concatenate(strips)

        return super().get_implementations() | {
            "levels": [compute_rms],
            "quantile": [lambda: map_strips(lambda rows: np.quantile(rows, 0.9, axis=1, overwrite_input=True))],
            "noise": [lambda: map_strips(lambda rows: compute_mad(np, rows) / NORMAL_MAD)],
            "components": [self.project_components, self.project_each_channel],
        }

    def find_crossings(self) -> Array:
        def scan_rows(rows: slice) -> Array:
            return np.flatnonzero(self.x[rows] <= self.thresholds) + rows.start * self.x.shape[1]

        return np.concatenate(self.map_partitions(len(self.x), scan_rows))

    def cut_waveforms(self, times: Array, channels: Array) -> Array:
        parts = self.map_partitions(len(times), lambda part: Peer.cut_waveforms(self, times[part], channels[part]))
        return np.concatenate(parts)

    def project_each_channel(self) -> Array:
        def project_channel(members: Array) -> Array:
            group = self.waveforms.reshape(-1, WAVEFORM_LEN)[members]
            group -= group.mean(0)
            index_range = [WAVEFORM_LEN - COMPONENT_COUNT, WAVEFORM_LEN - 1]
            return group @ scipy.linalg.eigh(group.T @ group, subset_by_index=index_range)[1]

        order = self.channel_indices.argsort(axis=None)
        offsets = np.searchsorted(self.channel_indices.ravel()[order], np.arange(self.x.shape[1]))
        return np.concatenate(list(self.pool.map(project_channel, np.split(order, offsets)[1:])))


class SpikeInterface(NumPy):
    """SpikeInterface's two detectors, on chunks in threads."""

    def get_implementations(self) -> Implementations:
        detectors = import_module("spikeinterface.sortingcomponents.peak_detection").detect_peak_methods
        recording = import_module("spikeinterface.core").NumpyRecording(self.x, inputs.SAMPLE_RATE)
        recording.set_dummy_probe_from_locations(inputs.generate_positions(self.x.shape[1]))

        def plan_detector(method: str) -> Callable[[], Array]:
            detector = detectors[method](recording, noise_levels=self.thresholds / -5)
            margin = detector.get_margin()

            def search_rows(rows: slice) -> Array:
                chunk = self.x[rows.start : rows.stop + 2 * margin]
                return detector.compute(chunk, 0, len(chunk), 0, margin)[0]["amplitude"]

            return lambda: np.concatenate(self.map_partitions(len(self.x) - 2 * margin, search_rows, 32))

        return {"by_channel": [plan_detector("by_channel")], "exclusive": [plan_detector("locally_exclusive")]}
