"""Rules for normalization layers."""

import numpy as np

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import channel_sum, per_channel, summed, unbroadcast, widened
from arctune.autodiff.rules.reductions import quotient_or_zero
from arctune.graph.builder import Builder


def inverse_deviation(b: Builder, variance: str, epsilon: float) -> str:
    return b.op("Reciprocal", b.op("Sqrt", b.op("Add", widened(b, variance), epsilon)))


@register_rule("BatchNormalization", inputs=[0, 1, 2])
def batch_normalization(b: Builder, call: Call) -> list[str | None]:
    """With frozen statistics: y = (x - mean) * scale / sqrt(variance + epsilon) + bias."""
    if call.attr("training_mode"):
        raise NoRuleError("in training mode")
    x, scale, bias, mean, variance = call.inputs
    dtype, rank = b.dtype(x), b.rank(x)
    inverse = inverse_deviation(b, variance, call.attr("epsilon", 1e-5))
    gain = b.cast(b.op("Mul", b.cast(scale, b.dtype(inverse)), inverse), dtype)
    centred = b.op("Sub", x, per_channel(b, b.cast(mean, dtype), rank))
    moment = b.cast(channel_sum(b, b.op("Mul", call.dy, centred)), b.dtype(inverse))
    return [
        b.op("Mul", call.dy, per_channel(b, gain, rank)),
        b.cast(b.op("Mul", moment, inverse), b.dtype(scale)),
        b.cast(channel_sum(b, call.dy), b.dtype(bias)),
    ]


def _standardized(b: Builder, x: str, axes: list[int], epsilon: float) -> tuple[str, str]:
    """`x` with mean 0 and variance 1 over its last axes, and 1 / its deviation."""
    sizes = b.shape(x)[axes[0] :]
    # LayerNormalization does this in one pass, but returns its statistics in float32.
    if b.dtype(x) != np.float64 and all(isinstance(size, int) for size in sizes):
        ones = b.op("Expand", b.const(1, b.dtype(x)), b.sizes(sizes))
        unit, _, inverse = b.multi(
            "LayerNormalization", [x, ones], 3, axis=axes[0], epsilon=epsilon
        )
    else:
        wide = widened(b, x)
        centred = b.op("Sub", wide, b.op("ReduceMean", wide, axes))
        variance = b.op("ReduceMean", b.op("Mul", centred, centred), axes)
        inverse = inverse_deviation(b, variance, epsilon)
        unit = b.op("Mul", centred, inverse)
    return b.cast(unit, b.dtype(x)), b.cast(inverse, b.dtype(x))


def _normalization(b: Builder, call: Call, scale: str, axis: int) -> tuple[str, str]:
    """The gradients of x and scale: dx = (g - mean(g) - unit * mean(g * unit)) / deviation."""
    axes = list(range(axis, b.rank(call.x)))
    unit, inverse = _standardized(b, call.x, axes, call.attr("epsilon", 1e-5))
    g = b.op("Mul", call.dy, scale)
    along = b.op("Mul", unit, b.op("ReduceMean", b.op("Mul", g, unit), axes))
    dx = b.op("Mul", b.op("Sub", b.op("Sub", g, b.op("ReduceMean", g, axes)), along), inverse)
    return dx, unbroadcast(b, b.op("Mul", call.dy, unit), b.shape(scale))


@register_rule("LayerNormalization")
def layer_normalization(b: Builder, call: Call) -> list[str | None]:
    bias = call.input(2)
    dx, d_scale = _normalization(b, call, call.inputs[1], call.attr("axis", -1) % b.rank(call.x))
    return [dx, d_scale, bias and unbroadcast(b, call.dy, b.shape(bias))]


@register_rule("InstanceNormalization")
def instance_normalization(b: Builder, call: Call) -> list[str]:
    scale = call.inputs[1]
    dx, d_scale = _normalization(b, call, per_channel(b, scale, b.rank(call.x)), 2)
    return [dx, b.reshape(d_scale, b.shape(scale)), channel_sum(b, call.dy)]


@register_rule("LpNormalization")
def lp_normalization(b: Builder, call: Call) -> list[str]:
    """dx = (dy - d(norm)/dx * sum(dy * y)) / norm."""
    axes = [call.attr("axis", -1)]
    direction = b.op("Sign", call.x) if call.attr("p", 2) == 1 else call.y
    norm = summed(b, b.op("Mul", call.x, direction), axes)
    along = b.op("Mul", direction, summed(b, b.op("Mul", call.dy, call.y), axes))
    return [quotient_or_zero(b, b.op("Sub", call.dy, along), norm)]
