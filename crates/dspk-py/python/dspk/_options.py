"""Encoding of per-channel options for the extension module."""

import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import to_numpy
from ._dspk import check_position_unit

#: The JSON form of one channel of a probe.
Channel = dict[str, Any]

# Samples without a rate are screened in windows of 600 samples, as at this rate.
NOMINAL_RATE = 30_000.0

MICROMETRES_PER_UNIT = {"um": 1.0, "mm": 1e3, "m": 1e6}

_DEFAULT_CHANNEL = {
    "position": None,
    "shank": 0,
    "kind": 0,
    "excluded": False,
    "delay": 0.0,
    "microvolts_per_count": None,
}


def is_same_rate(sample_rate: float, reference_rate: float) -> bool:
    return abs(sample_rate / reference_rate - 1) < 1e-3


def _to_json_value(value: Any) -> Any:
    """Converts an array, a NumPy scalar, a range or a set."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False, default=_to_json_value)
    except ValueError:
        raise ValueError("an option is NaN or infinite") from None


def materialize_iterators(value: Any) -> Any:
    """`value` with each iterator in it read into a list, so that it can be reused. Else `value` itself."""
    if isinstance(value, Iterator) or (
        isinstance(value, list | tuple) and any(isinstance(item, Iterator) for item in value)
    ):
        return [materialize_iterators(item) for item in value]
    return value


def _to_channel_array(name: str, values: Any, count: int) -> Any:
    values = to_numpy(values)
    if values.shape[:1] != (count,):
        raise ValueError(f"{name} must have one entry for each of the {count} channels, not shape {values.shape}")
    return values


def encode_labels(name: str, values: Any, count: int) -> list[int]:
    """Labels of any type as integers. Non-negative integers are unchanged, so that reports show them."""
    values = _to_channel_array(name, values, count)
    is_encoded = values.dtype.kind in "iu" and values.min() >= 0
    return list((values if is_encoded else np.unique(values, return_inverse=True)[1]).tolist())


def _normalise_positions(positions: Any, count: int, skip_input_checks: bool) -> list[list[float]]:
    """Pads positions of one to three coordinates to three."""
    coordinates = _to_channel_array("positions", positions, count).astype(float).reshape(count, -1)
    if not 1 <= coordinates.shape[1] <= 3:
        raise ValueError(f"a position has one to three coordinates, not {coordinates.shape[1]}")
    padded: list[list[float]] = np.pad(coordinates, ((0, 0), (0, 3 - coordinates.shape[1]))).tolist()
    if not skip_input_checks:
        check_position_unit(padded)
    return padded


def _is_mask(values: NDArray[Any], channel_count: int) -> bool:
    """Whether `values` is boolean, or has only 0 and 1 and cannot be a list of distinct indices."""
    if values.dtype == bool:
        return True
    is_binary = bool(((values == 0) | (values == 1)).all())
    return is_binary and (values.size > 2 or (values.size == channel_count == 2 and values[0] == values[1]))


def select_channels(name: str, selection: Any, channel_count: int) -> Sequence[int]:
    """The indices that the parameter `name` gives as a list, or as a boolean or 0/1 mask. None selects all."""
    if selection is None:
        return range(channel_count)
    values = np.asarray(to_numpy(selection) if hasattr(selection, "shape") else list(selection))
    if _is_mask(values, channel_count):
        return list(np.flatnonzero(_to_channel_array(f"the mask in {name}", values, channel_count)).tolist())
    if not np.isin(values, range(channel_count)).all():
        raise ValueError(f"{name} must list channels from 0 to {channel_count - 1}, not {values.tolist()}")
    return list(values.astype(int).ravel().tolist())


def _normalise_gains(gains: Any, count: int) -> list[float]:
    values = _to_channel_array("gains", np.full(count, gains) if np.ndim(gains) == 0 else gains, count).astype(float)
    if (invalid := np.flatnonzero(~(np.isfinite(values) & (values > 0)))).size:
        raise ValueError(f"gains must be finite and positive, but channel {invalid[0]} has {values[invalid[0]]}")
    return list(values.tolist())


def create_channels(count: int) -> list[Channel]:
    """`count` channels without metadata."""
    return [_DEFAULT_CHANNEL | {"column": column} for column in range(count)]


def build_probe(defaults: list[Channel], *, skip_input_checks: bool = False, **options: Any) -> dict[str, Any]:
    """The probe of the `channels` among `defaults`.

    `exclude` adds to their excluded channels. `positions`, `shanks`, `kinds`, `delays` and `gains` are overrides.
    """
    channels = [defaults[index].copy() for index in select_channels("channels", options.get("channels"), len(defaults))]
    if (count := len(channels)) == 0:
        raise ValueError("the probe has no channels")
    encoders: dict[tuple[str, str], Any] = {
        ("positions", "position"): lambda values: _normalise_positions(values, count, skip_input_checks),
        ("shanks", "shank"): lambda values: encode_labels("shanks", values, count),
        ("kinds", "kind"): lambda values: encode_labels("kinds", values, count),
        ("delays", "delay"): lambda values: _to_channel_array("delays", values, count),
        ("gains", "microvolts_per_count"): lambda values: _normalise_gains(values, count),
    }
    for (name, field), encode_values in encoders.items():
        if options.get(name) is not None:
            for channel, value in zip(channels, encode_values(options[name]), strict=True):
                channel[field] = value
    for index in () if options.get("exclude") is None else select_channels("exclude", options["exclude"], count):
        channels[index]["excluded"] = True
    return {"channels": channels}


def to_index_lists(lists: Iterable[Iterable[int]]) -> list[list[int]]:
    """Channel index lists from lists, from the rows of an array padded with -1, or from an adjacency matrix."""
    entries = [list(row) for row in (lists.tolist() if hasattr(lists, "tolist") else lists)]
    if all(len(row) == len(entries) and _is_mask(np.asarray(row), len(entries)) for row in entries):
        return [np.flatnonzero(row).tolist() for row in entries]
    rows = [[operator.index(entry) for entry in row] for row in entries]
    if any(entry < -1 for row in rows for entry in row):
        raise ValueError("every neighbour must be a channel index or -1")
    return [[entry for entry in row if entry >= 0] for row in rows]
