"""Autograd for the ops. Each rule gets the saved tensors, the attributes and the gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arctune.torch.library import apply
from arctune.torch.table import OPERATORS

_LARGEST_LOGARITHM = 1e20


def _softmax(ctx: Any, dy: Tensor) -> list[Any]:
    return [apply("SoftmaxGrad", *ctx.saved_tensors, dy, **ctx.attributes)]


def _cross_entropy(ctx: Any, dloss: Tensor) -> list[Any]:
    x, label = ctx.saved_tensors
    dx = apply("CrossEntropyGrad", x, label, dloss, **ctx.attributes)
    if not ctx.needs_input_grad[1]:
        return [dx]
    logarithms = x.to(dloss.dtype).log().clamp(-_LARGEST_LOGARITHM, _LARGEST_LOGARITHM)
    return [dx, (-dloss.unsqueeze(-1) * logarithms).to(label.dtype)]


def _margin_cross_entropy(ctx: Any, dloss: Tensor) -> list[Any]:
    return [apply("MarginCrossEntropyGrad", *ctx.saved_tensors, dloss, **ctx.attributes)[0]]


def _shuffle_batch(ctx: Any, dout: Tensor) -> list[Any]:
    return [apply("ShuffleBatchGrad", dout, *ctx.saved_tensors)]


@torch.autograd.function.once_differentiable
def _margin_head(ctx: Any, dloss: Tensor) -> Tensor:
    """The forward sweep gave each row's gradient for a dLoss of 1."""
    return ctx.saved_tensors[0] * dloss.unsqueeze(-1)


def _register(op_type: str, rule: Callable, *saved: str) -> None:
    """Only the first output is differentiable."""
    operator = OPERATORS[op_type]
    signature = operator.signature

    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        named = dict(zip(signature.inputs, inputs, strict=False))
        named.update(zip(signature.outputs, results, strict=True))
        ctx.save_for_backward(*(named[name] for name in saved))
        ctx.attributes = dict(
            zip(operator.attributes, inputs[len(signature.inputs) : -1], strict=True)
        )
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple:
        gradients = [] if gradient is None else rule(ctx, gradient)
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))

    torch.library.register_autograd(
        f"arctune::{operator.name}", backward, setup_context=setup_context
    )


def register_all() -> None:
    _register("Softmax", _softmax, "Y")
    _register("CrossEntropy", _cross_entropy, "X", "Label")
    _register("MarginCrossEntropy", _margin_cross_entropy, "Logits", "Label")
    _register("ShuffleBatch", _shuffle_batch, "ShuffleIdx")
    _register("MarginHead", lambda ctx, dloss: [_margin_head(ctx, dloss)], "dEmbeddings")
