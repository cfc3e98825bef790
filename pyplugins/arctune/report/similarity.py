"""Cosine similarity over embeddings that need not fit in memory."""

from __future__ import annotations

import numpy as np

from arctune.data.storage import DiskArray, chunk_slices

Embeddings = np.ndarray | DiskArray

# Two blocks of this many rows give 16 MB of float32 cosines.
BLOCK_ROWS = 2048


def unit_rows(rows: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Scale each row to length 1. A row of zeros stays zero."""
    wide = np.asarray(rows, np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None]
    return (wide / np.where(lengths > 0, lengths, 1)).astype(dtype, copy=False)


def nearest(queries: Embeddings, gallery: Embeddings) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's closest gallery row, the first of any that tie, and its cosine."""
    indices = np.zeros(len(queries), np.int64)
    cosines = np.full(len(queries), -np.inf, np.float32)
    for start in range(0, len(queries), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        block, best_index, best = unit_rows(queries[rows]), indices[rows], cosines[rows]
        for first in range(0, len(gallery), BLOCK_ROWS):
            scores = block @ unit_rows(gallery[first : first + BLOCK_ROWS]).T
            index = scores.argmax(axis=1)
            score = scores[np.arange(len(scores)), index]
            better = score > best
            best_index[better], best[better] = first + index[better], score[better]
    return indices, cosines


def class_means(embeddings: Embeddings, labels: np.ndarray, class_count: int) -> DiskArray:
    """Return the mean direction of each class as a unit row; zeros for a class with no rows."""
    width = embeddings.shape[1]
    means = DiskArray(np.float32, (width,))
    by_class = np.argsort(labels, kind="stable")
    ordered = labels[by_class]
    for classes in chunk_slices(class_count, 8 * width):
        sums = np.zeros((classes.stop - classes.start, width))
        low, high = np.searchsorted(ordered, [classes.start, classes.stop])
        for part in chunk_slices(int(high - low), 8 * width):
            span = slice(low + part.start, low + part.stop)
            present, starts = np.unique(ordered[span], return_index=True)
            rows = unit_rows(embeddings[by_class[span]], np.float64)
            sums[present - classes.start] += np.add.reduceat(rows, starts)
        means.append(unit_rows(sums))
    return means
