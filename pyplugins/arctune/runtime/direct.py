"""Running one op on arrays, with no session and no copy."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from arctune.errors import InputError, SetupError
from arctune.ops.signatures import Signature, check_tensor_names, signature_of, typed_attributes
from arctune.runtime import native
from arctune.runtime.buffers import LEGACY_STREAM, Buffer, buffer_of, is_array
from arctune.runtime.device_array import DeviceArray

_ACCUMULATED = {"dLoss", "LearningRate", "GradScale"}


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
            in `out`, and MasterParamOut when there is a MasterParam.
        stream: The CUDA stream, as a handle or a torch or CuPy stream.
        threads: The most CPU threads to use; by default one for each core.
    """
    signature = signature_of(op_type)
    given = list(out) if isinstance(out, tuple | list) else [] if out is None else [out]
    count = _output_count(op_type, signature, inputs, given, outputs)
    given += [None] * (count - len(given))
    check_tensor_names(op_type, ["" if x is None else "x" for x in inputs], ["y"] * count)
    if threads is not None and not 1 <= threads < 2**31:
        raise InputError(f"{op_type}: threads: expected at least 1, got {threads}")

    binder = _Binder(op_type, _stream_handle(stream))
    sources = binder.bind_inputs(signature.inputs, inputs)
    request = _request(op_type, signature, sources, attributes)
    results, targets = [], []
    for name, array, layout in zip(signature.outputs, given, _infer(request, count), strict=False):
        results.append(binder.allocate(*layout) if array is None else array)
        targets.append(binder.bind_output(name, results[-1]))
    request.outputs = _tensors(targets, len(signature.outputs))

    if binder.on_gpu:
        native.run("check_cuda", binder.gpu or 0)
        native.run("run_cuda", request, binder.gpu or 0, binder.join_streams(), error=InputError)
    elif stream is not None:
        raise InputError(f"{op_type}: stream: expected none for arrays on the CPU, got {stream}")
    else:
        native.run("run_cpu", request, threads or 0, error=InputError)
    return results[0] if count == 1 else tuple(results)


def _output_count(
    op_type: str, signature: Signature, inputs: Sequence, given: list, asked: int | None
) -> int:
    least = sum(name not in signature.optional for name in signature.outputs)
    named = dict(zip(signature.inputs, inputs, strict=False))
    if asked is None:
        return max(len(given), least + (named.get("MasterParam") is not None))
    if not max(least, len(given)) <= asked <= len(signature.outputs):
        expected = f"{max(least, len(given))} to {len(signature.outputs)}"
        raise InputError(f"{op_type}: outputs: expected {expected}, got {asked}")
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
    """Turns the arrays of one call into buffers on the device of its first input."""

    def __init__(self, op_type: str, stream: int | None) -> None:
        self.op_type, self.stream = op_type, stream
        self.buffers: list[Buffer] = []
        self.on_gpu = False
        self.gpu: int | None = None

    def bind_inputs(self, names: Sequence[str], values: Sequence) -> list[Buffer | None]:
        return [
            None if value is None else self._bind(name, self._as_array(name, value))
            for name, value in zip(names, values, strict=False)
        ]

    def bind_output(self, name: str, array: Any) -> Buffer:
        buffer = self._bind(name, array)
        if not buffer.writable:
            raise InputError(
                f"{self.op_type}: {name}: expected a writable array, got a read-only one"
            )
        return buffer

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

    def _as_array(self, name: str, value: Any) -> Any:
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
        if name in _ACCUMULATED:
            array = array.astype(np.float64 if self.buffers[0].dtype == np.float64 else np.float32)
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


@functools.cache
def _op_table() -> dict[str, tuple[int, list[dict[str, Any]]]]:
    """Each op's number and attributes, in the library's order."""
    return {op["name"]: (i, op["attributes"]) for i, op in enumerate(native.describe()["ops"])}


def _tensors(buffers: Sequence[Buffer | None], count: int) -> ctypes.Array:
    tensors = (native.Tensor * count)()
    for tensor, buffer in zip(tensors, buffers, strict=False):
        if buffer is not None:
            tensor.data, tensor.type = buffer.address, _element_type(buffer.dtype)
            tensor.rank = len(buffer.shape)
            tensor.shape = (ctypes.c_int64 * tensor.rank)(*buffer.shape)
    return tensors


def _request(
    op_type: str, signature: Signature, inputs: list[Buffer | None], attributes: dict[str, Any]
) -> native.Call:
    """A call whose outputs have room for their shapes, and nothing else yet."""
    number, declared = _op_table()[op_type]
    typed = typed_attributes(op_type, attributes)
    values = (native.Attribute * len(declared))()
    for value, attribute in zip(values, declared, strict=True):
        chosen = typed.get(attribute["name"], attribute["default"])
        if attribute["is_real"]:
            value.real = ctypes.c_float(chosen).value  # as a model would store it
        else:
            value.integer = chosen
    sources = _tensors(inputs, len(signature.inputs))
    targets = _tensors([], len(signature.outputs))
    for target in targets:
        target.shape = (ctypes.c_int64 * max(1, sources[0].rank))()
    return native.Call(number, sources, targets, values)


def _infer(request: native.Call, count: int) -> list[tuple[tuple[int, ...], np.dtype]]:
    native.run("infer", request, error=InputError)
    return [
        (tuple(tensor.shape[: tensor.rank]), helper.tensor_dtype_to_np_dtype(tensor.type))
        for tensor in request.outputs[:count]
    ]
