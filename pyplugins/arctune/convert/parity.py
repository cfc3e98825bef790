"""Checks that an exported file computes what was trained."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from arctune import runtime
from arctune.convert.running import run_rows
from arctune.errors import ArctuneError


def parity_tolerance(backbone: onnx.ModelProto, device: str) -> float:
    """The largest difference allowed in a cosine, or in an element of a unit embedding."""
    if any("Quant" in node.op_type for node in backbone.graph.node):
        return 0.1  # int8 ranges are taken per batch, and the batches differ
    half = any(t.data_type == onnx.TensorProto.FLOAT16 for t in backbone.graph.initializer)
    return 1e-2 if half or device != "cpu" else 1e-4  # a GPU's products have 10 mantissa bits


def check_parity(
    path: Path,
    feeds: Mapping[str, np.ndarray],
    embeddings: np.ndarray,
    best_scores: np.ndarray,
    tolerance: float,
) -> float:
    """Runs the file on the CPU in stock ONNX Runtime, and returns the largest difference."""
    session = runtime.create_session(path, kernels=False)
    embedding, scores = run_rows(session, feeds, ["embedding", "scores"])
    difference = float(np.abs(np.c_[embedding - embeddings, scores.max(1) - best_scores]).max())
    if not difference <= tolerance:
        raise ArctuneError(
            f"The exported model differs from the trained one by {difference:.2g}, and the limit "
            f"is {tolerance:g}. It was not written."
        )
    return difference
