"""How a model's rows lie around its centres, which decides what a further row may do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

GEOMETRY_KEY = "geometry"
SAME_ROW = 1 - 1e-5  # the cosine from which two rows are one
MEASURED_ROWS = 256
_FLATTEST = 4.0  # less takes more rows from other classes; more helps fewer of its own
_NEAR_COPIES = 250.0  # the slope that reaches no more
STEEPEST = 20_000.0  # which rows on a circle need
_ROUNDING = 1e-6  # of a cosine in float32
_TAKEN, _SAFETY = 1e-3, 3  # a third of the slope may take that share of the rows
_LEAST_BIAS = 0.1  # as a share of the cosine distance between rows
_NARROWEST_RELU = 16  # narrower rows are often positive by chance


@dataclass(frozen=True)
class Geometry:
    """The default is for a model that does not say.

    Attributes:
        slope: A correction scores `peak - slope * (1 - cosine)`.
        axis: The unit direction that the rows share, where the centres have less of it. A row
            would then outscore them on every input, so it is no centre until it is `levelled`.
    """

    slope: float = _NEAR_COPIES
    axis: np.ndarray | None = None

    @property
    def peak(self) -> float:
        """Beats a centre that is this very row."""
        return 1 + _ROUNDING * self.slope

    def scores(self, cosines: np.ndarray) -> np.ndarray:
        return self.peak - self.slope * (1 - cosines)

    def height(self, centres: np.ndarray) -> float:
        """The centres' mean cosine to the axis. Vacant ones are zero, and do not count."""
        heights = np.zeros(0) if self.axis is None else centres @ self.axis
        return float(heights.sum() / max(np.count_nonzero(heights), 1))

    def levelled(self, rows: np.ndarray, height: float) -> np.ndarray:
        """Unit `rows`, turned to the cosine `height` to the axis."""
        return rows if self.axis is None else levelled(rows, self.axis, height)

    def metadata(self) -> dict[str, str]:
        axis = None if self.axis is None else self.axis.astype(float).round(6).tolist()
        return {GEOMETRY_KEY: json.dumps({"slope": self.slope, "axis": axis})}


def levelled(rows: np.ndarray, axis: np.ndarray, heights: np.ndarray | float) -> np.ndarray:
    """Unit `rows` [..., width] at the cosines `heights` to `axis`. Zero rows stay zero."""
    along = np.asarray(heights, np.float32)[..., None].clip(-1, 1)
    across = _unit(rows - (rows @ axis)[..., None] * axis)
    turned = along * axis + np.sqrt(1 - along**2) * across
    return turned * rows.any(-1, keepdims=True)


def measure_geometry(
    rows: np.ndarray, labels: np.ndarray, scores: np.ndarray, centres: np.ndarray
) -> Geometry:
    """From a sample of unit `rows`, with each one's best score and a centre of its class."""
    cosines = rows @ rows.T
    # Row i, as a correction, takes row j at any slope below (1 - score j) / (1 - cosine).
    slopes = ((1 - scores) / np.maximum(1 - cosines, 1e-9))[cosines < SAME_ROW]
    slope = _SAFETY * np.quantile(slopes, 1 - _TAKEN) if len(slopes) else _NEAR_COPIES
    slope = float(f"{np.clip(slope, _FLATTEST, STEEPEST):.2g}")
    means = (labels[:, None] == labels) @ rows
    return Geometry(slope, _axis(rows.mean(0), means, centres))


def guess_geometry(rows: np.ndarray, centres: np.ndarray) -> Geometry:
    """From too few rows to measure. Those that a ReLU made lie around the diagonal.

    `centres` is [classes, sub-centres, width].
    """
    if rows.shape[1] < _NARROWEST_RELU or rows.min() < 0:
        return Geometry()
    some = centres[:: max(1, len(centres) // MEASURED_ROWS), 0]
    return Geometry(axis=_axis(np.full(rows.shape[1], rows.mean()), rows, some))


def _axis(mean: np.ndarray, means: np.ndarray, centres: np.ndarray) -> np.ndarray | None:
    """The direction of the `mean` row, if that scores higher on `means` than on `centres`."""
    bias = (_unit(means) @ mean).mean() - (_unit(centres) @ mean).mean()
    return _unit(mean) if bias > _LEAST_BIAS * max(1 - mean @ mean, 1e-4) else None


def _unit(rows: np.ndarray) -> np.ndarray:
    """Along the last axis. Zero stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def read_geometry(metadata: Mapping[str, str], width: int) -> Geometry | None:
    """Raises ValueError for what is damaged."""
    if GEOMETRY_KEY not in metadata:
        return None
    try:
        record = json.loads(metadata[GEOMETRY_KEY])
        slope, axis = float(record["slope"]), record["axis"]
        axis = None if axis is None else np.array(axis, np.float32).reshape(width)
        if 1 <= slope <= STEEPEST and (axis is None or abs(axis @ axis - 1) < 1e-3):
            return Geometry(slope, axis)
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"'{GEOMETRY_KEY}' does not give a slope and an axis")
