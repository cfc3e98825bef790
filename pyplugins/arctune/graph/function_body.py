"""A small notation for writing the bodies of ONNX functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Reference:
    """Stands for an attribute of the node that calls the function."""

    name: str
    type: int = AttributeProto.INT


ACCUMULATOR = Reference("accumulator")
"""float64 if the function's first input is, else float32. The calling node must say which."""

_OUT_OF_RANGE = 2**62


def _operator(op_type: str, **attributes: Any) -> Callable[[Value, Any], Value]:
    def apply(left: Value, right: Any) -> Value:
        if isinstance(right, float):
            right = left.body.number(right, like=left)
        return left.body.op(op_type, left, right, **attributes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a body. A Python float on the right of an operator takes its type."""

    body: Body
    name: str

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __mod__ = _operator("Mod")
    __lt__ = _operator("Less")
    __gt__ = _operator("Greater")
    __xor__ = _operator("BitwiseXor")
    __and__ = _operator("BitwiseAnd")
    __rshift__ = _operator("BitShift", direction="RIGHT")
    __lshift__ = _operator("BitShift", direction="LEFT")
    equals = _operator("Equal")

    def __neg__(self) -> Value:
        return self.body.Neg(self)

    def to(self, kind: int | Reference | Value) -> Value:
        """Casts to an element type, or to that of another tensor."""
        if isinstance(kind, Value):
            return self.body.CastLike(self, kind)
        return self.body.Cast(self, to=kind)

    def reshape(self, *parts: Value | Sequence[int]) -> Value:
        """Reshapes to the concatenation of the parts."""
        shape = parts[0] if len(parts) == 1 else self.body.Concat(*parts, axis=0)
        return self.body.Reshape(self, shape, allowzero=1)

    def shape(self, **bounds: int) -> Value:
        return self.body.Shape(self, **bounds)


class Body:
    """Collects nodes: `body.Add(a, b)` appends one. Inputs that are no Value become constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._numbers = itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.op(op_type, *inputs, **attributes)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.ops(op_type, inputs, 1, **attributes)[0]

    def ops(self, op_type: str, inputs: Sequence[Any], count: int, **attrs: Any) -> list[Value]:
        """Appends a node with `count` outputs. An input of None is skipped."""
        names = ["" if value is None else self._tensor(value).name for value in inputs]
        outputs = [self._fresh(op_type.lower()) for _ in range(count)]
        node = helper.make_node(op_type, names, [output.name for output in outputs])
        for name, value in attrs.items():
            if isinstance(value, Reference):
                node.attribute.add(name=name, type=value.type, ref_attr_name=value.name)
            else:
                node.attribute.append(helper.make_attribute(name, value))
        self.nodes.append(node)
        return outputs

    def number(self, value: float, like: Value) -> Value:
        return self._tensor(np.float64(value)).to(like)

    def integer_attribute(self, name: str) -> Value:
        return self.Constant(value_int=Reference(name))

    def float_attribute(self, name: str, like: Value) -> Value:
        return self.Constant(value_float=Reference(name, AttributeProto.FLOAT)).to(like)

    def is_given(self, optional: Value) -> Value:
        """Whether the node names this input. OptionalHasElement lacks a kernel in some opsets."""
        return self.integer_attribute(f"has_{optional.name}").to(TensorProto.BOOL)

    def opaque_zero(self) -> Value:
        """A float32 scalar 0 that the runtime does not fold, as it comes out of a Loop."""
        zeros = self.repeat(lambda state: (self._tensor(np.False_), state), self._tensor([0]))
        return zeros.reshape([]).to(TensorProto.FLOAT)

    def branch(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        # ONNX Runtime 1.26 corrupts a branch's constants when it resolves an If as it loads.
        return self.If(
            self.And(condition, self.opaque_zero().equals(0.0)),
            then_branch=self._subgraph(lambda: [then()], []),
            else_branch=self._subgraph(lambda: [otherwise()], []),
        )

    def repeat(self, step: Callable[[Value], tuple[Value, Value]], state: Value) -> Value:
        """Runs `again, state = step(state)` until `again` is false; the state is int64 [n]."""
        inputs = [
            (self._fresh("iteration"), TensorProto.INT64, []),
            (self._fresh("again"), TensorProto.BOOL, []),
            (self._fresh("state"), TensorProto.INT64, [None]),
        ]
        declared = [helper.make_tensor_value_info(v.name, kind, dims) for v, kind, dims in inputs]
        graph = self._subgraph(lambda: step(inputs[2][0]), declared)
        return self.Loop(None, np.True_, state, body=graph)

    def _subgraph(
        self, write: Callable[[], Sequence[Value]], inputs: list[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        outputs = [onnx.ValueInfoProto(name=self.Identity(value).name) for value in write()]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self._fresh("graph").name, inputs, outputs)

    def _tensor(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, int | list) else None)
        return self.Constant(value=numpy_helper.from_array(array))

    def _fresh(self, stem: str) -> Value:
        return Value(self, f"{stem}_{next(self._numbers)}")


def type_of(optional: str) -> Reference:
    """The type of an input that may be skipped. The calling node must give it."""
    return Reference(f"{optional.lower()}_type")


def zero_where(b: Body, condition: Value, values: Value) -> Value:
    return b.Where(condition, b.number(0.0, like=values), values)


def checked(b: Body, indices: Value) -> Value:
    """Makes a gather or scatter fail on a negative index, which ONNX would count from the end."""
    return b.Where(indices < 0, _OUT_OF_RANGE, indices)


def product(b: Body, dimensions: Value) -> Value:
    """The product, shaped [1], also of no dimensions."""
    return b.ReduceProd(b.Concat([1], dimensions, axis=0))


def last_positions(b: Body, indices: Value, size: Value) -> Value:
    """For each of `size` values, its last position in `indices`, or -1."""
    positions = b.Range(0, b.Size(indices), 1)
    return b.ScatterElements(b.Expand(-1, size), checked(b, indices), positions, reduction="max")


# A skipped input may only be passed on to an optional or variadic input of a standard op, so each
# of these readers picks an op that hands such an input back unchanged.


def integer_or(b: Body, given: Value, default: Value) -> Value:
    """A one-element integer input, as a scalar: the bounds of Clip."""
    return b.Clip(default, given, given)


def float_or(b: Body, given: Value, default: Value) -> Value:
    """A one-element float input, as a scalar: 0 * 0 + C in Gemm, which keeps a NaN."""
    zero = b.ConstantOfShape([1, 1]).to(default)
    return b.Where(b.is_given(given), b.Gemm(zero, zero, given).reshape([]), default)


def tensor_or(b: Body, given: Value, default: Value) -> Value:
    """A float input shaped like `default`: a term of Sum, in a branch that runs only if given."""
    # ONNX Runtime folds constants even in a branch not taken, and would crash on the skipped term.
    return b.branch(
        b.is_given(given),
        lambda: b.Sum(b.opaque_zero().to(default), given),
        lambda: default,
    )
