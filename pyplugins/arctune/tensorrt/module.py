"""Finding TensorRT's Python module, and hearing what it logs."""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from arctune.errors import SetupError
from arctune.runtime import library_path

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")
REQUIREMENT = "tensorrt>=10.3,<11"  # ONNX Runtime's provider cannot use 11
INSTALL = f'`pip install "{REQUIREMENT}"`'
_log = logging.getLogger("arctune.tensorrt")
_listeners: list[list[str]] = []


@functools.cache
def import_tensorrt() -> Any:
    """The module that $ARCTUNE_TENSORRT names, or else the first that is installed."""
    chosen = os.environ.get("ARCTUNE_TENSORRT")
    if chosen and chosen not in _MODULES:
        raise SetupError(f"ARCTUNE_TENSORRT must be one of {', '.join(_MODULES)}, got {chosen!r}")
    for name in [chosen] if chosen else _MODULES:
        try:
            trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise SetupError(f"{name} does not load: {error}. Reinstall it.") from error
        if getattr(trt, "__file__", None) is None:  # a folder of that name, such as the SDK's
            continue
        if not hasattr(trt, "IPluginV3OneBuildV2"):
            raise SetupError(
                f"arctune needs TensorRT 10.3 or later, and {release(trt)} is installed. "
                f"Run {INSTALL}."
            )
        return trt
    if chosen:
        raise SetupError(f"ARCTUNE_TENSORRT names {chosen}. Run `pip install {chosen}`.")
    raise SetupError(
        f"TensorRT is not installed. Run {INSTALL}, or for an RTX GPU `pip install tensorrt-rtx`."
    )


def release(trt: Any) -> str:
    return f"{trt.__name__} {getattr(trt, '__version__', 'of unknown version')}"


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


@functools.cache
def link_rtx_parser() -> None:
    """Makes "libtensorrt_rtx.so" loadable; without it TensorRT-RTX aborts on parsing a plugin."""
    link = Path(library_path()).with_name("libarctune_rtx_link.so")
    for libraries in (["libtensorrt_rtx.so"], ["libtensorrt_rtx.so.1", str(link)]):
        with contextlib.suppress(OSError):
            for library in libraries:
                ctypes.CDLL(library)
            return
    raise SetupError(
        "TensorRT-RTX's parser needs libtensorrt_rtx.so. Make a link of that name to the "
        "libtensorrt_rtx.so.N in its tensorrt_rtx_libs folder, in a folder on LD_LIBRARY_PATH."
    )


def report_error(message: str) -> None:
    """Gives the message to those who collect errors, or else to the log."""
    for listener in _listeners:
        listener.append(message)
    _log.log(logging.DEBUG if _listeners else logging.ERROR, "%s", message)


@contextlib.contextmanager
def collected_errors() -> Iterator[list[str]]:
    """Collects errors from all threads, since TensorRT logs from its own."""
    errors: list[str] = []
    _listeners.append(errors)
    try:
        yield errors
    finally:
        _listeners[:] = [listener for listener in _listeners if listener is not errors]


def explanation(errors: list[str]) -> str:
    """The first few errors, as lines to end a message with. The first is usually the cause."""
    return "".join(f"\n  {error.strip()}" for error in list(dict.fromkeys(errors))[:3])


@functools.cache
def logger() -> Any:
    """The process's one TensorRT logger. It writes to the Python logger "arctune.tensorrt"."""
    trt = import_tensorrt()
    severities = trt.ILogger.Severity

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(severities.ERROR):
                report_error(message)
            # The parser reminds of every int64 input, for the sake of code from TensorRT 8.
            elif severity == severities.WARNING and "has Int64 binding" not in message:
                _log.warning("%s", message)
            else:
                _log.debug("%s", message)

    return Logger()
