"""The array that a direct call returns on a GPU."""

from __future__ import annotations

import ctypes
import math
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arctune.errors import InputError
from arctune.runtime import dlpack, native
from arctune.runtime.devices import cuda_index


class DeviceArray:
    """A dense array in GPU memory. `torch.from_dlpack` and `cupy.from_dlpack` share it."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, device: str = "cuda") -> None:
        """Allocates the array and leaves its values unset."""
        index = cuda_index(device)
        if index is None or min(shape, default=0) < 0 or np.dtype(dtype).hasobject:
            raise InputError(f"Cannot make a GPU array {shape} of {np.dtype(dtype)} on {device!r}")
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self._index = index
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        pointer = ctypes.c_void_p()
        native.run("cuda_allocate", index, max(self._bytes, 1), ctypes.byref(pointer))
        self._pointer = pointer.value
        weakref.finalize(self, native.ask, "cuda_free", index, self._pointer).atexit = False

    @classmethod
    def from_numpy(cls, values: ArrayLike, device: str = "cuda") -> DeviceArray:
        """Copies an array to the GPU."""
        values = np.asarray(values)
        array = cls(values.shape, values.dtype, device)
        host = np.require(values, array.dtype, "C")
        array._copy(array._pointer, host.ctypes.data)
        return array

    def numpy(self) -> NDArray:
        """Copies the array to the host."""
        host = np.empty(self.shape, self.dtype)
        self._copy(host.ctypes.data, self._pointer)
        return host

    def _copy(self, to: int | None, source: int | None) -> None:
        if self._bytes:
            native.run("cuda_copy", self._index, to, source, self._bytes)

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, 'cuda:{self._index}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceArray.from_numpy, (self.numpy(), f"cuda:{self._index}")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # No stream: whatever arctune wrote here has finished.
        data = (self._pointer if self._bytes else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("A DeviceArray is only shared; its numpy() method makes a copy.")
        # NumPy builds the capsule, so that its deleter, safe in any thread and at exit, keeps us
        # alive. It takes the memory for the host's but never reads it; we then correct the label.
        bfloat = self.dtype == dlpack.BFLOAT16
        interface = self.__cuda_array_interface__ | {"data": (self._pointer, False)}
        if bfloat:
            interface["typestr"] = "<u2"
        capsule = np.asarray(
            SimpleNamespace(__array_interface__=interface, owner=self)
        ).__dlpack__()
        tensor, _ = dlpack.borrow(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if bfloat:
            tensor.code = dlpack.BFLOAT_CODE
        return capsule
