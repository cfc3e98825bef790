"""What `arctune validate` asks of an op: which inputs suit it, and how it may round."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

# Where demands on one input meet, the later wins: its values also suit the earlier.
_KINDS = (
    *("flag", "seed", "weights", "logits", "cosines", "positive", "rate", "probabilities"),
    *("length", "index", "distinct"),
)


@dataclass(frozen=True)
class Demand:
    kind: str
    size: int = 0  # of the range of an index; the terms that a weight is summed over
    axis: int = -1  # along which probabilities, logits or distinct indices run
    ignored: int | None = None  # a label that every reader skips

    def meet(self, other: "Demand") -> "Demand":
        winner = max(self, other, key=lambda demand: _KINDS.index(demand.kind))
        if {self.kind, other.kind} <= {"index", "distinct"}:
            ignored = self.ignored if self.ignored == other.ignored else None
            return replace(winner, size=min(self.size, other.size), ignored=ignored)
        return winner


class Use(NamedTuple):
    """A node, or one group of a variadic node, under the names of the op's description."""

    tensors: Mapping[str, np.ndarray]  # those that are there
    attributes: Mapping[str, Any]  # with the defaults

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first input, with one axis at least."""
        return next(iter(self.tensors.values())).shape or (1,)


class Hints:
    """The defaults suit an op that takes any values and whose errors are relative.

    `u` is the largest relative error of one rounding, and `gpu` allows a GPU's shortcuts.
    """

    acts_like = ""
    """The standard op that it rounds as: Softmax, or Identity if it only moves values."""

    def demands(self, use: Use) -> dict[str, Demand]:
        """What inputs must hold."""
        return {}

    def coupled(self, use: Use, free: Container[str]) -> dict[str, np.ndarray]:
        """New values for those of the `free` inputs that must fit the others."""
        return {}

    def terms(self, use: Use) -> int:
        """The length of the longest sum, or a bound on it."""
        return max(use.shape)

    def cancelling_terms(self, use: Use) -> int:
        """The length of the sums in which terms can cancel."""
        return self.terms(use)

    def relative_input_errors(self, use: Use, u: float, gpu: bool) -> dict[str, float]:
        """For inputs that rounding inside the op moves by more than its sums explain."""
        return {}

    def absolute_input_errors(self, use: Use, u: float) -> dict[str, float]:
        return {}

    def absolute_error(self, use: Use, output: str, u: float, gpu: bool) -> Any:
        """Of an output, whose unrounded value `use` holds."""
        return 0


def growth(terms: int) -> float:
    """The error of a sum in any order, whose roundings add up like a random walk."""
    return 2 + 0.4 * math.sqrt(terms)
