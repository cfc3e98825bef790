"""Parts a backbone: what is frozen runs once, and what is trainable runs in each step."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from arctune.data.inputs import Inputs
from arctune.data.model_inputs import model_inputs
from arctune.graph.builder import Builder
from arctune.graph.edits import part
from arctune.graph.nodes import needed, reads
from arctune.graph.symbolic import Dim
from arctune.model.backbone import Backbone, Feeds
from arctune.model.blocks import activations

BATCH, TOKENS, _LENGTH = "batch", "tokens", "length"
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
    feeds, ragged = inputs.feeds(np.arange(1)), inputs.lengths is not None
    if not inputs.window:
        return partition_like(backbone, weights, feeds, ragged, width)
    # Only the axis in which the rows differ stays open.
    shapes = {value.name: (value.shape or ())[1:] for value in model_inputs(backbone.pooled)}
    shapes |= {name: inputs.data.row_shape for name, value in feeds.items() if value.ndim == 3}
    types = {n: (v.dtype, [size or _LENGTH for size in shapes[n]]) for n, v in feeds.items()}
    return _partition(backbone, weights, types, width, any_shape=True)


def partition_like(
    backbone: Backbone, weights: Collection[str], feeds: Feeds, ragged: bool, width: int
) -> Partition:
    """For rows like those of `feeds`, or, if `ragged`, of any number of tokens."""
    types = {n: (v.dtype, [TOKENS] if ragged else v.shape[1:]) for n, v in feeds.items()}
    return _partition(backbone, weights, types, width, any_shape=False)


def _partition(
    backbone: Backbone,
    weights: Collection[str],
    row_types: Mapping[str, tuple[np.dtype, Sequence[Dim]]],
    width: int,
    any_shape: bool,
) -> Partition:
    model, output = backbone.pooled, backbone.output
    batch = backbone.fixed_batch or BATCH
    b = Builder()
    for name, (dtype, shape) in row_types.items():
        b.input(name, dtype, [batch, *shape])
    b.include(model)
    b.declare(output, np.float32, [batch, width])
    if not weights:
        return Partition(None, part(model, b, [output]))

    trainable = downstream(model, weights)

    def has_rows(name: str) -> bool:
        shape = b.info(name).shape or ()
        rest = shape[2:] if shape[1:2] == (TOKENS,) else shape[1:]
        fixed = all(isinstance(size, int) for size in rest)
        return shape[:1] == (batch,) and (fixed or any_shape)

    # Masks and shapes are cheaper to compute again than to store.
    storable = [name for name in activations(model) if name not in trainable and has_rows(name)]
    nodes = needed(model.graph.node, [output], storable)
    read = {output, *(name for node in nodes for name in reads(node))}
    cached = [name for name in storable if name in read]
    frozen = part(model, b, cached)
    if _COSTLY_OPS.isdisjoint(node.op_type for node in frozen.graph.node):
        cached = []
    return Partition(frozen if cached else None, part(model, b, [output], cached))
