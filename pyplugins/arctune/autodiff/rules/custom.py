"""Rules for arctune's own ops, through their Grad ops."""

from typing import Any

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.graph.builder import Builder
from arctune.graph.nodes import attributes
from arctune.ops import DOMAIN


def _attributes(call: Call) -> dict[str, Any]:
    """The op's own attributes, without those that serve TensorRT and portable bodies."""
    given = attributes(call.node).items()
    return {key: value for key, value in given if not key.startswith(("plugin_", "accumulator"))}


@register_rule("Softmax", domain=DOMAIN)
def softmax(b: Builder, call: Call) -> list[str]:
    return [b.op("SoftmaxGrad", call.y, call.dy, domain=DOMAIN, axis=call.attr("axis", -1))]


@register_rule("CrossEntropy", domain=DOMAIN, inputs=[0])
@register_rule("MarginCrossEntropy", domain=DOMAIN, inputs=[0])
def loss(b: Builder, call: Call) -> list[str]:
    op = f"{call.node.op_type}Grad"
    return [b.op(op, *call.inputs, call.dy, domain=DOMAIN, **_attributes(call))]


@register_rule("ShuffleBatch", domain=DOMAIN, inputs=[0])
def shuffle_batch(b: Builder, call: Call) -> list[str]:
    order = call.node.output[1] if len(call.node.output) > 1 else ""
    if not order:
        raise NoRuleError("without its ShuffleIdx output")
    return [b.op("ShuffleBatchGrad", call.dy, order, domain=DOMAIN)]
