"""Rules for elementwise arithmetic, with broadcasting."""

import math

import numpy as np

from arctune.autodiff.registry import Call, register_rule
from arctune.autodiff.rules.common import masked, scaled, unbroadcast
from arctune.graph.builder import Builder, Operand

# Ops whose results do not change with a small change of their inputs.
PIECEWISE_CONSTANT = (
    *("Shape", "Size", "ConstantOfShape", "EyeLike", "Range", "NonZero", "ArgMax", "ArgMin"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"),
    *("Not", "And", "Or", "Xor", "Sign", "Floor", "Ceil", "Round", "Hardmax"),
    *("RandomNormalLike", "RandomUniformLike", "Bernoulli"),
)


def no_gradient(b: Builder, call: Call) -> list[str]:
    return []


for _op in PIECEWISE_CONSTANT:
    register_rule(_op, inputs=[])(no_gradient)


def _to_input(b: Builder, call: Call, position: int, gradient: str) -> str:
    return unbroadcast(b, gradient, b.shape(call.inputs[position]))


@register_rule("Add")
@register_rule("Sum")
def add(b: Builder, call: Call) -> list[str | None]:
    positions = range(len(call.inputs))
    return [_to_input(b, call, i, call.dy) if i in call.wanted else None for i in positions]


@register_rule("Mean")
def mean(b: Builder, call: Call) -> list[str | None]:
    return [term and scaled(b, term, 1 / len(call.inputs)) for term in add(b, call)]


@register_rule("Sub")
def sub(b: Builder, call: Call) -> list[str | None]:
    left, right = add(b, call)
    return [left, right and b.op("Neg", right)]


@register_rule("Mul")
def mul(b: Builder, call: Call) -> list[str | None]:
    return [
        _to_input(b, call, i, b.op("Mul", call.dy, other)) if i in call.wanted else None
        for i, other in enumerate(call.inputs[::-1])
    ]


@register_rule("Div")
def div(b: Builder, call: Call) -> list[str | None]:
    share = b.op("Div", call.dy, call.inputs[1])
    top = _to_input(b, call, 0, share) if 0 in call.wanted else None
    if 1 not in call.wanted:
        return [top]
    return [top, b.op("Neg", _to_input(b, call, 1, b.op("Mul", share, call.y)))]


@register_rule("Pow")
def power(b: Builder, call: Call) -> list[str | None]:
    x, exponent = call.inputs
    results: list[str | None] = [None, None]
    if 0 in call.wanted:
        value = b.value(exponent)
        if value is not None and value.size == 1 and value.item() == 2 and 1 not in call.wanted:
            slope = b.op("Add", x, x)
        else:
            # An exponent of 0 stays 0, so that its slope at x = 0 is 0 * 1 and not 0 * inf.
            p = b.cast(exponent, b.dtype(x))
            slope = b.op("Mul", p, b.op("Pow", x, b.op("Sub", p, b.op("Abs", b.op("Sign", p)))))
        results[0] = _to_input(b, call, 0, b.op("Mul", call.dy, slope))
    if 1 in call.wanted:
        log = b.op("Log", b.op("Where", b.op("Greater", b.op("Abs", x), 0), x, 1))
        gradient = _to_input(b, call, 1, b.op("Mul", b.op("Mul", call.dy, call.y), log))
        results[1] = b.cast(gradient, b.dtype(exponent))
    return results


@register_rule("Max")
@register_rule("Min")
def extremum(b: Builder, call: Call) -> list[str | None]:
    """Inputs that tie share the gradient equally."""
    hits = [b.cast(b.op("Equal", x, call.y), b.dtype(call.y)) for x in call.inputs]
    share = b.op("Div", call.dy, b.op("Sum", *hits))
    return [
        _to_input(b, call, i, b.op("Mul", share, hit)) if i in call.wanted else None
        for i, hit in enumerate(hits)
    ]


@register_rule("Where", inputs=[1, 2])
def where(b: Builder, call: Call) -> list[str | None]:
    branches: dict[int, list[Operand]] = {1: [call.dy, 0], 2: [0, call.dy]}
    return [
        _to_input(b, call, i, b.op("Where", call.x, *branches[i])) if i in call.wanted else None
        for i in range(3)
    ]


@register_rule("Clip", inputs=[0])
def clip(b: Builder, call: Call) -> list[str]:
    """The gradient passes wherever the input was left as it was, the bounds included."""
    return [masked(b, call.dy, b.op("Equal", call.x, call.y))]


@register_rule("Neg")
def neg(b: Builder, call: Call) -> list[str]:
    return [b.op("Neg", call.dy)]


@register_rule("Abs")
def absolute(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, b.op("Sign", call.x))]


@register_rule("Reciprocal")
def reciprocal(b: Builder, call: Call) -> list[str]:
    return [b.op("Neg", b.op("Mul", b.op("Mul", call.dy, call.y), call.y))]


@register_rule("Sqrt")
def sqrt(b: Builder, call: Call) -> list[str]:
    return [b.op("Div", call.dy, b.op("Add", call.y, call.y))]


@register_rule("Exp")
def exp(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, call.y)]


@register_rule("Log")
def log(b: Builder, call: Call) -> list[str]:
    return [b.op("Div", call.dy, call.x)]


@register_rule("Sin")
def sin(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.dy, b.op("Cos", call.x))]


@register_rule("Cos")
def cos(b: Builder, call: Call) -> list[str]:
    return [b.op("Neg", b.op("Mul", call.dy, b.op("Sin", call.x)))]


@register_rule("Asin")
def asin(b: Builder, call: Call) -> list[str]:
    """1 / sqrt(1 - x²). The root is floored at 1e-3, as in MarginCrossEntropyGrad, for x = ±1."""
    square = b.op("Mul", b.op("Sub", 1, call.x), b.op("Add", 1, call.x))
    return [b.op("Div", call.dy, b.op("Sqrt", b.op("Max", square, 1e-6)))]


@register_rule("Acos")
def acos(b: Builder, call: Call) -> list[str]:
    return [b.op("Neg", *asin(b, call))]


@register_rule("Atan")
def atan(b: Builder, call: Call) -> list[str]:
    return [b.op("Div", call.dy, b.op("Add", b.op("Mul", call.x, call.x), 1))]


@register_rule("Erf")
def erf(b: Builder, call: Call) -> list[str]:
    """2 / sqrt(π) · exp(-x²), with the factor inside the exponential."""
    exponent = b.op("Sub", math.log(2 / np.sqrt(np.pi)), b.op("Mul", call.x, call.x))
    return [b.op("Mul", call.dy, b.op("Exp", exponent))]
