"""Class centres that are stored in int8 or float16. ONNX Runtime widens them when it loads."""

import numpy as np

from arctune.data.storage import chunk_slices
from arctune.graph.builder import Builder

NARROW_CENTRES = "arctune.narrow_centres"
_SHORTEST = 1e-12


def narrow_centres(centres: np.ndarray, dtype: str) -> np.ndarray:
    """Keeps the directions of unit rows. Widening and narrowing again gives the same int8 rows."""
    if dtype != "int8":
        return centres.astype(dtype, copy=False)
    result = np.empty(centres.shape, np.int8)
    for rows in chunk_slices(len(centres), centres[0].nbytes):
        largest = np.abs(centres[rows]).max(axis=1, keepdims=True)
        result[rows] = np.rint(centres[rows] * (127 / np.maximum(largest, 1e-30)))
    return result


def widened_centres(stored: np.ndarray) -> np.ndarray:
    """Unit rows. Rounding changes a length, which among close classes would decide the winner."""
    centres = stored.astype(np.float32, copy=False)
    if stored.dtype != np.float32:
        centres /= np.sqrt(np.einsum("ij,ij->i", centres, centres)).clip(_SHORTEST)[:, None]
    return centres


def add_widening(b: Builder, out: str) -> None:
    """Computes `out` from the value NARROW_CENTRES, as `widened_centres` does."""
    centres = b.cast(NARROW_CENTRES, np.float32)
    b.op("Div", centres, b.op("Max", b.op("ReduceL2", centres, [1]), _SHORTEST), out=out)
