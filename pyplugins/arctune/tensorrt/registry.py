"""Putting the plugins in TensorRT's global registry."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from arctune.errors import InputError, SetupError
from arctune.ops import DOMAIN
from arctune.runtime import library_path
from arctune.runtime.cuda_libraries import load_cublas
from arctune.runtime.devices import count_gpus
from arctune.tensorrt.fields import plugin_table
from arctune.tensorrt.module import (
    collected_errors,
    explanation,
    import_tensorrt,
    is_rtx,
    link_rtx_parser,
    logger,
    release,
)

_lock = threading.Lock()
_undo: list[Callable[[], object]] = []


def register(adapter: str | None = None) -> str:
    """Makes the ops known to TensorRT in this process, and returns the adapter that serves them.

    Args:
        adapter: "cpp" for the plugin library, or "python" for the plugins that need no SDK. By
            default the one already registered, else the library if it was built. Engines built
            with one load with the other.
    """
    if adapter not in (None, "cpp", "python"):
        raise InputError(f"register: adapter must be 'cpp' or 'python', got {adapter!r}")
    trt = import_tensorrt()
    if is_rtx(trt):
        link_rtx_parser()
    if count_gpus()[0]:
        load_cublas()
    with _lock:
        current = _registered_adapter(trt)
        if current and adapter not in (None, current):
            raise SetupError(
                f"The {current} adapter is already registered, and a process holds only one."
            )
        if current:
            return current
        adapter = adapter or ("cpp" if has_library() else "python")
        (_load_library if adapter == "cpp" else _add_python_creators)(trt)
        return adapter


@functools.cache
def register_standard_plugins() -> None:
    """NVIDIA's own, to which the parser gives RoiAlign, DeformConv and scatters that reduce."""
    trt = import_tensorrt()
    if hasattr(trt, "init_libnvinfer_plugins"):  # The lean runtime has none.
        trt.init_libnvinfer_plugins(logger(), "")


def unregister() -> None:
    """Takes back what `register` did. No network or engine may still hold a plugin."""
    with _lock:
        while _undo:
            _undo.pop()()


def _registered_adapter(trt: Any) -> str | None:
    creator = next(
        (
            creator
            for creator in trt.get_plugin_registry().all_creators or ()
            if creator.plugin_namespace == DOMAIN
        ),
        None,
    )
    if creator is None:
        return None
    return "python" if creator.api_language == trt.APILanguage.PYTHON else "cpp"


def has_library() -> bool:
    try:
        library_path("tensorrt")
    except SetupError:
        return False
    return True


def _load_library(trt: Any) -> None:
    path, registry = library_path("tensorrt"), trt.get_plugin_registry()
    with collected_errors() as errors:
        handle = registry.load_library(path)
    if handle is None:
        raise SetupError(
            f"{release(trt)} could not load {path}. Reinstall arctune, or call "
            f'arctune.tensorrt.register("python") first.{explanation(errors)}'
        )
    _undo.append(functools.partial(registry.deregister_library, handle))


def _add_python_creators(trt: Any) -> None:
    from arctune.tensorrt.plugin import Creator

    registry = trt.get_plugin_registry()
    for name, op in plugin_table().items():
        creator = Creator(name, op)
        if not registry.register_creator(creator, DOMAIN):
            raise SetupError(f"{release(trt)} refused the plugin {DOMAIN}::{name}.")
        _undo.append(functools.partial(registry.deregister_creator, creator))
