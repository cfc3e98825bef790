"""Which weights of a model can train, and which ops stand in the way of the others."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from arctune.autodiff.registry import NoRuleError
from arctune.autodiff.rules.common import FLOAT_TYPES
from arctune.autodiff.sweep import active_nodes, apply_rule, carriers
from arctune.graph.builder import Builder
from arctune.graph.nodes import FIXED

# Even a one-element operand of these is a weight.
_LAYERS = ("PRelu", "Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class Coverage:
    """The result of `coverage`. Weights are listed in the order of their first use."""

    trainable: list[str]
    blocked: list[str]  # Weights whose gradient would pass through an op that has no rule.
    missing: dict[str, int]  # Each such op, with its number of nodes.


def _weights(b: Builder) -> list[str]:
    of_layers = {name for node in b.nodes if node.op_type in _LAYERS for name in node.input[1:]}
    return [
        name
        for name, tensor in b.initializers.items()
        if tensor.data_type in FLOAT_TYPES and (math.prod(tensor.dims) > 1 or name in of_layers)
        if not name.startswith(FIXED)
    ]


def coverage(
    model: onnx.ModelProto, outputs: Sequence[str] | None = None, wrt: Sequence[str] | None = None
) -> Coverage:
    """Finds every missing rule between the weights and the outputs of a normalized model.

    The weights are `wrt`, by default all floating-point initializers but lone numbers in formulas.
    Those that get no gradient, such as the statistics of BatchNormalization, are in neither list.
    """
    b = Builder(model)
    if outputs is None:
        outputs = [value.name for value in model.graph.output]
    if wrt is None:
        wrt = _weights(b)
    for name in (*outputs, *wrt):
        b.info(name)
    nodes, active = active_nodes(b.nodes, outputs, wrt)
    missing: Counter[str] = Counter()
    blocked: set[str] = set()
    for node in nodes:
        stopped = not blocked.isdisjoint(node.output)
        # Only a rule knows which forms of its op it handles, so run it, on stand-in gradients.
        grads = [name if name in active else None for name in node.output]
        try:
            list(apply_rule(b, node, grads, active, "cpu"))
        except NoRuleError as error:
            missing[str(error)] += 1
            stopped = True
        if stopped:
            blocked.update(carriers(node))
    weights = set(wrt)
    used = dict.fromkeys(name for node in nodes[::-1] for name in carriers(node) if name in weights)
    return Coverage(
        trainable=[name for name in used if name not in blocked],
        blocked=[name for name in used if name in blocked],
        missing=dict(sorted(missing.items())),
    )
