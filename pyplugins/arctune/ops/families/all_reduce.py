"""The sum of a tensor over the ranks of a group."""

from numpy.typing import ArrayLike

from arctune.graph.function_body import Body, Value
from arctune.ops.arrays import Floats, float64
from arctune.ops.description import FLOAT32, SHARDING, Axes, Input, Op, Output, like
from arctune.ops.hints import Hints


def all_reduce_reference(x: ArrayLike) -> Floats:
    """The sum over a single rank, as the references know no others."""
    return float64(x)


def all_reduce_body(b: Body, x: Value) -> list[Value]:
    return [x]


class _Hints(Hints):
    acts_like = "Identity"


ALL_REDUCE = Op(
    name="AllReduce",
    number=12,
    inputs={"X": Input(FLOAT32)},
    outputs={"Y": Output(like("X"), [Axes("X")], may_share="X")},
    attributes={name: SHARDING[name] for name in ("nranks", "ring_id")},
    builder=None,
    reference=all_reduce_reference,
    body=all_reduce_body,
    hints=_Hints(),
)
