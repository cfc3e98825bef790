"""What an op is: its tensors, their types and shapes, and its attributes, all as data.

Every adapter reads this, and cmake/write_op_table.py writes the native library's table from it.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from arctune.errors import InputError
from arctune.graph.function_body import Value
from arctune.ops.hints import Hints

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Like(NamedTuple):
    """The type of an earlier input or, if `widened`, its accumulator type."""

    input: str
    widened: bool = False


Types = tuple[int | Like, ...]
"""What a tensor may hold: ONNX's types, and at most one `Like`. Join them with `+`."""

FLOAT32: Types = (TensorProto.FLOAT,)
INT8: Types = (TensorProto.INT8,)
INT64: Types = (TensorProto.INT64,)
FLOATS: Types = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
INDICES: Types = (TensorProto.INT32, TensorProto.INT64)


def like(input: str) -> Types:
    return (Like(input),)


def accumulator(input: str) -> Types:
    """float64 if that input is, else float32."""
    return (Like(input, widened=True),)


def resolved(kind: int | Like, types: Mapping[str, Any], of: Callable[[int], Any] = int) -> Any:
    """A type, given those of the inputs. `of` turns ONNX's numbers into the caller's types."""
    if not isinstance(kind, Like):
        return of(kind)
    followed = types[kind.input]
    narrow = kind.widened and followed != of(TensorProto.DOUBLE)
    return of(TensorProto.FLOAT) if narrow else followed


class Axes(NamedTuple):
    """The dimensions `shape[start:stop]` of an input."""

    input: str
    start: int = 0
    stop: int | None = None


class Rows(NamedTuple):
    """The product of an input's dimensions but the last, or its only one."""

    input: str


Part = Axes | Rows | str | int
"""A part of an output's shape. A string is an integer attribute's name."""


@dataclass(frozen=True)
class Tensor:
    """`only_if` names a flag without which a variadic op's groups lack the tensor."""

    types: Types
    _: KW_ONLY
    optional: bool = False
    only_if: str | None = None

    @property
    def like(self) -> Like | None:
        return next((kind for kind in self.types if isinstance(kind, Like)), None)


@dataclass(frozen=True)
class Input(Tensor):
    """`grouped` inputs come last. They, and all outputs, repeat for each of the op's `groups`."""

    _: KW_ONLY
    grouped: bool = False


@dataclass(frozen=True)
class Output(Tensor):
    """It has one type. `may_share` names the input whose buffer it may be."""

    shape: Sequence[Part]
    _: KW_ONLY
    may_share: str | None = None


@dataclass(frozen=True)
class Attribute:
    """Its type is that of `default`. `choices` maps each allowed value to its meaning, or to ""."""

    default: int | float
    least: int | None = None
    most: int | None = None
    choices: Mapping[int, str] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return isinstance(self.default, float)

    @property
    def expected(self) -> str:
        """The limits, in words."""
        if self.choices:
            *rest, last = (f"{k} ({text})" if text else str(k) for k, text in self.choices.items())
            return f"{', '.join(rest)} or {last}"
        limits = {"at least": self.least, "at most": self.most}
        words = " and ".join(f"{word} {n}" for word, n in limits.items() if n is not None)
        return words and f"a value of {words}"

    def allows(self, value: float) -> bool:
        below = self.least is not None and value < self.least
        above = self.most is not None and value > self.most
        return not (below or above) and (not self.choices or value in self.choices)


FLAG = Attribute(0, choices={0: "", 1: ""})
GROUPS = {"groups": Attribute(1, least=1, most=4096)}
"""The attribute that makes an op variadic."""
SHARDING = {
    "rank": Attribute(0),
    "nranks": Attribute(1),
    "ring_id": Attribute(0, least=0),
    "class_offset": Attribute(0, least=0),
}
"""The attributes that only kernels read. A reference or a portable body knows one rank."""


class Group(NamedTuple):
    """What one group calls each described tensor; None for one that it lacks."""

    inputs: Mapping[str, str | None]
    outputs: Mapping[str, str | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """One entry of the op table.

    Attributes:
        number: Its position in the table, which is part of the C interface.
        builder: Takes tensors' names and returns a node. Without one, PyTorch lacks the op too.
        reference: Takes the inputs as arrays, and attributes by name. Computes in float64.
        body: Takes a `Body` and the inputs as its values, and returns the outputs' values. Of a
            variadic op, this and `reference` compute one group.
        hints: What `arctune validate` must know.
        updates_state: It is meant to run with each output on the buffer that it may share.
        elementwise: Its results do not depend on the order of the axes.
        cuda_kernel: Without one, a GPU runs `body`.
    """

    name: str
    number: int
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Output]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    builder: Callable[..., NodeProto] | None
    reference: Callable[..., Any]
    body: Callable[..., list[Value]]
    hints: Hints = field(default_factory=Hints)
    updates_state: bool = False
    elementwise: bool = False
    cuda_kernel: bool = True
    expansion: tuple[Group, ...] = ()  # set by `expanded`

    @property
    def variadic(self) -> bool:
        return "groups" in self.attributes

    @functools.cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {**self.inputs, **self.outputs}

    @functools.cached_property
    def optional(self) -> frozenset[str]:
        return frozenset(name for name, tensor in self.tensors.items() if tensor.optional)

    @functools.cached_property
    def defaults(self) -> dict[str, int | float]:
        return {name: attribute.default for name, attribute in self.attributes.items()}

    @functools.cached_property
    def own_defaults(self) -> dict[str, int | float]:
        """Of the attributes that the reference takes."""
        return {k: v for k, v in self.defaults.items() if k not in SHARDING | GROUPS}

    @functools.cached_property
    def needs(self) -> dict[str, str]:
        """Each optional output that replaces an optional input, and that input."""
        return {
            name: output.may_share
            for name, output in self.outputs.items()
            if output.optional and output.may_share and output.may_share in self.optional
        }

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        """Those of an expanded op. Any other is its own one group."""
        whole = Group({name: name for name in self.inputs}, {name: name for name in self.outputs})
        return self.expansion or (whole,)

    def expanded(self, attributes: Mapping[str, Any]) -> Op:
        """A variadic op with its tensors spelled out, as Param_0, Grad_0, Param_1...

        Any other op is returned as it is.
        """
        if not self.variadic or self.expansion:
            return self
        flags = {tensor.only_if for tensor in self.tensors.values() if tensor.only_if}
        values = self.typed({k: attributes.get(k, self.defaults[k]) for k in ("groups", *flags)})
        self.check_values(values)
        return _expand(self, values["groups"], frozenset(filter(values.get, flags)))

    def with_groups(self, attributes: Mapping[str, Any], input_count: int) -> dict[str, Any]:
        """The attributes, and for a variadic op as many `groups` as these inputs make."""
        if not self.variadic or "groups" in attributes:
            return dict(attributes)
        one = self.expanded(attributes).inputs.values()
        size = sum(input.grouped for input in one)
        return {**attributes, "groups": max(1 + math.ceil((input_count - len(one)) / size), 1)}

    def by_group(self, compute: Callable[..., Any], inputs: Sequence) -> list:
        """All outputs, from a function of one group's inputs. Absent tensors are None."""
        given: dict[str | None, Any] = dict(zip(self.inputs, inputs, strict=False))
        results = []
        for group in self.groups:
            outputs = compute(*map(given.get, group.inputs.values()))
            outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
            results += [y for name, y in zip(group.outputs.values(), outputs, strict=True) if name]
        return results

    def shape_of(
        self,
        output: str,
        shapes: Mapping[str, Sequence | None],
        attributes: Mapping[str, Any],
        constant: Callable[[int], Any] = int,
        product: Callable[[Sequence], Any] = math.prod,
    ) -> list | None:
        """An output's dimensions, of the kind that `shapes` holds; None if a rank is unknown."""
        result = []
        for part in self.outputs[output].shape:
            if isinstance(part, str):
                value = self.typed({part: attributes.get(part, self.defaults[part])})
                self.check_values(value)
                result.append(constant(int(value[part])))
            elif isinstance(part, int):
                result.append(constant(part))
            elif (dims := shapes.get(part.input)) is None:
                return None
            elif isinstance(part, Rows):
                self._expect_rank(part.input, len(dims), 1)
                result.append(product(dims[:-1] or dims))
            else:
                self._expect_rank(part.input, len(dims), max(abs(part.start), abs(part.stop or 0)))
                result += dims[part.start : part.stop]
        return result

    def typed(self, attributes: Mapping[str, Any]) -> dict[str, int | float]:
        """Checks the names and types, and gives each value the type that the op declares."""
        typed: dict[str, int | float] = {}
        for name, value in attributes.items():
            if name not in self.attributes:
                known = ", ".join(self.attributes) or "none"
                raise InputError(
                    f"{self.name}: unknown attribute {name!r}; its attributes: {known}"
                )
            if self.attributes[name].is_real:
                if not isinstance(value, numbers.Real):
                    raise self.error(name, f"expected a number, got {value!r}")
                typed[name] = float(value)
            elif isinstance(value, numbers.Integral | np.bool_) and -(2**63) <= int(value) < 2**63:
                typed[name] = int(value)
            else:
                raise self.error(name, f"expected a 64-bit integer, got {value!r}")
        return typed

    def check_values(self, attributes: Mapping[str, int | float]) -> None:
        """Rejects the values that the kernels reject whatever the tensors are."""
        for name, value in attributes.items():
            if isinstance(value, float) and not abs(value) <= _LARGEST_FLOAT:
                raise self.error(name, f"expected a finite number, got {value}")
            if not self.attributes[name].allows(value):
                raise self.error(name, f"expected {self.attributes[name].expected}, got {value}")

    def check_names(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """Checks that a node names every required tensor, and no more than the op has."""
        named = set()
        for side, formals, actuals in (
            ("inputs", self.inputs, inputs),
            ("outputs", self.outputs, outputs),
        ):
            if len(actuals) > len(formals):
                listing = f"groups is {len(self.groups)}" if self.variadic else ", ".join(formals)
                expected = f"at most {len(formals)} {side} ({listing})"
                raise InputError(f"{self.name}: expected {expected}, got {len(actuals)}")
            named |= {formal for formal, actual in zip(formals, actuals, strict=False) if actual}
            for formal in formals:
                if formal not in named and formal not in self.optional:
                    raise self.error(formal, "expected a tensor, got none")
        for output, input in self.needs.items():
            if output in named and input not in named:
                raise self.error(output, f"expected the input {input}, got none")

    def error(self, argument: str, problem: str) -> InputError:
        return InputError(f"{self.name}: {argument}: {problem}")

    def _expect_rank(self, input: str, rank: int, least: int) -> None:
        if rank < least:
            raise self.error(input, f"expected rank {least} or more, got rank {rank}")


@functools.lru_cache(maxsize=64)
def _expand(op: Op, count: int, flags: frozenset[str]) -> Op:
    """plugins/core/variadic.cc does the same for the kernels."""
    shared = {name: input for name, input in op.inputs.items() if not input.grouped}
    inputs, outputs, groups = dict(shared), {}, []
    for number in range(count):
        names = {
            name: name if name in shared else f"{name}_{number}"
            for name, tensor in op.tensors.items()
            if tensor.only_if is None or tensor.only_if in flags
        }
        for name, input in op.inputs.items():
            if name in names:
                inputs[names[name]] = replace(input, types=_renamed(input.types, names))
        for name, output in op.outputs.items():
            if name in names:
                outputs[names[name]] = replace(
                    output,
                    types=_renamed(output.types, names),
                    shape=_renamed(output.shape, names),
                    may_share=output.may_share and names[output.may_share],
                )
        groups.append(Group(*({k: names.get(k) for k in side} for side in (op.inputs, op.outputs))))
    return replace(op, inputs=inputs, outputs=outputs, expansion=tuple(groups))


def _renamed(items: Sequence, names: Mapping[str, str]) -> tuple:
    return tuple(
        item._replace(input=names[item.input]) if isinstance(item, Like | Axes | Rows) else item
        for item in items
    )
