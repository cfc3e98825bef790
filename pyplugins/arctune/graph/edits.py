"""Small edits and pieces of ONNX graphs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from arctune.graph.builder import Builder
from arctune.graph.nodes import needed, reads, subgraphs


def unit_rows(b: Builder, x: str, out: str | None = None) -> str:
    """x / |x| along the last axis; zeros stay zeros."""
    squares = b.op("Add", b.op("ReduceSumSquare", x, [b.rank(x) - 1]), 1e-24)
    return b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", squares)), out=out)


def part(
    model: onnx.ModelProto, b: Builder, outputs: Sequence[str], given: Iterable[str] = ()
) -> onnx.ModelProto:
    """The piece of `model` from `given` and its inputs to `outputs`. `b` knows the shapes."""
    given = list(given)
    nodes = needed(model.graph.node, outputs, given)
    used = {*outputs, *(name for node in nodes for name in reads(node))}
    made = {name for node in nodes for name in node.output}
    inputs = [*(value.name for value in model.graph.input), *given]

    piece = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    graph = piece.graph
    graph.name = model.graph.name
    graph.node.extend(nodes)
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in used)
    graph.value_info.extend(value for value in model.graph.value_info if value.name in made)
    for values, names in ((graph.input, inputs), (graph.output, outputs)):
        values.extend(
            onnx.helper.make_tensor_value_info(name, *b.info(name))
            for name in names
            if name in used and (values is graph.output or name not in made)
        )
    return piece


def with_weights(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A copy of `model` in which the initializers named in `weights` have those values."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for tensor in result.graph.initializer:
        if tensor.name in weights:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(
                numpy_helper.from_array(weights[tensor.name].astype(dtype), tensor.name)
            )
    return result


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Renames values in place, in subgraphs too."""
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for inner in subgraphs(node):
            rename(inner, names)
