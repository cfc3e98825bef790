"""The table of gradient rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx

from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, qualified


class NoRuleError(InputError):
    """An op has no gradient rule. A rule raises it for a form of its op that it cannot handle."""


@dataclass(frozen=True)
class Call:
    """One node, as its gradient rule sees it."""

    node: onnx.NodeProto
    grads: Sequence[str | None]  # The gradient of each output; None where it is zero.
    wanted: Sequence[int]  # The positions of the inputs that need a gradient.
    device: str

    @property
    def inputs(self) -> list[str]:
        return list(self.node.input)

    @property
    def x(self) -> str:
        """The first input."""
        return self.node.input[0]

    @property
    def y(self) -> str:
        """The first output."""
        return self.node.output[0]

    @property
    def dy(self) -> str:
        """The gradient of the first output, for ops whose other outputs have none."""
        if self.grads[0] is None or any(self.grads[1:]):
            raise NoRuleError("only its first output has a gradient rule")
        return self.grads[0]

    def input(self, position: int) -> str | None:
        """An optional input, or None if it is absent."""
        return (self.node.input[position] or None) if position < len(self.node.input) else None

    def attr(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)


Rule = Callable[[Builder, Call], Sequence[str | None]]


class Entry(NamedTuple):
    rule: Rule
    inputs: Sequence[int] | None


RULES: dict[str, Entry] = {}
AnyRule = TypeVar("AnyRule", bound=Rule)


def register_rule(
    op_type: str, *, domain: str = "", inputs: Sequence[int] | None = None
) -> Callable[[AnyRule], AnyRule]:
    """A decorator that sets the gradient rule of an op, replacing any that it had.

    The rule takes the builder and a `Call`, adds nodes, and returns one gradient per input, in
    that input's type and shape. None, or a shorter list, stands for zero. `inputs` lists the
    positions that can have a gradient; by default all can.
    """

    def register(rule: AnyRule) -> AnyRule:
        RULES[qualified(op_type, domain)] = Entry(rule, inputs)
        return rule

    return register
