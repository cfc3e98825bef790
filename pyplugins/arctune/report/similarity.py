"""Cosine similarity over embeddings that need not fit in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from arctune.data.storage import DiskArray, chunk_slices
from arctune.runtime.gallery import Gallery, inverse_norms
from arctune.utils.progress import Progress, no_progress

Embeddings = np.ndarray | DiskArray

BLOCK_ROWS = 2048
BLOCK_VALUES = 2**23  # of queries, or of a gallery, in memory at once
_MOST_WIDE_SUMS, _MOST_SUMS = 2**22, 2**28
_SHORT_RUN = 8


def unit_rows(rows: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Scale each row to length 1. A row of zeros stays zero."""
    wide = np.asarray(rows, np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None]
    return (wide / np.where(lengths > 0, lengths, 1)).astype(dtype, copy=False)


def nearest(
    queries: Embeddings, gallery: Embeddings, device: str = "cpu", done: Progress = no_progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's closest gallery row, the first of any that tie, and its cosine.

    `done` is told of the gallery's rows as they are finished.
    """
    indices = np.zeros(len(queries), np.int64)
    cosines = np.full(len(queries), -np.inf, np.float32)
    step = max(1, BLOCK_VALUES // gallery.shape[1])
    for first in range(0, len(gallery), step):
        block = gallery[first : first + step]
        block = block if block.dtype == np.float32 else unit_rows(block)
        searched = Gallery(block[:, None], device)
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            index, score = (found[:, 0] for found in searched.search(unit_rows(queries[rows])))
            better = score > cosines[rows]
            indices[rows][better], cosines[rows][better] = first + index[better], score[better]
        done(len(block))
    return indices, cosines


def run_sums(rows: np.ndarray, starts: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """`np.add.reduceat(rows[order], starts)`, which is slow where the runs are short."""
    order = np.arange(len(rows)) if order is None else order
    lengths = np.diff(starts, append=len(order))
    sums, short = rows[order[starts]], lengths <= _SHORT_RUN
    for place in range(1, lengths[short].max(initial=0)):
        runs = np.flatnonzero(short & (lengths > place))
        sums[runs if len(runs) < len(sums) else slice(None)] += rows[order[starts[runs] + place]]
    for run in np.flatnonzero(~short).tolist():
        sums[run] = rows[order[starts[run] : starts[run] + lengths[run]]].sum(0)
    return sums


def add_by_class(
    sums: np.ndarray,
    embeddings: Embeddings,
    labels: np.ndarray,
    convert: Callable[[np.ndarray], np.ndarray],
) -> None:
    """sums[label] += convert(row), reading the rows in order. Labels outside `sums` are skipped."""
    for part in chunk_slices(
        len(labels), 8 * max(embeddings.shape[1], sums.shape[1]), "Class means"
    ):
        own = labels[part]
        wanted = (own >= 0) & (own < len(sums))
        if wanted.any():
            rows, own = embeddings[part], own[wanted]
            order = np.argsort(own, kind="stable")
            starts = np.flatnonzero(np.diff(own[order], prepend=-1))
            rows = convert(rows if wanted.all() else rows[wanted])
            sums[own[order[starts]]] += run_sums(rows, starts, order)


def mean_directions(
    embeddings: Embeddings,
    labels: np.ndarray,
    shape: tuple[int, int],
    project: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """As `class_means`, in memory, of the projected rows. `shape` is the result's."""
    # Classes that are too many for sums in float64 have few rows each.
    many = shape[0] * shape[1] > _MOST_WIDE_SUMS

    def unit(rows: np.ndarray) -> np.ndarray:
        if many and rows.dtype == np.float32:
            return rows * inverse_norms(rows)[:, None]
        return unit_rows(rows, np.float64)

    sums = np.zeros(shape, np.float32 if many else np.float64)
    add_by_class(sums, embeddings, labels, lambda rows: unit(project(rows)))
    for part in chunk_slices(shape[0], 8 * shape[1]):
        sums[part] = unit(sums[part])
    return sums.astype(np.float32, copy=False)


def class_means(
    embeddings: Embeddings, labels: np.ndarray, class_count: int, at_once: int | None = None
) -> DiskArray:
    """Return the mean direction of each class as a unit row; zeros for a class with no rows."""
    width, labels = embeddings.shape[1], np.asarray(labels, np.int64)
    means, step = DiskArray(np.float32, (width,)), max(1, _MOST_SUMS // width)
    step = min(step, at_once or step)
    for first in range(0, class_count, step):
        shape = (min(step, class_count - first), width)
        means.append(mean_directions(embeddings, labels - first, shape))
    return means
