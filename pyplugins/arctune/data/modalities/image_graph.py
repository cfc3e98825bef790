"""An image's preprocessing as standard ONNX ops, step for step as `image_geometry` and Pillow.

ONNX's Resize has three of Pillow's six filters, and crops only by whole pixels without rounding
between the axes. So each axis is resampled here by gathering the taps and weighing them.
Sizes are float64 scalars, which round as Python's do. Pairs are (height, width).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from arctune.graph.builder import Builder

if TYPE_CHECKING:
    from arctune.data.modalities.images import ImagePreprocessor

_SUPPORT = {"box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0}
_LUMA = np.array([[19595], [38470], [7471]], np.float32) / 2**16  # Pillow's, exact in float32


class _Axis(NamedTuple):
    """[start, start + span) is resized to `resized` pixels, and the first `skipped` are cut off."""

    start: str
    span: str
    resized: str
    skipped: str  # negative where there is a border


def add_preprocessing(b: Builder, pixels: str, settings: ImagePreprocessor) -> str:
    """uint8 RGB [batch, height, width, 3] -> the input that `settings` describes."""
    size = (settings.height, settings.width)
    sides = [b.cast(b.op("Gather", b.op("Shape", pixels), np.array(n)), float) for n in (1, 2)]
    rows, columns = _geometry(b, sides, settings)
    if settings.channels == "grey":
        luma = b.op("MatMul", b.cast(pixels, np.float32), _LUMA)
        pixels = b.cast(_to_level(b, luma), np.uint8)
    x = b.op("Transpose", pixels, perm=[2, 1, 0, 3])  # [width, height, batch, channels]
    x, across = _resample(b, x, sides[1], columns, size[1], settings.resample)
    x = b.op("Transpose", b.cast(x, np.uint8), perm=[1, 0, 2, 3])
    x, down = _resample(b, x, sides[0], rows, size[0], settings.resample)
    inside = b.op("And", b.op("Unsqueeze", down, [1, 2, 3]), b.op("Unsqueeze", across, [1, 2]))
    x = b.op("Where", inside, x, np.array(settings.border() if settings.resize else [0], "f"))
    if settings.channels == "bgr":
        x = b.op("Gather", x, [2, 1, 0], axis=3)
    if np.dtype(settings.dtype).kind == "f":
        x = b.op("Sub", b.op("Div", x, 255.0), np.array(settings.mean, np.float32))
        x = b.op("Div", x, np.array(settings.std, np.float32))
    order = [2, 3, 0, 1] if settings.layout == "NCHW" else [2, 0, 1, 3]
    x = b.cast(b.op("Transpose", x, perm=order), settings.dtype)
    shape = (*size, 0, settings.pixel_shape[2])
    return b.op("Reshape", x, [shape[axis] for axis in order])  # for shape inference


def _geometry(b: Builder, sides: Sequence[str], settings: ImagePreprocessor) -> list[_Axis]:
    size, zero = [_number(b, n) for n in (settings.height, settings.width)], _number(b, 0)
    if settings.resize:
        resized = _resized_sides(b, sides, settings.resize, settings.fit)
        excess = [b.op("Sub", *pair) for pair in zip(resized, size, strict=True)]
        skipped = [_margin(b, one, settings.convention) for one in excess]
        return [_Axis(zero, *rest) for rest in zip(sides, resized, skipped, strict=True)]
    pairs = list(zip(sides, size, strict=True))
    scales = [b.op("Div", want, side) for side, want in pairs]
    axes = []
    for side, want in pairs:
        if settings.fit == "crop":
            scale = b.op("Div", b.op("Max", *scales), settings.crop_fraction)
            start = b.op("Max", b.op("Div", b.op("Sub", side, b.op("Div", want, scale)), 2), 0)
            # Pillow holds the box in float32.
            start, end = (b.cast(edge, np.float32) for edge in (start, b.op("Sub", side, start)))
            span = b.cast(b.op("Sub", end, start), float)
            axes.append(_Axis(b.cast(start, float), span, want, zero))
        elif settings.fit == "pad":
            inner = b.op("Max", b.op("Round", b.op("Mul", side, b.op("Min", *scales))), 1)
            before = _truncated(b, b.op("Div", b.op("Sub", inner, want), 2))
            axes.append(_Axis(zero, side, inner, before))
        else:
            axes.append(_Axis(zero, side, want, zero))
    return axes


def _resized_sides(b: Builder, sides: Sequence[str], target: Sequence[int], fit: str) -> list[str]:
    if fit == "stretch":
        return [_number(b, side) for side in target]
    if fit == "crop" and target[0] == target[1]:
        least = b.op("Min", *sides)
        return [_truncated(b, b.op("Div", b.op("Mul", side, target[0]), least)) for side in sides]
    ratios = (b.op("Div", side, want) for side, want in zip(sides, target, strict=True))
    ratio = b.op("Min" if fit == "crop" else "Max", *ratios)
    return [b.op("Max", b.op("Round", b.op("Div", side, ratio)), 1) for side in sides]


def _margin(b: Builder, excess: str, convention: str | None) -> str:
    half = b.op("Div", excess, 2)
    if convention == "transformers":
        return _truncated(b, b.op("Sub", half, b.op("Mul", _flag(b, "Less", half, 0), 0.5)))
    rounded = b.op("Round", b.op("Max", half, 0))
    return b.op("Add", rounded, _truncated(b, b.op("Min", half, 0)))


def _resample(b: Builder, x: str, side: str, axis: _Axis, size: int, name: str) -> tuple[str, str]:
    """Brings the first axis of uint8 `x` to `size`, in float32. Also says what is not border."""
    wanted = b.op("Add", axis.skipped, np.arange(size, dtype=float))
    places = _clipped(b, wanted, b.op("Sub", axis.resized, 1))
    inside = b.op("Equal", b.cast(wanted, np.int64), b.cast(places, np.int64))
    scale, last = b.op("Div", axis.span, axis.resized), b.op("Sub", side, 1)
    if name == "nearest":
        taps = b.cast(_clipped(b, _stepped_centres(b, axis, scale, places), last), np.int64)
        return b.cast(b.op("Gather", x, taps), np.float32), inside

    centres = b.op("Add", axis.start, b.op("Mul", b.op("Add", places, 0.5), scale))
    centres, stretch = b.op("Unsqueeze", centres, [1]), b.op("Max", scale, 1)
    reach = b.op("Mul", stretch, _SUPPORT[name])
    first, end = (
        _truncated(b, _clipped(b, b.op("Add", b.op(op, centres, reach), 0.5), side))
        for op in ("Sub", "Add")
    )
    count = b.op("ReduceMax", b.cast(b.op("Sub", end, first), np.int64), keepdims=0)
    taps = b.op("Add", first, b.cast(b.op("Range", np.array(0), count, 1), float))  # [size, count]
    offsets = b.op("Add", b.op("Sub", taps, centres), 0.5)
    weights = _filter(b, name, b.op("Mul", offsets, b.op("Div", _number(b, 1), stretch)))
    weights = b.op("Mul", weights, b.cast(b.op("Less", taps, end), np.float32))
    weights = b.op("Div", weights, b.op("Max", b.op("ReduceSum", weights, [1]), 1e-30))

    lines = b.op("Gather", b.op("Flatten", x), b.cast(b.op("Min", taps, last), np.int64))
    mixed = b.op("MatMul", b.op("Unsqueeze", weights, [1]), b.cast(lines, np.float32))
    shape = b.op("Concat", [size], b.op("Shape", x, start=1), axis=0)
    return _to_level(b, b.op("Reshape", mixed, shape)), inside


def _stepped_centres(b: Builder, axis: _Axis, scale: str, places: str) -> str:
    """Pillow adds the scale once for each pixel, and that sum's rounding decides the ties."""
    first = b.op("Unsqueeze", b.op("Add", axis.start, b.op("Mul", scale, 0.5)), [0])
    places = b.cast(places, np.int64)
    steps = b.op("Concat", first, b.op("Expand", scale, b.op("ReduceMax", places)), axis=0)
    return b.op("Gather", b.op("CumSum", steps, np.array(0)), places)


def _filter(b: Builder, name: str, offsets: str) -> str:
    """The float32 weight at each offset. Those past the filter's support are masked later."""
    if name == "box":
        within = b.op("And", b.op("Greater", offsets, -0.5), b.op("LessOrEqual", offsets, 0.5))
        return b.cast(within, np.float32)
    x = b.op("Abs", b.cast(offsets, np.float32))
    if name == "bilinear":
        return b.op("Neg", b.op("Sub", x, 1))
    if name == "bicubic":  # Keys' kernel, with a = -0.5
        near, far = _polynomial(b, x, 1.5, -2.5, 0, 1), _polynomial(b, x, -0.5, 2.5, -4, 2)
        return b.op("Where", b.op("Less", x, 1), near, far)
    angle = b.op("Max", b.op("Mul", x, math.pi), 1e-6)
    if name == "hamming":
        window = _polynomial(b, b.op("Cos", angle), 0.46, 0.54)
    else:
        window = _sinc(b, b.op("Div", angle, 3))
    return b.op("Mul", _sinc(b, angle), window)


def _polynomial(b: Builder, x: str, *coefficients: float) -> str:
    result = b.const(coefficients[0], np.float32)
    for coefficient in coefficients[1:]:
        result = b.op("Add", b.op("Mul", x, result), coefficient)
    return result


def _sinc(b: Builder, angle: str) -> str:
    return b.op("Div", b.op("Sin", angle), angle)


def _to_level(b: Builder, x: str) -> str:
    return b.op("Clip", b.op("Floor", b.op("Add", x, 0.5)), 0, 255)


def _clipped(b: Builder, x: str, most: str) -> str:
    return b.op("Min", b.op("Max", x, 0), most)


def _truncated(b: Builder, x: str) -> str:
    return b.cast(b.cast(x, np.int64), float)


def _flag(b: Builder, comparison: str, x: str, value: float) -> str:
    return b.cast(b.op(comparison, x, value), float)


def _number(b: Builder, value: float) -> str:
    return b.const(value, float)
