"""Putting an image model's preprocessing into its graph, and taking it out again for training."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from arctune.data.modalities.image_graph import add_preprocessing
from arctune.data.modalities.images import ImagePreprocessor
from arctune.data.preprocessing import load_preprocessor
from arctune.data.preprocessor import METADATA_KEY
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.edits import part
from arctune.model.export import Parts, read_header, read_parts


def takes_raw_pixels(model: onnx.ModelProto) -> bool:
    return any(
        e.key == METADATA_KEY and '"raw_input":' in e.value for e in model.metadata_props
    ) and (isinstance(load_preprocessor(model), ImagePreprocessor))


def with_raw_pixels(parts: Parts) -> Parts:
    """The model with one input, uint8 [batch, height, width, 3], of any height and width."""
    record = onnx.ModelProto(graph=onnx.GraphProto(input=parts.embedder.graph.input))
    helper.set_model_props(record, parts.metadata)
    settings = load_preprocessor(record)
    if not isinstance(settings, ImagePreprocessor):
        raise InputError(
            f"--raw-pixels is for models of images, and this one takes {settings.kind}."
        )
    if settings.raw_input:
        raise InputError("The model takes raw pixels already.")
    if settings.levels:
        raise InputError(
            f"The model was trained on {' and '.join(settings.levels)} images, whose range it "
            "records, and raw pixels have 8 bits. Train it on images of 8 bits."
        )
    graph, b = parts.embedder.graph, Builder()
    b.reserve(name for node in graph.node for name in node.output)
    b.reserve(value.name for value in (*graph.input, *graph.initializer))
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    pixels = b.input(b.name("pixels"), np.uint8, [batch, "height", "width", 3])
    prepared = add_preprocessing(b, pixels, settings)
    embedder = b.to_model(b.include(parts.embedder, {settings.input: prepared}))
    metadata = parts.metadata | replace(settings, raw_input=pixels).metadata()
    return replace(parts, embedder=embedder, metadata=metadata)


def without_raw_pixels(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model as it was before `with_raw_pixels`: a batch of raw images has only one size."""
    if not takes_raw_pixels(model):
        return model
    b, settings = Builder(model), load_preprocessor(model)
    assert isinstance(settings, ImagePreprocessor)
    outputs = [value.name for value in model.graph.output]
    result = part(model, b, outputs, [settings.input])
    result.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(
        model.graph.input[0].type.tensor_type.shape.dim[0]
    )
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(result, metadata | replace(settings, raw_input=None).metadata())
    return result


def rewrite_for_raw_pixels(path: Path) -> None:
    header = read_header(path)
    parts = with_raw_pixels(read_parts(path, header))
    parts.save(path, parts.centres, header.classes, header.thresholds)
