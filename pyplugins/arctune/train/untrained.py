"""Heads that need no training: the class means, before and after whitening."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arctune.data import DiskArray
from arctune.data.storage import chunk_slices
from arctune.model.projection import Projection
from arctune.report.similarity import add_by_class, unit_rows
from arctune.train.distributed.centres import AllCentres
from arctune.train.head import starting_centres

# How far the covariance within classes is drawn towards the identity, beyond what its noise asks.
_SHRINKAGES = {"lightly whitened class means": 0.7, "whitened class means": 0.1}
_WIDEST = 2048
_MOST_MEAN_VALUES = 2**24
_COVARIANCE_ROWS = 20_000
_BASIS_CLASSES = 4096


@dataclass(frozen=True)
class UntrainedHead:
    """`centres` is [classes * sub-centres, width], in the space that `projection` leads to."""

    projection: Projection | None
    centres: np.ndarray


def labels_of(labels: np.ndarray, rows: np.ndarray, first_class: int = 0) -> np.ndarray:
    """Counted from `first_class`, and negative outside `rows`."""
    own = np.full(len(labels), -1)
    own[rows] = labels[rows] - first_class
    return own


def resizing(centres: np.ndarray | AllCentres, width: int, seed: int) -> np.ndarray:
    """A matrix [size, width] that keeps the products with `centres`, as far as `width` allows."""
    size, random = centres.shape[1], np.random.default_rng(seed)
    if width >= size:
        return np.eye(size, width, dtype=np.float32)
    sample = centres[random.permutation(centres.shape[0])[:_BASIS_CLASSES]]
    basis = np.linalg.svd(sample, full_matrices=False)[2][:width].T
    rest = random.standard_normal((size, width - basis.shape[1]), np.float32) / size**0.5
    return np.hstack([basis, rest - basis @ (basis.T @ rest)]).astype(np.float32)


def whitened_heads(
    embeddings: DiskArray,
    labels: np.ndarray,
    rows: np.ndarray,
    sizes: np.ndarray,
    gain: np.ndarray,
    width: int,
    seed: int,
) -> Iterator[tuple[str, UntrainedHead]]:
    """Shrinks the directions along which rows of one class differ: linear discriminant analysis.

    `sizes` counts each class's distinct rows, and `gain` scales the features first.
    """
    size = len(gain)
    if size > _WIDEST or len(sizes) * size > _MOST_MEAN_VALUES:
        return
    means = _plain_means(embeddings, labels, rows, len(sizes))
    centre = means.mean(0)
    variances, axes, noise = _covariance(embeddings, labels, rows, means, sizes, gain, seed)
    means -= centre
    means *= gain
    for name, shrinkage in _SHRINKAGES.items():
        kept = (1 - shrinkage) * (1 - noise)
        matrix = (axes / np.sqrt(kept * variances + 1 - kept)) @ axes.T
        centres = means @ matrix
        bias = None
        if width > size:  # as in a new projection, one more coordinate tells the distance
            bias = np.eye(1, width, size, np.float32)[0] * np.float32(2 * abs(centres).max() or 1)
        resize = resizing(centres, width, seed)
        centres = centres @ resize
        centres += 0 if bias is None else bias
        layers = [((matrix @ resize).astype(np.float32), bias)]
        projection = Projection(centre.astype(np.float32), gain, layers)
        centres = unit_rows(centres)
        yield name, UntrainedHead(projection, starting_centres(centres, 1, seed))


def _plain_means(
    embeddings: DiskArray, labels: np.ndarray, rows: np.ndarray, classes: int
) -> np.ndarray:
    sums = np.zeros((classes, embeddings.shape[1]))
    add_by_class(sums, embeddings, labels_of(labels, rows), lambda x: x.astype(np.float64))
    return sums / np.maximum(np.bincount(labels[rows], minlength=classes), 1)[:, None]


def _covariance(
    embeddings: DiskArray,
    labels: np.ndarray,
    rows: np.ndarray,
    means: np.ndarray,
    sizes: np.ndarray,
    gain: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Its eigenvalues, of mean 1; its axes; and the share that is noise, by Ledoit and Wolf."""
    size, freedom = len(gain), min(np.maximum(sizes - 1, 0).sum(), _COVARIANCE_ROWS)
    rows = rows[sizes[labels[rows]] > 1]
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[:_COVARIANCE_ROWS])
    scatter, fourth = np.zeros((size, size)), 0.0
    for part in chunk_slices(len(rows), 2 * embeddings.row_bytes):
        offsets = (embeddings[rows[part]] - means[labels[rows[part]]]) * gain
        scatter += offsets.T @ offsets
        fourth += np.square(np.square(offsets).sum(1)).sum()
    if not (typical := np.trace(scatter) / size):
        return np.ones(size), np.eye(size), 1.0
    variances, axes = np.linalg.eigh(scatter / typical)
    error = fourth * len(rows) / typical**2 / freedom
    spread = np.square(variances - 1).sum()
    return np.maximum(variances, 0), axes, min(1.0, error / spread) if spread else 1.0
