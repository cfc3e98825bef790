"""Rewriting arctune nodes into the form that TensorRT's ONNX parser passes on whole."""

import onnx
from onnx import TensorProto

from arctune.errors import InputError
from arctune.graph import domains, passes, storage
from arctune.graph.nodes import all_nodes, keep
from arctune.ops import DOMAIN
from arctune.tensorrt.fields import prepare_node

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
        prepare_node(node, in_place)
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
