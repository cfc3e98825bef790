"""The threshold that 95% of new rows reach, from the scores of held-out rows.

Scores rise with the rows that a centre was made from. So each is first moved to what it would be
with all of its class's rows, and classes of very different sizes get thresholds of their own. The
sums are done on Fisher's z = artanh(score), whose spread hardly depends on its level.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from arctune.model.export import Thresholds
from arctune.train.selection import Outcome, effective_rows
from arctune.train.split import Split

_REJECTED, _NORMAL_QUANTILE = 0.05, 1.645
_FEWEST_ROWS = 2.5
_EVEN_TRUST_ROWS = 100  # where the counted quantile weighs as much as the normal curve's
_OWN_THRESHOLD = 0.15  # of the scores' deviation: the least difference that is stored
_ROUNDING = 1e-6  # of a float32 cosine


@dataclass(frozen=True)
class Calibration:
    """In z, a class of n rows has the threshold `ceiling - slope * shortfall(n, cosine)`."""

    overall: float
    ceiling: float = 0.0
    slope: float = 0.0
    cosine: float = 1.0
    deviation: float = 0.0

    def thresholds(self, classes: Sequence[str], sizes: np.ndarray) -> Thresholds:
        """`sizes` counts each class's distinct rows."""
        own = self.ceiling - self.slope * _shortfall(sizes, self.cosine)
        differs = abs(own - _z(self.overall)) > _OWN_THRESHOLD * self.deviation
        differs &= (sizes > 0) & (np.ptp(own) > 0) & (self.overall > 0)
        shares = (_cosine(own) / (self.overall or 1)).clip(0.05).round(7).tolist()
        factors = {classes[number]: shares[number] for number in np.flatnonzero(differs).tolist()}
        return Thresholds(self.overall, factors, self.overall)

    def lowered_to(self, trained_on: np.ndarray, split: Split) -> "Calibration":
        """A refit may score lower than the folds did. New rows do no better than its own."""
        level = _quantile(_z(trained_on), split.weights, _REJECTED)
        excess = max(0.0, float(_z(self.overall)) - level)
        if not excess:
            return self
        return replace(self, overall=float(_cosine(level)), ceiling=self.ceiling - excess)

    def lowered_by(self, cosine: float) -> "Calibration":
        level = self.overall - cosine
        excess = float(_z(self.overall) - _z(level))
        return replace(self, overall=level, ceiling=self.ceiling - excess)


def calibrate(
    outcome: Outcome, split: Split, labels: np.ndarray, on_all_rows: bool
) -> Calibration | None:
    """None if there are too few rows. `on_all_rows` says what the exported model is made from."""
    weights = split.weights / split.weights.sum()
    if effective_rows(weights, split.groups) < _FEWEST_ROWS:
        return None
    # Of each row's best class and of its own, as they were in its fold.
    classes, sizes = np.stack([outcome.classes, labels[split.rows]]), np.empty((2, len(weights)))
    for fold in range(split.fold_count):
        own = split.class_sizes(labels[split.training_rows(fold, len(labels))])
        sizes[:, split.places(fold)] = own[classes[:, split.places(fold)]]
    cosine = _true_cosine(*(_quantile(x, weights, 0.5) for x in (outcome.scores, sizes[0])))
    in_fold, final_sizes = _shortfall(sizes, cosine), split.class_sizes(labels)[classes]
    z, right = _z(outcome.scores), classes[0] == classes[1]
    # The classes' own thresholds serve rows that come as the training rows did, too.
    mixed = weights + weights * final_sizes[1] / (weights @ final_sizes[1])
    # A mistake scores low whatever the size of the class that it went to.
    told = mixed * right if right.any() else mixed
    slope = _slope(z, in_fold[0], told, effective_rows(told, split.groups))
    final = _shortfall(final_sizes, cosine) if on_all_rows else in_fold
    # A mistake's own class was close behind, and its score rises too.
    rises = slope * (in_fold - final)
    z = z + np.maximum(rises[0], rises[1] / 2)
    lifted = z + slope * final[0]
    deviation = math.sqrt(np.cov(lifted, aweights=mixed, ddof=0))
    overall = float(_cosine(_low(z, weights, split)))
    return Calibration(overall, _low(lifted, mixed, split), slope, cosine, deviation)


def _z(scores: np.ndarray | float) -> np.ndarray:
    return np.arctanh(np.clip(np.float64(1) * scores, _ROUNDING - 1, 1 - _ROUNDING))


def _cosine(z: np.ndarray | float) -> np.ndarray:
    return np.tanh(z) - _ROUNDING  # so that a tie is accepted


def _shortfall(sizes: np.ndarray, cosine: float) -> np.ndarray:
    """What z loses where the centre is the mean of n rows, each at `cosine` to the true one."""
    n = np.maximum(sizes, 1)
    return _z(cosine) - _z(cosine * np.sqrt(n * cosine**2 / (1 + (n - 1) * cosine**2)))


def _true_cosine(score: float, size: float) -> float:
    """The cosine to the true centre of rows that have `score` against the mean of `size` others."""
    square, n = min(max(score, 0.05), 1.0) ** 2, max(size, 1)
    half = square * (n - 1) / (2 * n)
    return min(1.0, math.sqrt(half + math.sqrt(half**2 + square / n)))


def _slope(z: np.ndarray, shortfall: np.ndarray, weights: np.ndarray, rows: float) -> float:
    """Quantile regression. Class means have the slope 1, which stands unless it is ruled out."""
    slopes, losses = np.linspace(0, 4, 41), []
    for slope in slopes:
        lifted = z + slope * shortfall
        errors = lifted - _quantile(lifted, weights, _REJECTED)
        losses.append(weights @ (errors * (_REJECTED - (errors < 0))))
    plausible = slopes[np.array(losses) <= min(losses) * math.exp(3 / rows) + 1e-12]
    return float(plausible[abs(plausible - 1).argmin()])


def _low(z: np.ndarray, weights: np.ndarray, split: Split) -> float:
    """The level that 5% fall below. Few rows give a noisy count, so it leans on a normal curve."""
    rows = effective_rows(weights, split.groups)
    freedom = max(rows - 1, 1)
    spread = math.sqrt(np.cov(z, aweights=weights, ddof=0) * (rows + 1) / freedom)
    student = _NORMAL_QUANTILE + 1.5 / freedom + 2 / freedom**2
    curve = float(np.average(z, weights=weights)) - student * spread
    # A new row falls below the k-th lowest of n with probability k / (n + 1).
    counted = _quantile(z, weights, max(0, (_REJECTED * (rows + 1) - 0.5) / rows))
    trust = rows / (rows + _EVEN_TRUST_ROWS)
    return trust * counted + (1 - trust) * curve


def _quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    order = np.argsort(values, kind="stable")
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(share * weights.sum(), middles, values[order]))
