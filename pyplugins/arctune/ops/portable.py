"""Models that run with or without the arctune library.

Each op gets one model-local function of its own name. ONNX Runtime prefers a registered kernel to
the function, so the one file serves both cases. Runtimes in use do not load overloads, so a single
body covers every type, attribute and optional input.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import partial

import onnx
import onnx.version_converter
from onnx import TensorProto, helper

from arctune.errors import InputError
from arctune.graph import domains, passes, storage
from arctune.graph.function_body import ACCUMULATOR, Body, Value, type_of
from arctune.graph.nodes import all_graphs, all_nodes, keep, set_nodes, subgraphs
from arctune.graph.weights import without_weights
from arctune.ops.description import Op, resolved
from arctune.ops.node import DOMAIN, plugin_attributes
from arctune.ops.table import OPS, op_of

_OLDEST_OPSET = 18  # for the bitwise ops
_OLDEST_IR_VERSION = 8  # for functions
_STANDARD_DOMAINS = ("", "ai.onnx")


def make_portable(model: storage.Model) -> onnx.ModelProto:
    """Returns a copy of the model with a standard-ONNX body for each arctune node.

    The copy runs in stock ONNX Runtime, and on the arctune kernels where they are registered.
    A model older than opset 18 is converted to it, and local functions that hold arctune nodes
    are inlined. A model with no arctune node comes back as it is.
    """
    result = storage.as_model(model)
    callers = (result.graph, *(f for f in result.functions if f.domain != DOMAIN))
    if not any(_ours(caller.node) for caller in callers):
        return result
    return _with_bodies(result, OPS)


def for_gpu(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy in which each op that has no CUDA kernel is replaced by its body.

    ONNX Runtime would run such a node on the CPU, and copy its inputs there.
    """
    lacking = {op.name for op in OPS.values() if not op.cuda_kernel}
    nodes = (node for caller in (model.graph, *model.functions) for node in _ours(caller.node))
    if lacking.isdisjoint(node.op_type for node in nodes):
        return model
    result = _with_bodies(storage.as_model(model), lacking)
    passes.inline(result, lambda function: function.domain == DOMAIN)
    return result


def _with_bodies(result: onnx.ModelProto, names: Container[str]) -> onnx.ModelProto:
    keep(result.functions, lambda function: function.domain != DOMAIN)
    domains.add_import(result, DOMAIN)
    passes.inline_callers(result, DOMAIN)
    result, version = _reach_opset(result)
    result.ir_version = max(result.ir_version, _OLDEST_IR_VERSION)

    _even_out_groups(result.graph, names)
    nodes = [node for node in _ours(result.graph.node) if node.op_type in names]
    used = {node.op_type: op_of(node)[0] for node in nodes}
    functions = {name: _function(used[name], version) for name in OPS if name in used}
    for node in nodes:
        _complete(node, functions[node.op_type])
    result.functions.extend(functions.values())
    _choose_accumulators(result, functions)
    _choose_input_types(result, functions)
    return result


def _ours(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(nodes) if node.domain == DOMAIN]


def _reach_opset(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not versions:
        model.opset_import.append(helper.make_opsetid("", _OLDEST_OPSET))
    elif versions[0] >= _OLDEST_OPSET:
        return model, versions[0]
    else:
        passes.inline(model)  # The converter does not look inside functions.
        try:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        except Exception as error:
            raise InputError(
                f"Portable bodies need opset {_OLDEST_OPSET}, and the model cannot be converted "
                f"from opset {versions[0]}: {error}"
            ) from error
    return model, _OLDEST_OPSET


def _even_out_groups(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Splits variadic nodes until those of one op have the same tensors, as one function needs."""
    layouts = defaultdict(list)
    for node in _ours(graph.node):
        op, _ = op_of(node)
        op.check_names(node.input, node.output)
        if op.name in names:
            layouts[op.name].append(op.groups)
    for name, groups in layouts.items():
        if any(other[0] != groups[0][0] for other in groups):
            raise InputError(
                f"{name}: the nodes' groups hold different tensors, and a portable model has one "
                "body for them all. Give these nodes the same flags."
            )
        if len(counts := set(map(len, groups))) > 1:
            for inner in reversed(list(all_graphs(graph))):
                parts = (_split(node, name, math.gcd(*counts)) for node in inner.node)
                set_nodes(inner, [part for nodes in parts for part in nodes])


def _split(node: onnx.NodeProto, op_type: str, size: int) -> Iterator[onnx.NodeProto]:
    """A node of that op as nodes of `size` groups each, and any other node as it is."""
    if (node.domain, node.op_type) != (DOMAIN, op_type):
        yield node
        return
    op, _ = op_of(node)
    shared = sum(not input.grouped for input in op.inputs.values())
    count = len(op.groups) // size
    inputs, outputs = (len(node.input) - shared) // count, len(node.output) // count
    for number in range(count):
        part = helper.make_node(
            op_type,
            [*node.input[:shared], *node.input[shared:][number * inputs : (number + 1) * inputs]],
            node.output[number * outputs : (number + 1) * outputs],
            f"{node.name}/{number}" if node.name and count > 1 else node.name,
            domain=DOMAIN,
            groups=size,
        )
        part.attribute.extend(each for each in node.attribute if each.name != "groups")
        yield part


def _function(op: Op, version: int) -> onnx.FunctionProto:
    body = Body()
    results = op.by_group(partial(op.body, body), [Value(body, name) for name in op.inputs])
    for result, name in zip(results, op.outputs, strict=True):
        body.nodes.append(helper.make_node("Identity", [result.name], [name]))
    own = op.defaults | plugin_attributes(op, list(op.outputs), {})
    attributes = [*own, "plugin_integers", *_presence(op, [])]
    referred = {each.ref_attr_name for node in all_nodes(body.nodes) for each in node.attribute}
    attributes += [name for name in _usual_types(op) if name in referred]
    imports = [helper.make_opsetid("", version)]
    return helper.make_function(
        DOMAIN, op.name, list(op.inputs), list(op.outputs), body.nodes, imports, attributes
    )


def _complete(node: onnx.NodeProto, function: onnx.FunctionProto) -> None:
    """Checks a node, and spells out all its outputs and attributes, as a function call needs."""
    op, given = op_of(node)
    node.output.extend([""] * (len(op.outputs) - len(node.output)))
    values: dict = op.defaults | op.typed(given)
    op.check_values(values)
    for name in ("nranks", "rank", "class_offset"):
        if values.get(name) != op.defaults.get(name):
            expected = f"expected {op.defaults[name]}, got {values[name]}"
            raise op.error(name, f"{expected}: a sharded node has no portable body")
    values |= plugin_attributes(op, node.output, values) | _presence(op, node.input)
    values |= {k: kind for k, kind in _usual_types(op).items() if k in function.attribute}
    keep(node.attribute, lambda attribute: attribute.name not in values)
    node.attribute.extend(helper.make_attribute(*item) for item in values.items())
    node.attribute.sort(key=lambda attribute: attribute.name)


def _presence(op: Op, inputs: Iterable[str]) -> dict[str, int]:
    """An attribute for each optional input that tells the body whether the node names it."""
    named = dict(zip(op.inputs, inputs, strict=False))
    return {f"has_{name}": int(bool(named.get(name))) for name in op.inputs if name in op.optional}


def _usual_types(op: Op) -> dict[str, int]:
    """The attributes that tell a body a type, and their values until the graph says otherwise."""
    types: dict[str, int] = {ACCUMULATOR.name: TensorProto.FLOAT}
    for name, input in op.inputs.items():
        if input.optional and not input.like:
            types[type_of(name).name] = resolved(input.types[-1], {})
    return types


def _choose_accumulators(model: onnx.ModelProto, bodies: Mapping[str, onnx.FunctionProto]) -> None:
    """Raises the accumulator of float64 nodes, until that changes no other node's input."""
    needing = {name for name, body in bodies.items() if ACCUMULATOR.name in body.attribute}
    changed = bool(needing)
    while changed:
        changed, unknown = False, None
        for node, types in _typed_nodes(model):
            if node.op_type not in needing:
                continue
            # A declared result tells whether the type is float64 just as well as the input.
            known = [types[name] for name in (node.input[0], *node.output) if name in types]
            accumulator = next(a for a in node.attribute if a.name == ACCUMULATOR.name)
            if TensorProto.DOUBLE in known and accumulator.i != TensorProto.DOUBLE:
                accumulator.i, changed = TensorProto.DOUBLE, True
            if node.input[0] not in types and accumulator.i != TensorProto.DOUBLE:
                unknown = node if TensorProto.DOUBLE in types.values() else unknown
        if unknown and not changed:
            raise InputError(
                f"{unknown.op_type}: cannot tell whether {unknown.input[0]!r} is float64. "
                "Declare its type in the graph's value_info."
            )


def _choose_input_types(model: onnx.ModelProto, bodies: Mapping[str, onnx.FunctionProto]) -> None:
    """Tells the bodies that ask for it the type of an optional input."""
    asking = {
        name: asked
        for name, body in bodies.items()
        if (asked := {type_of(x).name: x for x in body.input if type_of(x).name in body.attribute})
    }
    for node, types in _typed_nodes(model) if asking else ():
        inputs = dict(zip(bodies[node.op_type].input, node.input, strict=False))
        for attribute in node.attribute:
            if formal := asking.get(node.op_type, {}).get(attribute.name):
                attribute.i = types.get(inputs.get(formal, ""), attribute.i)


def _typed_nodes(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, Mapping[str, int]]]:
    """Each arctune node, and the known types of the tensors in its scope."""
    inferred = onnx.shape_inference.infer_shapes(without_weights(model)[0])
    pairs = zip(all_nodes(model.graph.node), _scopes(inferred.graph, {}), strict=True)
    return ((node, types) for node, types in pairs if node.domain == DOMAIN)


def _scopes(graph: onnx.GraphProto, outer: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    types = {**outer, **{tensor.name: tensor.data_type for tensor in graph.initializer}}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if kind := info.type.tensor_type.elem_type:
            types[info.name] = kind
    for node in graph.node:
        yield types
        for subgraph in subgraphs(node):
            yield from _scopes(subgraph, types)
