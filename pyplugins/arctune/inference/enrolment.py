"""The centres and thresholds of classes that are added without training.

The mean of a few rows is a noisy centre, and a class that was not trained on may be less tight
than the others. Either lowers its scores, so each new class gets a share of the model's threshold.
"""

import numpy as np

from arctune.data import DiskArray
from arctune.data.storage import chunk_slices
from arctune.report.similarity import unit_rows

USUAL_THRESHOLD = 0.6  # stands in for a model that has none
LEAST_FACTOR = 0.05
ROW_WORTH = 0.8  # a noisy centre also spreads the scores: at 1, one row's class accepts 90%
_SAMPLE_ROWS = 512  # of a class, against which copies are found and which are left out in turn
_COPY_DISTANCE = 0.02  # as a share of the cosine distance between two rows at the threshold
_QUANTILE_ROWS = 20  # from which the 5% quantile is read off, and not taken from a normal curve


def enrol_classes(
    embeddings: DiskArray, labels: np.ndarray, usual: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's centre, and its threshold over the model's.

    `embeddings` are of unit length, `labels` use every number from 0, and `usual` is the
    score that 95% of the other classes' rows reach, if that is known.
    """
    known = usual is not None and usual > 0
    threshold = min(usual, 1.0) if usual and known else USUAL_THRESHOLD
    copy_cosine = 1 - max(_COPY_DISTANCE * (1 - threshold**2) * known, 1e-5)
    counts, by_class = np.bincount(labels), np.argsort(labels, kind="stable")
    starts = np.cumsum(counts) - counts
    centres = embeddings[by_class[starts]]
    factors = np.full(len(counts), _shrinkage(ROW_WORTH, threshold))
    for size in np.unique(counts[counts > 1]).tolist():  # classes of one size are done together
        alike, sampled = np.flatnonzero(counts == size), min(size, _SAMPLE_ROWS)
        for part in chunk_slices(len(alike), size * (2 * embeddings.row_bytes + 4 * sampled)):
            numbers = alike[part]
            rows = by_class[starts[numbers, None] + np.arange(size)]
            total, count, sample, distinct = _sums_of_distinct(embeddings, rows, copy_cosine)
            centres[numbers] = unit_rows(total)
            own = _class_thresholds(total, count, sample, distinct, threshold, known)
            factors[numbers] = own / threshold
    return centres, factors.clip(LEAST_FACTOR, 1).round(4)


def _shrinkage(count: np.ndarray | float, cosine: np.ndarray | float) -> np.ndarray:
    """What scores shrink by against the mean of `count` rows, each at `cosine` to the true one."""
    return np.sqrt(count * cosine**2 / (1 + (count - 1) * cosine**2))


def _sums_of_distinct(
    embeddings: DiskArray, rows: np.ndarray, copy_cosine: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For `rows` [classes, size]: each class's sum and number, where a row's copies share one vote.

    Also a sample of each class's embeddings, and which of those repeat no earlier one.
    """
    classes, size = rows.shape

    def read(places: np.ndarray | slice) -> np.ndarray:
        return embeddings[rows[:, places].ravel()].reshape(classes, -1, *embeddings.row_shape)

    chosen = np.sort(np.random.default_rng(0).permutation(size)[:_SAMPLE_ROWS])
    sample = read(chosen)
    columns = sample.swapaxes(1, 2)
    total, count = np.zeros((classes, sample.shape[2])), np.zeros(classes)
    for part in chunk_slices(size, embeddings.row_bytes + 4 * len(chosen)):
        chunk = sample[:, part] if len(chosen) == size else read(part)
        found = (chunk @ columns >= copy_cosine).sum(axis=2)
        found -= np.isin(np.arange(part.start, part.stop), chosen)  # a row is no copy of itself
        votes = 1 / (1 + found.clip(0) * size / len(chosen))
        total += np.einsum("cr,crw->cw", votes, chunk)
        count += votes.sum(axis=1)
    return total, count, sample, ~np.tril(sample @ columns >= copy_cosine, -1).any(axis=2)


def _class_thresholds(
    total: np.ndarray,
    count: np.ndarray,
    sample: np.ndarray,
    distinct: np.ndarray,
    threshold: float,
    known: bool,
) -> np.ndarray:
    """The score that about 95% of each class's new rows reach, if `threshold` is `known` to."""
    result = threshold * _shrinkage(ROW_WORTH * count, threshold)
    several = (distinct.sum(axis=1) >= 2) & (count >= 1.5)
    total, count, sample, distinct = (x[several] for x in (total, count, sample, distinct))
    pairs = (np.square(total).sum(axis=1) - count) / (count * (count - 1))  # two rows' mean cosine
    cosine = np.sqrt(pairs.clip(1e-4, 1))
    if not known:  # so a class cannot be compared with the others
        result[several] = threshold * _shrinkage(ROW_WORTH * count, cosine)
        return result
    # Each row against the mean of the others, which is a little noisier than the centre.
    width, rows, expected = total.shape[1], distinct.sum(axis=1), result[several]
    others = unit_rows((total[:, None] - sample).reshape(-1, width)).reshape(sample.shape)
    lift = _shrinkage(count, cosine) / _shrinkage(count - 1, cosine)
    scores = np.einsum("crw,crw->cr", sample, others) * lift[:, None]
    mean = scores.mean(axis=1, where=distinct)
    # Noise that is even over all directions gives the least spread.
    spread = np.maximum(scores.std(axis=1, ddof=1, where=distinct), (1 - mean**2) / np.sqrt(width))
    measured = mean - 1.645 * spread * np.sqrt(1 + 1 / rows)
    for number in np.flatnonzero(rows >= _QUANTILE_ROWS).tolist():
        measured[number] = np.quantile(scores[number, distinct[number]], 0.05, method="weibull")
    # A few rows that lie far apart show a loose class. A few close ones may be of one occasion.
    trust = rows / (rows + _QUANTILE_ROWS)
    result[several] = np.minimum(measured, expected + trust * (measured - expected))
    return result
