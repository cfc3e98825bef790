"""Replacing nodes by the graphs that they stand for, which leaves the rules fewer ops to know."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import helper

from arctune.graph.builder import Builder
from arctune.graph.nodes import attribute, constant_tensor, qualified, subgraphs

# Ops that are replaced by their definition in the ONNX standard.
EXPANDED = (
    *("Gelu", "Mish", "Swish", "Selu", "Celu", "Softsign", "ThresholdedRelu"),
    *("GroupNormalization", "RMSNormalization", "Attention", "RotaryEmbedding"),
)


def expand_functions(b: Builder, version: int) -> None:
    for node in list(b.nodes):
        known = all(b.info(name).element_type for name in node.input if name)
        if known and qualified(node.op_type, node.domain) in EXPANDED:
            schema = onnx.defs.get_schema(node.op_type, version)
            body = _definition(b, node, schema, version)
            if body.node:
                with b.replacing(node):
                    _inline_call(b, node, schema, body)


def _definition(b: Builder, node: onnx.NodeProto, schema: Any, version: int) -> onnx.FunctionProto:
    if not schema.has_context_dependent_function:
        newest = max(v for v in schema.function_opset_versions if v <= version)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(newest))
    types = [
        helper.make_tensor_type_proto(*b.info(name)).SerializeToString() if name else b""
        for name in node.input
    ]
    newest = max(v for v in schema.context_dependent_function_opset_versions if v <= version)
    body = schema.get_context_dependent_function_with_opset_version(
        newest, node.SerializeToString(), types
    )
    return onnx.FunctionProto.FromString(body)


def _inline_call(
    b: Builder, call: onnx.NodeProto, schema: onnx.defs.OpSchema, body: onnx.FunctionProto
) -> None:
    names = dict.fromkeys(body.input, "") | dict(zip(body.input, call.input, strict=False))
    names.update(pair for pair in zip(body.output, call.output, strict=False) if pair[1])
    given = {name: attr.default_value for name, attr in schema.attributes.items()}
    given.update((attr.name, attr) for attr in call.attribute)
    _copy(b, body.node, names, call.output[0], given)


def take_known_branches(b: Builder) -> bool:
    """Replaces each If whose condition follows from the shapes, and says whether there was one.

    PyTorch exports `squeeze(axis)` as such an If whenever any size is dynamic.
    """
    found = False
    for node in list(b.nodes):
        if qualified(node.op_type, node.domain) != "If" or (test := b.value(node.input[0])) is None:
            continue
        branch = attribute(node, "then_branch" if test.item() else "else_branch")
        if any(True for inner in branch.node for _ in subgraphs(inner)):
            continue
        with b.replacing(node):
            names = {t.name: b.initializer(b.name(t.name), t) for t in branch.initializer}
            _copy(b, branch.node, names, node.output[0], {})
            for value, name in zip(branch.output, node.output, strict=True):
                b.op("Identity", names.get(value.name, value.name), out=name)
        found = True
    return found


def _copy(
    b: Builder,
    nodes: Iterable[onnx.NodeProto],
    names: dict[str, str],
    prefix: str,
    given: Mapping[str, onnx.AttributeProto],
) -> None:
    """Adds nodes with their values renamed. `names` gains the values that it did not yet map."""
    for inner in nodes:
        for name in inner.output:
            if name and name not in names:
                names[name] = b.name(f"{prefix}/{name}")
        inputs, outputs = ([names.get(n, n) for n in side] for side in (inner.input, inner.output))
        node = helper.make_node(inner.op_type, inputs, outputs, domain=inner.domain or None)
        for attr in inner.attribute:
            source = given[attr.ref_attr_name] if attr.ref_attr_name else attr
            if source.type:
                node.attribute.append(source)
                node.attribute[-1].name = attr.name
        if (tensor := constant_tensor(node)) is not None:
            b.initializer(node.output[0], tensor)
        else:
            b.add(node)
