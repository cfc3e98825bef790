"""Rules for pooling over windows. Global pooling is a reduction."""

import math

import numpy as np

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import scatter_add, size_product, static, zeros
from arctune.autodiff.rules.windows import Window, spread, window_of
from arctune.graph.builder import Builder
from arctune.graph.nodes import attributes


def _refuse_irregular_padding(b: Builder, call: Call) -> None:
    """ONNX Runtime's pools depart from the standard's SAME padding in two ways.

    They pad as if for no dilation, and they shift windows that leave inputs over at the end.
    """
    if not call.attr("auto_pad", "NOTSET").startswith("SAME"):
        return
    kernel = call.attr("kernel_shape")
    strides, dilations = (call.attr(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    for size, taps, stride, step in zip(
        b.shape(call.x)[2:], kernel, strides, dilations, strict=True
    ):
        if taps > 1 and step > 1:
            raise NoRuleError("with SAME padding and dilations")
        if isinstance(size, int) and (size - 1) % stride > taps:
            raise NoRuleError("with SAME padding and strides past its window")


@register_rule("MaxPool")
def max_pool(b: Builder, call: Call) -> list[str]:
    """The first largest entry of each window gets its gradient."""
    _refuse_irregular_padding(b, call)
    settings = attributes(call.node)
    settings.pop("storage_order", None)
    if len(call.node.output) == 1:
        with b.replacing(call.node):
            _, winners = b.multi("MaxPool", [call.x], [call.y, None], **settings)
    else:
        _, winners = b.multi("MaxPool", [call.x], 2, **settings)
    shape = b.shape(call.x)
    flat = (b.reshape(winners, [-1]), b.reshape(call.dy, [-1]))
    return [b.reshape(scatter_add(b, call, (size_product(shape),), *flat, axis=0), shape)]


@register_rule("AveragePool")
def average_pool(b: Builder, call: Call) -> list[str]:
    _refuse_irregular_padding(b, call)
    window = window_of(b, call, call.attr("kernel_shape"))
    shape = b.shape(call.x)
    (channels,) = static(shape[1:2], "channels")
    ones = np.ones([channels, 1, *window.kernel])
    padded = any(window.before + window.after) and not call.attr("count_include_pad")
    if padded or call.attr("ceil_mode"):
        share = b.op("Mul", call.dy, _weights(b, call, window))
    else:
        share, ones = call.dy, ones / math.prod(window.kernel)
    return [spread(b, share, b.const(ones, b.dtype(call.x)), window, channels, shape)]


def _weights(b: Builder, call: Call, window: Window) -> str:
    """1 / divisor for each window: the op's own average of ones, over the number of them."""
    dtype = np.promote_types(b.dtype(call.x), np.float32)
    ones = b.op("Add", zeros(b, [1, 1, *b.shape(call.x)[2:]], dtype), 1)
    overhang = [pad + stride - 1 for pad, stride in zip(window.after, window.strides, strict=True)]
    counts = b.op(
        "Conv",
        b.op("Pad", ones, [0, 0, *window.before, 0, 0, *overhang]),
        np.ones([1, 1, *window.kernel], dtype),
        strides=window.strides,
        dilations=window.dilations,
    )
    starts = [0] * len(window.axes)
    counts = b.op("Slice", counts, starts, b.sizes(b.shape(call.y)[2:]), window.axes)
    averages = b.op("AveragePool", ones, **attributes(call.node))
    return b.cast(b.op("Div", averages, counts), b.dtype(call.x))
