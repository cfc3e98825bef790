"""Telling a damaged model file from a fault of our own, once something has gone wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from arctune import runtime
from arctune.errors import ArctuneError, InputError
from arctune.graph import storage


@contextmanager
def diagnosing(*models: Path | None) -> Iterator[None]:
    """Turns an unforeseen error into one that names a model, if that model is not valid ONNX.

    The checks come afterwards because they are slow, and stricter than models in use need to be.
    """
    try:
        yield
    except (ArctuneError, OSError, MemoryError):
        raise
    except Exception as error:
        for path in filter(None, models):
            if damage := _damage(path):
                raise InputError(f"{path} is not a valid ONNX model: {damage}") from error
        raise


def _damage(path: Path) -> str | None:
    if name := next(_undecoded(storage.load(path, weights=False)), None):
        return f"{name!r:.80} is not UTF-8 text."
    options = runtime.import_onnxruntime().SessionOptions()
    options.log_severity_level = 4
    try:
        runtime.create_session(path, options=options, kernels=False)
        onnx.checker.check_model(path, full_check=True)
    except MemoryError:
        return None
    except Exception as error:  # ONNX Runtime's errors have no common base
        return str(error)
    return None


def _undecoded(message: Any) -> Iterator[bytes]:
    """Protobuf gives bytes for a text field that does not decode."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "extend"):
            value = [value] if message.HasField(field.name) else []
        for item in value:
            if field.type == field.TYPE_MESSAGE:
                yield from _undecoded(item)
            elif isinstance(item, bytes):
                yield item
