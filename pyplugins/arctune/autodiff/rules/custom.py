"""Rules for arctune's own ops, through their Grad ops."""

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.graph.builder import Builder
from arctune.graph.nodes import attributes
from arctune.ops import DOMAIN
from arctune.ops.table import OPS, gradient_op


def through_gradient_op(b: Builder, call: Call) -> list[str]:
    op = OPS[call.node.op_type]
    gradient = gradient_op(op)
    assert gradient
    tensors = dict(zip(op.inputs, call.inputs, strict=False))
    tensors.update(zip(op.outputs, call.node.output, strict=False))
    tensors[f"d{next(iter(op.outputs))}"] = call.dy
    for name in gradient.inputs:
        if not tensors.get(name) and name not in gradient.optional:
            raise NoRuleError(f"without its {name} {'input' if name in op.inputs else 'output'}")
    given = {k: v for k, v in attributes(call.node).items() if k in gradient.attributes}
    inputs = (tensors.get(name, "") for name in gradient.inputs)
    return [b.op(gradient.name, *inputs, domain=DOMAIN, **given)]


for _op in filter(gradient_op, OPS.values()):
    register_rule(_op.name, domain=DOMAIN, inputs=[0])(through_gradient_op)
