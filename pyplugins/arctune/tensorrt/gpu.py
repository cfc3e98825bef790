"""The runner's GPU memory, stream and CUDA graphs, on pycuda."""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from arctune.errors import ArctuneError, InputError, SetupError
from arctune.runtime import DeviceArray
from arctune.runtime.buffers import buffer_of
from arctune.runtime.devices import count_gpus

_THREAD_LOCAL_CAPTURE = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@functools.cache
def _pycuda() -> Any:
    try:
        from pycuda import driver
    except ImportError as error:
        raise SetupError(
            f"Running an engine needs pycuda ({error}). Run `pip install pycuda`, which compiles "
            "it with the CUDA toolkit and a C++ compiler."
        ) from error
    driver.init()
    return driver


@functools.cache
def _primary_context(index: int, thread: int) -> Any:
    """The context that TensorRT, arctune's kernels, PyTorch and CuPy use too.

    pycuda frees memory only in the thread that asked for the context, so each asks for itself.
    """
    return _pycuda().Device(index).retain_primary_context()


class Gpu:
    """A stream on one GPU. Everything here and in `Buffer` is called within `current()`."""

    def __init__(self, index: int) -> None:
        count, reason = count_gpus()
        if count == 0:
            raise SetupError(f"Running an engine needs a GPU: {reason}.")
        if index >= count:
            raise InputError(f"There is no GPU {index}; the driver shows {count}, from 0.")
        self.index = index
        self._context = _primary_context(index, threading.get_ident())
        with self.current():
            self.stream = _pycuda().Stream()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except _pycuda().Error as error:
            raise ArctuneError(f"GPU {self.index}: {error}") from error
        finally:
            self._context.pop()

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        """Records what `enqueue` puts on the stream, runs none of it, and returns its launcher."""
        # pycuda has no interface to graphs.
        stream = ctypes.c_void_p(self.stream.handle)
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_CAPTURE)
        try:
            try:
                enqueue()
            finally:
                status = _driver().cuStreamEndCapture(stream, ctypes.byref(graph))
            _check("Capturing a CUDA graph", status)
            flags = ctypes.c_ulonglong(0)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, flags)
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)
        launch = functools.partial(_call, "cuGraphLaunch", executable, stream)
        weakref.finalize(launch, _driver().cuGraphExecDestroy, executable).atexit = False
        return launch


class Buffer:
    """One tensor's memory. Its address changes only when it must grow."""

    def __init__(self, gpu: Gpu, name: str, dtype: np.dtype) -> None:
        self._gpu, self.name, self.dtype = gpu, name, dtype
        self.shape: tuple[int, ...] | None = None
        self.address = 0
        self._memory: Any = None
        self._capacity = 0

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.dtype.itemsize

    def resize(self, shape: tuple[int, ...]) -> None:
        """Growing loses the contents."""
        # TensorRT wants an address even for an empty tensor.
        needed = max(1, math.prod(shape) * self.dtype.itemsize)
        if needed > self._capacity:
            self._gpu.stream.synchronize()
            self._memory, self._capacity, self.shape = None, 0, None
            self._memory = _pycuda().mem_alloc(needed)
            self._capacity, self.address = needed, int(self._memory)
        self.shape = shape

    def write(self, value: Any, check_shape: Callable[[tuple[int, ...]], object] = id) -> None:
        """Copies a NumPy or GPU array, which may be changed as soon as this returns."""
        on_gpu = hasattr(value, "__cuda_array_interface__") or (
            hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == 2
        )
        if on_gpu:
            source = buffer_of(value, None, self.name)
            self._expect_type(source.dtype, source.dtype == self.dtype)
            check_shape(source.shape)
            self.resize(source.shape)
            _pycuda().Context.synchronize()  # Any stream may still be writing the array.
            self._copy(self.address, source.address)
            self._gpu.stream.synchronize()
            return
        host = self._converted(value)
        check_shape(host.shape)
        self.resize(host.shape)
        if host.size:
            _pycuda().memcpy_htod_async(self.address, _bytes_of(host), self._gpu.stream)
            self._gpu.stream.synchronize()

    def read(self, on_device: bool = False) -> np.ndarray | DeviceArray:
        """Waits for the stream and returns a copy."""
        assert self.shape is not None
        result: np.ndarray | DeviceArray
        if on_device:
            result = DeviceArray(self.shape, self.dtype, f"cuda:{self._gpu.index}")
            self._copy(result.__cuda_array_interface__["data"][0], self.address)
        else:
            result = np.empty(self.shape, self.dtype)
            if result.size:
                _pycuda().memcpy_dtoh_async(_bytes_of(result), self.address, self._gpu.stream)
        self._gpu.stream.synchronize()
        return result

    def enqueue_copy_to(self, other: "Buffer") -> None:
        self._copy(other.address, self.address)

    def _copy(self, to: int, source: int) -> None:
        if self.nbytes:
            _pycuda().memcpy_dtod_async(to, source, self.nbytes, self._gpu.stream)

    def _converted(self, value: Any) -> np.ndarray:
        """Floats may round to the buffer's type; integers must keep their values."""
        array = np.asarray(value)
        exact = self.dtype.kind in "iub"
        is_number = array.dtype.kind in "iubf" or array.dtype.name == "bfloat16"
        self._expect_type(array.dtype, array.dtype.kind in "iub" if exact else is_number)
        result = np.require(array, self.dtype, "C")
        if exact and array.dtype != self.dtype and not np.array_equal(result, array):
            raise InputError(f"{self.name}: expected values that fit {self.dtype}")
        return result

    def _expect_type(self, dtype: np.dtype, acceptable: bool) -> None:
        if not acceptable:
            raise InputError(f"{self.name}: expected {self.dtype}, got {dtype}")


def _bytes_of(array: np.ndarray) -> np.ndarray:
    """The buffer protocol does not know bfloat16."""
    return array.reshape(-1).view(np.uint8)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_driver(), name)(*arguments))


def _check(action: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise ArctuneError(f"{action} failed: {(text.value or b'%d' % status).decode()}")
