"""Bringing any model to the one form that the rules expect."""

from collections import Counter

import onnx
from onnx import helper

from arctune.errors import InputError
from arctune.graph import inlining, opsets, passes, rewrites, symbolic
from arctune.graph.builder import Builder
from arctune.graph.domains import DOMAINS
from arctune.graph.nodes import constant_tensor, reads
from arctune.graph.weights import is_external, without_weights


def normalize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns an equivalent model in the form that `Builder` and the rules expect.

    It has opset 18 (or its own, if it needs a newer one), no local functions and no unused nodes.
    Composite ops such as Gelu are spelled out, and a spelled-out LayerNormalization is fused.
    Every constant is an initializer, named after the value that held it, and none is also an input.
    Inputs, outputs and weights keep their names. External data must be loaded.
    """
    light, weights = without_weights(model, symbolic.LONGEST)
    for tensor in filter(is_external, weights):
        raise InputError(f"the external data of '{tensor.name}' is not loaded")
    # A registered domain's functions are portable bodies, and its ops have rules of their own.
    passes.inline(light, lambda function: function.domain not in DOMAINS)
    del light.functions[:]
    _clean_sizes(light.graph)
    light = opsets.raised(light)
    _lift_constants(light.graph)
    outputs = [value.name for value in model.graph.output]
    del light.graph.value_info[:]
    light.graph.value_info.extend(model.graph.value_info)

    b = Builder(light)
    while inlining.take_known_branches(b):  # What follows a branch can now be inferred.
        b = Builder(b.to_model(outputs, fold=False))
    inlining.expand_functions(b, opsets.version_of(light))
    rewrites.resolve_casts(b)
    rewrites.fuse_layer_normalization(b, outputs)
    rewrites.pool_before_relu(b, outputs)
    normal = opsets.lowered(b.to_model(outputs, light.graph.name, fold=False))

    graph = normal.graph
    used = {*outputs, *(name for node in graph.node for name in reads(node))}
    graph.initializer.extend(tensor for tensor in weights if tensor.name in used)
    del graph.input[len(graph.input) - len(weights) :]
    # Sizes were named only for inference; users see the interface that they gave.
    stated = {value.name: value for value in (*light.graph.input, *model.graph.output)}
    for value in (*graph.input, *graph.output):
        value.CopyFrom(stated[value.name])
    normal.ir_version = helper.find_min_ir_version_for(normal.opset_import, ignore_unknown=True)
    normal.metadata_props.extend(model.metadata_props)
    return normal


def _lift_constants(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if (tensor := constant_tensor(node)) is not None:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _clean_sizes(graph: onnx.GraphProto) -> None:
    """Clears inferred sizes, and names that say nothing, such as -1, "?" or "None"."""
    del graph.value_info[:]
    for value in graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        uses = Counter(dim.dim_param for dim in dims)
        for dim in dims:
            name = dim.dim_param
            vague = name in ("?", "None", "-1") or "*" in name or name.isdigit() or uses[name] > 1
            if dim.dim_value < 0 or (name and vague):
                dim.Clear()
