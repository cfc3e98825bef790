"""Arithmetic on shapes whose sizes may be names.

A size is an int, or a product such as "12*batch*length"; None is a number of which nothing is
known. Small integer tensors are followed through the graph as object arrays of these, which is how
the Shape, Gather, Concat, Reshape chains of exported models get exact result shapes.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from arctune.graph.nodes import attribute

Dim = int | str
Shape = tuple[Dim, ...]
Entry = Dim | None

LONGEST = 64  # Longer integer tensors are data, not shapes.
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def factors(size: Dim) -> tuple[int, Counter[str]]:
    """The number and the names whose product is `size`."""
    if not isinstance(size, str):
        return size, Counter()
    parts = size.split("*")
    names = Counter(part for part in parts if not part.isdigit())
    return math.prod(int(part) for part in parts if part.isdigit()), names


def _join(number: int, names: Counter[str]) -> Entry:
    if not names or number == 0:
        return number
    if number < 0:
        return None
    return "*".join(([str(number)] if number > 1 else []) + sorted(names.elements()))


def product(sizes: Iterable[Entry]) -> Entry:
    number, names = 1, Counter[str]()
    for size in sizes:
        if size is None:
            return None
        factor, more = factors(size)
        number, names = number * factor, names + more
    return _join(number, names)


def quotient(top: Entry, bottom: Entry) -> Entry:
    if top is None or bottom is None or bottom == 0:
        return None
    if isinstance(top, int) and isinstance(bottom, int):
        return abs(top) // abs(bottom) * (1 if (top < 0) == (bottom < 0) else -1)
    (number, names), (divisor, removed) = factors(top), factors(bottom)
    if number % divisor or removed - names:
        return None
    return _join(number // divisor, names - removed)


def is_concrete(entries: Iterable[Entry]) -> bool:
    return all(isinstance(entry, int) for entry in entries)


def _on_ints(function: Callable[[int, int], int]) -> Callable[[Entry, Entry], Entry]:
    def apply(a: Entry, b: Entry) -> Entry:
        return function(a, b) if isinstance(a, int) and isinstance(b, int) else None

    return apply


def _equal(a: Entry, b: Entry) -> Entry:
    if a is None or b is None:
        return None
    if a == b or is_concrete((a, b)):
        return a == b
    return False if any(isinstance(x, int) and x < 0 for x in (a, b)) else None


def _times(a: Entry, b: Entry) -> Entry:
    return product((a, b))


def _negative(a: Entry) -> Entry:
    return product((a, -1))


def _choose(condition: Entry, a: Entry, b: Entry) -> Entry:
    return None if condition is None else a if condition else b


_ELEMENTWISE: dict[str, tuple[Callable[..., Entry], int]] = {
    "Add": (_on_ints(operator.add), 2),
    "Sub": (_on_ints(operator.sub), 2),
    "Min": (_on_ints(min), 2),
    "Max": (_on_ints(max), 2),
    "Neg": (_negative, 1),
    "Mul": (_times, 2),
    "Div": (quotient, 2),
    "Equal": (_equal, 2),
    "Where": (_choose, 3),
}


def evaluate(node: onnx.NodeProto, args: Sequence[np.ndarray], shape: tuple[int, ...]) -> Any:
    """The entries of an integer node's result, of the given shape; None if it is not followed."""
    op = node.op_type
    if op in _ELEMENTWISE and len(args) == _ELEMENTWISE[op][1]:
        return np.frompyfunc(*_ELEMENTWISE[op], 1)(*args)
    if op in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return args[0].reshape(shape)
    if op == "Cast" and attribute(node, "to") in INDEX_TYPES:
        return args[0]
    if op == "Concat":
        return np.concatenate(args, attribute(node, "axis"))
    if op == "ReduceProd" and math.prod(shape) == 1:
        return np.full(shape, product(args[0].flat), object)
    if op == "Range":
        return list(range(*(arg.item() for arg in args)))
    if op == "ConstantOfShape":
        return np.full(shape, onnx.numpy_helper.to_array(attribute(node, "value")).item(), object)
    if op == "Transpose":
        return args[0].transpose(attribute(node, "perm"))
    if op == "Expand":
        return np.broadcast_to(args[0], shape)
    if not all(is_concrete(arg.flat) for arg in args[1:]):
        return None
    if op == "Mod" and not attribute(node, "fmod") and args[1].all():
        return np.frompyfunc(_on_ints(operator.mod), 2, 1)(*args)
    if op == "Gather":
        return args[0].take(args[1].astype(np.int64), attribute(node, "axis", 0))
    if op == "Slice" and all(node.input):
        data, starts, ends = args[:3]
        axes = args[3] if len(args) > 3 else range(len(starts))
        steps = args[4] if len(args) > 4 else [1] * len(starts)
        index = [slice(None)] * data.ndim
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            index[axis] = slice(*bounds)
        return data[tuple(index)]
    return None


def reshaped(source: Shape | None, target: Sequence[Entry], allow_zero: bool) -> list[Entry]:
    """The shape that Reshape gives."""
    sizes = list(target)
    for axis, size in enumerate(sizes):
        if size == 0 and not allow_zero:
            sizes[axis] = None if source is None else source[axis]
    if -1 in sizes:
        axis = sizes.index(-1)
        rest = product(sizes[:axis] + sizes[axis + 1 :])
        sizes[axis] = None if source is None else quotient(product(source), rest)
    return sizes


def clipped(size: str, limit: int) -> str:
    """The name of min(size, limit), which is what position tables are cut to."""
    return f"min({size},{limit})"


def _is_clipped(a: Entry, b: Entry) -> bool:
    return isinstance(a, str) and a.startswith(f"min({b},")


def broadcast(a: Sequence[Entry], b: Sequence[Entry]) -> list[Entry]:
    rank = max(len(a), len(b))
    sizes: list[Entry] = []
    for x, y in zip([1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b], strict=True):
        if x == 1 or y == 1 or x == y:
            sizes.append(y if x == 1 else x)
        elif _is_clipped(x, y) or _is_clipped(y, x):
            sizes.append(y if _is_clipped(x, y) else x)
        else:
            sizes.append(next((size for size in (x, y) if isinstance(size, int)), None))
    return sizes
