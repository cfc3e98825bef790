"""Rejecting inputs whose best score is below a threshold."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from arctune.errors import InputError


@dataclass(frozen=True)
class Rejection:
    """What a threshold does, as shares of the rows. A share of no rows is None."""

    threshold: float
    known_rows: int
    known_accepted: float | None
    accuracy_when_accepted: float | None
    unknown_rows: int
    unknown_rejected: float | None


def _share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if len(flags) else None


def _sorted_scores(scores: np.ndarray, share: float) -> np.ndarray:
    if not 0 < share <= 1:
        raise InputError(f"a share of the rows must be above 0 and at most 1, not {share}")
    ordered = np.sort(np.asarray(scores, np.float32))
    if not len(ordered) or not np.isfinite(ordered).all():
        raise InputError("a threshold needs some rows to calibrate on, with finite scores")
    return ordered


def calibrate_threshold(known_scores: np.ndarray, accept: float = 0.95) -> float:
    """Return the highest threshold that accepts at least `accept` of the known rows."""
    ordered = _sorted_scores(known_scores, accept)
    return float(ordered[-max(1, math.ceil(round(accept * len(ordered), 6)))])


def threshold_against(unknown_scores: np.ndarray, reject: float = 0.95) -> float:
    """Return the lowest threshold that rejects at least `reject` of the unknown rows."""
    ordered = _sorted_scores(unknown_scores, reject)
    last = ordered[max(1, math.ceil(round(reject * len(ordered), 6))) - 1]
    return float(np.nextafter(last, np.float32(np.inf)))


def relative_scores(scores: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Best scores on the scale of the model's threshold, given their classes' factors."""
    return np.where(scores > 0, scores / factors, scores)  # a threshold below 0 is the same for all


def rejection(
    threshold: float,
    best_scores: np.ndarray,
    labels: np.ndarray,
    predicted: np.ndarray,
    class_count: int,
) -> Rejection:
    """Accept the scores at or above `threshold`. Labels from `class_count` up are unknown."""
    accepted, known = best_scores >= threshold, labels < class_count
    return Rejection(
        threshold=float(threshold),
        known_rows=int(known.sum()),
        known_accepted=_share(accepted[known]),
        accuracy_when_accepted=_share((labels == predicted)[known & accepted]),
        unknown_rows=int((~known).sum()),
        unknown_rejected=_share(~accepted[~known]),
    )
