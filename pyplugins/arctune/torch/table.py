"""How each arctune op looks to PyTorch: its name, its schema and the layout of its outputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from onnx import TensorProto

from arctune.ops.description import Op, resolved
from arctune.ops.table import OPS, gradient_op

# A size may be symbolic, or None if unknown.
Layout: TypeAlias = tuple[Sequence[Any] | None, torch.dtype]

TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


class Call(NamedTuple):
    """A call as an arctune node has it: the op expanded, and its inputs in one list."""

    op: Op
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: int  # how many to compute

    def layouts(self, given: Sequence[Layout | None]) -> list[Layout]:
        """The outputs', from the inputs'."""
        known = {name: x for name, x in zip(self.op.inputs, given, strict=False) if x}
        shapes = {name: shape for name, (shape, _) in known.items()}
        types = {name: dtype for name, (_, dtype) in known.items()}
        return [
            (
                self.op.shape_of(name, shapes, self.attributes, product=_product),
                resolved(output.types[0], types, TYPES.__getitem__),
            )
            for name, output in list(self.op.outputs.items())[: self.outputs]
        ]

    def output_layouts(self) -> list[Any]:
        return self.layouts([None if x is None else (x.shape, x.dtype) for x in self.inputs])

    def allocate(self) -> list[torch.Tensor]:
        first = self.inputs[0]
        return [first.new_empty(shape, dtype=dtype) for shape, dtype in self.output_layouts()]

    def replaced(self) -> list[int]:
        """For each output of an update, the position of the input that it replaces."""
        positions: dict[str | None, int] = {name: i for i, name in enumerate(self.op.inputs)}
        return [positions[output.may_share] for output in self.op.outputs.values()][: self.outputs]

    def returned(self, results: Sequence[torch.Tensor]) -> Any:
        """The results as the schema has them."""
        if self.op.variadic:
            return list(results)
        skipped = len(self.op.outputs) - len(results)
        padded = (*results, *(results[0].new_empty(0) for _ in range(skipped)))
        return padded if len(padded) > 1 else padded[0]


@dataclass(frozen=True)
class Operator:
    """Its arguments are the op's inputs, then `attributes`, then how many outputs to compute.

    It always returns a tuple of all outputs; those that were not computed are empty. A variadic op
    takes a list for each tensor of its group, and returns all its outputs in one list.
    """

    op: Op
    attributes: dict[str, int | float]

    @classmethod
    def of(cls, op: Op) -> "Operator":
        """It also takes the attributes that only its gradient has."""
        return cls(op, op.own_defaults | (gradient_op(op) or op).own_defaults)

    @property
    def name(self) -> str:
        return snake_case(self.op.name)

    @property
    def state(self) -> list[str]:
        """The inputs that the outputs replace, if the op is an update."""
        outputs = self.op.outputs.values() if self.op.updates_state else ()
        return [output.may_share for output in outputs if output.may_share]

    def schema(self, in_place: bool = False) -> str:
        arguments = []
        for position, (name, input) in enumerate(self.op.inputs.items()):
            alias = f"(a{position}!)" if in_place and name in self.state else ""
            suffix = "?" * input.optional + "[]" * input.grouped
            arguments.append(f"Tensor{alias}{suffix} {snake_case(name)}")
        arguments += [f"{type(value).__name__} {name}" for name, value in self.attributes.items()]
        results = ["Tensor[]"] if self.op.variadic else ["Tensor"] * len(self.op.outputs)
        returned = "" if in_place else ", ".join(results)
        return f"({', '.join(arguments)}, int outputs) -> ({returned})"

    def call(self, arguments: Sequence) -> Call:
        op, inputs = self.op, list(arguments[: len(self.op.inputs)])
        named = zip(self.attributes, arguments[len(inputs) : -1], strict=True)
        attributes = {name: value for name, value in named if name in op.attributes}
        if not op.variadic:
            return Call(op, inputs, attributes, arguments[-1])
        shared = sum(not input.grouped for input in op.inputs.values())
        attributes["groups"] = max(map(len, inputs[shared:]))
        expanded = op.expanded(attributes)
        for name, given in list(zip(op.inputs, inputs, strict=True))[shared:]:
            expected = attributes["groups"] if expanded.groups[0].inputs[name] else 0
            if len(given) != expected:
                raise op.error(name, f"expected {expected} tensors, got {len(given)}")
        groups = zip(*filter(len, inputs[shared:]), strict=True)
        inputs[shared:] = [tensor for group in groups for tensor in group]
        return Call(expanded, inputs, attributes, len(expanded.outputs))


def _product(sizes: Sequence[Any]) -> Any:
    return None if any(size is None for size in sizes) else math.prod(sizes)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name).lower()


OPERATORS = {name: Operator.of(op) for name, op in OPS.items() if op.builder}
