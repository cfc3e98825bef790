"""Closes the cuts of a converted program with arctune nodes."""

import onnx
from onnx import helper

from arctune.graph.nodes import constant_tensor, needed, reads
from arctune.graph.passes import in_order
from arctune.importers.paddle.cutting import Pieces
from arctune.importers.paddle.nodes import CONVERTERS, Writer
from arctune.importers.paddle.pir import Value


def join(rest: onnx.ModelProto, pieces: Pieces) -> onnx.ModelProto:
    """A weight that the program updates becomes an optional input, with an output NAME.updated."""
    outputs = _outputs(pieces)
    nodes, weights = [], list(rest.graph.initializer)
    for node in rest.graph.node:
        if node.output[0] in pieces.weights and (tensor := constant_tensor(node)) is not None:
            tensor.name = node.output[0]
            weights.append(tensor)
        else:
            nodes.append(node)

    operands = [value for op in pieces.taken for value in op.operands if value]
    passed = {value.name: value for value in (*operands, *outputs.values())}
    w = Writer({*passed, *(name for node in nodes for name in reads(node))})
    for node in nodes:  # paddle2onnx confuses the shapes [] and [1]
        for position, name in enumerate(node.output):
            if name in passed and passed[name].shape in ([], [1]) and name.endswith(".fetched"):
                node.output[position] = f"{name}.any_rank"
                w.op("Reshape", node.output[position], w.integers(*passed[name].sizes), out=name)
    for op in pieces.taken:
        CONVERTERS[op.kind](w, op)
    for name, value in outputs.items():
        if name != value.name:
            w.op("Identity", value.name, out=name)

    nodes = needed(in_order(nodes + w.nodes), outputs)
    used = {*outputs, *(name for node in nodes for name in reads(node))}
    state = [value for name, value in pieces.weights.items() if name in pieces.updated]
    graph = helper.make_graph(
        nodes,
        "paddle",
        [_declared(value.name, value) for value in (*pieces.inputs, *state)],
        [_declared(name, value) for name, value in outputs.items()],
        [tensor for tensor in weights if tensor.name in used or tensor.name in pieces.updated],
        value_info=[_declared(v.name, v) for v in _cut_values(pieces) if v.name in used],
    )
    return helper.make_model(
        graph, opset_imports=rest.opset_import, ir_version=rest.ir_version, producer_name="arctune"
    )


def _outputs(pieces: Pieces) -> dict[str, Value]:
    """Paddle names an output after the input or weight that it overwrote, which ONNX forbids."""
    taken = {*pieces.weights, *(value.name for value in pieces.inputs)}
    outputs = {
        f"{name}.updated" if name in taken and name != value.name else name: value
        for name, value in pieces.outputs.items()
    }
    return outputs | {f"{name}.updated": new for name, new in pieces.updated.items()}


def _cut_values(pieces: Pieces) -> list[Value]:
    """Their types are stated, as ONNX cannot infer what follows an op that it does not know."""
    return [value for op in pieces.taken for value in op.results if value]


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.element_type, value.shape)
