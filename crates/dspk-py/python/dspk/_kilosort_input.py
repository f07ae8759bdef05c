"""The samples that Kilosort4 multiplies by W, and a fitted whitener's matrix for them."""

import functools
import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._events import levels
from ._options import select_channels
from ._pipeline import Pipeline
from ._whiten_options import decode_neighbourhood, renumber_lists
from ._whitener import Whitener

# A child of Kilosort's logger, so that its messages reach kilosort4.log.
_logger = logging.getLogger("kilosort.dspk")

# The RMS difference between the outputs of two matrices, in whitened units, up to which they count as equivalent.
_MAX_OUTPUT_DIFFERENCE = 0.1

# With fewer, the sampling error of a global W alone would approach that difference.
_MIN_SAMPLES_PER_CHANNEL = 50

# Adjacent blocks of a fit read the same batch.
_CACHED_BATCH_COUNT = 4


def select_device(reader: Any) -> Any:
    """The GPU of Kilosort's `reader`, or None for dspk's default device."""
    return reader.device if torch.device(reader.device).type == "cuda" else None


class FilteredBatches:
    """The batches `batch_indices` of Kilosort's `reader`, without padding, as one lazy recording."""

    dtype = np.dtype(np.float32)

    def __init__(self, reader: Any, batch_indices: range) -> None:
        self._reader, self.batch_indices, self._batch_length = reader, batch_indices, int(reader.NT)
        sample_count = sum(self._count_samples(index) for index in batch_indices)
        self.shape = (sample_count, len(reader.chan_map))
        self._read_to_host = functools.lru_cache(_CACHED_BATCH_COUNT)(
            lambda index: self.read_batch(index).numpy(force=True)
        )

    def _count_samples(self, batch_index: int) -> int:
        offset = batch_index * self._reader.batch_downsampling * self._batch_length
        return min(self._batch_length, int(self._reader.n_samples - offset))

    def read_batch(self, batch_index: int) -> Any:
        """One batch on the reader's device, with shape (samples, channels)."""
        padded = self._reader.padded_batch_to_torch(batch_index)
        return padded[:, self._reader.nt : self._reader.nt + self._count_samples(batch_index)].T.contiguous()

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        start, stop, _ = rows.indices(self.shape[0])
        chunks = [
            self._read_to_host(self.batch_indices[offset // self._batch_length])[max(start - offset, 0) : stop - offset]
            for offset in range(start - start % self._batch_length, stop, self._batch_length)
        ]
        return np.concatenate(chunks)


def _match_channels(whitener: Whitener, reader: Any, positions: NDArray[Any]) -> NDArray[np.int64]:
    """For each channel that Kilosort sorts, its index in `whitener`, or -1 if the kilosort4 preset dropped it."""
    channels = whitener._fit.conditioning["probe"]["channels"]
    indices_by_column = {channel["column"]: index for index, channel in enumerate(channels)}
    stored_count = whitener._fit.stored_channel_count
    input_columns = whitener._fit.origin.recording_columns or range(stored_count)
    declared_columns = [input_columns[i] for i in select_channels("channels", whitener.channels, len(input_columns))]
    # The whitener was fitted either on Kilosort's file, or on a copy of the sorted channels in Kilosort's order.
    column_orders = [np.asarray(reader.chan_map).tolist()] if stored_count == reader.n_chan_bin else []
    if not column_orders or stored_count == len(positions):
        column_orders += [list(indices_by_column), list(declared_columns)]
    known_columns = set(declared_columns if whitener.report_["preset"] == "kilosort4" else indices_by_column)
    candidates = [
        np.array([indices_by_column.get(column, -1) for column in columns])
        for columns in column_orders
        if len(columns) == len(positions) and known_columns.issuperset(columns)
    ]
    if not candidates:
        raise ValueError(
            f"the whitener has {len(channels)} of {stored_count} stored channels, but Kilosort sorts "
            f"{len(positions)} of {reader.n_chan_bin}: fit it on every channel of the probe's chanMap"
        )
    whitener_positions = np.array([channel["position"] or [0.0] * 3 for channel in channels])[:, :2]

    def compute_position_error(indices: NDArray[np.int64]) -> float:
        # Probe files differ in their origin.
        return float((whitener_positions[indices] - positions)[indices >= 0].std(axis=0).sum())

    return min(candidates, key=compute_position_error)


def _list_fitted_ranges(report: dict[str, Any]) -> list[tuple[int, int]]:
    """The `stretches` of a fit's `report`, without the samples that it omitted or marked invalid on any channel."""
    omitted = report["left_out"] + report["invalid_samples"]["periods"]
    events = [(each[edge], step) for each in report["stretches"] for edge, step in (("start", 1), ("end", -1))]
    events += [(each[edge], step) for each in omitted for edge, step in (("start", -1), ("end", 1))]
    bounds, steps = zip(*sorted(events), strict=True)
    ranges = zip(bounds, bounds[1:], np.cumsum(steps), strict=False)
    return [(start, stop) for start, stop, depth in ranges if depth > 0 and start < stop]


def _select_fit_samples(whitener: Whitener, reader: Any, sample_count: int) -> list[tuple[int, int]] | None:
    """The ranges that `whitener` was fitted on, counted from Kilosort's `tmin`, if it sorts enough of them.

    Kilosort's filter hides flat and saturated samples from a new screening.
    """
    if whitener._fit.conditioning["layout"]["samples"] != reader.total_samples or reader.batch_downsampling != 1:
        return None
    ranges = np.clip(np.reshape(_list_fitted_ranges(whitener.report_), (-1, 2)) - reader.imin, 0, sample_count)
    if np.diff(ranges).sum() < _MIN_SAMPLES_PER_CHANNEL * len(reader.chan_map):
        return None
    return [(start, stop) for start, stop in ranges.tolist() if start < stop]


def _refit_whitener(whitener: Whitener, reader: Any, batches: FilteredBatches, indices: NDArray[np.int64]) -> Whitener:
    """A fit to Kilosort's filtered batches with the recipe of `whitener`. `indices` is from `_match_channels`."""
    conditioning, report = whitener._fit.conditioning, whitener.report_
    columns = np.flatnonzero(np.isin(indices, conditioning["live"]))
    channels = [conditioning["probe"]["channels"][index] for index in indices[columns]]
    neighbourhood = decode_neighbourhood(report["neighbourhood"])
    if isinstance(neighbourhood.get("neighbors"), list):
        neighbourhood["neighbors"] = renumber_lists(neighbourhood["neighbors"], indices[columns].tolist())
    return Whitener(
        reader.fs,
        None if channels[0]["position"] is None else [channel["position"] for channel in channels],
        preset=None if report["preset"] == "standard" else report["preset"],
        highpass=None,
        reference=None,
        covariance=report["covariance"],
        epsilon=report["epsilon"] * (reader.scale or 1.0) ** 2,
        channels=columns,
        shanks=[channel["shank"] for channel in channels],
        kinds=[channel["kind"] for channel in channels],
        fit_samples=_select_fit_samples(whitener, reader, batches.shape[0]),
        skip_input_checks=True,
        device=select_device(reader) or whitener.device,
        **neighbourhood,
    ).fit(batches)


def adapt_matrix(whitener: Whitener, reader: Any, positions: NDArray[Any]) -> NDArray[np.float32]:
    """The W of `whitener` for the channels of Kilosort's `reader` if it whitens them, and else that of a refit.

    The outputs are compared, not the settings: even with equal settings, Kilosort subtracts its median before the
    filter and dspk after it, and the whitener may come from samples in another unit.
    """
    indices = _match_channels(whitener, reader, positions)
    # Index -1 selects the padding.
    matrix = np.pad(whitener.components_, (0, 1))[np.ix_(indices, indices)] / np.float32(abs(reader.scale or 1.0))
    batches = FilteredBatches(reader, range(max(reader.n_batches, 1)))
    refit = _refit_whitener(whitener, reader, batches, indices)
    columns = np.asarray(refit.channels)
    refit_matrix = np.zeros_like(matrix)
    refit_matrix[np.ix_(columns, columns)] = refit.components_
    difference = Pipeline().mix(matrix - refit_matrix)
    ranges = _list_fitted_ranges(refit.report_) or None
    max_difference = levels(batches, pipeline=difference, stretches=ranges, device=refit.device).rms.max()
    if max_difference <= _MAX_OUTPUT_DIFFERENCE:
        _logger.info("Using the whitener's W.")
        return matrix
    _logger.info("Using a W refitted to Kilosort's batches: the whitener's output differs by %.2g σ.", max_difference)
    return refit_matrix
