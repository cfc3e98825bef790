"""A model without its weights, in the one form that the searches expect, and the way back."""

from contextlib import suppress

import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from arctune import ops, runtime
from arctune.errors import ArctuneError, InputError, SetupError
from arctune.fusion.adagrad import PREVIEW
from arctune.graph import opsets, passes, storage
from arctune.graph.nodes import (
    all_graphs,
    all_nodes,
    attribute,
    keep,
    needed,
    op_of,
    reads,
    set_nodes,
    subgraphs,
)
from arctune.graph.weights import without_weights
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


def stripped(model: ModelProto) -> tuple[ModelProto, list[TensorProto]]:
    """The model, sorted and checked, with its weights as inputs; and those weights.

    The default value of an input is left out: nothing may be concluded from it.
    """
    light, weights = without_weights(model, keep_inputs=True)
    graph = light.graph
    given = {value.name for value in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims)
        for sparse in graph.sparse_initializer
        if sparse.values.name not in given
    )
    del graph.sparse_initializer[:]
    for inner in reversed(list(all_graphs(graph))):
        outputs = [value.name for value in inner.output]
        set_nodes(inner, needed(passes.in_order(inner.node), outputs))
    passes.check_defined(graph)
    _check_nodes(graph, opsets.version_of(light))
    return light, weights


def _check_nodes(graph: GraphProto, version: int) -> None:
    """Less than ONNX's checker asks, as runtimes take many models that it refuses."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    for node in all_nodes(graph.node):
        if not node.domain and not any(subgraphs(node)) and _is_current(node.op_type, version):
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                raise InputError(f"The model is not valid: {error}") from error


def _is_current(op_type: str, version: int) -> bool:
    return onnx.defs.has(op_type, version) and not onnx.defs.get_schema(op_type, version).deprecated


def searchable(light: ModelProto) -> ModelProto:
    """A copy with the model's own functions inlined, at opset 18 or later."""
    result = storage.as_model(light)
    keep(result.functions, lambda function: function.domain != ops.DOMAIN)
    try:
        passes.inline(result)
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
    if model.ir_version < 4:  # which lists all initializers as inputs
        constants = {tensor.name for tensor in graph.initializer}
        keep(graph.input, lambda value: value.name not in constants)
    used.update(value.name for value in graph.input)
    for inner in all_graphs(light.graph):
        _drop_unused(inner, used)
    set_nodes(graph, light.graph.node)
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
        keep(values, lambda value: value.name in used)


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
