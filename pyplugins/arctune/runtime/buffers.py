"""Finding the memory behind NumPy, DLPack and `__cuda_array_interface__` arrays."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arctune.errors import InputError
from arctune.runtime import dlpack, native

LEGACY_STREAM = 1
"""The default stream, in both protocols and in CUDA itself."""


@dataclass
class Buffer:
    """A dense row-major array. Its memory stays valid while `owner` lives."""

    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    owner: object
    on_gpu: bool = False
    gpu: int | None = None
    """Which GPU; unknown for an empty array that has no address."""
    writable: bool = True
    stream: int | None = None
    """A stream that may still be working on the array."""


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def buffer_of(array: Any, stream: int | None, where: str) -> Buffer:
    """Describes an array that will be used on `stream`. `where` starts any error message."""
    if isinstance(array, np.ndarray):
        _expect_dense(array.shape, array.strides, array.itemsize, where)
        writable = array.flags.writeable
        return Buffer(array.ctypes.data, array.dtype, array.shape, array, writable=writable)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream, where)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_cuda_interface(array, where)
    raise InputError(f"{where}: expected an array, got {type(array).__name__}")


def _expect_dense(shape: Sequence[int], strides: Sequence[int], step: int, where: str) -> None:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step and 0 not in shape:
            raise InputError(
                f"{where}: expected a contiguous row-major array, got shape {list(shape)} with "
                f"strides {list(strides)}"
            )
        step *= size


def _from_dlpack(array: Any, stream: int | None, where: str) -> Buffer:
    kind, index = array.__dlpack_device__()
    on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if not on_gpu and kind not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise InputError(f"{where}: expected CPU or CUDA memory, got DLPack device type {kind}")
    # Given our stream, the array's library makes it wait for the work that is still queued.
    order = {"stream": stream or LEGACY_STREAM} if on_gpu else {}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **order)
        except TypeError:  # before DLPack 1.0
            capsule = array.__dlpack__(**order)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"{where}: the array cannot be shared: {error}") from error
    tensor, writable = dlpack.borrow(capsule)
    if (dtype := tensor.dtype()) is None:
        got = f"DLPack type {tensor.code} of {tensor.bits} bits"
        raise InputError(f"{where}: expected a float or integer array, got {got}")
    shape = tuple(tensor.shape[: tensor.rank])
    if tensor.strides:
        _expect_dense(shape, tensor.strides[: tensor.rank], 1, where)
    address = (tensor.data or 0) + tensor.byte_offset
    return Buffer(address, dtype, shape, capsule, on_gpu, index if on_gpu else None, writable)


def _from_cuda_interface(array: Any, where: str) -> Buffer:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise InputError(f"{where}: expected a plain array, got a masked one")
    # The interface has no name for bfloat16; libraries call it two opaque bytes.
    typestr = interface["typestr"]
    dtype = dlpack.BFLOAT16 if typestr[1:] == "V2" else np.dtype(typestr)
    shape = tuple(interface["shape"])
    if interface.get("strides") is not None:
        _expect_dense(shape, interface["strides"], dtype.itemsize, where)
    address, read_only = interface["data"]
    gpu = None
    if math.prod(shape):
        index = ctypes.c_int32()
        if problem := native.ask("cuda_device_of", address, ctypes.byref(index)):
            raise InputError(f"{where}: {problem}")
        gpu = index.value
    stream = interface.get("stream")
    return Buffer(address or 0, dtype, shape, array, True, gpu, not read_only, stream)
