"""Nodes of the arctune domain."""

from collections.abc import Sequence
from typing import Any

import onnx

from arctune.errors import InputError
from arctune.ops.signatures import (
    check_attribute_values,
    check_tensor_names,
    signature_of,
    typed_attributes,
)

DOMAIN = "ai.arctune"
VERSION = 1


def opset() -> onnx.OperatorSetIdProto:
    """The entry that a model with arctune nodes needs in its `opset_import`."""
    return onnx.helper.make_opsetid(DOMAIN, VERSION)


def make_node(
    op_type: str,
    inputs: Sequence[str | None],
    outputs: Sequence[str | None],
    name: str | None = None,
    **attrs: Any,
) -> onnx.NodeProto:
    """Returns an arctune node. None or an empty name skips an optional tensor."""
    input_names, output_names = _names(op_type, inputs), _names(op_type, outputs)
    check_tensor_names(op_type, input_names, output_names)
    attributes: dict[str, Any] = typed_attributes(op_type, attrs)
    check_attribute_values(op_type, attributes)
    attributes |= plugin_attributes(op_type, output_names)
    return onnx.helper.make_node(
        op_type, input_names, output_names, name, domain=DOMAIN, **attributes
    )


def plugin_attributes(op_type: str, outputs: Sequence[str]) -> dict[str, Any]:
    """The attributes that only TensorRT reads.

    Without `plugin_namespace` it takes our Softmax for its own. It does not tell a plugin which
    outputs its node has, so `plugin_outputs` gives their bit mask when an optional one is named.
    """
    signature = signature_of(op_type)
    named = {formal for formal, actual in zip(signature.outputs, outputs, strict=False) if actual}
    attributes: dict[str, Any] = {"plugin_namespace": DOMAIN}
    if named & signature.optional:
        attributes["plugin_outputs"] = 2 ** len(named) - 1
    return attributes


def _names(op_type: str, tensors: Sequence[str | None]) -> list[str]:
    if isinstance(tensors, str) or not all(isinstance(name, str | None) for name in tensors):
        raise InputError(f"{op_type}: expected a list of tensor names, got {tensors!r}")
    names = [name or "" for name in tensors]
    while names and not names[-1]:
        names.pop()
    return names
