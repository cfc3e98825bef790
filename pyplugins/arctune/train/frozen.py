"""Parts a backbone: what is frozen runs once, and what is trainable runs in each step."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx

from arctune.data.inputs import Inputs
from arctune.graph.builder import Builder
from arctune.graph.edits import part
from arctune.graph.nodes import needed, reads
from arctune.model.backbone import Backbone
from arctune.model.blocks import activations

BATCH, TOKENS = "batch", "tokens"
_COSTLY_OPS = {"Conv", "Gemm", "MatMul", "ConvInteger", "MatMulInteger", "QLinearConv"}


class Partition(NamedTuple):
    """`trainable` reads the outputs of `frozen`, and perhaps some of the backbone's own inputs."""

    frozen: onnx.ModelProto | None
    trainable: onnx.ModelProto


def downstream(model: onnx.ModelProto, weights: Collection[str]) -> set[str]:
    """The weights, and the values that are computed after them."""
    values = set(weights)
    for node in model.graph.node:
        if not values.isdisjoint(reads(node)):
            values.update(node.output)
    return values


def partition(
    backbone: Backbone, weights: Collection[str], inputs: Inputs, width: int
) -> Partition:
    """`weights` are those that train. With none, the model is left whole."""
    ragged = inputs.lengths is not None
    model, output = backbone.pooled, backbone.output
    batch = backbone.fixed_batch or BATCH
    b = Builder()
    for name, value in inputs.feeds(np.arange(1)).items():
        b.input(name, value.dtype, [batch, *([TOKENS] if ragged else value.shape[1:])])
    b.include(model)
    b.declare(output, np.float32, [batch, width])
    if not weights:
        return Partition(None, part(model, b, [output]))

    trainable = downstream(model, weights)

    def has_rows(name: str) -> bool:
        shape = b.info(name).shape or ()
        rest = shape[2:] if shape[1:2] == (TOKENS,) else shape[1:]
        return shape[:1] == (batch,) and all(isinstance(size, int) for size in rest)

    # Masks and shapes are cheaper to compute again than to store.
    storable = [name for name in activations(model) if name not in trainable and has_rows(name)]
    nodes = needed(model.graph.node, [output], storable)
    read = {output, *(name for node in nodes for name in reads(node))}
    cached = [name for name in storable if name in read]
    frozen = part(model, b, cached)
    if _COSTLY_OPS.isdisjoint(node.op_type for node in frozen.graph.node):
        cached = []
    return Partition(frozen if cached else None, part(model, b, [output], cached))
