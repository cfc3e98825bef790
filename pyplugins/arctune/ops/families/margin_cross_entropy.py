"""The margin loss of cosines, and its gradient."""

import math
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto

from arctune.graph.function_body import (
    ACCUMULATOR,
    Body,
    Value,
    zero_where,
)
from arctune.ops.arrays import Floats, Mask, float64, per_row, stored, target_mask
from arctune.ops.description import (
    FLAG,
    FLOATS,
    INDICES,
    SHARDING,
    Attribute,
    Axes,
    Input,
    Op,
    Output,
    accumulator,
    like,
)
from arctune.ops.families.cross_entropy import LossHints, column_for, last_axis, targets
from arctune.ops.hints import Demand, Use
from arctune.ops.node import node_of


def margin_cross_entropy(
    logits: str,
    label: str,
    *,
    loss: str,
    softmax: str | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    name: str | None = None,
) -> NodeProto:
    """Softmax cross-entropy of `scale` * cosines, the target's at cos(m1 * angle + m2) - m3."""
    return node_of(
        MARGIN_CROSS_ENTROPY,
        [logits, label],
        [loss, softmax],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
    )


def margin_cross_entropy_grad(
    logits: str,
    label: str,
    dloss: str,
    *,
    dlogits: str,
    loss: str | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    name: str | None = None,
) -> NodeProto:
    """The gradient of `margin_cross_entropy`, and the loss too when `loss` is named."""
    return node_of(
        MARGIN_CROSS_ENTROPY_GRAD,
        [logits, label, dloss],
        [dlogits, loss],
        name,
        margin1=margin1,
        margin2=margin2,
        margin3=margin3,
        scale=scale,
        ignore_index=ignore_index,
        detach_margin=detach_margin,
    )


@np.errstate(all="ignore")
def _margin_softmax(x: Floats, targets: Mask, *attributes: float) -> tuple[Floats, Floats, Floats]:
    """The loss, the probabilities and the slope of the margin at each row's target."""
    margin1, margin2, margin3, scale = map(stored, attributes)
    cosine = np.where(targets, x, 0.0).sum(-1, keepdims=True)
    slope = np.ones_like(cosine)
    if (margin1, margin2) != (1, 0):
        theta = np.arccos(np.clip(cosine, -1, 1))
        cosine = np.cos(margin1 * theta + margin2)
        slope = margin1 * np.sin(margin1 * theta + margin2) / np.maximum(np.sin(theta), 1e-3)
    logits = scale * np.where(targets, cosine - margin3, x)
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(-1, keepdims=True)
    loss = np.where(targets, np.log(total) - shifted, 0.0).sum(-1)
    return np.asarray(loss), np.exp(shifted) / total, slope


def margin_cross_entropy_reference(
    logits: ArrayLike,
    label: ArrayLike,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
) -> tuple[Floats, Floats]:
    """Loss and Softmax."""
    x = float64(logits)
    targets = target_mask("MarginCrossEntropy", x, label, ignore_index)
    return _margin_softmax(x, targets, margin1, margin2, margin3, scale)[:2]


@np.errstate(all="ignore")
def margin_cross_entropy_grad_reference(
    logits: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
) -> tuple[Floats, Floats]:
    """dLogits and Loss."""
    x = float64(logits)
    targets = target_mask("MarginCrossEntropyGrad", x, label, ignore_index)
    loss, probabilities, slope = _margin_softmax(x, targets, margin1, margin2, margin3, scale)
    # 1 - p as the sum of the others, which keeps its digits when p is nearly 1.
    others = (probabilities * ~targets).sum(-1, keepdims=True)
    at_target = -others * (1.0 if detach_margin else slope)
    gradient = stored(scale) * per_row(dloss, x) * np.where(targets, at_target, probabilities)
    return np.where(targets.any(-1, keepdims=True), gradient, 0.0), loss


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
        self.classes, self.ignored = targets(b, column_for(label.to(TensorProto.INT64), wide))
        self.scale = b.float_attribute("scale", like=wide)
        target = b.GatherElements(wide, self.classes, axis=-1)
        moved, self.slope = apply_margin(b, target)
        moved = b.Where(self.ignored, target, moved)
        logits = b.ScatterElements(wide, self.classes, moved, axis=-1) * self.scale
        axis = last_axis(b, wide)
        peak = b.ReduceMax(logits, axis)
        exps = b.Exp(logits - peak)
        total = b.ReduceSum(exps, axis)
        self.probabilities = exps / total
        loss = b.Log(total) - (moved * self.scale - peak)
        self.loss = zero_where(b, self.ignored, loss).reshape(wide.shape(end=-1))


def margin_cross_entropy_body(b: Body, logits: Value, label: Value) -> list[Value]:
    rows = _MarginSoftmax(b, logits.to(ACCUMULATOR), label)
    return [rows.loss, rows.probabilities.to(logits)]


def margin_cross_entropy_grad_body(
    b: Body, logits: Value, label: Value, dloss: Value
) -> list[Value]:
    rows = _MarginSoftmax(b, logits.to(dloss), label)
    detach = b.integer_attribute("detach_margin").to(TensorProto.BOOL)
    slope = b.Where(detach, b.number(1.0, like=dloss), rows.slope)
    at_target = (b.GatherElements(rows.probabilities, rows.classes, axis=-1) - 1.0) * slope
    gradient = b.ScatterElements(rows.probabilities, rows.classes, at_target, axis=-1)
    gradient = gradient * (column_for(dloss, logits) * rows.scale)
    return [zero_where(b, rows.ignored, gradient).to(logits), rows.loss]


def counted_rows(use: Use) -> tuple[NDArray, NDArray]:
    """The rows that are not ignored, and their labels."""
    labels = use.tensors["Label"].ravel()
    (rows,) = np.nonzero(labels != use.attributes["ignore_index"])
    return rows, labels[rows]


def gradient_weights(use: Use, rows: NDArray) -> Floats:
    """How much an error in each row's probabilities is magnified in its gradient."""
    factor = abs(use.attributes["scale"]) * max(abs(use.attributes["margin1"]), 1)
    return factor * np.abs(float64(use.tensors["dLoss"]).ravel()[rows])


def _takes_cosines(use: Use) -> bool:
    """Whether there is a margin or a scale, rather than plain logits."""
    plain = {"margin1": 1, "margin2": 0, "margin3": 0, "scale": 1}
    return any(use.attributes[name] != value for name, value in plain.items())


class _Hints(LossHints):
    def demands(self, use: Use) -> dict[str, Demand]:
        logits = Demand("cosines" if _takes_cosines(use) else "logits")
        return super().demands(use) | {"Logits": logits}

    def coupled(self, use: Use, free: Container[str]) -> dict[str, np.ndarray]:
        """The targets span all angles, to the far side where margins differ from one another."""
        if "Logits" not in free or not _takes_cosines(use) or not use.tensors["Logits"].size:
            return {}
        logits = use.tensors["Logits"].reshape(-1, use.shape[-1]).copy()
        rows, labels = counted_rows(use)
        logits[rows, labels] = np.linspace(-0.97, 0.97, len(rows))
        return {"Logits": logits.reshape(use.tensors["Logits"].shape)}

    def cancelling_terms(self, use: Use) -> int:
        return 1

    def absolute_input_errors(self, use: Use, u: float) -> dict[str, float]:
        """An angle is rounded, however small its cosine."""
        return {"Logits": 4 * u}

    def absolute_error(self, use: Use, output: str, u: float, gpu: bool) -> Any:
        """A body forms a target's gradient as p - 1, which loses its digits when p is near 1."""
        if output != "dLogits":
            return super().absolute_error(use, output, u, gpu)
        cosines = float64(use.tensors["Logits"]).reshape(-1, use.shape[-1] or 1)
        rows, labels = counted_rows(use)
        slopes = 1.0
        if (use.attributes["margin1"], use.attributes["margin2"]) != (1, 0):
            slopes = 1 / np.sqrt(np.maximum(1 - cosines[rows, labels] ** 2, 1e-6))
        errors = np.zeros(cosines.shape)
        errors[rows, labels] = 2 * u * gradient_weights(use, rows) * slopes
        return errors.reshape(use.tensors["Logits"].shape)


MARGINS = {
    "margin1": Attribute(1.0),
    "margin2": Attribute(0.5),
    "margin3": Attribute(0.0),
    "scale": Attribute(64.0),
    "ignore_index": Attribute(-100),
}
MARGIN_CROSS_ENTROPY = Op(
    name="MarginCrossEntropy",
    number=4,
    inputs={"Logits": Input(FLOATS), "Label": Input(INDICES)},
    outputs={
        "Loss": Output(accumulator("Logits"), [Axes("Logits", stop=-1)]),
        "Softmax": Output(like("Logits"), [Axes("Logits")], optional=True, may_share="Logits"),
    },
    attributes=MARGINS | SHARDING,
    builder=margin_cross_entropy,
    reference=margin_cross_entropy_reference,
    body=margin_cross_entropy_body,
    hints=_Hints(),
)
MARGIN_CROSS_ENTROPY_GRAD = Op(
    name="MarginCrossEntropyGrad",
    number=5,
    inputs={**MARGIN_CROSS_ENTROPY.inputs, "dLoss": Input(accumulator("Logits"))},
    outputs={
        "dLogits": Output(like("Logits"), [Axes("Logits")], may_share="Logits"),
        "Loss": Output(accumulator("Logits"), [Axes("Logits", stop=-1)], optional=True),
    },
    attributes=MARGINS | SHARDING | {"detach_margin": FLAG},
    builder=margin_cross_entropy_grad,
    reference=margin_cross_entropy_grad_reference,
    body=margin_cross_entropy_grad_body,
    hints=_Hints(),
)
