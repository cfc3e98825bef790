"""The ctypes binding of plugins/core/arctune.h."""

import ctypes
import functools
import json
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from arctune.errors import ArctuneError, SetupError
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
