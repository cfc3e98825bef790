"""Adagrad, on a whole tensor or on some of its rows."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto

from arctune.graph.function_body import Body, Value, float_or, tensor_or
from arctune.ops.arrays import Floats, float64, stored
from arctune.ops.description import (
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
from arctune.ops.hints import Demand
from arctune.ops.node import node_of
from arctune.ops.updates import UpdateHints, summed_rows, update_rows


def adagrad(
    param: str,
    grad: str,
    moment: str,
    learning_rate: str,
    grad_scale: str | None = None,
    master_param: str | None = None,
    *,
    param_out: str,
    moment_out: str,
    master_param_out: str | None = None,
    epsilon: float = 1e-6,
    name: str | None = None,
) -> NodeProto:
    """moment += grad^2, then param -= learning_rate * grad / (sqrt(moment) + epsilon)."""
    inputs = [param, grad, moment, learning_rate, grad_scale, master_param]
    outputs = [param_out, moment_out, master_param_out]
    return node_of(ADAGRAD, inputs, outputs, name, epsilon=epsilon)


def sparse_adagrad(
    param: str,
    rows: str,
    grad: str,
    moment: str,
    learning_rate: str,
    grad_scale: str | None = None,
    master_param: str | None = None,
    *,
    param_out: str,
    moment_out: str,
    master_param_out: str | None = None,
    epsilon: float = 1e-6,
    name: str | None = None,
) -> NodeProto:
    """`adagrad` on the named rows only, after summing the gradients of repeated rows."""
    inputs = [param, rows, grad, moment, learning_rate, grad_scale, master_param]
    outputs = [param_out, moment_out, master_param_out]
    return node_of(SPARSE_ADAGRAD, inputs, outputs, name, epsilon=epsilon)


@np.errstate(all="ignore")
def adagrad_reference(
    param: ArrayLike,
    grad: ArrayLike,
    moment: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike | None = None,
    master_param: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Floats, Floats, Floats | None]:
    """ParamOut, MomentOut and MasterParamOut, which is None without MasterParam."""
    param, moment = float64(param), float64(moment)
    master = param if master_param is None else float64(master_param)
    factor = 1.0 if grad_scale is None else float64(grad_scale).item()
    if factor != 0:
        grad = factor * float64(grad)
        moment = moment + grad * grad
        step = float64(learning_rate).item() * grad / (np.sqrt(moment) + stored(epsilon))
        param = master = master - step
    return np.array(param), np.array(moment), None if master_param is None else np.array(master)


@np.errstate(all="ignore")
def sparse_adagrad_reference(
    param: ArrayLike,
    rows: ArrayLike,
    grad: ArrayLike,
    moment: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike | None = None,
    master_param: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Floats, Floats, Floats | None]:
    """ParamOut, MomentOut and MasterParamOut, which is None without MasterParam."""
    param, moment = float64(param), float64(moment)
    master = None if master_param is None else float64(master_param)
    named, sums = summed_rows("SparseAdagrad", param, rows, grad)
    master_rows = None if master is None else master[named]
    param[named], moment[named], master_rows = adagrad_reference(
        param[named], sums, moment[named], learning_rate, grad_scale, master_rows, epsilon=epsilon
    )
    if master is not None:
        master[named] = master_rows
    return param, moment, master


def _update(
    b: Body, state: list[Value], grad: Value, learning_rate: Value, grad_scale: Value
) -> list[Value]:
    """The next [param, moment, master], all in the accumulator type."""
    _, moment, master = state
    factor = float_or(b, grad_scale, b.number(1.0, like=moment))
    grad = grad * factor
    moment = moment + grad * grad
    epsilon = b.float_attribute("epsilon", like=moment)
    master = master - learning_rate.reshape([]) * grad / (b.Sqrt(moment) + epsilon)
    skip = factor.equals(0.0)
    return [b.Where(skip, *pair) for pair in zip(state, [master, moment, master], strict=True)]


def _state(b: Body, param: Value, moment: Value, master_param: Value) -> list[Value]:
    wide = param.to(moment)
    return [wide, moment, tensor_or(b, master_param, wide)]


def adagrad_body(
    b: Body,
    param: Value,
    grad: Value,
    moment: Value,
    learning_rate: Value,
    grad_scale: Value,
    master_param: Value,
) -> list[Value]:
    state = _state(b, param, moment, master_param)
    wide, *rest = _update(b, state, grad.to(moment), learning_rate, grad_scale)
    return [wide.to(param), *rest]


def sparse_adagrad_body(
    b: Body,
    param: Value,
    rows: Value,
    grad: Value,
    moment: Value,
    learning_rate: Value,
    grad_scale: Value,
    master_param: Value,
) -> list[Value]:
    update = partial(_update, b, learning_rate=learning_rate, grad_scale=grad_scale)
    state = _state(b, param, moment, master_param)
    wide, *rest = update_rows(b, state, rows, grad.to(moment), update)
    return [wide.to(param), *rest]


UPDATE_DEMANDS = {
    "Moment": Demand("positive"),
    "LearningRate": Demand("rate"),
    "GradScale": Demand("positive"),
}


EPSILON = {"epsilon": Attribute(1e-6, least=0)}
_WIDE = accumulator("Param")
_UPDATE_INPUTS = {
    "Grad": Input(like("Param")),
    "Moment": Input(_WIDE),
    "LearningRate": Input(_WIDE),
    "GradScale": Input(_WIDE, optional=True),
    "MasterParam": Input(_WIDE, optional=True),
}
ADAGRAD = Op(
    name="Adagrad",
    number=8,
    inputs={"Param": Input(FLOATS), **_UPDATE_INPUTS},
    outputs={
        "ParamOut": Output(like("Param"), [Axes("Param")], may_share="Param"),
        "MomentOut": Output(_WIDE, [Axes("Param")], may_share="Moment"),
        "MasterParamOut": Output(_WIDE, [Axes("Param")], optional=True, may_share="MasterParam"),
    },
    attributes=EPSILON,
    builder=adagrad,
    reference=adagrad_reference,
    body=adagrad_body,
    hints=UpdateHints(UPDATE_DEMANDS),
    updates_state=True,
    elementwise=True,
)
SPARSE_ADAGRAD = Op(
    name="SparseAdagrad",
    number=9,
    inputs={"Param": Input(FLOATS), "Rows": Input(INDICES), **_UPDATE_INPUTS},
    outputs=ADAGRAD.outputs,
    attributes=EPSILON,
    builder=sparse_adagrad,
    reference=sparse_adagrad_reference,
    body=sparse_adagrad_body,
    hints=UpdateHints(UPDATE_DEMANDS),
    updates_state=True,
)
