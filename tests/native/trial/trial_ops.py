"""Two ops that use what no shipped op does. Run this file to write op_table.cc beside it.

Powers has dimensions from two inputs and an attribute. Descend is a variadic update.
"""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto

from arctune.ops import make_node
from arctune.ops.arrays import float64
from arctune.ops.description import (
    FLAG,
    FLOAT32,
    GROUPS,
    INT64,
    Attribute,
    Axes,
    Input,
    Op,
    Output,
    like,
)

TABLE_FILE = Path(__file__).with_name("op_table.cc")
WRITER = Path(__file__).parents[3] / "cmake/write_op_table.py"


def powers_reference(x, w, *, k=2):
    return np.outer(float64(x), float64(w).sum(1))[..., None] ** np.arange(k)


def powers_body(b, x, w):
    bases = b.Unsqueeze(x, [1, 2]) * b.ReduceSum(w, [1])
    return [b.Pow(bases, b.Range(0, b.integer_attribute("k"), 1).to(x))]


def descend_reference(rate, param, grad, steps=None, *, counted=False):
    return float64(param) - float64(rate).item() * float64(grad), steps + 1 if counted else None


def descend_body(b, rate, param, grad, steps):
    return [param - rate.reshape([]).to(param) * grad, steps and steps + 1]


POWERS = Op(
    name="Powers",
    number=0,
    inputs={"X": Input(FLOAT32), "W": Input(like("X"))},
    outputs={"Y": Output(like("X"), [Axes("X"), Axes("W", 0, 1), "k"])},
    attributes={"k": Attribute(2, least=1)},
    builder=partial(make_node, "Powers"),
    reference=powers_reference,
    body=powers_body,
)
DESCEND = Op(
    name="Descend",
    number=1,
    inputs={
        "Rate": Input(FLOAT32),
        "Param": Input((TensorProto.FLOAT, TensorProto.DOUBLE), grouped=True),
        "Grad": Input(like("Param"), grouped=True),
        "Steps": Input(INT64, grouped=True, only_if="counted"),
    },
    outputs={
        "ParamOut": Output(like("Param"), [Axes("Param")], may_share="Param"),
        "StepsOut": Output(INT64, [Axes("Steps")], may_share="Steps", only_if="counted"),
    },
    attributes=GROUPS | {"counted": FLAG},
    builder=partial(make_node, "Descend"),
    reference=descend_reference,
    body=descend_body,
    updates_state=True,
    elementwise=True,
)


def native_table():
    return runpy.run_path(str(WRITER))["native_table"]([POWERS, DESCEND])


if __name__ == "__main__":
    TABLE_FILE.write_text(native_table(), encoding="utf-8")
