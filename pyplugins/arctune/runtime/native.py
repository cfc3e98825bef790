"""The ctypes binding of plugins/core/arctune.h."""

import ctypes
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from arctune.errors import ArctuneError, SetupError
from arctune.ops.description import Op
from arctune.ops.table import OPS
from arctune.runtime.library import library_path


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
    )


class Attribute(ctypes.Union):
    _fields_ = (("integer", c_int64), ("real", c_double))


class Call(ctypes.Structure):
    _fields_ = (
        ("op", c_int32),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("attributes", POINTER(Attribute)),
    )


# Every one returns a string.
_ARGUMENTS: dict[str, list[Any]] = {
    "describe": [],
    "check_attributes": [c_int32, POINTER(Attribute)],
    "infer_types": [POINTER(Call)],
    "infer": [POINTER(Call)],
    "run_cpu": [POINTER(Call), c_int32],
    "run_cuda": [POINTER(Call), c_int32, c_void_p],
    "cuda_workspace_size": [POINTER(Call), POINTER(c_size_t)],
    "prepare_cuda": [],
    "enqueue_cuda": [POINTER(Call), c_void_p, c_void_p, c_size_t],
    "take_fault": [],
    "check_cuda": [c_int32],
    "cuda_allocate": [c_int32, c_size_t, POINTER(c_void_p)],
    "cuda_free": [c_int32, c_void_p],
    "cuda_copy": [c_int32, c_void_p, c_void_p, c_size_t],
    "cuda_device_of": [c_void_p, POINTER(c_int32)],
    "set_group": [c_int64, c_void_p],
    "select_isa": [c_char_p],
    "set_threshold": [c_char_p, c_int64],
}


@functools.cache
def _functions() -> dict[str, Any]:
    path = library_path("onnxruntime")
    try:
        library = ctypes.CDLL(path)
        functions = {name: library[f"arctune_{name}"] for name in _ARGUMENTS}
    except (OSError, AttributeError) as error:
        raise SetupError(f"Cannot load {path}: {error}. Reinstall arctune.") from error
    for name, function in functions.items():
        function.argtypes, function.restype = _ARGUMENTS[name], c_char_p
    return functions


def ask(name: str, *arguments: Any) -> str | None:
    """Calls `arctune_<name>` and returns its message, if any."""
    message = _functions()[name](*arguments)
    return None if message is None else message.decode(errors="replace")


def run(name: str, *arguments: Any, error: type[ArctuneError] = SetupError) -> None:
    """Calls `arctune_<name>` and raises its message, if any."""
    if (message := ask(name, *arguments)) is not None:
        raise error(message)


def describe() -> dict[str, Any]:
    """The op table, instruction sets, CUDA architectures and current dispatch thresholds."""
    return json.loads(ask("describe") or "")


class View(NamedTuple):
    """A dense row-major tensor, with ONNX's number for its type."""

    type: int
    shape: Sequence[int] = ()
    address: int = 0


@functools.cache
def op_number(op_type: str) -> int:
    """Also checks that the library has the op as described."""
    op = OPS[op_type]
    built: dict[str, Any] = next(iter(describe()["ops"][op.number :]), {})
    if built.get("name") != op.name or any(
        [each["name"] for each in built[side]] != list(getattr(op, side))
        for side in ("inputs", "outputs", "attributes")
    ):
        raise SetupError(
            f"{library_path()} is from another release: its {op.name} is missing or different. "
            "Reinstall arctune."
        )
    return op.number


def attributes_of(op: Op, given: Mapping[str, Any]) -> ctypes.Array:
    """All of the op's attributes, from values of the right types."""
    values = (Attribute * len(op.attributes))()
    for target, (name, default) in zip(values, op.defaults.items(), strict=True):
        if isinstance(default, float):  # as a model would store it
            target.real = ctypes.c_float(given.get(name, default)).value
        else:
            target.integer = given.get(name, default)
    return values


def tensors_of(views: Iterable[View | None], count: int) -> ctypes.Array:
    """`count` tensors. Those without a view are left out."""
    tensors = (Tensor * count)()
    for tensor, view in zip(tensors, views, strict=False):
        if view is not None:
            tensor.type, tensor.data, tensor.rank = view.type, view.address, len(view.shape)
            tensor.shape = (c_int64 * tensor.rank)(*view.shape)
    return tensors


def call_of(op: Op, inputs: Sequence[View | None], attributes: ctypes.Array) -> Call:
    """A call of an expanded op, whose outputs have room for their shapes and nothing else yet."""
    rank = max([1, *(len(view.shape) for view in inputs if view)])
    outputs = (Tensor * len(op.outputs))()
    for tensor, output in zip(outputs, op.outputs.values(), strict=True):
        tensor.shape = (c_int64 * (rank * len(output.shape)))()
    return Call(op_number(op.name), tensors_of(inputs, len(op.inputs)), outputs, attributes)
