"""Bringing any model to the one form that the rules expect."""

import math
from collections import Counter

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper

from arctune import ops
from arctune.autodiff import symbolic
from arctune.autodiff.builder import OPSET
from arctune.autodiff.nodes import needed, reads
from arctune.errors import InputError

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def normalize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns an equivalent model in the form that `Builder` and the rules expect.

    It has opset 18 (or its own, if it needs a newer one), no local functions and no unused nodes.
    Every constant is an initializer, named after the value that held it, and none is also an input.
    Inputs, outputs and weights keep their names. External data must be loaded.
    """
    result, weights = _without_weights(model)
    _inline_functions(result)
    result = _convert_opset(result)
    graph = result.graph
    _lift_constants(graph)
    nodes = needed(graph.node, [value.name for value in graph.output])
    used = {name for node in nodes for name in reads(node)} | {out.name for out in graph.output}
    tensors = [*graph.initializer, *weights]
    constant = {tensor.name for tensor in tensors}

    normal = onnx.ModelProto(opset_import=result.opset_import, metadata_props=model.metadata_props)
    normal.ir_version = helper.find_min_ir_version_for(normal.opset_import, ignore_unknown=True)
    normal.graph.name = graph.name or "graph"
    normal.graph.node.extend(nodes)
    normal.graph.initializer.extend(tensor for tensor in tensors if tensor.name in used)
    normal.graph.input.extend(value for value in model.graph.input if value.name not in constant)
    normal.graph.output.extend(model.graph.output)
    opaque = {name for node in nodes if node.domain for name in node.output}
    normal.graph.value_info.extend(v for v in model.graph.value_info if v.name in opaque)
    _clean_sizes(normal.graph)
    return normal


def _without_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """A copy with large weights as inputs: ONNX's own passes serialise a model, up to 2 GB."""
    light = onnx.ModelProto(
        ir_version=max(model.ir_version, 8),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    source, graph = model.graph, light.graph
    graph.name = source.name or "graph"
    graph.node.extend(source.node)
    graph.output.extend(source.output)
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for item in (*graph.node, *light.opset_import):
        if item.domain == "ai.onnx":
            item.domain = ""
    constant = {tensor.name for tensor in source.initializer}
    graph.input.extend(value for value in source.input if value.name not in constant)
    _clean_sizes(graph)
    weights = []
    for tensor in source.initializer:
        if onnx.external_data_helper.uses_external_data(tensor):
            raise InputError(f"the external data of '{tensor.name}' is not loaded")
        if math.prod(tensor.dims) <= symbolic.LONGEST:
            graph.initializer.append(tensor)
        else:
            weights.append(tensor)
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    return light, weights


def _inline_functions(model: onnx.ModelProto) -> None:
    """Inlines all but the portable bodies of arctune's ops, which have rules of their own."""
    foreign = [function for function in model.functions if function.domain != ops.DOMAIN]
    del model.functions[:]
    if foreign:
        model.functions.extend(foreign)
        model.CopyFrom(onnx.inliner.inline_local_functions(model))


def _convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    version = next((opset.version for opset in model.opset_import if not opset.domain), None)
    if version is None:
        model.opset_import.append(helper.make_opsetid("", OPSET))
    elif version < OPSET:
        try:
            return onnx.version_converter.convert_version(model, OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise InputError(f"cannot convert opset {version} to {OPSET}: {error}") from error
    return model


def _lift_constants(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "Constant" or node.domain:
            continue
        kind, value = node.attribute[0].name, helper.get_attribute_value(node.attribute[0])
        if kind in _CONSTANT_TYPES:
            value = numpy_helper.from_array(np.array(value, _CONSTANT_TYPES[kind]))
        if isinstance(value, onnx.TensorProto):
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _clean_sizes(graph: onnx.GraphProto) -> None:
    """Clears size names that say nothing: exporters write -1, "?" or "None" for any free size."""
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        uses = Counter(dim.dim_param for dim in dims)
        for dim in dims:
            name = dim.dim_param
            vague = name in ("?", "None", "-1") or "*" in name or name.isdigit() or uses[name] > 1
            if dim.dim_value < 0 or (name and vague):
                dim.Clear()
