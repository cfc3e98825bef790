"""Finds the axis of a tensor that holds its features."""

import onnx

from arctune.graph import symbolic
from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute
from arctune.graph.shape_inference import sizes_of
from arctune.graph.symbolic import Shape

_CHANNELS_FIRST = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "BatchNormalization"),
}
_CHANNELS_LAST = {"NhwcConv", "NhwcFusedConv", "LSTM", "GRU", "RNN"}
_MATRIX_PRODUCTS = {"MatMul", "FusedMatMul", "MatMulInteger"}


def feature_axis(model: onnx.ModelProto, b: Builder, tensor: str) -> int:
    """Follows the channels from the layers that make them. `b` knows the model's shapes."""
    rank = b.rank(tensor)
    if rank == 2:
        return 1
    axes: dict[str, int] = {}
    for node in model.graph.node:
        if node.input and (axis := _output_axis(b, node, axes)) is not None:
            axes[node.output[0]] = axis

    stated = {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}
    given = sizes_of(stated[tensor]) if tensor in stated else None
    pairs = zip(
        b.shape(tensor), given if given and len(given) == rank else [None] * rank, strict=True
    )
    sizes = [next((size for size in pair if isinstance(size, int)), None) for pair in pairs]
    if (axis := axes.get(tensor, 0) % rank) and sizes[axis] != 1:
        return axis
    # The features are many, and their count is fixed. A map is often square.
    fixed = [axis for axis in range(1, rank) if (sizes[axis] or 0) > 1]
    if len(fixed) == 1:
        return fixed[0]
    return rank - 1 if rank == 3 or sizes[-3] == sizes[-2] != sizes[-1] else 1


def _output_axis(b: Builder, node: onnx.NodeProto, axes: dict[str, int]) -> int | None:
    """The last axis is -1, which needs no rank."""
    op = node.op_type
    if op in _CHANNELS_FIRST:
        return -1 if attribute(node, "channels_last") else 1
    if (
        op in _CHANNELS_LAST
        or (op in _MATRIX_PRODUCTS and node.input[1] in b.initializers)
        or (op == "Gather" and node.input[0] in b.initializers)
        or (op.endswith("LayerNormalization") and attribute(node, "axis", -1) == -1)
    ):
        return -1
    source = next((name for name in node.input if name in axes), None)
    if source is None or op in ("Shape", "Size"):
        return None
    axis = axes[source]
    if op == "Transpose":
        order = attribute(node, "perm")
        return order.index(axis % len(order)) if order else -1 - axis
    before, after = b.info(source).shape, b.info(node.output[0] or source).shape
    if op != "Reshape" and (not before or not after or len(before) == len(after)):
        return axis
    return _reshaped_axis(before, axis % len(before), after) if before and after else None


def _reshaped_axis(before: Shape, axis: int, after: Shape) -> int | None:
    same_size = [i for i in range(1, len(after)) if after[i] == before[axis]]
    stride = symbolic.product(before[axis + 1 :])
    in_place = [i for i in same_size if symbolic.product(after[i + 1 :]) == stride]
    return next(iter(in_place or same_size), None)
