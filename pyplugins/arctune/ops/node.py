"""Nodes of the arctune domain."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from arctune.errors import InputError
from arctune.ops.description import Op

DOMAIN = "ai.arctune"
VERSION = 1
_CUT = 2**31


def opset() -> onnx.OperatorSetIdProto:
    """The entry that a model with arctune nodes needs in its `opset_import`."""
    return onnx.helper.make_opsetid(DOMAIN, VERSION)


def node_of(
    op: Op,
    inputs: Sequence[str | None],
    outputs: Sequence[str | None],
    name: str | None = None,
    /,
    **attrs: Any,
) -> onnx.NodeProto:
    """Checks the tensors and attributes, and counts a variadic op's `groups`."""
    input_names, output_names = _names(op, inputs), _names(op, outputs)
    attrs = op.with_groups(attrs, len(input_names))
    op.expanded(attrs).check_names(input_names, output_names)
    attributes: dict[str, Any] = op.typed(attrs)
    op.check_values(attributes)
    attributes |= plugin_attributes(op, output_names, attributes)
    return onnx.helper.make_node(
        op.name, input_names, output_names, name, domain=DOMAIN, **attributes
    )


def plugin_attributes(op: Op, outputs: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """What TensorRT needs on a node, beside the `given` attributes.

    Without `plugin_namespace` it takes our Softmax for its own. It does not tell a plugin which
    outputs its node has, so `plugin_outputs` gives their bit mask when an optional one is named.
    Its parser cuts integers to 32 bits, so `plugin_integers` repeats the larger ones as text.
    """
    named = {formal for formal, actual in zip(op.outputs, outputs, strict=False) if actual}
    attributes: dict[str, Any] = {"plugin_namespace": DOMAIN}
    if named & op.optional:
        attributes["plugin_outputs"] = sum((f in named) << bit for bit, f in enumerate(op.outputs))
    wide = [f"{k}={v}" for k, v in given.items() if isinstance(v, int) and not -_CUT <= v < _CUT]
    if wide:
        attributes["plugin_integers"] = ",".join(wide)
    if op.name == "Softmax":  # TensorRT's own has another default before opset 13.
        attributes["axis"] = given.get("axis", op.defaults["axis"])
    return attributes


def _names(op: Op, tensors: Sequence[str | None]) -> list[str]:
    if isinstance(tensors, str) or not all(isinstance(name, str | None) for name in tensors):
        raise InputError(f"{op.name}: expected a list of tensor names, got {tensors!r}")
    names = [name or "" for name in tensors]
    while names and not names[-1]:
        names.pop()
    return names
