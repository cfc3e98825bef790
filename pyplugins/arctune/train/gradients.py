"""The end of a step: accumulation, the check for overflow, and clipping."""

from collections.abc import Mapping

import numpy as np

from arctune.autodiff import Builder, SparseGradient
from arctune.train.state import State

Gradient = str | SparseGradient

FIRST_LOSS_SCALE = 2.0**12
_LARGEST_LOSS_SCALE = 2.0**24
_LOSS_SCALE_GROWTH = 2 ** (1 / 200)  # doubles in 200 good steps; a bad one halves it


def accumulate(state: State, gradients: Mapping[str, Gradient], first: str) -> dict[str, Gradient]:
    """Running sums of dense gradients, which start again where `first` is true."""
    b, sums = state.b, dict[str, Gradient]()
    for name, gradient in gradients.items():
        assert isinstance(gradient, str)
        total = state.zeros(f"{name}.sum", like=name)
        starts = first if b.rank(total) else b.op("Squeeze", first)
        sums[name] = b.op("Add", b.op("Where", starts, 0.0, total), gradient, out=state.next(total))
    return sums


def gradient_scale(
    b: Builder, squares: list[str], loss: str, loss_scale: str | None, clip: float | None
) -> tuple[str, str]:
    """Returns whether the step is finite, and the factor that unscales and clips its gradients.

    The factor is 0 for a step that is not finite. It depends on the loss and on every gradient, so
    an update that reads it also waits for all that read the old weights.
    """
    factor, largest = b.const([1.0], np.float32), float(np.finfo(np.float32).max)
    if not squares:
        finite = b.op("Less", loss, largest)
        return finite, b.cast(finite, np.float32)
    norm = b.op("Sqrt", b.op("Sum", *squares))
    if loss_scale:
        factor = b.op("Reciprocal", loss_scale)
        norm = b.op("Mul", norm, factor)
    finite = b.op("Less", b.op("Add", norm, loss), largest)
    if clip:
        factor = b.op("Mul", factor, b.op("Div", clip, b.op("Max", norm, clip)))
    return finite, b.op("Where", finite, factor, 0.0)


def squared_norm(b: Builder, gradient: Gradient) -> str:
    """A table's repeated rows count one by one, not as their sum."""
    values = gradient if isinstance(gradient, str) else gradient.values
    return b.op("ReduceSumSquare", values, keepdims=0)


def adapt_loss_scale(state: State, loss_scale: str, finite: str, last: str | None) -> None:
    b = state.b
    change = b.op("Where", finite, b.const(_LOSS_SCALE_GROWTH, np.float32), 0.5)
    if last:
        change = b.op("Where", last, change, 1.0)
    changed = b.op("Min", b.op("Mul", loss_scale, change), _LARGEST_LOSS_SCALE)
    b.op("Max", changed, 1 / _LARGEST_LOSS_SCALE, out=state.next(loss_scale))
