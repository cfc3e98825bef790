"""Inputs, and expected outputs, from the files that users have."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
import safetensors
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from arctune.errors import InputError
from arctune.validation.sizes import check_fit
from arctune.validation.subject import Subject
from arctune.validation.tensors import BFLOAT16, FLOATS, Values, is_text

Inputs = Mapping[str, Any] | str | os.PathLike[str]

_FORMATS = ".npz, .npy, .safetensors, .json or .pb, or a folder of .pb or .npy files"
_DAMAGE = (
    *(ValueError, TypeError, KeyError, EOFError, SyntaxError, TokenError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, DecodeError, safetensors.SafetensorError),
)


@dataclass(frozen=True)
class Sample:
    source: str
    inputs: Values
    outputs: Values
    unused: list[str]


def read_samples(inputs: Inputs | None, subject: Subject) -> list[Sample]:
    """One sample, or one for each test_data_set folder."""
    if inputs is None or isinstance(inputs, Mapping):
        return [_sample("the inputs", dict(inputs or {}), subject)]
    if not isinstance(inputs, str | os.PathLike):
        raise InputError(f"inputs: expected a mapping or a path, got {type(inputs).__name__}")
    path, samples = Path(inputs).expanduser(), []
    for each in sorted(filter(Path.is_dir, path.glob("test_data_set_*"))) or [path]:
        arrays = _read_folder(each, subject) if each.is_dir() else _read_file(each, subject)
        if not arrays:
            raise InputError(f"{each} holds no arrays. Expected {_FORMATS}.")
        samples.append(_sample(str(each), arrays, subject))
    return samples


def _read_folder(folder: Path, subject: Subject) -> Values:
    """Files named after tensors, or numbered as in input_0.pb and output_0.pb."""
    sides = {"input": [value.name for value in subject.inputs], "output": subject.outputs}
    known, arrays = {*sides["input"], *sides["output"]}, dict[str, Any]()
    for path in sorted([*folder.glob("*.pb"), *folder.glob("*.npy")]):
        if path.name.startswith("."):
            continue
        ((name, array),) = _read_file(path, subject).items()
        numbered = re.fullmatch(r"(input|output)_([0-9]+)", path.stem)
        if name not in known and numbered and int(numbered[2]) < len(sides[numbered[1]]):
            name = sides[numbered[1]][int(numbered[2])]
        arrays.setdefault(name, array)
    return arrays


def _read_file(path: Path, subject: Subject) -> Values:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith((b"\x93NUMPY", b"PK")) and suffix not in (".pt", ".pth"):
                loaded = np.load(file, allow_pickle=False)
                return {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if suffix == ".json":
                loaded = json.load(file)
                return loaded if isinstance(loaded, dict) else {path.stem: loaded}
            if suffix == ".safetensors":
                return {name: _tensor(**t) for name, t in safetensors.deserialize(file.read())}
            if suffix == ".pb":
                tensor = onnx.TensorProto.FromString(file.read())
                return {tensor.name or path.stem: numpy_helper.to_array(tensor, str(path.parent))}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or holds no tensors (pickled objects are never loaded): {error}"
        ) from error
    problem = "is damaged" if suffix in (".npz", ".npy") else "is in no format that holds inputs"
    raise InputError(f"{path} {problem}. Expected {_FORMATS}.")


def _tensor(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    special = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)}
    kind = special[dtype] if dtype in special else f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"
    return np.frombuffer(data, kind).reshape(shape)


def _sample(source: str, arrays: Values, subject: Subject) -> Sample:
    graph, needed = subject.model.graph, [value.name for value in subject.inputs]
    inputs = {value.name: value for value in graph.input}
    outputs = {value.name: value for value in graph.output if value.name not in inputs}
    if arrays and not arrays.keys() & inputs.keys():
        # Saved with no names, or under another name for the only input.
        unknown = [name for name in arrays if name not in outputs]
        numbered = unknown == [f"arr_{number}" for number in range(len(needed))]
        if numbered or len(unknown) == len(needed) == 1:
            names = dict(zip(unknown, needed, strict=True))
            arrays = {names.get(name, name): x for name, x in arrays.items()}
    unused = [str(name) for name in arrays if name not in inputs and name not in outputs]
    missing = [name for name in needed if name not in arrays]
    if missing and (unused or arrays.keys() & outputs.keys()):
        raise InputError(
            f"{source}: found {', '.join(map(repr, arrays))}, but no {missing[0]!r}. "
            f"The model's inputs are {', '.join(map(repr, needed))}."
        )
    given, expected = (
        {name: _converted(x, side[name], source) for name, x in arrays.items() if name in side}
        for side in (inputs, outputs)
    )
    for name, x in given.items():
        if isinstance(x, np.ndarray):
            check_fit(inputs[name], x.shape, source)
    return Sample(source, given, expected, unused)


def _converted(value: Any, declared: onnx.ValueInfoProto, source: str) -> Any:
    """The value in the tensor's type, if that loses no more than rounding does."""
    if not (kind := declared.type.tensor_type.elem_type):
        return value
    dtype, what = helper.tensor_dtype_to_np_dtype(kind), f"{source}: {declared.name!r}"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from error
    if array.dtype.str[1:] == "V2" and array.dtype != BFLOAT16:  # as NumPy saves bfloat16
        array = array.view(BFLOAT16)
    if dtype.kind == "O" and is_text(array):
        return array.astype(str).astype(object)
    if dtype.kind == "O" or not np.can_cast(array.dtype, np.float64):
        wanted = "text" if dtype.kind == "O" else f"numbers of type {dtype}"
        got = {"U": "text", "S": "text", "O": "nulls or other objects"}.get(array.dtype.kind)
        raise InputError(f"{what}: expected {wanted}, got {got or array.dtype}.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        lost = np.isfinite(array) != np.isfinite(result) if dtype in FLOATS else result != array
    if np.any(lost):
        raise InputError(f"{what} holds {array[lost].flat[0]}, which is no {dtype} number.")
    return result
