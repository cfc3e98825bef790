"""What an exported graph needs before it can train. None of it changes a result."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from arctune import runtime


def prepare_for_training(model: ir.Model) -> None:
    _fold_resized_weights(model)
    _floor_roots(model.graph)
    _name_by_module(model.graph)


def _fold_resized_weights(model: ir.Model) -> None:
    """Positions that every run would resize, as DINOv2's, become a weight of the size in use."""
    graph = model.graph
    fixed = set(graph.initializers.values())
    for node in list(graph):
        if not fixed.issuperset(value for value in node.inputs if value is not None):
            continue
        fixed.update(node.outputs)
        if node.op_type == "Resize":
            part = ir.convenience.extract(graph, inputs=[], outputs=node.outputs)
            proto = ir.to_proto(ir.Model(part, ir_version=model.ir_version))
            (result,) = runtime.create_session(proto, kernels=False).run(None, {})
            name = f"{node.outputs[0].name}.weight"
            weight = ir.val(name, const_value=ir.tensor(result, name=name))
            graph.register_initializer(weight)
            node.outputs[0].replace_all_uses_with(weight)
    RemoveUnusedNodesPass()(model)


def _floor_roots(graph: ir.Graph) -> None:
    """A constant channel's deviation has a gradient of 0 in PyTorch, and Sqrt's is infinite."""
    for node in list(graph):
        x = node.inputs[0] if node.op_type == "Sqrt" else None
        source = x and x.dtype == ir.DataType.FLOAT and x.producer()
        if source and source.op_type != "Add":  # which adds an epsilon
            floor = ir.node("Constant", [], {"value_float": 1e-30})
            floored = ir.node("Max", [x, floor.outputs[0]])
            graph.insert_before(node, [floor, floored])
            node.replace_input_with(0, floored.outputs[0])


def _name_by_module(graph: ir.Graph) -> None:
    """Names nodes for --tune-weights, and drops the exporter's notes, which hold local paths."""
    for number, node in enumerate(graph.all_nodes()):
        # As in "['', 'model', 'model.layer.0', 'linear']", where the last is the op.
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
        node.name = "/".join([*scopes[-2:-1], f"{node.op_type}_{number}"])
        node.metadata_props.clear()
    graph.metadata_props.clear()
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*made, *graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
