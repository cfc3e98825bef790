"""Setting a model's weights aside: ONNX's passes serialise a model, which stops at 2 GiB."""

import math

from onnx import ModelProto, TensorProto, helper

from arctune.errors import InputError
from arctune.graph.nodes import all_nodes

SMALL = 1024  # elements; constants up to this size are read as a matter of course

_PACKED_BITS = {
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "UINT4", "FLOAT4E2M1"), 4),
    **dict.fromkeys(("FLOAT6E2M3", "FLOAT6E3M2"), 6),
}


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def is_large(tensor: TensorProto, small: int = SMALL) -> bool:
    return math.prod(tensor.dims) > small


def byte_size(tensor: TensorProto) -> int:
    """What a tensor's values take, found without reading them."""
    if tensor.data_type not in helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise InputError(f"The tensor '{tensor.name}' is damaged: it has no valid type or shape.")
    bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type))
    bits = bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def without_weights(
    model: ModelProto, small: int = SMALL, *, keep_inputs: bool = False
) -> tuple[ModelProto, list[TensorProto]]:
    """A copy whose last inputs stand for the large or external initializers, and those tensors.

    The copy has the graph, functions and opsets, with the standard domain spelled "". An
    initializer that is also an input is taken as a constant or, with `keep_inputs`, as an input
    whose value is unknown.
    """
    source = model.graph
    light = ModelProto(
        ir_version=max(model.ir_version, 8),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph = light.graph
    graph.name = source.name or "graph"
    for field in ("node", "output", "value_info", "sparse_initializer"):
        getattr(graph, field).extend(getattr(source, field))
    # Before IR version 4, all initializers are listed as inputs, and none can be overridden.
    overridable = keep_inputs and model.ir_version >= 4
    constant = set() if overridable else {tensor.name for tensor in source.initializer}
    graph.input.extend(value for value in source.input if value.name not in constant)
    given = {value.name for value in graph.input}
    weights = []
    for tensor in (tensor for tensor in source.initializer if tensor.name not in given):
        if is_large(tensor, small) or is_external(tensor):
            weights.append(tensor)
        else:
            graph.initializer.append(tensor)
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights)
    for holder in (graph, *light.functions):
        for item in (*all_nodes(holder.node), *getattr(holder, "opset_import", light.opset_import)):
            if item.domain == "ai.onnx":
                item.domain = ""
    return light, weights
