"""A data set as batches of a model's inputs."""

from collections.abc import Iterator

import numpy as np
import onnx

from arctune.convert.backbone import mask_input
from arctune.data import Dataset, Preprocessor

_FORWARD_ROWS = {"features": 1024, "images": 32, "text": 32}
_FORWARD_VALUES = 2**22


class Inputs:
    def __init__(self, data: Dataset, preprocessor: Preprocessor, model: onnx.ModelProto) -> None:
        self.data = data
        self.preprocessor = preprocessor
        self._length = None
        self.lengths = preprocessor.lengths(data)  # tokens per row, if batches differ in length
        if self.lengths is not None:
            if model.graph.input[0].type.tensor_type.shape.dim[1].dim_value:
                self.lengths = None
            elif not mask_input(model):  # padding would change the results
                self._length, self.lengths = int(self.lengths.max()), None

    def feeds(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return self.preprocessor.feeds(self.data, rows, length=self._length)

    def batches(self, rows: np.ndarray | None = None, most: int = 1024) -> Iterator[np.ndarray]:
        """Covers `rows`, by default all, in batches for a forward pass. Texts go by length."""
        rows = np.arange(len(self.data)) if rows is None else rows
        if self.lengths is not None:
            rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        values = int(np.prod(self.data.row_shape))
        size = max(1, min(_FORWARD_ROWS[self.data.kind], most, _FORWARD_VALUES // values))
        return (rows[start : start + size] for start in range(0, len(rows), size))
