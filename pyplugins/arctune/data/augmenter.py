"""What a kind of input provides so that its training rows can be varied at random."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from arctune.data.dataset import Dataset
from arctune.graph.builder import Builder
from arctune.graph.symbolic import Dim


class Augmenter(ABC):
    """The host gives raw rows and a few numbers for each, and a graph does any heavy work.

    Attributes:
        draws: How many random numbers a row takes.
    """

    draws: ClassVar[int]

    @abstractmethod
    def add_to(self, b: Builder, batch: Dim, takes_bytes: bool) -> None:
        """Adds the inputs that `feeds` fills, and defines the model's own inputs from them.

        Unless the device `takes_bytes`, inputs that would be uint8 are float32.
        """

    @abstractmethod
    def feeds(self, data: Dataset, rows: np.ndarray, draws: np.ndarray) -> dict[str, np.ndarray]:
        """`draws` is [rows, draws], uniform in [0, 1), and is all the randomness that there is."""

    def at_length(self, length: int) -> Augmenter:
        """This one, for sequences that train at this length."""
        return self

    @abstractmethod
    def made_safe(self, retention: Callable[[Augmenter], float]) -> Augmenter:
        """This one, without the changes that cost rows their class.

        `retention` gives the share of their likeness to their class that an augmenter's rows keep.
        """

    @abstractmethod
    def describe(self) -> str:
        """A note for the user."""
