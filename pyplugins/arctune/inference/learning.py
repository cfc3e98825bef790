"""Learning from labelled embeddings, with no training graph.

Each row moves its class's centre as one more row of a mean would, and is kept as a correction,
which scores 1 at the row and falls off quickly. A model with a memory also keeps the rows around
it right, and refits its centres if it has most of their rows. The embedding never changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from arctune.data import DiskArray
from arctune.data.storage import chunk_slices
from arctune.inference.enrolment import USUAL_THRESHOLD, enrol_classes
from arctune.inference.scorer import score_embeddings
from arctune.model.export import Thresholds
from arctune.model.geometry import (
    MEASURED_ROWS,
    SAME_ROW,
    STEEPEST,
    Geometry,
    guess_geometry,
    levelled,
    measure_geometry,
)
from arctune.model.learnt import MOST_CORRECTIONS, UNKNOWN_SIZE, Learnt, Rows, first_of_each
from arctune.report.similarity import BLOCK_ROWS, nearest, run_sums, unit_rows

ROUND_ROWS = 16_384  # compared with each other, in time that is their square
_AFTER_EVICTION = MOST_CORRECTIONS * 3 // 4  # so that most calls need not look for rows to evict
_GUARDS = 10  # remembered rows around each new one
_MOST_ROWS = 0.75  # of those behind the centres, which a refit needs
_REFIT_ROWS = 0.05  # new rows, as a share of all, that take the centres half way to a refit
_WHITENING = 0.15  # more would lower the scores, against which the threshold was set
_WIDEST = 2048
_TELLING_ROWS = 64  # from which `learn` measures a geometry that the file lacks
_CROWDED_WIDTH = 3  # up to which any row has near-copies in other classes
_STEPS, _RATE = 3, 0.5  # of a refit. More fit the kept rows too closely
_SCALE, _MARGIN = 8.0, 0.4  # over, and times, the cosine distance that a class spans
_LEAD = 1e-3  # by which a row must be right to need no correction; more than any rounding


class Learner:
    """Takes over `centres`, [classes, sub-centres, width]. Classes with the size 0 are new."""

    def __init__(
        self, centres: np.ndarray, classes: Sequence[str], thresholds: Thresholds, learnt: Learnt
    ) -> None:
        self.centres = np.require(centres, np.float32, "W")
        self.thresholds, self._classes = thresholds, classes
        self._sizes, self._limit = learnt.class_sizes(len(classes)), learnt.memory_limit
        self._corrections, self._memory = (
            Rows(rows.embeddings.reshape(len(rows), centres.shape[2]), rows.labels)
            for rows in (learnt.corrections, learnt.memory)
        )
        self._usual = float(np.clip(thresholds.usual or USUAL_THRESHOLD, 0, 1))
        self._factors, self._geometry = thresholds.class_factors(classes), learnt.geometry

    @property
    def learnt(self) -> Learnt:
        return Learnt(self._corrections, self._memory, self._limit, self._sizes, self._geometry)

    def learn(self, rows: Rows) -> None:
        """Takes at most ROUND_ROWS. Of rows that are the same, the last one's label holds."""
        rows = rows[_last_copies(rows.embeddings)]
        self._geometry = self._geometry or self._measured(self._corrections + rows)
        counted = self._take_back(rows)
        guards, empty = self._guards(rows), self._sizes == 0
        self._move_centres(rows[~counted], 1)
        self._remember(rows)
        self._corrections += guards + rows
        self._refit(int((~counted).sum()))
        self._set_factors(np.unique(rows.labels), empty)
        if len(self._corrections) > MOST_CORRECTIONS:
            self._evict(len(rows))

    def _measured(self, rows: Rows) -> Geometry | None:
        """Needs enough rows of the model's own classes, with no class to outweigh the others."""
        if rows.embeddings.shape[1] <= _CROWDED_WIDTH:
            return Geometry(STEEPEST)
        rows = rows[self._sizes[rows.labels] > np.bincount(rows.labels)[rows.labels]]
        rows = rows[first_of_each(rows.labels, MEASURED_ROWS // 8)][-MEASURED_ROWS:]
        if len(rows) < _TELLING_ROWS or not _last_copies(rows.embeddings).all():
            return None
        scores = score_embeddings(rows.embeddings, self.centres)[1][:, 0]
        return measure_geometry(rows.embeddings, rows.labels, scores, self.centres[rows.labels, 0])

    def _take_back(self, rows: Rows) -> np.ndarray:
        """Drops what was kept of `rows`. Returns which of them their class's centre has already."""
        former, kept = np.full(len(rows), -1), []
        for stored in (self._memory, self._corrections):
            which, cosines = nearest(stored.embeddings, rows.embeddings)
            same = cosines >= SAME_ROW
            former[which[same]] = stored.labels[same]
            kept.append(stored[~same] if same.any() else stored)
        self._memory, self._corrections = kept
        reversed_ = (former >= 0) & (former != rows.labels)
        self._move_centres(Rows(rows.embeddings, former)[reversed_], -1)
        return (former == rows.labels) & (self._sizes[rows.labels] > 0)

    def _move_centres(self, rows: Rows, sign: int) -> None:
        """Adds rows to the nearest centres of their classes, or with the sign -1 takes them out."""
        if not len(rows):
            return
        each, width = self.centres.shape[1:]
        geometry = self._geometry or guess_geometry(rows.embeddings, self.centres)
        height = geometry.height(self.centres)
        # The cosine of a usual row to its centre lies between the threshold and 1.
        cosine = (1 + self._usual) / 2
        rows = rows[np.argsort(rows.labels, kind="stable")]
        for part in chunk_slices(len(rows), 8 * each * width):
            x, labels = rows.embeddings[part], rows.labels[part]
            classes, starts, counts = np.unique(labels, return_index=True, return_counts=True)
            scores = np.einsum("nkd,nd->nk", self.centres[labels], x)
            x = geometry.levelled(x, height)
            takes = scores >= scores.max(1, keepdims=True) - 1e-6  # equal centres move as one
            sums = run_sums(takes[:, :, None] * x[:, None], starts)
            shares = np.maximum.reduceat(takes * takes.mean(1, keepdims=True), starts)
            n = np.maximum(self._sizes[classes, None] * shares, self._sizes[classes, None] > 0)
            length = np.sqrt(n + n * (n - 1) * cosine**2)  # of the sum of n unit rows
            before = self.centres[classes]
            totals = length[:, :, None] * before + sign * sums
            if self._geometry is None:  # a trained centre may be nothing like a mean
                trained = self._sizes[classes] >= UNKNOWN_SIZE
                totals[trained] = before[trained]
            self._sizes[classes] = np.maximum(self._sizes[classes] + sign * counts, 0)
            totals[self._sizes[classes] == 0] = 0  # a class that lost its last row
            after = unit_rows(totals.reshape(-1, width)).reshape(totals.shape)
            if geometry.axis is not None:
                heights = np.where(before.any(2), before @ geometry.axis, height)
                after = levelled(after, geometry.axis, heights)
            self.centres[classes] = after

    def _guards(self, rows: Rows) -> Rows:
        """The remembered rows around `rows` that are right so far. They hold their ground."""
        if not len(self._memory):
            return Rows()
        near = score_embeddings(rows.embeddings, self._memory.embeddings[:, None], _GUARDS)[0]
        found = self._memory[np.unique(near)]
        found = Rows(unit_rows(found.embeddings), found.labels)
        found = found[nearest(found.embeddings, self._corrections.embeddings)[1] < SAME_ROW]
        found = found[score_embeddings(found.embeddings, self.centres)[0][:, 0] == found.labels]
        return found[_last_copies(found.embeddings)]

    def _remember(self, rows: Rows) -> None:
        """Fills the free places. Corrections are hard rows, so they push no earlier row out."""
        held = np.bincount(self._memory.labels, minlength=len(self._sizes))
        rows = rows[first_of_each(rows.labels, self._limit - held[rows.labels])]
        self._memory += Rows(rows.embeddings.astype(np.float16), rows.labels)

    def _refit(self, new: int) -> None:
        """Where the model still has most of its rows, `new` more draw it towards a fresh fit."""
        classes, each, width = self.centres.shape
        memory, total = self._memory, self._sizes.sum()
        if not (new and len(memory)) or each > 1 or total > ROUND_ROWS or width > _WIDEST:
            return
        if len(memory) + len(self._corrections) < _MOST_ROWS * total:
            return
        rows = Rows(unit_rows(memory.embeddings), memory.labels)
        others = nearest(self._corrections.embeddings, rows.embeddings)[1] < SAME_ROW
        rows += self._corrections[others]
        if len(rows) < _MOST_ROWS * total:
            return
        known = 2 * np.bincount(rows.labels, minlength=classes) > self._sizes
        share, before = new / (new + _REFIT_ROWS * len(rows)), self.centres[:, 0]
        fresh = _descended(_discriminants(rows, classes), rows, max(1 - self._usual, 1e-4))
        drawn = before + share * known[:, None] * (fresh - before)
        # What all rows share sets the level of the scores, against which the threshold was set.
        axis = unit_rows(rows.embeddings.mean(0, keepdims=True))[0]
        drawn = levelled(drawn, axis, before @ axis)
        right = [(nearest(rows.embeddings, c)[0] == rows.labels).sum() for c in (before, drawn)]
        if right[1] >= right[0]:
            self.centres[:, 0] = drawn

    def _set_factors(self, classes: np.ndarray, empty: np.ndarray) -> None:
        """A class of few rows has a lower threshold, as in enrolment, which follows its rows."""
        factors, few = self._factors, classes[empty[classes] | (self._factors[classes] < 1)]
        before = factors[classes]
        if len(few):
            rows = self._corrections[np.isin(self._corrections.labels, few)]
            embeddings = DiskArray(np.float32, self.centres.shape[2:])
            embeddings.append(rows.embeddings)
            labels = np.searchsorted(few, rows.labels)
            found = enrol_classes(embeddings, labels, self.thresholds.usual)[1]
            all_known = np.bincount(labels) >= self._sizes[few]
            factors[few] = np.where(all_known, found, np.maximum(found, factors[few]))
        if (self.thresholds.overall or 0) > 0:  # no threshold may lie above a correction's score
            factors[classes] = factors[classes].clip(max=1 / (self.thresholds.overall or 1))
        changed = classes[factors[classes] != before].tolist()
        own = {self._classes[c]: round(float(factors[c]), 6) for c in changed}
        self.thresholds = replace(self.thresholds, factors={**self.thresholds.factors, **own})

    def _evict(self, new: int) -> None:
        """Keeps the rows that would be wrong or rejected without it; of too many, the newest."""
        rows, overall = self._corrections, self.thresholds.overall
        best, scores = score_embeddings(rows.embeddings, self.centres, 2)
        rival = scores[:, 1:].max(1, initial=-np.inf)
        if overall is not None:
            rival = np.maximum(rival, overall * (self._factors[rows.labels] if overall > 0 else 1))
        own, geometry = scores[:, 0] - _LEAD, self._geometry or Geometry()
        needed = added = (best[:, 0] != rows.labels) | (own < rival)
        while added.any() and needed[-new:].sum() < MOST_CORRECTIONS:
            added = ~needed & (own < geometry.scores(_rival_cosines(rows, rows[added])))
            needed = needed | added
        room = min(max(_AFTER_EVICTION, int(needed[-new:].sum())), MOST_CORRECTIONS)
        self._corrections = rows[np.flatnonzero(needed)[-room:]]


def without_relabelled(learnt: Learnt, embeddings: DiskArray, labels: np.ndarray) -> Learnt:
    """Without the kept rows to which later data gives another class."""

    def agreeing(rows: Rows) -> Rows:
        if not len(rows):
            return rows
        which, cosines = nearest(rows.embeddings, embeddings)
        return rows[(cosines < SAME_ROW) | (labels[which] == rows.labels)]

    few = len(learnt.memory) <= ROUND_ROWS  # a remembered row that is wrong guards nothing anyway
    memory = agreeing(learnt.memory) if few else learnt.memory
    return replace(learnt, corrections=agreeing(learnt.corrections), memory=memory)


def _discriminants(rows: Rows, classes: int) -> np.ndarray:
    """Linear discriminant analysis: each class's mean, less the ways in which rows of one vary."""
    width = rows.embeddings.shape[1]
    means = np.zeros((classes, width), np.float32)
    order = np.argsort(rows.labels, kind="stable")
    present, starts, counts = np.unique(rows.labels[order], return_index=True, return_counts=True)
    means[present] = run_sums(rows.embeddings, starts, order) / counts[:, None]
    offsets = rows.embeddings - means[rows.labels]
    scatter = offsets.T @ offsets
    # Fewer rows than dimensions show only some of the directions, and overstate those.
    weight = _WHITENING * min(1, (len(rows) - len(present)) / width)
    scatter *= weight * width / max(np.trace(scatter), 1e-12)
    scatter[np.diag_indices(width)] += 1 - weight
    return unit_rows(np.linalg.solve(scatter, means.T).T)


def _descended(centres: np.ndarray, rows: Rows, spread: float) -> np.ndarray:
    """After a few steps of CosFace's loss. `spread` is the cosine distance that a class spans."""
    own = np.arange(len(rows)), rows.labels
    counts = np.maximum(np.bincount(rows.labels, minlength=len(centres)), 1)[:, None]
    for _ in range(_STEPS):
        logits = rows.embeddings @ centres.T
        logits[own] -= _MARGIN * spread
        errors = np.exp((logits - logits.max(1, keepdims=True)) * np.float32(_SCALE / spread))
        errors /= errors.sum(1, keepdims=True)
        errors[own] -= 1
        gradient = errors.T @ rows.embeddings / counts.astype(np.float32)
        gradient -= centres * np.einsum("cd,cd->c", gradient, centres)[:, None]
        centres = unit_rows(centres - _RATE * gradient)
    return centres


def _rival_cosines(rows: Rows, corrections: Rows) -> np.ndarray:
    """Each row's highest cosine to a correction of another class."""
    found = np.empty(len(rows), np.float32)
    for part in chunk_slices(len(rows), 4 * len(corrections)):
        cosines = rows.embeddings[part] @ corrections.embeddings.T
        others = rows.labels[part, None] != corrections.labels
        found[part] = cosines.max(1, where=others, initial=-np.inf)
    return found


def _last_copies(embeddings: np.ndarray) -> np.ndarray:
    """Whether each row has no copy after it."""
    last = np.empty(len(embeddings), bool)
    for start in range(0, len(embeddings), BLOCK_ROWS // 4):
        block = slice(start, start + BLOCK_ROWS // 4)
        same = embeddings[block] @ embeddings[start:].T >= SAME_ROW
        last[block] = ~np.triu(same, 1).any(1)
    return last
