"""Engine files."""

import contextlib
import functools
import os
import uuid
from pathlib import Path
from typing import Any

from arctune.errors import InputError, SetupError
from arctune.ops import DOMAIN
from arctune.runtime.devices import count_gpus
from arctune.tensorrt.module import collected_errors, explanation, import_tensorrt, logger, release
from arctune.tensorrt.registry import register, register_standard_plugins

EngineSource = bytes | bytearray | memoryview | str | os.PathLike[str]


def save_engine(engine: bytes, path: str | os.PathLike[str]) -> None:
    """Writes a serialised engine. A file already at `path` stays whole if writing fails."""
    target = Path(path).resolve()
    partial = target.parent / f".arctune-{uuid.uuid4().hex}"
    try:
        with partial.open("wb") as file:
            file.write(engine)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {os.fspath(path)}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def load_engine(engine: EngineSource) -> Any:
    """Registers the plugins and returns the `ICudaEngine` of a file or of its bytes.

    The engine is loaded on the current GPU. Engines hold code: load only those that you trust.
    """
    source, data = _read(engine)
    trt = import_tensorrt()
    count, reason = count_gpus()
    if count == 0:  # Some releases crash when their runtime finds no driver.
        raise SetupError(f"Loading an engine needs a GPU: {reason}.")
    trt_runtime = _runtime()
    register_standard_plugins()
    try:
        register()
    except SetupError:
        if has_plugins(data):  # Other engines load without our library.
            raise
    with collected_errors() as errors:
        loaded = trt_runtime.deserialize_cuda_engine(data)
    if loaded is None:
        raise InputError(
            f"{release(trt)} cannot load {source}. An engine works only with the TensorRT release "
            "and the kind of GPU that it was built for; build it again on this machine with "
            f"`arctune build-engine`.{explanation(errors)}"
        )
    return loaded


def has_plugins(engine: bytes) -> bool:
    return DOMAIN.encode() in engine


def _read(engine: EngineSource) -> tuple[str, bytes]:
    if isinstance(engine, str | os.PathLike):
        source = os.fspath(engine)
        try:
            data = Path(engine).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {source}: {error.strerror}") from error
    else:
        source, data = "the engine", bytes(engine)
    if not data:
        raise InputError(f"Cannot load {source}: it is empty.")
    return source, data


@functools.cache
def _runtime() -> Any:
    """One for the process, since it must outlive its engines."""
    return import_tensorrt().Runtime(logger())
