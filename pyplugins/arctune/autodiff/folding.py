"""Folding frozen BatchNormalization into the filter of the Conv before it, while both train.

The fold is part of the graph, so the sweep differentiates through it. The gradients of scale and
bias then come from the filter's own, and no pass over the activations is spent on normalization.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import onnx

from arctune.autodiff.builder import Builder
from arctune.autodiff.nodes import attribute, attributes, qualified, reads
from arctune.autodiff.rules.normalization import inverse_deviation


def fold_batch_normalization(
    b: Builder, nodes: Sequence[onnx.NodeProto], active: Collection[str], kept: Collection[str]
) -> None:
    """Folds where the filter trains. The Conv itself stays, for anything that reads it later."""
    readers = Counter(name for node in b.nodes for name in reads(node))
    convs = {n.output[0]: n for n in nodes if qualified(n.op_type, n.domain) == "Conv"}
    for node in nodes:
        if qualified(node.op_type, node.domain) != "BatchNormalization":
            continue
        x, *_, mean, variance = node.input
        frozen = not attribute(node, "training_mode") and mean not in kept and variance not in kept
        alone = x in convs and readers[x] == 1 and x not in kept
        if frozen and alone and convs[x].input[1] in active and b.info(convs[x].input[1]).shape:
            with b.replacing(node):
                _fold(b, convs[x], node)


def _fold(b: Builder, conv: onnx.NodeProto, norm: onnx.NodeProto) -> None:
    x, weight = conv.input[:2]
    inverse = inverse_deviation(b, norm.input[4], attribute(norm, "epsilon", 1e-5))
    dtype, wide = b.dtype(weight), b.dtype(inverse)
    scale, bias, mean = (b.cast(name, wide) for name in norm.input[1:4])
    if len(conv.input) > 2 and conv.input[2]:
        mean = b.op("Sub", mean, b.cast(conv.input[2], wide))
    gain = b.op("Mul", scale, inverse)
    column = b.reshape(gain, [*b.shape(gain), *[1] * (b.rank(weight) - 1)])
    weight = b.cast(b.op("Mul", b.cast(weight, wide), column), dtype)
    bias = b.cast(b.op("Sub", bias, b.op("Mul", mean, gain)), dtype)
    b.op("Conv", x, weight, bias, out=norm.output[0], **attributes(conv))
