"""Adam with decoupled weight decay, on many whole tensors or on some rows of one."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto

from arctune.errors import InputError
from arctune.graph.function_body import Body, Value, tensor_or
from arctune.ops.arrays import Floats, float64, stored
from arctune.ops.description import (
    FLAG,
    FLOAT32,
    FLOATS,
    GROUPS,
    INDICES,
    INT64,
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

_State = tuple[Floats, Floats, Floats, Floats | None]


def adamw(
    learning_rate: str,
    grad_scale: str,
    step: str,
    groups: Sequence[Sequence[str]],
    *,
    outputs: Sequence[Sequence[str]],
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    min_decay_rank: int = 0,
    name: str | None = None,
) -> NodeProto:
    """Update number `step` of each group (param, grad, first_moment, second_moment).

    A fifth name in every group is its master weight. `outputs` names the next values of each
    group's tensors but the gradient.
    """
    sizes = {len(group) for group in groups} | {len(group) + 1 for group in outputs}
    if sizes not in ({4}, {5}):
        raise InputError("AdamW: expected groups of 4 inputs and 3 outputs, or all of 5 and 4")
    return node_of(
        ADAMW,
        [learning_rate, grad_scale, step, *(tensor for group in groups for tensor in group)],
        [tensor for group in outputs for tensor in group],
        name,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        weight_decay=weight_decay,
        min_decay_rank=min_decay_rank,
        master_weights=sizes == {5},
    )


def sparse_adamw(
    param: str,
    rows: str,
    grad: str,
    first_moment: str,
    second_moment: str,
    learning_rate: str,
    grad_scale: str,
    step: str,
    master_param: str | None = None,
    *,
    param_out: str,
    first_moment_out: str,
    second_moment_out: str,
    master_param_out: str | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    name: str | None = None,
) -> NodeProto:
    """`adamw` on the named rows only, after summing the gradients of repeated rows."""
    inputs = [param, rows, grad, first_moment, second_moment, learning_rate, grad_scale, step]
    outputs = [param_out, first_moment_out, second_moment_out, master_param_out]
    attrs = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
    return node_of(SPARSE_ADAMW, [*inputs, master_param], outputs, name, **attrs)


@np.errstate(all="ignore")
def adamw_reference(
    learning_rate: ArrayLike,
    grad_scale: ArrayLike,
    step: ArrayLike,
    param: ArrayLike,
    grad: ArrayLike,
    first_moment: ArrayLike,
    second_moment: ArrayLike,
    master_param: ArrayLike | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    min_decay_rank: int = 0,
    master_weights: bool = False,
) -> _State:
    """One group's ParamOut, both moments, and MasterParamOut, which is None without MasterParam."""
    param, first, second = float64(param), float64(first_moment), float64(second_moment)
    master = param if master_param is None else float64(master_param)
    if (factor := float64(grad_scale).item()) != 0:
        rate, t = float64(learning_rate).item(), max(float64(step).item(), 1)
        beta1, beta2, grad = stored(beta1), stored(beta2), factor * float64(grad)
        first = beta1 * first + (1 - beta1) * grad
        second = beta2 * second + (1 - beta2) * grad * grad
        direction = first / (1 - beta1**t) / (np.sqrt(second / (1 - beta2**t)) + stored(epsilon))
        decay = stored(weight_decay) if param.ndim >= min_decay_rank else 0
        param = master = (1 - rate * decay) * master - rate * direction
    master_out = None if master_param is None else np.array(master)
    return np.array(param), np.array(first), np.array(second), master_out


@np.errstate(all="ignore")
def sparse_adamw_reference(
    param: ArrayLike,
    rows: ArrayLike,
    grad: ArrayLike,
    first_moment: ArrayLike,
    second_moment: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike,
    step: ArrayLike,
    master_param: ArrayLike | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
) -> _State:
    """ParamOut, both moments, and MasterParamOut, which is None without MasterParam."""
    param, first, second = float64(param), float64(first_moment), float64(second_moment)
    master = None if master_param is None else float64(master_param)
    named, sums = summed_rows("SparseAdamW", param, rows, grad)
    param[named], first[named], second[named], master_rows = adamw_reference(
        *(learning_rate, grad_scale, step),
        *(param[named], sums, first[named], second[named]),
        None if master is None else master[named],
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        weight_decay=weight_decay,
    )
    if master is not None:
        master[named] = master_rows
    return param, first, second, master


def _update(
    b: Body, scalars: Sequence[Value], decay: Value, state: list[Value], grad: Value
) -> list[Value]:
    """The next [param, first moment, second moment, master], all in the accumulator type."""
    _, first, second, master = state
    rate, factor, step = (scalar.reshape([]).to(first) for scalar in scalars)
    one = b.number(1.0, like=first)

    def average(name: str, old: Value, new: Value) -> tuple[Value, Value]:
        """The moving average, and the same without its bias."""
        beta = b.float_attribute(name, like=old)
        moved = beta * old + (one - beta) * new
        # In float32, 1 - beta^t would keep few digits.
        power = b.Pow(beta.to(TensorProto.DOUBLE), b.Max(step, one).to(TensorProto.DOUBLE))
        return moved, moved / (-power + 1.0).to(old)

    grad = grad * factor
    first, mean = average("beta1", first, grad)
    second, square = average("beta2", second, grad * grad)
    direction = mean / (b.Sqrt(square) + b.float_attribute("epsilon", like=first))
    master = (one - rate * decay) * master - rate * direction
    # ONNX Runtime's Where keeps the sign of a zero only in its last input.
    steps, updated = factor.to(TensorProto.BOOL), [master, first, second, master]
    return [b.Where(steps, *pair) for pair in zip(updated, state, strict=True)]


def adamw_body(
    b: Body,
    learning_rate: Value,
    grad_scale: Value,
    step: Value,
    param: Value,
    grad: Value,
    first: Value,
    second: Value,
    master_param: Value | None,
) -> list[Value]:
    spared = b.Size(param.shape()) < b.integer_attribute("min_decay_rank")
    decay = b.float_attribute("weight_decay", like=first) * b.Not(spared).to(first)
    wide = param.to(first)
    state = [wide, first, second, master_param or wide]
    wide, *rest = _update(b, (learning_rate, grad_scale, step), decay, state, grad.to(first))
    return [wide.to(param), *rest]


def sparse_adamw_body(
    b: Body,
    param: Value,
    rows: Value,
    grad: Value,
    first: Value,
    second: Value,
    learning_rate: Value,
    grad_scale: Value,
    step: Value,
    master_param: Value,
) -> list[Value]:
    decay = b.float_attribute("weight_decay", like=first)
    update = partial(_update, b, (learning_rate, grad_scale, step), decay)
    wide = param.to(first)
    state = [wide, first, second, tensor_or(b, master_param, wide)]
    wide, *rest = update_rows(b, state, rows, grad.to(first), update)
    return [wide.to(param), *rest]


_HINTS = UpdateHints(
    {
        "LearningRate": Demand("rate"),
        "GradScale": Demand("positive"),
        "Step": Demand("index", 100),
        "SecondMoment": Demand("positive"),
    }
)
_ATTRIBUTES = {
    "beta1": Attribute(0.9, least=0, most=1),
    "beta2": Attribute(0.999, least=0, most=1),
    "epsilon": Attribute(1e-8, least=0),
    "weight_decay": Attribute(0.01, least=0),
}
_WIDE, _SHAPE = accumulator("Param"), [Axes("Param")]
_SCALARS = {"LearningRate": Input(FLOAT32), "GradScale": Input(FLOAT32), "Step": Input(INT64)}
_OUTPUTS = {
    "ParamOut": Output(like("Param"), _SHAPE, may_share="Param"),
    "FirstMomentOut": Output(_WIDE, _SHAPE, may_share="FirstMoment"),
    "SecondMomentOut": Output(_WIDE, _SHAPE, may_share="SecondMoment"),
}
ADAMW = Op(
    name="AdamW",
    number=13,
    inputs={
        **_SCALARS,
        "Param": Input(FLOATS, grouped=True),
        "Grad": Input(like("Param"), grouped=True),
        "FirstMoment": Input(_WIDE, grouped=True),
        "SecondMoment": Input(_WIDE, grouped=True),
        "MasterParam": Input(_WIDE, grouped=True, only_if="master_weights"),
    },
    outputs={
        **_OUTPUTS,
        "MasterParamOut": Output(_WIDE, _SHAPE, may_share="MasterParam", only_if="master_weights"),
    },
    attributes={
        **_ATTRIBUTES,
        "min_decay_rank": Attribute(0, least=0),
        "master_weights": FLAG,
        **GROUPS,
    },
    builder=adamw,
    reference=adamw_reference,
    body=adamw_body,
    hints=_HINTS,
    updates_state=True,
    elementwise=True,
)
SPARSE_ADAMW = Op(
    name="SparseAdamW",
    number=14,
    inputs={
        "Param": Input(FLOATS),
        "Rows": Input(INDICES),
        "Grad": Input(like("Param")),
        "FirstMoment": Input(_WIDE),
        "SecondMoment": Input(_WIDE),
        **_SCALARS,
        "MasterParam": Input(_WIDE, optional=True),
    },
    outputs={
        **_OUTPUTS,
        "MasterParamOut": Output(_WIDE, _SHAPE, optional=True, may_share="MasterParam"),
    },
    attributes=_ATTRIBUTES,
    builder=sparse_adamw,
    reference=sparse_adamw_reference,
    body=sparse_adamw_body,
    hints=_HINTS,
    updates_state=True,
)
