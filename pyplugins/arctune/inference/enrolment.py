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
    for number in np.flatnonzero(counts > 1):
        rows = by_class[starts[number] : starts[number] + counts[number]]
        total, count, distinct = _sum_of_distinct(embeddings, rows, copy_cosine)
        centres[number] = unit_rows(total[None])[0]
        own = _class_threshold(total, count, distinct, threshold, known)
        factors[number] = own / threshold
    return centres, factors.clip(LEAST_FACTOR, 1).round(4)


def _shrinkage(count: float, cosine: float) -> float:
    """What scores shrink by against the mean of `count` rows, each at `cosine` to the true one."""
    return float(np.sqrt(count * cosine**2 / (1 + (count - 1) * cosine**2)))


def _sum_of_distinct(
    embeddings: DiskArray, rows: np.ndarray, copy_cosine: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """The rows' sum and number, where a row's copies share one vote, and some distinct rows."""
    chosen = np.random.default_rng(0).permutation(len(rows))[:_SAMPLE_ROWS]
    sample = embeddings[rows[np.sort(chosen)]]
    total, count = np.zeros(sample.shape[1]), 0.0
    for part in chunk_slices(len(rows), embeddings.row_bytes + 4 * len(sample)):
        chunk = embeddings[rows[part]]
        found = (chunk @ sample.T >= copy_cosine).sum(axis=1)
        found -= np.isin(np.arange(part.start, part.stop), chosen)  # a row is no copy of itself
        votes = 1 / (1 + found.clip(0) * len(rows) / len(sample))
        total += votes @ chunk
        count += votes.sum()
    repeats = np.tril(sample @ sample.T >= copy_cosine, -1).any(axis=1)
    return total, count, sample[~repeats]


def _class_threshold(
    total: np.ndarray, count: float, distinct: np.ndarray, threshold: float, known: bool
) -> float:
    """The score that about 95% of the class's new rows reach, if `threshold` is `known` to."""
    expected = threshold * _shrinkage(ROW_WORTH * count, threshold)
    if len(distinct) < 2 or count < 1.5:
        return expected
    # Each row against the mean of the others, which is a little noisier than the centre.
    scores = np.einsum("ij,ij->i", distinct, unit_rows(total - distinct))
    pairs = (total @ total - count) / (count * (count - 1))  # the mean cosine of two rows
    cosine = float(np.sqrt(np.clip(pairs, 1e-4, 1)))
    if not known:  # so the class cannot be compared with the others
        return threshold * _shrinkage(ROW_WORTH * count, cosine)
    scores = scores * _shrinkage(count, cosine) / _shrinkage(count - 1, cosine)
    if len(scores) >= _QUANTILE_ROWS:
        measured = np.quantile(scores, 0.05, method="weibull")
    else:
        # Noise that is even over all directions gives the least spread.
        spread = max(scores.std(ddof=1), (1 - scores.mean() ** 2) / np.sqrt(len(total)))
        measured = scores.mean() - 1.645 * spread * np.sqrt(1 + 1 / len(scores))
    # A few rows that lie far apart show a loose class. A few close ones may be of one occasion.
    trust = len(scores) / (len(scores) + _QUANTILE_ROWS)
    return float(min(measured, expected + trust * (measured - expected)))
