"""How each arctune op looks to PyTorch: its name, its schema and the layout of its outputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from arctune.ops.signatures import SIGNATURES, Signature

Inputs = Sequence[torch.Tensor | None]
Layout = tuple[tuple[Any, ...], torch.dtype]  # a size may be symbolic, or None if unknown

_SHARDING = ("rank", "nranks", "ring_id", "class_offset")
_FOR_THE_GRADIENT = {"MarginCrossEntropy": {"detach_margin": 0}}


@dataclass(frozen=True)
class Operator:
    """Its arguments are the op's inputs, then `attributes`, then how many outputs to compute.

    It always returns a tuple of all outputs; those that were not computed are empty.
    """

    op_type: str
    signature: Signature
    attributes: dict[str, int | float]

    @classmethod
    def of(cls, op_type: str) -> "Operator":
        signature = SIGNATURES[op_type]
        own = {name: value for name, value in signature.attributes.items() if name not in _SHARDING}
        return cls(op_type, signature, own | _FOR_THE_GRADIENT.get(op_type, {}))

    @property
    def name(self) -> str:
        return snake_case(self.op_type)

    @property
    def state(self) -> list[str]:
        """The inputs that the outputs replace, if the op is an update."""
        names = [name.removesuffix("Out") for name in self.signature.outputs]
        return names if set(names) <= set(self.signature.inputs) else []

    def schema(self, in_place: bool = False) -> str:
        arguments = []
        for position, name in enumerate(self.signature.inputs):
            alias = f"(a{position}!)" if in_place and name in self.state else ""
            optional = "?" * (name in self.signature.optional)
            arguments.append(f"Tensor{alias}{optional} {snake_case(name)}")
        arguments += [f"{type(value).__name__} {name}" for name, value in self.attributes.items()]
        results = [] if in_place else ["Tensor"] * len(self.signature.outputs)
        return f"({', '.join(arguments)}, int outputs) -> ({', '.join(results)})"

    def split(self, arguments: Sequence) -> tuple[Any, dict[str, Any], int]:
        """The inputs, the attributes of the arctune node, and the number of outputs."""
        count = len(self.signature.inputs)
        named = zip(self.attributes, arguments[count:-1], strict=True)
        attributes = {name: value for name, value in named if name in self.signature.attributes}
        return arguments[:count], attributes, arguments[-1]

    def layouts(self, shape: Sequence[int], dtype: torch.dtype, count: int) -> list[Layout]:
        """The first `count` outputs, from the shape and type of input 0."""
        leading, wide = tuple(shape[:-1]), accumulator(dtype)
        layouts: list[Layout] = []
        for name in self.signature.outputs[:count]:
            if name in ("Loss", "LogSum"):
                layouts.append((leading, wide))
            elif name == "ShuffleIdx":
                rows = leading or shape
                layouts.append(((math.prod(rows) if None not in rows else None,), torch.int64))
            elif name in ("SeedOut", "SquaredNorm"):
                layouts.append(((1,), torch.int64 if name == "SeedOut" else wide))
            else:
                widened = name in ("MomentOut", "MasterParamOut")
                layouts.append((tuple(shape), wide if widened else dtype))
        return layouts

    def allocate(self, first: torch.Tensor, count: int) -> list[torch.Tensor]:
        layouts = self.layouts(first.shape, first.dtype, count)
        return [first.new_empty(shape, dtype=dtype) for shape, dtype in layouts]

    def returned(self, results: Sequence[torch.Tensor]) -> Any:
        """The results as the schema has them."""
        skipped = len(self.signature.outputs) - len(results)
        padded = (*results, *(results[0].new_empty(0) for _ in range(skipped)))
        return padded if len(padded) > 1 else padded[0]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower()


OPERATORS = {op_type: Operator.of(op_type) for op_type in SIGNATURES if op_type != "AllReduce"}
