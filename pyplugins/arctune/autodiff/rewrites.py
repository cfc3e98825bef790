"""Rewrites that leave the rules fewer ops to know, and faster ones."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import helper

from arctune.autodiff.builder import Builder, UnknownShapeError
from arctune.autodiff.nodes import attribute, constant_tensor, qualified, reads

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
                    _inline(b, node, schema, body)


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


def _inline(
    b: Builder, call: onnx.NodeProto, schema: onnx.defs.OpSchema, body: onnx.FunctionProto
) -> None:
    names = dict(zip(body.input, call.input, strict=False)) | {"": ""}
    names.update(pair for pair in zip(body.output, call.output, strict=False) if pair[1])
    given = {name: attr.default_value for name, attr in schema.attributes.items()}
    given.update((attr.name, attr) for attr in call.attribute)
    for inner in body.node:
        for name in inner.output:
            if name not in names:
                names[name] = b.name(f"{call.output[0]}/{name}")
        inputs = [names.get(name, "") for name in inner.input]
        node = helper.make_node(inner.op_type, inputs, [names[name] for name in inner.output])
        for attr in inner.attribute:
            source = given[attr.ref_attr_name] if attr.ref_attr_name else attr
            if source.type:
                node.attribute.append(source)
                node.attribute[-1].name = attr.name
        if (tensor := constant_tensor(node)) is not None:
            b.initializer(node.output[0], tensor)
        else:
            b.add(node)


def resolve_casts(b: Builder) -> None:
    """Turns CastLike into Cast: its second input only lends a type, and is no dependency."""
    for node in list(b.nodes):
        if qualified(node.op_type, node.domain) != "CastLike":
            continue
        if element_type := b.info(node.input[1]).element_type:
            with b.replacing(node):
                b.op("Cast", node.input[0], out=node.output[0], to=element_type)


class _Chain:
    """Follows a value forward, for as long as one node alone reads it."""

    def __init__(self, b: Builder, outputs: Collection[str]) -> None:
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in b.nodes:
            for name in set(reads(node)) - set(outputs):
                self.readers[name].append(node)

    def follow(self, name: str, *op_types: str) -> list[onnx.NodeProto]:
        nodes = []
        for op_type in op_types:
            readers = self.readers[name]
            if len(readers) != 1 or qualified(readers[0].op_type, readers[0].domain) != op_type:
                break
            nodes.append(readers[0])
            name = readers[0].output[0]
        return nodes


def fuse_layer_normalization(b: Builder, outputs: Collection[str]) -> None:
    """Finds (x - mean) / sqrt(mean((x - mean)²) + epsilon) * scale + bias over the last axis.

    The fused op is faster, and does not overflow in float16.
    """
    chain = _Chain(b, outputs)
    for node in list(b.nodes):
        if qualified(node.op_type, node.domain) == "ReduceMean":
            try:
                _fuse_from_mean(b, chain, node)
            except UnknownShapeError:
                continue


def _fuse_from_mean(b: Builder, chain: _Chain, mean: onnx.NodeProto) -> None:
    x = mean.input[0]
    found = chain.follow(mean.output[0], "Sub")
    if not found or found[0].input[0] != x or b.dtype(x) == np.float64:
        return
    centred = found[0].output[0]
    for square in chain.readers[centred]:
        rest = chain.follow(square.output[0], "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add")
        if len(rest) < 5 or not _squares(b, square, centred) or rest[3].input[0] != centred:
            continue
        epsilon = b.value(_other(rest[1], rest[0]))
        affine = [_other(node, before) for before, node in pairwise(rest[3:])]
        fitting = [name in b.initializers and b.shape(name) == b.shape(x)[-1:] for name in affine]
        affine = affine if all(fitting) else affine[:1]
        last_axis = _averages_last_axis(b, mean) and _averages_last_axis(b, rest[0])
        if last_axis and fitting[0] and epsilon is not None and epsilon.shape in ((), (1,)):
            last = rest[3 + len(affine)]
            with b.replacing(last):
                small = float(epsilon.item())
                b.op("LayerNormalization", x, *affine, out=last.output[0], axis=-1, epsilon=small)
            return


def _other(node: onnx.NodeProto, producer: onnx.NodeProto) -> str:
    return node.input[node.input[0] == producer.output[0]]


def _squares(b: Builder, node: onnx.NodeProto, x: str) -> bool:
    op = qualified(node.op_type, node.domain)
    if op == "Pow" and node.input[0] == x:
        exponent = b.value(node.input[1])
        return exponent is not None and exponent.tolist() in (2, [2])
    return op == "Mul" and list(node.input) == [x, x]


def _averages_last_axis(b: Builder, node: onnx.NodeProto) -> bool:
    axes = b.value(node.input[1]) if len(node.input) > 1 and node.input[1] else None
    last = ([-1], [b.rank(node.input[0]) - 1])
    return axes is not None and axes.tolist() in last and attribute(node, "keepdims", 1) == 1
