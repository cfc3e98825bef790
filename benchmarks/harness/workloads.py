"""Each op's inputs, the bytes that it must move, and its best plain PyTorch form."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]


@dataclass
class Workload:
    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]  # an output that is also an input is updated in place
    moved_bytes: int  # each input read once and each output written once
    in_torch: Callable[..., Tensor]  # takes the inputs and returns output 0
    attributes: dict[str, int | float] = field(default_factory=dict)
    # Where PyTorch's own result differs by design, as a random permutation does.
    expected: Callable[[], Tensor] | None = None
    for_compiler: Callable[..., Tensor] | None = None  # where another form compiles better

    @property
    def in_place(self) -> bool:
        return any(x is self.outputs[0] for x in self.inputs)


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _logits(shape: Shape, dtype: torch.dtype) -> Tensor:
    return (3 * torch.randn(shape)).to(dtype)


def _probabilities(shape: Shape, dtype: torch.dtype) -> Tensor:
    # Not normalised: a million float16 probabilities would underflow, and zeros run faster.
    return (0.01 + 0.98 * torch.rand(shape)).to(dtype)


def softmax(shape: Shape, dtype: torch.dtype) -> Workload:
    x = _logits(shape, dtype)
    y = torch.empty_like(x)
    return Workload("Softmax", [x], [y], _bytes(x, y), lambda x: x.softmax(1), {"axis": 1})


def softmax_grad(shape: Shape, dtype: torch.dtype) -> Workload:
    y, dy = _logits(shape, dtype).softmax(1), _logits(shape, dtype)
    dx = torch.empty_like(y)

    def in_torch(y: Tensor, dy: Tensor) -> Tensor:
        return torch._softmax_backward_data(dy, y, 1, y.dtype)

    return Workload("SoftmaxGrad", [y, dy], [dx], _bytes(y, dy, dx), in_torch, {"axis": 1})


def cross_entropy(shape: Shape, dtype: torch.dtype) -> Workload:
    x, label = _probabilities(shape, dtype), _probabilities(shape, dtype)
    loss = torch.empty(shape[0])

    def in_torch(x: Tensor, label: Tensor) -> Tensor:
        return -torch.xlogy(label, x).sum(1, dtype=torch.float32)

    moved = _bytes(x, label, loss)
    return Workload("CrossEntropy", [x, label], [loss], moved, in_torch, {"soft_label": 1})


def cross_entropy_grad(shape: Shape, dtype: torch.dtype) -> Workload:
    x, label = _probabilities(shape, dtype), _probabilities(shape, dtype)
    d_loss, dx = torch.rand(shape[0]), torch.empty_like(x)

    def in_torch(x: Tensor, label: Tensor, d_loss: Tensor) -> Tensor:
        return (-d_loss[:, None]).to(x.dtype) * label / x

    inputs, moved = [x, label, d_loss], _bytes(x, label, d_loss, dx)
    return Workload("CrossEntropyGrad", [*inputs], [dx], moved, in_torch, {"soft_label": 1})


def arcface_loss(cosines: Tensor, label: Tensor, scale: float = 64, margin: float = 0.5) -> Tensor:
    cosines = cosines.float()
    target = cosines.gather(1, label[:, None]).clamp(-1, 1)
    logits = cosines.scatter(1, label[:, None], (target.acos() + margin).cos())
    return functional.cross_entropy(logits * scale, label, reduction="none")


def _masked_logits(cosines: Tensor, label: Tensor, scale: float = 64, margin: float = 0.5):
    """Without a scatter, the compiler need not store the logits."""
    angle = cosines.gather(1, label[:, None]).float().clamp(-1, 1).acos()
    is_target = label[:, None] == torch.arange(cosines.shape[1], device=label.device)
    target = scale * (angle + margin).cos()
    slope = (angle + margin).sin() / angle.sin()
    return torch.where(is_target, target, scale * cosines.float()), is_target, target, slope


def _masked_loss(cosines: Tensor, label: Tensor) -> Tensor:
    logits, _, target, _ = _masked_logits(cosines, label)
    return logits.logsumexp(1) - target[:, 0]


def _masked_gradient(cosines: Tensor, label: Tensor, d_loss: Tensor, scale: float = 64) -> Tensor:
    logits, is_target, _, slope = _masked_logits(cosines, label, scale)
    p = logits.softmax(1)
    return (torch.where(is_target, (p - 1) * slope, p) * scale * d_loss[:, None]).to(cosines.dtype)


def _cosines(shape: Shape, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (0.1 * torch.randn(shape)).to(dtype), torch.randint(shape[1], shape[:1])


def margin(shape: Shape, dtype: torch.dtype) -> Workload:
    cosines, label = _cosines(shape, dtype)
    loss = torch.empty(shape[0])
    moved = _bytes(cosines, label, loss)
    return Workload(
        "MarginCrossEntropy",
        [cosines, label],
        [loss],
        moved,
        arcface_loss,
        for_compiler=_masked_loss,
    )


def margin_grad(shape: Shape, dtype: torch.dtype) -> Workload:
    cosines, label = _cosines(shape, dtype)
    inputs = [cosines, label, torch.rand(shape[0])]
    outputs = [torch.empty_like(cosines), torch.empty(shape[0])]

    def in_torch(cosines: Tensor, label: Tensor, d_loss: Tensor) -> Tensor:
        return torch.func.grad(lambda c: arcface_loss(c, label) @ d_loss)(cosines)

    moved = _bytes(*inputs, *outputs)
    return Workload(
        "MarginCrossEntropyGrad", [*inputs], outputs, moved, in_torch, for_compiler=_masked_gradient
    )


NO_MARGIN = {"margin2": 0.0, "scale": 1.0}


def logits_grad(shape: Shape, dtype: torch.dtype) -> Workload:
    """The same op with no margin is the fused softmax cross-entropy that Liger has."""
    logits = _logits(shape, dtype)
    inputs = [logits, torch.randint(shape[1], shape[:1]), torch.ones(shape[0])]
    outputs = [torch.empty_like(logits), torch.empty(shape[0])]

    def in_torch(logits: Tensor, label: Tensor, d_loss: Tensor) -> Tensor:
        losses = functools.partial(functional.cross_entropy, target=label, reduction="none")
        return torch.func.grad(lambda x: losses(x.float()) @ d_loss)(logits)

    moved = _bytes(*inputs, *outputs)
    return Workload("MarginCrossEntropyGrad", [*inputs], outputs, moved, in_torch, NO_MARGIN)


_randperm = torch.compiler.disable(torch.randperm)  # the compiler fails on it


def _shuffled(x: Tensor) -> Tensor:
    order = _randperm(len(x), device=x.device)
    return x.index_select(0, order)


def shuffle(shape: Shape, dtype: torch.dtype) -> Workload:
    x = _logits(shape, dtype)
    out, order = torch.empty_like(x), torch.empty(shape[0], dtype=torch.int64)
    return Workload(
        "ShuffleBatch",
        [x],
        [out, order, torch.empty(1, dtype=torch.int64)],
        _bytes(x, out, order),
        _shuffled,
        expected=lambda: x[order],
    )


def shuffle_grad(shape: Shape, dtype: torch.dtype) -> Workload:
    d_out, order = _logits(shape, dtype), torch.randperm(shape[0])
    dx = torch.empty_like(d_out)

    def in_torch(d_out: Tensor, order: Tensor) -> Tensor:
        return torch.empty_like(d_out).index_copy_(0, order, d_out)

    return Workload("ShuffleBatchGrad", [d_out, order], [dx], _bytes(d_out, order, dx), in_torch)


def _adagrad_step(weight: Tensor, grad: Tensor, moment: Tensor, rate: Tensor) -> Tensor:
    moment.addcmul_(grad, grad)
    return weight.addcdiv_(grad, moment.sqrt().add_(1e-6).div_(-rate))


def _adagrad_state(shape: Shape, dtype: torch.dtype) -> tuple[list[Tensor], int]:
    """Param, Moment and, for 16-bit types, MasterParam; and the bytes that one weight moves."""
    weights = torch.randn(shape)
    state = [weights.to(dtype), torch.rand(shape)]
    if dtype == torch.float32:
        return state, 20
    return [*state, weights], 2 * dtype.itemsize + 16  # Param is only written


def adagrad(shape: Shape, dtype: torch.dtype) -> Workload:
    state, weight_bytes = _adagrad_state(shape, dtype)
    inputs = [state[0], _logits(shape, dtype), state[1], torch.tensor(0.5), None, *state[2:]]

    def in_torch(param, grad, moment, rate, _, master=None):
        if master is None:
            return _adagrad_step(param, grad, moment, rate)
        return param.copy_(_adagrad_step(master, grad.float(), moment, rate))

    return Workload("Adagrad", inputs, state, weight_bytes * math.prod(shape), in_torch)


def sparse_adagrad(shape: Shape, dtype: torch.dtype) -> Workload:
    """A tenth as many mentions as rows, drawn with repeats."""
    state, weight_bytes = _adagrad_state(shape, dtype)
    rows = torch.randint(shape[0], (shape[0] // 10,))
    grad = _logits((len(rows), shape[1]), dtype)
    inputs = [state[0], rows, grad, state[1], torch.tensor(0.5), None, *state[2:]]

    def in_torch(param, rows, grad, moment, rate, _, master=None):
        named, inverse = rows.unique(return_inverse=True)
        total = moment.new_zeros(len(named), grad.shape[1]).index_add_(0, inverse, grad.float())
        moments = moment[named]
        weights = _adagrad_step((param if master is None else master)[named], total, moments, rate)
        moment[named] = moments
        if master is not None:
            master[named] = weights
        return param.index_copy_(0, named, weights.to(param.dtype))

    updated = len(rows.unique()) * shape[1]
    moved = _bytes(rows, grad) + (weight_bytes - dtype.itemsize) * updated
    return Workload("SparseAdagrad", inputs, state, moved, in_torch)


def _minilm() -> list[Shape]:
    """Without its table of words, whose gradient is sparse."""
    attention = [(384, 384), (384,)] * 4 + [(384,)] * 2
    feed_forward = [(384, 1536), (1536,), (1536, 384), *[(384,)] * 3]
    return [(512, 384), (2, 384), (384,), (384,), *(attention + feed_forward) * 6]


def _resnet18() -> list[Shape]:
    filters: list[Shape] = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for n in (128, 256, 512):
        filters += [(n, n // 2, 3, 3), (n, n // 2, 1, 1), *[(n, n, 3, 3)] * 3]
    return [shape for each in filters for shape in (each, each[:1], each[:1])]


WEIGHT_LISTS = {"MiniLM": _minilm(), "ResNet-18": _resnet18()}


def adamw(shape: Shape | str, dtype: torch.dtype) -> Workload:
    """One tensor, or the weights of a model. 16-bit types have master weights."""
    shapes = WEIGHT_LISTS[shape] if isinstance(shape, str) else [shape]
    size, scalars = 4 + (dtype != torch.float32), [torch.tensor(x) for x in (0.5, 1.0, 3)]
    inputs, outputs = list(scalars), []
    for each in shapes:
        (param, second, *master), _ = _adagrad_state(each, dtype)
        first = torch.randn(each) * second.sqrt()
        inputs += [param, _logits(each, dtype), first, second, *master]
        outputs += [param, first, second, *master]
    steps = [torch.tensor(3.0) for _ in shapes]
    options = {"lr": 0.5, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}

    def in_torch(*tensors: Tensor) -> Tensor:
        """The kernel of torch.optim.AdamW(fused=True), which takes one type."""
        params, grads, first, second, *rest = (list(tensors[3 + i :: size]) for i in range(size))
        weights, wide = (rest[0], [grad.float() for grad in grads]) if rest else (params, grads)
        torch._fused_adamw_(
            weights, wide, first, second, [], steps, **options, amsgrad=False, maximize=False
        )
        if rest:
            torch._foreach_copy_(params, weights)
        return params[0]

    moved = 28 * sum(map(math.prod, shapes))  # with a master, Param is only written
    return Workload("AdamW", [*inputs], outputs, moved, in_torch, {"master_weights": size - 4})


WORKLOADS: dict[str, Callable[[Any, torch.dtype], Workload]] = {
    "Softmax": softmax,
    "SoftmaxGrad": softmax_grad,
    "CrossEntropy": cross_entropy,
    "CrossEntropyGrad": cross_entropy_grad,
    "MarginCrossEntropy": margin,
    "MarginCrossEntropyGrad": margin_grad,
    "NoMarginGrad": logits_grad,
    "ShuffleBatch": shuffle,
    "ShuffleBatchGrad": shuffle_grad,
    "Adagrad": adagrad,
    "SparseAdagrad": sparse_adagrad,
    "AdamW": adamw,
}
