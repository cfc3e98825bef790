"""The candidates that need no training, for a fold or for all rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from arctune.inference.scorer import Scored, score_embeddings
from arctune.model.projection import linear_projection
from arctune.report.similarity import unit_rows
from arctune.train.corpus import Corpus
from arctune.train.distributed.centres import OwnCentres
from arctune.train.head import starting_centres
from arctune.train.selection import Outcome
from arctune.train.training import first_centres
from arctune.train.untrained import UntrainedHead, resizing, whitened_heads
from arctune.utils.progress import long_phase

CLASS_MEANS, STARTING_MODEL = "class means", "starting model"


def untrained_heads(corpus: Corpus, fold: int) -> Iterator[tuple[str, UntrainedHead]]:
    """With this rank's centres. The first is the baseline, which no exported model falls below."""
    job, labels, recipe = corpus.job, corpus.labels, corpus.job.recipe
    own, width, each = job.shard.classes, job.exported_width, recipe.sub_centres
    if job.start:
        yield STARTING_MODEL, UntrainedHead(None, first_centres(corpus, None, fold))
        if corpus.classes_with_rows < len(job.inputs.data.classes):
            return

    rows = corpus.split.training_rows(fold, len(labels))
    centres, projection = starting_centres(corpus.means(None, rows, own), 1, recipe.seed), None
    if width != job.width:
        fit = partial(resizing, width=width, seed=recipe.seed)
        matrix = OwnCentres(centres, job.shard).lend(job.world, fit, "for the head")
        centres, projection = centres @ matrix, linear_projection(matrix)
    yield CLASS_MEANS, UntrainedHead(projection, centres.repeat(each, 0) if each > 1 else centres)

    if recipe.tune != "head" and not job.start:
        rows = corpus.trusted_rows(fold)
        sizes = corpus.split.class_sizes(labels[rows])
        given = (corpus.untrained, labels, rows, sizes, corpus.gain, width, recipe.seed)
        for name, head in job.world.on_root(lambda: list(whitened_heads(*given)), "for the head"):
            yield (
                name,
                UntrainedHead(head.projection, head.centres[own.start : own.stop].repeat(each, 0)),
            )


def score_untrained(corpus: Corpus, head: UntrainedHead, rows: np.ndarray) -> Scored:
    job, embeddings = corpus.job, corpus.embed(head.projection, rows)[:]
    centres = head.centres.reshape(len(job.shard.classes), -1, head.centres.shape[1])
    with long_phase("Scoring", len(rows), "rows") as bar:
        classes, scores = score_embeddings(embeddings, centres, 1, job.session_device, bar.update)
    best = job.world.best_classes(job.shard, classes[:, 0], scores[:, 0])
    return Scored(*best, unit_rows(embeddings))


def untrained_outcomes(corpus: Corpus) -> dict[str, Outcome]:
    split, found = corpus.split, dict[str, list[Outcome]]()
    for fold in range(split.fold_count):
        for name, head in untrained_heads(corpus, fold):
            scored = score_untrained(corpus, head, split.rows[split.places(fold)])
            found.setdefault(name, []).append(Outcome(*scored[:2]))
    return {name: Outcome.joined(folds) for name, folds in found.items()}
