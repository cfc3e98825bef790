"""Nodes of the arctune domain."""

from collections.abc import Sequence
from typing import Any

import onnx

DOMAIN = "ai.arctune"
VERSION = 1

_FLOAT_ATTRIBUTES = {"margin1", "margin2", "margin3", "scale", "epsilon"}


def opset() -> onnx.OperatorSetIdProto:
    """The entry that a model with arctune nodes needs in its `opset_import`."""
    return onnx.helper.make_opsetid(DOMAIN, VERSION)


def make_node(
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str | None = None,
    **attrs: Any,
) -> onnx.NodeProto:
    """Returns an arctune node. An empty name skips an optional tensor."""
    typed = {k: float(v) if k in _FLOAT_ATTRIBUTES else int(v) for k, v in attrs.items()}
    return onnx.helper.make_node(
        op_type, inputs, outputs, name, domain=DOMAIN, plugin_namespace=DOMAIN, **typed
    )
