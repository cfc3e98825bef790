"""Rules for Conv and ConvTranspose."""

from arctune.autodiff.registry import Call, NoRuleError, register_rule
from arctune.autodiff.rules.common import channel_sum, static
from arctune.autodiff.rules.filters import filter_gradient
from arctune.autodiff.rules.windows import spread, window_of
from arctune.graph.builder import Builder


@register_rule("Conv")
def conv(b: Builder, call: Call) -> list[str | None]:
    x, weight = call.inputs[:2]
    shape = static(b.shape(weight), "a filter")
    window, groups = window_of(b, call, shape[2:]), call.attr("group", 1)
    results: list[str | None] = [None, None, None]
    if 0 in call.wanted:
        results[0] = spread(b, call.dy, weight, window, groups, b.shape(x))
    if 1 in call.wanted:
        results[1] = filter_gradient(b, x, call.dy, shape, window, groups, call.device)
    if 2 in call.wanted:
        results[2] = channel_sum(b, call.dy)
    return results


@register_rule("ConvTranspose")
def conv_transpose(b: Builder, call: Call) -> list[str | None]:
    """The op is Conv's input gradient, so its own gradients are Conv's with x and y exchanged."""
    if call.attr("output_shape") or call.attr("auto_pad", "NOTSET").startswith("SAME"):
        raise NoRuleError("without explicit pads")
    x, weight = call.inputs[:2]
    shape = static(b.shape(weight), "a filter")
    window, groups = window_of(b, call, shape[2:]), call.attr("group", 1)
    results: list[str | None] = [None, None, None]
    if 0 in call.wanted:
        results[0] = b.op(
            "Conv",
            call.dy,
            weight,
            group=groups,
            strides=window.strides,
            dilations=window.dilations,
            pads=window.before + window.after,
        )
    if 1 in call.wanted:
        results[1] = filter_gradient(b, call.dy, x, shape, window, groups, call.device)
    if 2 in call.wanted:
        results[2] = channel_sum(b, call.dy)
    return results
