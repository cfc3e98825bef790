"""Bringing sequences of different lengths to one, as a batch that trains must have."""

import math

import numpy as np


def usual_window(lengths: np.ndarray) -> int:
    """Nine rows in ten fit whole."""
    return math.ceil(np.quantile(lengths, 0.9))


def fitted(row: np.ndarray, length: int, axis: int = 0, zeros: bool = False) -> np.ndarray:
    """The middle of a longer row. A shorter one is repeated, which keeps its statistics."""
    if (spare := row.shape[axis] - length) >= 0:
        return row.take(np.arange(length) + spare // 2, axis)
    widths = [(0, -spare * (each == axis)) for each in range(row.ndim)]
    return np.pad(row, widths, "constant" if zeros else "wrap")
