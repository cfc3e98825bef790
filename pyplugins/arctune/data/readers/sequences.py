"""Datasets of sequences of feature vectors that differ in length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.limits import check_width
from arctune.errors import InputError


def are_sequences(rows: Any) -> bool:
    """Whether `rows` are matrices of more than one shape. Vectors that differ are a mistake."""
    if not isinstance(rows, list | tuple) and getattr(rows, "dtype", None) != np.dtype(object):
        return False
    try:
        matrices = len(rows) > 1 and np.ndim(next(iter(rows))) == 2
        return matrices and len(set(map(np.shape, rows))) > 1
    except (TypeError, ValueError):
        return False


def sequences_dataset(given: Sequence[Any], source: str) -> Dataset:
    """Matrices that differ along one axis, which is 0 in `row_shape`."""
    rows, axis = list[np.ndarray](), None

    def place(row: int) -> str:
        return f"{source}, row {row} (counting from 0)"

    for row, values in enumerate(map(np.asarray, given)):
        if values.dtype.kind not in "biuf":
            raise InputError(f"{place(row)}: the features must be real numbers, not {values.dtype}")
        first = rows[0].shape if rows else values.shape
        differing = [i for i, size in enumerate(values.shape[:2]) if size != first[i]]
        axis = differing[0] if axis is None and differing else axis
        if values.ndim != 2 or differing not in ([], [axis]):
            raise InputError(
                f"{place(row)}: the shape is {values.shape}, but row 0 has {first}, and sequences "
                "may differ only in length"
            )
        if not values.size:
            raise InputError(f"{place(row)}: the sequence is empty")
        check_width(values.size, place(row))
        with np.errstate(over="ignore"):
            rows.append(values.astype(np.float32, copy=False))
        if not np.isfinite(rows[-1]).all():
            raise InputError(f"{place(row)}: a feature is not a finite float32 number")
    return Dataset(
        source=source,
        kind="features",
        row_shape=tuple(size * (i != axis) for i, size in enumerate(rows[0].shape)),
        _count=len(rows),
        _read=lambda chosen: [rows[row] for row in chosen.tolist()],
        _place=place,
    )


def with_lengths(data: Dataset, lengths: np.ndarray) -> Dataset:
    """Marks matrices as padded, if the shortest shows it. An array of that name may be anything."""
    if lengths.size != len(data) or lengths.dtype.kind not in "iu" or lengths.min() < 1:
        return data
    lengths = lengths.ravel().astype(np.int64)
    (row,), shape = data.inputs([lengths.argmin()]), data.row_shape
    # The last two frames only, as features of padded sound settle a frame or two after its end.
    ends = [np.moveaxis(row, axis, 0)[lengths.min() :][-2:] for axis in (0, 1)]
    axes = [i for i, end in enumerate(ends) if len(end) and (end == end[0]).all()]
    axes = [i for i in sorted(axes, key=shape.__getitem__) if shape[i] >= lengths.max()]
    return replace(data, _lengths=lengths, _padded_axes=tuple(axes)) if axes else data


def without_padding(data: Dataset, axis: int) -> Dataset:
    """Padded matrices as sequences."""
    lengths, read = data._lengths, data._read
    assert lengths is not None

    def read_cut(rows: np.ndarray) -> list[np.ndarray]:
        pairs = zip(read(rows), lengths[rows].tolist(), strict=True)
        return [values.take(range(length), axis) for values, length in pairs]

    shape = tuple(size * (i != axis) for i, size in enumerate(data.row_shape))
    return replace(data, row_shape=shape, _read=read_cut)
