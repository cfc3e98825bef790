"""How often a model names the right class, and how often two untrained methods do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.labels import listed
from arctune.report.similarity import BLOCK_ROWS, Embeddings, class_means, nearest

_CONFUSIONS = 10
# Past this many multiply-adds, the baselines are measured on a sample of the rows.
_BASELINE_WORK = 5 * 10**11
_LEAST_SAMPLE = 1000


@dataclass(frozen=True)
class Confusion:
    """`count` of the `rows` of class `actual` were taken for `predicted`."""

    actual: str
    predicted: str
    count: int
    rows: int


@dataclass(frozen=True)
class Classification:
    """Accuracy over the `rows` of classes that the model knows; None if there are none.

    `interval` is its 95% Wilson interval, and `balanced_accuracy` the mean over classes.
    """

    accuracy: float | None
    interval: tuple[float, float] | None
    balanced_accuracy: float | None
    rows: int
    unseen_rows: int
    confusions: Sequence[Confusion]


@dataclass(frozen=True)
class Baselines:
    """Accuracies without training. With `sampled`, `rows` is a random part of the data."""

    nearest_class_mean: float
    nearest_neighbour: float
    rows: int
    sampled: bool


def _wilson_interval(share: float, count: int) -> tuple[float, float]:
    z_squared = 1.959964**2
    centre = count * share + z_squared / 2
    spread = math.sqrt(z_squared * (count * share * (1 - share) + z_squared / 4))
    low, high = ((centre + side) / (count + z_squared) for side in (-spread, spread))
    return max(0.0, low), min(1.0, high)


def classification(
    labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> Classification:
    """Score predictions. `classes` are the model's; larger labels are unseen, and only counted."""
    labels, predicted = np.asarray(labels, np.int64), np.asarray(predicted, np.int64)
    known = labels < len(classes)
    labels, predicted, unseen = labels[known], predicted[known], int((~known).sum())
    if not len(labels):
        return Classification(None, None, None, 0, unseen, ())
    right = labels == predicted
    sizes, hits = np.bincount(labels), np.bincount(labels, right)
    pairs, counts = np.unique(labels[~right] * len(classes) + predicted[~right], return_counts=True)
    confusions = []
    for index in np.argsort(-counts, kind="stable")[:_CONFUSIONS]:
        actual, taken_for = divmod(int(pairs[index]), len(classes))
        confusions.append(
            Confusion(classes[actual], classes[taken_for], int(counts[index]), int(sizes[actual]))
        )
    accuracy = float(right.mean())
    return Classification(
        accuracy=accuracy,
        interval=_wilson_interval(accuracy, len(labels)),
        balanced_accuracy=float((hits[sizes > 0] / sizes[sizes > 0]).mean()),
        rows=len(labels),
        unseen_rows=unseen,
        confusions=confusions,
    )


def baselines(
    train_embeddings: Embeddings,
    train_labels: np.ndarray,
    eval_embeddings: Embeddings,
    eval_labels: np.ndarray,
) -> Baselines | None:
    """Classify by cosine alone, over the evaluation rows of classes that were trained on."""
    present, compact = np.unique(train_labels, return_inverse=True)
    rows = np.flatnonzero(eval_labels <= present[-1])
    if not len(rows):
        return None
    affordable = max(_LEAST_SAMPLE, _BASELINE_WORK // math.prod(train_embeddings.shape))
    sampled = len(rows) > affordable
    if sampled:
        rows = np.sort(np.random.default_rng(0).choice(rows, affordable, replace=False))
    means = class_means(train_embeddings, compact, len(present))

    def accuracy(gallery: Embeddings, gallery_labels: np.ndarray) -> float:
        right = 0
        for start in range(0, len(rows), BLOCK_ROWS):
            part = rows[start : start + BLOCK_ROWS]
            closest, _ = nearest(eval_embeddings[part], gallery)
            right += int((gallery_labels[closest] == eval_labels[part]).sum())
        return right / len(rows)

    return Baselines(
        accuracy(means, present), accuracy(train_embeddings, train_labels), len(rows), sampled
    )


def unseen_class_notes(data: Dataset, classes: Sequence[str]) -> list[str]:
    """Name the classes of `data.with_classes(classes)` that are new, in case they are misspelt."""
    unseen = data.classes[len(classes) :]
    return [f"{data.source} has classes that the model lacks: {listed(unseen, 5)}."] * bool(unseen)
