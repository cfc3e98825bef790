"""Verification: telling whether two examples are of one class, by the cosine between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arctune.errors import InputError
from arctune.report.similarity import Embeddings, unit_rows

_MAX_ROWS = 10_000
_SAMPLED_ROWS_PER_CLASS = 20
_BLOCK_ROWS = 1024
# Pairs are counted in bins of chord length, which is finest where cosines crowd towards 1.
_BINS = 2**17
_FALSE_ACCEPT_RATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# A rate is reported only where at least this many impostor pairs stand behind it.
_LEAST_FALSE_ACCEPTS = 10
_CURVE_POINTS = 100


@dataclass(frozen=True)
class OperatingPoint:
    """What accepting the pairs whose cosine is above `threshold` gives."""

    false_accept_rate: float
    true_accept_rate: float
    threshold: float


@dataclass(frozen=True)
class Verification:
    """`roc` holds (false-accept rate, true-accept rate); `auc` is the area under it."""

    equal_error_rate: float
    auc: float
    operating_points: Sequence[OperatingPoint]
    roc: Sequence[tuple[float, float]]
    classes: int
    genuine_pairs: int
    impostor_pairs: int
    sampled: bool


def _sample_rows(labels: np.ndarray) -> np.ndarray:
    """Take several rows from each of some classes, so that genuine pairs remain."""
    if len(labels) <= _MAX_ROWS:
        return np.arange(len(labels))
    random = np.random.default_rng(0)
    _, compact, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # Classes in a random order, those with a single row last.
    turn = random.permutation(len(counts)) + len(counts) * (counts == 1)
    shuffled = random.permutation(len(labels))
    rows = shuffled[np.argsort(turn[compact[shuffled]], kind="stable")]
    sizes = counts[np.argsort(turn)]
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    per_class = max(_SAMPLED_ROWS_PER_CLASS, _MAX_ROWS // len(counts))
    return np.sort(rows[rank < per_class][:_MAX_ROWS])


def _count_pairs(
    embeddings: Embeddings, labels: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Histograms of the impostor pairs and of the genuine pairs, the closest first."""
    counts = np.zeros(2 * _BINS, np.int64)
    blocks = [rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS)]
    for index, left in enumerate(blocks):
        units = unit_rows(embeddings[left], np.float64)
        if not np.isfinite(units).all():
            raise InputError("the model gives embeddings that are not finite")
        for right in blocks[: index + 1]:
            cosines = units @ unit_rows(embeddings[right], np.float64).T
            chords = np.sqrt(np.clip((1 - cosines) / 2, 0, 1))
            bins = np.minimum((chords * _BINS).astype(np.int32), _BINS - 1)
            bins[labels[left][:, None] == labels[right]] += _BINS
            pairs = bins[np.tri(len(left), k=-1, dtype=bool)] if right is left else bins.ravel()
            counts += np.bincount(pairs, minlength=2 * _BINS)
    return counts[:_BINS], counts[_BINS:]


def verification(embeddings: Embeddings, labels: np.ndarray) -> Verification | None:
    """Compare every pair of rows, or of a sample of 10,000 rows.

    Returns None unless there are both pairs of one class and pairs of two.
    """
    labels = np.asarray(labels)
    rows = _sample_rows(labels)
    impostors, genuine = _count_pairs(embeddings, labels, rows)
    impostor_pairs, genuine_pairs = int(impostors.sum()), int(genuine.sum())
    if not impostor_pairs or not genuine_pairs:
        return None
    # Entry i accepts the first i bins.
    false_accepts = np.append(0, impostors.cumsum()) / impostor_pairs
    true_accepts = np.append(0, genuine.cumsum()) / genuine_pairs

    def last_within(rates: float | np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(false_accepts, rates, side="right") - 1)

    points = []
    for rate in _FALSE_ACCEPT_RATES:
        if rate * impostor_pairs >= _LEAST_FALSE_ACCEPTS:
            edge = int(last_within(rate))
            threshold = 1 - 2 * (edge / _BINS) ** 2
            points.append(OperatingPoint(rate, float(true_accepts[edge]), threshold))
    curve = np.unique(last_within(np.geomspace(1 / impostor_pairs, 1, _CURVE_POINTS)))
    return Verification(
        equal_error_rate=float(np.interp(1, false_accepts + true_accepts, false_accepts)),
        auc=float(np.trapezoid(true_accepts, false_accepts)),
        operating_points=points,
        roc=list(zip(false_accepts[curve].tolist(), true_accepts[curve].tolist(), strict=True)),
        classes=len(np.unique(labels[rows])),
        genuine_pairs=genuine_pairs,
        impostor_pairs=impostor_pairs,
        sampled=len(rows) < len(labels),
    )
