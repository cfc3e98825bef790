"""What the optimisers' ops share: updates of named rows, and what `arctune validate` needs."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from arctune.graph.function_body import Body, Value, last_positions, product
from arctune.ops.arrays import Floats, check_range, float64
from arctune.ops.hints import Demand, Hints, Use


def summed_rows(
    op: str, table: Floats, rows: ArrayLike, grad: ArrayLike
) -> tuple[np.ndarray, Floats]:
    """The distinct rows, and the sum of each one's gradients."""
    rows = np.asarray(rows)
    check_range(op, "Rows", rows, len(table))
    named, slots = np.unique(rows, return_inverse=True)
    sums = np.zeros((len(named), *table.shape[1:]))
    np.add.at(sums, slots, float64(grad))
    return named, sums


def update_rows(
    b: Body,
    state: list[Value],
    rows: Value,
    grad: Value,
    update: Callable[[list[Value], Value], list[Value]],
) -> list[Value]:
    """The tables of `state`, after `update(their named rows, those rows' summed gradients)`."""
    rows, height = rows.to(TensorProto.INT64), state[0].shape(end=1)
    width = product(b, state[0].shape(start=1))
    grad = grad.reshape(rows.shape(), width)
    # Repeats are summed at the row's last position, and each then reads that sum.
    slots = b.Gather(last_positions(b, rows, height), rows)
    spread = b.Expand(b.Unsqueeze(slots, [1]), grad.shape())
    sums = b.ScatterElements(
        b.ConstantOfShape(grad.shape()).to(grad), spread, grad, reduction="add"
    )

    tables = [table.reshape(height, width) for table in state]
    updated = update([b.Gather(table, rows) for table in tables], b.Gather(sums, slots))
    places = b.Expand(b.Unsqueeze(rows, [1]), grad.shape())
    return [
        b.ScatterElements(table, places, values).reshape(state[0].shape())
        for table, values in zip(tables, updated, strict=True)
    ]


@dataclass(frozen=True)
class UpdateHints(Hints):
    """For an op with the inputs Param and MasterParam, and perhaps Rows."""

    fixed_demands: Mapping[str, Demand]

    def demands(self, use: Use) -> dict[str, Demand]:
        return {**self.fixed_demands, "Rows": Demand("index", use.shape[0])}

    def coupled(self, use: Use, free: Container[str]) -> dict[str, np.ndarray]:
        """Param is MasterParam, rounded."""
        if "MasterParam" in use.tensors and "Param" in free:
            return {"Param": use.tensors["MasterParam"]}
        return {"MasterParam": use.tensors["Param"]} if "MasterParam" in free else {}

    def terms(self, use: Use) -> int:
        return 16 if "Rows" in use.tensors else 1
