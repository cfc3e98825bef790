"""The sizes of a model's dynamic dimensions."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from arctune.errors import InputError
from arctune.validation.tensors import Values

Shapes = Mapping[str, int | Sequence[int]]
Sizes = dict[str, int]

_BATCH, _IMAGE_BATCH, _CHANNELS, PIXELS = 8, 2, 3, 64
_OTHER = 37  # odd and above a vector's width, so that loops have both a body and a tail


def declared_dims(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """Sizes and names. Dimensions with no name share one size for each position."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"axis {axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]


def check_fit(value: onnx.ValueInfoProto, shape: Sequence[int], source: str) -> None:
    dims = declared_dims(value)
    if dims is not None and (
        len(dims) != len(shape)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=True))
    ):
        raise InputError(f"{source}: the shape {list(shape)} does not fit {_shown(value)}.")


def _shown(value: onnx.ValueInfoProto) -> str:
    dims = declared_dims(value)
    shape = "of any shape" if dims is None else f"[{', '.join(map(str, dims))}]"
    return f"the input {value.name!r} {shape}"


class InputShapes:
    """The inputs' shapes: what the user has set, and the `defaults` of the rest."""

    def __init__(self, inputs: list[onnx.ValueInfoProto], shapes: Shapes, given: Values) -> None:
        by_name = {value.name: value for value in inputs}
        self._dims = {value.name: _dims_or_guess(value) for value in inputs}
        named = {dim for dims in self._dims.values() for dim in dims if isinstance(dim, str)}
        self._set: Sizes = {}
        whole = {name: np.shape(x) for name, x in given.items() if isinstance(x, np.ndarray)}
        for key, size in shapes.items():
            sizes: Any = [size] if isinstance(size, numbers.Integral) else size
            if not isinstance(sizes, list | tuple) or not all(
                isinstance(n, numbers.Integral) and 0 <= int(n) < 2**40 for n in sizes
            ):
                raise InputError(f"--shape {key}: expected a size or a shape, got {size!r}")
            if key in named and len(sizes) == 1:
                self._set[key] = int(sizes[0])
            elif key in by_name:
                check_fit(by_name[key], sizes, "--shape")
                whole.setdefault(key, tuple(map(int, sizes)))
            else:
                raise InputError(
                    f"--shape: the model has no input or dimension {key!r} that can be "
                    f"{'x'.join(map(str, sizes))}. It has {', '.join(map(_shown, inputs))}."
                )
        for name in (name for name in whole if name in by_name):
            for dim, size in zip(self._dims[name], whole[name], strict=False):
                if isinstance(dim, str):
                    self._set.setdefault(dim, size)
            self._dims[name] = list(whole[name])

        self.defaults: Sizes = {}
        for name, dims in sorted(self._dims.items(), key=lambda item: -len(item[1])):
            is_image = len(dims) == 4 and _looks_like_image(name, dims)
            for axis, dim in enumerate(dims):
                if isinstance(dim, str) and dim not in self._set:
                    self.defaults.setdefault(dim, _usual_size(dims, axis, is_image))

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        known = sizes | self._set
        return {
            name: tuple(known[dim] if isinstance(dim, str) else dim for dim in dims)
            for name, dims in self._dims.items()
        }


def _dims_or_guess(value: onnx.ValueInfoProto) -> list[int | str]:
    if (dims := declared_dims(value)) is not None:
        return dims
    integers = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    return ["axis 0"] if value.type.tensor_type.elem_type in integers else ["axis 0", "axis 1"]


def _looks_like_image(name: str, dims: list[int | str]) -> bool:
    return bool({1, 3} & {dims[1], dims[3]}) or "chan" in str(dims[1]) or "pixel" in name


def _usual_size(dims: list[int | str], axis: int, is_image: bool) -> int:
    if "batch" in str(dims[axis]).lower() or axis == 0:
        return _IMAGE_BATCH if is_image else _BATCH
    if not is_image:
        return _OTHER
    return _CHANNELS if axis == 1 and dims[3] not in (1, 3) else PIXELS
