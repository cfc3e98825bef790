"""Checks that an exported file computes what was trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from arctune import runtime
from arctune.errors import ArctuneError
from arctune.model.backbone import Backbone, open_backbone, pooled, probe
from arctune.model.export import row_norms
from arctune.model.top_head import streamed_head
from arctune.runtime.rows import run_rows
from arctune.utils.threads import in_threads


def is_quantised(model: onnx.ModelProto) -> bool:
    return any("Quant" in node.op_type for node in model.graph.node)


def parity_tolerance(backbone: onnx.ModelProto, device: str) -> float:
    """The largest difference allowed in a cosine, or in an element of a unit embedding."""
    # Where only weights are quantised, ONNX Runtime rounds what they multiply to int8 as well.
    of_weights = any(n.op_type in ("DequantizeLinear", "MatMulNBits") for n in backbone.graph.node)
    if is_quantised(backbone) or of_weights:
        return 0.1  # a last-bit difference can move a value to the next int8 level
    half = any(t.data_type == onnx.TensorProto.FLOAT16 for t in backbone.graph.initializer)
    return 1e-2 if half or device != "cpu" else 1e-4  # a GPU's products have 10 mantissa bits


def check_parity(
    path: Path,
    feeds: Mapping[str, np.ndarray],
    embeddings: np.ndarray,
    best_scores: np.ndarray,
    tolerance: float,
    slopes: np.ndarray | float = 1.0,
    whole: bool = True,
) -> float:
    """Runs the file on the CPU in stock ONNX Runtime, and returns the largest difference.

    Scores are compared as cosines: `slopes` is above 1 for a row whose score is a correction's.
    Unless `whole`, its head is checked for its form, and its centres are scored in pieces.
    """
    embedding, scores = (_run_whole if whole else _run_in_pieces)(path, feeds)
    cosines = (scores.max(1) - best_scores) / slopes
    return _largest(np.c_[embedding - embeddings, cosines], tolerance)


def _run_whole(path: Path, feeds: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
    return run_rows(runtime.create_session(path, kernels=False), feeds, ["embedding", "scores"])


def _run_in_pieces(path: Path, feeds: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
    with streamed_head(path) as (front, centres):
        embedding, *corrections = run_rows(runtime.create_session(front, kernels=False), feeds)
        found = in_threads(lambda piece: embedding @ piece.T, centres.pieces(), 2)
        best = [scores.max(1, keepdims=True) for scores in found]
    return embedding, np.hstack([*best, *corrections[1:]])


def check_drop_in(
    model: onnx.ModelProto,
    trained: Backbone,
    feeds: Mapping[str, np.ndarray],
    embeddings: np.ndarray,
    tolerance: float,
) -> float:
    """Pools the embedding-only model as its user would, and compares directions."""
    added = model.graph.output[len(trained.whole.graph.output) :]
    if added:
        got = probe(open_backbone(model, added[0].name), feeds)
    else:
        got = probe(pooled(model, trained.tensor, trained.feature_axis, trained.pooling), feeds)
    return _largest(got / row_norms(got)[:, None] - embeddings, tolerance)


def _largest(differences: np.ndarray, tolerance: float) -> float:
    difference = float(np.abs(differences).max())
    if not difference <= tolerance:
        raise ArctuneError(
            f"The exported model differs from the trained one by {difference:.2g}, and the limit "
            f"is {tolerance:g}. It was not written."
        )
    return difference
