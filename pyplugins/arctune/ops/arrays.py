"""What the ops' NumPy references share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arctune.errors import InputError

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def float64(values: ArrayLike) -> Floats:
    return np.asarray(values).astype(np.float64)


def stored(attribute: float) -> float:
    return float(np.float32(attribute))


def check_range(op: str, argument: str, values: NDArray, size: int, skip: ArrayLike = 0) -> None:
    bad = np.flatnonzero(((values < 0) | (values >= size)) & ~np.asarray(skip, bool))
    if bad.size:
        raise InputError(
            f"{op}: {argument}[{bad[0]}]: expected a value in [0, {size}), "
            f"got {values.flat[bad[0]]}"
        )


def target_mask(op: str, x: Floats, label: ArrayLike, ignore_index: int) -> Mask:
    """Shaped like x: true at each row's label, and nowhere in an ignored row."""
    labels = np.asarray(label).astype(np.int64).reshape(*x.shape[:-1], 1)
    ignored = labels == ignore_index
    check_range(op, "Label", labels, x.shape[-1], ignored)
    return (labels == np.arange(x.shape[-1])) & ~ignored


def per_row(values: ArrayLike, x: Floats) -> Floats:
    return float64(values).reshape(*x.shape[:-1], 1)
