"""Chooses among models by what they made of the held-out rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from arctune.train.split import Split

_NEGLIGIBLE = 0.005  # of accuracy
_USUAL_TIE = 0.01
_SMALL_CLASS = 5  # rows
# What training is taken to cost a class that no held-out row speaks for.
_UNMEASURED_LOSS = 0.15


class Outcome(NamedTuple):
    """The best class, and its score, for each entry of a split."""

    classes: np.ndarray
    scores: np.ndarray

    def first(self, split: Split) -> "Outcome":
        """For a split that has only the first folds."""
        return Outcome(self.classes[: len(split.rows)], self.scores[: len(split.rows)])

    @classmethod
    def joined(cls, folds: Iterable["Outcome"]) -> "Outcome":
        return cls(*map(np.concatenate, zip(*folds, strict=True)))


def effective_rows(weights: np.ndarray, groups: np.ndarray) -> float:
    """How many independent rows of one weight would tell as much."""
    totals = np.bincount(groups, weights)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def accuracy(
    split: Split, labels: np.ndarray, classes: np.ndarray, places: slice = slice(None)
) -> float:
    """The mean over classes."""
    right = classes == labels[split.rows[places]]
    return min(1.0, float(np.average(right, weights=split.weights[places])))


def best_epoch(accuracies: Sequence[float], split: Split) -> int:
    """The last of the best, from 1. Luck does not outlast a refit, so noise is a tie there."""
    best = max(accuracies)
    error = math.sqrt(best * (1 - best) / effective_rows(split.weights, split.groups))
    # Epochs agree on most rows, so their differences are less noisy than their accuracies.
    tie = max(min(error, _USUAL_TIE), 0.7 * error) if split.refit[0] else 1e-9
    return max(epoch for epoch, value in enumerate(accuracies, 1) if value >= best - tie)


class _Gain(NamedTuple):
    """Of one model over another: the mean over classes, its standard error, and that over rows."""

    mean: float
    error: float
    as_rows_come: float


def _gain(outcome: Outcome, rival: Outcome, split: Split, labels: np.ndarray) -> _Gain:
    wanted, weights = labels[split.rows], split.weights / split.weights.sum()
    differences = (outcome.classes == wanted).astype(float) - (rival.classes == wanted)
    mean = float(weights @ differences)
    variance = np.square(np.bincount(split.groups, weights * (differences - mean))).sum()
    # One more disagreement than was seen, so that a tie on a few rows proves nothing.
    error = math.sqrt(variance + effective_rows(weights, split.groups) ** -2)
    return _Gain(
        mean, error, np.average(differences, weights=weights * np.bincount(labels)[wanted])
    )


def clear_loss(refit: Outcome, folds: Outcome, split: Split, labels: np.ndarray) -> float:
    """How much worse a model is on rows that it trained on than its folds were without them.

    A loss within the noise is 0.
    """
    gain = _gain(refit, folds, split, labels)
    return -gain.mean if -gain.mean > 2 * gain.error + _NEGLIGIBLE else 0.0


def _over_all_classes(gain: float, split: Split, labels: np.ndarray, spared: float = 0.0) -> float:
    """Where the embedding trains, a class without rows may lose everything."""
    unmeasured = max(0.0, 1 - split.weights.sum() - spared)
    absent = min(1 - np.count_nonzero(np.bincount(labels)) / len(split.distinct), unmeasured)
    return (1 - unmeasured) * gain - absent - (unmeasured - absent) * _UNMEASURED_LOSS


def select(outcomes: Mapping[str, Outcome], split: Split, labels: np.ndarray) -> str:
    """The most accurate of those that clearly lose nothing to the first; the later of a tie."""
    first = next(iter(outcomes))
    gains = {name: _gain(found, outcomes[first], split, labels) for name, found in outcomes.items()}
    safe = [
        name
        for name, gain in gains.items()
        if name == first
        or min(_over_all_classes(gain.mean - gain.error, split, labels), gain.as_rows_come)
        >= -_NEGLIGIBLE
    ]
    return max(reversed(safe), key=lambda name: round(gains[name].mean, 9))


def holds_up(
    outcome: Outcome,
    baseline: Outcome,
    best: Outcome,
    split: Split,
    labels: np.ndarray,
    asked_for: bool,
    faces_the_best: bool,
    held: bool = False,
) -> bool:
    """Whether to take a model that is expected to be better, unless the held-out rows say no.

    `held` says that it keeps the classes without held-out rows in place.
    """
    over_baseline, over_best = (_gain(outcome, rival, split, labels) for rival in (baseline, best))
    lead = _over_all_classes(over_baseline.mean, split, labels, spared=0.05)
    if held:
        return over_baseline.mean >= -1e-9
    if asked_for and not faces_the_best:
        return lead >= -1e-9
    # A fold scores one row of a small class, and trains on too few to show what all would gain.
    sizes = split.class_sizes(labels).round()
    doubt = int(np.mean(sizes[sizes > 0] <= _SMALL_CLASS) >= 0.5)  # standard errors
    if not asked_for:
        lead = min(lead, over_baseline.as_rows_come + _NEGLIGIBLE)
    no_loss = lead + 1e-9 >= -doubt * over_baseline.error
    return no_loss and over_best.mean >= -(1 + doubt) * over_best.error
