"""The values that flow through a graph: arrays, and now and then a sequence or a map."""

from typing import Any

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype(np.float16), BFLOAT16)
FLOATS = (*HALVES, np.dtype(np.float32), np.dtype(np.float64))

Values = dict[str, Any]


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def is_text(value: np.ndarray) -> bool:
    return value.dtype.kind in "OSUT"


def widened(value: Any, dtype: type = np.float64) -> Any:
    """A float array in at least the precision of `dtype`; anything else as it is."""
    narrow = is_float(value) and value.itemsize < np.dtype(dtype).itemsize
    return value.astype(dtype) if narrow else value


def roundoff(dtype: np.dtype) -> float:
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def as_array(value: Any) -> np.ndarray:
    """A tensor as it is, and the contents of a sequence or a map as one vector."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)], np.float32)
    if isinstance(value, list):
        return np.concatenate([as_array(item).ravel() for item in value]) if value else np.empty(0)
    return np.empty(0) if value is None else np.asarray(value)


def has_nan(value: Any) -> bool:
    array = as_array(value)
    return is_float(array) and bool(np.isnan(array).any())


def is_all_nan(value: Any) -> bool:
    """Of more than one element: graphs do use a single NaN as a marker."""
    return is_float(value) and value.size > 1 and np.isnan(value.flat[0]) and np.isnan(value).all()
