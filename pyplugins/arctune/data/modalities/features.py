"""Feeding feature vectors to a model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from arctune.data.backbones import Location
from arctune.data.column_names import column_order
from arctune.data.dataset import Dataset, Rows, row_indices
from arctune.data.labels import listed
from arctune.data.model_inputs import is_companion, model_inputs, only_input
from arctune.data.options import PreprocessOptions
from arctune.data.preprocessor import Preprocessor
from arctune.data.readers.sequences import without_padding
from arctune.data.storage import chunk_slices
from arctune.data.windows import fitted, usual_window
from arctune.errors import InputError

_SOUND_SAMPLES = 16000
_USUAL_FRAMES = 1000
_FORWARD_FRAMES = 2**15


@dataclass
class FeaturePreprocessor(Preprocessor):
    """`masks` and `counts` map the inputs that describe padding to their types."""

    kind = "features"
    forward_rows = 1024

    input: str
    dtype: str
    shape: Sequence[int | None] | None
    columns: Sequence[str] = ()
    masks: dict[str, str] = field(default_factory=dict)
    counts: dict[str, str] = field(default_factory=dict)

    @classmethod
    def recognises(cls, model: onnx.ModelProto) -> bool:
        return True

    @classmethod
    def usual_lengths(cls, model: onnx.ModelProto) -> tuple[int, ...]:
        flat = all(len(value.shape or ()) <= 2 for value in model_inputs(model))
        return (64, _SOUND_SAMPLES if flat else 224)

    @classmethod
    def contents(cls, data: Dataset) -> Iterator[bytes]:
        for rows in _chunks(data):
            yield from (row.tobytes() for row in data.inputs(rows))

    @classmethod
    def shown(cls, data: Dataset, rows: Rows) -> list[str]:
        return [data.place(row) for row in row_indices(rows, len(data)).tolist()]

    @classmethod
    def without_model(cls, data: Dataset, input_name: str) -> FeaturePreprocessor:
        shape = tuple(size or None for size in data.row_shape)
        plain = cls(input_name, "float32", shape, data.columns)
        if None in shape:
            plain.notes = ("With no backbone, each sequence stands for the mean of its vectors.",)
        return plain

    @classmethod
    def for_model(
        cls,
        model: onnx.ModelProto,
        backbone: Location | None,
        options: PreprocessOptions,
        recorded: Preprocessor | None,
        data: Dataset,
    ) -> FeaturePreprocessor:
        columns = recorded.column_names() if recorded else ()
        return cls.for_inputs(model, columns or data.columns)

    @classmethod
    def for_inputs(cls, model: onnx.ModelProto, columns: Sequence[str]) -> FeaturePreprocessor:
        inputs = model_inputs(model)
        main = [value for value in inputs if not is_companion(value)]
        value = main[0] if len(main) == 1 else only_input(model, "features")
        masks: dict[str, str] = {}
        counts: dict[str, str] = {}
        for other in inputs:
            if other is not value:
                (counts if len(other.shape or ()) == 1 else masks)[other.name] = other.dtype.name
        shape = value.shape and value.shape[1:]
        return cls(value.name, value.dtype.name, shape, columns, masks, counts)

    @classmethod
    def described(cls, record: Mapping[str, Any]) -> list[tuple[str, str]]:
        shape = " x ".join(str(size or "any") for size in record["shape"])
        rows = [("features", f"{shape} values, as {record['dtype']}")]
        return rows + ([("columns", listed(record["columns"], 8))] if record.get("columns") else [])

    def column_names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def lengths(self, data: Dataset) -> np.ndarray | None:
        if 0 not in (data := self._unpadded(data)).row_shape:
            return None
        axis = data.row_shape.index(0)
        sizes = (row.shape[axis] for rows in _chunks(data) for row in data.inputs(rows))
        return np.fromiter(sizes, np.int64)

    def training_length(self, lengths: np.ndarray) -> int:
        return usual_window(lengths)

    def most_rows(self, length: int) -> int:
        return _FORWARD_FRAMES // length

    def data_notes(self, data: Dataset, lengths: np.ndarray | None) -> list[str]:
        note = f"Each row of {data.source} was cut to its length, as the rest is padding."
        return [note] * (self._unpadded(data) is not data)

    def noted(self, data: Dataset) -> Dataset:
        notes = tuple(dict.fromkeys([*data.notes, *self.data_notes(data, None)]))
        return replace(data, notes=notes)

    def _unpadded(self, data: Dataset) -> Dataset:
        """Only a model that takes any number of frames does without the padding."""
        shape = self.shape if self.shape and len(self.shape) == 2 else (1, 1)
        axis = next((axis for axis in data._padded_axes if shape[axis] is None), None)
        return data if axis is None else without_padding(data, axis)

    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]:
        data = self._unpadded(data)
        values, lengths, axis = data.inputs(rows), None, None
        if 0 in data.row_shape:
            axis = data.row_shape.index(0)
            if self.shape is not None and not _fits(data.row_shape, self.shape):
                raise InputError(
                    f"{data.source} has rows of shape {_shown(data.row_shape)}, but the model "
                    f"takes {_shown(self.shape)}"
                )
            lengths = np.array([row.shape[axis] for row in values])
            size, zeros = length or int(lengths.min()), bool(self.masks or self.counts)
            values = np.stack([fitted(row, size, axis, zeros) for row in values])
        elif data._lengths is not None:  # for a model of one length that has a mask
            lengths, axis = data._lengths[row_indices(rows, len(data))], data._padded_axes[0]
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
                    f"{_shown(wanted)}"
                )
            values = values.reshape(len(values), *sizes)
        feeds = {self.input: self._typed(values, data, rows)}
        if self.masks or self.counts:
            # Frames lie along the axis that the model leaves open.
            if axis is None and wanted and None in wanted:
                axis = list(wanted).index(None)
            frames = values.shape[-1 if axis is None else 1 + axis]
            counts = np.full(len(values), frames) if lengths is None else lengths.clip(0, frames)
            mask = np.arange(frames) < counts[:, None]
            feeds |= {name: mask.astype(dtype) for name, dtype in self.masks.items()}
            feeds |= {name: counts.astype(dtype) for name, dtype in self.counts.items()}
        return feeds

    def _typed(self, values: np.ndarray, data: Dataset, rows: Rows) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            typed = values.astype(self.dtype, copy=False)
        if typed.dtype.kind in "iu" and (changed := np.argwhere(typed != values)).size:
            first = tuple(changed[0])
            place = data.place(row_indices(rows, len(data))[first[0]])
            raise InputError(
                f"{place} holds {values[first]:g}, but "
                f"the model's input {self.input!r} takes whole numbers ({self.dtype})"
            )
        return typed

    def _input_types(self) -> dict[str, str]:
        return {self.input: self.dtype, **self.masks, **self.counts}

    def _description(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != {}}


def _chunks(data: Dataset) -> Iterator[slice]:
    return chunk_slices(len(data), 4 * math.prod(size or _USUAL_FRAMES for size in data.row_shape))


def _shown(shape: Sequence[int | None]) -> str:
    return f"[{', '.join(str(size or 'any') for size in shape)}]"


def _fits(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(found) == len(wanted) and all(
        size in (None, actual) for actual, size in zip(found, wanted, strict=True)
    )
