"""Trained weights as models of standard ops."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from arctune.graph.builder import Builder
from arctune.graph.edits import rename, unit_rows, with_weights
from arctune.model.backbone import LARGEST_BYTES, Backbone
from arctune.model.projection import Projection
from arctune.utils.files import replacing

CENTRES = "arctune.centres"


def row_norms(rows: np.ndarray) -> np.ndarray:
    """Never 0, and with no temporary as large as `rows`."""
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)


def class_scores(b: Builder, cosines: str, classes: int) -> str:
    """[batch, classes * sub-centres] -> [batch, classes]: each class's nearest centre."""
    sub_centres = int(b.shape(cosines)[1]) // classes
    if sub_centres == 1:
        return cosines
    return b.op("ReduceMax", b.op("Reshape", cosines, [-1, classes, sub_centres]), [2], keepdims=0)


def save_classifier(
    path: Path,
    embedder: onnx.ModelProto,
    centres: np.ndarray,
    classes: Sequence[str],
    metadata: Mapping[str, str],
    check: Callable[[Path], object] | None = None,
) -> None:
    """Writes `embedder` and a cosine head, with the outputs `embedding` and `scores`.

    `centres` is [classes * sub-centres, width], class by class, and is normalised in place.
    `check` sees the file before it replaces `path`, and may raise.
    """
    model = with_weights(embedder, {})
    rename(model.graph, {name: f"backbone.{name}" for name in ("embedding", "scores")})
    b = Builder()
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim[:1]:
            if not size.dim_value:
                size.dim_param = "batch"
    (output,) = b.include(model)
    unit_rows(b, output, out="embedding")
    b.input(CENTRES, np.float32, centres.shape)
    cosines = b.op("Gemm", "embedding", CENTRES, transB=1)
    b.op("Identity", class_scores(b, cosines, len(classes)), out="scores")
    batch = b.shape(model.graph.input[0].name)[0]
    b.declare("embedding", np.float32, [batch, centres.shape[1]])
    b.declare("scores", np.float32, [batch, len(classes)])
    b.inputs.remove(CENTRES)
    model = b.to_model(["embedding", "scores"], "arctune")
    helper.set_model_props(model, {**metadata, "classes": json.dumps(list(classes))})

    centres /= row_norms(centres)[:, None]
    with replacing(path) as draft:
        _add_centres(model, centres, draft)
        draft.write_bytes(model.SerializeToString())
        if check:
            check(draft)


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


def _add_centres(model: onnx.ModelProto, centres: np.ndarray, path: Path) -> None:
    if model.ByteSize() + centres.nbytes <= LARGEST_BYTES:
        model.graph.initializer.append(numpy_helper.from_array(centres, CENTRES))
        return
    file = path.with_name(f"{path.name}.data")
    centres.tofile(file)
    tensor = model.graph.initializer.add(
        name=CENTRES,
        data_type=onnx.TensorProto.FLOAT,
        dims=centres.shape,
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value=file.name)
    tensor.external_data.add(key="length", value=str(centres.nbytes))
