"""TopClasses in TensorRT's own layers, for as long as the op has no CUDA kernel."""

import numpy as np
import onnx

from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.nodes import described
from arctune.ops.table import op_of


def top_classes(b: Builder, node: onnx.NodeProto) -> None:
    op, given = op_of(node)
    values, (embedding, centres, scale, *_) = op.defaults | given, node.input
    k, each, height = int(values["k"]), int(values["sub_centres"]), b.shape(centres)[0]
    if not isinstance(height, int):
        raise InputError(f"For TensorRT, {described(node)} needs a fixed number of centres.")
    count = height // each
    if b.dtype(centres) == np.int8:  # TensorRT lets no other op read such a constant.
        centres = b.op("DequantizeLinear", centres, b.const(1, np.float32), 0)
    scores = b.op("Mul", b.op("Gemm", embedding, b.cast(centres, np.float32), transB=1), scale)
    scores = b.op("Where", b.op("IsNaN", scores), np.inf, scores)
    if each > 1:
        scores = b.op("ReduceMax", b.op("Reshape", scores, [0, count, each]), [2], keepdims=0)
    best, places = b.multi("TopK", [scores, [min(k, count)]], 2, axis=1, name=node.name)
    classes, missing = b.op("Add", places, values["first_class"]), [0, 0, 0, max(0, k - count)]
    b.op("Pad", best, missing, -np.inf, out=node.output[0])
    b.op("Pad", classes, missing, -1, out=node.output[1])
