"""What `finetune` leaves in a model for `learn`."""

import numpy as np

from arctune.data.storage import chunk_slices
from arctune.inference.learning import without_relabelled
from arctune.model.geometry import MEASURED_ROWS, Geometry, measure_geometry
from arctune.model.learnt import Learnt, Rows, first_of_each
from arctune.report.similarity import unit_rows
from arctune.train.corpus import Corpus
from arctune.train.fitting import Fitted


def kept_for_learning(corpus: Corpus, fitted: Fitted) -> Learnt:
    """The sizes and the geometry; rows only if `memory` asks or the starting model has them."""
    job, sizes = corpus.job, np.ceil(corpus.split.class_sizes(corpus.labels)).astype(np.int64)
    trained = any(trial.name == fitted.name and trial.weights for trial in job.plan.trials)
    earlier, held = Learnt(), job.lacks_rows
    if job.start:
        earlier = without_relabelled(job.start.learnt, corpus.untrained, corpus.labels)
        earlier = job.start.carried(earlier, fitted.projection, trained, job.notes)
        old = np.pad(job.start.sizes, (0, len(sizes) - len(job.start.sizes)))
        # Rows of every class may well be the same rows again.
        sizes = sizes + old if held else np.maximum(sizes, old)
    else:
        sizes = np.maximum(sizes, 1)  # soft labels may give a class no row of its own
    memory, limit = earlier.memory, job.recipe.memory or earlier.memory_limit
    if job.recipe.memory:
        memory = _sample(corpus, fitted, trained) + memory
        memory = memory[first_of_each(memory.labels, limit)]
    if not limit:  # then sizes near the usual one need no entry of their own in the file
        usual = max(1, int(np.median(sizes)))
        sizes[(2 * sizes > usual) & (sizes < 2 * usual)] = usual
    geometry = earlier.geometry if held else _geometry(corpus, fitted)
    return Learnt(earlier.corrections, memory, limit, sizes, geometry)


def _geometry(corpus: Corpus, fitted: Fitted) -> Geometry | None:
    """None but on rank 0, which writes the file."""
    job, own = corpus.job, corpus.job.shard.classes
    rows = np.random.default_rng(job.recipe.seed).permutation(len(corpus.labels))[:MEASURED_ROWS]
    rows = rows[np.lexsort([rows, corpus.labels[rows]])]  # by class, as the ranks hold them
    sample, labels = fitted.score(rows), corpus.labels[rows]
    places = labels[(labels >= own.start) & (labels < own.stop)] - own.start
    centres = job.world.gather_rows(fitted.centres[places * job.recipe.sub_centres])
    if job.world.rank:
        return None
    return measure_geometry(sample.embeddings, labels, sample.scores, centres)


def _sample(corpus: Corpus, fitted: Fitted, trained: bool) -> Rows:
    """Random rows of each class, but for those that look mislabelled."""
    recipe = corpus.job.recipe
    rows = np.random.default_rng(recipe.seed).permutation(np.flatnonzero(corpus.trusted))
    rows = np.sort(rows[first_of_each(corpus.labels[rows], recipe.memory)])
    width = fitted.centres.shape[1]
    embeddings = np.empty((len(rows), width), np.float16)
    for part in chunk_slices(len(rows), 8 * width):
        if trained:
            embeddings[part] = fitted.score(rows[part]).embeddings
        else:
            embeddings[part] = unit_rows(corpus.embed(fitted.projection, rows[part])[:])
    return Rows(embeddings, corpus.labels[rows])
