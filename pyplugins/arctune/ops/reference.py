"""Each op in plain NumPy, in float64, to check the kernels against.

A function takes the op's inputs in order and its attributes by name, and returns all its outputs.
Float attributes are first rounded to float32, as ONNX stores them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from arctune.errors import InputError
from arctune.ops import _shuffle

__all__ = [
    "adagrad",
    "all_reduce",
    "cross_entropy",
    "cross_entropy_grad",
    "margin_cross_entropy",
    "margin_cross_entropy_grad",
    "margin_head",
    "margin_head_adagrad",
    "shuffle_batch",
    "shuffle_batch_grad",
    "softmax",
    "softmax_grad",
    "sparse_adagrad",
]

_Floats = NDArray[np.float64]
_Mask = NDArray[np.bool_]


def _float64(values: ArrayLike) -> _Floats:
    return np.asarray(values).astype(np.float64)


def _stored(attribute: float) -> float:
    return float(np.float32(attribute))


def _check_range(op: str, argument: str, values: NDArray, size: int, skip: ArrayLike = 0) -> None:
    bad = np.flatnonzero(((values < 0) | (values >= size)) & ~np.asarray(skip, bool))
    if bad.size:
        raise InputError(
            f"{op}: {argument}[{bad[0]}]: expected a value in [0, {size}), "
            f"got {values.flat[bad[0]]}"
        )


def _targets(op: str, x: _Floats, label: ArrayLike, ignore_index: int) -> _Mask:
    """Shaped like x: true at each row's label, and nowhere in an ignored row."""
    labels = np.asarray(label).astype(np.int64).reshape(*x.shape[:-1], 1)
    ignored = labels == ignore_index
    _check_range(op, "Label", labels, x.shape[-1], ignored)
    return (labels == np.arange(x.shape[-1])) & ~ignored


def _per_row(values: ArrayLike, x: _Floats) -> _Floats:
    return _float64(values).reshape(*x.shape[:-1], 1)


@np.errstate(all="ignore")
def softmax(x: ArrayLike, *, axis: int = -1) -> _Floats:
    """Y."""
    x = _float64(x)
    exps = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return exps / exps.sum(axis, keepdims=True)


@np.errstate(all="ignore")
def softmax_grad(y: ArrayLike, dy: ArrayLike, *, axis: int = -1) -> _Floats:
    """dX."""
    y, dy = _float64(y), _float64(dy)
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def _weights(op: str, x: _Floats, label: ArrayLike, soft: bool, ignore_index: int) -> _Floats:
    return _float64(label if soft else _targets(op, x, label, ignore_index))


@np.errstate(all="ignore")
def cross_entropy(
    x: ArrayLike, label: ArrayLike, *, soft_label: bool = False, ignore_index: int = -100
) -> _Floats:
    """Loss."""
    x = _float64(x)
    weights = _weights("CrossEntropy", x, label, soft_label, ignore_index)
    logs = np.clip(np.log(x), -1e20, 1e20)
    return np.asarray(np.where(weights == 0, 0.0, -weights * logs).sum(-1))


@np.errstate(all="ignore")
def cross_entropy_grad(
    x: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
) -> _Floats:
    """dX."""
    x = _float64(x)
    weights = _weights("CrossEntropyGrad", x, label, soft_label, ignore_index)
    return np.where(weights == 0, 0.0, -_per_row(dloss, x) * weights / x)


@np.errstate(all="ignore")
def _margin_softmax(
    x: _Floats, targets: _Mask, *attributes: float
) -> tuple[_Floats, _Floats, _Floats]:
    """The loss, the probabilities and the slope of the margin at each row's target."""
    margin1, margin2, margin3, scale = map(_stored, attributes)
    cosine = np.where(targets, x, 0.0).sum(-1, keepdims=True)
    slope = np.ones_like(cosine)
    if (margin1, margin2) != (1, 0):
        theta = np.arccos(np.clip(cosine, -1, 1))
        cosine = np.cos(margin1 * theta + margin2)
        slope = margin1 * np.sin(margin1 * theta + margin2) / np.maximum(np.sin(theta), 1e-3)
    logits = scale * np.where(targets, cosine - margin3, x)
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(-1, keepdims=True)
    loss = np.where(targets, np.log(total) - shifted, 0.0).sum(-1)
    return np.asarray(loss), np.exp(shifted) / total, slope


def margin_cross_entropy(
    logits: ArrayLike,
    label: ArrayLike,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
) -> tuple[_Floats, _Floats]:
    """Loss and Softmax."""
    x = _float64(logits)
    targets = _targets("MarginCrossEntropy", x, label, ignore_index)
    return _margin_softmax(x, targets, margin1, margin2, margin3, scale)[:2]


@np.errstate(all="ignore")
def margin_cross_entropy_grad(
    logits: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
) -> tuple[_Floats, _Floats]:
    """dLogits and Loss."""
    x = _float64(logits)
    targets = _targets("MarginCrossEntropyGrad", x, label, ignore_index)
    loss, probabilities, slope = _margin_softmax(x, targets, margin1, margin2, margin3, scale)
    # 1 - p as the sum of the others, which keeps its digits when p is nearly 1.
    others = (probabilities * ~targets).sum(-1, keepdims=True)
    at_target = -others * (1.0 if detach_margin else slope)
    gradient = _stored(scale) * _per_row(dloss, x) * np.where(targets, at_target, probabilities)
    return np.where(targets.any(-1, keepdims=True), gradient, 0.0), loss


def _as_rows(x: NDArray) -> NDArray:
    return x if x.ndim == 1 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def shuffle_batch(
    x: ArrayLike, seed: ArrayLike | None = None, *, startup_seed: int = 0
) -> tuple[NDArray, NDArray[np.int64], NDArray[np.int64]]:
    """Out, in the type of X, then ShuffleIdx and SeedOut."""
    x = np.asarray(x)
    start = int(np.asarray(startup_seed if seed is None else seed).item())
    rows = _as_rows(x)
    order = _shuffle.permutation(start, len(rows))
    return rows[order].reshape(x.shape), order, np.array([_shuffle.next_seed(start)], np.int64)


def shuffle_batch_grad(dout: ArrayLike, shuffle_idx: ArrayLike) -> NDArray:
    """dX, in the type of dOut."""
    dout, order = np.asarray(dout), np.asarray(shuffle_idx)
    rows = _as_rows(dout)
    _check_range("ShuffleBatchGrad", "ShuffleIdx", order, len(rows))
    named, from_end = np.unique(order[::-1], return_index=True)
    dx = np.zeros_like(rows)
    dx[named] = rows[::-1][from_end]
    return dx.reshape(dout.shape)


@np.errstate(all="ignore")
def adagrad(
    param: ArrayLike,
    grad: ArrayLike,
    moment: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike | None = None,
    master_param: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[_Floats, _Floats, _Floats | None]:
    """ParamOut, MomentOut and MasterParamOut, which is None without MasterParam."""
    param, moment = _float64(param), _float64(moment)
    master = param if master_param is None else _float64(master_param)
    factor = 1.0 if grad_scale is None else _float64(grad_scale).item()
    if factor != 0:
        grad = factor * _float64(grad)
        moment = moment + grad * grad
        step = _float64(learning_rate).item() * grad / (np.sqrt(moment) + _stored(epsilon))
        param = master = master - step
    return np.array(param), np.array(moment), None if master_param is None else np.array(master)


@np.errstate(all="ignore")
def sparse_adagrad(
    param: ArrayLike,
    rows: ArrayLike,
    grad: ArrayLike,
    moment: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike | None = None,
    master_param: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[_Floats, _Floats, _Floats | None]:
    """ParamOut, MomentOut and MasterParamOut, which is None without MasterParam."""
    param, moment, rows = _float64(param), _float64(moment), np.asarray(rows)
    master = None if master_param is None else _float64(master_param)
    _check_range("SparseAdagrad", "Rows", rows, len(param))
    named, slots = np.unique(rows, return_inverse=True)
    sums = np.zeros((len(named), *param.shape[1:]))
    np.add.at(sums, slots, _float64(grad))
    master_rows = None if master is None else master[named]
    param[named], moment[named], master_rows = adagrad(
        param[named], sums, moment[named], learning_rate, grad_scale, master_rows, epsilon=epsilon
    )
    if master is not None:
        master[named] = master_rows
    return param, moment, master


def _unit_rows(x: _Floats) -> tuple[_Floats, _Floats]:
    norms = np.sqrt((x * x).sum(1, keepdims=True) + 1e-24)
    return x / norms, norms


def _through_norm(gradient: _Floats, units: _Floats, norms: _Floats) -> _Floats:
    return (gradient - units * (units * gradient).sum(1, keepdims=True)) / norms


def _head_classes(
    op: str, label: ArrayLike, rows: ArrayLike | None, height: int, ignore_index: int
) -> tuple[NDArray, _Mask, NDArray]:
    """The rows of Centres that take part, the rows of the batch that count, and their labels."""
    slots = np.arange(height) if rows is None else np.asarray(rows)
    labels, filled = np.asarray(label).astype(np.int64), slots != -1
    counted = labels != ignore_index
    _check_range(op, "Label", labels, len(slots), ~counted)
    _check_range(op, "Rows", slots, height, ~filled)
    if len(np.unique(slots[filled])) < filled.sum():
        raise InputError(f"{op}: Rows: expected distinct rows, got repeats")
    if not filled[labels[counted]].all():
        raise InputError(f"{op}: Label: expected slots of Rows that are not empty")
    return slots[filled], counted, (np.cumsum(filled) - 1)[labels[counted]]


def _head(
    embeddings: _Floats, centres: _Floats, label: NDArray, dloss: _Floats, **margins: Any
) -> tuple[_Floats, _Floats, _Floats, _Floats]:
    """The unfused head: Loss, dEmbeddings, LogSum and the centres' gradient."""
    (e, e_norms), (w, w_norms) = _unit_rows(embeddings), _unit_rows(centres)
    cosines = e @ w.T
    gradient, loss = margin_cross_entropy_grad(cosines, label, dloss, **margins)
    others = _stored(margins["scale"]) * cosines
    others[np.arange(len(label)), label] = -np.inf
    peak = others.max(1, initial=np.finfo(np.float64).min)
    log_sum = peak + np.log(np.exp(others - peak[:, None]).sum(1))
    d_centres = _through_norm(gradient.T @ e, w, w_norms)
    return loss, _through_norm(gradient @ w, e, e_norms), log_sum, d_centres


@np.errstate(all="ignore")
def margin_head(
    embeddings: ArrayLike,
    centres: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    rows: ArrayLike | None = None,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: int = TensorProto.FLOAT16,
) -> tuple[_Floats, _Floats, _Floats, _Floats]:
    """Loss, dEmbeddings, LogSum and SquaredNorm. `products` has no effect."""
    x, centres = _float64(embeddings), _float64(centres)
    named, counted, labels = _head_classes("MarginHead", label, rows, len(centres), ignore_index)
    margins: Any = {"margin1": margin1, "margin2": margin2, "margin3": margin3, "scale": scale}
    inputs = x[counted], centres[named], labels, _float64(dloss)[counted]
    loss, dx, log_sum = np.zeros(len(x)), np.zeros_like(x), np.zeros(len(x))
    loss[counted], dx[counted], log_sum[counted], d_centres = _head(
        *inputs, **margins, detach_margin=detach_margin
    )
    return loss, dx, log_sum, (d_centres * d_centres).sum().reshape(1)


@np.errstate(all="ignore")
def margin_head_adagrad(
    centres: ArrayLike,
    moment: ArrayLike,
    embeddings: ArrayLike,
    label: ArrayLike,
    dloss: ArrayLike,
    log_sum: ArrayLike,
    learning_rate: ArrayLike,
    grad_scale: ArrayLike | None = None,
    rows: ArrayLike | None = None,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    ignore_index: int = -100,
    detach_margin: bool = False,
    products: int = TensorProto.FLOAT16,
    epsilon: float = 1e-6,
) -> tuple[_Floats, _Floats]:
    """CentresOut and MomentOut. The softmax is found anew: only a NaN in `log_sum` matters."""
    centres, moment = _float64(centres), _float64(moment)
    op = "MarginHeadAdagrad"
    named, counted, labels = _head_classes(op, label, rows, len(centres), ignore_index)
    margins: Any = {"margin1": margin1, "margin2": margin2, "margin3": margin3, "scale": scale}
    inputs = _float64(embeddings)[counted], centres[named], labels, _float64(dloss)[counted]
    gradient = _head(*inputs, **margins, detach_margin=detach_margin)[3]
    finite = np.isfinite(gradient).all() and not np.isnan(_float64(log_sum)[counted]).any()
    if finite and counted.any():
        centres[named], moment[named], _ = adagrad(
            centres[named], gradient, moment[named], learning_rate, grad_scale, epsilon=epsilon
        )
    return centres, moment


def all_reduce(x: ArrayLike) -> _Floats:
    """The sum over a single rank, as the references know no others."""
    return _float64(x)
