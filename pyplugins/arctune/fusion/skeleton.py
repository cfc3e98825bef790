"""A model without its weights, in the one form that the searches expect, and the way back."""

from collections.abc import Iterable
from contextlib import suppress

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.external_data_helper import uses_external_data

from arctune import ops, runtime
from arctune.errors import ArctuneError, InputError, SetupError
from arctune.fusion.adagrad import PREVIEW
from arctune.fusion.scope import in_order, op_of
from arctune.graph import opsets
from arctune.graph.nodes import all_graphs, attribute, reads, subgraphs
from arctune.graph.weights import is_large
from arctune.ops.portable.graphs import all_nodes
from arctune.runtime.devices import import_onnxruntime

_OF_INTEREST = (
    *("Softmax", "LogSoftmax", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"),
    *("Exp", "Log", "ReduceLogSumExp", "Sqrt", "Pow", f"{PREVIEW}.Adagrad"),
)


class Unconvertible(Exception):
    """The model cannot be brought to the opset of the portable bodies."""


def may_hold_patterns(model: ModelProto) -> bool:
    foreign = [function for function in model.functions if function.domain != ops.DOMAIN]
    nodes = (node for holder in (model.graph, *foreign) for node in all_nodes(holder.node))
    return any(op_of(node) in _OF_INTEREST for node in nodes)


def weights_of(model: ModelProto) -> dict[str, TensorProto]:
    """The constants that the skeleton has as inputs: ONNX's passes take at most 2 GiB."""
    defaults = {value.name for value in _inputs(model)}
    return {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if _is_weight(tensor) and tensor.name not in defaults
    }


def _is_weight(tensor: TensorProto) -> bool:
    return is_large(tensor) or uses_external_data(tensor)


def _inputs(model: ModelProto) -> list[onnx.ValueInfoProto]:
    """Before IR version 4 all initializers are listed as inputs, and cannot be overridden."""
    constants = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}
    return [value for value in model.graph.input if value.name not in constants]


def stripped(model: ModelProto) -> ModelProto:
    """The graph and functions of the model, sorted, with weights as inputs."""
    source = model.graph
    light = ModelProto(
        ir_version=max(model.ir_version, 8),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph = light.graph
    graph.name = source.name or "graph"
    graph.node.extend(source.node)
    graph.input.extend(_inputs(model))
    graph.output.extend(source.output)
    graph.value_info.extend(source.value_info)
    given = {value.name for value in graph.input}
    # A default value is left out: nothing may be concluded from it.
    tensors = [tensor for tensor in source.initializer if tensor.name not in given]
    graph.initializer.extend(tensor for tensor in tensors if not _is_weight(tensor))
    described = [(t.name, t.data_type, t.dims) for t in tensors if _is_weight(t)]
    described += [(s.values.name, s.values.data_type, s.dims) for s in source.sparse_initializer]
    graph.input.extend(helper.make_tensor_value_info(*d) for d in described if d[0] not in given)
    for item in (*all_nodes(graph.node), *light.opset_import):
        if item.domain == "ai.onnx":
            item.domain = ""
    for inner in reversed(list(all_graphs(graph))):
        _set_nodes(inner, in_order(list(inner.node), (value.name for value in inner.output)))
    _check(graph, set(), opsets.version_of(light))
    return light


def _check(graph: GraphProto, outer: set[str], version: int) -> None:
    """Less than ONNX's checker asks, as runtimes take many models that it refuses."""
    defined = outer | {value.name for value in (*graph.input, *graph.initializer)}
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        for name in node.input:
            if name and name not in defined:
                raise InputError(f"{node.op_type} reads '{name}', which nothing defines.")
        if twice := defined.intersection(node.output) - outer:
            raise InputError(f"The model defines '{twice.pop()}' twice.")
        for inner in subgraphs(node):
            _check(inner, defined, version)
        if not node.domain and not any(subgraphs(node)) and _is_current(node.op_type, version):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                raise InputError(f"The model is not valid: {error}") from error
        defined.update(filter(None, node.output))
    if missing := {value.name for value in graph.output} - defined:
        raise InputError(f"Nothing defines the output '{missing.pop()}'.")


def _is_current(op_type: str, version: int) -> bool:
    return onnx.defs.has(op_type, version) and not onnx.defs.get_schema(op_type, version).deprecated


def _set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    copies = GraphProto(node=nodes).node
    del graph.node[:]
    graph.node.extend(copies)


def searchable(light: ModelProto) -> ModelProto:
    """A copy with the model's own functions inlined, at opset 18 or later."""
    result = ModelProto()
    result.CopyFrom(light)
    foreign = [function for function in light.functions if function.domain != ops.DOMAIN]
    del result.functions[:]
    try:
        if foreign:
            imported = {entry.domain: entry for f in foreign for entry in f.opset_import}
            known = {entry.domain for entry in result.opset_import}
            result.opset_import.extend(imported[name] for name in sorted(imported.keys() - known))
            result.functions.extend(foreign)
            result = onnx.inliner.inline_local_functions(result, convert_version=True)
        version = opsets.version_of(result)
        _check_convertible(result, version)
        result = opsets.raised(result)
    except (InputError, RuntimeError, onnx.checker.ValidationError) as error:
        raise Unconvertible(str(error)) from error
    if any(any(subgraphs(node)) for node in result.graph.node):  # to learn what they give
        with suppress(onnx.shape_inference.InferenceError):
            return onnx.shape_inference.infer_shapes(result)
    return result


def _check_convertible(model: ModelProto, version: int) -> None:
    """Refuses the ops whose results some releases of ONNX's converter change."""
    for node in all_nodes(model.graph.node):
        is_resize = op_of(node) in ("Resize", "Upsample") and version < 11
        is_hardmax = op_of(node) == "Hardmax" and version < 13 and attribute(node, "axis") != -1
        if is_resize or is_hardmax:
            raise Unconvertible(f"converting its {node.op_type} of opset {version} may change it")


def restore(model: ModelProto, light: ModelProto) -> None:
    """Gives the model the skeleton's nodes. Its interface, weights and metadata stay."""
    graph, used = model.graph, _used(light.graph)
    inputs = GraphProto(input=_inputs(model)).input
    used.update(value.name for value in inputs)
    for inner in all_graphs(light.graph):
        _drop_unused(inner, used)
    del graph.input[:]
    graph.input.extend(inputs)
    _set_nodes(graph, light.graph.node)
    old = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(t for t in light.graph.initializer if t.name not in old)
    # The converter states what it inferred, with names of its own for dynamic sizes.
    stated = {value.name: value for value in graph.value_info}
    for value in light.graph.value_info:
        tensor = value.type.tensor_type
        if tensor.elem_type and value.name not in stated:
            graph.value_info.append(
                helper.make_tensor_value_info(value.name, tensor.elem_type, None)
            )
        elif tensor.elem_type and not tensor.HasField("shape"):
            stated[value.name].type.tensor_type.ClearField("shape")
    _drop_unused(graph, used)

    domains = {"", *(node.domain for node in all_nodes(light.graph.node))}
    domains.update(entry.domain for function in light.functions for entry in function.opset_import)
    del model.opset_import[:], model.functions[:]
    model.opset_import.extend(entry for entry in light.opset_import if entry.domain in domains)
    model.functions.extend(light.functions)
    model.ir_version = light.ir_version


def _used(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for inner in all_graphs(graph):
        names.update(value.name for value in inner.output)
        names.update(name for node in inner.node for name in (*reads(node), *node.output))
    return names


def _drop_unused(graph: GraphProto, used: set[str]) -> None:
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in used:
                del values[index]


def check_loads(before: ModelProto, after: ModelProto) -> None:
    """If ONNX Runtime opens the old skeleton, it must open the new one, with kernels or none."""
    for kernels in (False, True):
        if (error := _load_error(after, kernels)) and not _load_error(before, kernels):
            raise ArctuneError(f"The optimised model would not load, so it was dropped: {error}")


def _load_error(light: ModelProto, kernels: bool) -> str | None:
    try:
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        runtime.create_session(light, kernels=kernels, threads=1, options=options)
    except SetupError:  # With no runtime here, there is nobody to ask.
        return None
    except Exception as error:  # ONNX Runtime's errors have no common class.
        return str(error)
    return None
