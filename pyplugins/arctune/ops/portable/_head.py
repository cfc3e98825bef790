"""Standard-ONNX bodies of the fused head. They hold the whole matrix of logits."""

import numpy as np
from onnx import TensorProto

from arctune.ops.portable._body import Body, Reference, Value
from arctune.ops.portable._indices import checked, last_positions
from arctune.ops.portable._losses import apply_margin, targets, zero_where
from arctune.ops.portable._optional import float_or

ROWS_TYPE = Reference("rows_type")
"""The type of Rows, which make_portable writes on each node, as Rows may be skipped."""

_LOWEST = np.finfo(np.float32).min


def _row_sums(b: Body, x: Value) -> Value:
    return b.ReduceSum(x, [1])


def _column(b: Body, values: Value) -> Value:
    return b.Unsqueeze(values, [1])


class _UnitRows:
    def __init__(self, b: Body, x: Value) -> None:
        self.norms = b.Sqrt(_row_sums(b, x * x) + 1e-24)
        self.units = x / self.norms

    def gradient(self, upstream: Value) -> Value:
        along = _row_sums(upstream.body, self.units * upstream)
        return (upstream - self.units * along) / self.norms


def _slots(b: Body, centres: Value, rows: Value) -> Value:
    # Max hands Rows back, apart from values that are out of range either way.
    return b.branch(
        b.is_given(rows),
        lambda: b.Max((b.opaque_zero() - 2.0).to(ROWS_TYPE), rows).to(TensorProto.INT64),
        lambda: b.Range(0, centres.shape(end=1).reshape([]), 1),
    )


class _Head:
    """What both bodies share. Per-row values are shaped [batch, 1]."""

    def __init__(
        self, b: Body, embeddings: Value, centres: Value, label: Value, rows: Value
    ) -> None:
        self.b, self.slots = b, _slots(b, centres, rows)
        self.empty = self.slots.equals(-1)
        classes, self.ignored = targets(b, _column(b, label.to(TensorProto.INT64)))
        unfilled = b.And(b.Gather(self.empty, classes), b.Not(self.ignored))
        self.classes = checked(b, b.Where(unfilled, -1, classes))
        named = b.Gather(centres, b.Where(self.empty, 0, checked(b, self.slots)))
        self.w = _UnitRows(b, zero_where(b, _column(b, self.empty), named))
        self.e = _UnitRows(b, zero_where(b, self.ignored, embeddings))

        cosines = b.MatMul(self.e.units, b.Transpose(self.w.units))
        self.scale = b.float_attribute("scale", like=cosines)
        moved, slope = apply_margin(b, b.GatherElements(cosines, self.classes, axis=1))
        self.target = moved * self.scale
        detach = b.integer_attribute("detach_margin").to(TensorProto.BOOL)
        self.slope = b.Where(detach, np.float32(1), slope)
        logits = b.Where(self.empty, np.float32(-np.inf), cosines * self.scale)
        nothing = b.Expand(np.float32(-np.inf), self.classes.shape())
        self.others = b.ScatterElements(logits, self.classes, nothing, axis=1)

    def log_sum(self) -> Value:
        b = self.b
        peak = b.Max(b.ReduceMax(self.others, [1]), _LOWEST)
        return peak + b.Log(_row_sums(b, b.Exp(self.others - peak)))

    def loss(self, log_sum: Value) -> Value:
        """log(1 + exp(odds))."""
        b, odds = self.b, (log_sum - self.target).to(TensorProto.DOUBLE)
        return (b.Max(odds, np.float64(0)) + b.Log(b.Exp(-b.Abs(odds)) + 1.0)).to(log_sum)

    def gradient(self, log_sum: Value, dloss: Value) -> tuple[Value, Value]:
        """The gradient of the cosines, and its value at each row's target."""
        b = self.b
        weight = _column(b, dloss) * self.scale / (b.Exp(self.target - log_sum) + 1.0)
        at_target = zero_where(b, self.ignored, -weight * self.slope)
        others = weight * b.Exp(self.others - b.Max(log_sum, _LOWEST))
        others = zero_where(b, self.ignored, others)
        return b.ScatterElements(others, self.classes, at_target, axis=1), at_target

    def centre_gradient(self, d_cosines: Value) -> Value:
        return self.w.gradient(self.b.MatMul(self.b.Transpose(d_cosines), self.e.units))


def margin_head(
    b: Body, embeddings: Value, centres: Value, label: Value, dloss: Value, rows: Value
) -> list[Value]:
    head = _Head(b, embeddings, centres, label, rows)
    log_sum = head.log_sum()
    d_cosines, _ = head.gradient(log_sum, dloss)
    d_embeddings = head.e.gradient(b.MatMul(d_cosines, head.w.units))
    d_centres = head.centre_gradient(d_cosines)
    squares = b.ReduceSum(_row_sums(b, d_centres * d_centres).to(TensorProto.DOUBLE))
    return [
        zero_where(b, head.ignored, head.loss(log_sum)).reshape(label.shape()),
        zero_where(b, head.ignored, d_embeddings),
        zero_where(b, head.ignored, log_sum).reshape(label.shape()),
        squares.to(centres).reshape([1]),
    ]


def margin_head_adagrad(
    b: Body,
    centres: Value,
    moment: Value,
    embeddings: Value,
    label: Value,
    dloss: Value,
    log_sum: Value,
    learning_rate: Value,
    grad_scale: Value,
    rows: Value,
) -> list[Value]:
    head = _Head(b, embeddings, centres, label, rows)
    d_cosines, at_target = head.gradient(_column(b, log_sum), dloss)
    factor = float_or(b, grad_scale, b.number(1.0, like=moment))
    # Each row's slot, or -1. Empty slots go to a spare row at the end.
    height = centres.shape(end=1)
    places = last_positions(b, b.Where(head.empty, height, head.slots), height + 1)
    places = b.Slice(places, [0], height)
    grad = b.Gather(head.centre_gradient(d_cosines), places) * factor

    squares = moment + grad * grad
    epsilon = b.float_attribute("epsilon", like=moment)
    moved = centres - learning_rate.reshape([]) * grad / (b.Sqrt(squares) + epsilon)
    counted = b.ReduceSum(b.Not(head.ignored).to(moment))
    spoilt = b.IsNaN(b.ReduceSum(at_target - at_target))
    skip = b.Or(b.Or(factor.equals(0.0), counted.equals(0.0)), spoilt)
    keep = b.Or(_column(b, places < 0), skip)
    return [b.Where(keep, centres, moved), b.Where(keep, moment, squares)]
