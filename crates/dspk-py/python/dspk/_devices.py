"""Device selection."""

import atexit
import functools

from ._dspk import Device, prepare_to_exit

DeviceLike = Device | str | None

atexit.register(prepare_to_exit)

_open_device = functools.cache(Device)


def resolve_device(device: DeviceLike) -> Device:
    if device is None or isinstance(device, Device):
        return device or _open_device(None)
    # `str` also converts a `torch.device` to its name.
    return _open_device(str(device))


def get_tensor_device(ordinal: int, requested: DeviceLike) -> Device:
    """The CUDA GPU `ordinal` that stores a tensor. Raises ValueError if `requested` is another device."""
    device = _open_device(f"cuda:{ordinal}")
    if requested is not None and str(requested) not in ("auto", "cuda") and resolve_device(requested) != device:
        raise ValueError(f"the tensor is on cuda:{ordinal}, but device is {requested!r}: move it, or omit device")
    return device
