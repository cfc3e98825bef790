"""AdamW: Adam with decoupled weight decay, and its lazy form for embedding tables."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from arctune.ops import DOMAIN
from arctune.train.gradients import Gradient
from arctune.train.state import Buffer, State

FIRST_MOMENT = ".first_moment"
SECOND_MOMENT = ".second_moment"
STEPS = "arctune.steps."  # and a number, since each group counts its own


@dataclass(frozen=True)
class AdamW:
    """Biases and norms, whose rank is under 2, do not decay. Nor do rows that a batch lacks."""

    weight_decay: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def update(
        self, state: State, gradients: Mapping[str, Gradient], rate: str, scale: str
    ) -> None:
        if not gradients:
            return
        b, attributes = state.b, asdict(self)
        scalars = [rate, scale, _count_step(state, scale)]
        dense, dense_outputs = [], []
        for weight, gradient in gradients.items():
            moments = [
                state.zeros(weight + suffix, like=weight, persistent=True)
                for suffix in (FIRST_MOMENT, SECOND_MOMENT)
            ]
            outputs = [state.next(name) for name in (weight, *moments)]
            if isinstance(gradient, str):
                dense += [weight, gradient, *moments]
                dense_outputs += outputs
            else:
                decay = {"weight_decay": self.weight_decay if b.rank(weight) >= 2 else 0.0}
                inputs = [weight, *gradient, *moments, *scalars]
                b.multi("SparseAdamW", inputs, outputs, DOMAIN, **attributes | decay)
        if dense:
            inputs = [*scalars, *dense]
            b.multi("AdamW", inputs, dense_outputs, DOMAIN, min_decay_rank=2, **attributes)


def _count_step(state: State, scale: str) -> str:
    """The number of this update, from 1. A skipped one does not count."""
    b = state.b
    number = sum(name.startswith(STEPS) for name in state.buffers)
    steps = state.add(f"{STEPS}{number}", Buffer(np.int64, (1,), persistent=True))
    taken = b.cast(b.cast(scale, np.bool_), np.int64)
    return b.op("Add", steps, taken, out=state.next(steps))
