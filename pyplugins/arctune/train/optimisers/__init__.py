"""Optimisers, one to a module. Each declares its own state, which checkpoints then hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from arctune.train.gradients import Gradient
from arctune.train.state import State


class Optimiser(Protocol):
    def update(
        self, state: State, gradients: Mapping[str, Gradient], rate: str, scale: str
    ) -> None:
        """Adds its persistent buffers to `state`, and defines their and the weights' next values.

        `rate` and `scale` are float32 [1]. Gradients are to be multiplied by `scale`, and where it
        is 0 nothing may change. Every update must read it: it orders them after the backward pass.
        """


@dataclass(frozen=True)
class ParameterGroup:
    """Weights that share an optimiser and a learning rate: a number, or the name of a buffer."""

    names: tuple[str, ...]
    optimiser: Optimiser
    rate: float | str
