"""Detection of an `out` array that aliases the input, in memory or through a second map of the same file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import Tensor

_MEMORY_MAP_TABLE = Path("/proc/self/maps")


class _FileRange(NamedTuple):
    """Bytes `start` to `stop` of the file that `file_id` (device and inode) identifies."""

    file_id: tuple[bytes, bytes]
    start: int
    stop: int


def _find_file_ranges(array: NDArray[Any]) -> list[_FileRange]:
    """The file bytes behind `array`. The kernel's table also covers links, views and shared memory."""
    base_array = array
    while isinstance(base_array.base, np.ndarray):
        base_array = base_array.base
    if base_array.flags.owndata or array.size == 0 or not _MEMORY_MAP_TABLE.exists():
        return []
    extents = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(extent, 0) for extent in extents)
    stop = array.ctypes.data + sum(max(extent, 0) for extent in extents) + array.itemsize
    file_ranges = []
    for line in _MEMORY_MAP_TABLE.read_bytes().splitlines():
        addresses, _, offset, device, inode = line.split()[:5]
        map_start, map_stop = (int(address, 16) for address in addresses.split(b"-"))
        if int(inode) != 0 and map_start < stop and start < map_stop:
            shift = int(offset, 16) - map_start
            file_ranges.append(_FileRange((device, inode), max(start, map_start) + shift, min(stop, map_stop) + shift))
    return file_ranges


def _get_backing_arrays(x: Tensor) -> list[NDArray[Any]]:
    """`x`, or the first and last row of each source of a lazy recording, which are views if it wraps an array."""
    if isinstance(x, np.ndarray):
        return [x]
    sources = x._find_sources() if hasattr(x, "_find_sources") else [x]
    rows = [each[index : index + 1] for each in sources if each.shape[0] for index in (0, each.shape[0] - 1)]
    return [row for row in rows if isinstance(row, np.ndarray)]


def check_no_overlap(out: NDArray[Any], x: Tensor) -> None:
    """Raises ValueError if writing to `out` could change the recording `x`."""
    input_arrays = _get_backing_arrays(x)
    if any(np.may_share_memory(out, array) for array in input_arrays):
        raise ValueError("out must not overlap the input")
    for output_range in _find_file_ranges(out):
        input_ranges = [
            file_range
            for array in input_arrays
            for file_range in _find_file_ranges(array)
            if file_range.file_id == output_range.file_id
        ]
        starts_before_stop = any(file_range.start < output_range.stop for file_range in input_ranges)
        if starts_before_stop and any(file_range.stop > output_range.start for file_range in input_ranges):
            raise ValueError("out must not overlap the input, but it maps the same bytes of the same file")
