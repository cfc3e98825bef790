"""The trained backbone as a replacement for the original file."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from arctune.graph.builder import Builder
from arctune.graph.edits import rename, unit_rows, with_weights
from arctune.model.backbone import Backbone
from arctune.model.projection import Projection


def drop_in_model(
    backbone: Backbone,
    projection: Projection | None,
    metadata: Mapping[str, str],
    unit_length: bool,
) -> onnx.ModelProto:
    """The trained backbone with its own inputs and outputs.

    A linear projection commutes with pooling, so it goes onto the output that was pooled. Where
    the embedding is not an output, or an MLP follows pooling, an output `embedding` is added.
    """
    model = with_weights(backbone.whole, {})
    outputs = [value.name for value in model.graph.output]
    tensor, b = backbone.tensor, Builder(model)
    linear = projection is None or len(projection.layers) == 1 or b.rank(tensor) == 2
    if tensor not in outputs or not linear:
        known = {name for node in b.nodes for name in node.output}
        for value in backbone.pooled.graph.initializer:
            if value.name not in b.initializers and value.name not in known:
                b.initializer(value.name, value)
        for node in backbone.pooled.graph.node:
            if known.isdisjoint(node.output):
                b.add(node)
        x = projection.add(b, backbone.output)[0] if projection else backbone.output
        outputs.append(unit_rows(b, x, out=b.name("embedding")))
        model = b.to_model(outputs)
    elif projection:
        before = b.name(f"{tensor}.unprojected")
        rename(model.graph, {tensor: before})
        b = Builder(model)
        x, rank = b.cast(before, np.float32), b.rank(before)
        channels_first = backbone.feature_axis < rank - 1
        if channels_first:
            x = b.op("Transpose", x, perm=[0, *range(2, rank), 1])
        x = projection.add(b, x)[0]
        x = unit_rows(b, x) if unit_length and rank == 2 else x
        if channels_first:
            x = b.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
        b.op("Identity", b.cast(x, b.dtype(before)), out=tensor)
        model = b.to_model(outputs)
    resized = bool(projection and linear and projection.width != len(projection.mean))
    for new, old in zip(model.graph.output, backbone.whole.graph.output, strict=False):
        if new.name != tensor or not resized:
            new.CopyFrom(old)
    for new, old in zip(model.graph.input, backbone.whole.graph.input, strict=True):
        new.CopyFrom(old)
    helper.set_model_props(model, dict(metadata))
    return model
