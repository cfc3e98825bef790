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


def without_padding(data: Dataset, lengths: np.ndarray) -> Dataset:
    """Rows that were padded at the end, each cut to its length."""
    if lengths.shape != (len(data),) or lengths.dtype.kind not in "iu":
        raise InputError(f"{data.source}: the lengths must be one integer for each row")
    longest, shape, read = int(lengths.max()), data.row_shape, data._read
    if lengths.min() < 1 or longest > max(shape):
        row = int(lengths.argmin() if lengths.min() < 1 else lengths.argmax())
        raise InputError(f"{data.place(row)}: the length is {lengths[row]}, in a row of {shape}")
    axes = [i for i in (0, 1) if shape[i] >= longest]
    if len(axes) == 2:  # the padding tells: it is one value
        row = int(lengths.argmin())
        tails = [np.split(data.inputs([row])[0], [lengths[row]], i)[1] for i in axes]
        axes = [i for i in axes if (tails[i] == tails[i].ravel()[:1]).all()]
        axes = sorted(axes or [i for i in (0, 1) if shape[i] == longest], key=shape.__getitem__)
    if not axes:
        raise InputError(f"{data.source}: neither axis of the rows, {shape}, shows the padding")

    def read_cut(rows: np.ndarray) -> list[np.ndarray]:
        pairs = zip(read(rows), lengths[rows].tolist(), strict=True)
        return [values.take(range(length), axes[0]) for values, length in pairs]

    return replace(
        data, row_shape=tuple(size * (i != axes[0]) for i, size in enumerate(shape)), _read=read_cut
    )
