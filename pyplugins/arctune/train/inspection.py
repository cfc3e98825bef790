"""What can train in a backbone, and the memory that each choice takes."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from arctune.autodiff import Builder
from arctune.data import backbone_kind, make_preprocessor, open_dataset
from arctune.data.backbones import Location, ModelFiles
from arctune.data.modalities import MODALITIES
from arctune.data.modalities.audio import AudioPreprocessor
from arctune.data.model_inputs import ModelInput, is_companion, model_inputs
from arctune.errors import InputError
from arctune.graph.nodes import reads
from arctune.model.backbone import Backbone, open_backbone, probe, read_model
from arctune.model.blocks import Choices, activations, sizes
from arctune.model.embedding import classifier_input, tower
from arctune.model.lora import USUAL_RANK, factor_size
from arctune.model.projection import usual_width
from arctune.model.publisher import Publisher
from arctune.train.frozen import downstream

_ADAGRAD_BYTES = 12  # a weight, its gradient and its moment
_ADAMW_BYTES = 16  # with two moments


def inspect_backbone(
    path: Path, location: Location, embedding: str | None, batch_size: int, length: int | None
) -> dict[str, Any]:
    if batch_size < 1 or (length is not None and length < 1):
        raise InputError("The batch size and the length must be at least 1.")
    whole = tower(read_model(path), "text" if embedding == "text_embeds" else "images")
    kind = backbone_kind(whole)
    publisher = Publisher(ModelFiles(location), takes_text=kind == "text")
    backbone, sample, width = _open(whole, embedding, publisher, length)
    model, stated, b = backbone.pooled, Builder(backbone.whole), Builder()
    rows = backbone.fixed_batch or 1
    for name in stated.inputs:
        shape = sample[name].shape if sample else stated.shape(name)
        b.input(name, stated.dtype(name), [rows, *shape[1:]])
    b.include(model)

    def row_bytes(name: str) -> int:
        element_type, shape = b.info(name)
        known = [size for size in shape or () if isinstance(size, int)]
        return math.prod(known) * b.dtype(name).itemsize // rows if element_type else 0

    def shown(name: str) -> list[int | str]:
        return [size if isinstance(size, int) else "any" for size in stated.info(name).shape or ()]

    offered, size, active = Choices(model), sizes(model), activations(model)
    found, blocks = offered.coverage, offered.blocks
    embedding_bytes = width * np.dtype(np.float32).itemsize

    def choice(tune: str, weights: list[str]) -> dict[str, Any]:
        trainable = downstream(model, weights)
        read = {
            name for node in model.graph.node if node.output[0] in trainable for name in reads(node)
        }
        cached = [name for name in active if name in read and name not in trainable]
        count = sum(size[name] for name in weights)
        if tune == "lora":
            count = sum(factor_size(b.initializers[name], USUAL_RANK) for name in weights)
        projection = 0 if tune == "head" else width * usual_width(width, from_backbone=True)
        return {
            "tune": tune,
            "weights": count + projection,
            "state_bytes": _ADAMW_BYTES * count + _ADAGRAD_BYTES * projection,
            "activation_bytes": batch_size * sum(row_bytes(n) for n in active if n in trainable),
            "cache_bytes": sum(map(row_bytes, cached)) if weights else embedding_bytes,
            "possible": set(found.blocked).isdisjoint(weights),
        }

    choices = [choice("head", []), choice("projection", [])]
    for count in range(1, len(blocks) + 1):
        weights = offered.of_last(count)
        choices.append(choice(f"last:{count}" if count < len(blocks) else "all", weights))
    light = {tune: offered.named(tune) for tune in ("norms", "lora")}
    candidates = [backbone.tensor, *(v.name for v in whole.graph.output), classifier_input(whole)]
    candidates += [block.output for block in blocks[-3:-1]]
    readers = {name: node.name or node.op_type for node in model.graph.node for name in node.input}
    return {
        "inputs": [
            {"name": name, "type": stated.dtype(name).name, "shape": shown(name)}
            for name in stated.inputs
        ],
        "embedding": backbone.tensor,
        "pooling": [*backbone.pooling.modes] if stated.rank(backbone.tensor) > 2 else [],
        "layers": [type(layer).__name__ for layer in backbone.pooling.layers],
        "embeddings": [{"name": n, "shape": shown(n)} for n in dict.fromkeys(candidates) if n],
        "sizes": [batch_size, *b.shape(b.inputs[0])[1:]],
        "choices": choices,
        "light_choices": [choice(tune, weights) for tune, weights in light.items() if weights],
        "augments": MODALITIES[kind].augments,
        "sound": _sound(whole, location) if kind == "audio" else None,
        "missing_rules": found.missing,
        "weights": [
            {
                "name": name,
                "shape": list(b.shape(name)),
                "block": number,
                "node": readers.get(name, ""),
                "trainable": name not in found.blocked,
            }
            for number, block in enumerate(blocks, 1)
            for name in block.weights
        ],
    }


def _sound(model: onnx.ModelProto, location: Location) -> str:
    """What `finetune` would give the model of a clip, or what it would have to be told."""
    no_rows = open_dataset([Path("clip.wav")], labelled=False).subset(slice(0))
    try:
        takes = make_preprocessor(model, no_rows, backbone=location)
    except InputError as error:
        return str(error)
    assert isinstance(takes, AudioPreprocessor)
    return " ".join([f"At {takes.rate:,} Hz: {takes.summary()}.", *takes.notes])


def _open(
    model: onnx.ModelProto, embedding: str | None, publisher: Publisher, length: int | None
) -> tuple[Backbone, dict[str, np.ndarray], int]:
    """The backbone, a batch on which it runs, and its width."""
    inputs = model_inputs(model)

    def tried(length: int) -> tuple[Backbone, dict[str, np.ndarray], int]:
        sample = {value.name: _rows(value, length) for value in inputs}
        backbone = open_backbone(model, embedding, None, sample, publisher)
        return backbone, sample, probe(backbone, sample).shape[1]

    if length is not None:
        return tried(length)
    for usual in MODALITIES[backbone_kind(model)].usual_lengths(model):
        with suppress(InputError):
            return tried(usual)
    # Only data could tell the sizes that this model needs, so they stay open.
    backbone = open_backbone(model, embedding, publisher=publisher)
    width = Builder(backbone.pooled).shape(backbone.output)[1]
    return backbone, {}, width if isinstance(width, int) else 0


def _rows(value: ModelInput, length: int) -> np.ndarray:
    stated = list(value.shape or ())[1:]
    if len(stated) == 3 and stated[0] is None and stated[2] not in (1, 3):
        stated[0] = 3  # an image's channels, which some exporters leave open
    shape = [2, *(size or length for size in stated)]
    if is_companion(value):
        return np.full(shape, 1 if stated else length, value.dtype)
    return np.random.default_rng(0).random(shape).astype(value.dtype)
