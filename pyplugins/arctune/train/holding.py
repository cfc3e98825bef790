"""Holds the starting model's centres in place, where the data has only some of its classes.

Nothing in such data speaks for the other classes, or for the rows that a centre was made from.
Adagrad divides each step by the root of its moment, so a moment that starts high limits how far
a centre can go, in the fused head and on every rank alike.
"""

import numpy as np

from arctune.model.export import CENTRES
from arctune.model.geometry import levelled
from arctune.report.similarity import unit_rows
from arctune.train.corpus import Corpus
from arctune.train.optimisers import ParameterGroup
from arctune.train.optimisers.adagrad import MOMENT
from arctune.train.recipe import Recipe
from arctune.train.state import Buffer
from arctune.train.step import Step

_IMMOVABLE = 1e36
_TELLING_ROWS = 10  # so many show where their class now lies, whatever came before them


def hold_centres(step: Step, corpus: Corpus, recipe: Recipe, group: ParameterGroup) -> None:
    """Sets where the moment starts in `step`. `group` is that of the centres."""
    job, start = corpus.job, corpus.job.start
    if start is None or recipe.rules == 1 or not job.lacks_rows:
        return
    rows, old = corpus.split.class_sizes(corpus.labels), len(start.classes)
    # A few rows may move a centre as far as they would move the mean of its old rows.
    reach = np.full(len(rows), np.inf)
    reach[:old] = rows[:old] / np.maximum(start.sizes, 1) + (rows[:old] / _TELLING_ROWS) ** 3
    # The farthest that plain gradient descent could take it, at half the rate on average.
    updates = recipe.updates(len(corpus.labels))
    farthest = float(group.rate) * updates / 2 * recipe.scale / np.count_nonzero(rows)
    moments = np.where(rows > 0, (farthest / np.maximum(reach, 1e-9)) ** 2, _IMMOVABLE)
    own = job.shard.classes
    column = moments[own.start : own.stop].repeat(recipe.sub_centres).astype(np.float32)[:, None]
    name = CENTRES + MOMENT
    step.buffers[name] = Buffer.of(np.broadcast_to(column, step.buffers[name].shape))


def levelled_centres(corpus: Corpus, centres: np.ndarray) -> np.ndarray | None:
    """This rank's trained `centres`, as far along the geometry's axis as they began, if it has one.

    With no rows to push back, a centre climbs that axis, and then wins the other classes' rows.
    """
    start, own = corpus.job.start, corpus.job.shard.classes
    assert start is not None
    geometry = start.geometry(corpus.untrained)
    if geometry.axis is None:
        return None
    heights = np.full(len(centres), geometry.height(start.centres))
    before = (start.centres[own.start : own.stop] @ geometry.axis).ravel()
    heights[: len(before)] = before
    return levelled(unit_rows(centres), geometry.axis, heights)
