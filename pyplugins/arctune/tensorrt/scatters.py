"""ScatterElements with a reduction. TensorRT runs it in a plugin, which TensorRT-RTX lacks."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from arctune.graph import symbolic
from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, attributes, op_of
from arctune.graph.symbolic import Dim

# Pairs of an index and a place that may be compared, by whether the model is a training step.
_MOST_PAIRS = {True: 2**27, False: 2**22}
_SHORT_TABLE = 1024  # rows; a batch of unknown length is taken to have more indices than this


def for_plugin(b: Builder, node: onnx.NodeProto) -> None:
    """NVIDIA's plugin takes only int64 indices, and writes out of bounds for a negative one."""
    start, indices, values = node.input
    wrapped = _from_start(b, indices, b.shape(start)[attribute(node, "axis", 0)], np.int64)
    settings = attributes(node) | {"name": node.name, "out": node.output[0]}
    b.op("ScatterElements", start, wrapped, values, **settings)


def dense_form(
    b: Builder, node: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto], is_step: bool
) -> Callable[[], object] | None:
    """What adds the same sums with no scatter that reduces; None if that would cost too much.

    Only a step gets matrix products, which may round to TF32 and carry a NaN to every row.
    """
    start, indices, values = node.input
    shape, given = b.shape(start), b.shape(values)
    axis = attribute(node, "axis", 0) % len(shape)
    spans = all(shape[other] == given[other] for other in range(len(shape)) if other != axis)
    size, count = shape[axis], given[axis]
    if attribute(node, "reduction") != "add" or not spans:
        return None
    form: Callable[..., str]
    pairs: tuple[Dim, ...]
    vector = _repeated_vector(b, indices, axis, makers)
    if is_step and vector and b.dtype(values).kind not in "iu":
        is_short = isinstance(size, int) and size <= (
            count if isinstance(count, int) else _SHORT_TABLE
        )
        form, pairs = (_by_places, (size, count)) if is_short else (_by_repeats, (count, count))
        indices = vector
    else:
        form, pairs = _by_elements, (size, *given)
    known, unknown = symbolic.factors(symbolic.product(pairs) or 0)
    if known > _MOST_PAIRS[is_step] or (unknown and not is_step):
        return None
    total = functools.partial(form, b, indices, values, axis, size)
    return lambda: b.op("Add", start, b.reshape(total(), shape), out=node.output[0])


def _repeated_vector(
    b: Builder, indices: str, axis: int, makers: Mapping[str, onnx.NodeProto]
) -> str | None:
    """The indices before they were expanded, if they vary only along the axis, as Gather's do."""
    shape, maker = b.shape(indices), makers.get(indices)
    source = maker.input[0] if maker and op_of(maker) == "Expand" else indices
    wanted = tuple(size if other == axis else 1 for other, size in enumerate(shape))
    return source if b.info(source).shape == wanted else None


def _scalar(b: Builder, size: Dim, dtype: type) -> str:
    return b.cast(b.op("Squeeze", b.sizes([size]), [0]), dtype)


def _from_start(b: Builder, indices: str, size: Dim, dtype: type = np.int32) -> str:
    indices, limit = b.cast(indices, dtype), _scalar(b, size, dtype)
    return b.op("Where", b.op("Less", indices, 0), b.op("Add", indices, limit), indices)


def _places(b: Builder, size: Dim) -> str:
    return b.op("Range", 0, _scalar(b, size, np.int32), 1)


def _matching_sums(b: Builder, keys: str, indices: str, values: str, axis: int) -> str:
    """[outer, key, inner]: for each key, the sum of the values whose index equals it."""
    shape = b.shape(values)
    outer, inner = (symbolic.product(part) or 0 for part in (shape[:axis], shape[axis + 1 :]))
    same = b.op("Equal", b.op("Unsqueeze", keys, [1]), indices)
    rows = b.reshape(values, [outer, shape[axis], inner])
    return b.op("MatMul", b.cast(same, b.dtype(values)), rows)


def _by_places(b: Builder, vector: str, values: str, axis: int, size: Dim) -> str:
    indices = _from_start(b, b.reshape(vector, [-1]), size)
    return _matching_sums(b, _places(b, size), indices, values, axis)


def _by_repeats(b: Builder, vector: str, values: str, axis: int, size: Dim) -> str:
    """For a long table: each repeat of an index gets the whole sum, so any of them may write it."""
    indices = _from_start(b, b.reshape(vector, [-1]), size)
    sums = _matching_sums(b, indices, indices, values, axis)
    outer, _, inner = b.shape(sums)
    zeros = b.op("Expand", b.const(0, b.dtype(values)), b.sizes([outer, size, inner]))
    places = b.op("Expand", b.op("Unsqueeze", indices, [0, 2]), b.op("Shape", sums))
    return b.op("ScatterElements", zeros, places, sums, axis=1)


def _by_elements(b: Builder, indices: str, values: str, axis: int, size: Dim) -> str:
    """Compares every index with every place, on a new axis before its own."""
    places = b.op("Unsqueeze", _places(b, size), list(range(1, b.rank(values) - axis + 1)))
    same = b.op("Equal", b.op("Unsqueeze", _from_start(b, indices, size), [axis]), places)
    chosen = b.op("Where", same, b.op("Unsqueeze", values, [axis]), 0)
    return b.op("ReduceSum", chosen, [axis + 1], keepdims=0)
