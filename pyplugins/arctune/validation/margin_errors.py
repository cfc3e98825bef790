"""Errors of the margin ops that are not in proportion to the result."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from arctune.graph.nodes import attribute
from arctune.ops.signatures import SIGNATURES
from arctune.validation.tensors import Values, widened

_SMALLEST_PROBABILITY = 2.0**-35  # that the fused head keeps in float16 products


def product_roundoff(node: onnx.NodeProto) -> float:
    """Of the fused head's factors, on a GPU."""
    sizes = {TensorProto.FLOAT16: 2.0**-11, TensorProto.BFLOAT16: 2.0**-8}
    return sizes.get(attribute(node, "products", TensorProto.FLOAT16), 0)


def gradient_error(
    node: onnx.NodeProto, tensors: Values, formal: str, y: np.ndarray, error: float, gpu: bool
) -> np.ndarray | float:
    """Of the output `formal`, whose value is `y`, when a probability near 1 is off by `error`.

    A portable body forms a target's gradient as p - 1, which keeps none of its digits when the
    sample is well learnt. A GPU's head also loses the smallest probabilities.
    `tensors` holds the node's inputs and outputs.
    """
    named = zip(SIGNATURES[node.op_type].inputs, node.input, strict=False)
    given = {name: widened(tensors[tensor]) for name, tensor in named if tensor}
    labels = given["Label"].ravel()
    (rows,) = np.nonzero(labels != attribute(node, "ignore_index", -100))
    factor = abs(attribute(node, "scale", 64.0)) * max(abs(attribute(node, "margin1", 1.0)), 1)
    labels, weights = labels[rows], factor * np.abs(given["dLoss"].ravel()[rows])

    if formal == "dLogits":
        cosines = given["Logits"].reshape(-1, y.shape[-1] or 1)
        slopes = 1.0
        if (attribute(node, "margin1", 1), attribute(node, "margin2", 0.5)) != (1, 0):
            slopes = 1 / np.sqrt(np.maximum(1 - cosines[rows, labels] ** 2, 1e-6))
        errors = np.zeros(cosines.shape)
        errors[rows, labels] = error * weights * slopes
        return errors.reshape(y.shape)

    # Scaling to length 1 takes the margin's slope out again.
    vectors = given["Embeddings" if formal == "dEmbeddings" else "Centres"]
    if formal != "dEmbeddings":
        rows = given["Rows"][labels] if "Rows" in given else labels
    lost = np.bincount(rows, error * weights, len(vectors)).astype(np.float64)
    if gpu and product_roundoff(node):
        terms = max(len(given["Embeddings"]), len(given["Centres"]))
        lost += _SMALLEST_PROBABILITY * weights.max(initial=0) * math.sqrt(terms)
    lost = lost[:, None] / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    if formal == "dEmbeddings":
        return lost
    if formal == "SquaredNorm":
        return _of_square(y, np.linalg.norm(lost))
    lost = lost * np.abs(given.get("GradScale", 1.0))
    if formal == "MomentOut":
        return _of_square(np.abs(y - given["Moment"]), lost)
    divisor = np.sqrt(tensors[node.output[1]]) + attribute(node, "epsilon", 1e-6) + lost
    return np.abs(given["LearningRate"]) * lost / np.maximum(divisor, 1e-300)


def _of_square(square: np.ndarray, error: np.ndarray | np.floating) -> np.ndarray:
    return error * (2 * np.sqrt(square) + error)
