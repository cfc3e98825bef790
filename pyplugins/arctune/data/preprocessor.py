"""What every preprocessor does, and how one is recorded in a model."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from arctune.data.dataset import Dataset, Kind, Rows
from arctune.errors import InputError

METADATA_KEY = "preprocessing"
FORMAT_VERSION = 1


class Preprocessor(ABC):
    """Turns rows of a dataset into a model's inputs.

    Attributes:
        kind: The kind of data that it takes.
        notes: What was assumed for want of a setting, for the user to see.
    """

    kind: ClassVar[Kind]
    notes: tuple[str, ...] = ()

    def feeds(self, data: Dataset, rows: Rows, length: int | None = None) -> dict[str, np.ndarray]:
        """Return each input by name. Texts are padded to the longest, or to `length` tokens."""
        if data.kind != self.kind:
            raise InputError(f"{data.source} holds {data.kind}, but the model takes {self.kind}")
        return self._feeds(data, rows, length)

    def lengths(self, data: Dataset) -> np.ndarray | None:
        """Return the tokens in each row, or None where all rows have one shape."""
        return None

    def metadata(self) -> dict[str, str]:
        """Return the model metadata from which `load_preprocessor` rebuilds this."""
        description = {"version": FORMAT_VERSION, "kind": self.kind, **self._description()}
        return {METADATA_KEY: json.dumps(description)}

    def _input_types(self) -> dict[str, str]:
        description = self._description()
        return {description["input"]: description["dtype"]}

    @abstractmethod
    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def _description(self) -> dict[str, Any]: ...
