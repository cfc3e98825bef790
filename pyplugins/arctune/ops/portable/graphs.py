"""Walking a model, and finding the element types of its tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping

import onnx

_SMALL_TENSOR = 1024
"""Shape inference may read constants up to this size; larger ones are weights."""


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs, each before its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def visible_types(model: onnx.ModelProto) -> Iterator[Mapping[str, int]]:
    """For each node of `all_nodes(model.graph.node)`, the known types of the tensors in scope."""
    return _scopes(onnx.shape_inference.infer_shapes(_without_weights(model)).graph, {})


def _scopes(graph: onnx.GraphProto, outer: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    types = {**outer, **{tensor.name: tensor.data_type for tensor in graph.initializer}}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if kind := info.type.tensor_type.elem_type:
            types[info.name] = kind
    for node in graph.node:
        yield types
        for subgraph in subgraphs(node):
            yield from _scopes(subgraph, types)


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with weights turned into inputs: inference serialises it, which stops at 2 GB."""
    source = model.graph
    graph = onnx.helper.make_graph(
        source.node, "types", source.input, source.output, value_info=source.value_info
    )
    inputs = {info.name for info in source.input}
    for tensor in source.initializer:
        if math.prod(tensor.dims) <= _SMALL_TENSOR:
            graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    return onnx.helper.make_model(
        graph, opset_imports=model.opset_import, functions=model.functions
    )
