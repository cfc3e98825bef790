"""Each operator as an arctune node, for both of PyTorch's ONNX exporters."""

from typing import Any

import torch
from torch.onnx import symbolic_helper

from arctune.errors import InputError
from arctune.ops.node import DOMAIN, VERSION, plugin_attributes
from arctune.torch.table import Call, Operator


def exported(call: Call) -> Any:
    """For `dynamo=True`: PyTorch's placeholder for an arbitrary node."""
    inputs, attributes = _node(call)
    shapes, dtypes = zip(*call.output_layouts(), strict=True)
    results = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{call.op.name}",
        inputs,
        attributes,
        dtypes=dtypes,
        shapes=shapes,
        version=VERSION,
    )
    # The placeholder's results claim to be on the CPU.
    return call.returned([result.to(inputs[0].device) for result in results])


def traced(operator: Operator, graph: Any, *values: Any) -> Any:
    """For `dynamo=False`: the symbolic function."""
    if operator.op.variadic:
        raise InputError(f"{operator.op.name}: export a variadic op with dynamo=True")
    tensors = len(operator.op.inputs)
    arguments = [None if symbolic_helper._is_none(x) else x for x in values[:tensors]]
    arguments += [symbolic_helper._parse_arg(x, "t").item() for x in values[tensors:]]
    call = operator.call(arguments)
    inputs, attributes = _node(call)
    suffixes = {float: "f", int: "i", str: "s"}
    results = graph.op(
        f"{DOMAIN}::{call.op.name}",
        *values[: len(inputs)],
        outputs=call.outputs,
        **{f"{name}_{suffixes[type(value)]}": value for name, value in attributes.items()},
    )
    results = list(results) if call.outputs > 1 else [results]
    if (first := inputs[0].type()).dtype() is not None:
        types = [None if x is None else x.type() for x in inputs]
        layouts = call.layouts([kind and (kind.varyingSizes(), kind.dtype()) for kind in types])
        for result, (sizes, dtype) in zip(results, layouts, strict=True):
            if sizes is not None:
                result.setType(first.with_dtype(dtype).with_sizes(list(sizes)))
    return results + [None] * (len(call.op.outputs) - call.outputs)


def _node(call: Call) -> tuple[list, dict[str, Any]]:
    call.op.check_values(call.attributes)
    inputs = list(call.inputs)
    while inputs[-1] is None:
        inputs.pop()
    outputs = list(call.op.outputs)[: call.outputs]
    return inputs, call.attributes | plugin_attributes(call.op, outputs, call.attributes)
