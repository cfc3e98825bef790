"""Sorting nodes and inlining functions, by onnx-ir, which is imported only if there is work."""

from collections.abc import Callable, Iterable, Sequence

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from arctune.errors import InputError
from arctune.graph.nodes import (
    all_graphs,
    all_nodes,
    described,
    keep,
    reads,
    set_nodes,
    subgraphs,
)


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The same nodes, each after those that it reads, and otherwise as they came."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = [[maker[name] for name in reads(node) if name in maker] for node in nodes]
    if all(source < index for index, row in enumerate(sources) for source in row):
        return list(nodes)
    import onnx_ir as ir

    # Stand-ins carry only the edges, so that the nodes themselves are not converted.
    results = [ir.Value(name=str(index)) for index in range(len(nodes))]
    stand_ins = {
        ir.Node("", "Node", [results[source] for source in row], outputs=[result]): node
        for node, row, result in zip(nodes, sources, results, strict=True)
    }
    graph = ir.Graph([], [], nodes=stand_ins)
    try:
        graph.sort()
    except ValueError as error:
        raise InputError("The graph has a cycle: a node reads its own result.") from error
    return [stand_ins[stand_in] for stand_in in graph]


def sort(graph: GraphProto) -> None:
    """Puts the nodes of a graph and its subgraphs in order, which not every exporter does."""
    for inner in reversed(list(all_graphs(graph))):
        nodes = list(inner.node)
        ordered = in_order(nodes)
        if any(new is not old for new, old in zip(ordered, nodes, strict=True)):
            set_nodes(inner, ordered)


def check_defined(graph: GraphProto, outer: Iterable[str] = ()) -> None:
    """Refuses a sorted graph in which a value has no source, or two."""
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    defined = {"", *outer, *own}
    for node in graph.node:
        for name in node.input:
            if name not in defined:
                raise InputError(f"{described(node)} reads '{name}', which nothing defines.")
        if twice := own.intersection(node.output):
            raise InputError(f"The model defines '{twice.pop()}' twice.")
        for inner in subgraphs(node):
            check_defined(inner, defined)
        own.update(filter(None, node.output))
        defined.update(node.output)
    if missing := {value.name for value in graph.output} - defined:
        raise InputError(f"Nothing defines the output '{missing.pop()}'.")


def inline(model: ModelProto, wanted: Callable[[FunctionProto], bool] = lambda _: True) -> None:
    """Replaces the calls of the wanted local functions by their bodies, and removes the functions.

    A body is read in the model's opsets, as ONNX Runtime reads it. Weights are not touched.
    """
    chosen = {(f.domain, f.name, f.overload) for f in model.functions if wanted(f)}
    if not chosen:
        return
    import onnx_ir as ir
    from onnx_ir.passes.common import InlinePass, NameFixPass

    source = model.graph
    light = ModelProto(ir_version=10, opset_import=model.opset_import, functions=model.functions)
    light.graph.node.extend(source.node)
    weights = (*source.initializer, *(sparse.values for sparse in source.sparse_initializer))
    for name in dict.fromkeys(value.name for value in (*source.input, *weights)):
        light.graph.input.add(name=name)
    # As outputs, the graph's own values keep their names when clashes are mended.
    for name in filter(None, (name for node in source.node for name in node.output)):
        light.graph.output.add(name=name)
    _prepare_calls(light, chosen)
    try:
        converted = ir.from_proto(light)
        InlinePass(lambda function: function.identifier() in chosen)(converted)
        NameFixPass()(converted)
        light = ir.to_proto(converted)
    except (ValueError, TypeError, KeyError, RuntimeError, ir.passes.InvariantError) as error:
        reason = error.__cause__ or error
        raise InputError(f"The model's functions cannot be inlined: {reason}") from error

    names = {node.name for x in (source, *model.functions) for node in all_nodes(x.node)}
    for node in all_nodes(light.graph.node):
        if node.name not in names:  # onnx-ir makes up names, which tell a user nothing.
            node.ClearField("name")
    set_nodes(source, light.graph.node)
    source.value_info.extend(light.graph.value_info)
    del model.functions[:]
    model.functions.extend(light.functions)
    keep(model.functions, lambda f: (f.domain, f.name, f.overload) not in chosen)
    imported = {_domain(entry.domain) for entry in model.opset_import}
    model.opset_import.extend(e for e in light.opset_import if _domain(e.domain) not in imported)


def inline_callers(model: ModelProto, domain: str) -> None:
    """Inlines the functions of other domains that lead to nodes of this one."""
    callers: set[tuple[str, str]] = set()
    while found := {
        (function.domain, function.name)
        for function in model.functions
        if function.domain != domain and (function.domain, function.name) not in callers
        for node in all_nodes(function.node)
        if node.domain == domain or (node.domain, node.op_type) in callers
    }:
        callers |= found
    inline(model, lambda function: (function.domain, function.name) in callers)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _prepare_calls(model: ModelProto, chosen: set[tuple[str, str, str]]) -> None:
    """onnx-ir wants one version of each opset, all outputs named, and no input as an output."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    versions: dict[str, int] = {}
    for holder in (model, *(f for key, f in functions.items() if key in chosen)):
        for entry in holder.opset_import:
            entry.domain = _domain(entry.domain)
            entry.version = versions.setdefault(entry.domain, entry.version)
    for function in (f for key, f in functions.items() if key in chosen):
        for index, name in enumerate(function.output):
            if name in function.input:
                function.output[index] = f"{name}.returned.{index}"
                function.node.append(helper.make_node("Identity", [name], [function.output[index]]))
    nodes = (node for holder in (model.graph, *model.functions) for node in all_nodes(holder.node))
    for number, call in enumerate(nodes):
        if (key := (call.domain, call.op_type, call.overload)) in chosen and key in functions:
            names = [*call.output, *[""] * (len(functions[key].output) - len(call.output))]
            call.output[:] = [name or f"unused.{number}.{i}" for i, name in enumerate(names)]
