"""Arctune nodes as their ops' hints read them."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from arctune.graph.nodes import qualified
from arctune.ops import DOMAIN
from arctune.ops.hints import Hints, Use
from arctune.ops.table import OPS, op_of


def kind_of(node: onnx.NodeProto) -> str:
    """The node's qualified op, or the standard op that it acts like."""
    ours = node.domain == DOMAIN and OPS.get(node.op_type)
    return (ours and ours.hints.acts_like) or qualified(node.op_type, node.domain)


def uses_of(
    node: onnx.NodeProto, values: Mapping[str, Any]
) -> Iterator[tuple[Hints, Use, dict[str, str]]]:
    """For each group: the hints, what they read, and the graph's name for each tensor."""
    if node.domain != DOMAIN or node.op_type not in OPS:
        return
    op, given = op_of(node)
    actual: dict[str | None, str] = dict(zip(op.inputs, node.input, strict=False))
    actual.update(zip(op.outputs, node.output, strict=False))
    for group in op.groups:
        formals = {**group.inputs, **group.outputs}.items()
        names = {formal: actual[name] for formal, name in formals if actual.get(name)}
        tensors = {formal: values[name] for formal, name in names.items() if name in values}
        yield op.hints, Use(tensors, op.defaults | given), names
