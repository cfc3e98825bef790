"""Reading and writing models of any size, with their large weights left on disk."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from arctune.errors import InputError
from arctune.graph.nodes import all_graphs, subgraphs
from arctune.utils.files import replacing

_LARGEST_INLINE = 1024  # elements; a search reads constants up to this size as a matter of course
_CHUNK = 2**24
_ALIGNMENT = 2**16  # lets a runtime map the weights into memory


class _Stored(NamedTuple):
    file: Path
    offset: int
    length: int


def is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > _LARGEST_INLINE


def read(path: Path) -> ModelProto:
    """The model, with all its tensors but the main graph's large external ones loaded."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise InputError(f"{path} is not an ONNX model: it has no outputs.")
        for tensor in model.graph.initializer:
            if uses_external_data(tensor):
                _stored(tensor, path.parent)
        for tensor in _small_or_nested(model):
            load(tensor, path.parent)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except DecodeError as error:
        raise InputError(f"{path} is not a whole ONNX model: {error}") from error
    return model


def load(tensor: TensorProto, folder: Path) -> None:
    if uses_external_data(tensor):
        file, offset, length = _stored(tensor, folder)
        with file.open("rb") as handle:
            handle.seek(offset)
            tensor.raw_data = handle.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def view(tensor: TensorProto, folder: Path | None) -> np.ndarray | None:
    """A tensor's values, mapped from its file if it has one."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    if folder is None:
        return None
    file, offset, length = _stored(tensor, folder)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if not length or length != dtype.itemsize * math.prod(tensor.dims):  # as when packed in 4 bits
        return None
    return np.memmap(file, dtype, "r", offset, tuple(tensor.dims))


def write(model: ModelProto, out: Path, source: Path | None) -> None:
    """Writes `out`, and `out`.data for external weights, to which the model then refers."""
    external = [tensor for tensor in model.graph.initializer if uses_external_data(tensor)]
    if external and source is None:
        raise InputError(f"The data of '{external[0].name}' is not loaded: give the model's path.")
    places = [_stored(tensor, source.parent) for tensor in external] if source else []
    data = out.resolve().with_name(f"{out.resolve().name}.data")
    if source and any(_same(out, place.file) for place in places):
        raise InputError(f"Cannot write {out}: it holds the weights of {source}.")
    # A model that replaces its source keeps the source's weights: two files cannot change at once.
    shares = source is not None and (
        _same(out, source) or any(_same(data, place.file) for place in places)
    )
    if shares and external and source and not _same(out.parent, source.parent):
        raise InputError(f"Cannot write {out}: {source} or its weights would be replaced.")
    with replacing(out) as draft:
        if external and not shares:
            with draft.with_name(data.name).open("wb") as handle:
                for tensor, place in zip(external, places, strict=True):
                    _move(tensor, place, handle, data.name)
        try:
            draft.write_bytes(model.SerializeToString())
        except (EncodeError, ValueError) as error:
            raise InputError(
                f"Cannot write {out}: the model is over 2 GiB. Save it with its weights as "
                "external initializers, and give its path."
            ) from error


def _same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def _move(tensor: TensorProto, place: _Stored, target: BinaryIO, location: str) -> None:
    if place.length >= 16 * _ALIGNMENT:
        target.write(bytes(-target.tell() % _ALIGNMENT))
    else:
        target.write(bytes(-target.tell() % 64))
    entries = {"location": location, "offset": target.tell(), "length": place.length}
    with place.file.open("rb") as handle:
        handle.seek(place.offset)
        for start in range(0, place.length, _CHUNK):
            target.write(handle.read(min(_CHUNK, place.length - start)))
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _stored(tensor: TensorProto, folder: Path) -> _Stored:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePosixPath(entries.get("location", ""))
    if location.is_absolute() or ".." in location.parts or not location.parts:
        raise InputError(f"The data of '{tensor.name}' is not in the model's folder: '{location}'.")
    file = folder / location
    size = file.stat().st_size
    numbers = [entries.get(key) or "0" for key in ("offset", "length")]
    if not all(number.isdecimal() for number in numbers) or not os.access(file, os.R_OK):
        raise InputError(f"Cannot read the data of '{tensor.name}' from {file}.")
    offset, length = map(int, numbers)
    if offset + length > size:
        raise InputError(f"{file} is cut short: it does not hold all of '{tensor.name}'.")
    return _Stored(file, offset, length or size - offset)


def _small_or_nested(model: ModelProto) -> Iterator[TensorProto]:
    yield from (tensor for tensor in model.graph.initializer if not is_large(tensor))
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    graphs = [graph for node in nodes for top in subgraphs(node) for graph in all_graphs(top)]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    for sparse in (s for graph in (model.graph, *graphs) for s in graph.sparse_initializer):
        yield from (sparse.values, sparse.indices)
    for node in (*nodes, *(node for graph in graphs for node in graph.node)):
        for attr in node.attribute:
            yield from (attr.t, *attr.tensors)
