"""Tensors whose values are in a file beside the model."""

import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from arctune.errors import InputError
from arctune.graph.streamed import Streamed
from arctune.graph.weights import byte_size, is_external
from arctune.utils.external_data import data_file

if TYPE_CHECKING:
    import onnx_ir


class Place(NamedTuple):
    file: Path
    offset: int
    length: int


def locate(tensor: TensorProto, source: Path | None) -> Place:
    """Where the values of an external tensor are, given the path of its model."""
    if source is None:
        raise InputError(f"The data of '{tensor.name}' is not loaded: give the model's path.")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = data_file(source, entries.get("location", ""))
    if file is None:
        raise InputError(
            f"The data of '{tensor.name}' is not in the folder of {source}: "
            f"'{entries.get('location', '')}' leads out of it. Put the file beside the model."
        )
    try:
        size = file.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    numbers = [entries.get(key) or "0" for key in ("offset", "length")]
    if not all(n.isdecimal() for n in numbers) or not (file.is_file() and os.access(file, os.R_OK)):
        raise InputError(f"Cannot read the data of '{tensor.name}' from {file}.")
    offset, length = map(int, numbers)
    needed = byte_size(tensor)
    if length not in (0, needed):
        raise InputError(f"{source} is damaged: '{tensor.name}' has {length} bytes, not {needed}.")
    if offset + needed > size:
        raise InputError(f"{file} is cut short: it does not hold all of '{tensor.name}'.")
    return Place(file, offset, needed)


def _as_ir(tensor: TensorProto, source: Path | None) -> "onnx_ir.TensorProtocol":
    """The tensor as onnx-ir reads and copies it, a piece at a time."""
    import onnx_ir as ir

    if not is_external(tensor):
        return ir.serde.deserialize_tensor(tensor)
    # With no base folder, onnx-ir does not apply its own rule, which refuses the hub's links.
    place, shape = locate(tensor, source), ir.Shape(tensor.dims)
    return ir.ExternalTensor(*place, ir.DataType(tensor.data_type), shape=shape, name=tensor.name)


def values(tensor: TensorProto, source: Path | None) -> np.ndarray:
    """A tensor's values, mapped from its file if it has one."""
    return _as_ir(tensor, source).numpy() if is_external(tensor) else numpy_helper.to_array(tensor)


def internalize(tensor: TensorProto, source: Path | None) -> None:
    """Reads an external tensor's values into the message."""
    if is_external(tensor):
        file, offset, length = locate(tensor, source)
        with file.open("rb") as handle:  # quicker than importing onnx-ir, which predicting avoids
            handle.seek(offset)
            tensor.raw_data = handle.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def externalize(
    tensors: list[tuple[TensorProto, Streamed | None]], file: Path, source: Path | None
) -> None:
    """Writes each tensor's values, or the array given with it, to `file`, and points it there."""
    import onnx_ir as ir

    class InPieces(ir.LazyTensor):
        def __init__(self, tensor: TensorProto, values: Streamed) -> None:
            def whole() -> ir.Tensor:
                return ir.Tensor(np.concatenate(list(values.pieces())))

            kind, shape = ir.DataType(tensor.data_type), ir.Shape(values.shape)
            super().__init__(whole, kind, shape, name=tensor.name)
            self._values = values

        def tofile(self, file: IO[bytes]) -> None:
            self._values.tofile(file)

    contents = [_as_ir(t, source) if a is None else InPieces(t, a) for t, a in tensors]
    written = ir.external_data.convert_tensors_to_external(
        contents, file.parent, file.name, alignment=4096, align_threshold=0
    )
    for (tensor, _), stored in zip(tensors, written, strict=True):
        tensor.CopyFrom(ir.to_proto(stored))
