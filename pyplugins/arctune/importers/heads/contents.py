"""What a file of tensors holds, whatever its format."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from arctune.data import DiskArray
from arctune.data.readers import npy
from arctune.errors import InputError
from arctune.importers.heads import torch_file
from arctune.importers.heads.torch_file import Record, Stored

_SAFETENSORS_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


@dataclass
class Contents:
    """Names are dotted paths, as in a state dict. A file's only content has the name ""."""

    path: Path
    tensors: dict[str, Stored] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)
    losses: dict[str, str] = field(default_factory=dict)  # pickled pytorch-metric-learning objects


def read_contents(path: Path) -> Contents:
    """The format is told from the first bytes: people give any suffix to any of them."""
    try:
        with path.open("rb") as file:
            start = file.read(48)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if start.startswith(b"\x93NUMPY"):
        return Contents(path, {"": _from_disk(npy.open_npy(path))})
    if start.startswith(b"PK") and path.suffix.lower() == ".npz":
        return Contents(path, _from_npz(path))
    if start[4:9] == b"\0\0\0\0{":
        return Contents(path, _from_safetensors(path))
    if not start.startswith((b"PK", b"\x80")):
        raise InputError(f"{path} is not a PyTorch, safetensors, .npy or .npz file.")
    return _flattened(torch_file.load(path), path)


def _from_disk(array: DiskArray) -> Stored:
    return Stored(array.shape, array.dtype, lambda: array[:])


def _from_npz(path: Path) -> dict[str, Stored]:
    """An array that cannot be centres, such as a scalar, must not stand in the way."""
    tensors, refusal = {}, None
    for name in npy.npz_names(path):
        try:
            tensors[name] = _from_disk(npy.open_npz_array(path, name))
        except npy.DamagedArrayError:
            raise
        except InputError as error:
            refusal = error
    if refusal and not tensors:
        raise refusal
    return tensors


def _from_safetensors(path: Path) -> dict[str, Stored]:
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    tensors = {}
    for name in file.keys():  # noqa: SIM118
        view = file.get_slice(name)
        dtype = np.dtype(_SAFETENSORS_TYPES.get(view.get_dtype(), np.uint8))
        tensors[name] = Stored(tuple(view.get_shape()), dtype, partial(file.get_tensor, name))
    return tensors


def _flattened(saved: Any, path: Path) -> Contents:
    contents, pending, seen = Contents(path), [("", saved)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Stored):
            contents.tensors[name] = value
        elif isinstance(value, int | float):
            contents.numbers[name] = value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Record) and value.package == "pytorch_metric_learning":
                contents.losses[name] = value.kind
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed(
                [
                    (name if key in _MODULE_PARTS else dotted(name, key), item)
                    for key, item in items
                    if isinstance(key, str | int)
                ]
            )
    return contents


def dotted(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
