"""The cross-entropy of probabilities, and its gradient."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto

from arctune.graph.function_body import ACCUMULATOR, Body, Value, checked, zero_where
from arctune.ops.arrays import Floats, float64, per_row, target_mask
from arctune.ops.description import (
    FLAG,
    FLOATS,
    INDICES,
    Attribute,
    Axes,
    Input,
    Op,
    Output,
    accumulator,
    like,
)
from arctune.ops.hints import Demand, Hints, Use, growth
from arctune.ops.node import node_of


def cross_entropy(
    x: str,
    label: str,
    *,
    loss: str,
    soft_label: bool = False,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """The cross-entropy of each row of the probabilities `x`."""
    return node_of(
        CROSS_ENTROPY, [x, label], [loss], name, soft_label=soft_label, ignore_index=ignore_index
    )


def cross_entropy_grad(
    x: str,
    label: str,
    dloss: str,
    *,
    dx: str,
    soft_label: bool = False,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """dx = -dloss * label / x, with a hard label read as a one-hot row."""
    attributes = {"soft_label": soft_label, "ignore_index": ignore_index}
    return node_of(CROSS_ENTROPY_GRAD, [x, label, dloss], [dx], name, **attributes)


def _weights(op: str, x: Floats, label: ArrayLike, soft: bool, ignore_index: int) -> Floats:
    return float64(label if soft else target_mask(op, x, label, ignore_index))


@np.errstate(all="ignore")
def cross_entropy_reference(
    x: ArrayLike, label: ArrayLike, *, soft_label: bool = False, ignore_index: int = -100
) -> Floats:
    """Loss."""
    x = float64(x)
    weights = _weights("CrossEntropy", x, label, soft_label, ignore_index)
    logs = np.clip(np.log(x), -1e20, 1e20)
    return np.asarray(np.where(weights == 0, 0.0, -weights * logs).sum(-1))


@np.errstate(all="ignore")
def cross_entropy_grad_reference(
    x: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
) -> Floats:
    """dX."""
    x = float64(x)
    weights = _weights("CrossEntropyGrad", x, label, soft_label, ignore_index)
    return np.where(weights == 0, 0.0, -per_row(dloss, x) * weights / x)


def last_axis(b: Body, x: Value) -> Value:
    return x.shape().shape() - 1


def column_for(values: Value, x: Value) -> Value:
    """One value for each row of x, shaped [..., 1]."""
    return values.reshape(x.shape(end=-1), [1])


def targets(b: Body, labels: Value) -> tuple[Value, Value]:
    """Each row's class, 0 where the row is ignored, and whether it is."""
    ignored = labels.equals(b.integer_attribute("ignore_index"))
    return b.Where(ignored, 0, checked(b, labels)), ignored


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


def cross_entropy_body(b: Body, x: Value, label: Value) -> list[Value]:
    wide = x.to(ACCUMULATOR)
    is_soft, weights, labels = _either_labels(b, wide, label)

    def soft() -> Value:
        terms = zero_where(b, weights.equals(0.0), -weights * _bounded_log(b, wide))
        return b.ReduceSum(terms, last_axis(b, wide))

    def hard() -> Value:
        classes, ignored = targets(b, labels)
        return zero_where(b, ignored, -_bounded_log(b, b.GatherElements(wide, classes, axis=-1)))

    return [b.branch(is_soft, soft, hard).reshape(x.shape(end=-1))]


def cross_entropy_grad_body(b: Body, x: Value, label: Value, dloss: Value) -> list[Value]:
    wide, upstream = x.to(dloss), -column_for(dloss, x)
    is_soft, weights, labels = _either_labels(b, wide, label)

    def soft() -> Value:
        return zero_where(b, weights.equals(0.0), upstream * weights / wide)

    def hard() -> Value:
        classes, ignored = targets(b, labels)
        slopes = zero_where(b, ignored, upstream / b.GatherElements(wide, classes, axis=-1))
        return b.ScatterElements(b.ConstantOfShape(wide.shape()).to(wide), classes, slopes, axis=-1)

    return [b.branch(is_soft, soft, hard).to(x)]


class LossHints(Hints):
    def demands(self, use: Use) -> dict[str, Demand]:
        label = Demand("index", use.shape[-1], ignored=use.attributes["ignore_index"])
        soft = use.attributes.get("soft_label")
        return {"X": Demand("probabilities"), "Label": Demand("probabilities") if soft else label}

    def terms(self, use: Use) -> int:
        return use.shape[-1]

    def absolute_error(self, use: Use, output: str, u: float, gpu: bool) -> Any:
        return u * growth(self.terms(use)) if output == "Loss" else 0


CROSS_ENTROPY = Op(
    name="CrossEntropy",
    number=2,
    inputs={"X": Input(FLOATS), "Label": Input(like("X") + INDICES)},
    outputs={"Loss": Output(accumulator("X"), [Axes("X", stop=-1)])},
    attributes={"soft_label": FLAG, "ignore_index": Attribute(-100)},
    builder=cross_entropy,
    reference=cross_entropy_reference,
    body=cross_entropy_body,
    hints=LossHints(),
)
CROSS_ENTROPY_GRAD = Op(
    name="CrossEntropyGrad",
    number=3,
    inputs={**CROSS_ENTROPY.inputs, "dLoss": Input(accumulator("X"))},
    outputs={"dX": Output(like("X"), [Axes("X")])},
    attributes=CROSS_ENTROPY.attributes,
    builder=cross_entropy_grad,
    reference=cross_entropy_grad_reference,
    body=cross_entropy_grad_body,
    hints=LossHints(),
)
