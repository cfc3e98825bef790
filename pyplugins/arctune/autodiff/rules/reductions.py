"""Rules for reductions."""

from arctune.autodiff.registry import Call, register_rule
from arctune.autodiff.rules.common import constant, divided_by_count, expanded, summed
from arctune.graph.builder import Builder


def _axes(b: Builder, call: Call) -> list[int]:
    rank = b.rank(call.x)
    if call.node.op_type.startswith("Global"):
        return list(range(2, rank))
    given = call.input(1)
    axes = [int(axis) % rank for axis in constant(b, given, "axes").flat] if given else []
    return axes or ([] if call.attr("noop_with_empty_axes") else list(range(rank)))


def _kept(b: Builder, call: Call, reduced: str) -> str:
    """A value shaped like the output, with the reduced axes in place."""
    axes = _axes(b, call)
    return b.op("Unsqueeze", reduced, axes) if axes and not call.attr("keepdims", 1) else reduced


def quotient_or_zero(b: Builder, dy: str, norm: str) -> str:
    """dy / norm, and 0 where the norm is 0."""
    return b.op("Where", b.op("Equal", norm, 0), 0, b.op("Div", dy, norm))


@register_rule("ReduceSum", inputs=[0])
def reduce_sum(b: Builder, call: Call) -> list[str]:
    return [expanded(b, _kept(b, call, call.dy), b.shape(call.x))]


@register_rule("ReduceMean", inputs=[0])
@register_rule("GlobalAveragePool")
def reduce_mean(b: Builder, call: Call) -> list[str]:
    shape = b.shape(call.x)
    share = divided_by_count(b, call.dy, [shape[axis] for axis in _axes(b, call)])
    return [expanded(b, _kept(b, call, share), shape)]


@register_rule("ReduceMax", inputs=[0])
@register_rule("ReduceMin", inputs=[0])
@register_rule("GlobalMaxPool")
def reduce_extremum(b: Builder, call: Call) -> list[str]:
    """Entries that tie share the gradient equally."""
    hits = b.cast(b.op("Equal", call.x, _kept(b, call, call.y)), b.dtype(call.x))
    share = b.op("Div", _kept(b, call, call.dy), summed(b, hits, _axes(b, call)))
    return [b.op("Mul", hits, share)]


@register_rule("ReduceL1", inputs=[0])
def reduce_l1(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", b.op("Sign", call.x), _kept(b, call, call.dy))]


@register_rule("ReduceL2", inputs=[0])
def reduce_l2(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.x, _kept(b, call, quotient_or_zero(b, call.dy, call.y)))]


@register_rule("ReduceSumSquare", inputs=[0])
def reduce_sum_square(b: Builder, call: Call) -> list[str]:
    return [b.op("Mul", call.x, _kept(b, call, b.op("Add", call.dy, call.dy)))]


@register_rule("ReduceLogSumExp", inputs=[0])
def reduce_log_sum_exp(b: Builder, call: Call) -> list[str]:
    weights = b.op("Exp", b.op("Sub", call.x, _kept(b, call, call.y)))
    return [b.op("Mul", weights, _kept(b, call, call.dy))]


@register_rule("CumSum", inputs=[0])
def cumulative_sum(b: Builder, call: Call) -> list[str]:
    reverse, exclusive = 1 - call.attr("reverse", 0), call.attr("exclusive")
    return [b.op("CumSum", call.dy, call.inputs[1], reverse=reverse, exclusive=exclusive)]
