"""The files beside an ONNX model that hold its weights."""

import hashlib
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

_FIRST_BYTE = b"\x08"  # the tag of ir_version, with which a model starts
_LARGEST_MODEL = 2**31  # protobuf's limit, in bytes
_DIGITS = 16


def data_files(path: Path) -> list[Path]:
    """The files that the model at `path` names; none if it is not a model."""
    if not _may_be_model(path):
        return []
    try:
        entries = _location_entries(onnx.load_from_string(path.read_bytes()))
        names = {entry.value for entry in entries if isinstance(entry.value, str)}
    except DecodeError:
        return []
    return [path.parent / name for name in sorted(names) if "\0" not in name]


def rename_by_content(file: Path, model_path: Path) -> Path:
    """Renames NAME.data to NAME.DIGEST.data, on disk and in its model."""
    with file.open("rb") as handle:
        digest = hashlib.file_digest(handle, "sha256").hexdigest()[:_DIGITS]
    renamed = file.rename(file.with_suffix(f".{digest}{file.suffix}"))
    model = onnx.load_from_string(model_path.read_bytes())
    for entry in _location_entries(model):
        if entry.value == file.name:
            entry.value = renamed.name
    model_path.write_bytes(model.SerializeToString())
    return renamed


def own_data_files(path: Path) -> list[Path]:
    """The data files that were written for a model of this name, by killed runs too."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGITS}}}\.data")
    files = []
    with suppress(OSError):  # a folder may be writable and not readable
        files = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
    plain = path.with_name(f"{path.name}.data")
    return [*files, plain] if plain.exists() and plain in data_files(path) else files


def remove_unused(files: list[Path]) -> None:
    """Keeps those that any model in their folder names, as a copy of the old model does."""
    for file in files:
        with suppress(OSError):
            if not any(_names(other, file) for other in file.parent.iterdir() if other != file):
                file.unlink()


def _names(path: Path, file: Path) -> bool:
    if not _may_be_model(path):
        return False
    with path.open("rb") as handle, mmap.mmap(handle.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(file.name.encode()) >= 0


def _may_be_model(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < _LARGEST_MODEL:
            with path.open("rb") as handle:
                return handle.read(1) == _FIRST_BYTE
    return False


def _location_entries(message: Any) -> Iterator[onnx.StringStringEntryProto]:
    """Tensors lie in graphs, subgraphs, functions and attributes."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                for item in value if hasattr(value, "extend") else [value]:
                    yield from _location_entries(item)
