"""The trained backbone as a replacement for the original file."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from arctune.data.model_inputs import token_mask
from arctune.graph.builder import Builder
from arctune.graph.edits import rename, unit_rows, with_weights
from arctune.model.backbone import Backbone
from arctune.model.learnt import without_rows
from arctune.model.pooling import Normalize
from arctune.model.projection import Projection


def drop_in_model(
    backbone: Backbone,
    projection: Projection | None,
    metadata: Mapping[str, str],
    unit_length: bool,
) -> onnx.ModelProto:
    """The trained backbone with its own inputs and outputs.

    A linear projection commutes with an average, so it goes onto the output that was pooled. Where
    the embedding is not an output, or more than that follows it, an output `embedding` is added.
    """
    backbone = replace(backbone, whole=without_rows(backbone.whole))
    in_place = _fits_its_output(backbone, projection)
    if not in_place:
        model = _with_embedding_output(backbone, projection)
    elif projection:
        model = _with_projected_output(backbone, projection, unit_length)
    else:
        model = with_weights(backbone.whole, {})
    resized = in_place and projection is not None and projection.width != len(projection.mean)
    for new, old in zip(model.graph.output, backbone.whole.graph.output, strict=False):
        if new.name != backbone.tensor or not resized:
            new.CopyFrom(old)
    for new, old in zip(model.graph.input, backbone.whole.graph.input, strict=True):
        new.CopyFrom(old)
    helper.set_model_props(model, dict(metadata))
    return model


def _outputs(backbone: Backbone) -> list[str]:
    return [value.name for value in backbone.whole.graph.output]


def _fits_its_output(backbone: Backbone, projection: Projection | None) -> bool:
    pooling = backbone.pooling
    if backbone.tensor not in _outputs(backbone) or set(pooling.layers) - {Normalize()}:
        return False
    if projection is None or Builder(backbone.whole).rank(backbone.tensor) == 2:
        return True
    return pooling.is_average and len(projection.layers) == 1


def _with_embedding_output(backbone: Backbone, projection: Projection | None) -> onnx.ModelProto:
    b = Builder(backbone.whole)
    known = {name for node in b.nodes for name in node.output}
    for value in backbone.pooled.graph.initializer:
        if value.name not in b.initializers and value.name not in known:
            b.initializer(value.name, value)
    for node in backbone.pooled.graph.node:
        if known.isdisjoint(node.output):
            b.add(node)
    x = projection.add(b, backbone.output)[0] if projection else backbone.output
    return b.to_model([*_outputs(backbone), unit_rows(b, x, out=b.name("embedding"))])


def _with_projected_output(
    backbone: Backbone, projection: Projection, unit_length: bool
) -> onnx.ModelProto:
    model, tensor, axis = with_weights(backbone.whole, {}), backbone.tensor, backbone.feature_axis
    before = Builder(model).name(f"{tensor}.unprojected")
    rename(model.graph, {tensor: before})
    b = Builder(model)
    b.reserve([tensor])
    x, rank = b.cast(before, np.float32), b.rank(before)
    if backbone.pooling.layers:  # Normalize: the average of the tokens gets unit length.
        average = backbone.pooling.pool(b, before, axis, token_mask(model))
        length = b.op("Sqrt", b.op("Add", b.op("ReduceSumSquare", average, [1]), 1e-24))
        x = b.op("Div", x, b.op("Reshape", length, [-1, *[1] * (rank - 1)]))
    order = [*range(axis), *range(axis + 1, rank), axis]
    if axis < rank - 1:
        x = b.op("Transpose", x, perm=order)
    x = projection.add(b, x)[0]
    x = unit_rows(b, x) if unit_length and rank == 2 else x
    if axis < rank - 1:
        x = b.op("Transpose", x, perm=np.argsort(order).tolist())
    b.op("Identity", b.cast(x, b.dtype(before)), out=tensor)
    return b.to_model(_outputs(backbone))
