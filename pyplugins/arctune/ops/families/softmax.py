"""Softmax and its gradient."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto

from arctune.graph.function_body import ACCUMULATOR, Body, Value
from arctune.ops.arrays import Floats, float64
from arctune.ops.description import FLOATS, Attribute, Axes, Input, Op, Output, like
from arctune.ops.hints import Demand, Hints, Use
from arctune.ops.node import node_of


def softmax(x: str, *, y: str, axis: int = -1, name: str | None = None) -> NodeProto:
    """y = exp(x) / sum(exp(x)) along `axis`."""
    return node_of(SOFTMAX, [x], [y], name, axis=axis)


def softmax_grad(y: str, dy: str, *, dx: str, axis: int = -1, name: str | None = None) -> NodeProto:
    """dx = y * (dy - sum(dy * y)) along `axis`."""
    return node_of(SOFTMAX_GRAD, [y, dy], [dx], name, axis=axis)


@np.errstate(all="ignore")
def softmax_reference(x: ArrayLike, *, axis: int = -1) -> Floats:
    """Y."""
    x = float64(x)
    exps = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return exps / exps.sum(axis, keepdims=True)


@np.errstate(all="ignore")
def softmax_grad_reference(y: ArrayLike, dy: ArrayLike, *, axis: int = -1) -> Floats:
    """dX."""
    y, dy = float64(y), float64(dy)
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def _axis(b: Body, x: Value) -> Value:
    # Some runtimes misread a negative axis when the tensor is empty.
    rank = b.Size(x.shape())
    axis = b.integer_attribute("axis")
    return b.Where(axis < 0, axis + rank, axis).reshape([1])


def softmax_body(b: Body, x: Value) -> list[Value]:
    wide, axis = x.to(ACCUMULATOR), _axis(b, x)
    exps = b.Exp(wide - b.ReduceMax(wide, axis))
    return [(exps / b.ReduceSum(exps, axis)).to(x)]


def softmax_grad_body(b: Body, y: Value, dy: Value) -> list[Value]:
    wide, gradient = y.to(ACCUMULATOR), dy.to(ACCUMULATOR)
    return [(wide * (gradient - b.ReduceSum(gradient * wide, _axis(b, y)))).to(y)]


class _GradHints(Hints):
    def demands(self, use: Use) -> dict[str, Demand]:
        axis = use.attributes["axis"]
        return {"X": Demand("logits", axis=axis), "Y": Demand("probabilities", axis=axis)}

    def terms(self, use: Use) -> int:
        return max(use.shape[use.attributes["axis"]], use.shape[-1])


class _Hints(_GradHints):
    acts_like = "Softmax"


SOFTMAX = Op(
    name="Softmax",
    number=0,
    inputs={"X": Input(FLOATS)},
    outputs={"Y": Output(like("X"), [Axes("X")], may_share="X")},
    attributes={"axis": Attribute(-1)},
    builder=softmax,
    reference=softmax_reference,
    body=softmax_body,
    hints=_Hints(),
)
SOFTMAX_GRAD = Op(
    name="SoftmaxGrad",
    number=1,
    inputs={"Y": Input(FLOATS), "dY": Input(like("Y"))},
    outputs={"dX": Output(like("Y"), [Axes("Y")], may_share="dY")},
    attributes=SOFTMAX.attributes,
    builder=softmax_grad,
    reference=softmax_grad_reference,
    body=softmax_grad_body,
    hints=_GradHints(),
)
