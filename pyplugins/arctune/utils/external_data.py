"""The files beside an ONNX model that hold its weights.

This is below the graph layer because replacing any file must spare, or move, a model's data.
"""

import hashlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from arctune.utils.wire_format import read_apart

_FIRST_BYTE = b"\x08"  # the tag of ir_version, with which a model starts
_LARGEST_MODEL = 2**31  # protobuf's limit, in bytes
_DIGITS = 16


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, of subgraphs and functions too."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _node_tensors(function.node)


def data_file(source: Path, location: str) -> Path | None:
    """None if the location leaves the model's folder, by its spelling or through a link."""
    if not isinstance(location, str) or "\0" in location:
        return None
    relative = PurePosixPath(location)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        return None
    real_folder = Path(os.path.realpath(source)).parent
    file = source.parent / relative
    if not os.path.lexists(file) and os.path.lexists(real_folder / relative):
        file = real_folder / relative
    folder = source.parent.resolve()
    roots = [folder, real_folder]
    # The hub's CACHE/REPOSITORY/snapshots holds links into REPOSITORY/blobs and CACHE/blobs.
    for snapshots in (parent for parent in folder.parents if parent.name == "snapshots"):
        roots += [parent / "blobs" for parent in snapshots.parents[:2]]
    return file if any(map(Path(os.path.realpath(file)).is_relative_to, roots)) else None


def data_files(path: Path) -> list[Path]:
    """The other files that loading the model at `path` reads; none if it is not a model."""
    if not _may_be_model(path):
        return []
    try:
        with path.open("rb") as file:
            model = onnx.load_from_string(read_apart(file)[0])
    except (DecodeError, UnicodeDecodeError):
        return []
    locations = dict.fromkeys(entry.value for entry in _location_entries(model))
    return list(dict.fromkeys(filter(None, (data_file(path, name) for name in locations))))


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


def _location_entries(model: onnx.ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in tensor.external_data if entry.key == "location")


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attr in (attr for node in nodes for attr in node.attribute):
        yield from [attr.t] if attr.HasField("t") else attr.tensors
        for sparse in [attr.sparse_tensor] if attr.HasField("sparse_tensor") else []:
            yield from (sparse.values, sparse.indices)
        for graph in [attr.g] if attr.HasField("g") else attr.graphs:
            yield from _graph_tensors(graph)
