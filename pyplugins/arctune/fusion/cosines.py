"""Telling from a graph that a tensor's entries lie in [-1, 1]."""

import numpy as np
from onnx import NodeProto

from arctune.fusion.scope import FLOATS, RESHAPES, Scope
from arctune.graph.nodes import attribute, op_of

_KEEP_RANGE = (*RESHAPES, "Cast", "Transpose", "ReduceMax", "ReduceMean", "Gather", "Slice")
_UNIT = 1.001  # Stored unit vectors may have been rounded to float16.


def origin(scope: Scope, name: str) -> str:
    """The tensor of which this one holds some entries, or their means."""
    while (node := scope.producer(name, *_KEEP_RANGE)) is not None:
        name = node.input[0]
    return name


def are_cosines(scope: Scope, name: str) -> bool:
    node = scope.producer(origin(scope, name))
    if node is None or op_of(node) in ("Cos", "Sin", "Tanh"):
        return node is not None
    if op_of(node) == "Clip":
        bounds = [scope.scalar(bound) for bound in node.input[1:] if bound]
        return len(bounds) == 2 and all(b is not None and abs(b) <= 1 for b in bounds)
    if op_of(node) == "MatMul":
        return _is_unit(scope, node.input[0], -1) and _is_unit(scope, node.input[1], -2)
    if op_of(node) == "Gemm" and attribute(node, "alpha", 1.0) == 1 and not any(node.input[2:]):
        left, right = -1 - attribute(node, "transA", 0), attribute(node, "transB", 0) - 2
        return _is_unit(scope, node.input[0], left) and _is_unit(scope, node.input[1], right)
    return False


def _is_unit(scope: Scope, name: str, axis: int) -> bool:
    """Whether the vectors along `axis`, counted from the end, are at most 1 long."""
    node, rank = scope.producer(name), len(scope.shape(name) or ())
    if rank < -axis:
        return False
    if (array := scope.constant(name)) is not None:
        return bool((_lengths(array, axis) <= _UNIT).all())
    if node is None:
        return False
    op, first = op_of(node), node.input[0]
    if op in ("Identity", "Cast"):
        return scope.type(first) in FLOATS and _is_unit(scope, first, axis)
    if op == "Transpose":
        order = attribute(node, "perm") or range(rank)[::-1]
        return _is_unit(scope, first, order[axis] - rank)
    if op == "LpNormalization":
        return attribute(node, "axis", -1) % rank == rank + axis
    if op == "Div":
        return _bounds_length(scope, node.input[1], first, axis)
    if op == "Mul":
        for vectors, factor in (node.input, node.input[::-1]):
            inverse = scope.producer(factor, "Reciprocal")
            if inverse is not None and _bounds_length(scope, inverse.input[0], vectors, axis):
                return True
    return False


def _lengths(array: np.ndarray, axis: int) -> np.ndarray:
    vectors = np.moveaxis(array, axis, -1)
    squares = np.einsum("...i,...i", vectors, vectors, dtype=np.float64, casting="unsafe")
    return np.expand_dims(np.sqrt(squares), axis)


def _without_floor(scope: Scope, name: str) -> str:
    """A tensor that is nowhere larger than this one."""
    while (node := scope.producer(name, "Expand", "Identity", "Clip", "Max", "Add")) is not None:
        operands = list(node.input)
        if node.op_type in ("Max", "Add"):
            operands = [each for each in operands if not (scope.scalar(each) or -1) > 0]
        if any(operands[2:]) or (node.op_type in ("Max", "Add") and len(operands) != 1):
            break
        name = operands[0]
    return name


def _bounds_length(scope: Scope, divisor: str, vectors: str, axis: int) -> bool:
    divisor = _without_floor(scope, divisor)
    stored, array = scope.constant(divisor), scope.constant(vectors)
    if stored is not None and array is not None:  # The exporter has computed the lengths.
        return bool((_lengths(array, axis) <= stored * _UNIT).all())
    node = scope.producer(divisor, "Sqrt", "Pow", "ReduceL2")
    if node is None:
        return False
    if node.op_type == "ReduceL2":
        return _reduces(scope, node, axis) and node.input[0] == vectors
    if node.op_type == "Pow" and scope.scalar(node.input[1]) != 0.5:
        return False
    total = scope.producer(_without_floor(scope, node.input[0]), "ReduceSum", "ReduceSumSquare")
    if total is None or not _reduces(scope, total, axis):
        return False
    summed = total.input[0]
    return vectors == (summed if total.op_type == "ReduceSumSquare" else _root(scope, summed))


def _reduces(scope: Scope, node: NodeProto, axis: int) -> bool:
    rank = len(scope.shape(node.input[0]) or ())
    return bool(attribute(node, "keepdims", 1)) and scope.reduced_axis(node) == rank + axis


def _root(scope: Scope, square: str) -> str | None:
    node = scope.producer(square, "Mul", "Pow")
    if node is None:
        return None
    base, other = node.input
    is_square = base == other if node.op_type == "Mul" else scope.scalar(other) == 2
    if is_square and (magnitude := scope.producer(base, "Abs")) is not None:
        return magnitude.input[0]
    return base if is_square else None
