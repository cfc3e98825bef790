"""Feeding feature vectors to a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx

from arctune.data.dataset import Dataset, Rows
from arctune.data.model_inputs import only_input
from arctune.data.preprocessor import Preprocessor
from arctune.data.readers.columns import column_order
from arctune.errors import InputError


@dataclass
class FeaturePreprocessor(Preprocessor):
    kind = "features"

    input: str
    dtype: str
    shape: Sequence[int | None] | None
    columns: Sequence[str] = ()

    @classmethod
    def for_model(cls, model: onnx.ModelProto, columns: Sequence[str]) -> FeaturePreprocessor:
        value = only_input(model, "features")
        return cls(value.name, value.dtype.name, value.shape and value.shape[1:], columns)

    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]:
        values = data.inputs(rows)
        order = column_order(data.columns, tuple(self.columns), data.source)
        if order is not None:
            values = values.take(order, axis=1)
        found, wanted = values.shape[1:], self.shape
        if wanted is not None and not _fits(found, wanted):
            # Flat rows may fill a fixed shape, and axes of size 1 may come and go.
            sizes = [size or 0 for size in wanted]
            same_axes = [n for n in found if n != 1] == [n for n in sizes if n != 1]
            if not same_axes and not (len(found) == 1 and found[0] == math.prod(sizes)):
                raise InputError(
                    f"{data.source} has rows of shape {list(found)}, but the model takes "
                    f"[{', '.join(str(size or 'any') for size in wanted)}]"
                )
            values = values.reshape(len(values), *sizes)
        return {self.input: values.astype(self.dtype, copy=False)}

    def _description(self) -> dict[str, Any]:
        return asdict(self)


def _fits(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(found) == len(wanted) and all(
        size in (None, actual) for actual, size in zip(found, wanted, strict=True)
    )
