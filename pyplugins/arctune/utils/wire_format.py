"""ONNX files with their largest tensors kept apart. Protobuf would copy each several times."""

import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from onnx import GraphProto, ModelProto, TensorProto

_GRAPH, _INITIALIZER = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_NAME, _VALUES = TensorProto.NAME_FIELD_NUMBER, TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
LEAST_BYTES = 2**20


class Span(NamedTuple):
    offset: int
    length: int


def read_apart(
    file: IO[bytes], names: Container[str] | None = None
) -> tuple[bytes, dict[str, Span]]:
    """A model's bytes without the values of large initializers, and where the file has those.

    Only the main graph's initializers are left out: those in `names`, or all.
    """
    spans: dict[str, Span] = {}

    def read(start: int, stop: int) -> bytes:
        file.seek(start)
        return file.read(stop - start)

    def pruned(start: int, end: int, route: tuple[int, ...]) -> bytes:
        pieces, name = [], None
        for number, first, body, stop in _fields(file, start, end):
            if route == (_VALUES,) and number == _NAME:
                name = read(body, stop).decode()
            if number != route[0] or stop - body < LEAST_BYTES:
                continue
            if route[1:]:
                inner = pruned(body, stop, route[1:])
                pieces += [read(start, first), _heading(number, len(inner)), inner]
            elif name is not None and (names is None or name in names):
                pieces.append(read(start, first))
                spans[name] = Span(body, stop - body)
            else:
                continue
            start = stop
        return b"".join([*pieces, read(start, end)])

    size = os.fstat(file.fileno()).st_size
    try:
        if size >= LEAST_BYTES:
            return pruned(0, size, (_GRAPH, _INITIALIZER, _VALUES)), spans
    except ValueError:  # protobuf will say what is wrong
        pass
    return read(0, size), {}


class Values(Protocol):
    @property
    def nbytes(self) -> int: ...

    def tofile(self, file: IO[bytes]) -> None: ...


def write_with(
    path: Path, model: ModelProto, tensors: Sequence[tuple[TensorProto, Values]]
) -> None:
    """Writes the model with more initializers, each given without its values, and those."""
    graph, openings = model.graph.SerializeToString(), []
    for tensor, values in tensors:
        opening = tensor.SerializeToString() + _heading(_VALUES, values.nbytes)
        openings.append(_heading(_INITIALIZER, len(opening) + values.nbytes) + opening)
    size = len(graph) + sum(map(len, openings)) + sum(values.nbytes for _, values in tensors)
    fields = {field.name: value for field, value in model.ListFields() if field.number != _GRAPH}
    with path.open("wb") as file:
        file.writelines([ModelProto(**fields).SerializeToString(), _heading(_GRAPH, size), graph])
        for opening, (_, values) in zip(openings, tensors, strict=True):
            file.write(opening)
            values.tofile(file)


def _fields(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, its start, that of its value, and its end."""
    while start < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if kind not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise ValueError(f"wire type {kind}")
        value = _FIXED_SIZES.get(kind) or _read_varint(file)
        body = file.tell()
        stop = body + value * (kind != _VARINT)
        if stop > end:
            raise ValueError("a field is cut short")
        yield number, start, body, stop
        start = stop


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")


def _heading(number: int, length: int) -> bytes:
    """Of a field of bytes whose number is below 16."""
    digits = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | _BYTES, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])
