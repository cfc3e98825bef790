"""Reading ONNX nodes and walking lists of them."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx

Item = TypeVar("Item")

# Values whose names begin so are preprocessing, such as the features of sound. They never train,
# and their range needs float32.
FIXED = "arctune.fixed/"
ELEMENTWISE = (
    *("Add", "Cast", "Clip", "Div", "Elu", "Erf", "HardSigmoid", "HardSwish", "Identity", "Max"),
    *("LeakyRelu", "Min", "Mul", "Neg", "PRelu", "Pow", "Relu", "Sigmoid", "Softplus", "Sqrt"),
    *("Sub", "Tanh"),
)

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """The value of an attribute, with text decoded."""
    for attr in node.attribute:
        if attr.name == name:
            value = onnx.helper.get_attribute_value(attr)
            return value.decode() if isinstance(value, bytes) else value
    return default


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """All attributes that hold something."""
    values = {attr.name: attribute(node, attr.name) for attr in node.attribute}
    return {name: value for name, value in values.items() if value != []}


def constant_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """The tensor that a Constant node holds; None for any other node."""
    if node.op_type != "Constant" or node.domain:
        return None
    kind, value = node.attribute[0].name, onnx.helper.get_attribute_value(node.attribute[0])
    if kind in _CONSTANT_TYPES:
        return onnx.numpy_helper.from_array(np.array(value, _CONSTANT_TYPES[kind]))
    return value if isinstance(value, onnx.TensorProto) else None


def qualified(op_type: str, domain: str = "") -> str:
    """`Conv` for a standard op, `ai.arctune.Softmax` for any other."""
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def op_of(node: onnx.NodeProto | None) -> str:
    return "" if node is None else qualified(node.op_type, node.domain)


def described(node: onnx.NodeProto) -> str:
    """How a message names a node."""
    op, output = op_of(node), next(filter(None, node.output), "")
    return f"node {node.name!r} ({op})" if node.name else f"the {op} node that makes {output!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attr in node.attribute:
        if attr.HasField("g"):
            yield attr.g
        yield from attr.graphs


def reads(node: onnx.NodeProto) -> list[str]:
    """The values that a node reads: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return names


def needed(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes, in order, that compute `outputs` when the values `given` are already there."""
    given = set(given)
    wanted = set(outputs) - given
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(name for name in reads(node) if name not in given)
    return kept[::-1]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs, each before its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Gives a graph copies of these nodes, which may be its own, in place of those it has."""
    copies = onnx.GraphProto(node=nodes).node
    del graph.node[:]
    graph.node.extend(copies)


def keep(items: MutableSequence[Item], wanted: Callable[[Item], object]) -> None:
    """Filters a repeated field in place, without copying what stays."""
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]
