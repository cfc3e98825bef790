"""A data set as batches of a model's inputs."""

from collections.abc import Iterator

import numpy as np
import onnx

from arctune.data.dataset import Dataset
from arctune.data.model_inputs import mask_input, quantises_by_batch
from arctune.data.preprocessor import Preprocessor

_FORWARD_VALUES = 2**22
_FORWARD_TOKEN_PAIRS = 32 * 512**2  # attention's memory grows with the square of the length


class Inputs:
    def __init__(self, data: Dataset, preprocessor: Preprocessor, model: onnx.ModelProto) -> None:
        self.data = data
        self.preprocessor = preprocessor
        self.lengths = preprocessor.lengths(data)  # tokens per row, if batches differ in length
        if any(size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim[1:2]):
            self.lengths = None
        self.sees_padding = self.lengths is not None and not mask_input(model)
        self._most_rows = 1 if quantises_by_batch(model) else preprocessor.forward_rows

    def notes(self) -> list[str]:
        return self.preprocessor.data_notes(self.data, self.lengths)

    def feeds(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return self.preprocessor.feeds(self.data, rows)

    def batches(self, rows: np.ndarray | None = None, most: int = 1024) -> Iterator[np.ndarray]:
        """Covers `rows`, by default all, in batches for a forward pass.

        Texts go by length. Where the model would see padding, a batch has one length only.
        """
        rows = np.arange(len(self.data)) if rows is None else rows
        groups = [rows]
        if self.lengths is not None:
            rows = rows[np.argsort(self.lengths[rows], kind="stable")]
            ends = np.flatnonzero(np.diff(self.lengths[rows])) + 1
            groups = np.split(rows, ends) if self.sees_padding else [rows]
        values = int(np.prod(self.data.row_shape))
        size = max(1, min(self._most_rows, most, _FORWARD_VALUES // values))
        for group in groups:
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                longest = 1 if self.lengths is None else int(self.lengths[batch[-1]])
                fitting = max(1, _FORWARD_TOKEN_PAIRS // longest**2)
                yield from np.split(batch, range(fitting, len(batch), fitting))
