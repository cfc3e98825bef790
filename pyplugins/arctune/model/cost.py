"""The multiply-adds that one row costs. They are counted, not timed, so that a budget repeats.

Only products count. A size that shape inference cannot find counts as 1.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx

from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, reads
from arctune.graph.shape_inference import sizes_of
from arctune.model.blocks import SHAPE_OPS, Choices, lora_rank
from arctune.model.lora import adaptable, relative_cost

# The position of each product's second factor.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = {
    **dict.fromkeys(("Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulInteger"), 1),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 1),
    "QLinearMatMul": 3,
}


class Cost(NamedTuple):
    frozen: int  # what comes before the weights that train, and so runs once
    forward: int  # the rest
    backward: int

    @property
    def step(self) -> int:
        return self.forward + self.backward


class Costs:
    """`row_shape` fills the inputs' open axes after the batch: (tokens,) or (3, height, width)."""

    def __init__(self, model: onnx.ModelProto, row_shape: Sequence[int]) -> None:
        self._model, self._choices, b = model, Choices(model), Builder()
        batch = 1
        for value in model.graph.input:
            stated = sizes_of(value.type) or [None]
            given = dict(enumerate(row_shape, 1))
            shape = [n if isinstance(n, int) else given.get(i, 1) for i, n in enumerate(stated)]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            b.input(value.name, dtype, shape)
            batch = max(batch, shape[0])
        b.include(model)
        self._nodes = [
            (node, reads(node), _multiply_adds(b, node) // batch)
            for node in b.nodes
            if node.op_type not in SHAPE_OPS
        ]

    def of(self, weights: Collection[str], rank: int | None = None) -> Cost:
        """When `weights` train: themselves or, with a `rank`, through LoRA's factors."""
        stored = {tensor.name: tensor for tensor in self._model.graph.initializer}
        beside = {
            use.node.output[0]: relative_cost(stored[name], use, rank or 0)
            for name, uses in (adaptable(self._model, weights, rank) if rank else {}).items()
            for use in uses
        }
        varying = set() if rank else set(weights)
        frozen = forward = backward = 0
        for node, sources, count in self._nodes:
            if varying.isdisjoint(sources) and node.output[0] not in beside:
                frozen += count
                continue
            narrow = round(count * beside.get(node.output[0], 0))
            forward += count + narrow
            # Each factor's gradient is a product of the same size. A bias's is only a sum.
            backward += count * sum(name in varying for name in node.input[:2]) + 2 * narrow
            varying.update(node.output)
        return Cost(frozen, forward, backward)

    def by_blocks(self, tune: str) -> list[Cost]:
        """The cost of `tune` in the last 1, 2, ... blocks, for as many as can train."""
        named, rank = set(self._choices.named(tune)), lora_rank(tune)
        costs, weights = [], set[str]()
        for block in reversed(self._choices.blocks):
            weights |= named.intersection(block.weights)
            if not weights.isdisjoint(self._choices.coverage.blocked):
                break
            costs.append(self.of(weights, rank))
        return costs


def _multiply_adds(b: Builder, node: onnx.NodeProto) -> int:
    def sizes(name: str) -> list[int]:
        shape = b.info(name).shape if name else None
        return [max(size, 0) if isinstance(size, int) else 1 for size in shape or (1,)]

    op = node.op_type
    operands, results = [sizes(name) for name in node.input], math.prod(sizes(node.output[0]))
    if op in _CONVOLUTIONS:
        filters, *rest = operands[_CONVOLUTIONS[op]]
        return max(results, filters) * math.prod(rest)
    if op == "ConvTranspose":
        return math.prod(operands[0]) * math.prod(operands[1][1:])
    if op in _MATRIX_PRODUCTS:
        left, right = operands[0], operands[_MATRIX_PRODUCTS[op]]
        of_left = left[-2:][0 if attribute(node, "transA") else -1]
        of_right = right[-2:][-1 if attribute(node, "transB") else 0]
        return max(results * max(of_left, of_right), math.prod(right))
    if op in ("LSTM", "GRU", "RNN"):
        return math.prod(operands[0][:2]) * sum(map(math.prod, operands[1:3]))
    if op == "Einsum":
        terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
        letters, broadcast = dict[str, int](), 1
        for term, shape in zip(terms, operands, strict=False):
            first, _, last = term.partition("...")
            pairs = [*zip(first, shape, strict=False), *zip(last[::-1], shape[::-1], strict=False)]
            letters.update((letter, max(size, letters.get(letter, 1))) for letter, size in pairs)
            broadcast = max(broadcast, math.prod(shape[len(first) : len(shape) - len(last)]))
        return broadcast * math.prod(letters.values())
    return 0
