"""Reading an exported classifier, and writing it again with another head or threshold."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from arctune.data.model_inputs import quantises_by_batch
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.edits import part
from arctune.model.export import CENTRES, save_classifier

_LOSS_KEY = "training_loss"
_LOSS_SETTINGS = ("loss", "margin", "scale")


def inherited_metadata(backbone: onnx.ModelProto) -> dict[str, str]:
    """Without what describes a head, as a classifier may serve as a backbone."""
    own = ("classes", "threshold", _LOSS_KEY)
    return {entry.key: entry.value for entry in backbone.metadata_props if entry.key not in own}


def loss_metadata(settings: Mapping[str, Any]) -> dict[str, str]:
    return {_LOSS_KEY: json.dumps({name: settings.get(name) for name in _LOSS_SETTINGS})}


def recorded_loss(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The settings of `finetune` that the centres were trained with; None where unknown."""
    record = json.loads(metadata.get(_LOSS_KEY, "{}"))
    if not isinstance(record, dict):
        raise ValueError(f"{_LOSS_KEY} is not a JSON object")
    return {name: record.get(name) for name in _LOSS_SETTINGS}


@dataclass(frozen=True)
class Header:
    """What a classifier says about itself. `signature` is the model without nodes or weights."""

    signature: onnx.ModelProto
    classes: list[str]
    threshold: float | None
    centres_shape: tuple[int, ...]
    quantises_by_batch: bool


def _load(path: Path, with_external_data: bool) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=with_external_data)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not a whole ONNX model: {error}") from error


def read_header(path: Path) -> Header:
    model = _load(path, with_external_data=False)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    outputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.output}
    if "classes" not in metadata or not {"embedding", "scores"} <= outputs.keys():
        raise InputError(
            f"{path} is not a classifier written by `arctune finetune --out`: it lacks the "
            "metadata 'classes', or the outputs 'embedding' and 'scores'."
        )
    width, count = (outputs[name][-1].dim_value for name in ("embedding", "scores"))
    try:
        classes = json.loads(metadata["classes"])
        threshold = float(metadata["threshold"]) if "threshold" in metadata else None
        if not isinstance(classes, list) or len(classes) != count:
            raise ValueError(f"expected a list of {count} classes")
        if threshold is not None and not abs(threshold) <= float(np.finfo(np.float32).max):
            raise ValueError(f"the threshold is {threshold}")
    except ValueError as error:
        raise InputError(f"The metadata of {path} is damaged: {error}.") from error
    signature = onnx.ModelProto(metadata_props=model.metadata_props)
    weights = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    signature.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    shape = weights.get(CENTRES, (count, width))
    names = [str(name) for name in classes]
    return Header(signature, names, threshold, shape, quantises_by_batch(model))


@dataclass(frozen=True)
class Parts:
    """A classifier taken apart. `centres` is [classes, sub-centres, width]."""

    embedder: onnx.ModelProto
    centres: np.ndarray
    metadata: dict[str, str]

    def save(
        self, path: Path, centres: np.ndarray, classes: Sequence[str], threshold: float | None
    ) -> None:
        metadata = dict(self.metadata)
        if threshold is not None:
            metadata["threshold"] = repr(float(threshold))
        rows = np.require(centres.reshape(-1, centres.shape[-1]), np.float32, ["C", "W"])
        save_classifier(path, self.embedder, rows, classes, metadata)


def read_parts(path: Path, header: Header) -> Parts:
    model = _load(path, with_external_data=True)
    weights = model.graph.initializer
    index = next((i for i, tensor in enumerate(weights) if tensor.name == CENTRES), None)
    scaling = next((node for node in model.graph.node if "embedding" in node.output), None)
    if index is None or scaling is None or scaling.op_type != "Mul":
        raise InputError(
            f"{path} was changed after export, and its class centres cannot be found. "
            "Use the file that arctune wrote."
        )
    centres = numpy_helper.to_array(weights[index])
    del weights[index]
    model.graph.input.append(
        onnx.helper.make_tensor_value_info(CENTRES, onnx.TensorProto.FLOAT, centres.shape)
    )
    # Saving scales the embedding to unit length again, so the cut comes before that.
    embedder = part(model, Builder(model), [scaling.input[0]])
    metadata = {
        e.key: e.value for e in model.metadata_props if e.key not in ("classes", "threshold")
    }
    return Parts(embedder, centres.reshape(len(header.classes), -1, centres.shape[1]), metadata)
