"""The forms of ConvTranspose, which is Conv's gradient, that TensorRT's compiler fails on."""

from typing import Any

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, attributes


def is_awkward(node: onnx.NodeProto) -> bool:
    """One with both strides and dilations, or one of a single axis."""
    strides, dilations = (attribute(node, name) or [1, 1] for name in ("strides", "dilations"))
    plain = not attribute(node, "output_shape")
    return plain and (len(strides) == 1 or min(max(strides), max(dilations)) > 1)


def transposed(b: Builder, node: onnx.NodeProto) -> None:
    x, weight, *bias = node.input
    settings: dict[str, Any] = attributes(node) | {"name": node.name, "kernel_shape": None}
    if max(settings["strides"]) > 1:
        for axis, step in enumerate(settings.pop("dilations", ()), 2):
            weight = _dilated(b, weight, axis, step)
    if b.rank(x) > 3:
        b.op("ConvTranspose", x, weight, *bias, out=node.output[0], **settings)
        return
    for name, neutral in (("strides", 1), ("dilations", 1), ("output_padding", 0), ("pads", 0)):
        if name in settings:
            settings[name] = [each for value in settings[name] for each in (neutral, value)]
    flat = (b.op("Unsqueeze", value, [2]) for value in (x, weight))
    b.op("Squeeze", b.op("ConvTranspose", *flat, *bias, **settings), [2], out=node.output[0])


def _dilated(b: Builder, weight: str, axis: int, step: int) -> str:
    """The filter with `step - 1` zeros between its taps."""
    if step == 1:
        return weight
    taps = int(b.shape(weight)[axis])
    tap, gap = np.divmod(np.arange((taps - 1) * step + 1), step)
    padded = b.op("Pad", weight, [0, 1], None, [axis])
    return b.op("Gather", padded, np.where(gap, taps, tap), axis=axis)
