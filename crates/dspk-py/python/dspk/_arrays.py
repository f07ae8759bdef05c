"""Adapters that upload the caller's arrays to a device, and download results as the same array type."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._devices import DeviceLike, get_tensor_device, resolve_device
from ._dspk import Device, DeviceArray

#: A NumPy array, a torch tensor, a CuPy array, or any argument of `numpy.asarray`.
Tensor = Any

_DLPACK_CUDA = 2

# The sample type for each integer dtype. Other dtypes use `get_real_type`.
_SAMPLE_TYPES = {"bool": "int16", "int8": "int16", "uint8": "int16"} | {n: n for n in ("int16", "uint16", "int32")}
_NARROW_FLOATS = ("float32", "float16", "bfloat16")
_REAL_PREFIXES = ("float", "int", "uint", "bool", "bfloat")
_type_names: dict[object, str] = {}


def _get_type_name(dtype: object) -> str:
    if (name := _type_names.get(dtype)) is None:
        name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
        if not name.startswith(_REAL_PREFIXES):
            raise ValueError(f"expected real numbers, got {name}")
        _type_names[dtype] = name
    return name


def check_real(array: Tensor) -> None:
    _get_type_name(array.dtype)


def get_real_type(array: Tensor) -> str:
    """The float type for linear algebra on `array`. As in NumPy, integers become float64."""
    return "float32" if _get_type_name(array.dtype) in _NARROW_FLOATS else "float64"


def get_sample_type(array: Tensor) -> str:
    """The type in which the samples of `array` are uploaded."""
    return _SAMPLE_TYPES.get(_get_type_name(array.dtype)) or get_real_type(array)


def to_numpy(array: Tensor) -> Any:
    """Converts any array to NumPy, with a copy if it is on a GPU."""
    if hasattr(array, "is_cuda"):
        return (array.float() if str(array.dtype) == "torch.bfloat16" else array).numpy(force=True)
    return array.get() if type(array).__module__.startswith("cupy") else np.asarray(array)


class HostArrayAdapter:
    """Transfers arrays in host memory. `convert_result` converts a NumPy result to a torch tensor."""

    is_on_device = False

    def __init__(self, device: DeviceLike, convert_result: Callable[[Any], Tensor] | None = None) -> None:
        self._device, self._convert_result = device, convert_result

    @property
    def device(self) -> Device:
        """Opened on first use, after the input is validated."""
        return resolve_device(self._device)

    def upload_array(self, array: Tensor, dtype: str) -> DeviceArray:
        array = np.asarray(array)
        check_real(array)
        return DeviceArray.from_numpy(self.device, array if array.dtype == dtype else array.astype(dtype, "C"))

    def download_array(self, array: DeviceArray) -> Tensor:
        result = np.empty(array.shape, array.dtype)
        array.read_into(result)
        return self.from_numpy(result)

    def from_numpy(self, array: Any) -> Tensor:
        """Converts a NumPy array to the caller's array type."""
        return array if self._convert_result is None else self._convert_result(array)

    def concatenate_arrays(self, arrays: Sequence[Tensor]) -> Tensor:
        return np.concatenate(arrays) if self._convert_result is None else sys.modules["torch"].cat(arrays)


class CudaArrayAdapter(HostArrayAdapter):
    """Transfers arrays on a CUDA GPU by DLPack. Their `library` converts their layout and type."""

    is_on_device = True

    def __init__(self, device: Device, library: Any, library_device: Any) -> None:
        super().__init__(device)
        self._library, self._library_device = library, library_device

    def upload_array(self, array: Tensor, dtype: str) -> DeviceArray:
        if _get_type_name(array.dtype) != dtype:
            array = self._library.astype(array, getattr(self._library, dtype))
        return DeviceArray.from_dlpack(self.device, array)

    def download_array(self, array: DeviceArray) -> Tensor:
        return self._library.from_dlpack(array)

    def from_numpy(self, array: Any) -> Tensor:
        return self._library.asarray(array, device=self._library_device)

    def concatenate_arrays(self, arrays: Sequence[Tensor]) -> Tensor:
        return self._library.concat(arrays)


class CuPyAdapter(CudaArrayAdapter):
    def upload_array(self, array: Tensor, dtype: str) -> DeviceArray:
        with self._library_device:
            return DeviceArray.from_dlpack(self.device, self._library.asarray(array, dtype, "C"))

    def download_array(self, array: DeviceArray) -> Tensor:
        with self._library_device:
            return self._library.from_dlpack(array)

    def from_numpy(self, array: Any) -> Tensor:
        with self._library_device:
            return self._library.asarray(array)

    def concatenate_arrays(self, arrays: Sequence[Tensor]) -> Tensor:
        with self._library_device:
            return self._library.concatenate(arrays)


class TorchCudaAdapter(CudaArrayAdapter):
    def upload_array(self, array: Tensor, dtype: str) -> DeviceArray:
        if _get_type_name(array.dtype) != dtype:
            array = array.to(getattr(self._library, dtype))
        array = array.resolve_neg().contiguous()
        if array.get_device() == self._library.cuda.current_device():
            return DeviceArray.from_dlpack(self.device, array)
        with self._library.cuda.device(array.device):
            return DeviceArray.from_dlpack(self.device, array)

    def download_array(self, array: DeviceArray) -> Tensor:
        # The result is complete, so no stream needs synchronisation.
        return self._library.from_dlpack(array.__dlpack__())


def _select_torch_adapter(tensor: Any, torch: Any, device: DeviceLike) -> tuple[Tensor, HostArrayAdapter]:
    if tensor.requires_grad:
        if torch.is_grad_enabled():
            raise ValueError("dspk computes no gradients: pass tensor.detach()")
        tensor = tensor.detach()
    torch_device = tensor.device
    if tensor.is_cuda and not torch.version.hip:
        return tensor, TorchCudaAdapter(get_tensor_device(tensor.get_device(), device), torch, torch_device)
    return to_numpy(tensor), HostArrayAdapter(device, lambda result: torch.from_numpy(result).to(torch_device))


def select_adapter(array: Tensor, device: DeviceLike, *, is_lazy: bool = False) -> tuple[Tensor, HostArrayAdapter]:
    """`array` as an object that has a shape and supports slicing, and its adapter.

    With `is_lazy`, an object that can be read in slices, such as a Zarr or HDF5 array, is not loaded.
    """
    if type(array) is np.ndarray and array.dtype != object:
        return array, HostArrayAdapter(device)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _select_torch_adapter(array, torch, device)
    if hasattr(array, "__dlpack_device__") and (dlpack_device := array.__dlpack_device__())[0] == _DLPACK_CUDA:
        tensor_device = get_tensor_device(dlpack_device[1], device)
        if type(array).__module__.startswith("cupy"):
            return array, CuPyAdapter(tensor_device, sys.modules["cupy"], array.device)
        return array, CudaArrayAdapter(tensor_device, array.__array_namespace__(), array.device)
    if hasattr(array, "nnz"):
        raise TypeError("expected a dense array, got a sparse one: use its toarray()")
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise ValueError("dspk does not skip masked values: fill or remove them")
    is_sliceable = all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))
    if is_lazy and is_sliceable and not isinstance(array, np.ndarray):
        return array, HostArrayAdapter(device)
    array = np.asarray(array)
    # A data frame with columns of several types converts to an object array.
    return array.astype(float) if array.dtype == object else array, HostArrayAdapter(device)
