"""The files of a saved Paddle program."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from onnx import helper

from arctune.data.labels import listed
from arctune.errors import InputError
from arctune.importers.paddle.pir import Value
from arctune.model.backbone import LARGEST_BYTES

T = TypeVar("T")

_SUFFIXES = (".json", ".pdmodel")
_WEIGHTS_ALONE = (".pdparams", ".pdopt")
# Before each tensor: a version, the levels of a ragged tensor, a version, the description's size.
_TENSOR_HEADER = struct.Struct("<IQIi")


def find_files(given: Path, params: Path | Any) -> tuple[Path, Path]:
    """The program, and where its weights should be."""
    if given.suffix in _WEIGHTS_ALONE:
        raise InputError(
            f"{given} holds weights but no program. Save the model with paddle.jit.save."
        )
    prefix = given.with_suffix("") if given.suffix == ".pdiparams" else given
    found = [prefix] if prefix.is_file() else []
    found = found or [p for suffix in _SUFFIXES if (p := Path(f"{prefix}{suffix}")).is_file()]
    if not found and given.is_dir():
        found = sorted(p for p in given.iterdir() if _is_program(p))
    if not found:
        raise InputError(f"There is no Paddle program (.json or .pdmodel) at {given}.")
    if len(found) > 1:
        names = listed([path.name for path in found])
        raise InputError(f"{given} may mean {names}. Name one of these files.")
    return found[0], params or found[0].with_suffix(".pdiparams")


def _is_program(path: Path) -> bool:
    if path.suffix != ".json" or not path.is_file():
        return path.suffix == ".pdmodel"
    with path.open("rb") as file:
        return b'"base_code"' in file.read(256)


def is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".json" or file.read(1) == b"{"


def read_program(path: Path, shown: Path, use: Callable[[dict], T]) -> T:
    """Parses a program in Paddle 3's format, and passes it to `use`."""
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or "program" not in document:
            raise InputError(f"{shown} is JSON, but not a saved Paddle program.")
        return use(document)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{shown} is not a whole Paddle program: {error!r}") from error


def check_weights(path: Path, weights: Mapping[str, Value], program: Path) -> None:
    """The file holds nameless tensors in the order of their names. paddle2onnx trusts it."""
    if not weights:
        return
    if not path.is_file():
        raise InputError(f"{program} needs its weights, and {path} is missing. Give --params.")
    size = path.stat().st_size
    if size > LARGEST_BYTES:
        raise InputError(f"{path} has {size / 2**30:.1f} GiB of weights. The limit is 2 GiB.")
    problem = f"{path} is damaged, or is not the weights of {program}"
    with path.open("rb") as file:
        for name, value in sorted(weights.items()):
            header = file.read(_TENSOR_HEADER.size).ljust(_TENSOR_HEADER.size, b"\xff")
            *zeros, length = _TENSOR_HEADER.unpack(header)
            if any(zeros) or not 0 < length < 1024 or _shape(file.read(length)) != value.shape:
                raise InputError(f"{problem}: expected {name!r} with the shape {value.shape}.")
            itemsize = helper.tensor_dtype_to_np_dtype(value.element_type).itemsize
            file.seek(math.prod(size or 0 for size in value.shape) * itemsize, 1)
        if file.tell() != size:
            raise InputError(f"{problem}: expected {file.tell():,} bytes, found {size:,}.")


def _shape(description: bytes) -> list[int]:
    """A protobuf message of varints: tag, type, then a tag and a size for each axis."""
    numbers, number, shift = [], 0, 0
    for byte in description:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number)
            number = shift = 0
    return numbers[3::2]
