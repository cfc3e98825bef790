"""Registers every op with `torch.library`, as `torch.ops.arctune.<name>`.

The overload `exported` is what `torch.export` records. It stands for the op itself until the ONNX
exporter decomposes it, which is how that exporter gets an arctune node with no translation table.
"""

from functools import partial
from typing import Any

import torch

from arctune.torch import exporting, kernels
from arctune.torch.table import OPERATORS, Operator, snake_case

_DEVICES = ("cpu", "cuda")
_OLDEST_OPSET = 9
_exported_overloads = torch.library.Library("arctune", "FRAGMENT")


def apply(op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    """Returns the op's output, or a tuple of all its outputs, of which `outputs` are computed."""
    operator = OPERATORS[op_type]
    overloads = getattr(torch.ops.arctune, _NAMES[op_type])
    op = overloads.exported if torch.compiler.is_exporting() else overloads.default
    return op(*inputs, *_attribute_values(operator, attributes), outputs)


def update(op_type: str, *inputs: Any, outputs: int, **attributes: Any) -> None:
    """Runs an update in place. An exported graph has the pure op, and copies its results."""
    operator = OPERATORS[op_type]
    with torch.no_grad():
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            call = operator.call((*inputs, *_attribute_values(operator, attributes), outputs))
            results = apply(op_type, *inputs, outputs=outputs, **attributes)
            for place, result in zip(call.replaced(), results, strict=False):
                call.inputs[place].copy_(result)
        else:
            op = getattr(torch.ops.arctune, f"{_NAMES[op_type]}_").default
            op(*inputs, *_attribute_values(operator, attributes), outputs)


def _attribute_values(operator: Operator, given: dict[str, Any]) -> list[Any]:
    if not torch.compiler.is_compiling():  # clearer than the schema's complaint
        own = {name: given[name] for name in given if name in operator.op.attributes}
        given = given | operator.op.typed(own)
    return [given.get(name, default) for name, default in operator.attributes.items()]


def _register(operator: Operator) -> None:
    name, schema = operator.name, operator.schema()

    def fake(*arguments: Any) -> Any:
        call = operator.call(arguments)
        return call.returned(call.allocate())

    def exported(*arguments: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            return exporting.exported(operator.call(arguments))
        return getattr(torch.ops.arctune, name).default(*arguments)

    torch.library.custom_op(
        f"arctune::{name}",
        lambda *arguments: kernels.compute(operator.call(arguments)),
        mutates_args=(),
        device_types=_DEVICES,
        schema=schema,
    ).register_fake(fake)
    _exported_overloads.define(f"{name}.exported{schema}")
    _exported_overloads.impl(f"{name}.exported", exported, "CompositeImplicitAutograd")
    torch.onnx.register_custom_op_symbolic(
        f"arctune::{name}", partial(exporting.traced, operator), _OLDEST_OPSET
    )
    if operator.state:
        torch.library.custom_op(
            f"arctune::{name}_",
            lambda *arguments: kernels.update(operator.call(arguments)),
            mutates_args=[snake_case(name) for name in operator.state],
            device_types=_DEVICES,
            schema=operator.schema(in_place=True),
        )


_NAMES = {op_type: operator.name for op_type, operator in OPERATORS.items()}
for _operator in OPERATORS.values():
    _register(_operator)
