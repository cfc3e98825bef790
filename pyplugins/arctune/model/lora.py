"""Low-rank adaptation: a frozen weight W acts as W + (16 / rank) * left @ right.

W is taken as stored, with a filter flattened to [filters, channels * taps]. In training the
factors form a narrow path beside each product, so nothing of W's size gets a gradient.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from arctune.graph.builder import Builder
from arctune.graph.edits import with_weights
from arctune.graph.nodes import attribute, attributes, op_of, reads

USUAL_RANK = 16
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


class Use(NamedTuple):
    """A product that reads a weight as its operand number `position`, perhaps transposed."""

    node: onnx.NodeProto
    position: int
    transposed: bool

    @property
    def sums_rows(self) -> bool:
        """Whether the stored weight's first axis meets the input."""
        return self.node.op_type != "Conv" and (self.position == 1) != self.transposed


@dataclass(frozen=True)
class Lora:
    """Adapts those of `weights` that are `adaptable`. The others stay as they are."""

    weights: list[str]
    rank: int = USUAL_RANK
    seed: int = 0

    def apply(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
        found = adaptable(model, self.weights, self.rank)
        b, random = Builder(model), np.random.default_rng(self.seed)
        nodes = {node.output[0]: node for node in b.nodes}
        for name, uses in found.items():
            rows, columns = _sides(b.initializers[name])
            left, right = np.zeros((rows, self.rank), "f"), np.zeros((self.rank, columns), "f")
            # The factor at the output starts at zero, so the function starts unchanged.
            first, fan_in = (left, rows) if uses[0].sums_rows else (right, columns)
            first[:] = random.uniform(-1, 1, first.shape) / math.sqrt(fan_in)
            for factor, value in zip(_factors(name), (left, right), strict=True):
                b.initializer(factor, value)
            for use in uses:
                with b.replacing(nodes[use.node.output[0]]):
                    self._add_adapted(b, name, use)
        adapted = b.to_model([value.name for value in model.graph.output], model.graph.name)
        return adapted, [factor for name in found for factor in _factors(name)]

    def merge(self, model: onnx.ModelProto, trained: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        merged = {}
        for tensor in model.graph.initializer:
            left, right = _factors(tensor.name)
            if tensor.name in self.weights and left in trained:
                change = self._scale * trained[left] @ trained[right]
                merged[tensor.name] = numpy_helper.to_array(tensor) + change.reshape(tensor.dims)
        return with_weights(model, merged)

    @property
    def _scale(self) -> float:
        """One learning rate then suits every rank."""
        return USUAL_RANK / self.rank

    def _add_adapted(self, b: Builder, name: str, use: Use) -> None:
        node, (left, right) = use.node, _factors(name)
        frozen = onnx.NodeProto()
        frozen.CopyFrom(node)
        frozen.output[0] = b.name(f"{node.output[0]}.frozen")
        b.add(frozen)
        if self._scale != 1:
            left = b.op("Mul", left, self._scale)
        left, right = (b.cast(one, b.dtype(node.input[use.position])) for one in (left, right))
        path = _convolved if node.op_type == "Conv" else _multiplied
        b.op("Add", frozen.output[0], path(b, use, left, right), out=node.output[0])


def adaptable(model: onnx.ModelProto, weights: Collection[str], rank: int) -> dict[str, list[Use]]:
    """Those of `weights` that only products read, and whose factors are cheaper than they are."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    forms = {name: (name, False) for name in stored}  # value -> its weight, and whether transposed
    uses: dict[str, list[Use]] = {}
    refused = set[str]()
    for node in model.graph.node:
        op = op_of(node)
        for position, value in enumerate(reads(node)):
            if value not in forms or op in ("Shape", "Size"):
                continue
            name, transposed = forms[value]
            is_matrix = len(stored[name].dims) == 2
            if op == "Identity" or (op == "Cast" and attribute(node, "to") in _FLOATS):
                forms[node.output[0]] = name, transposed
            elif op == "Transpose" and is_matrix:
                forms[node.output[0]] = name, transposed != (attribute(node, "perm") != [0, 1])
            elif (op == "Conv" and position == 1) or (
                op in ("Gemm", "MatMul")
                and is_matrix
                and position < 2
                and node.input[1 - position] not in forms
            ):
                flipped = bool(attribute(node, ("transA", "transB")[position]))
                uses.setdefault(name, []).append(Use(node, position, transposed != flipped))
            else:
                refused.add(name)
    return {
        name: found
        for name, found in uses.items()
        if name in weights
        and name not in refused
        and stored[name].data_type in _FLOATS
        and all(relative_cost(stored[name], use, rank) < 1 for use in found)
    }


def factor_size(weight: onnx.TensorProto, rank: int) -> int:
    return rank * sum(_sides(weight))


def relative_cost(weight: onnx.TensorProto, use: Use, rank: int) -> float:
    """The narrow path's multiply-adds, over those of the product beside it."""
    rows, columns = _sides(weight)
    return rank * (rows + attribute(use.node, "group", 1) * columns) / max(rows * columns, 1)


def _sides(weight: onnx.TensorProto) -> tuple[int, int]:
    return weight.dims[0], math.prod(weight.dims[1:])


def _factors(name: str) -> tuple[str, str]:
    return f"{name}.lora.left", f"{name}.lora.right"


def _multiplied(b: Builder, use: Use, left: str, right: str) -> str:
    node, x = use.node, use.node.input[1 - use.position]
    if use.transposed:
        left, right = b.op("Transpose", right), b.op("Transpose", left)
    if attribute(node, ("transB", "transA")[use.position]):
        x = b.op("Transpose", x)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        left = b.op("Mul", left, alpha)
    if use.position == 0:
        return b.op("MatMul", left, b.op("MatMul", right, x))
    return b.op("MatMul", b.op("MatMul", x, left), right)


def _convolved(b: Builder, use: Use, left: str, right: str) -> str:
    """`rank` filters for each group, with the layer's own window, and then 1x1 filters."""
    node, groups = use.node, attribute(use.node, "group", 1)
    (filters, channels, *window), rank = b.shape(node.input[1]), b.shape(right)[0]
    down = b.reshape(right, [rank, channels, *window])
    if groups > 1:
        down = b.op("Concat", *[down] * groups, axis=0)
    narrow = b.op("Conv", node.input[0], down, **attributes(node))
    return b.op("Conv", narrow, b.reshape(left, [filters, rank, *[1] * len(window)]), group=groups)
