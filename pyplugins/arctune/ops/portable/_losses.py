"""Standard-ONNX bodies of softmax and the two cross-entropies."""

import math

import numpy as np
from onnx import TensorProto

from arctune.ops.portable._body import Body, Reference, Value
from arctune.ops.portable._indices import checked

ACCUMULATOR = Reference("accumulator")
"""The type `A`, which make_portable writes on each node, since no input need have it."""


def _axis(b: Body, x: Value) -> Value:
    # Some runtimes misread a negative axis when the tensor is empty.
    rank = b.Size(x.shape())
    axis = b.integer_attribute("axis")
    return b.Where(axis < 0, axis + rank, axis).reshape([1])


def _last_axis(b: Body, x: Value) -> Value:
    return x.shape().shape() - 1


def _column(values: Value, x: Value) -> Value:
    """One value for each row of x, shaped [..., 1]."""
    return values.reshape(x.shape(end=-1), [1])


def softmax(b: Body, x: Value) -> list[Value]:
    wide, axis = x.to(ACCUMULATOR), _axis(b, x)
    exps = b.Exp(wide - b.ReduceMax(wide, axis))
    return [(exps / b.ReduceSum(exps, axis)).to(x)]


def softmax_grad(b: Body, y: Value, dy: Value) -> list[Value]:
    wide, gradient = y.to(ACCUMULATOR), dy.to(ACCUMULATOR)
    return [(wide * (gradient - b.ReduceSum(gradient * wide, _axis(b, y)))).to(y)]


def targets(b: Body, labels: Value) -> tuple[Value, Value]:
    """Each row's class, 0 where the row is ignored, and whether it is."""
    ignored = labels.equals(b.integer_attribute("ignore_index"))
    return b.Where(ignored, 0, checked(b, labels)), ignored


def zero_where(b: Body, condition: Value, values: Value) -> Value:
    return b.Where(condition, b.number(0.0, like=values), values)


def _bounded_log(b: Body, x: Value) -> Value:
    logs = b.Log(x)
    bound = b.number(1e20, like=x)
    return b.Where(logs > bound, bound, b.Where(logs < -bound, -bound, logs))


def _either_labels(b: Body, wide: Value, label: Value) -> tuple[Value, Value, Value]:
    """Whether labels are soft, then the labels as soft ones and as hard ones.

    A runtime checks, and may fold, the branch that is not taken, so both readings must be valid.
    """
    soft = b.integer_attribute("soft_label").to(TensorProto.BOOL)
    labels = label.reshape(wide.shape(end=-1), b.Where(soft, wide.shape(start=-1), 1))
    return soft, labels.to(wide), b.Where(soft, 0, labels.to(TensorProto.INT64))


def cross_entropy(b: Body, x: Value, label: Value) -> list[Value]:
    wide = x.to(ACCUMULATOR)
    is_soft, weights, labels = _either_labels(b, wide, label)

    def soft() -> Value:
        terms = zero_where(b, weights.equals(0.0), -weights * _bounded_log(b, wide))
        return b.ReduceSum(terms, _last_axis(b, wide))

    def hard() -> Value:
        classes, ignored = targets(b, labels)
        return zero_where(b, ignored, -_bounded_log(b, b.GatherElements(wide, classes, axis=-1)))

    return [b.branch(is_soft, soft, hard).reshape(x.shape(end=-1))]


def cross_entropy_grad(b: Body, x: Value, label: Value, dloss: Value) -> list[Value]:
    wide, upstream = x.to(dloss), -_column(dloss, x)
    is_soft, weights, labels = _either_labels(b, wide, label)

    def soft() -> Value:
        return zero_where(b, weights.equals(0.0), upstream * weights / wide)

    def hard() -> Value:
        classes, ignored = targets(b, labels)
        slopes = zero_where(b, ignored, upstream / b.GatherElements(wide, classes, axis=-1))
        return b.ScatterElements(b.ConstantOfShape(wide.shape()).to(wide), classes, slopes, axis=-1)

    return [b.branch(is_soft, soft, hard).to(x)]


def _acos(b: Body, cosine: Value) -> Value:
    """acos in float64, which ONNX Runtime lacks.

    With s = sqrt((1 - |c|) / 2), acos |c| = 2 asin s. As s is at most 0.71, Newton's method takes
    a float32 asin to full precision in two steps, also next to c = 1.
    """
    sine = b.Sqrt((-b.Abs(cosine) + 1.0) * 0.5)
    half = b.Asin(sine.to(TensorProto.FLOAT)).to(sine)
    derivative = b.Sqrt(-sine * sine + 1.0)
    for _ in range(2):
        half = half - (b.Sin(half) - sine) / derivative
    return b.Where(cosine < 0.0, half * -2.0 + math.pi, half * 2.0)


def apply_margin(b: Body, target: Value) -> tuple[Value, Value]:
    """The target's cosine after the margin, and the margin's slope."""
    cosine = target.to(TensorProto.DOUBLE)
    margin1, margin2, margin3 = (b.float_attribute(f"margin{i}", like=cosine) for i in (1, 2, 3))
    theta = _acos(b, b.Where(b.Abs(cosine) > 1.0, b.Sign(cosine), cosine))
    angle = margin1 * theta + margin2
    slope = margin1 * b.Sin(angle) / b.Max(b.Sin(theta), np.float64(1e-3))
    linear = b.And(margin1.equals(1.0), margin2.equals(0.0))
    moved = b.Where(linear, cosine, b.Sin(-angle + math.pi / 2)) - margin3
    return moved.to(target), b.Where(linear, np.float64(1), slope).to(target)


class _MarginSoftmax:
    """What the margin loss and its gradient share. Per-row values are shaped [..., 1]."""

    def __init__(self, b: Body, wide: Value, label: Value) -> None:
        self.classes, self.ignored = targets(b, _column(label.to(TensorProto.INT64), wide))
        self.scale = b.float_attribute("scale", like=wide)
        target = b.GatherElements(wide, self.classes, axis=-1)
        moved, self.slope = apply_margin(b, target)
        moved = b.Where(self.ignored, target, moved)
        logits = b.ScatterElements(wide, self.classes, moved, axis=-1) * self.scale
        axis = _last_axis(b, wide)
        peak = b.ReduceMax(logits, axis)
        exps = b.Exp(logits - peak)
        total = b.ReduceSum(exps, axis)
        self.probabilities = exps / total
        loss = b.Log(total) - (moved * self.scale - peak)
        self.loss = zero_where(b, self.ignored, loss).reshape(wide.shape(end=-1))


def margin_cross_entropy(b: Body, logits: Value, label: Value) -> list[Value]:
    rows = _MarginSoftmax(b, logits.to(ACCUMULATOR), label)
    return [rows.loss, rows.probabilities.to(logits)]


def margin_cross_entropy_grad(b: Body, logits: Value, label: Value, dloss: Value) -> list[Value]:
    rows = _MarginSoftmax(b, logits.to(dloss), label)
    detach = b.integer_attribute("detach_margin").to(TensorProto.BOOL)
    slope = b.Where(detach, b.number(1.0, like=dloss), rows.slope)
    at_target = (b.GatherElements(rows.probabilities, rows.classes, axis=-1) - 1.0) * slope
    gradient = b.ScatterElements(rows.probabilities, rows.classes, at_target, axis=-1)
    gradient = gradient * (_column(dloss, logits) * rows.scale)
    return [zero_where(b, rows.ignored, gradient).to(logits), rows.loss]
