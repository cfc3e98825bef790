"""Chooses among models by what they made of the held-out rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from arctune.train.split import Split

_NEGLIGIBLE = 0.005  # of accuracy
_LARGEST_TIE = 0.01
# What training is taken to cost a class that no held-out row speaks for.
_UNMEASURED_LOSS = 0.15


class Outcome(NamedTuple):
    """The best class, and its score, for each entry of a split."""

    classes: np.ndarray
    scores: np.ndarray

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
    least = best - (min(error, _LARGEST_TIE) if split.refit[0] else 1e-9)
    return max(epoch for epoch, value in enumerate(accuracies, 1) if value >= least)


def select(
    outcomes: Mapping[str, Outcome], split: Split, labels: np.ndarray, preferred: str | None = None
) -> str:
    """The most accurate of those that clearly lose nothing to the first. A tie goes to the later.

    The `preferred` one is taken unless it measures worse than the first.
    """
    right = {name: found.classes == labels[split.rows] for name, found in outcomes.items()}
    first, *others = right
    weights = split.weights / split.weights.sum()
    measured, rows = min(1.0, split.weights.sum()), effective_rows(weights, split.groups)
    as_they_come = weights * np.bincount(labels)[labels[split.rows]]

    if preferred and weights @ right[preferred] >= weights @ right[first] - 1e-9:
        return preferred

    def is_safe(name: str) -> bool:
        differences = right[name].astype(float) - right[first]
        gain = weights @ differences
        # One more disagreement than was seen, so that a tie on a few rows proves nothing.
        variance = np.square(np.bincount(split.groups, weights * (differences - gain))).sum()
        least = measured * (gain - math.sqrt(variance + rows**-2))
        least -= (1 - measured) * _UNMEASURED_LOSS
        return min(least, np.average(differences, weights=as_they_come)) >= -_NEGLIGIBLE

    safe = [first, *(name for name in others if name != preferred and is_safe(name))]
    return max(reversed(safe), key=lambda name: round(float(weights @ right[name]), 9))
