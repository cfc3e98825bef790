"""A user's ONNX model, made into a function from a batch to embeddings."""

import difflib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from arctune import runtime
from arctune.data.model_inputs import quantises_by_batch, token_mask
from arctune.errors import InputError
from arctune.graph.batch import fix_batch, free_batch, traced_batch_sizes
from arctune.graph.builder import Builder
from arctune.graph.edits import with_weights
from arctune.graph.normalize import normalize
from arctune.graph.storage import LARGEST_BYTES, load
from arctune.model.channels import feature_axis
from arctune.model.embedding import choose_pooling, choose_tensor
from arctune.model.pooling import Pooling
from arctune.model.publisher import Publisher
from arctune.model.raw_pixels import without_raw_pixels
from arctune.runtime.rows import run_rows

Feeds = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Backbone:
    """`pooled` has one output, float32 [batch, width], made from the `tensor` of `whole`."""

    whole: onnx.ModelProto
    pooled: onnx.ModelProto
    tensor: str
    feature_axis: int
    pooling: Pooling

    @property
    def output(self) -> str:
        return self.pooled.graph.output[0].name

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch(self.pooled)

    @property
    def has_weights(self) -> bool:
        return any(t.data_type != onnx.TensorProto.INT64 for t in self.whole.graph.initializer)


def read_model(path: Path) -> onnx.ModelProto:
    """Loads a model and its external data, in the form that the gradient rules expect."""
    model = without_raw_pixels(normalize(load(path, limit=LARGEST_BYTES)))
    if not model.graph.input:
        raise InputError(f"{path} cannot be a backbone: it has no inputs.")
    for value in model.graph.input:
        if not value.type.tensor_type.shape.dim:
            raise InputError(
                f"The input '{value.name}' of {path} states no axes, and needs a batch axis. "
                "Export the model with its inputs' shapes; their sizes may be dynamic."
            )
    return model


def identity_model(row_shape: tuple[int, ...]) -> onnx.ModelProto:
    """The backbone of feature vectors, which flattens them. It averages an axis of size 0."""
    b = Builder()
    x = b.input("x", np.float32, ["batch", *(size or "frames" for size in row_shape)])
    if 0 in row_shape:
        x = b.op("ReduceMean", x, [1 + row_shape.index(0)])
    return b.to_model([b.op("Flatten", x)])


def fixed_batch(model: onnx.ModelProto) -> int | None:
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    return (sizes[0].dim_value or None) if sizes else None


def open_backbone(
    model: onnx.ModelProto,
    tensor: str | None = None,
    mode: str | None = None,
    sample: Feeds | None = None,
    publisher: Publisher | None = None,
) -> Backbone:
    """Chooses the embedding, where the user's `tensor` and pooling `mode` leave it open.

    With a `sample` batch, it also finds the batch sizes that the model really takes.
    """
    b, named = Builder(model), tensor is not None
    tensor = tensor or choose_tensor(model, b, mode, publisher)
    values = [name for node in model.graph.node for name in node.output]
    if tensor not in values:
        close = difflib.get_close_matches(tensor, values, 3)
        hint = f"Close names: {', '.join(close)}." if close else "`arctune inspect` lists choices."
        raise InputError(f"The backbone computes no tensor named '{tensor}'. {hint}")
    if sample is not None and not all(b.info(tensor)):
        model = _with_observed_type(model, tensor, sample)
        b = Builder(model)
    if b.dtype(tensor).kind != "f" or b.rank(tensor) < 2:
        raise InputError(
            f"'{tensor}' is {b.dtype(tensor)} {list(b.shape(tensor))}, and an embedding is "
            "floating point with a batch axis and a feature axis."
        )
    pooling = Pooling((mode,)) if mode else choose_pooling(model, b, tensor, publisher, named)
    pool = partial(pooled, tensor=tensor, axis=feature_axis(model, b, tensor), pooling=pooling)
    return pool(model) if sample is None else _with_true_batch(model, pool, sample)


def pooled(model: onnx.ModelProto, tensor: str, axis: int, pooling: Pooling) -> Backbone:
    b = Builder(model)
    output = pooling.add(b, tensor, axis, token_mask(model))
    return Backbone(model, b.to_model([output]), tensor, axis, pooling)


def probe(backbone: Backbone, sample: Feeds) -> np.ndarray:
    """Embeds a few rows, so that a model that does not fit the data is refused at once."""
    return _embed(backbone, sample)[0]


def _embed(backbone: Backbone, *batches: Feeds) -> list[np.ndarray]:
    results = _run(backbone.pooled, backbone.output, *batches)
    for embeddings, batch in zip(results, batches, strict=True):
        if len(embeddings) != (rows := len(next(iter(batch.values())))):
            raise InputError(
                f"'{backbone.tensor}' has {len(embeddings)} rows for a batch of {rows}, so it is "
                "not an embedding. `arctune inspect` lists the choices for --embedding."
            )
    return results


def _run(model: onnx.ModelProto, output: str, *batches: Feeds) -> list[np.ndarray]:
    ort = runtime.import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = runtime.create_session(model, options=options)
        return [run_rows(session, batch, [output])[0] for batch in batches]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(f"The backbone does not run on this data: {error}") from error


def _last_row(sample: Feeds) -> Feeds:
    return {name: values[-1:] for name, values in sample.items()}


def _with_observed_type(model: onnx.ModelProto, tensor: str, sample: Feeds) -> onnx.ModelProto:
    """Shape inference stops at a runtime's own ops. One run shows the type and the rank."""
    model = with_weights(model, {})
    graph, count = model.graph, len(model.graph.output)
    stated = next((value for value in graph.output if value.name == tensor), None)
    if stated is None:
        graph.output.add(name=tensor)
    (result,) = _run(model, tensor, _last_row(sample))
    del graph.output[count:]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
    observed = onnx.helper.make_tensor_value_info(tensor, element_type, [None] * result.ndim)
    (graph.value_info.add() if stated is None else stated).CopyFrom(observed)
    return model


def _with_true_batch(
    model: onnx.ModelProto, pool: Callable[[onnx.ModelProto], Backbone], sample: Feeds
) -> Backbone:
    """Fixes a batch size that only the inputs leave open, and frees a size of 1 if it can."""
    backbone = pool(model)
    if backbone.fixed_batch is None:
        backbone = _fixed_if_need_be(backbone, pool, sample)
    if backbone.fixed_batch == 1:
        expected = probe(backbone, sample)
        with suppress(InputError):
            freed = pool(free_batch(backbone.whole))
            if _agree(probe(freed, sample), expected, 1e-4):
                return freed
    return backbone


def _fixed_if_need_be(
    backbone: Backbone, pool: Callable[[onnx.ModelProto], Backbone], sample: Feeds
) -> Backbone:
    """A graph that holds its batch size fails on another, or mixes the rows."""
    model = backbone.whole
    try:
        together, alone = _embed(backbone, sample, _last_row(sample))
    except InputError:
        for size in traced_batch_sizes(model):
            with suppress(InputError):
                fixed = pool(fix_batch(model, size))
                rows = np.arange(size) % len(next(iter(sample.values())))
                probe(fixed, {name: values[rows] for name, values in sample.items()})
                return fixed
        raise
    independent = _agree(together[-1:], alone, 1e-2) or not np.isfinite(together).all()
    return backbone if independent or quantises_by_batch(model) else pool(fix_batch(model, 1))


def _agree(got: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    return got.shape == expected.shape and bool(
        abs(got - expected).max() <= tolerance * abs(expected).max()
    )
