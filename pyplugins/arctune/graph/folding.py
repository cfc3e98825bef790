"""Folding frozen BatchNormalization into the Conv before it, without giving up its weights."""

from collections import Counter

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, attributes, qualified, reads


def fold_batch_normalization(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a normalized model whose graph scales each such filter, and not its output.

    All weights remain, and train as before. The gradients of scale and bias then come from the
    filter's own, and neither pass spends any time on normalizing the activations. The statistics
    become plain operands, so call `coverage` on the model as it was before.
    """
    if not any(node.op_type == "BatchNormalization" for node in model.graph.node):
        return model
    b = Builder(model)
    outputs = [value.name for value in model.graph.output]
    readers = Counter([*outputs, *(name for node in b.nodes for name in reads(node))])
    convs = {n.output[0]: n for n in b.nodes if qualified(n.op_type, n.domain) == "Conv"}
    for node in list(b.nodes):
        if qualified(node.op_type, node.domain) != "BatchNormalization":
            continue
        conv = convs.get(node.input[0])
        if conv is None or attribute(node, "training_mode") or readers[node.input[0]] > 1:
            continue
        if b.info(conv.input[1]).shape:
            with b.replacing(node):
                _fold(b, conv, node)
    return b.to_model(outputs, model.graph.name)


def _fold(b: Builder, conv: onnx.NodeProto, norm: onnx.NodeProto) -> None:
    x, weight = conv.input[:2]
    dtype, wide = b.dtype(weight), np.promote_types(b.dtype(norm.input[4]), np.float32)
    variance = b.op("Add", b.cast(norm.input[4], wide), attribute(norm, "epsilon", 1e-5))
    inverse = b.op("Reciprocal", b.op("Sqrt", variance))
    scale, bias, mean = (b.cast(name, wide) for name in norm.input[1:4])
    if len(conv.input) > 2 and conv.input[2]:
        mean = b.op("Sub", mean, b.cast(conv.input[2], wide))
    gain = b.op("Mul", scale, inverse)
    column = b.reshape(gain, [*b.shape(gain), *[1] * (b.rank(weight) - 1)])
    weight = b.cast(b.op("Mul", b.cast(weight, wide), column), dtype)
    bias = b.cast(b.op("Sub", bias, b.op("Mul", mean, gain)), dtype)
    b.op("Conv", x, weight, bias, out=norm.output[0], **attributes(conv))
