"""Mapping of a fit's stored columns to another input: a file's rows have sync channels that its slices lack."""

import json
from typing import NamedTuple, TypeVar

from . import _dspk
from ._arrays import Tensor
from ._recording import Recording

Fit = TypeVar("Fit", _dspk.FitPlan, _dspk.Whitener)


class FitOrigin(NamedTuple):
    """The input of a fit. Pickles and saved whiteners store these fields."""

    has_sample_rate: bool = True
    #: Whether it was a `Recording` or the command's input, and not an array.
    is_file: bool = False
    #: The `columns` of that `Recording`.
    recording_columns: list[int] | None = None
    #: Whether a `Recording` must have the fit's positions and gains.
    checks_probe: bool = True


def map_columns(origin: FitOrigin, stored_count: int, columns: list[int], x: Tensor) -> list[int]:
    """The column in the stored rows of `x` for each of `columns`, which index the fit's `stored_count` columns."""
    if isinstance(x, Recording):
        if stored_count == x.shape[1] and not origin.is_file:
            return list(x.columns[columns].tolist())
        if stored_count != x.stored_channels:
            raise ValueError(f"the fit is for {stored_count} stored channels, but {x.path} has {x.stored_channels}")
        return columns
    # Without `recording_columns`, the order of a slice's channels is unambiguous only if it is the file's.
    slice_columns = origin.recording_columns or (columns if origin.is_file and columns == sorted(columns) else [])
    if x.shape[1] == len(slice_columns):
        indices = {column: index for index, column in enumerate(slice_columns)}
        return [indices[column] for column in columns]
    if x.shape[1] != stored_count:
        expected = " or ".join(map(str, sorted({len(slice_columns) or stored_count, stored_count})))
        raise ValueError(f"X has {x.shape[1]} features, but Whitener is expecting {expected} features as input")
    return columns


def adapt_fit(fit: Fit, origin: FitOrigin, x: Tensor) -> Fit:
    """`fit` for the stored rows of `x`. It is unchanged if `x` and its origin are both arrays."""
    is_recording = isinstance(x, Recording)
    if not (is_recording or origin.is_file):
        return fit
    stored = json.loads(fit.to_json())
    layout, channels = stored["conditioning"]["layout"], stored["conditioning"]["probe"]["channels"]
    columns = map_columns(origin, layout["channels"], [channel["column"] for channel in channels], x)
    for channel, column in zip(channels, columns, strict=True):
        channel["column"] = column
    layout["channels"] = x.stored_channels if is_recording else x.shape[1]
    if is_recording and not origin.is_file:
        layout["sample_type"] = x.dtype.name
    if is_recording and not origin.has_sample_rate:
        layout["sample_rate"] = x.sample_rate
    return type(fit)(json.dumps(stored))
