"""Rewriting arctune nodes into the form that TensorRT's ONNX parser passes on whole."""

import onnx
from onnx import TensorProto, helper

from arctune.errors import InputError
from arctune.graph import domains, passes, storage
from arctune.graph.nodes import all_nodes, keep
from arctune.ops import DOMAIN
from arctune.tensorrt.fields import mask_of, op_table

Model = storage.Model | bytes


def prepare_model(model: Model, *, in_place: bool = False) -> onnx.ModelProto:
    """Returns a copy for trtexec and TensorRT's parser. `build_engine` does this by itself.

    The parser takes no skipped tensor, and cuts integer attributes to 32 bits. The copy says in
    attributes which tensors each node has, and gives large integers as text. It is for TensorRT
    only. Large weights in external files stay there.

    Args:
        in_place: The optimiser ops write to their inputs. The builder then needs the preview
            feature ALIASED_PLUGIN_IO_10_03.
    """
    if isinstance(model, bytes):
        result = storage.parse(model, "The data")
    else:
        result = storage.as_model(model, weights=False)
    _refuse_float64(result.graph)
    keep(result.functions, lambda function: function.domain != DOMAIN)
    # Within a function, the parser takes our Softmax for its own whatever the attributes say.
    passes.inline_callers(result, DOMAIN)
    if nodes := arctune_nodes(result):
        domains.add_import(result, DOMAIN)
    for node in nodes:
        _rewrite(node, in_place)
    return result


def arctune_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(model.graph.node) if node.domain == DOMAIN]


def _refuse_float64(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            raise InputError(
                f"TensorRT has no float64, and {value.name!r} is of that type. Export the model "
                "in float32, or run it with ONNX Runtime."
            )


def _rewrite(node: onnx.NodeProto, in_place: bool) -> None:
    op = op_table().get(node.op_type)
    if op is None:
        raise InputError(
            f"This arctune has no op {node.op_type!r}; its ops are {', '.join(op_table())}. "
            "Upgrade arctune."
        )
    given = {attribute.name: attribute for attribute in node.attribute}
    # The parser warns about every attribute that is left out, so the defaults are written too.
    values = {
        attribute["name"]: (float if attribute["is_real"] else int)(attribute["default"])
        for attribute in op["attributes"]
        if attribute["name"] not in given
    }
    if "plugin_inputs" not in given:  # else it was prepared before, and its gaps are closed
        for side, names in (("inputs", node.input), ("outputs", node.output)):
            _check_tensors(op, side, list(names))
            values[f"plugin_{side}"] = mask_of(names)
            names[:] = [name for name in names if name]
    values["plugin_in_place"] = int(in_place and op["updates_state"])

    for name, value in {**values, "plugin_namespace": DOMAIN}.items():
        given[name] = helper.make_attribute(name, value)
    for name, attribute in given.items():
        if attribute.type == attribute.INT and not -(2**31) <= attribute.i < 2**31:
            given[name] = helper.make_attribute(name, str(attribute.i))
    del node.attribute[:]
    node.attribute.extend(given.values())


def _check_tensors(op: dict, side: str, names: list[str]) -> None:
    if any(names[len(op[side]) :]):
        raise InputError(f"{op['name']}: expected at most {len(op[side])} {side}, got {len(names)}")
    for position, tensor in enumerate(op[side]):
        if not tensor["optional"] and not any(names[position : position + 1]):
            raise InputError(f"{op['name']}: {tensor['name']}: expected a tensor, got none")
