"""Finding black and white in images of more than 8 bits, which seldom fill their type.

One range serves all the images of a type, so that a darker image stays darker.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.decoding import FULL_LEVELS, Levels, deep_pixels
from arctune.errors import InputError

_USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_OVERSHOOT = 0.05  # as filters and resampling leave it
_LEAST_FILL = 1 / 8
_STRAY_SHARE = 0.001


def fit_levels(data: Dataset, recorded: Levels | None) -> Levels | None:
    """Return [black, white] for each type, or None if the images fill their types."""
    bounds: dict[str, list[np.ndarray]] = defaultdict(list)
    for rows in data.batches(4096):
        for path in data.inputs(rows):
            try:
                found = deep_pixels(path)
            except InputError:
                continue  # Its name is given when it is fed.
            if found and (values := found[1][np.isfinite(found[1])]).size:
                shares = [0, _STRAY_SHARE, 1 - _STRAY_SHARE, 1]
                bounds[found[0]].append(np.quantile(values, shares, method="nearest"))
    if (colour := bounds.pop("colour", None)) and 0 < np.max(colour) < 255 * _LEAST_FILL / 2:
        raise InputError(
            f"{data.source}: the 16-bit colour images use little of their range, and only their "
            "top 8 bits can be read; save them with 8 bits a channel, or scaled to all 16"
        )
    levels = {
        name: _range(np.array(found, float)) or FULL_LEVELS[name]
        for name, found in sorted(bounds.items())
    }
    if recorded is None and all(levels[name] == FULL_LEVELS[name] for name in levels):
        return None
    return {**levels, **(recorded or {})}


def _range(bounds: np.ndarray) -> list[float] | None:
    """`bounds` has a row for each image: its least value, two quantiles and its greatest."""
    (low, most_low), (most_high, high) = bounds[:, :2].min(0), bounds[:, 2:].max(0)
    if 0 < most_high - most_low < (high - low) * _LEAST_FILL:  # hot pixels, or marks for no data
        low, high = most_low, most_high
    for white in _USUAL_WHITES:
        holds = -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white
        if holds and high - low >= _LEAST_FILL * white:
            return [0.0, float(white)]
    return [float(low), float(high)] if low < high else None
