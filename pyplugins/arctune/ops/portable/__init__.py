"""Models that run with or without the arctune library.

Each op gets one model-local function of its own name. ONNX Runtime prefers a registered kernel to
the function, so the one file serves both cases. Runtimes in use do not load overloads, so a single
body covers every type, attribute and optional input.
"""

import os
from collections.abc import Callable, Iterable

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import TensorProto, helper

from arctune.errors import InputError
from arctune.ops.node import DOMAIN, VERSION, opset, plugin_attributes
from arctune.ops.portable import _adagrad, _head, _losses, _shuffle
from arctune.ops.portable._body import Body, Value
from arctune.ops.portable.graphs import all_nodes, visible_types
from arctune.ops.signatures import (
    SIGNATURES,
    check_attribute_values,
    check_tensor_names,
    signature_of,
    typed_attributes,
)

_OLDEST_OPSET = 18  # for the bitwise ops
_OLDEST_IR_VERSION = 8  # for functions
_STANDARD_DOMAINS = ("", "ai.onnx")
_ACCUMULATOR = _losses.ACCUMULATOR.name

_BODIES: dict[str, Callable[..., list[Value]]] = {
    "Softmax": _losses.softmax,
    "SoftmaxGrad": _losses.softmax_grad,
    "CrossEntropy": _losses.cross_entropy,
    "CrossEntropyGrad": _losses.cross_entropy_grad,
    "MarginCrossEntropy": _losses.margin_cross_entropy,
    "MarginCrossEntropyGrad": _losses.margin_cross_entropy_grad,
    "ShuffleBatch": _shuffle.shuffle_batch,
    "ShuffleBatchGrad": _shuffle.shuffle_batch_grad,
    "Adagrad": _adagrad.adagrad,
    "SparseAdagrad": _adagrad.sparse_adagrad,
    "MarginHead": _head.margin_head,
    "MarginHeadAdagrad": _head.margin_head_adagrad,
    "AllReduce": lambda _body, x: [x],  # over one rank
}
_NEED_ACCUMULATOR = {"Softmax", "SoftmaxGrad", "CrossEntropy", "MarginCrossEntropy"}
_NEED_ROWS_TYPE = {"MarginHead", "MarginHeadAdagrad"}


def make_portable(model: onnx.ModelProto | str | os.PathLike[str]) -> onnx.ModelProto:
    """Returns a copy of the model with a standard-ONNX body for each arctune node.

    The copy runs in stock ONNX Runtime, and on the arctune kernels where they are registered.
    A model older than opset 18 is converted to it, and local functions that hold arctune nodes
    are inlined. A model with no arctune node comes back as it is.
    """
    result = _copy(model)
    _keep(result.functions, lambda function: not _is_body(function))
    if not _ours(result.graph.node) and not any(_ours(f.node) for f in result.functions):
        return _copy(model)
    _import_domain(result)
    result = _inline_callers(result)
    result, version = _reach_opset(result)
    result.ir_version = max(result.ir_version, _OLDEST_IR_VERSION)

    nodes = _ours(result.graph.node)
    for node in nodes:
        _complete(node)
    used = {node.op_type for node in nodes}
    result.functions.extend(_function(op, version) for op in SIGNATURES if op in used)
    _choose_accumulators(result)
    _choose_rows_types(result)
    return result


def _copy(model: onnx.ModelProto | str | os.PathLike[str]) -> onnx.ModelProto:
    if isinstance(model, str | os.PathLike):
        try:
            return onnx.load(model)
        except Exception as error:
            raise InputError(f"Cannot read the ONNX model {model}: {error}") from error
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"make_portable: expected a model or a path, got {type(model).__name__}")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _keep(items: list, wanted: Callable) -> None:
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]


def _is_body(function: onnx.FunctionProto) -> bool:
    return function.domain == DOMAIN


def _ours(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(nodes) if node.domain == DOMAIN]


def _import_domain(model: onnx.ModelProto) -> None:
    versions = [entry.version for entry in model.opset_import if entry.domain == DOMAIN]
    if not versions:
        model.opset_import.append(opset())
    elif versions[0] != VERSION:
        raise InputError(
            f"The model imports version {versions[0]} of {DOMAIN}; this release has {VERSION}."
        )


def _inline(model: onnx.ModelProto, functions: list[onnx.FunctionProto]) -> onnx.ModelProto:
    imported = {entry.domain for entry in model.opset_import}
    for entry in (entry for function in functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            model.opset_import.append(entry)
    return onnx.inliner.inline_selected_functions(model, [(f.domain, f.name) for f in functions])


def _inline_callers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines the functions that lead to arctune nodes, whose types may differ at each call."""
    callers: dict[tuple[str, str], onnx.FunctionProto] = {}
    while found := {
        (function.domain, function.name): function
        for function in model.functions
        if (function.domain, function.name) not in callers
        and any(
            node.domain == DOMAIN or (node.domain, node.op_type) in callers
            for node in all_nodes(function.node)
        )
    }:
        callers |= found
    return _inline(model, list(callers.values())) if callers else model


def _reach_opset(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not versions:
        model.opset_import.append(helper.make_opsetid("", _OLDEST_OPSET))
    elif versions[0] >= _OLDEST_OPSET:
        return model, versions[0]
    else:
        if model.functions:  # The converter does not look inside functions.
            model = _inline(model, list(model.functions))
        try:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        except Exception as error:
            raise InputError(
                f"Portable bodies need opset {_OLDEST_OPSET}, and the model cannot be converted "
                f"from opset {versions[0]}: {error}"
            ) from error
    return model, _OLDEST_OPSET


def _complete(node: onnx.NodeProto) -> None:
    """Checks a node, and spells out all its outputs and attributes, as a function call needs."""
    signature = signature_of(node.op_type)
    check_tensor_names(node.op_type, list(node.input), list(node.output))
    node.output.extend([""] * (len(signature.outputs) - len(node.output)))

    given = {
        attribute.name: helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.name in signature.attributes
    }
    values: dict = {**signature.attributes, **typed_attributes(node.op_type, given)}
    check_attribute_values(node.op_type, values)
    for name in ("nranks", "rank", "class_offset"):
        if values.get(name) != signature.attributes.get(name):
            raise InputError(
                f"{node.op_type}: {name}: expected {signature.attributes[name]}, got "
                f"{values[name]}: a sharded node has no portable body"
            )
    values |= plugin_attributes(node.op_type, node.output)
    values |= _presence(node.op_type, node.input)
    if node.op_type in _NEED_ACCUMULATOR:
        values[_ACCUMULATOR] = TensorProto.FLOAT
    if node.op_type in _NEED_ROWS_TYPE:
        values[_head.ROWS_TYPE.name] = TensorProto.INT64
    _keep(node.attribute, lambda attribute: attribute.name not in values)
    node.attribute.extend(helper.make_attribute(*item) for item in values.items())
    node.attribute.sort(key=lambda attribute: attribute.name)


def _presence(op_type: str, inputs: Iterable[str]) -> dict[str, int]:
    """An attribute for each optional input that tells the body whether the node names it."""
    signature = SIGNATURES[op_type]
    named = dict(zip(signature.inputs, inputs, strict=False))
    optional = (name for name in signature.inputs if name in signature.optional)
    return {f"has_{name}": int(bool(named.get(name))) for name in optional}


def _function(op_type: str, version: int) -> onnx.FunctionProto:
    signature, body = SIGNATURES[op_type], Body()
    results = _BODIES[op_type](body, *(Value(body, name) for name in signature.inputs))
    for result, name in zip(results, signature.outputs, strict=True):
        body.nodes.append(helper.make_node("Identity", [result.name], [name]))
    attributes = [*signature.attributes, *plugin_attributes(op_type, signature.outputs)]
    attributes += _presence(op_type, [])
    if op_type in _NEED_ACCUMULATOR:
        attributes.append(_ACCUMULATOR)
    if op_type in _NEED_ROWS_TYPE:
        attributes.append(_head.ROWS_TYPE.name)
    imports = [helper.make_opsetid("", version)]
    return helper.make_function(
        DOMAIN, op_type, signature.inputs, signature.outputs, body.nodes, imports, attributes
    )


def _choose_accumulators(model: onnx.ModelProto) -> None:
    """Raises the accumulator of float64 nodes, until that changes no other node's input."""
    changed = any(node.op_type in _NEED_ACCUMULATOR for node in _ours(model.graph.node))
    while changed:
        changed, unknown = False, None
        for node, types in zip(all_nodes(model.graph.node), visible_types(model), strict=True):
            if node.domain != DOMAIN or node.op_type not in _NEED_ACCUMULATOR:
                continue
            # A declared result tells whether the type is float64 just as well as the input.
            known = [types[name] for name in (node.input[0], *node.output) if name in types]
            accumulator = next(a for a in node.attribute if a.name == _ACCUMULATOR)
            if TensorProto.DOUBLE in known and accumulator.i != TensorProto.DOUBLE:
                accumulator.i, changed = TensorProto.DOUBLE, True
            if node.input[0] not in types and accumulator.i != TensorProto.DOUBLE:
                unknown = node if TensorProto.DOUBLE in types.values() else unknown
        if unknown and not changed:
            raise InputError(
                f"{unknown.op_type}: cannot tell whether {unknown.input[0]!r} is float64. "
                "Declare its type in the graph's value_info."
            )


def _choose_rows_types(model: onnx.ModelProto) -> None:
    if not any(node.op_type in _NEED_ROWS_TYPE for node in _ours(model.graph.node)):
        return
    for node, types in zip(all_nodes(model.graph.node), visible_types(model), strict=True):
        if node.domain == DOMAIN and node.op_type in _NEED_ROWS_TYPE:
            inputs = dict(zip(SIGNATURES[node.op_type].inputs, node.input, strict=False))
            attribute = next(a for a in node.attribute if a.name == _head.ROWS_TYPE.name)
            attribute.i = types.get(inputs.get("Rows", ""), attribute.i)
