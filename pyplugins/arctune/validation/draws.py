"""Random values that meet a demand, and on which a wrong result shows."""

import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import onnx

from arctune.ops import reference
from arctune.ops.hints import Demand
from arctune.validation.tensors import FLOATS, Values
from arctune.validation.uses import uses_of

Random = np.random.Generator
Shape = tuple[int, ...]

_WORDS = ("arc", "tune", "margin", "loss", "the", "of", "a", "class")


def draw(
    random: Random, name: str, shape: Shape, dtype: np.dtype, demand: Demand | None, gentle: bool
) -> np.ndarray:
    """`gentle` keeps floats that nothing asks for in (0, 1), where most functions are finite."""
    if dtype.kind == "O":
        return np.array(random.choice(_WORDS, shape), object)
    kind = demand.kind if demand else "any"
    values: Any
    if "mask" in name.lower() and kind not in ("index", "distinct"):
        values = _mask(random, shape)
    elif dtype.kind == "b" or kind == "flag":
        values = random.permutation(np.arange(math.prod(shape)) % 2 == 0).reshape(shape)
    elif demand and kind in ("index", "distinct", "length"):
        most = np.iinfo(dtype).max + 1 if dtype.kind in "iu" else demand.size
        values = _indices(random, shape, demand, max(min(demand.size, most), 1), dtype.kind != "u")
    elif dtype not in FLOATS:
        low, high = (0, 2**31) if kind == "seed" else (0, 256) if dtype == np.uint8 else (1, 9)
        values = random.integers(low, high, shape)
    elif demand:
        values = _floats(random, shape, demand)
    else:
        values = random.uniform(0.05, 0.95, shape) if gentle else random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def _mask(random: Random, shape: Shape) -> np.ndarray:
    """Ones, then padding. The first row is full, and none is empty."""
    if not shape or not math.prod(shape):
        return np.ones(shape)
    lengths = random.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
    lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths


def _indices(random: Random, shape: Shape, demand: Demand, size: int, signed: bool) -> np.ndarray:
    count = math.prod(shape)
    if demand.kind == "length":
        return random.integers(1, size + 1, shape)
    if demand.kind == "distinct" and count <= size:
        return random.choice(size, count, replace=False).reshape(shape)
    if demand.kind == "distinct" and shape[axis := _axis(shape, demand)] <= size:
        return (np.argsort(random.random(shape), axis) + random.integers(size)) % size
    values = random.integers(size, size=count)
    if count >= 4:  # both ends, a repeat, and a row to skip
        values[:3] = size - 1, 0, values[3]
        if demand.ignored is not None and signed and count > 4:
            values[4] = demand.ignored
    return values.reshape(shape)


def _axis(shape: Shape, demand: Demand) -> int:
    return demand.axis if -len(shape) <= demand.axis < len(shape) else -1


def _floats(random: Random, shape: Shape, demand: Demand) -> np.ndarray:
    if demand.kind == "weights":
        return random.standard_normal(shape) / math.sqrt(max(demand.size, 1))
    if demand.kind == "rate":
        return random.uniform(0.1, 0.5, shape)
    if demand.kind == "positive" or not shape or not math.prod(shape):
        return random.uniform(0.1, 0.9, shape)
    axis = _axis(shape, demand)
    if demand.kind == "cosines":
        return _with_peaks(random, random.uniform(-0.99, 0.7, shape), axis, 0.8, 0.95)
    # The peaks hold about half of a row, however wide it is.
    height = math.log(shape[axis])
    logits = _with_peaks(random, random.standard_normal(shape), axis, height - 1, height + 1)
    return logits if demand.kind == "logits" else reference.softmax(logits, axis=axis)


def _with_peaks(random: Random, x: np.ndarray, axis: int, low: float, high: float) -> np.ndarray:
    shape = list(x.shape)
    shape[axis] = min(3, (x.shape[axis] + 3) // 4)
    places = random.integers(x.shape[axis], size=shape)
    np.put_along_axis(x, places, random.uniform(low, high, shape), axis)
    return x


def couple(node: onnx.NodeProto, values: Mapping[str, Any], free: Container[str]) -> Values:
    """New values for those of the `free` inputs that must fit a node's other inputs."""
    coupled: Values = {}
    for hints, use, names in uses_of(node, values):
        formals = {formal for formal, name in names.items() if name in free and name in node.input}
        coupled |= {names[formal]: x for formal, x in hints.coupled(use, formals).items()}
    return coupled
