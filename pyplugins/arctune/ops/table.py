"""The op table: every `Op` that a module of `families` describes."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

import onnx

from arctune.errors import InputError
from arctune.graph.nodes import attributes
from arctune.ops import families
from arctune.ops.description import Op
from arctune.ops.node import node_of


def _described() -> list[Op]:
    names = (f"{families.__name__}.{m.name}" for m in pkgutil.iter_modules(families.__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return sorted({value for value in values if isinstance(value, Op)}, key=lambda op: op.number)


OPS = {op.name: op for op in _described()}


def op_named(op_type: str) -> Op:
    if op_type not in OPS:
        raise InputError(f"arctune has no op {op_type!r}; its ops are {', '.join(OPS)}")
    return OPS[op_type]


def op_of(node: onnx.NodeProto) -> tuple[Op, dict[str, Any]]:
    """A node's op, expanded, and those of the op's attributes that the node gives."""
    op = op_named(node.op_type)
    given = {name: value for name, value in attributes(node).items() if name in op.attributes}
    return op.expanded(given), given


def gradient_op(op: Op) -> Op | None:
    """`<Op>Grad`, which gives the gradient of the first input from that of the first output, Y.

    Each of its inputs is dY, or has the name of one of the op's tensors.
    """
    return OPS.get(f"{op.name}Grad")


def make_node(
    op_type: str,
    inputs: Sequence[str | None],
    outputs: Sequence[str | None],
    name: str | None = None,
    **attrs: Any,
) -> onnx.NodeProto:
    """Returns an arctune node. None or an empty name skips an optional tensor."""
    return node_of(op_named(op_type), inputs, outputs, name, **attrs)
