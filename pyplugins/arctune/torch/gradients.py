"""Autograd for the ops. Each rule gets the saved tensors, the attributes and the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arctune.ops.description import Op
from arctune.ops.table import gradient_op
from arctune.torch.library import apply
from arctune.torch.table import OPERATORS

_LARGEST_LOGARITHM = 1e20


def _through(gradient: Op, upstream: str, ctx: Any, dy: Tensor) -> list[Any]:
    """The Grad op, whose input `upstream` is dy, and whose others were saved."""
    saved = iter(ctx.saved_tensors)
    inputs = [dy if name == upstream else next(saved) for name in gradient.inputs]
    attributes = {k: v for k, v in ctx.attributes.items() if k in gradient.attributes}
    dx = apply(gradient.name, *inputs, **attributes)
    return [dx[0] if len(gradient.outputs) > 1 else dx]


def _cross_entropy(ctx: Any, dloss: Tensor) -> list[Any]:
    """A soft label has a gradient too."""
    x, label = ctx.saved_tensors
    dx = apply("CrossEntropyGrad", x, label, dloss, **ctx.attributes)
    if not ctx.needs_input_grad[1]:
        return [dx]
    logarithms = x.to(dloss.dtype).log().clamp(-_LARGEST_LOGARITHM, _LARGEST_LOGARITHM)
    return [dx, (-dloss.unsqueeze(-1) * logarithms).to(label.dtype)]


@torch.autograd.function.once_differentiable
def _margin_head(ctx: Any, dloss: Tensor) -> Tensor:
    """The forward sweep gave each row's gradient for a dLoss of 1."""
    return ctx.saved_tensors[0] * dloss.unsqueeze(-1)


def _register(op_type: str, rule: Callable, *saved: str) -> None:
    """Only the first output is differentiable."""
    operator = OPERATORS[op_type]
    op = operator.op

    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        named = dict(zip(op.inputs, inputs, strict=False))
        named.update(zip(op.outputs, results, strict=True))
        ctx.save_for_backward(*(named[name] for name in saved))
        ctx.attributes = dict(zip(operator.attributes, inputs[len(op.inputs) : -1], strict=True))
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple:
        gradients = [] if gradient is None else rule(ctx, gradient)
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))

    torch.library.register_autograd(
        f"arctune::{operator.name}", backward, setup_context=setup_context
    )


def register_all() -> None:
    own: dict[str, tuple] = {
        "CrossEntropy": (_cross_entropy, "X", "Label"),
        "MarginHead": (lambda ctx, dloss: [_margin_head(ctx, dloss)], "dEmbeddings"),
    }
    for name, operator in OPERATORS.items():
        if name in own:
            _register(name, *own[name])
        elif gradient := gradient_op(operator.op):
            upstream = f"d{next(iter(operator.op.outputs))}"
            saved = (input for input in gradient.inputs if input != upstream)
            _register(name, partial(_through, gradient, upstream), *saved)
