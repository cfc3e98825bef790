"""A user's ONNX model, made into a function from a batch to embeddings."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from arctune import runtime
from arctune.data.model_inputs import mask_input
from arctune.errors import InputError
from arctune.graph.batch import free_batch
from arctune.graph.builder import Builder
from arctune.graph.normalize import normalize
from arctune.runtime.rows import run_rows

LARGEST_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB
_EMBEDDING_OUTPUTS = ("embedding", "sentence_embedding", "last_hidden_state", "token_embeddings")
_AFTER_A_CLASSIFIER = {"Add", "Flatten", "Identity", "LogSoftmax", "Reshape", "Softmax"}


@dataclass(frozen=True)
class Backbone:
    """`pooled` has one output, float32 [batch, width], made from the `tensor` of `whole`."""

    whole: onnx.ModelProto
    pooled: onnx.ModelProto
    tensor: str
    feature_axis: int

    @property
    def output(self) -> str:
        return self.pooled.graph.output[0].name

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch(self.pooled)

    @property
    def has_weights(self) -> bool:
        return bool(self.whole.graph.initializer)


def read_model(path: Path) -> onnx.ModelProto:
    """Loads a model and its external data, in the form that the gradient rules expect."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        files = {
            path.parent / entry.value
            for tensor in model.graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        size = sum(file.stat().st_size for file in (path, *files))
        if size <= LARGEST_BYTES:
            onnx.load_external_data_for_model(model, str(path.parent))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not a whole ONNX model: {error}") from error
    if size > LARGEST_BYTES:
        raise InputError(f"{path} has {size / 2**30:.1f} GiB of weights. The limit is 2 GiB.")
    if not model.graph.input or not model.graph.output:
        raise InputError(f"{path} is not an ONNX model: it has no inputs or no outputs.")
    model = normalize(model)
    for value in model.graph.input:
        if not value.type.tensor_type.shape.dim:
            raise InputError(
                f"The input '{value.name}' of {path} states no axes, and needs a batch axis. "
                "Export the model with its inputs' shapes; their sizes may be dynamic."
            )
    return model


def identity_model(row_shape: tuple[int, ...]) -> onnx.ModelProto:
    """The backbone of feature vectors, which only flattens them."""
    b = Builder()
    return b.to_model([b.op("Flatten", b.input("x", np.float32, ["batch", *row_shape]))])


def fixed_batch(model: onnx.ModelProto) -> int | None:
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    return (sizes[0].dim_value or None) if sizes else None


def open_backbone(
    model: onnx.ModelProto,
    tensor: str | None = None,
    pooling: str = "mean",
    sample: Mapping[str, np.ndarray] | None = None,
) -> Backbone:
    """Chooses the embedding. With a `sample` batch, a fixed batch size is freed where it can be."""
    tensor = tensor or _usual_embedding(model)
    backbone = _pool(model, tensor, pooling)
    if backbone.fixed_batch != 1 or sample is None:
        return backbone
    expected = probe(backbone, sample)
    try:
        freed = _pool(free_batch(model), tensor, pooling)
        got = probe(freed, sample)
    except InputError:
        return backbone
    same = got.shape == expected.shape and abs(got - expected).max() <= 1e-4 * abs(expected).max()
    return freed if same else backbone


def probe(backbone: Backbone, sample: Mapping[str, np.ndarray]) -> np.ndarray:
    """Embeds a few rows, so that a model that does not fit the data is refused at once."""
    ort = runtime.import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = runtime.create_session(backbone.pooled, options=options)
        embeddings = run_rows(session, sample)[0]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(f"The backbone does not run on this data: {error}") from error
    rows = len(next(iter(sample.values())))
    if len(embeddings) != rows:
        raise InputError(
            f"'{backbone.tensor}' has {len(embeddings)} rows for a batch of {rows}, so it is not "
            "an embedding. `arctune inspect` lists the choices for --embedding."
        )
    return embeddings


def classifier_input(model: onnx.ModelProto) -> str | None:
    """The value that enters the model's last matrix product, if that ends the model."""
    tail = _tail(model)
    return tail[-1].input[0] if tail and tail[-1].op_type in ("Gemm", "MatMul") else None


def _tail(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """From the first output back to the nearest node that is not a bias, softmax or reshape."""
    producers = {name: node for node in model.graph.node for name in node.output}
    tail: list[onnx.NodeProto] = []
    sources = [model.graph.output[0].name]
    while node := next((producers[name] for name in sources if name in producers), None):
        tail.append(node)
        sources = list(node.input) if node.op_type in _AFTER_A_CLASSIFIER else []
    return tail if tail and tail[-1].input[0] in producers else []


def _usual_embedding(model: onnx.ModelProto) -> str:
    outputs = [value.name for value in model.graph.output]
    if known := next((name for name in _EMBEDDING_OUTPUTS if name in outputs), None):
        return known
    classifies = "logits" in outputs[0] or any("Softmax" in node.op_type for node in _tail(model))
    return (classifies and classifier_input(model)) or outputs[0]


def _pool(model: onnx.ModelProto, tensor: str, pooling: str) -> Backbone:
    values = [name for node in model.graph.node for name in node.output]
    if tensor not in values:
        close = difflib.get_close_matches(tensor, values, 3)
        hint = f"Close names: {', '.join(close)}." if close else "`arctune inspect` lists choices."
        raise InputError(f"The backbone computes no tensor named '{tensor}'. {hint}")
    b = Builder(model)
    if b.dtype(tensor).kind != "f" or b.rank(tensor) < 2:
        raise InputError(
            f"'{tensor}' is {b.dtype(tensor)} {list(b.shape(tensor))}, and an embedding is "
            "floating point with a batch axis and a feature axis."
        )
    x, rank = b.cast(tensor, np.float32), b.rank(tensor)
    mask = mask_input(model)
    if rank == 3 and pooling == "first":
        x = b.op("Gather", x, b.const(0, np.int64), axis=1)
    elif rank == 3 and mask and b.rank(mask) == 2:
        present = b.op("Unsqueeze", b.cast(mask, np.float32), [2])
        count = b.op("Max", b.op("ReduceSum", present, [1], keepdims=0), 1.0)
        x = b.op("Div", b.op("ReduceSum", b.op("Mul", x, present), [1], keepdims=0), count)
    elif rank == 3:
        x = b.op("ReduceMean", x, [1], keepdims=0)
    elif rank > 3 and pooling == "first":
        raise InputError(f"First-token pooling needs [batch, tokens, width]; '{tensor}' is a map.")
    elif rank > 3:
        x = b.op("ReduceMean", x, list(range(2, rank)), keepdims=0)
    return Backbone(model, b.to_model([x]), tensor, feature_axis=2 if rank == 3 else 1)
