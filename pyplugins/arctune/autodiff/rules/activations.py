"""Rules for activation functions."""

from arctune.autodiff.registry import Call, register_rule
from arctune.autodiff.rules.common import masked, scaled, summed, unbroadcast
from arctune.graph.builder import Builder, Operand

_SAME_VALUES = ("Cast", "Dropout", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@register_rule("Relu")
def relu(b: Builder, call: Call) -> list[str]:
    if call.device == "cpu":  # Where Sign is not vectorised.
        return [masked(b, call.dy, b.op("Greater", call.y, 0))]
    return [b.op("Mul", call.dy, b.op("Sign", call.y))]


def _leaky(b: Builder, call: Call, slope: Operand) -> tuple[str, str]:
    """The input's gradient, and the part of dy that falls where x <= 0."""
    above = masked(b, call.dy, b.op("Greater", call.x, 0))
    below = b.op("Sub", call.dy, above)
    return b.op("Add", above, b.op("Mul", below, slope)), below


@register_rule("LeakyRelu")
def leaky_relu(b: Builder, call: Call) -> list[str]:
    return [_leaky(b, call, call.attr("alpha", 0.01))[0]]


@register_rule("PRelu")
def prelu(b: Builder, call: Call) -> list[str]:
    x, slope = call.inputs
    dx, below = _leaky(b, call, slope)
    if 1 not in call.wanted:
        return [dx]
    return [dx, unbroadcast(b, b.op("Mul", below, x), b.shape(slope))]


@register_rule("Elu")
def elu(b: Builder, call: Call) -> list[str]:
    return [_leaky(b, call, b.op("Add", call.y, call.attr("alpha", 1.0)))[0]]


@register_rule("Sigmoid")
def sigmoid(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, b.op("Mul", call.y, b.op("Sub", 1, call.y)))]


@register_rule("Tanh")
def tanh(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, b.op("Sub", 1, b.op("Mul", call.y, call.y)))]


@register_rule("Softplus")
def softplus(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, b.op("Sigmoid", call.x))]


def _on_ramp(b: Builder, gate: str) -> str:
    """1 where a hard sigmoid's result is strictly between 0 and 1, else 0."""
    return b.op("Sign", b.op("Mul", gate, b.op("Sub", 1, gate)))


@register_rule("HardSigmoid")
def hard_sigmoid(b: Builder, call: Call) -> list[str]:
    return [scaled(b, b.op("Mul", call.dy, _on_ramp(b, call.y)), call.attr("alpha", 0.2))]


@register_rule("HardSwish")
def hard_swish(b: Builder, call: Call) -> list[str]:
    """y = x · gate, so the slope is gate + x / 6 on the ramp and gate elsewhere."""
    gate = b.op("HardSigmoid", call.x, alpha=1 / 6, beta=0.5)
    ramp = b.op("Mul", _on_ramp(b, gate), b.op("Sub", gate, 0.5))
    return [b.op("Mul", call.dy, b.op("Add", gate, ramp))]


@register_rule("Softmax")
def softmax(b: Builder, call: Call) -> list[str]:
    """A row that is all -inf gives NaN. Where the model replaces that row, its gradient is 0."""
    y = b.op("Where", b.op("IsNaN", call.y), 0, call.y) if _is_replaced(b, call.y) else call.y
    inner = summed(b, b.op("Mul", call.dy, y), [call.attr("axis", -1)])
    return [b.op("Mul", y, b.op("Sub", call.dy, inner))]


def _is_replaced(b: Builder, name: str) -> bool:
    """Whether a Where chooses between the value and another."""
    forms = {name}
    for node in b.nodes:
        if node.op_type == "Where" and not forms.isdisjoint(node.input[1:]):
            return True
        if node.op_type in _SAME_VALUES and node.input[0] in forms:
            forms.add(node.output[0])
    return False


@register_rule("LogSoftmax")
def log_softmax(b: Builder, call: Call) -> list[str]:
    total = summed(b, call.dy, [call.attr("axis", -1)])
    return [b.op("Sub", call.dy, b.op("Mul", b.op("Exp", call.y), total))]
