"""The public functions. docs/ops.md defines what they compute."""

from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from arctune.errors import InputError
from arctune.torch import gradients
from arctune.torch.library import apply, update
from arctune.torch.table import accumulator

gradients.register_all()

_PRODUCTS = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
}


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """The softmax along `dim`. Under autocast it is float32, so that its logarithm is safe."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x = _widened(x)
    return apply("Softmax", x, axis=dim)


def cross_entropy(probabilities: Tensor, label: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Each row's loss, from probabilities along the last axis. A float `label` is a soft one."""
    soft = label.is_floating_point()
    if soft and label.dtype != probabilities.dtype and probabilities.is_floating_point():
        common = torch.promote_types(label.dtype, probabilities.dtype)
        probabilities, label = probabilities.to(common), label.to(common)
    return apply(
        "CrossEntropy", probabilities, label, soft_label=int(soft), ignore_index=ignore_index
    )


def margin_cross_entropy(
    cosines: Tensor,
    label: Tensor,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    return_softmax: bool = False,
) -> Any:
    """Each row's loss, with the label's cosine as cos(margin1 * angle + margin2) - margin3.

    `detach_margin` leaves the margin's slope out of the gradient, as InsightFace does.
    `return_softmax` gives (loss, softmax); no gradient flows through the softmax.
    """
    margins = _margins(margin1, margin2, margin3, scale, ignore_index, detach_margin)
    outputs = 2 if return_softmax else 1
    loss, probabilities = apply("MarginCrossEntropy", cosines, label, outputs=outputs, **margins)
    return (loss, probabilities) if return_softmax else loss


def shuffle_batch(x: Tensor, seed: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The shuffled rows, the row that each came from, and the seed for the next call."""
    return apply("ShuffleBatch", x, _scalar(seed, x, torch.int64), outputs=3)


def adagrad_(
    param: Tensor,
    grad: Tensor,
    moment: Tensor,
    learning_rate: float | Tensor,
    *,
    epsilon: float = 1e-6,
    grad_scale: float | Tensor | None = None,
    master_param: Tensor | None = None,
) -> None:
    """One Adagrad step, in place on `param`, `moment` and `master_param`."""
    rates = _rates(param, learning_rate, grad_scale)
    outputs = 2 if master_param is None else 3
    update("Adagrad", param, grad, moment, *rates, master_param, outputs=outputs, epsilon=epsilon)


def sparse_adagrad_(
    param: Tensor,
    rows: Tensor,
    grad: Tensor,
    moment: Tensor,
    learning_rate: float | Tensor,
    *,
    epsilon: float = 1e-6,
    grad_scale: float | Tensor | None = None,
    master_param: Tensor | None = None,
) -> None:
    """As `adagrad_`, where `grad[k]` belongs to `param[rows[k]]`. Rows may repeat."""
    inputs = param, rows, grad, moment, *_rates(param, learning_rate, grad_scale), master_param
    update("SparseAdagrad", *inputs, outputs=2 if master_param is None else 3, epsilon=epsilon)


def adamw_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    first_moments: Sequence[Tensor],
    second_moments: Sequence[Tensor],
    learning_rate: float | Tensor,
    step: int | Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    min_decay_rank: int = 0,
    grad_scale: float | Tensor = 1.0,
    master_params: Sequence[Tensor] = (),
) -> None:
    """AdamW's step number `step`, from 1, in place on the weights and their moments."""
    if not params:
        return
    update(
        "AdamW",
        *(_scalar(x, params[0], torch.float32) for x in (learning_rate, grad_scale)),
        _scalar(step, params[0], torch.int64),
        *map(list, (params, grads, first_moments, second_moments, master_params)),
        outputs=1,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        weight_decay=weight_decay,
        min_decay_rank=min_decay_rank,
        master_weights=int(len(master_params) > 0),
    )


def margin_head(
    embeddings: Tensor,
    centres: Tensor,
    label: Tensor,
    *,
    rows: Tensor | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor]:
    """Each row's margin loss against all centres, with no [batch, classes] tensor, and `log_sum`.

    The gradient reaches the embeddings. The centres are trained by `margin_head_adagrad_`.
    """
    if centres.requires_grad and torch.is_grad_enabled():
        raise InputError(
            "MarginHead: Centres: expected a tensor that needs no gradient. Keep the centres in a "
            "buffer and train them with margin_head_adagrad_, or use margin_cross_entropy."
        )
    embeddings = _widened(embeddings)
    margins = _margins(margin1, margin2, margin3, scale, ignore_index, detach_margin)
    inputs = embeddings, centres, label, torch.ones_like(label, dtype=torch.float32), rows
    loss, _, log_sum, _ = apply(
        "MarginHead", *inputs, outputs=3, products=_products(products), **margins
    )
    return loss, log_sum


def margin_head_adagrad_(
    centres: Tensor,
    moment: Tensor,
    embeddings: Tensor,
    label: Tensor,
    dloss: float | Tensor,
    log_sum: Tensor,
    learning_rate: float | Tensor,
    *,
    rows: Tensor | None = None,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: torch.dtype = torch.float16,
    epsilon: float = 1e-6,
    grad_scale: float | Tensor | None = None,
) -> None:
    """The Adagrad step on the centres, after `margin_head` with the same arguments.

    `dloss` is the weight of each row's loss, or one for all: 1 / batch for their mean.
    """
    if not isinstance(dloss, Tensor) or dloss.ndim == 0:
        dloss = _scalar(dloss, centres, torch.float32).expand_as(log_sum)
    margins = _margins(margin1, margin2, margin3, scale, ignore_index, detach_margin)
    inputs = centres, moment, _widened(embeddings), label, dloss, log_sum
    update(
        "MarginHeadAdagrad",
        *inputs,
        *_rates(centres, learning_rate, grad_scale),
        rows,
        outputs=2,
        products=_products(products),
        epsilon=epsilon,
        **margins,
    )


def _margins(
    margin1: float, margin2: float, margin3: float, scale: float, ignore_index: int, detach: bool
) -> dict[str, Any]:
    margins = {"margin1": margin1, "margin2": margin2, "margin3": margin3, "scale": scale}
    return {**margins, "ignore_index": ignore_index, "detach_margin": int(detach)}


def _products(dtype: torch.dtype) -> int:
    if dtype not in _PRODUCTS:
        raise InputError(f"products: expected torch.float16, bfloat16 or float32, got {dtype!r}")
    return _PRODUCTS[dtype]


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _rates(param: Tensor, *values: Any) -> list[Tensor | None]:
    return [None if x is None else _scalar(x, param, accumulator(param.dtype)) for x in values]


def _scalar(value: Any, beside: Tensor, dtype: torch.dtype) -> Tensor:
    """On the device, with no wait for it."""
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=beside.device)
    if value.dtype == dtype and value.device == beside.device:
        return value
    return value.to(beside.device, dtype)
