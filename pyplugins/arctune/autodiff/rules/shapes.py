"""Rules for ops that only move, copy or convert elements."""

import numpy as np

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import (
    constant,
    size_product,
    summed,
    transposed,
    unbroadcast,
    zeros,
)
from arctune.graph.builder import Builder
from arctune.graph.nodes import attributes


@register_rule("Identity")
def identity(b: Builder, call: Call) -> list[str]:
    return [call.dy]


@register_rule("Dropout", inputs=[0])
def dropout(b: Builder, call: Call) -> list[str]:
    training = call.input(2)
    if training and constant(b, training, "training_mode").item():
        raise NoRuleError("in training mode")
    return [call.dy]


@register_rule("Cast")
def cast(b: Builder, call: Call) -> list[str]:
    return [b.cast(call.dy, b.dtype(call.x))]


@register_rule("Reshape", inputs=[0])
@register_rule("Squeeze", inputs=[0])
@register_rule("Unsqueeze", inputs=[0])
@register_rule("Flatten")
def reshape(b: Builder, call: Call) -> list[str]:
    if b.info(call.x).shape is None:
        return [b.op("Reshape", call.dy, b.op("Shape", call.x), allowzero=1)]
    return [b.reshape(call.dy, b.shape(call.x))]


@register_rule("Transpose")
def transpose(b: Builder, call: Call) -> list[str]:
    perm = call.attr("perm") or range(b.rank(call.x))[::-1]
    return [transposed(b, call.dy, np.argsort(perm).tolist())]


@register_rule("SpaceToDepth")
def space_to_depth(b: Builder, call: Call) -> list[str]:
    return [b.op("DepthToSpace", call.dy, **attributes(call.node))]


@register_rule("DepthToSpace")
def depth_to_space(b: Builder, call: Call) -> list[str]:
    block = call.attr("blocksize")
    dx = b.op("SpaceToDepth", call.dy, blocksize=block)
    if call.attr("mode", "DCR") == "DCR":
        return [dx]
    batch, _, *image = shape = b.shape(call.x)
    blocks_first = b.reshape(dx, [batch, block**2, b.shape(call.y)[1], size_product(image)])
    return [b.reshape(transposed(b, blocks_first, [0, 2, 1, 3]), shape)]


@register_rule("Expand", inputs=[0])
def expand(b: Builder, call: Call) -> list[str]:
    return [unbroadcast(b, call.dy, b.shape(call.x))]


@register_rule("Tile", inputs=[0])
def tile(b: Builder, call: Call) -> list[str]:
    gradient = call.dy
    for axis, size in enumerate(b.shape(call.x)):
        shape = b.shape(gradient)
        if size != shape[axis]:
            before, after = shape[:axis], shape[axis + 1 :]
            copies = b.reshape(gradient, [size_product(before), -1, size_product([size, *after])])
            gradient = b.reshape(summed(b, copies, [1]), [*before, size, *after])
    return [gradient]


@register_rule("Concat")
def concat(b: Builder, call: Call) -> list[str]:
    axis = call.attr("axis")
    lengths = b.sizes(b.shape(x)[axis] for x in call.inputs)
    return b.multi("Split", [call.dy, lengths], len(call.inputs), axis=axis)


@register_rule("Split", inputs=[0])
def split(b: Builder, call: Call) -> list[str]:
    parts = [
        dy or zeros(b, b.shape(y), b.dtype(y))
        for y, dy in zip(call.node.output, call.grads, strict=True)
    ]
    return [b.op("Concat", *parts, axis=call.attr("axis", 0))]


@register_rule("Trilu", inputs=[0])
def trilu(b: Builder, call: Call) -> list[str]:
    return [b.op("Trilu", call.dy, call.input(1), upper=call.attr("upper"))]
