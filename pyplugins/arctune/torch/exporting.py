"""Each operator as an arctune node, for both of PyTorch's ONNX exporters."""

from typing import Any

import torch
from torch.onnx import symbolic_helper

from arctune.ops.node import DOMAIN, VERSION, plugin_attributes
from arctune.ops.signatures import check_attribute_values
from arctune.torch.table import Operator


def exported(operator: Operator, *arguments: Any) -> Any:
    """For `dynamo=True`: PyTorch's placeholder for an arbitrary node."""
    inputs, attributes, count = _node(operator, arguments)
    shapes, dtypes = zip(*operator.layouts(inputs[0].shape, inputs[0].dtype, count), strict=True)
    results = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{operator.op_type}",
        inputs,
        attributes,
        dtypes=dtypes,
        shapes=shapes,
        version=VERSION,
    )
    # The placeholder's results claim to be on the CPU.
    return operator.returned([result.to(inputs[0].device) for result in results])


def traced(operator: Operator, graph: Any, *values: Any) -> Any:
    """For `dynamo=False`: the symbolic function."""
    tensors = len(operator.signature.inputs)
    arguments = [None if symbolic_helper._is_none(x) else x for x in values[:tensors]]
    arguments += [symbolic_helper._parse_arg(x, "t").item() for x in values[tensors:]]
    inputs, attributes, count = _node(operator, arguments)
    suffixes = {float: "f", int: "i", str: "s"}
    results = graph.op(
        f"{DOMAIN}::{operator.op_type}",
        *values[: len(inputs)],
        outputs=count,
        **{f"{name}_{suffixes[type(value)]}": value for name, value in attributes.items()},
    )
    results = list(results) if count > 1 else [results]
    first = inputs[0].type()
    if first.dtype() is not None and (shape := first.varyingSizes()) is not None:
        layouts = operator.layouts(shape, first.dtype(), count)
        for result, (sizes, dtype) in zip(results, layouts, strict=True):
            result.setType(first.with_dtype(dtype).with_sizes(list(sizes)))
    return results + [None] * (len(operator.signature.outputs) - count)


def _node(operator: Operator, arguments: Any) -> tuple[list, dict[str, Any], int]:
    inputs, attributes, count = operator.split(arguments)
    check_attribute_values(operator.op_type, attributes)
    inputs = list(inputs)
    while inputs[-1] is None:
        inputs.pop()
    outputs = operator.signature.outputs[:count]
    return inputs, attributes | plugin_attributes(operator.op_type, outputs), count
