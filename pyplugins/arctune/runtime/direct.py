"""Running one op on arrays, with no session and no copy."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from arctune.errors import InputError, SetupError
from arctune.ops.description import FLOATS, Op, resolved
from arctune.ops.table import op_named
from arctune.runtime import native
from arctune.runtime.buffers import LEGACY_STREAM, Buffer, buffer_of, is_array
from arctune.runtime.cuda_libraries import load_cublas
from arctune.runtime.device_array import DeviceArray
from arctune.utils import threads as thread_limits


def call(
    op_type: str,
    *inputs: Any,
    out: Any = None,
    outputs: int | None = None,
    stream: Any = None,
    threads: int | None = None,
    **attributes: Any,
) -> Any:
    """Runs one op where its arrays are, waits, and returns its output or a tuple of its outputs.

    Args:
        inputs: NumPy, DLPack or `__cuda_array_interface__` arrays, all on one device. None skips
            an optional input. Python numbers and lists are converted and sent to the device.
        out: An array, or a tuple of arrays and None, to receive the outputs. The others are new
            NumPy arrays, or `DeviceArray`s on a GPU.
        outputs: How many of the op's outputs to compute. By default the required ones, those
            in `out`, and those that replace a given input, as MasterParamOut does MasterParam.
        stream: The CUDA stream, as a handle or a torch or CuPy stream.
        threads: The most CPU threads to use; by default one for each core.
    """
    op = op_named(op_type)
    attributes = op.with_groups(attributes, len(inputs))
    op = op.expanded(attributes)
    given = list(out) if isinstance(out, tuple | list) else [] if out is None else [out]
    count = _output_count(op, inputs, given, outputs)
    given += [None] * (count - len(given))
    op.check_names([x is not None for x in inputs], [True] * count)
    if threads is not None and not 1 <= threads < 2**31:
        raise InputError(f"{op_type}: threads: expected at least 1, got {threads}")

    binder = _Binder(op, _stream_handle(stream))
    sources = binder.bind_inputs(inputs)
    request = native.call_of(op, sources, native.attributes_of(op, op.typed(attributes)))
    results, targets = [], []
    for name, array, layout in zip(op.outputs, given, _infer(request, count), strict=False):
        results.append(binder.allocate(*layout) if array is None else array)
        targets.append(binder.bind_output(name, results[-1]))
    request.outputs = native.tensors_of(targets, len(op.outputs))

    if binder.on_gpu:
        native.run("check_cuda", binder.gpu or 0)
        if "products" in op.attributes:
            load_cublas()
        native.run("run_cuda", request, binder.gpu or 0, binder.join_streams(), error=InputError)
    elif stream is not None:
        raise InputError(f"{op_type}: stream: expected none for arrays on the CPU, got {stream}")
    else:
        native.run("run_cpu", request, threads or thread_limits.limit or 0, error=InputError)
    return results[0] if count == 1 else tuple(results)


def _output_count(op: Op, inputs: Sequence, given: list, asked: int | None) -> int:
    least = max(len(given), sum(name not in op.optional for name in op.outputs))
    if asked is None:
        named = dict(zip(op.inputs, inputs, strict=False))
        replacing = [name for name, input in op.needs.items() if named.get(input) is not None]
        return max([least, *(list(op.outputs).index(name) + 1 for name in replacing)])
    if not least <= asked <= len(op.outputs):
        raise op.error("outputs", f"expected {least} to {len(op.outputs)}, got {asked}")
    return asked


def _stream_handle(stream: Any) -> int | None:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if handle is None:
        return None
    if not isinstance(handle, int) or handle < 0:
        raise InputError(f"stream: expected a CUDA stream or its handle, got {stream!r}")
    return handle or LEGACY_STREAM


class _Binder:
    """Turns the arrays of one call into views on the device of its first array."""

    def __init__(self, op: Op, stream: int | None) -> None:
        self.op, self.op_type, self.stream = op, op.name, stream
        self.buffers: list[Buffer] = []
        self.on_gpu = False
        self.gpu: int | None = None

    def bind_inputs(self, values: Sequence) -> list[native.View | None]:
        """Arrays go first, as they settle the device and the types of Python's numbers."""
        given = [pair for pair in zip(self.op.inputs, values, strict=False) if pair[1] is not None]
        views: dict[str, native.View] = {}
        types: dict[str, int] = {}
        for name, value in sorted(given, key=lambda pair: not is_array(pair[1])):
            views[name] = _view(self._bind(name, self._as_array(name, value, types)))
            types[name] = views[name].type
        return [views.get(name) for name in self.op.inputs]

    def bind_output(self, name: str, array: Any) -> native.View:
        buffer = self._bind(name, array)
        if not buffer.writable:
            raise self.op.error(name, "expected a writable array, got a read-only one")
        return _view(buffer)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return DeviceArray(shape, dtype, self._device()) if self.on_gpu else np.empty(shape, dtype)

    def join_streams(self) -> int:
        """The stream to run on, after waiting for the others that the arrays name."""
        named = list(dict.fromkeys(buffer.stream for buffer in self.buffers if buffer.stream))
        chosen = self.stream or LEGACY_STREAM
        for other in named:
            if other != chosen and (
                status := _driver().cuStreamSynchronize(ctypes.c_void_p(other))
            ):
                raise SetupError(f"{self.op_type}: waiting for a stream gave CUDA error {status}")
        return chosen

    def _device(self) -> str:
        return f"cuda:{self.gpu or 0}" if self.on_gpu else "cpu"

    def _as_array(self, name: str, value: Any, types: dict[str, int]) -> Any:
        if isinstance(value, np.ndarray):
            dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
            return np.require(value, dtype, ["C", "A"])
        if is_array(value):
            return value
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"{self.op_type}: {name}: expected an array: {error}") from error
        if array.dtype.kind not in "iuf":
            return value
        input = self.op.inputs[name]
        settled = len(input.types) == 1 and (not input.like or input.like.input in types)
        if settled and (kind := resolved(input.types[0], types)) in FLOATS:
            array = array.astype(helper.tensor_dtype_to_np_dtype(kind))
        return DeviceArray.from_numpy(array, self._device()) if self.on_gpu else array

    def _bind(self, name: str, array: Any) -> Buffer:
        where = f"{self.op_type}: {name}"
        buffer = buffer_of(array, self.stream, where)
        if not self.buffers:
            self.on_gpu = buffer.on_gpu
        self.gpu = buffer.gpu if self.gpu is None else self.gpu
        if buffer.on_gpu != self.on_gpu or buffer.gpu not in (None, self.gpu):
            got = f"cuda:{buffer.gpu or 0}" if buffer.on_gpu else "cpu"
            raise InputError(f"{where}: expected an array on {self._device()}, got one on {got}")
        if _element_type(buffer.dtype) is None:
            raise InputError(f"{where}: expected a float or integer array, got {buffer.dtype}")
        self.buffers.append(buffer)
        return buffer


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _element_type(dtype: np.dtype) -> int | None:
    try:
        return helper.np_dtype_to_tensor_dtype(dtype) if dtype.isnative else None
    except (KeyError, ValueError):
        return None


def _view(buffer: Buffer) -> native.View:
    return native.View(_element_type(buffer.dtype) or 0, buffer.shape, buffer.address)


def _infer(request: native.Call, count: int) -> list[tuple[tuple[int, ...], np.dtype]]:
    native.run("infer", request, error=InputError)
    return [
        (tuple(tensor.shape[: tensor.rank]), helper.tensor_dtype_to_np_dtype(tensor.type))
        for tensor in request.outputs[:count]
    ]
