"""What every preprocessor does, and how one is recorded in a model."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from arctune.data.augmenter import Augmenter
from arctune.data.dataset import Dataset, Kind, Rows
from arctune.errors import InputError

METADATA_KEY = "preprocessing"
FORMAT_VERSION = 2
# A record with no other fields is written as version 1, which every release reads.
_VERSION_1_FIELDS = {
    *("input", "dtype", "shape", "columns", "inputs", "max_length", "fixed_length", "pad_id"),
    *("layout", "height", "width", "channels", "fit", "crop_fraction", "resample", "mean", "std"),
}


class Preprocessor(ABC):
    """Turns rows of a dataset into a model's inputs.

    Attributes:
        kind: The kind of data that it takes.
        augments: Whether it has an `augmenter`.
        notes: What was assumed for want of a setting, for the user to see.
    """

    kind: ClassVar[Kind]
    augments: ClassVar[bool] = False
    notes: tuple[str, ...] = ()

    def feeds(self, data: Dataset, rows: Rows, length: int | None = None) -> dict[str, np.ndarray]:
        """Return each input by name. Texts are padded to the longest, or to `length` tokens."""
        if data.kind != self.kind:
            raise InputError(f"{data.source} holds {data.kind}, but the model takes {self.kind}")
        return self._feeds(data, rows, length)

    def lengths(self, data: Dataset) -> np.ndarray | None:
        """Return the tokens in each row, or None where all rows have one shape."""
        return None

    def augmenter(self) -> Augmenter:
        """Return what varies training rows, at its usual strength."""
        raise NotImplementedError

    def expect_repeats(self, data: Dataset) -> None:  # noqa: B027
        """Hear that every row will be fed again, so that costly work is worth keeping."""

    def metadata(self) -> dict[str, str]:
        """Return the model metadata from which `load_preprocessor` rebuilds this."""
        fields = self._description()
        version = 1 if fields.keys() <= _VERSION_1_FIELDS else FORMAT_VERSION
        return {METADATA_KEY: json.dumps({"version": version, "kind": self.kind, **fields})}

    def _input_types(self) -> dict[str, str]:
        description = self._description()
        return {description["input"]: description["dtype"]}

    @abstractmethod
    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def _description(self) -> dict[str, Any]: ...
