"""MaxPool's Indices and its gradient, as lookups in constant tables of the windows."""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from arctune.graph import symbolic
from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, attributes, op_of


def is_regular(b: Builder, pool: onnx.NodeProto) -> bool:
    """The tables need the image's size. Runtimes disagree on where dilated SAME windows lie."""
    dilated = max(attribute(pool, "dilations") or [1]) > 1
    return (
        symbolic.is_concrete(b.shape(pool.input[0])[2:] + b.shape(pool.output[0])[2:])
        and not attribute(pool, "storage_order")
        and not (dilated and attribute(pool, "auto_pad", "").startswith("SAME"))
    )


def indices(b: Builder, pool: onnx.NodeProto) -> None:
    """Defines both of a pool's outputs."""
    x, (y, flat) = pool.input[0], pool.output
    b.op("MaxPool", x, out=y, name=pool.name, **attributes(pool))
    area = math.prod(map(int, b.shape(x)[2:]))
    winners = b.cast(_winners(b, x, _windows(b, pool)), np.int64)
    planes = b.op("Squeeze", b.op("Shape", winners, end=1), [0])
    starts = b.op("Unsqueeze", b.op("Mul", b.op("Range", 0, planes, 1), area), [1])
    b.op("Reshape", b.op("Add", winners, starts), b.sizes(b.shape(y)), out=flat)


def unpooled_by(
    b: Builder, scatter: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto]
) -> onnx.NodeProto | None:
    """The pool at whose flattened Indices a scatter adds, into a vector as long as its input."""
    reshape = makers.get(scatter.input[1])
    pool = makers.get(reshape.input[0]) if reshape and op_of(reshape) == "Reshape" else None
    if not (reshape and pool and op_of(pool) == "MaxPool" and is_regular(b, pool)):
        return None
    fits = b.shape(scatter.input[0]) == (symbolic.product(b.shape(pool.input[0])),)
    return pool if fits and attribute(scatter, "reduction") == "add" else None


def unpool(b: Builder, scatter: onnx.NodeProto, pool: onnx.NodeProto) -> None:
    """Each place sums the values of those windows around it that it won."""
    x, (start, _, values) = pool.input[0], scatter.input
    windows = _windows(b, pool)
    around, place = _around(windows, math.prod(map(int, b.shape(x)[2:])))
    won = b.op("Equal", b.op("Gather", _winners(b, x, windows), around, axis=1), place)
    offered = b.op("Gather", b.reshape(values, [-1, windows.shape[1]]), around, axis=1)
    total = b.op("ReduceSum", b.op("Where", won, offered, 0), [1])
    b.op("Add", start, b.reshape(total, [-1]), out=scatter.output[0])


def _windows(b: Builder, pool: onnx.NodeProto) -> np.ndarray:
    """[tap, window]: the place in a plane that is read. Padding repeats a place of its window."""
    kernel, mode = attribute(pool, "kernel_shape"), attribute(pool, "auto_pad", "")
    rank = len(kernel)
    strides, dilations = (attribute(pool, name) or [1] * rank for name in ("strides", "dilations"))
    pads = attribute(pool, "pads") or [0] * rank
    table = np.zeros((1, 1), np.int32)
    for axis, taps in enumerate(kernel):
        size, count = (int(b.shape(name)[2 + axis]) for name in (pool.input[0], pool.output[0]))
        before = pads[axis]
        if mode.startswith("SAME"):
            total = max(0, (count - 1) * strides[axis] + taps - size)
            before = (total + (mode == "SAME_LOWER")) // 2
        read = (
            np.arange(taps)[:, None] * dilations[axis] + np.arange(count) * strides[axis] - before
        )
        inside = (read >= 0) & (read < size)
        read = np.where(inside, read, read.min(0, where=inside, initial=size - 1))
        joined = table[:, None, :, None] * size + read[None, :, None, :]
        table = joined.reshape(len(table) * taps, -1).astype(np.int32)
    return table


def _winners(b: Builder, x: str, windows: np.ndarray) -> str:
    """[plane, window]: the place of the first largest entry. ArgMax promises no order for ties."""
    area = math.prod(map(int, b.shape(x)[2:]))
    taps = b.op("Gather", b.reshape(x, [-1, area]), windows, axis=1)
    beaten = b.op("Less", taps, b.op("ReduceMax", taps, [1]))
    return b.op(
        "ReduceMin", b.op("Where", beaten, b.const(area, np.int32), windows), [1], keepdims=0
    )


def _around(windows: np.ndarray, area: int) -> tuple[np.ndarray, np.ndarray]:
    """Two tables [slot, place]: the windows that read a place, and that place or, if none, -1."""
    count = windows.shape[1]
    place, window = np.divmod(np.unique(windows.astype(np.int64) * count + np.arange(count)), count)
    slot = np.arange(len(place)) - np.searchsorted(place, place)
    around = np.zeros((slot.max() + 1, area), np.int32)
    places = np.full_like(around, -1)
    around[slot, place], places[slot, place] = window, place
    return around, places
