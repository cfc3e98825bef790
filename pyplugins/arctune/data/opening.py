"""Choosing the reader for a user's data."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from arctune.data import arrays
from arctune.data.dataset import Dataset, Kind
from arctune.data.npy import open_npy
from arctune.data.options import ReadOptions
from arctune.errors import InputError


def open_dataset(
    source: Any,
    *,
    kind: Kind | None = None,
    labelled: bool = True,
    options: ReadOptions | None = None,
) -> Dataset:
    """Open and check a user's data, without holding it in memory."""
    options = options or ReadOptions()
    if isinstance(source, Dataset):
        return source
    if not isinstance(source, str | PathLike):
        x, y = source if isinstance(source, tuple) else (source, None)
        data = arrays.features_dataset(arrays.as_array(x, "x"), "the data")
        return arrays.with_labels(data, arrays.as_array(y, "y")) if labelled else data
    path = Path(source)
    try:
        if path.suffix == ".npy":
            return arrays.features_dataset(open_npy(path), str(path))
        return arrays.read_npz(path, labelled, options)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
