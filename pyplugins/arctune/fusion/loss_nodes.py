"""The nodes that take a loss's place: one arctune node, and small ones for labels and sums."""

from onnx import NodeProto, TensorProto

from arctune.fusion.formulas import ENTRY, Step, written
from arctune.fusion.margins import Margin
from arctune.fusion.scope import Scope
from arctune.graph.nodes import attribute
from arctune.graph.symbolic import INDEX_TYPES

NO_LABEL = -(2**31)
"""The `ignore_index` of a loss that had none, so that a label of -100 does not pass unnoticed."""


def classes_last(scope: Scope, name: str, axis: int) -> str:
    rank = len(scope.shape(name) or ())
    if axis == rank - 1:
        return name
    return scope.op("Transpose", name, perm=[*range(axis), *range(axis + 1, rank), axis])


def row_labels(scope: Scope, label: str, rows: str) -> str:
    """The labels, with a type and a shape that the ops take for the tensor `rows`."""
    if scope.type(label) not in INDEX_TYPES:
        label = scope.cast(label, TensorProto.INT64)
    wanted, shape = (scope.shape(rows) or ())[:-1], scope.shape(label)
    if shape is not None and [size == 1 for size in shape] == [size == 1 for size in wanted]:
        return label if len(shape) < 2 or shape == wanted else shaped_like(scope, label, rows, -1)
    if len(wanted) == 1:
        return scope.op("Reshape", label, scope.const([-1]))
    return shaped_like(scope, label, rows, -1)


def shaped_like(scope: Scope, name: str, other: str, end: int | None = None) -> str:
    shape = scope.op("Shape", other) if end is None else scope.op("Shape", other, end=end)
    return scope.op("Reshape", name, shape, allowzero=1)


def within_range(scope: Scope, label: str, rows: str, wraps: bool, skips: bool) -> str:
    """Counts negative labels from the end if `wraps`, then ignores those outside if `skips`."""
    if not (wraps or skips):
        return label
    label, size = scope.cast(label, TensorProto.INT64), (scope.shape(rows) or (None,))[-1]
    classes = scope.const(size) if isinstance(size, int) else None
    classes = classes or scope.op("Squeeze", scope.op("Shape", rows, start=-1))
    zero = scope.const(0)
    if wraps:
        is_negative = scope.op("Less", label, zero)
        label = scope.op("Where", is_negative, scope.op("Add", label, classes), label)
    if skips:
        above, below = scope.op("GreaterOrEqual", label, zero), scope.op("Less", label, classes)
        label = scope.op("Where", scope.op("And", above, below), label, scope.const(NO_LABEL))
    return label


def margin_loss(scope: Scope, margin: Margin, rows: str, label: str, ignored: int) -> str:
    """The loss of each row of `rows`, which is the margin's source with its classes last."""
    formula = Step("Clip", (ENTRY, *margin.clamp)) if margin.clamp else margin.formula
    if formula:
        index = scope.op("Unsqueeze", _valid(scope, label, ignored)[0], scope.const([-1]))
        targets = written(scope, formula, scope.op("GatherElements", rows, index, axis=-1))
        rows = scope.op("ScatterElements", rows, index, targets, axis=-1)
    attributes = margin.attributes
    return scope.fused("MarginCrossEntropy", rows, label, ignore_index=ignored, **attributes)[0]


def _valid(scope: Scope, label: str, ignored: int) -> tuple[str, str]:
    """The labels with 0 for those that are ignored, and where those are."""
    label = scope.cast(label, TensorProto.INT64)
    is_ignored = scope.op("Equal", label, scope.const(ignored))
    return scope.op("Where", is_ignored, scope.const(0), label), is_ignored


def reduced(scope: Scope, node: NodeProto, loss: str, label: str) -> str:
    """Weighs and reduces the rows' losses as a standard loss node does."""
    wide, ignored = scope.type(loss), attribute(node, "ignore_index")
    reduction, weights = attribute(node, "reduction", "mean"), None
    if any(node.input[2:]):
        index, is_ignored = (label, "") if ignored is None else _valid(scope, label, ignored)
        weights = scope.cast(scope.op("Gather", node.input[2], index), wide)
        if is_ignored:
            weights = scope.op("Where", is_ignored, scope.const(0, wide), weights)
        loss = scope.op("Mul", loss, weights)
    elif ignored is not None and reduction == "mean":
        is_ignored = scope.op("Equal", scope.cast(label, TensorProto.INT64), scope.const(ignored))
        weights = scope.op("Cast", scope.op("Not", is_ignored), to=wide)

    if reduction == "none":
        return loss
    if reduction == "mean" and weights is None:
        return scope.op("ReduceMean", loss, keepdims=0)
    total = scope.op("ReduceSum", loss, keepdims=0)
    if reduction == "sum" or weights is None:
        return total
    return scope.op("Div", total, scope.op("ReduceSum", weights, keepdims=0))


def times(scope: Scope, name: str, factor: float) -> str:
    if abs(factor) == 1:
        return name if factor > 0 else scope.op("Neg", name)
    return scope.op("Mul", name, scope.const(factor, scope.type(name)))
