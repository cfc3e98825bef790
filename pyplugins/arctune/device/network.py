"""A classifier's embedder, parted into what is frozen and what a device trains."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from arctune.data.model_inputs import quantises_by_batch, token_mask
from arctune.device.names import EMBEDDING, FAULTS, FEATURE
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.edits import rename, unit_rows, with_weights
from arctune.graph.normalize import normalize
from arctune.graph.shape_inference import sizes_of
from arctune.model.backbone import Feeds, fixed_batch, open_backbone
from arctune.model.blocks import Choices, choose_adaptation
from arctune.model.export import Parts
from arctune.model.projection import last_layer
from arctune.model.raw_pixels import without_raw_pixels
from arctune.model.transforms import Transform
from arctune.train.frozen import BATCH, TOKENS, partition_like

_USUAL_ROWS = 32  # of one forward pass


@dataclass(frozen=True)
class Feature:
    """A result of the frozen part. `shape` is a row's, or, if it is `ragged`, a token's."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    ragged: bool

    def declare(self, b: Builder, rows: int | str = BATCH) -> str:
        return b.input(self.name, self.dtype, [rows, *[TOKENS] * self.ragged, *self.shape])


@dataclass(frozen=True)
class Network:
    """`frozen` maps the model's inputs to `features`, and `trainable` those to the embedding.

    `mask` is the feature that marks a row's tokens, and `weights` are what `trainable` trains.
    """

    frozen: onnx.ModelProto
    trainable: onnx.ModelProto
    features: list[Feature]
    mask: str | None
    weights: dict[str, np.ndarray]

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch(self.frozen)

    @property
    def most_rows(self) -> int:
        return self.fixed_batch or (1 if quantises_by_batch(self.frozen) else _USUAL_ROWS)

    def frozen_graph(self) -> onnx.ModelProto:
        return _for_fewer_rows(self.frozen, self.fixed_batch, len(self.frozen.graph.input))

    def embed_graph(self) -> onnx.ModelProto:
        b = Builder(self.trainable)
        for name in self.weights:
            b.promote(name)
        unit_rows(b, self.trainable.graph.output[0].name, out=EMBEDDING)
        model = _for_fewer_rows(b.to_model([EMBEDDING]), self.fixed_batch, len(self.features))
        b = Builder(model)
        faulty = b.op("IsNaN", b.op("ReduceSum", EMBEDDING, [1], keepdims=0))
        b.op("ReduceSum", b.cast(faulty, np.int64), out=FAULTS)
        return b.to_model([EMBEDDING, FAULTS], "embed")


def plain_parts(parts: Parts) -> Parts:
    """With the embedder as it trains. Raw pixels have any size, so their preprocessing goes."""
    embedder = normalize(parts.embedder)
    onnx.helper.set_model_props(embedder, parts.metadata)
    embedder = without_raw_pixels(embedder)
    metadata = {entry.key: entry.value for entry in embedder.metadata_props}
    del embedder.metadata_props[:]  # or each graph would hold a tokenizer
    return replace(parts, embedder=embedder, metadata=metadata)


def adaptation(
    embedder: onnx.ModelProto, tune: str, patterns: tuple[str, ...], seed: int
) -> tuple[list[str], Transform]:
    """`choose_adaptation`, for which the classifier's own projection does not count as a block."""
    if tune.startswith("last") and (projection := set(last_layer(embedder))):
        *others, last = Choices(embedder).blocks
        if others and projection.issuperset(last.weights):
            tune = f"last:{int(tune.partition(':')[2] or 1) + 1}"
    return choose_adaptation(embedder, tune, patterns, seed)


def part_network(
    embedder: onnx.ModelProto, chosen: list[str], transform: Transform, sample: Feeds, width: int
) -> Network:
    """`chosen` and `transform` are from `adaptation`, and `sample` is a batch of inputs."""
    output, batch = embedder.graph.output[0].name, fixed_batch(embedder) or BATCH
    if not chosen:
        b = Builder(embedder)
        feature = Feature(f"{FEATURE}0", np.dtype(np.float32), (width,), False)
        b.op("Identity", b.cast(output, np.float32), out=feature.name)
        frozen, b = b.to_model([feature.name], "frozen"), Builder()
        return Network(frozen, b.to_model([feature.declare(b, batch)]), [feature], None, {})

    mask = token_mask(embedder)
    if mask and _shape(embedder, mask)[1]:
        mask = None  # all texts are padded to one length
    if not mask and any(_varies(embedder, name, value) for name, value in sample.items()):
        raise InputError(
            "A bundle trains the backbone only on inputs of one shape, or on tokens with a mask. "
            "Choose --tune head or projection."
        )
    backbone = open_backbone(embedder, output)
    parts = partition_like(backbone, chosen, sample, mask is not None, width)
    trainable, names = transform.apply(parts.trainable)
    trainable = with_weights(trainable, {})

    b = Builder()
    read = [value.name for value in trainable.graph.input]
    for name, value in sample.items():
        # An input that only the frozen part reads may keep the sizes that the model leaves open.
        row = value.shape[1:] if name in read else [n or None for n in _shape(embedder, name)[1:]]
        b.input(name, value.dtype, [batch, *([TOKENS] if mask else row)])
    if parts.frozen:
        b.include(parts.frozen)
    if mask and mask not in read:
        read.append(mask)
        trainable.graph.input.append(onnx.helper.make_tensor_value_info(mask, *b.info(mask)))
    features = {}
    for number, (name, value) in enumerate(zip(read, trainable.graph.input, strict=True)):
        shape = (sizes_of(value.type) or [])[1:]
        ragged = shape[:1] == [TOKENS]
        own = b.op("Identity", name, out=f"{FEATURE}{number}")
        features[name] = Feature(own, b.dtype(own), tuple(map(int, shape[ragged:])), ragged)  # type: ignore[arg-type]
    frozen = b.to_model([feature.name for feature in features.values()], "frozen")
    rename(trainable.graph, {name: feature.name for name, feature in features.items()})
    stored = {tensor.name: tensor for tensor in trainable.graph.initializer}
    weights = {name: onnx.numpy_helper.to_array(stored[name]) for name in names}
    kept_mask = features[mask].name if mask else None
    return Network(frozen, trainable, list(features.values()), kept_mask, weights)


def _shape(model: onnx.ModelProto, name: str) -> list[int]:
    """0 stands for a size that is left open."""
    value = next(value for value in model.graph.input if value.name == name)
    return [size.dim_value for size in value.type.tensor_type.shape.dim]


def _varies(model: onnx.ModelProto, name: str, sample: np.ndarray) -> bool:
    """Images have the sample's size whatever the model leaves open. Sequences do not."""
    return sample.ndim < 4 and not all(_shape(model, name)[1:])


def _for_fewer_rows(model: onnx.ModelProto, batch: int | None, inputs: int) -> onnx.ModelProto:
    """Lets a model with a fixed batch take fewer rows in its first `inputs`, by repeating them."""
    if not batch or batch == 1:
        return model
    model, b = with_weights(model, {}), Builder()
    graph = model.graph
    names = [value.name for value in (*graph.input[:inputs], *graph.output)]
    rename(graph, {name: f"{name}.whole" for name in names})
    b.reserve(name for node in graph.node for name in node.output)
    b.reserve(value.name for value in (*graph.input, *graph.initializer))
    for name, value in zip(names, graph.input[:inputs], strict=False):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        b.input(name, dtype, [BATCH, *(sizes_of(value.type) or [])[1:]])
        rows = b.sizes([BATCH])
        b.op("Gather", name, b.op("Mod", np.arange(batch), rows), out=value.name)
    results = zip(b.include(model), names[inputs:], strict=True)
    outputs = [b.op("Slice", whole, [0], rows, [0], out=name) for whole, name in results]
    return b.to_model(outputs, graph.name)
