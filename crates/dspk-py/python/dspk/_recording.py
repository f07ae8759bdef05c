"""Recordings on disk as lazy, read-only arrays."""

import functools
import json
import math
import operator
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._arrays import to_numpy
from ._dspk import RecordingFile
from ._options import MICROMETRES_PER_UNIT, Channel, build_probe, is_same_rate, select_channels, to_json

FilePath = str | os.PathLike[str]

_DTYPE_NAMES = ("int16", "uint16", "int32", "float32", "float64")

# The options that are either a file or an array with an entry for each channel.
_ARRAY_OPTIONS = ("positions", "shanks", "kinds", "bad_channels")

# One read is limited to this many bytes and rows, which bounds its scratch memory and the latency of Ctrl-C.
_MAX_READ_BYTES = 1 << 23
_MAX_READ_ROW_COUNT = 1 << 13


class Recording:
    """A recording on disk, from `open_recording`: a read-only array of shape (samples, neural channels).

    Indexing follows NumPy, reads only the selected samples, and returns a new array in the file's unit. A recording
    pickles as its path and options, and reopens on first use.
    """

    ndim = 2

    def __init__(self, path: Path, file_options: dict[str, Any], array_options: dict[str, Any]) -> None:
        self._path, self._file_options, self._array_options = path, file_options, array_options

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, (self._path, self._file_options, self._array_options)

    @functools.cached_property
    def _file(self) -> RecordingFile:
        return RecordingFile(self._path, **self._file_options)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        return dict(json.loads(self._file.get_metadata("positions" in self._array_options)))

    @functools.cached_property
    def _channels(self) -> list[Channel]:
        """The file's neural channels, with the options that are arrays applied."""
        options, skip_checks = self._array_options, self._file_options["skip_input_checks"]
        channels = self._metadata["probe"]["channels"]
        channels = build_probe(channels, skip_input_checks=skip_checks, **(options | {"exclude": None}))["channels"]
        mask = options.get("bad_channels", np.zeros(len(channels)))
        if mask.shape != (len(channels),) or not np.isin(mask, (0, 1)).all():
            raise ValueError(f"bad_channels must be a mask of the {len(channels)} channels: pass indices as exclude")
        excluded_columns = set(select_channels("exclude", options.get("exclude", ()), self.stored_channels))
        for channel, is_bad in zip(channels, mask, strict=True):
            channel["excluded"] |= bool(is_bad) or channel["column"] in excluded_columns
        return list(channels)

    @functools.cached_property
    def _cache_key(self) -> str:
        """Equal for recordings that can share a pipeline on the device."""
        return to_json([self.stored_channels, self.sample_rate, self._metadata["has_delays"], self._channels])

    def _collect_field(self, field: str) -> Any:
        """The `field` of each channel as an array, or None if a channel lacks it."""
        values = [channel[field] for channel in self._channels]
        return None if None in values else np.array(values)

    def _resolve_sample_rate(self, sample_rate: float | None) -> float:
        """The file's rate. Raises ValueError if an explicit `sample_rate` contradicts it."""
        if sample_rate is not None and not is_same_rate(sample_rate, self.sample_rate):
            raise ValueError(f"sample_rate is {sample_rate}, but {self.path} is sampled at {self.sample_rate} Hz")
        return self.sample_rate

    def _find_sources(self) -> list[NDArray[np.uint8]]:
        """The bytes that an `out` array must not overlap."""
        return [np.memmap(self.path, np.uint8, "r")]

    @property
    def path(self) -> Path:
        """The data file."""
        return self._file.data_path

    @property
    def format(self) -> str:
        """The name of the file format."""
        return str(self._metadata["format"])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of samples and of neural channels."""
        return self._metadata["layout"]["samples"], len(self._channels)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored sample type."""
        return np.dtype(str(self._metadata["layout"]["sample_type"]))

    @property
    def sample_rate(self) -> float:
        """In Hz."""
        return float(self._metadata["layout"]["sample_rate"])

    @property
    def stored_channels(self) -> int:
        """The number of channels in a row of the file, including sync and auxiliary channels."""
        return int(self._metadata["layout"]["channels"])

    @property
    def columns(self) -> NDArray[np.int64]:
        """Each channel's index in a row of the file."""
        return np.asarray(self._collect_field("column"), np.int64)

    @property
    def positions(self) -> NDArray[np.float64] | None:
        """Each channel's position in µm, with two coordinates if the probe is planar. None if unknown."""
        positions: NDArray[np.float64] | None = self._collect_field("position")
        return positions if positions is None or positions[:, 2].any() else positions[:, :2]

    @property
    def shanks(self) -> NDArray[np.int64]:
        """Each channel's shank."""
        return np.asarray(self._collect_field("shank"), np.int64)

    @property
    def gains(self) -> NDArray[np.float64] | None:
        """Each channel's µV per count. None if unknown."""
        gains: NDArray[np.float64] | None = self._collect_field("microvolts_per_count")
        return gains

    @property
    def delays(self) -> NDArray[np.float64] | None:
        """The fraction of a sample period by which each channel is sampled late. None if unknown."""
        return np.asarray(self._collect_field("delay"), np.float64) if self._metadata["has_delays"] else None

    @property
    def excluded_channels(self) -> list[int]:
        """The indices, along axis 1, of reference sites and of unconnected and explicitly excluded channels."""
        return [index for index, channel in enumerate(self._channels) if channel["excluded"]]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<dspk.Recording of shape {self.shape}, {self.dtype}, {self.sample_rate:g} Hz: {self.path}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Recording cannot become an array without a copy")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        # The selected rows and columns are read in ascending order. NumPy then applies an equivalent key to that block.
        items = _expand_key(key, self.shape)
        row_position, column_position = (position for position, item in enumerate(items) if _is_axis_index(item))
        rows, items[row_position] = _split_index(items[row_position], self.shape[0])
        channels, items[column_position] = _split_index(items[column_position], self.shape[1])
        block, columns = np.empty((len(rows), len(channels)), self.dtype), self.columns[channels].tolist()
        step = min(_MAX_READ_BYTES // (self.stored_channels * block.itemsize), _MAX_READ_ROW_COUNT)
        for offset in range(0, len(rows) if columns else 0, step):
            chunk = rows[offset : offset + step]
            indices = np.arange(chunk.start, chunk.stop, chunk.step) if isinstance(chunk, range) else chunk
            self._file.read_into(indices.astype(np.uint64), columns, block[offset : offset + step])
        return block[tuple(items)]


def _is_axis_index(item: Any) -> bool:
    """Whether an item of a key consumes an axis. None, `...` and a boolean scalar do not."""
    return item is not None and item is not ... and not (np.ndim(item) == 0 and np.asarray(item).dtype == bool)


def _expand_key(key: Any, shape: tuple[int, int]) -> list[Any]:
    """The items of `key`, with one slice or integer array for each axis. Raises NumPy's error for an invalid key."""
    np.broadcast_to(False, shape)[key]
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice) or not _is_axis_index(item):
            items.append(item)
        elif (array := np.asarray(item)).dtype == bool:
            items += array.nonzero()
        else:
            items.append(array.astype(np.int64))
    position = next((position for position, item in enumerate(items) if item is ...), len(items))
    items[position:position] = [slice(None)] * (2 - sum(map(_is_axis_index, items)))
    return items


def _split_index(index: Any, length: int) -> tuple[Any, Any]:
    """The sorted distinct indices that `index` selects on an axis of `length`, and the equivalent index into them."""
    if isinstance(index, slice):
        indices = range(length)[index]
        direction = slice(None, None, 1 if indices.step > 0 else -1)
        return indices[direction], direction
    unique, inverse = np.unique(index % length, return_inverse=True)
    return unique, inverse.reshape(index.shape)


def _to_absolute_path(path: Any) -> Path | None:
    """None unless `path` is one. An absolute path reopens from any working directory."""
    return Path(os.fsdecode(path)).absolute() if isinstance(path, str | bytes | os.PathLike) else None


def _parse_dtype(dtype: DTypeLike) -> str:
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        parsed = np.dtype(object)
    if parsed.name not in _DTYPE_NAMES or parsed != parsed.newbyteorder("<"):
        raise ValueError(f"dtype must be one of {_DTYPE_NAMES}, little-endian, not {dtype!r}")
    return parsed.name


def open_recording(
    path: FilePath,
    *,
    stream: str | None = None,
    channels: int | None = None,
    sample_rate: float | None = None,
    dtype: DTypeLike | None = None,
    header_bytes: int | None = None,
    channel_major: bool = False,
    allow_truncated: bool = False,
    skip_input_checks: bool = False,
    probe: FilePath | None = None,
    positions: FilePath | ArrayLike | None = None,
    position_unit: Literal["um", "mm", "m"] | None = None,
    shanks: FilePath | ArrayLike | None = None,
    kinds: FilePath | ArrayLike | None = None,
    exclude: Iterable[int] | None = None,
    bad_channels: FilePath | ArrayLike | None = None,
) -> Recording:
    """Opens a SpikeGLX, Open Ephys binary, `.npy` or flat binary recording, as the `dspk` command does.

    Each keyword is the command's flag of the same name. A keyword that contradicts the header is an error.
    Raises `OSError`, such as `FileNotFoundError`, if a file cannot be read, and `ValueError` if its content or a
    keyword is invalid. The command's notes are emitted as `UserWarning`.

    Parameters
    ----------
    path
        A data file, a header, or a directory above them.
    stream
        Selects one of several streams by its name, or by a substring that no other name has.
    channels, sample_rate, dtype, header_bytes, channel_major
        The layout of a flat file: the channels in a row including sync channels, the rate in Hz, the sample type
        (int16 by default), the bytes to skip, and whether it stores one channel after another. A `.npy` file needs
        only `sample_rate`.
    allow_truncated
        Uses the complete rows of a truncated file.
    skip_input_checks
        Disables the plausibility checks of flat files and positions.
    probe
        A Kilosort or probeinterface file, or a table. It replaces the header's positions, and selects the channels.
    positions, shanks, kinds, bad_channels
        A `.npy` file, or an array with an entry for each neural channel. `bad_channels` is a mask.
    position_unit
        The unit of `probe` or `positions`, in place of the file's or µm.
    exclude
        The channels to exclude, as indices into a row of the file.
    """
    for name, count in (("channels", channels), ("header_bytes", header_bytes)):
        if count is not None and not 0 <= operator.index(count) < 1 << 63:
            raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {count}")
    if probe is not None and positions is not None:
        raise ValueError("pass either probe or positions")
    if position_unit is not None and (position_unit not in MICROMETRES_PER_UNIT or probe is positions is None):
        raise ValueError(f"position_unit must be 'um', 'mm' or 'm' and requires probe or positions: {position_unit!r}")
    inputs = dict(zip(_ARRAY_OPTIONS, (positions, shanks, kinds, bad_channels), strict=True))
    paths = {name: _to_absolute_path(value) for name, value in inputs.items()}
    arrays = {
        name: np.array(to_numpy(value)) for name, value in inputs.items() if value is not None and not paths[name]
    }
    if "positions" in arrays:
        arrays["positions"] = arrays["positions"] * MICROMETRES_PER_UNIT[position_unit or "um"]
    if exclude is not None:
        arrays["exclude"] = np.array(list(exclude))
    positions_path = paths.pop("positions")
    file_options = {
        "stream": stream,
        "channels": channels,
        "sample_rate": sample_rate,
        "dtype": None if dtype is None else _parse_dtype(dtype),
        "header_bytes": header_bytes,
        "channel_major": bool(channel_major),
        "allow_truncated": bool(allow_truncated),
        "skip_input_checks": bool(skip_input_checks),
        "probe": positions_path if probe is None else Path(probe).absolute(),
        "position_unit": position_unit,
        **paths,
    }
    recording = Recording(Path(os.fsdecode(path)).absolute(), file_options, arrays)
    # This opens the file, and validates the arrays against it.
    _ = recording.shape
    for message in recording._metadata["warnings"]:
        warnings.warn(f"{recording.path}: {message}", stacklevel=2)
    return recording
